"""The cache under threads, processes, kills, damage and bad disks."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import server
from support.packs import get, write_toy

from cubin_loader import FetchError, open_pack
from cubin_loader.store.cache import Cache
from kernel_manifest.source_layout import digest

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def start(work):
    (process := FORK.Process(target=work, daemon=True)).start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def refuse(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_32_processes_make_one_request_for_each_file(tmp_path, serve):
    toy = write_toy(tmp_path / "source", ["sm_90"] * 6)
    mirror, barrier = serve(toy.folder, always=server.slow(0.05), faulty=""), FORK.Barrier(32)

    def rank():
        barrier.wait()
        pack = open_pack(toy.url(mirror))
        assert all(get(pack, name) == cubin for name, cubin in toy.cubins.items())

    assert [exit_code(process) for process in [start(rank) for _ in range(32)]] == [0] * 32
    assert sorted(name for name, *_ in mirror.log) == sorted(
        [toy.path.name, *map(toy.blob, toy.cubins)]
    )


def test_100_kills_never_leave_a_bad_file(tmp_path, serve, cache):
    toy = write_toy(tmp_path / "source", ["sm_90"] * 2, size=1 << 20)
    pack, draw = open_pack(toy.path, sources=serve(toy.folder).url), random.Random(0)
    write_bytes, begun = Path.write_bytes, []

    def write_slowly(path, data):
        write_bytes(path, data[: len(data) // 2])
        if not begun:
            begun.append(os.write(writer, b"."))
        time.sleep(0.01)
        write_bytes(path, data)

    def fetch_forever():
        Path.write_bytes = write_slowly
        while True:
            for name in toy.cubins:
                toy.cached(cache, name).unlink(missing_ok=True)
                get(pack, name)

    (reader, writer), torn = os.pipe(), 0
    for _ in range(100):
        process = start(fetch_forever)
        os.read(reader, 1)
        time.sleep(draw.uniform(0, 0.04))
        process.kill()
        assert exit_code(process) == -9
        torn += bool(list(cache.rglob("*.part")))
        assert all(digest(path.read_bytes()) == path.stem for path in cache.rglob("*.cubin"))
        assert all(get(pack, name) == cubin for name, cubin in toy.cubins.items())
        assert not list(cache.rglob("*.part"))
    assert torn


@pytest.mark.parametrize("fault", [None, errno.ENOLCK, errno.ENOSYS])
def test_threads(toy, serve, cache, monkeypatch, fault):
    if not (locks_work := fault is None):
        monkeypatch.setattr(fcntl, "flock", refuse(fault))
    mirror = serve(toy.folder, always=server.slow(0.1))
    pack = open_pack(toy.path, sources=mirror.url)
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: get(pack), range(16))) == {toy.cubins["k0"]}
    assert toy.cached(cache).read_bytes() == toy.cubins["k0"]
    assert (len(mirror.log) == 1) == locks_work


def test_a_stuck_lock_holder_cannot_outlast_the_deadline(toy, cache):
    with Cache(cache).lock(digest(toy.cubins["k0"]), 1):
        assert get(open_pack(toy.path, timeout=0.2)) == toy.cubins["k0"]


def test_the_first_release_and_this_one_share_their_locks(toy, serve, cache):
    """That release takes a plain flock on `locks/XXX.lock`, which must never be deleted."""
    sha256 = digest(toy.cubins["k0"])
    with Cache(cache).lock(sha256, 1):
        theirs = (cache / f"v1/locks/{sha256[:3]}.lock").open()
        with pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    mirror = serve(toy.folder)
    pack = open_pack(toy.path, sources=mirror.url)
    with theirs, ThreadPoolExecutor(1) as pool:
        assert os.fstat(theirs.fileno()).st_nlink == 1
        fcntl.flock(theirs, fcntl.LOCK_EX)
        ours = pool.submit(get, pack)
        time.sleep(0.1)
        Cache(cache).write("cubins", sha256, toy.cubins["k0"])
        fcntl.flock(theirs, fcntl.LOCK_UN)
        assert ours.result() == toy.cubins["k0"] and not mirror.log


def test_a_rival_that_removes_our_partial_file_loses_us_nothing(toy, cache, run, monkeypatch):
    """The first release clears orphans before it writes, and so does where locks fail."""
    replace, robbed = os.replace, set()

    def rob_once(partial, path):
        if path not in robbed:
            robbed.add(path)
            partial.unlink()
        replace(partial, path)

    monkeypatch.setattr(os, "replace", rob_once)
    assert run("fetch", toy.path, "--all").code == 0
    assert all(toy.cached(cache, name).read_bytes() == data for name, data in toy.cubins.items())


def test_a_fork_during_a_download(toy, serve):
    asked = threading.Event()
    mirror = serve(toy.folder, once=[lambda *request: asked.set() or server.slow(0.3)(*request)])
    pack = open_pack(toy.path, sources=mirror.url, timeout=3600)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(get, pack)
        asked.wait()
        assert exit_code(start(lambda: [get(pack, name) for name in ("k0", "k1")])) == 0
    assert (mirror.blob_gets, mirror.connections) == ([toy.blob(), toy.blob("k1")], 2)


def test_a_corrupt_file_is_fetched_again_or_called_corrupt(toy, serve, cache):
    url = toy.url(serve(toy.folder))
    get(open_pack(url))
    toy.cached(cache).write_bytes(toy.cubins["k0"][:-1] + b"?")
    with pytest.raises(FetchError, match="is corrupt"):
        get(open_pack(url, offline=True))
    assert get(open_pack(url)) == toy.cached(cache).read_bytes() == toy.cubins["k0"]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_an_unwritable_cache_warns_once_and_fails_a_prefetch(toy, monkeypatch, caplog, run, code):
    monkeypatch.setattr(Path, "mkdir" if code == errno.EROFS else "write_bytes", refuse(code))
    pack = open_pack(toy.path)
    assert [get(pack, name) for name in ("k0", "k1")] == [toy.cubins["k0"], toy.cubins["k1"]]
    [warning] = caplog.messages
    assert os.strerror(code) in warning and "CUBIN_LOADER_CACHE" in warning
    assert run("fetch", toy.path, "--all").code == 1


def test_users_can_share_a_cache_whatever_their_umask(toy, cache):
    cache.mkdir()
    cache.chmod(0o2775)
    assert exit_code(start(lambda: (os.umask(0o077), get(open_pack(toy.path))))) == 0
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in cache.rglob("*")}
    assert modes == {(True, 0o2775), (False, 0o664)}


def test_verify_finds_and_repairs(toy, serve, cache, run):
    assert run("fetch", toy.url(serve(toy.folder)), "--all").code == run("verify").code == 0
    damaged = [toy.cached(cache), *cache.glob("v1/manifests/*")]
    for path in damaged:
        path.write_bytes(b"")
    found = run("verify", "--json")
    assert (found.code, set(json.loads(found.out)["corrupt"])) == (1, set(map(str, damaged)))
    assert run("verify", "--repair").code == run("verify").code == 0
    assert toy.cached(cache).read_bytes() == toy.cubins["k0"]


def test_a_repair_that_cannot_tell_whose_a_file_is_keeps_it(toy, serve, cache, run):
    mirror = serve(toy.folder)
    run("fetch", toy.url(mirror), "--all")
    for path in (toy.cached(cache), *cache.glob("v1/manifests/*")):
        path.write_bytes(b"")
    mirror.always, mirror.faulty = server.status(503), ""
    result = run("verify", "--repair")
    assert (result.code, "HTTP 503" in result.out, toy.cached(cache).exists()) == (1, True, True)


def test_a_repair_says_what_it_could_only_remove(toy, cache, run):
    run("fetch", toy.path, "--all")
    toy.cached(cache).write_bytes(b"")
    result = run("verify", "--repair")
    assert result.code == 0 and f"removed: {toy.cached(cache)}" in result.out


def test_pruning_takes_the_oldest_and_only_its_own(toy, cache, run):
    run("fetch", toy.path, "--all")
    with Cache(cache).updating():
        pass
    foreign = [cache / name for name in ("notes", "v1/cubins/mine.cubin", "v1/partial/mine.part")]
    for path in foreign:
        path.write_text("mine")
    ages = zip(
        [*foreign, *(toy.cached(cache, k) for k in toy.cubins)], [99] * 4 + [9, 5], strict=True
    )
    for path, days in ages:
        os.utime(path, (time.time() - days * 86400,) * 2)
    get(open_pack(toy.path), "k1")  # which makes it the newest

    def left_after(*options):
        assert run("cache", "prune", *options).code == 0
        return [name for name in toy.cubins if toy.cached(cache, name).exists()]

    assert json.loads(run("cache", "--json").out)["bytes"] == 9000
    assert left_after("--older-than", "30d") == ["k1", "k2"]
    assert left_after("--max-size", "4 KiB") == ["k1"]
    assert left_after("--max-size", "0") == []
    assert all(path.exists() for path in foreign) and list(cache.rglob("*.lock"))


def test_a_prefetch_fails_unless_it_is_complete(toy, cache, run):
    (toy.folder / toy.blob("k1")).write_bytes((toy.folder / toy.blob()).read_bytes())
    result = run("fetch", toy.path, "--gpu", "90")
    assert (result.code, "1 of 2 cubins failed" in result.err) == (1, True)
    assert [path.name for path in cache.rglob("*.cubin")] == [toy.cached(cache).name]
    assert run("fetch", toy.path, "--gpu", "7.5").code == 1
