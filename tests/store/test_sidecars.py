"""A signature is never dropped. Only a definite "not there" means that a pack has none."""

import json
import shutil
import zipfile

import pytest
from support import server

from cubin_loader import open_pack

UNSURE = {
    "503": server.status(503),
    "403": server.status(403),
    "hang up": server.hang_up,
    "login page": server.content(b"<html>"),
    "junk": server.content(b"junk"),
}


@pytest.fixture(params=["bundle export --all -o", "publish --to", "publish --wheel"])
def copy(request, run, tmp_path):
    """Copies a pack by each command in turn. Gives the result, and the names that came along."""

    def command(location, *options):
        *words, option = request.param.split()
        result = run(*words, location, option, out := tmp_path / "out", *options)
        files = [out] if out.is_file() else list(out.glob("*"))
        zips = [zipfile.ZipFile(file).namelist() for file in files if zipfile.is_zipfile(file)]
        names = zips[0] if zips else map(str, files)
        return result, {name.split("small-1.0.")[-1] for name in names}

    return command


@pytest.mark.parametrize("fault", UNSURE.values(), ids=UNSURE)
def test_an_unsure_answer_stops_the_copy(site, copy, fault):
    site.mirror.always, site.mirror.faulty = fault, site.signature.name
    result, names = copy(site.pinned)
    assert (result.code, names) == (1, set())
    assert site.signature.name in result.err and "--allow-unsigned" in result.err


def test_a_flag_goes_on_with_a_warning(site, copy, caplog):
    site.mirror.always, site.mirror.faulty = server.status(403), site.signature.name
    result, names = copy(site.pinned, "--allow-unsigned")
    assert (result.code, "json" in names, "json.sig" in names) == (0, True, False)
    assert "cannot tell" in caplog.text


@pytest.mark.parametrize("file", ["qualified.json", "quirks.json"])
def test_nor_are_the_other_files_dropped(site, copy, revoke, file):
    revoke(site.path, site.key)
    site.mirror.always, site.mirror.faulty = server.status(503), f"small-1.0.{file}"
    assert copy(site.pinned)[0].code == 1
    site.mirror.always = None
    assert copy(site.pinned)[1] >= {"json", "json.sig", "qualified.json", "quirks.json"}


def test_a_404_means_unsigned(site, copy):
    site.signature.unlink()
    result, names = copy(site.pinned)
    assert (result.code, "json.sig" in names) == (0, False)


@pytest.mark.parametrize("signed", [True, False])
def test_an_offline_export_is_the_same_as_one_online(site, run, tmp_path, monkeypatch, signed):
    if not signed:
        site.signature.unlink()
    export = ("bundle", "export", site.pinned, "--all", "-o")
    assert run(*export, tmp_path / "online").code == 0
    monkeypatch.setenv("CUBIN_LOADER_OFFLINE", "1")
    assert "cannot tell" in run(*export, tmp_path / "offline").err
    monkeypatch.setenv("CUBIN_LOADER_OFFLINE", "0")
    assert run("fetch", site.pinned, "--all").code == 0
    monkeypatch.setenv("CUBIN_LOADER_OFFLINE", "1")
    assert run(*export, tmp_path / "offline").code == 0
    assert (tmp_path / "offline").read_bytes() == (tmp_path / "online").read_bytes()


def test_a_mirror_gives_the_signature_of_a_home_that_is_down(
    site, run, serve, tmp_path, monkeypatch
):
    down = serve(site.path.parent, always=server.status(503), faulty="")
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", site.mirror.url)
    location = site.pinned.replace(site.mirror.url, down.url)
    assert run("bundle", "export", location, "--all", "-o", tmp_path / "b").code == 0
    assert open_pack(tmp_path / "b", trust="signed", keys=site.key.public).manifest.name == "small"


@pytest.mark.parametrize("server_has", ["the same", "no signature", "another manifest"])
def test_an_unchecked_read_keeps_the_cached_signature(site, run, chosen, tmp_path, server_has):
    assert chosen(site.url, keys=site.key.public) == "best"
    if server_has == "no signature":
        site.signature.unlink()
    elif server_has == "another manifest":
        site.path.write_text(site.path.read_text() + " ")
    assert run("validate", site.url).code == 0
    assert run("publish", site.url, "--to", tmp_path / "copy").code == 0
    assert run("lock", site.pinned, "--file", tmp_path / "lock").code == 0
    assert chosen(site.url, keys=site.key.public, offline=True) == "best"


def test_a_second_signer_adds_to_the_first(site, small, keys, run, tmp_path):
    second, third = keys("second"), keys("third")
    assert run("publish", small, "--to", site.path.parent, "--sign", second.private).code == 0
    assert run("publish", small, "--to", site.path.parent).code == 0
    assert run("publish", site.url, "--to", tmp_path / "copy", "--sign", third.private).code == 0
    for key in (site.key, second, third):
        assert open_pack(tmp_path / "copy", trust="signed", keys=key.public)
    assert len(json.loads(site.signature.read_text())["ed25519"]) == 2


def test_an_unsigned_bundle_does_not_unsign_an_import(site, small, run, chosen, tmp_path, cache):
    small.with_name("small-1.0.qualified.json").unlink()
    for name, manifest in (("signed", site.path), ("bare", small)):
        run("bundle", "export", manifest, "--all", "-o", tmp_path / name)
    shutil.rmtree(cache)
    assert [run("bundle", "import", tmp_path / name).code for name in ("signed", "bare")] == [0, 0]
    assert chosen("small", trust="signed", keys=site.key.public) == "best"
    assert run("bundle", "export", "small", "--all", "-o", tmp_path / "again").code == 0
    assert (tmp_path / "again").read_bytes() == (tmp_path / "signed").read_bytes()
