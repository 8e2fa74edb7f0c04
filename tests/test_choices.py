"""Tuning, for a pack that is not the MoE layer's."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cubin_loader import Gpu, ManifestError, SettingsError, open_pack, tuning

H100 = Gpu("9.0", "13.0", name="NVIDIA H100")
QUERY = {"dtype": "f32", "n": 1024}


@pytest.fixture
def timed(monkeypatch):
    """On a GPU where a kernel's time is what its run returns."""
    monkeypatch.setattr(tuning, "measure", lambda runs, *_: [run() for run in runs])


def width(pack, **changes):
    return pack.select("saxpy", **QUERY | changes).attributes["width"]


@pytest.mark.recorded
def test_a_choice_holds_for_its_query_in_later_packs(driver, timed, tmp_path):
    pack = open_pack("example")
    assert width(pack) == 4
    timing = pack.tune("saxpy", lambda kernel: kernel.attributes["width"], **QUERY)
    assert (timing.untuned_us, timing.tuned_us) == (4, 1)
    assert [width(pack), width(open_pack("example")), width(pack, n=2048)] == [1, 1, 4]
    reasons = [why for *_, why in pack.explain("saxpy", **QUERY).verdicts()]
    assert reasons[:2] == ["by tuning", "slower when tuned"]
    rules = tmp_path / "quirks.json"
    rules.write_text('{"quirks": [{"id": "bad", "reason": "", "match": {"width": 1}}]}')
    assert width(open_pack("example", quirks=rules)) == 4


@pytest.mark.recorded
def test_a_win_within_the_noise_changes_nothing(driver, timed):
    pack = open_pack("example")
    pack.tune("saxpy", lambda kernel: 1000 + kernel.attributes["width"], **QUERY)
    assert width(pack) == 4


@pytest.mark.recorded
def test_a_folder_that_cannot_be_written_is_found_before_the_timing(driver, timed, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="CUBIN_LOADER_TUNING"):
        open_pack("example", tuning=tmp_path / "file/tuning").tune("saxpy", pytest.fail, **QUERY)


def test_saves_at_once_lose_nothing_and_take_the_folders_mode(tmp_path):
    tmp_path.chmod(0o770)
    savers = [open_pack("example", tuning=tmp_path).choices(H100) for _ in range(12)]
    with ThreadPoolExecutor(len(savers)) as pool:
        list(pool.map(lambda i: savers[i].save(f"key {i % 3}", {i + 1: ("k",)}), range(12)))
    choices = open_pack("example", tuning=tmp_path).choices(H100)
    assert sorted(size for i in range(3) for size in choices.get(f"key {i}")) == [*range(1, 13)]
    assert stat.S_IMODE(choices.path.stat().st_mode) == 0o660


def test_users_of_a_shared_cache_can_all_save(cache):
    cache.mkdir()
    cache.chmod(0o2777)
    (choices := open_pack("example").choices(H100)).save("key", {1: ("k",)})
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (choices.path.parent, choices.path)]
    assert modes == [0o2777, 0o666]


def test_a_bad_choice_or_a_newer_file_costs_nothing_that_was_saved():
    choices = open_pack("example").choices(H100)
    choices.save("key", {1: ("k",)})
    with pytest.raises(ManifestError):
        choices.save("two\nlines", {1: ("k",)})
    newer = json.dumps(json.loads(choices.path.read_text()) | {"schema_version": 9})
    assert '"key"' in newer
    choices.path.write_text(newer)
    choices.save("other", {1: ("k",)})
    assert choices.path.with_suffix(".unread").read_text() == newer


def test_one_packs_file_is_no_cause_to_warn_another(caplog):
    open_pack("example").choices(H100).save("key", {1: ("k",)})
    assert (open_pack("moe").choices(H100).get("key"), caplog.messages) == ({}, [])
    open_pack("example").choices(Gpu("9.0", "13.1", name=H100.name)).get("key")
    assert "another driver or pack" in caplog.text


@pytest.mark.gpu
def test_on_a_gpu_the_faster_run_wins():
    pack, (x, y) = open_pack("example"), torch.zeros(2, 1024, device="cuda")

    def run(kernel):
        for _ in range(kernel.attributes["width"]):
            kernel.launch(x, y, 2.0, 1024, grid=4)

    timing = pack.tune("saxpy", run, **QUERY)
    assert width(pack) == 1 and timing.tuned_us < timing.untuned_us
