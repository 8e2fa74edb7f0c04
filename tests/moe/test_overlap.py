"""Hopper's GEMM2 starts on the rows that GEMM1 has finished. With no PDL, it starts after all."""

import contextlib

import pytest
import torch
from support.layers import fields_of, inputs

from cubin_loader import moe, open_pack
from cubin_loader.moe.testing.dispatched import Dispatch
from cubin_loader.moe.testing.samples import random_experts, random_states

TOP2 = moe.Routing.renormalize(2)
SCHEMES = [None, "fp8_block", "fp8_channel", "int4", "nvfp4"]


def gemms(posing, x, experts, **options):
    moe.fused_moe(x, torch.randn(len(x.data), 4), experts, TOP2, **options)
    launches = [each for each in posing.launches if "gemm" in each.symbol]
    return [fields_of(each)["problem"] for each in launches]


@pytest.mark.recorded
@pytest.mark.parametrize(("scheme", "free"), [(None, 4096), ("fp8_block", 3072)])
def test_early_results_leave_gemm1s_input_alone(posing, scheme, free):
    experts = random_experts(4, 512, 256, device="cpu", scheme=scheme)
    first, second = gemms(posing, inputs(2048, experts)[0], experts)
    assert second["overlap"] == {
        "rows": free,
        "capacity": first["table_capacity"],
        "table": first["table"],
    }
    assert not scheme or second["out_offset"] + free * 512 * 2 <= first["token_offset"]


@pytest.mark.recorded
def test_gemm2_waits_where_its_results_could_overwrite_what_gemm1_needs(posing):
    plain = random_experts(4, 512, 256, device="cpu")
    x = inputs(2048, plain)[0]
    no_gate = {"scheme": "fp8_block", "activation": moe.Activation.ungated("relu2")}
    for states, experts, options in (
        (
            x,
            plain,
            {"fuse_finalize": True, "pack": open_pack("moe", allow_quirks=["unordered-sum"])},
        ),
        (random_states("fp8", 2048, 512, device="cpu"), plain, {}),
        (x, random_experts(4, 512, 256, device="cpu", **no_gate), {}),
    ):
        assert gemms(posing, states, experts, **options)[-1]["overlap"]["rows"] == 0


@pytest.fixture(params=["alone", "on 16 SMs", "beside another stream"])
def crowding(request):
    """Gives a context for each call."""
    if request.param == "on 16 SMs":
        from torch.cuda.green_contexts import GreenContext

        green = GreenContext.create(num_sms=16, device_id=0)
    other, square = torch.cuda.Stream(), torch.randn(4096, 4096, device="cuda").bfloat16()

    @contextlib.contextmanager
    def around():
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            for _ in range(4 * (request.param == "beside another stream")):
                square @ square
        with torch.cuda.stream(green.Stream() if request.param == "on 16 SMs" else None):
            yield
            torch.cuda.current_stream().synchronize()

    return around


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_bits_are_those_of_one_gemm_after_the_other(scheme, crowding):
    experts = random_experts(24, 4096, 1024, scheme=scheme)
    workspace = torch.empty(moe.workspace_bytes(6000, 2, experts), dtype=torch.uint8, device="cuda")
    for tokens in (40, 700, 1500, 2300, 6000):
        x, logits = inputs(tokens, experts)
        logits += torch.randn(24, device="cuda") / 2
        expected = moe.fused_moe(x, logits, experts, TOP2, pdl=False)
        for _ in range(4):
            out = x.clone()
            workspace.fill_(0xFF)
            with crowding():
                moe.fused_moe(out, logits, experts, TOP2, workspace=workspace, out=out)
            assert torch.equal(out, expected)


@pytest.mark.hopper
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("rows", [5, 130, 300])
def test_so_are_those_of_dispatched_rows_in_place(scheme, rows):
    experts = random_experts(24, 4096, 1024, scheme=scheme)
    counts = torch.randint(rows // 2, rows + 1, (24,)).tolist()
    given = Dispatch.random(experts, counts, (24, 300))
    real, start = given.ids >= 0, given.rows.clone()
    expected = given.run(experts, pdl=False, expected_rows=rows)[real]
    size = moe.workspace_bytes(real.numel(), 1, experts)
    for _ in range(8):
        workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")
        out = given.rows.copy_(start)
        given.run(experts, expected_rows=rows, out=out, workspace=workspace)
        assert torch.equal(out[real], expected)
