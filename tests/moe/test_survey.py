"""A card's record: `cubin-loader survey` writes it, and benchmarks/cards.py merges it."""

import importlib.util
import json
import shutil
from functools import partial

import msgspec
import pytest
from support.packs import ROOT

from cubin_loader import qualify
from cubin_loader.moe import kernels, survey
from cubin_loader.moe.pipelines import rates
from cubin_loader.moe.testing.samples import random_experts

spec = importlib.util.spec_from_file_location("cards", ROOT / "benchmarks/cards.py")
spec.loader.exec_module(cards := importlib.util.module_from_spec(spec))


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(survey, "SHAPES", [survey.Shape(8, 1024, 512, 2)])
    monkeypatch.setattr(survey, "SCHEMES", [None])
    monkeypatch.setattr(survey, "TOKENS", [1, 128, 512, 4096])


@pytest.fixture
def surveyed(small, posing, run, tmp_path, monkeypatch):
    """Runs the command with no GPU: each check has this fault, and each pair takes 1 µs."""

    def command(fault=None):
        monkeypatch.setattr(qualify, "run_checks", lambda _, ks, *a: ((k, fault) for k in ks))
        monkeypatch.setattr(survey, "measure", lambda *a: [1.0] * len(a[-1]))
        monkeypatch.setattr(survey, "random_experts", partial(random_experts, device="cpu"))
        monkeypatch.chdir(tmp_path)
        result = run("survey", "--only", "scatter*")
        return result, msgspec.json.decode(open_record(tmp_path), type=survey.Survey)

    return command


def open_record(folder):
    return (folder / "recorded-gpu.json").read_bytes()


@pytest.mark.recorded
def test_checks_are_merged_and_a_failure_takes_the_card_off_again(surveyed, tmp_path):
    shutil.copy(kernels.default_pack()._catalog.opened.home.path / f"{kernels.PACK}.json", tmp_path)
    for fault, machines in ((None, [["Recorded GPU"]]), ("wrong", [])):
        result, record = surveyed(fault)
        assert (result.code, bool(record.cases)) == (int(bool(fault)), not fault)
        cards.merge_checks(record, tmp_path)
        merged = json.loads((tmp_path / f"{kernels.PACK}.qualified.json").read_text())["cubins"]
        assert [[run["gpu"] for run in runs] for runs in merged.values()] == machines


@pytest.mark.recorded
def test_a_fit_finds_rates_that_choose_well(surveyed, tmp_path, monkeypatch):
    _, record = surveyed()
    assert {kernel["family"] for kernel in record.kernels.values()} >= {"hopper", "portable"}
    present = rates.rates_of("hopper", record.card)
    true = rates.replace(present, step=present.step * 8, cluster=2.0, direct=0.3)
    for case in record.cases:
        case.times.update(zip(case.times, 5 + cards.estimates(record, case, true), strict=True))
    monkeypatch.setattr(cards, "STEPS", 5)
    cases = cards.cases_of(record, "hopper")
    assert cards.loss(record, cases, present) > 1.02
    cards.merge_rates(record, file := tmp_path / "rates.json")
    fits = msgspec.json.decode(file.read_bytes(), type=list[rates.Fit])
    [new] = [fit for fit in fits[len(rates.fits()) :] if fit.family == "hopper"]
    assert fits[0] == rates.fits()[0] and cards.loss(record, cases, new.rates) < 1.005


@pytest.mark.gpu
def test_a_survey_of_this_card(small, run, tmp_path):
    assert run("survey", "--only", "combine_bf16*", "--out", tmp_path / "card.json").code == 0
    record = msgspec.json.decode((tmp_path / "card.json").read_bytes(), type=survey.Survey)
    assert record.passed and record.card.bandwidth > 100 and record.card.clock > 0.5
    least = [min(case.times.values()) for case in record.cases]
    assert 1 < least[0] < least[-1]
