"""The formats, the quantizer and the repacking, on the CPU."""

import dataclasses
import io
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.layers import function_of, planned

from cubin_loader import Gpu, NoKernelError, moe, open_pack
from cubin_loader.moe import Activation, Experts, Prepared, Quantized, QuantizedStates, Routing
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.records import flatten
from cubin_loader.moe.testing.samples import random_experts, random_states

TOP2 = Routing.renormalize(2)
PREPARED = {"nvfp4": 16, "mxfp4": 32, "int4": 32, "int4_128": 128}
PREPARED |= {"int4_zp": 32, "int4_zp_128": 128}
PREPARED |= {"int8": 32, "int8_128": 128, "int8_channel": 32}
PREPARED |= {"fp8_groups": 32, "mxfp8": 32}
# What rounding a normal distribution to each format costs, with a little to spare.
ERRORS = {"fp8_block": 0.03, "fp8_channel": 0.03, "fp8_tensor": 0.03}
ERRORS |= {"nvfp4": 0.1, "mxfp4": 0.125, "int4": 0.1, "int4_128": 0.12}
ERRORS |= {"int4_zp": 0.085, "int4_zp_128": 0.105}
ERRORS |= {"int8": 0.006, "int8_128": 0.007, "int8_channel": 0.008}
ERRORS |= {"fp8_groups": 0.03, "mxfp8": 0.03}


def as_bytes(*values):
    return torch.tensor(values, dtype=torch.uint8)


def test_each_formats_codes_mean_what_their_standards_say():
    data = as_bytes(*[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2).view(1, 1, 16)
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    nvfp4 = Quantized.nvfp4(data, as_bytes(0x38, 0x44).view(1, 1, 2), torch.tensor([10.0]))
    assert torch.equal(nvfp4.dequantize(0)[0], torch.cat([e2m1 * 10, e2m1 * 30]))
    mxfp4 = Quantized.mxfp4(data, as_bytes(125).view(1, 1, 1))
    assert torch.equal(mxfp4.dequantize(0)[0], e2m1.repeat(2) / 4)
    int4 = Quantized.int4(data.view(torch.int32), torch.full((1, 1, 1), 2).bfloat16())
    assert int4.dequantize(0)[0].tolist() == list(range(-16, 16, 2)) * 2
    with_zeros = Quantized.int4_zp(data, int4.scale, as_bytes(3).view(1, 1, 1))
    assert with_zeros.dequantize(0)[0].tolist() == list(range(-6, 26, 2)) * 2
    int8 = Quantized.int8(torch.arange(-128, 128).char().view(1, 1, -1), int4.scale[0])
    assert int8.dequantize(0)[0].tolist() == list(range(-256, 256, 2))
    ones = torch.ones(1, 1, 96).to(E4M3)
    mxfp8 = Quantized.mxfp8(ones, as_bytes(0, 127, 130).view(1, 1, 3))
    assert mxfp8.dequantize(0)[0, ::32].tolist() == [2.0**-127, 1, 8]


@pytest.mark.parametrize(("scheme", "most"), ERRORS.items())
def test_the_quantizer(scheme, most):
    weight = (
        torch.randn(3, 200, 384).bfloat16() * torch.tensor([1, 1e-3, 0]).bfloat16()[:, None, None]
    )
    quantized = moe.quantize(weight, scheme)
    for expert in (0, 1):
        error = (quantized.dequantize(expert) - weight[expert]).norm() / weight[
            expert
        ].float().norm()
        assert error < most
    assert not quantized.dequantize(2).any()


def test_the_place_of_an_8_bit_code_never_changes():
    """Row 27 at k = 41 is thread 44's, in step 2 of the second plane."""
    weight = Quantized.int8(torch.zeros(1, 64, 64).char(), torch.zeros(1, 64).half())
    weight.data[0, 27, 41] = -3
    stored = moe.prepare(weight, None).data.flatten()
    assert (stored.nonzero().tolist(), stored.max()) == ([[2048 + 44 * 16 + 2 * 4 + 3]], 253)


@settings(max_examples=60)
@given(
    st.sampled_from(list(PREPARED)),
    st.sampled_from([None, "gate_first", "up_first", "interleaved"]),
    st.integers(1, 11),
    st.integers(1, 9),
)
def test_preparing_is_undone_exactly(scheme, layout, rows, groups):
    weight = moe.quantize(torch.randn(2, 16 * rows, PREPARED[scheme] * groups), scheme)
    if weight.data.dtype != E4M3:  # which has codes for NaN
        weight.data.random_()
    prepared = moe.prepare(weight, layout)
    torch.save(vars(prepared), file := io.BytesIO())
    restored = Prepared(**torch.load(io.BytesIO(file.getvalue()))).restore()
    for ours, theirs in zip(flatten(restored).tensors, flatten(weight).tensors, strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    assert torch.equal(prepared.dequantize(1), weight.dequantize(1))


@pytest.mark.parametrize(
    ("scheme", "bits", "scale_byte"), [("int4", 0x5D00, 6), ("nvfp4", 0x3428, 5)]
)
def test_packing_1_never_changes(scheme, bits, scale_byte):
    """Stored weights depend on it. Rows 19 and 27 at k = 41 are thread 44's, in step 2."""
    weight = moe.quantize(torch.zeros(1, 64, 64), scheme)
    weight.data.zero_()
    weight.scale.view(torch.uint8).zero_()
    weight.data[0, 19, 20], weight.data[0, 27, 20] = 0xD0, 0x50
    weight.scale.view(torch.uint8)[0, 27, 2] = 9
    stored = moe.prepare(weight, None).data.flatten()
    assert stored[:2048].view(torch.int16).nonzero().tolist() == [[44 * 8 + 2 * 2 + 1]]
    assert stored[:2048].view(torch.int16).max() == bits
    assert stored[2048:].nonzero().tolist() == [[11 * 8 + scale_byte]]


def test_the_place_of_a_zero_point_never_changes():
    weight = moe.quantize(torch.zeros(1, 64, 64), "int4_zp")
    weight.scale.zero_()
    weight.zero_point[0, 27, 1] = 9
    assert moe.prepare(weight, None).data.flatten().nonzero().tolist() == [[2048 + 11 * 12 + 11]]


def layer_of(scheme, **options):
    return random_experts(4, 256, 128, device="cpu", scheme=scheme, **options)


def kernels_for(experts, gpu="9.0", tokens=10, **options):
    return planned(experts, tokens, 2, gpu, **options).kernels


@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_format_resolves_on_every_gpu(scheme, dtype, portable_pack):
    experts = layer_of(scheme, dtype=dtype)
    for gpu in ("8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "12.0"):
        gemms = [k.attributes for k in kernels_for(experts, gpu) if "family" in k.attributes]
        assert {a["weights"] for a in gemms} == {experts.down.format}
        native = gpu not in ("8.0", "8.6") and scheme not in PREPARED
        assert {a["fp8_tokens"] for a in gemms} == {native}
    assert kernels_for(experts, pack=portable_pack)[1].attributes["family"] == "portable"


def test_gemm2_takes_16_bits_if_gemm1_cannot_write_fp8():
    force = [
        k.name
        for k in open_pack("moe").candidates(
            "gemm1", device=Gpu("9.0"), weights="fp8", dtype="bf16", fp8_tokens=False
        )
    ]
    assert not kernels_for(layer_of("fp8_block"), force=force[:1])[2].attributes["fp8_tokens"]


@pytest.mark.parametrize(
    ("intermediate", "layout", "scale_rows", "fits"),
    [
        (192, "gate_first", 3, True),
        (176, "gate_first", 3, False),
        (176, "interleaved", 3, True),
        (176, "gate_first", 1, True),
        (192, "gate_first", 384, False),
    ],
)
def test_the_untransposed_fp8_tile_needs_long_runs_of_one_scale(
    intermediate, layout, scale_rows, fits
):
    plain = random_experts(4, 256, intermediate, device="cpu", scheme="fp8_block")
    gate_up = moe.Quantized.fp8(plain.gate_up.data, torch.ones(4, scale_rows, 2))
    experts = Experts.quantized(gate_up, plain.down, layout=layout)
    transposed = kernels_for(experts, tokens=20_000)[2].attributes["transpose_mma_output"]
    assert transposed != fits


def test_a_kernel_refuses_weights_in_another_layout(tmp_path):
    shipped = open_pack("moe")._catalog.opened
    document = json.loads(shipped.data)
    for kernel in document["kernels"]:
        if "unit_k" in kernel.get("attributes", {}):
            kernel["attributes"]["unit_k"] = 128
    (path := tmp_path / shipped.request.file).write_text(json.dumps(document))
    weight = moe.quantize(torch.randn(4, 256, 256), "nvfp4")
    other = moe.prepare(weight, "gate_first", pack=open_pack(path))
    assert torch.equal(other.restore().data, weight.data)
    with pytest.raises(NoKernelError, match="unit_k"):
        kernels_for(Experts.quantized(other, layer_of("nvfp4").down))


@pytest.mark.recorded
@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4"])
@pytest.mark.parametrize("kind", ["fp8", "mxfp8", "nvfp4"])
def test_quantized_states_cost_no_launch_eager_or_compiled(posing, scheme, kind):
    experts, logits = layer_of(scheme), torch.randn(5, 4)
    states = random_states(kind, 5, 256, "cpu", swizzled=kind == "nvfp4")
    torch.compiler.reset()
    for function in (
        moe.fused_moe,
        moe.fused_moe,
        torch.compile(moe.fused_moe, fullgraph=True, backend="aot_eager"),
    ):
        posing.launches.clear()
        assert function(states, logits, experts, TOP2).dtype == torch.bfloat16
        assert [function_of(launch.symbol) for launch in posing.launches] == [
            "route",
            "gemm",
            "gemm",
            "combine",
        ]


def test_swizzled_scales():
    states = random_states("nvfp4", 200, 96, "cpu", swizzled=True)
    row, column = torch.arange(200)[:, None], torch.arange(6)
    place = row // 128 * 1024 + column // 4 * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4
    linear = QuantizedStates.nvfp4(
        states.data, states.scale.view(torch.uint8)[place], states.global_scale
    )
    assert torch.equal(states.dequantize(), linear.dequantize())


def weight(scheme, n=256, k=256):
    return moe.quantize(torch.randn(4, n, k), scheme)


def with_byte(quantized, byte, part="scale"):
    getattr(quantized, part).view(torch.uint8)[2, 0, 0] = byte
    return quantized


CODES = torch.zeros(4, 256, 256, dtype=E4M3)
BAD = [
    ("blocks of 128 x 128 need", lambda: Quantized.fp8(CODES, torch.ones(4, 4, 4))),
    ("data must be torch.float8_e4m3fn", lambda: Quantized.fp8(CODES.half(), torch.ones(4))),
    ("scale must be", lambda: Quantized.fp8(CODES, torch.ones(3))),
    ("input_scale must be", lambda: Quantized.fp8(CODES, torch.ones(4), input_scale=0.5)),
    (
        "nvfp4 groups are 16",
        lambda: dataclasses.replace(weight("nvfp4"), data=weight("nvfp4", k=512).data),
    ),
    ("multiple of 32; pad it", lambda: weight("mxfp4", k=48)),
    ("scheme must be", lambda: weight("int3")),
    (
        "negative or NaN value for expert 2",
        lambda: moe.prepare(with_byte(weight("nvfp4"), 0x7F), None),
    ),
    (r"limit of 2\^8", lambda: moe.prepare(with_byte(weight("mxfp4"), 136), None)),
    ("zero_point must be", lambda: dataclasses.replace(weight("int4_zp"), zero_point=None)),
    ("belongs to INT4_ZP", lambda: dataclasses.replace(weight("int4"), zero_point=CODES)),
    (
        "zero_point is over 15 for expert 2",
        lambda: moe.prepare(with_byte(weight("int4_zp"), 16, "zero_point"), None),
    ),
    (
        "data has a NaN for expert 2",
        lambda: moe.prepare(with_byte(weight("mxfp8"), 255, "data"), None),
    ),
    (
        "scale is not below 256",
        lambda: moe.prepare(Quantized.mxfp8(CODES, torch.full((4, 256, 8), 135).byte()), None),
    ),
    ("used as they are", lambda: moe.prepare(weight("fp8_block"), None)),
    ("both be FP8", lambda: Experts.quantized(weight("fp8_block"), weight("int4", k=128))),
    ("gate_up is not prepared", lambda: Experts(weight("int4"), weight("int4", k=128))),
    (
        "multiple of 16, not 72",
        lambda: random_experts(2, 128, 72, device="cpu", scheme="fp8_tensor"),
    ),
    (
        "prepared with layout='gate_first'",
        lambda: dataclasses.replace(layer_of("int4"), layout="interleaved"),
    ),
    (
        "needs None",
        lambda: dataclasses.replace(layer_of("int4"), activation=Activation.ungated("relu")),
    ),
    ("bf16 scales", lambda: dataclasses.replace(layer_of("int4"), dtype=torch.float16)),
    (
        "packing 2.*upgrade",
        lambda: dataclasses.replace(layer_of("int4").down, tiling=(2, 64, 64, 32)),
    ),
    (r"scale must be \[256, 2\]", lambda: QuantizedStates.fp8(CODES[0], torch.ones(2, 256))),
    (
        r"scale must be \[2048\]",
        lambda: QuantizedStates.mxfp8(CODES[0], as_bytes(1), swizzled=True),
    ),
]


@pytest.mark.parametrize(("message", "attempt"), BAD)
def test_bad_arguments(message, attempt):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
