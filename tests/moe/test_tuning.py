import json
import shutil

import pytest
import torch
from support.layers import inputs

from cubin_loader import moe, open_pack
from cubin_loader.moe import Routing, autotune, execution
from cubin_loader.moe.call import Call
from cubin_loader.moe.kernels import EARLIER
from cubin_loader.moe.pipelines import saved
from cubin_loader.moe.testing.check import TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts

TOP2 = Routing.renormalize(2)
FASTEST = ("gemm1_bf16_128x256x64_sm90a", "gemm2_bf16_64x16x128_portable_sm90")


@pytest.fixture
def experts(posing, monkeypatch):
    """On a GPU where two unlikely kernels are the fastest."""

    def measure(experts, tokens, top_k, pack, rivals):
        return [100 - 20 * len(set(tactic) & set(FASTEST)) for tactic in rivals]

    monkeypatch.setattr(autotune, "measure", measure)
    return random_experts(8, 128, 64, device="cpu")


def chosen(experts, tokens, **options):
    x, logits = inputs(tokens, experts)
    plan = execution.plan_for(Call(x, experts, logits, TOP2, **options), 0)
    return plan.gemm1.name, plan.gemm2.name


def tuned_file(experts, max_tokens=8):
    with moe.tune(max_tokens) as results:
        for tokens in (3, 40):
            moe.fused_moe(*inputs(tokens, experts), experts, TOP2)
    [result] = results
    return result.file


def test_buckets():
    assert [saved.buckets(most) for most in (1, 20)] == [[1], [1, 2, 3, 4, 6, 8, 12, 16, 20]]


@pytest.mark.recorded
def test_tuned_choices_hold_up_to_the_maximum_and_for_that_shape_alone(experts, posing, cache):
    moe.fused_moe(*(batch := inputs(3, experts)), experts, TOP2)
    untuned, before = chosen(experts, 100), posing.launches[1].cubin
    assert not (cache / "tuning").exists()
    tuned_file(experts)
    assert {chosen(experts, tokens) for tokens in range(1, 9)} == {FASTEST}
    assert chosen(experts, 100) == untuned
    assert chosen(random_experts(8, 128, 72, device="cpu"), 4) != FASTEST
    moe.fused_moe(*batch, experts, TOP2)
    assert posing.launches[-3].cubin != before


@pytest.mark.recorded
def test_a_file_can_be_copied_added_to_and_overruled(experts, tmp_path, portable_pack):
    file = tuned_file(experts)
    tuned_file(random_experts(8, 128, 72, device="cpu"))
    assert len(json.loads(file.read_text())["layers"]) == 2
    shutil.copytree(file.parent, tmp_path / "copy")
    elsewhere = open_pack("moe", cache=tmp_path / "other", tuning=tmp_path / "copy")
    assert chosen(experts, 4, pack=elsewhere) == FASTEST
    assert "portable" in chosen(experts, 4, pack=portable_pack)[0]
    force = ("gemm1_bf16_256x96x64_t_sm90a",)
    assert chosen(experts, 4, force=force) == (*force, FASTEST[1])


@pytest.mark.recorded
@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.write_text(file.read_text()[:-20]),
        lambda file: file.write_text(file.read_text().replace('"13.0"', '"12.8"')),
        lambda file: file.write_text(file.read_text().replace('version": 2', 'version": 3')),
        lambda file: file.rename(str(file).replace("cuda13.0", "cuda12.8")),
    ],
)
def test_a_stale_or_damaged_file_is_ignored_with_one_warning(experts, caplog, spoil):
    spoil(tuned_file(experts))
    pack = open_pack("moe")
    assert FASTEST not in [chosen(experts, tokens, pack=pack) for tokens in (2, 4)]
    [warning] = caplog.messages
    assert "cubin-loader tune" in warning


@pytest.mark.recorded
def test_tactics_are_those_that_can_be_forced(experts, portable_pack):
    fp8 = random_experts(8, 128, 64, device="cpu", scheme="fp8_block")
    listed = moe.tactics(fp8, 5, 2)
    # GEMM1 with FP8 tokens and with 16-bit ones, first on sorted rows and then direct.
    assert len(listed) == 9 * 11 + 3 * 3 + 1 * 2 + 1 * 1
    assert all(chosen(fp8, 5, force=t) == t for t in listed)
    assert len(moe.tactics(experts, 5, 2, pack=portable_pack)) == 4 * 4


@pytest.mark.recorded
@pytest.mark.parametrize("direct", [False, True])
def test_tuning_can_overrule_the_choice_of_the_direct_kernels(posing, monkeypatch, direct):
    def measure(experts, tokens, top_k, pack, rivals):
        return [50 if ("direct" in first) == direct else 100 for first, _ in rivals]

    monkeypatch.setattr(autotune, "measure", measure)
    experts = random_experts(8, 1024, 1024, device="cpu")
    assert ["direct" in chosen(experts, tokens)[0] for tokens in (1, 16)] == [True, False]
    tuned_file(experts, 24)
    for tokens in (1, 16, 17):
        names = chosen(experts, tokens)
        assert ["direct" in name for name in names] == [direct and tokens <= 16] * 2


@pytest.mark.recorded
def test_what_was_tuned_for_the_first_release_still_counts(experts):
    file, first = tuned_file(experts), open_pack("moe-0.1.0").choices().path
    old = json.loads(file.read_text()) | {"schema_version": 1, "pack": EARLIER["moe-0.1.0"]}
    del old["name"]
    first.write_text(json.dumps(old))
    file.unlink()
    assert chosen(experts, 4, pack=open_pack("moe")) == FASTEST


def test_the_command_needs_a_shape(run):
    result = run("tune", "--hidden", 128)
    assert (result.code, "--checkpoint" in result.err) == (1, True)


@pytest.mark.gpu
def test_tuning_on_a_gpu(run):
    sizes = ["--hidden", 512, "--intermediate", 512, "--experts", 16, "--top-k", 2]
    found = json.loads(run("tune", *sizes, "--tp-size", 2, "--max-tokens", 6, "--json").out)
    assert [timing["tokens"] for timing in found["timings"]] == [1, 2, 3, 4, 6]
    experts = random_experts(16, 512, 256)
    (x, logits), state = inputs(100, experts), torch.cuda.get_rng_state()
    with moe.tune(100) as results:
        moe.fused_moe(x, logits, experts, TOP2)
    assert results[0].layer == found["layer"] and torch.equal(torch.cuda.get_rng_state(), state)
    assert chosen(experts, 100) == results[0].timings[-1].tactic
    assert len(json.loads(results[0].file.read_text())["layers"]) == 1
    out = moe.fused_moe(x, logits, experts, TOP2)
    assert row_error(out, moe.reference(x, logits, experts, TOP2)) < TOLERANCE


@pytest.mark.gpu
def test_no_tuning_during_capture():
    experts = random_experts(8, 128, 64)
    batch = inputs(4, experts)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="captured"),
        moe.tune(4),
    ):
        moe.fused_moe(*batch, experts, TOP2)
