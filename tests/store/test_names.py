"""Which pack a name opens, and where an installed pack's cubins come from."""

import json
import shutil
import sys

import pytest
from support import server
from support.packs import get, write_toy

from cubin_loader import FetchError, TrustError, open_pack
from cubin_loader.catalog import open_catalog
from cubin_loader.qualify import find_check
from cubin_loader.store.sources import wheels


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as pip does, and gives its package's folder."""
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)

    def lay_out(package, entries=None):
        (info := site / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        entries = entries or f"[cubin_loader.packs]\n{package} = {package}\n"
        (info / "entry_points.txt").write_bytes(entries.encode("latin-1"))
        (site / package).mkdir()
        sys.path_importer_cache.pop(str(site), None)
        return site / package

    return lay_out


@pytest.fixture
def carry(run, tmp_path):
    def export_and_import(toy):
        assert run("bundle", "export", toy.path, "--all", "-o", tmp_path / "b").code == 0
        return run("bundle", "import", tmp_path / "b")

    return export_and_import


def test_sources_then_wheels_then_imports(install, carry, run, tmp_path, monkeypatch):
    wheel = write_toy(install("own"), version="1.0", seed=1)
    newer = write_toy(tmp_path / "newer", version="2.0", seed=2)
    said = carry(newer).out
    assert "the name toy opens toy-1.0" in said and "hides toy-2.0" in said
    assert get(open_pack("toy")) == wheel.cubins["k0"]
    assert get(open_pack("toy-2.0")) == newer.cubins["k0"]

    assert "the name toy-1.0 opens" in carry(write_toy(tmp_path / "twin", seed=3)).out
    assert get(open_pack("toy-1.0")) == wheel.cubins["k0"]

    older = write_toy(tmp_path / "older", version="0.5", seed=4)
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", str(older.folder))
    assert get(open_pack("toy")) == older.cubins["k0"]
    hidden = json.loads(run("doctor", "--gpu", "9.0", "--json").out)["hidden"]
    assert {(h["name"], h["opens"]["pack"], h["hides"]["pack"]) for h in hidden} >= {
        ("toy", "toy-0.5", "toy-1.0"),
        ("toy", "toy-0.5", "toy-2.0"),
        ("toy-1.0", "toy-1.0", "toy-1.0"),
    }
    assert f"which hides toy-1.0 in {wheel.folder}" in run("doctor").out


@pytest.mark.parametrize("where", ["this package", "its own wheel"])
@pytest.mark.parametrize("mirror_has", ["it", "nothing", "a fault"])
def test_a_mirror_comes_first_and_the_wheel_last(
    where, mirror_has, install, serve, tmp_path, monkeypatch
):
    toy = write_toy(install("own") if where == "its own wheel" else tmp_path / "embedded")
    if where == "this package":
        monkeypatch.setattr(wheels, "EMBEDDED", toy.folder)
    fault = {"it": None, "nothing": server.status(404), "a fault": server.status(503)}[mirror_has]
    mirror = serve(toy.folder, always=fault)
    assert get(open_pack("toy", sources=mirror.url)) == toy.cubins["k0"]
    assert mirror.blob_gets == [toy.blob()]


def test_embedded_stands_for_every_wheel(install, serve, tmp_path):
    toy = write_toy(install("own"))
    mirror, loose = serve(toy.folder), shutil.copy(toy.path, tmp_path)
    for location in ("toy", loose):
        pack = open_pack(location, sources=["embedded", mirror.url], cache=tmp_path / "c")
        assert get(pack) == toy.cubins["k0"] and not mirror.log
        shutil.rmtree(tmp_path / "c")
    with pytest.raises(FetchError, match="elsewhere"):
        get(open_pack(loose, sources=tmp_path / "elsewhere"))


@pytest.mark.parametrize(
    "entries",
    [
        "[cubin_loader.packs]\nbad = gone",
        "[cubin_loader.packs]\nbad = gone.inner",
        "[cubin_loader.packs]\nbad = broken.inner",
        "[cubin_loader.packs]\nbad = not a name!",
        "[cubin_loader.packs]\nbad = .relative",
        "[cubin_loader.packs]\nbad =",
        "[cubin_loader.packs]\nno equals sign",
        "[cubin_loader.packs]\nbad = caf\xe9",
        "[console_scripts]\nno equals sign",
    ],
)
def test_a_broken_entry_point_hides_no_other_pack(install, entries, caplog, run):
    first = write_toy(install("a_pack"), name="first")
    (install("broken", entries) / "__init__.py").write_text("raise SystemExit('it was run')")
    last = write_toy(install("z_pack"), name="last", seed=1)
    assert [get(open_pack(name)) for name in ("first", "last")] == [
        toy.cubins["k0"] for toy in (first, last)
    ]
    assert run("doctor", "--gpu", "9.0", "--check").code == 0
    assert find_check(open_catalog("example"), None) == "cubin_loader.example:check"
    assert ("broken" in caplog.text) == ("cubin_loader.packs" in entries)


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    """This package, with an old and a new version of one pack."""
    monkeypatch.setattr(wheels, "EMBEDDED", folder := tmp_path / "embedded")
    write_toy(folder, version="0.1.0")
    return write_toy(tmp_path / "old", version="0.1.0"), write_toy(folder, version="0.2.0", seed=1)


@pytest.mark.parametrize("kept_in", ["cache", "import", "bundle", "folder", "web mirror"])
@pytest.mark.parametrize("offline", [False, True])
def test_an_old_copy_does_not_hold_back_a_newer_wheel(
    upgraded, kept_in, offline, run, carry, serve, tmp_path
):
    old, new = upgraded
    mirror = serve(old.folder)
    if kept_in == "cache":
        assert run("fetch", old.url(mirror), "--all").code == 0
    elif kept_in in ("import", "bundle"):
        carry(old)
    sources = {"bundle": tmp_path / "b", "folder": old.folder, "web mirror": mirror.url}
    settings = {"sources": sources.get(kept_in), "offline": offline}
    assert get(open_pack("toy-0.2.0", **settings)) == new.cubins["k0"]
    assert get(open_pack("toy-0.1.0", **settings)) == old.cubins["k0"]


def test_a_lock_on_the_old_version_says_how_to_lock_again(upgraded, run, tmp_path, monkeypatch):
    _, new = upgraded
    lock = tmp_path / "my.lock"
    assert run("lock", "toy-0.1.0", "--file", lock).code == 0
    with pytest.raises(TrustError, match=r"pins toy-0\.1\.0") as caught:
        open_pack("toy-0.2.0", lock=lock)
    assert run(*str(caught.value).split("run: cubin-loader ")[1].split()).code == 0
    assert get(open_pack("toy-0.2.0", lock=lock)) == new.cubins["k0"]
    monkeypatch.setenv("CUBIN_LOADER_LOCK", str(lock))
    assert run("doctor", "--gpu", "9.0", "--check").code == 0
