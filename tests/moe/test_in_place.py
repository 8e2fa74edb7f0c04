"""Weights in other libraries' layouts, which the kernels read where they lie."""

import dataclasses
import weakref

import pytest
import torch
from support.layers import inputs

from cubin_loader import moe
from cubin_loader.moe import Activation, Experts, Quantized, Routing
from cubin_loader.moe.conversion import converted
from cubin_loader.moe.execution import takes_fp8
from cubin_loader.moe.formats.foreign import row_order
from cubin_loader.moe.molds import molded
from cubin_loader.moe.projections import projection
from cubin_loader.moe.testing.check import TOLERANCE, UNROUNDED_TOLERANCE, foreign_layers, row_error
from cubin_loader.moe.testing.samples import (
    as_foreign,
    random_experts,
    transposed,
    with_scales_in,
)

BF16, E8M0 = torch.bfloat16, torch.float8_e8m0fnu
TOP2 = Routing.renormalize(2)

ORDERS = [(shuffle, blocked) for shuffle in (0, 16, 32) for blocked in (False, True)]


def loaded_by_tma(side, rows, tile, k_step, tile_k):
    """The bytes of a tile's step, with the coordinates that `Rows::load_tile` works out."""
    view, box, pitch = side.tensor_map({"family": "hopper", "tile_k": tile_k}, rows)
    size = pitch // box[-1]
    memory = side.data.view(torch.uint8).flatten()
    whole = memory.as_strided((*view.shape, size), (*(s * size for s in view.strides), 1))
    shift, blocks = 1 if side.gated else side.rows["shuffle"], side.strides["block_groups"]
    byte, row = k_step * pitch, tile * rows
    group = (row >> 3 + shift if shift else 0) + byte // 128 * blocks
    at = (1, group, 0, 0 if shift else row, (byte % 128 if blocks else byte) // size)
    inside = whole[tuple(slice(start, start + n) for start, n in zip(at, box, strict=True))]
    out = memory.new_zeros(*box, size)
    out[tuple(map(slice, inside.shape))] = inside
    return out.view(rows, pitch)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("shuffle", "blocked"), ORDERS)
@pytest.mark.parametrize(("scheme", "tile_k"), [(None, 64), ("fp8_tensor", 128), ("mxfp4", 128)])
def test_one_box_brings_a_tiles_rows_in_order(scheme, tile_k, shuffle, blocked, gated):
    activation = Activation.swiglu() if gated else Activation.ungated("relu")
    plain = random_experts(2, 512, 256, device="cpu", scheme=scheme, activation=activation)
    experts = as_foreign(plain, shuffle, blocked)
    side, weights = projection(experts, "gate_up"), experts.gate_up
    stored = weights.data[1].view(torch.uint8)
    if blocked:
        stored = stored.view(-1, weights.n, 128).transpose(0, 1).flatten(1)
    expected = stored[row_order(weights.n, shuffle, weights.interleaved).argsort()]
    if gated:  # eight of each half in turn, and if shuffled the even channels of 16 first
        channels = row_order(256, 16 if shuffle else 0, False)
        expected = expected.view(2, 256, -1)[:, channels].view(2, 32, 8, -1).transpose(0, 1)
    expected = expected.reshape(weights.n // 64, 64, -1)
    steps = 512 // tile_k
    for tile, rows in enumerate(expected):
        got = [loaded_by_tma(side, 64, tile, step, tile_k) for step in range(steps + 1)]
        assert torch.equal(torch.cat(got[:-1], 1), rows) and not got[-1].any()


@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4", "int4"])
def test_conversion_keeps_the_layer(scheme):
    for case in foreign_layers(BF16, scheme, "cpu")[2:]:
        batch, ours = inputs(5, case.experts), converted(case.experts)
        expected = moe.reference(*batch, case.experts, TOP2)
        assert row_error(moe.reference(*batch, ours, TOP2), expected) < 1e-5, case.label


def test_mxfp4_with_scalars_is_not_converted():
    with pytest.raises(ValueError, match="scalars must be 1"):
        converted(as_foreign(random_experts(2, 64, 64, device="cpu", scheme="mxfp4")))


@pytest.mark.parametrize("n", [64, 192, 256, 512])
@pytest.mark.parametrize("dtype", [torch.float32, BF16, E8M0])
def test_fp8_scales_stay_the_callers_own(n, dtype):
    data = torch.ones(3, n, 128).to(torch.float8_e4m3fn)
    halves = torch.tensor([[1.0, 4]] * 3).to(dtype)
    weights = Quantized.fp8(data, halves)
    halves.copy_(torch.tensor([2.0, 8]))
    assert weights.dequantize(1)[:, 0].tolist() == [2] * (n // 2) + [8] * (n // 2)
    for scale in (halves[:, 0], torch.ones(3, n).to(dtype), torch.ones(3, 1, 1).to(dtype)):
        assert Quantized.fp8(data, scale).scale.data_ptr() == scale.data_ptr()


def test_a_mold_takes_new_tensors_and_keeps_none():
    made = []

    def make(layout, given):
        made.append(layout)
        activation = Activation.swiglu(alpha=given["alpha"], beta=given["beta"])
        return Experts(given["first"], given["second"], layout=layout, activation=activation)

    def tensors(hidden=16):
        pair = random_experts(2, hidden, 8, device="cpu")
        return {"first": pair.gate_up, "second": pair.down, "alpha": torch.ones(2)}

    first = tensors()
    molded(make, "up_first", first | {"beta": first["alpha"]})  # one tensor in two places
    second = tensors() | {"beta": torch.zeros(2)}
    cast, real = molded(make, "up_first", second), make("up_first", second)
    assert len(made) == 2 and cast.sizes == real.sizes and cast.flat.text == real.flat.text
    assert list(map(id, cast.flat.tensors)) == list(map(id, second.values()))
    assert cast.down is second["second"] and cast.activation.beta is second["beta"]
    assert molded(make, "gate_first", second).layout == "gate_first"
    with pytest.raises(ValueError, match="down must be"):
        molded(make, "up_first", second | {"second": tensors(32)["second"]})
    memory = [weakref.ref(t.untyped_storage()) for t in (*first.values(), *second.values())]
    del first, second, cast, real
    assert not any(each() for each in memory)


def test_what_copies_a_tensor_is_made_at_each_call():
    def make(_, given):
        return Routing.sigmoid(1, normalize=False, bias=given["bias"].float())

    for value in (1, 2):
        assert molded(make, None, {"bias": torch.full((4,), value)}).bias[0] == value


def faults(label, experts, pack, counts=(1, 9, 150, 1300)):
    """Each count of tokens at which the layer is wrong."""
    fp8 = takes_fp8(experts, pack)
    for tokens in counts:
        batch = (*inputs(tokens, experts), experts, TOP2)
        error = row_error(moe.fused_moe(*batch, pack=pack), moe.reference(*batch))
        if not error < (UNROUNDED_TOLERANCE if fp8 else TOLERANCE):
            yield f"{label}, {tokens} tokens: {error:.3g}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(scheme, BF16) for scheme in (None, "fp8_block", "nvfp4", "mxfp4", "int4")]
    + [(scheme, torch.float16) for scheme in ("nvfp4", "mxfp4")],
)
def test_foreign_weights(scheme, dtype, pack):
    cases = foreign_layers(dtype, scheme)[1:]
    torch.manual_seed(1)  # the layers may be cached, and their seed would give tokens equal to rows
    assert not "; ".join(f for case in cases for f in faults(case.label, case.experts, pack))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{"layout": "interleaved"}, {"layout": "up_first"}, {"activation": Activation.ungated("gelu")}],
    ids=["interleaved", "apart", "no gate"],
)
def test_transposed_weights(options, pack):
    experts = random_experts(4, 424, 328, bias=True, **options)
    both = transposed(experts)
    layers = {"gate_up": dataclasses.replace(both, down=experts.down), "both": both}
    layers["padded"] = dataclasses.replace(both, hidden_size=400, intermediate_size=264)
    assert not "; ".join(f for label, each in layers.items() for f in faults(label, each, pack))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16, E8M0])
@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_channel", "fp8_tensor"])
def test_fp8_scales_of_each_type_are_read_at_each_call(scheme, dtype, pack):
    halves = scheme == "fp8_tensor"
    experts = with_scales_in(
        dtype, random_experts(5, 640, 384, scheme=scheme, static=halves), halves
    )
    assert not "; ".join(faults("at first", experts, pack))
    for tensor in experts.flat.tensors:
        if tensor.dtype != torch.float8_e4m3fn:
            tensor.data.copy_(tensor.float().flip(0) * 2)
    assert not "; ".join(faults("after an update", experts, pack, (1, 150)))


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "bits"), [("nvfp4", 0x7F), ("nvfp4", 0xB8), ("mxfp4", 0xFF)])
def test_a_scale_out_of_range_gives_no_finite_result(scheme, bits, pack):
    """Nothing checks scales that are read in place."""
    experts = as_foreign(random_experts(2, 256, 128, scheme=scheme))
    experts.down.scale.view(2, -1)[:, 0] = bits
    for tokens in (1, 100):
        finite = moe.fused_moe(*inputs(tokens, experts), experts, TOP2, pack=pack).isfinite()
        assert not finite[:, 0].any() and finite[:, 1:].all()


@pytest.mark.recorded
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4", "mxfp4", "int4"])
def test_each_tensor_reaches_a_kernel_as_it_is(scheme, tokens, posing, pack):
    layers = [case.experts for case in foreign_layers(BF16, scheme, "cpu")[2:]]
    if scheme is None:
        layers.append(transposed(random_experts(2, 64, 128, device="cpu", bias=True)))
    if scheme == "fp8_block":
        static = random_experts(2, 128, 128, device="cpu", scheme="fp8_tensor", static=True)
        layers += [] if pack else [with_scales_in(BF16, static, True)]
    for experts in layers:
        posing.launches.clear(), posing.maps.clear()
        moe.fused_moe(*inputs(tokens, experts), experts, TOP2, pack=pack)
        sent = b"".join(b"".join(launch.arguments) for launch in posing.launches)
        sent += b"".join(base.to_bytes(8, "little") for _, base, *_ in posing.maps)
        for name, tensor in zip(experts.flat.names, experts.flat.tensors, strict=True):
            assert tensor.data_ptr().to_bytes(8, "little") in sent, name
