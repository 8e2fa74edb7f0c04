"""Hosts with no home, closed folders and odd mounts."""

import ctypes
import errno
import json
import os
import pickle
import pwd
from pathlib import Path

import pytest
from support.packs import get, in_a_child

from cubin_loader import Gpu, SettingsError, open_pack
from cubin_loader.settings import resolve

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def bound_by_modes(work):
    """In a child with no capabilities, since root may otherwise enter any folder."""

    def without_rights():
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0
        work()

    in_a_child(without_rights)


def refuse(monkeypatch, code, *calls):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    for call in calls:
        monkeypatch.setattr(os, call, fail)


@pytest.fixture
def no_home(monkeypatch, tmp_path):
    def no_entry(user):
        raise KeyError(user)

    for name in ("HOME", "XDG_CACHE_HOME", "CUBIN_LOADER_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_entry)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.mark.parametrize(
    "host", ["no home", "closed home", "closed cache", "closed inside", "a file", "no rename"]
)
def test_the_wheels_cubins_need_no_cache(host, no_home, tmp_path, monkeypatch, run):
    place, export = tmp_path / "place", ("bundle", "export", "example", "--gpu", "9.0", "-o")
    assert run(*export, tmp_path / "b").code == 0
    if host != "no home":
        monkeypatch.setenv("HOME" if host == "closed home" else "CUBIN_LOADER_CACHE", str(place))
    if host == "a file":
        place.touch()
    elif host == "no rename":
        refuse(monkeypatch, errno.ENOENT, "replace", "rename")
    elif host == "closed inside":
        (place / "v1").mkdir(0, parents=True)
    else:
        place.mkdir(0)

    def live():
        for location in ("example", "example-1.0"):
            assert (
                open_pack(location).select("add", device=Gpu("9.0"), n=4).fetch()[:4] == b"\x7fELF"
            )
        assert run("doctor", "--gpu", "9.0", "--check").code == run("list").code == 0
        assert run(*export, tmp_path / "again").code == (host == "no rename")
        for command in (["fetch", "example", "--gpu", "9.0"], ["bundle", "import", tmp_path / "b"]):
            result = run(*command)
            assert (result.code, "CUBIN_LOADER_CACHE" in result.err) == (1, True)
        assert not list(Path().iterdir())

    bound_by_modes(live)
    for folder in (place, place / "v1"):
        if os.path.isdir(folder):  # noqa: PTH112
            folder.chmod(0o700)


def test_with_no_home_the_errors_say_so(no_home, toy, serve, caplog):
    assert get(open_pack(toy.url(serve(toy.folder)))) == toy.cubins["k0"]
    [warning] = caplog.messages
    assert "HOME is not set" in warning and "CUBIN_LOADER_CACHE" in warning
    assert pickle.loads(pickle.dumps(settings := resolve())) == settings
    assert not settings.tuning.exists()
    for location, options in (("~/a.json", {}), ("example", {"cache": "~/c"})):
        with pytest.raises(SettingsError, match="set HOME"):
            open_pack(location, **options)


@pytest.mark.parametrize(
    ("code", "calls"),
    [
        (errno.EPERM, ("chmod", "fchmod")),
        (errno.ENOTSUP, ("chmod", "fchmod", "utime")),
        (errno.EPERM, ("link",)),
        (errno.ENOSYS, ("link",)),
    ],
)
def test_a_mount_with_no_modes_or_hard_links(round_trip, tmp_path, monkeypatch, code, calls):
    refuse(monkeypatch, code, *calls)
    round_trip(tmp_path / "site")
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize("closed", ["cubins/*", "manifests/*", "references/*", "cubins", "."])
def test_verify_fails_on_what_it_cannot_read(toy, serve, cache, run, closed):
    run("fetch", toy.url(serve(toy.folder)), "--all")
    path = min((cache / "v1").glob(closed)) if "*" in closed else cache / "v1" / closed
    path.chmod(0)

    def verify():
        result = run("verify")
        assert result.code == 1 and "Permission denied" in result.out + result.err
        mended = closed in ("cubins/*", "manifests/*")
        assert run("verify", "--repair").code == run("verify").code == (not mended)

    bound_by_modes(verify)
    path.chmod(0o700)


def test_a_closed_source_is_not_passed_over_in_silence(tmp_path, caplog):
    (tmp_path / "closed").mkdir(0)

    def look():
        open_pack("example", sources=tmp_path / "closed")
        assert "Permission denied" in caplog.text

    bound_by_modes(look)
    (tmp_path / "closed").chmod(0o700)


@pytest.mark.parametrize(
    "command",
    ["bundle export P --all -o out", "publish P --to out", "publish P --wheel out", "lock P"],
)
def test_a_full_disk_names_the_file(small, run, monkeypatch, tmp_path, command):
    def full(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", full)
    result = run(*(small if word == "P" else word for word in command.split()))
    said = result.err.splitlines()[-1]
    assert result.code == 1 and "No space left on device. Free some space" in said
    assert "None" not in said and ".part" not in said and ("out" in said or ".lock" in said)


def test_the_doctor_reports_a_cache_that_it_cannot_read(cache, run):
    cache.mkdir(0)

    def examine():
        found = json.loads(run("doctor", "--gpu", "9.0", "--json").out)["cache"]
        assert not found["writable"] and "Permission denied" in found["problem"]

    bound_by_modes(examine)
    cache.chmod(0o700)
