import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from support.packs import write_toy
from support.server import Mirror

from cubin_loader import Gpu, open_pack
from kernel_manifest.source_layout import digest


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "source", ["sm_90", "sm_90a", "sm_80"])


class Key(NamedTuple):
    private: Path
    public: Path


@pytest.fixture
def keys(tmp_path):
    ed25519 = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ed25519")
    from cryptography.hazmat.primitives import serialization as s

    def make(name):
        key, pem = ed25519.Ed25519PrivateKey.generate(), s.Encoding.PEM
        private, public = tmp_path / f"{name}.pem", tmp_path / f"{name}.pub.pem"
        private.write_bytes(key.private_bytes(pem, s.PrivateFormat.PKCS8, s.NoEncryption()))
        public.write_bytes(key.public_key().public_bytes(pem, s.PublicFormat.SubjectPublicKeyInfo))
        return Key(private, public)

    return make


@pytest.fixture
def example_copy(example_copy):
    """A released version, which never changes."""
    return example_copy.with_name("example-1.0.json")


@pytest.fixture
def small(example_copy):
    """`small-1.0`, with two real cubins: `best` and `next`, of the op `op`."""
    manifest = json.loads(example_copy.read_text())
    kernels = [k for k in manifest["kernels"] if k["target"] == "sm_90"][:2]
    for kernel, name, priority in zip(kernels, ("best", "next"), (1, 0), strict=True):
        kernel.update(name=name, op="op", priority=priority, attributes={}, requires={})
    path = example_copy.with_name("small-1.0.json")
    path.write_text(json.dumps(manifest | {"name": "small", "kernels": kernels, "gpus": []}))
    record = example_copy.name.replace(".json", ".qualified.json")
    shutil.copy(example_copy.with_name(record), path.with_name("small-1.0.qualified.json"))
    return path


class Site(NamedTuple):
    """`small`, signed and published in a folder that a web server serves."""

    path: Path
    mirror: Mirror
    key: Key

    @property
    def url(self):
        return f"{self.mirror.url}/{self.path.name}"

    @property
    def pinned(self):
        return f"{self.url}#sha256={digest(self.path.read_bytes())}"

    @property
    def signature(self):
        return self.path.with_name(f"{self.path.name}.sig")

    @property
    def revocations(self):
        return self.path.with_name("small-1.0.quirks.json")


@pytest.fixture
def site(small, keys, run, serve, tmp_path):
    key, folder = keys("publisher"), tmp_path / "site"
    assert run("publish", small, "--to", folder, "--sign", key.private).code == 0
    return Site(folder / small.name, serve(folder), key)


@pytest.fixture
def revoke(run, tmp_path):
    def command(location, key, kernel="best", rule="hangs"):
        rules = [{"id": rule, "reason": "It hangs.", "match": {"name": kernel}}]
        (path := tmp_path / "rules.json").write_text(json.dumps({"quirks": rules}))
        return run("revoke", location, "--quirks", path, "--sign", key.private)

    return command


@pytest.fixture
def chosen():
    """The kernel of `small` that is selected. Its cubin must be at hand too."""

    def name(location, **settings):
        kernel = open_pack(location, **settings).select("op", device=Gpu("9.0"))
        assert kernel.fetch().startswith(b"\x7fELF")
        return kernel.name

    return name


@pytest.fixture
def launch():
    """Starts a real server on a port of loopback, and gives its host. CI sets REQUIRE_SERVERS."""
    with ExitStack() as stack:

        def start(program, arguments, port, **variables):
            if not (path := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")):
                stop = pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip
                stop(f"needs {program}")
            options = {"stdout": subprocess.DEVNULL, "env": os.environ | variables}
            process = stack.enter_context(subprocess.Popen([path, *arguments], **options))
            stack.callback(process.kill)
            while process.poll() is None:
                with (
                    suppress(ConnectionRefusedError),
                    socket.create_connection(("127.0.0.1", port)),
                ):
                    return f"127.0.0.1:{port}"
                time.sleep(0.05)
            pytest.fail(f"{program} did not start")

        yield start


@pytest.fixture
def round_trip(small, keys, run, revoke, chosen, tmp_path, monkeypatch):
    """All that a publisher and a user do with a kind of source. Gives the manifest's address."""

    def through(place):
        first, second = keys("first"), keys("second")
        for key in (first, second, second):
            published = run("publish", small, "--to", place, "--sign", key.private)
            assert published.code == 0, published.err
        pinned = published.out.strip()
        url = pinned.partition("#")[0]
        assert url == f"{place}/{small.name}" and chosen(pinned) == "best"
        for key in (first, second):
            assert chosen(url, keys=key.public, cache=tmp_path / key.public.stem) == "best"
        assert chosen("small-1.0", sources=place, keys=first.public, cache=tmp_path / "c") == "best"
        assert chosen(small, sources=place, cache=tmp_path / "d") == "best"

        assert revoke(url, first).code == 0
        with monkeypatch.context() as patch:
            patch.setenv("CUBIN_LOADER_KEYS", str(first.public))
            assert run("fetch", url, "--all").code == 0
        assert chosen(pinned, offline=True) == "next"
        assert run("publish", url, "--to", tmp_path / "copy").code == 0
        assert len(list((tmp_path / "copy").glob("small-1.0*"))) == 4

        changed = json.loads(original := small.read_text()) | {"description": "Changed"}
        small.write_text(json.dumps(changed))
        assert "already published" in run("publish", small, "--to", place).err
        small.write_text(original)
        assert run("list", f"{place}/other-1.json#sha256={'0' * 64}").code == 1
        return pinned

    return through
