"""A failure at each file and network operation of each command that stores, one after another.

The command must then fail with its cause, or do all of its job. What was stored must stay whole.
A sweep takes a minute, so it takes every operation only where FAULT_SEEDS gives a number of sweeps,
as in CI. Elsewhere it takes a seeded sample.
"""

import errno
import fcntl
import io
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from support import server

from cubin_loader import settings
from cubin_loader.store import cache, download, installed, parallel

FULL_SWEEPS = int(os.environ.get("FAULT_SEEDS") or 0)
SEEDS = range(FULL_SWEEPS or 1)
FILE_CALLS = {
    os: "open stat scandir listdir mkdir chmod replace link unlink utime",
    io: "open",
    fcntl: "flock",
    Path: "write_bytes",
}
NETWORK_FAULTS = [
    (server.status(503), "HTTP 503"),
    (server.status(400), "HTTP 400"),
    (server.hang_up, "connection failed"),
    (server.content(b"<html>"), "web page"),
    (lambda handler, body: server.cut_short(handler, body or b"none"), "cut short"),
]


class Injector:
    """Counts operations, and fails one: once, each time that it recurs, or with all after it."""

    def __init__(self, root, monkeypatch, mirror):
        self.root, self.armed = str(root), False
        for owner, names in FILE_CALLS.items():
            for name in names.split():
                monkeypatch.setattr(owner, name, self._wrap(name, getattr(owner, name)))
        mirror.always, mirror.faulty = self._answer, ""

    def arm(self, at, draw):
        self.at, self.seen, self.causes, self.armed = at, [], set(), True
        self.lasting = draw.choice(["once", "always", "with the rest"])
        self.code = draw.choice([errno.EIO, errno.ENOSPC, errno.EACCES, errno.ESTALE])
        self.lost_rename, self.answer = draw.random() < 0.5, draw.choice(NETWORK_FAULTS)

    def _fails(self, operation):
        self.seen.append(operation)
        if len(self.seen) <= self.at:
            return False
        first = len(self.seen) == self.at + 1
        again = self.lasting == "always" and operation == self.seen[self.at]
        return first or again or self.lasting == "with the rest"

    def _wrap(self, name, real):
        def call(*arguments, **options):
            path = str(arguments[0]) if arguments else ""
            ours = self.armed and (path.startswith(self.root) or name == "flock")
            if not (ours and self._fails((name, path.rsplit(".", 2 * path.endswith(".part"))[0]))):
                return real(*arguments, **options)
            code = errno.ENOENT if name == "replace" and self.lost_rename else self.code
            code = errno.ENOLCK if name == "flock" else code
            self.causes.add(os.strerror(code))
            if name == "write_bytes":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                raise OSError(code, os.strerror(code))
            raise OSError(code, os.strerror(code), path)

        return call

    def _answer(self, handler, body):
        fault, cause = self.answer
        if self.armed and self._fails(("GET", handler.path)):
            self.causes.add(cause)
            return fault(handler, body)
        return server.serve(handler, body)


def stored(root):
    """Every file's bytes. A URL's qualified record is only a convenience, so it is left out."""
    files = {}
    for path in root.rglob("*"):
        if path.is_file() and path.suffix not in (".lock", ".part"):
            files[path] = path.read_bytes()
            if path.parent.name == "references" and b"http://" in files[path]:
                files[path] = json.loads(files[path]) | {"qualified": None}
    return files


@pytest.fixture
def scene(site, small, revoke, run, keys, toy, tmp_path, monkeypatch):
    """Sets up what is stored beforehand, all under one root, and gives the command."""
    root = tmp_path / "root"
    cache, bundle = root / "cache", root / "carried.bundle"
    monkeypatch.setenv("CUBIN_LOADER_CACHE", str(cache))
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(site.key.public))

    def must(*command):
        assert run(*command).code == 0

    def set_up(name):
        must("bundle", "export", toy.path, "--gpu", "8.0", "-o", bundle)
        must("bundle", "import", bundle)
        revoke(site.path, site.key, "next")
        if name in ("fetch again", "repair"):
            must("fetch", site.url, "--all")
        if name == "publish again":
            must("publish", site.path, "--to", root / "copy")
        revoke(site.path, site.key, "best")
        if name == "import":
            must("bundle", "export", site.path, "--all", "-o", bundle)
            for path in set(cache.glob("v1/cubins/*")) - {toy.cached(cache, "k2")}:
                path.unlink()
        if name == "repair":
            damaged = (site.path.read_bytes(), b"\x7fELF", b'"file"')
            for path, data in stored(cache).items():
                if isinstance(data, bytes) and any(mark in data for mark in damaged):
                    path.write_bytes(data[:-2])
        shutil.copytree(site.path.parent, root / "built")
        publish = ("--to", root / "copy", "--sign", keys("second").private)
        return root, {
            "fetch": ("fetch", site.url, "--all"),
            "fetch again": ("fetch", site.url, "--all"),
            "import": ("bundle", "import", bundle),
            "export": ("bundle", "export", site.pinned, "--all", "-o", bundle),
            "publish": ("publish", site.pinned, *publish, "--wheel", root / "dist"),
            "publish again": ("publish", root / "built" / small.name, *publish),
            "repair": ("verify", "--repair"),
        }[name]

    return set_up


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", ["fetch", "fetch again", "import", "export", "publish", "publish again", "repair"]
)
def test_each_operation_fails_in_turn(name, seed, scene, site, run, monkeypatch):
    root, command = scene(name)
    monkeypatch.setattr(parallel, "PARALLEL", 1)  # so that the operations have one order
    monkeypatch.setattr(download, "FIRST_DELAY", 0)
    monkeypatch.setattr(download, "ATTEMPTS", 2)
    monkeypatch.setattr(cache, "_UPDATE_SECONDS", 0)  # a lock whose release failed stays held
    monkeypatch.setattr(installed, "installed_folders", list)
    before, draw = stored(root), random.Random(seed)
    original = {path: path.is_file() and path.read_bytes() for path in sorted(root.rglob("*"))}
    injector = Injector(root, monkeypatch, site.mirror)

    def attempt(at):
        shutil.rmtree(root)
        root.mkdir()
        for path, data in original.items():
            path.mkdir() if data is False else path.write_bytes(data)
        download._failing.clear()
        download._resting_until.clear()
        settings.warn_once.cache_clear()
        injector.arm(at, draw)
        result = run(*command)
        injector.armed = False
        return result, stored(root)

    result, done = attempt(1 << 30)
    operations, failures = injector.seen, 0
    assert result.code == 0 and done != before and len(operations) > 20
    job = {path: data for path, data in done.items() if not is_incidental(path, name)}
    turns = list(enumerate(operations))
    for at, operation in turns if FULL_SWEEPS else draw.sample(turns, 16):
        result, after = attempt(at)
        where = f"{operation} failing {injector.lasting}: {result}"
        assert injector.causes, where
        assert all(after.get(path) in (data, done[path]) for path, data in before.items()), where
        assert all(data in (before.get(p), done.get(p)) for p, data in after.items()), where
        if result.code == 0:
            assert all(after.get(path) == data for path, data in job.items()), where
        else:
            failures += 1
            assert any(cause in result.out + result.err for cause in injector.causes), where
    assert failures


def is_incidental(path, name):
    """Exporting and publishing fill the cache on their way, and can do without it."""
    return name.startswith(("export", "publish")) and "cache" in path.parts[-4:]
