"""Signed quirk rules that a publisher adds to a released pack."""

import base64
import itertools
import json
import shutil
import time
from pathlib import Path

import pytest
from support import server

from cubin_loader import Gpu, NoKernelError, open_pack

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def trusting(site, monkeypatch):
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(site.key.public))


def test_fetch_picks_it_up_and_a_start_makes_no_request(site, trusting, revoke, run, chosen, small):
    assert run("fetch", site.url, "--all").code == 0
    before = site.path.read_bytes()
    assert revoke(site.path, site.key).code == 0 and site.path.read_bytes() == before
    assert chosen(site.url) == "best"
    assert "revoked by hangs: It hangs." in run("fetch", site.pinned, "--all").out
    site.mirror.log.clear()
    assert [chosen(place, keys=[]) for place in (site.pinned, small)] == ["next", "next"]
    assert chosen(site.url) == "next" and not site.mirror.log
    assert chosen(site.url, allow_quirks=["hangs"]) == "best"


def test_a_bundle_carries_it(site, revoke, run, chosen, tmp_path, cache, monkeypatch):
    revoke(site.path, site.key)
    assert run("bundle", "export", site.pinned, "--all", "-o", bundle := tmp_path / "b").code == 0
    shutil.rmtree(cache)
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(site.key.public))
    monkeypatch.setenv("CUBIN_LOADER_OFFLINE", "1")
    assert chosen(bundle) == chosen("small", sources=bundle) == "next"
    assert run("bundle", "import", bundle).code == 0
    assert chosen("small") == chosen(site.pinned) == "next"
    assert "revocation hangs blocks 1 kernels" in run("doctor", "--gpu", "9.0").out
    assert run("bundle", "export", "small", "--all", "-o", tmp_path / "again").code == 0
    assert (tmp_path / "again").read_bytes() == bundle.read_bytes()


def test_a_mirror_revokes_kernels_in_the_wheel(example_copy, keys, run, serve, revoke, monkeypatch):
    key, name = keys("k"), open_pack("example-1.0").select("add", device=Gpu("9.0"), n=4).name
    assert "installed copy" in revoke("example", key, name).err
    assert revoke(example_copy, key, name).code == 0
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(key.public))
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", serve(example_copy.parent).url)
    assert run("fetch", "example-1.0", "--gpu", "9.0").code == 0
    with pytest.raises(NoKernelError, match="It hangs"):
        open_pack("example-1.0", sources=[]).select("add", device=Gpu("9.0"), n=4, name=name)


def test_rules_add_up_and_can_be_lifted(site, trusting, revoke, run, chosen):
    revoke(site.path, site.key)
    revoke(site.path, site.key, "next", "faults")
    run("fetch", site.url, "--all")
    with pytest.raises(NoKernelError, match=r"(?s)hangs.*faults"):
        chosen(site.url)
    lift = ("revoke", site.path, "--sign", site.key.private, "--lift")
    assert "there are: hangs, faults" in run(*lift, "typo").err
    assert run(*lift, "hangs").code == run("fetch", site.url, "--all").code == 0
    assert chosen(site.url) == "best"


@pytest.mark.parametrize("then", ["an older file", "no file", "an older bundle", "a prune"])
def test_nothing_older_lifts_a_rule(site, trusting, revoke, run, chosen, tmp_path, then):
    revoke(site.path, site.key, "next")
    older = site.revocations.read_bytes()
    run("bundle", "export", site.path, "--all", "-o", tmp_path / "b")
    revoke(site.path, site.key, "best")
    run("fetch", site.url, "--all")
    site.revocations.write_bytes(older)
    if then == "no file":
        site.revocations.unlink()
    elif then == "an older bundle":
        assert run("bundle", "import", tmp_path / "b").code == 0
    elif then == "a prune":
        run("cache", "prune", "--max-size", "0")
        site.revocations.unlink()
    assert run("fetch", site.url, "--all").code == 0
    assert chosen(site.url) == chosen(site.path) == "next"


def test_a_stale_mirror_neither_hides_it_nor_overwrites_it(
    site, trusting, revoke, run, chosen, serve, tmp_path, monkeypatch
):
    revoke(site.path, site.key, "next")
    run("publish", site.path, "--to", stale := tmp_path / "stale")
    revoke(site.path, site.key, "best")
    assert run("publish", stale / site.path.name, "--to", site.path.parent).code == 0
    monkeypatch.setenv("CUBIN_LOADER_SOURCES", serve(stale).url)
    assert run("fetch", site.pinned, "--all").code == 0
    assert chosen(site.pinned) == "next"


@pytest.mark.parametrize("first", ["here", "there"])
def test_rules_made_in_two_places_do_not_displace_each_other(
    site, small, trusting, revoke, run, caplog, monkeypatch, first
):
    monkeypatch.setattr(time, "time", itertools.count(time.time()).__next__)
    earlier, later = (small, site.path) if first == "here" else (site.path, small)
    revoke(earlier, site.key, "best", "hangs")
    revoke(later, site.key, "next", "faults")
    publish, before = ("publish", small, "--to", site.path.parent), site.revocations.read_bytes()
    said = run(*publish).err
    assert "lacks hangs" in said and f"in {later.parent}," in said
    assert site.revocations.read_bytes() == before
    assert run("fetch", earlier, "--all").code == run("fetch", later, "--all").code == 0
    assert "lack hangs, which nobody lifted" in caplog.text

    revoke(later, site.key, "best", "hangs")
    run("revoke", later, "--lift", "hangs", "--sign", site.key.private)
    revoke(later, site.key, "next", "more")
    assert run(*publish).code == 0
    in_force = json.loads(site.revocations.read_text())["quirks"]
    assert [rule["id"] for rule in in_force] == ["faults", "more"]


@pytest.mark.parametrize("damage", ["changed", "unsigned", "a stranger's", "another pack's"])
def test_one_that_is_not_the_publishers(
    site, revoke, run, chosen, keys, caplog, monkeypatch, damage
):
    revoke(site.path, keys("stranger") if damage == "a stranger's" else site.key)
    file = json.loads(site.revocations.read_text())
    file |= {
        "changed": {"serial": file["serial"] + 1},
        "unsigned": {"ed25519": []},
        "another pack's": {"manifest": "0" * 64},
    }.get(damage, {})
    site.revocations.write_text(json.dumps(file))
    assert "are not signed anew" in revoke(site.path, site.key, "next").err
    monkeypatch.setenv("CUBIN_LOADER_KEYS", str(site.key.public))
    refused = run("fetch", site.url, "--all")
    assert (refused.code, "not in force" in refused.err) == (1, True)
    assert chosen(site.url) == chosen(site.path) == "best" and "not in force" in caplog.text


def test_a_user_with_no_key_is_told(site, revoke, run, chosen, caplog, monkeypatch):
    revoke(site.path, site.key)
    assert run("fetch", site.pinned, "--all").code == 0
    assert chosen(site.pinned) == "best" and "Set CUBIN_LOADER_KEYS" in caplog.text
    monkeypatch.setenv("CUBIN_LOADER_TRUST", "any")
    assert run("fetch", site.pinned, "--all").code == 0 and chosen(site.pinned) == "next"


def test_the_file_may_be_reformatted(site, trusting, revoke, chosen):
    revoke(site.path, site.key)
    text = json.dumps(json.loads(site.revocations.read_text()), indent=4, sort_keys=True)
    site.revocations.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert chosen(site.path) == "next"


@pytest.mark.parametrize(("status", "code"), [(503, 1), (403, 0)])
def test_fetch_says_when_it_cannot_tell(site, trusting, run, caplog, status, code):
    site.mirror.always, site.mirror.faulty = server.status(status), site.revocations.name
    result = run("fetch", site.url, "--all")
    assert result.code == code and "cannot tell" in result.err + caplog.text


def test_a_corrupt_copy_is_found_and_repaired(site, trusting, revoke, run, chosen, cache, caplog):
    revoke(site.path, site.key)
    run("fetch", site.url, "--all")
    [kept] = cache.glob("v1/revocations/*")
    changed = base64.b64encode(site.revocations.read_bytes().replace(b'"best"', b'"bust"'))
    kept.write_text(json.dumps(json.loads(kept.read_text()) | {"file": changed.decode()}))
    assert chosen(site.url) == "best" and "verify --repair" in caplog.text
    assert (run("verify").code, run("verify", "--repair").code) == (1, 0)
    assert chosen(site.url) == "next"


def test_a_rule_that_hits_nothing_is_refused(site, revoke, run):
    assert "hits nothing" in revoke(site.path, site.key, "bset").err
    assert "--sign" in run("revoke", site.path, "--lift", "x").err
    assert "give a folder" in revoke(site.url, site.key).err
    assert not site.revocations.exists()


@pytest.mark.parametrize(
    ("location", "settings"),
    [("./source", {"keys": "revoker.pub.pem"}), ("kept", {"cache": "imported"})],
)
def test_stored_revocations_stay_in_force(tmp_path, monkeypatch, location, settings):
    pytest.importorskip("cryptography")
    for folder in ("1", "2/revoked"):
        shutil.copytree(STORED / folder, tmp_path / "copy", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "copy")
    pack, query = open_pack(location, **settings), {"dtype": "f32", "n": 1024}
    assert pack.select("saxpy", device=Gpu("9.0", name="NVIDIA H200"), **query)
    with pytest.raises(NoKernelError, match="hangs-on-h20"):
        pack.select("saxpy", device=Gpu("9.0", name="NVIDIA H20"), **query)
