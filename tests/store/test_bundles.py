import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import tty
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.packs import get, write_toy

from cubin_loader import CubinLoaderError, FetchError, Gpu, open_pack
from cubin_loader.settings import resolve
from cubin_loader.store.bundles import import_bundle, zip_of
from kernel_manifest.source_layout import compress, digest

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def bundle(toy, tmp_path, run, cache):
    assert run("bundle", "export", toy.path, "--gpu", "9.0", "-o", tmp_path / "a.bundle").code == 0
    shutil.rmtree(cache)
    return tmp_path / "a.bundle"


def members(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_it_holds_what_the_gpus_can_select_and_is_reproducible(toy, bundle, run, serve, tmp_path):
    assert members(bundle).keys() == {"bundle.json", toy.path.name, toy.blob(), toy.blob("k1")}
    run("bundle", "export", toy.url(serve(toy.folder)), "--gpu", "sm_90", "-o", tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == bundle.read_bytes()


def test_kernels_that_a_quirk_blocks_today_are_in_it(run, tmp_path):
    run("bundle", "export", "moe", "--gpu", "9.0,8.6", "-o", tmp_path / "moe.bundle")
    pack = open_pack(tmp_path / "moe.bundle", allow_quirks=["unordered-sum"], cache=tmp_path / "c")
    assert any("finalize" in name for name in pack.preload(device=Gpu("9.0")))
    assert pack.preload(device=Gpu("8.6"))


def test_an_import_opens_by_name_and_by_url(toy, bundle, run, serve):
    assert run("bundle", "import", bundle).code == 0
    bundle.unlink()
    for location in ("toy", "toy-1.0", toy.url(serve(toy.folder))):
        assert get(open_pack(location, offline=True), "k1") == toy.cubins["k1"]


def test_other_bytes_under_an_imported_version_need_a_flag(toy, bundle, run, tmp_path, cache):
    other = write_toy(tmp_path / "other", seed=1)
    run("bundle", "export", other.path, "--all", "-o", tmp_path / "other.bundle")
    shutil.rmtree(cache)
    assert run("bundle", "import", bundle).code == run("bundle", "import", bundle).code == 0
    refused = run("bundle", "import", tmp_path / "other.bundle")
    assert (refused.code, "--replace" in refused.err) == (1, True)
    assert get(open_pack("toy")) == toy.cubins["k0"] and not other.cached(cache).exists()
    assert run("bundle", "import", tmp_path / "other.bundle", "--replace").code == 0
    assert get(open_pack("toy")) == other.cubins["k0"]


@pytest.mark.parametrize("exists", [True, False])
def test_an_export_goes_through_a_link(toy, bundle, run, tmp_path, exists):
    link, real = tmp_path / "link", tmp_path / "real"
    link.symlink_to("real")
    if exists:
        real.touch(0o600)
    assert run("bundle", "export", toy.path, "--gpu", "9.0", "-o", link).code == 0
    assert link.is_symlink() and real.read_bytes() == bundle.read_bytes()
    assert not exists or stat.S_IMODE(real.stat().st_mode) == 0o600


def test_an_export_goes_through_a_pipe_or_a_device(toy, bundle, run, tmp_path):
    export = ("bundle", "export", toy.path, "--gpu", "9.0", "-o")
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        assert run(*export, pipe).code == 0
        assert received.result() == bundle.read_bytes() and pipe.is_fifo()
    with tempfile.TemporaryFile() as nameless:
        assert run(*export, f"/dev/fd/{nameless.fileno()}").code == 0
        assert nameless.read() == bundle.read_bytes()
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    with os.fdopen(ours, "rb") as terminal, os.fdopen(theirs, "wb"), ThreadPoolExecutor(1) as pool:
        received = pool.submit(terminal.read, bundle.stat().st_size)
        assert run(*export, device := Path(os.ttyname(theirs))).code == 0
        assert received.result() == bundle.read_bytes() and device.is_char_device()


def test_an_export_to_standard_output_is_the_bundle_alone(toy, bundle):
    export = ("bundle", "export", toy.path, "--gpu", "9.0", "-o", "/dev/fd/1")
    sent = subprocess.check_output([sys.executable, "-m", "cubin_loader", *export])
    assert sent == bundle.read_bytes()


def test_a_damaged_name_cannot_hide_a_signature(site, run, tmp_path):
    run("bundle", "export", site.path, "--all", "-o", path := tmp_path / "b")
    before, _, after = path.read_bytes().rpartition(b".json.sig")
    path.write_bytes(before + b".json.sug" + after)
    assert "damaged" in run("bundle", "import", path).err


def test_it_serves_as_a_source_unopened(toy, bundle):
    shutil.rmtree(toy.folder / "blobs")
    pack = open_pack("toy", sources=bundle, offline=True)
    assert get(pack) == toy.cubins["k0"]
    with pytest.raises(FetchError, match="not in this bundle"):
        pack.preload(device=Gpu("8.0"))


def test_with_no_network_at_all(run, tmp_path, cache, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("needs the right to make a network namespace")
    run("bundle", "export", "moe", "--gpu", "9.0", "-o", tmp_path / "moe.bundle")
    shutil.rmtree(cache)
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", str(tmp_path / "nothing"))
    for command in (["bundle", "import", tmp_path / "moe.bundle"], ["demo", "--gpu", "9.0"]):
        result = subprocess.run([*NO_NETWORK, sys.executable, "-m", "cubin_loader", *command])
        assert result.returncode == 0


def test_one_wrong_cubin_keeps_all_of_it_out(toy, bundle, run, cache):
    bundle.write_bytes(zip_of(members(bundle) | {toy.blob("k1"): compress(bytes(3000))}))
    result = run("bundle", "import", bundle)
    assert (result.code, "k1" in result.err, cache.exists()) == (1, True, False)


def test_member_names_write_nothing(bundle, run, tmp_path):
    strays = {"../stray": b"x", str(tmp_path / "stray"): b"x", "blobs/../../../stray": b"x"}
    bundle.write_bytes(zip_of(members(bundle) | strays))
    assert run("bundle", "import", bundle).code == 0
    assert not list(tmp_path.parent.rglob("stray"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"schema_version": 2}, "upgrade cubin-loader"),
        ({"manifest": "../x.json"}, "is not a bundle"),
    ],
)
def test_a_bad_index(bundle, run, changes, words):
    files = members(bundle)
    files["bundle.json"] = json.dumps(json.loads(files["bundle.json"]) | changes).encode()
    bundle.write_bytes(zip_of(files))
    result = run("bundle", "import", bundle)
    assert (result.code, words in result.err) == (1, True)


@given(st.data())
def test_any_damage_gives_an_error_or_the_right_cubins(toy, bundle, data):
    damaged = bytearray(bundle.read_bytes())
    places = st.integers(0, len(damaged) - 1) | st.integers(len(damaged) - 450, len(damaged) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=4)):
        damaged[place] = byte
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "b")).write_bytes(damaged[: data.draw(st.none() | places)])
        try:
            import_bundle(path, resolve(cache=folder))
            expected = {digest(toy.cubins[name]) for name in ("k0", "k1")}
        except CubinLoaderError:
            expected = set()
        assert {digest(p.read_bytes()) for p in Path(folder).rglob("*.cubin")} == expected
