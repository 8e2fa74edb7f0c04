"""Values at the ends of what each type can hold, in every family of kernels."""

import pytest
import torch

from cubin_loader import moe
from cubin_loader.moe import Activation, Experts, Quantized
from cubin_loader.moe.testing.check import TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts

pytestmark = pytest.mark.gpu

FP16_MOST = torch.finfo(torch.float16).max
TOKENS = (1, 16, 17, 300, 5000)


def slots(tokens, weights):
    """Each token takes expert 0, and one of the next seven."""
    others = 1 + torch.arange(tokens, device="cuda") % 7
    ids = torch.stack([torch.zeros_like(others), others], 1)
    return ids, torch.tensor([weights], device="cuda").repeat(tokens, 1)


def experts_of(gate_up, down, scheme, **options):
    if scheme is None:
        return Experts.fp16(gate_up, down, **options)
    weights = (moe.quantize(weight, scheme) for weight in (gate_up, down))
    return Experts.quantized(*weights, dtype=torch.float16, **options)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4", "mxfp4", "int4"])
def test_a_small_weight_brings_a_row_back_into_fp16(scheme, bias, pack):
    dense = random_experts(8, 512, 256, torch.float16, bias=bias)
    dense.down[0] *= 1000
    options = {"down_bias": dense.down_bias * 1000} if bias else {}
    experts = experts_of(dense.gate_up * 12, dense.down, scheme, **options)
    for tokens in TOKENS:
        x = torch.randn(tokens, 512, dtype=torch.float16, device="cuda")
        ids, weights = slots(tokens, [0.013, 0.987])
        expected = moe.reference_experts(x, ids, weights, experts)
        unweighted = moe.reference_experts(x, ids, torch.ones_like(weights), experts)
        assert expected.abs().max() < FP16_MOST / 2 < FP16_MOST < unweighted.abs().max()
        error = row_error(moe.fused_experts(x, ids, weights, experts, pack=pack), expected)
        assert error < (0.1 if scheme == "fp8_block" else TOLERANCE), tokens


@pytest.mark.parametrize("weights", [(1000, -999), (0, 1), (1e-40, -0.3)])
def test_other_weights_lose_nothing_in_fp16(weights, pack):
    """With the first pair each term is over FP16's range, though no row is, nor their sum."""
    one = random_experts(1, 256, 128, torch.float16)
    experts = Experts.fp16(one.gate_up.repeat(8, 1, 1), one.down.repeat(8, 1, 1) * 500)
    for tokens in TOKENS[2:]:
        x = torch.randn(tokens, 256, dtype=torch.float16, device="cuda")
        given = (x, *slots(tokens, list(map(float, weights))), experts)
        out = moe.fused_experts(*given, pack=pack)
        assert row_error(out, moe.reference_experts(*given)) < TOLERANCE


def test_rows_that_users_see_in_fp16_have_no_part_of_the_weight(pack):
    experts = random_experts(8, 256, 128, torch.float16)
    x = torch.randn(40, 256, dtype=torch.float16, device="cuda")
    ids, weights = slots(40, [0.013, 0.987])
    rows, given, positions = moe.fused_experts(x, ids, weights, experts, finalize=False, pack=pack)
    alone = moe.reference_experts(x, ids[:, :1], torch.ones(40, 1, device="cuda"), experts)
    assert torch.equal(given, weights) and row_error(rows[positions[:, 0]], alone) < TOLERANCE


def first_columns(down, size, dtype, tokens, pack):
    """What the kernels make of `size` times column 0 of each row of one expert's `down`."""
    _, hidden, intermediate = down.shape
    zeros = torch.zeros(1, intermediate, hidden, dtype=dtype, device="cuda")
    bias = torch.zeros(1, intermediate, device="cuda")
    bias[0, 0] = size
    experts = Experts.quantized(
        moe.quantize(zeros, "fp8_block" if down.format == "fp8" else down.format),
        down,
        dtype=dtype,
        activation=Activation.ungated("relu"),
        gate_up_bias=bias,
    )
    x, ids = zeros[0, :1].repeat(tokens, 1), torch.zeros(tokens, 1, dtype=torch.int, device="cuda")
    return moe.fused_experts(x, ids, ids + 1.0, experts, pack=pack).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("lowest", "size"), [(-23, 1024), (-7, 1)])
def test_mxfp4_is_exact_from_the_least_scale_that_fp16_can_hold(lowest, size, dtype, pack):
    rows = torch.arange(256, device="cuda")[None, :, None]
    codes, scale = (rows % 16).repeat(1, 1, 64), (127 + lowest + rows // 16).repeat(1, 1, 4)
    down = Quantized.mxfp4(codes.byte(), scale.byte())
    for tokens in (1, 40, 1500):
        out = first_columns(down, size, dtype, tokens, pack)
        assert torch.equal(out, (down.dequantize(0)[:, 0] * size).expand_as(out)), tokens


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_fp8_code_keeps_its_value_and_nan_stays_nan(dtype, pack):
    codes = torch.arange(256, device="cuda")[None, :, None].repeat(1, 1, 128).byte()
    down = Quantized.fp8(codes.view(torch.float8_e4m3fn), torch.ones(1, device="cuda"))
    expected = down.dequantize(0)[:, 0]
    assert expected.isnan().sum() == 2
    for tokens in (1, 40, 1500):
        out = first_columns(down, 1, dtype, tokens, pack)
        torch.testing.assert_close(out, expected.expand_as(out), rtol=0, atol=0, equal_nan=True)
