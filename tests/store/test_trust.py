"""Hashes, signatures and lock files."""

import json

import pytest
from support import server
from support.packs import get, write_toy

from cubin_loader import FetchError, SettingsError, TrustError, open_pack


@pytest.fixture
def signed(example_copy, keys, run, serve, tmp_path):
    """A signed pack's path, its URL with no hash, and the public key."""
    private, public = keys("publisher")
    assert run("publish", example_copy, "--to", tmp_path / "site", "--sign", private).code == 0
    name = example_copy.name
    return tmp_path / "site" / name, f"{serve(tmp_path / 'site').url}/{name}", public


def test_a_remote_manifest_needs_a_hash_a_signature_or_an_opt_out(toy, serve):
    mirror = serve(toy.folder)
    bare = f"{mirror.url}/{toy.path.name}"
    with pytest.raises(TrustError, match=r"CUBIN_LOADER_KEYS.*#sha256=.*CUBIN_LOADER_TRUST=any"):
        open_pack(bare)
    assert not mirror.log
    assert get(open_pack(bare, trust="any")) == toy.cubins["k0"]
    assert open_pack(bare, trust="any", offline=True).manifest.name == "toy"
    with pytest.raises(TrustError):
        open_pack(bare)


@pytest.mark.parametrize(("sha256", "words"), [("0" * 64, "not the one"), ("abc", "64 hex digits")])
def test_a_wrong_hash(toy, serve, cache, sha256, words):
    for place in (f"{serve(toy.folder).url}/{toy.path.name}", toy.path):
        with pytest.raises(TrustError, match=words):
            open_pack(f"{place}#sha256={sha256}")
    assert not list(cache.rglob("*.json"))


def test_a_login_page_in_place_of_a_manifest(toy, serve):
    with pytest.raises(FetchError, match="web page"):
        open_pack(toy.url(serve(toy.folder, always=server.content(b"<html>"), faulty="")))


def test_a_signature_vouches_online_and_offline(signed, keys):
    _, url, public = signed
    _, stranger = keys("stranger")
    public.write_bytes(b"\xef\xbb\xbf" + public.read_bytes().replace(b"\n", b"\r\n"))
    for offline in (False, True):
        assert open_pack(url, keys=[stranger, public], offline=offline).manifest.name == "example"
    with pytest.raises(TrustError, match="none of the trusted keys"):
        open_pack(url, keys=stranger)


@pytest.mark.parametrize("damage", ["changed", "unsigned", "renamed"])
def test_a_required_signature_that_fails(signed, cache, damage):
    path, url, public = signed
    signature = path.with_name(f"{path.name}.sig")
    if damage == "changed":
        path.write_bytes(path.read_bytes() + b" ")
    elif damage == "unsigned":
        signature.unlink()
    else:
        signature.rename(path.with_name("example-2.0.json.sig"))
        path, url = path.rename(path.with_name("example-2.0.json")), url.replace("-1.0", "-2.0")
    with pytest.raises(TrustError):
        open_pack(url, keys=public)
    with pytest.raises(TrustError):
        open_pack(path, keys=public, trust="signed")
    assert not list(cache.glob("v1/manifests/*"))


def test_a_signature_crosses_an_air_gap(signed, run, tmp_path, monkeypatch):
    path, url, public = signed
    run("bundle", "export", path, "--all", "-o", tmp_path / "b")
    monkeypatch.setenv("CUBIN_LOADER_TRUST", "signed")
    assert run("bundle", "import", tmp_path / "b").code == 1
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(public))
    assert run("bundle", "import", tmp_path / "b").code == 0
    assert open_pack(url, offline=True).manifest.name == "example"


def test_the_wrong_half_of_a_key_pair(signed, keys):
    with pytest.raises(SettingsError, match=r"not an unencrypted Ed25519 public key.*openssl"):
        open_pack(signed[1], keys=keys("other")[0])


def test_a_lock_file_pins_packs(toy, serve, run, tmp_path, monkeypatch):
    lock, mirror = tmp_path / "cubin-loader.lock", serve(toy.folder)
    assert run("lock", toy.url(mirror), "--file", lock).code == 0
    assert run("lock", "example", "--file", lock).code == 0
    assert list(json.loads(lock.read_text())["packs"]) == ["example", "toy"]
    lock.write_text(lock.read_text(), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("CUBIN_LOADER_LOCK", str(lock))
    newer = write_toy(toy.folder, version="2.0", seed=1)
    assert get(open_pack("toy", cache=tmp_path / "empty")) == toy.cubins["k0"]
    assert open_pack("toy", sources=toy.folder).manifest.version == "1.0"
    for other in (newer.path, newer.url(mirror), "moe"):
        with pytest.raises(TrustError, match="run: cubin-loader lock"):
            open_pack(other)
    toy.path.write_bytes(toy.path.read_bytes() + b" ")
    with pytest.raises(TrustError):
        open_pack("toy", cache=tmp_path / "another")
