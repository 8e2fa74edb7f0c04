"""FP8's large GEMM1 can load its tokens by TMA, if each row has its own."""

import pytest
import torch
from support.layers import fields_of, function_of, inputs, planned

from cubin_loader import NoKernelError, moe
from cubin_loader.moe.testing.dispatched import Dispatch
from cubin_loader.moe.testing.samples import random_experts, random_states

GATHERING = ("gemm1_fp8_bf16_128x256x128_sm90a",)
ON_ROWS = ("gemm1_fp8_bf16_128x256x128_on_rows_sm90a",)
TOP2 = moe.Routing.renormalize(2)
NO_GATE = moe.Activation.ungated("relu2")


def first_gemm(count, hidden, intermediate, top_k, **options):
    experts = random_experts(
        count, hidden, intermediate, device="meta", scheme="fp8_block", **options
    )
    return (planned(experts, 8192, top_k).gemm1.name,)


def test_tokens_are_spread_only_where_each_copy_serves_many_channels():
    assert first_gemm(8, 4096, 14336, 2) == ON_ROWS
    assert first_gemm(256, 7168, 256, 8) == GATHERING
    assert first_gemm(8, 4096, 14336, 2, activation=NO_GATE) == GATHERING


@pytest.mark.recorded
def test_experts_with_no_gate_are_refused_by_name(posing):
    experts = random_experts(4, 256, 256, device="cpu", scheme="fp8_block", activation=NO_GATE)
    with pytest.raises(NoKernelError, match="on_rows_sm90a takes only gated experts"):
        moe.fused_moe(*inputs(40, experts), experts, TOP2, force=ON_ROWS)
    assert ON_ROWS[0] not in {first for first, _ in moe.tactics(experts, 40, 2)}


@pytest.mark.recorded
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 16), (17, 144), (700, 512)])
def test_the_copies_lie_clear_of_all_that_is_written_meanwhile(posing, tokens, hidden):
    experts = random_experts(4, hidden, 256, device="cpu", scheme="fp8_block")
    workspace = torch.empty(moe.workspace_bytes(tokens, 2, experts), dtype=torch.uint8)
    moe.fused_moe(*inputs(tokens, experts), experts, TOP2, force=ON_ROWS, workspace=workspace)
    assert [function_of(each.symbol) for each in posing.launches[-4:-1]] == [
        "spread",
        *["gemm"] * 2,
    ]
    assert fields_of(posing.launches[0])["input"]["hidden"] == 0  # so it converts nothing
    spread, first, second = map(fields_of, posing.launches[-4:-1])
    rows, codes, scales = (
        spread["rows"],
        *(spread["input"][n] for n in ("converted", "converted_scales")),
    )
    early = second["problem"]["out_offset"] + second["problem"]["overlap"]["rows"] * hidden * 2
    assert rows * 256 <= second["problem"]["out_offset"] <= early <= scales
    assert scales + rows * -(-hidden // 128) * 4 <= codes
    assert codes + rows * hidden <= spread["sort"]["slot_weights"]
    assert first["problem"]["token_scales"] == {"offset": scales, "token": 1, "column": rows}
    assert posing.maps[first["tokens"] - 1][1:3] == (workspace.data_ptr() + codes, [hidden, rows])


@pytest.mark.recorded
def test_dispatched_rows_are_read_where_they_lie(posing):
    experts = random_experts(8, 2048, 1024, device="cpu", scheme="fp8_block", activation=NO_GATE)
    given = Dispatch.random(experts, [1] * 8, (8, 512), "fp8")
    given.run(experts, expected_rows=512)
    assert [function_of(each.symbol) for each in posing.launches] == ["tabulate", "gemm", "gemm"]
    tokens = posing.maps[fields_of(posing.launches[1])["tokens"] - 1]
    assert tokens[1:3] == (given.rows.data_ptr(), [2048, 8 * 512])


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_channel"])
def test_the_bits_are_those_of_the_gemm_that_gathers(scheme):
    experts = random_experts(24, 4096, 1024, scheme=scheme)
    workspace = torch.empty(moe.workspace_bytes(6000, 2, experts), dtype=torch.uint8, device="cuda")
    for tokens in (1, 40, 700, 3200, 6000):
        x, logits = inputs(tokens, experts)
        expected = moe.fused_moe(x, logits, experts, TOP2, force=GATHERING, pdl=False)
        for _ in range(4):
            out = x.clone()
            workspace.fill_(0xFF)
            moe.fused_moe(out, logits, experts, TOP2, force=ON_ROWS, workspace=workspace, out=out)
            assert torch.equal(out, expected)


@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["sliced", "expanded"])
def test_dispatched_rows_with_any_stride(layout):
    experts = random_experts(2, 512, 256, scheme="fp8_block")
    given = Dispatch.random(experts, [100, 200], (300,), "fp8")
    wide = torch.cat([given.rows.view(torch.uint8)] * 2, 1).view(given.rows.dtype)
    given.rows = wide[:, 512:] if layout == "sliced" else given.rows[:1].expand(300, 512)
    assert torch.equal(given.run(experts, force=ON_ROWS), given.run(experts, force=GATHERING))


@pytest.mark.hopper
@pytest.mark.parametrize("kind", [None, "fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize(
    "options", [{"scheme": "fp8_block"}, {"scheme": "fp8_tensor", "static": True}]
)
def test_each_encoding_on_a_rank_with_some_experts(kind, options):
    experts = random_experts(5, 416, 128, expert_offset=2, total_experts=9, **options)
    x, logits = inputs(131, experts)
    x = random_states(kind, 131, 416, swizzled=kind == "nvfp4") if kind else x
    both = (moe.fused_moe(x, logits, experts, TOP2, force=force) for force in (ON_ROWS, GATHERING))
    assert torch.equal(*both)
