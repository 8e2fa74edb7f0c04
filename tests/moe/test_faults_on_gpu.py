"""Inputs that have broken other MoE kernels."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.layers import METHODS, inputs

from cubin_loader import moe
from cubin_loader.moe import Experts, Routing
from cubin_loader.moe.testing.check import TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts

pytestmark = pytest.mark.gpu

TOP2 = Routing.renormalize(2)


def poisoned(tokens, top_k, experts):
    size = moe.workspace_bytes(tokens, top_k, experts)
    return torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("method", METHODS)
def test_a_row_of_nan_leaves_the_others_alone(method):
    experts = random_experts(32, 128, 64)
    routing = METHODS[method](4, torch.randn(32, device="cuda"))
    x, logits = inputs(20, experts)
    clean = moe.fused_moe(x, logits, experts, routing)
    logits[7] = x[7] = torch.nan
    ids = torch.empty(20, routing.top_k, dtype=torch.int32, device="cuda")
    out = moe.fused_moe(x, logits, experts, routing, ids_out=ids)
    assert len(set(ids[7].tolist()) & set(range(32))) == routing.top_k
    assert torch.equal(out[:7], clean[:7]) and torch.equal(out[8:], clean[8:])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_repeated_and_skipped_ids(dtype, pack):
    experts, huge = random_experts(8, 128, 64, bias=True), torch.iinfo(dtype).max
    wraps = 2**32 + 1 if dtype == torch.int64 else 9
    rows = [[3, 3, 3], [-1, 2, 8], [-1, 8, huge], [wraps, -huge, 7], [0, 1, 0]]
    ids = torch.tensor(rows * 9, dtype=dtype, device="cuda")
    x, weights = inputs(45, experts)[0], torch.rand(45, 3, device="cuda")
    weights[(ids < 0) | (ids > 7)] = torch.nan
    out = moe.fused_experts(x, ids, weights, experts, workspace=poisoned(45, 3, experts), pack=pack)
    assert row_error(out, moe.reference_experts(x, ids, weights, experts)) < TOLERANCE
    assert not out[2].any()


def test_no_token_for_this_rank(pack):
    experts = random_experts(4, 128, 64, total_experts=8)
    x, logits = inputs(100, experts)
    logits[:, 4:] += 100
    workspace = poisoned(100, 2, experts)
    assert not moe.fused_moe(x, logits, experts, TOP2, workspace=workspace, pack=pack).any()


def test_offsets_past_32_bits(pack):
    if torch.cuda.mem_get_info()[1] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    experts, routing = random_experts(16, 7168, 64), Routing.renormalize(8)
    x, logits = inputs(56_000, experts)
    out = moe.fused_moe(x, logits, experts, routing, pack=pack)
    assert row_error(out, moe.reference(x, logits, experts, routing)) < TOLERANCE


def test_shards_sum_to_the_whole():
    whole = random_experts(64, 256, 176)
    bias = torch.randn(64, device="cuda") / 10
    routing = Routing.deepseek_v3(8, groups=8, top_groups=4, bias=bias, scale=2.5)
    x, logits = inputs(130, whole)
    total = 0
    for first in (0, 32):
        weights = (tensor[first : first + 32] for tensor in (whole.gate_up, whole.down))
        shard = Experts.bf16(*weights, expert_offset=first, total_experts=64)
        total += moe.fused_moe(x, logits, shard, routing).float()
    assert row_error(total, moe.reference(x, logits, whole, routing)) < TOLERANCE


def test_the_scale_is_applied_once():
    experts = random_experts(8, 128, 64)
    x, logits = inputs(30, experts)
    plain, scaled = (
        moe.fused_moe(x, logits, experts, Routing.renormalize(2, scale=c)) for c in (1.0, 2.5)
    )
    assert row_error(scaled, plain.float() * 2.5) < TOLERANCE


def test_scratch_from_an_earlier_call(pack):
    experts = random_experts(8, 128, 64)
    workspace = poisoned(3000, 2, experts)
    for tokens in (3000, 1, 40, 3000, 17):
        x, logits = inputs(tokens, experts)
        out = moe.fused_moe(x, logits, experts, TOP2, workspace=workspace, pack=pack)
        assert torch.equal(out, moe.fused_moe(x, logits, experts, TOP2, pack=pack))


@pytest.mark.parametrize(("hidden", "offset"), [(2048, 0), (2048, 16), (1096, 0), (1096, 112)])
def test_dropping_scratch_from_the_cache_drops_nothing_else(hidden, offset):
    experts = random_experts(8, hidden, 72)
    (x, logits), size = inputs(300, experts), moe.workspace_bytes(300, 2, experts)
    expected = moe.fused_moe(x, logits, experts, TOP2)
    assert row_error(expected, moe.reference(x, logits, experts, TOP2)) < TOLERANCE
    around = torch.empty(offset + size + 256, dtype=torch.uint8, device="cuda")
    for mark in range(1, 20):
        around.fill_(mark)  # still only in the cache, where a stray discard would lose it
        out = moe.fused_moe(x, logits, experts, TOP2, workspace=around[offset : offset + size])
        assert torch.equal(out, expected)
        assert (around[:offset] == mark).all() and (around[offset + size :] == mark).all()


def _shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _spread(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def _wide_rows(extra):
    return lambda tensor: torch.nn.functional.pad(tensor, (0, extra))[..., :-extra]


VIEWS = {
    "shifted": _shifted,
    "spread": _spread,
    "aligned rows": _wide_rows(8),
    "odd rows": _wide_rows(3),
    "column major": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "negated": lambda tensor: torch._neg_view(-tensor),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_gives_the_same_bits(view, pack):
    alpha = torch.rand(8, device="cuda") + 1
    plain = random_experts(8, 128, 64, bias=True, activation=moe.Activation.swiglu(alpha=alpha))
    viewed = Experts.bf16(
        plain.gate_up,
        plain.down,
        activation=moe.Activation.swiglu(alpha=view(alpha)),
        gate_up_bias=view(plain.gate_up_bias).resolve_neg(),
        down_bias=view(plain.down_bias).resolve_neg(),
    )
    (x, logits), bias = inputs(21, plain), torch.randn(8, device="cuda")
    routing, other = (Routing.sigmoid(2, normalize=True, bias=b) for b in (bias, view(bias)))
    expected = moe.fused_moe(x, logits, plain, routing, pack=pack)
    ids, weights = moe.route(logits, routing)
    written = {"out": view(torch.zeros_like(x)), "ids_out": view(torch.zeros_like(ids))}
    moe.fused_moe(view(x), view(logits), viewed, other, pack=pack, **written)
    assert torch.equal(written["out"], expected) and torch.equal(written["ids_out"], ids)
    given = moe.fused_experts(view(x), view(ids), view(weights), viewed, pack=pack)
    assert torch.equal(given, expected)


def test_expanded_inputs_and_sliced_weights(pack):
    large = random_experts(8, 256, 128)
    experts = Experts.bf16(large.gate_up[::2, 64:192, 8:136], large.down[1::2, :128, 64:])
    x, logits = inputs(40, experts)
    x = x[:1].expand(40, -1)
    out = moe.fused_moe(x, logits, experts, TOP2, pack=pack)
    assert row_error(out, moe.reference(x, logits, experts, TOP2)) < TOLERANCE


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    script = Path(__file__).with_name("small_layers.py")
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", sys.executable, script]
    shares = min(12, os.cpu_count())

    def run(first):
        share = [*command, str(first), str(shares)]
        return subprocess.run(share, capture_output=True, text=True, timeout=600)

    with ThreadPoolExecutor(shares) as pool:
        for result in pool.map(run, range(shares)):
            assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
            assert "ERROR SUMMARY: 0 errors" in result.stdout and "ran " in result.stdout
