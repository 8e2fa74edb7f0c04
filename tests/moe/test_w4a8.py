"""INT4 with FP8 activations: the option, where it is used, and what it computes."""

from dataclasses import replace

import pytest
import torch
from support.layers import function_of, inputs

from cubin_loader import Gpu, moe
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import plan_for
from cubin_loader.moe.formats.int4 import Int4
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.pipelines.saved import layer_key
from cubin_loader.moe.testing.check import FP8_TOLERANCE, TOLERANCE, row_error
from cubin_loader.moe.testing.dispatched import Dispatch
from cubin_loader.moe.testing.samples import random_experts, random_states

TOP2 = moe.Routing.renormalize(2)
BOTH = tuple(f"gemm{n}_w4a8_bf16_256x128x128_t_sm90a" for n in (1, 2))


def layer(count=4, hidden=256, intermediate=128, device="cpu", **options):
    options = {"scheme": "int4_128", "fp8_activations": True} | options
    return random_experts(count, hidden, intermediate, device=device, **options)


def call_of(tokens, experts, **options):
    x = torch.empty(tokens, experts.sizes.hidden, dtype=torch.bfloat16, device="meta")
    return Call(x, experts, x.new_empty(tokens, experts.sizes.total), TOP2, **options)


def steps(tokens, experts, gpu="9.0", **options):
    """The ops from the first GEMM's input to the second GEMM, with a mark on those in FP8."""
    kernels = plan_for(call_of(tokens, experts, **options), Gpu(gpu)).kernels
    named = (k.entry.op + " in FP8" * bool(k.attributes.get("fp8_tokens")) for k in kernels)
    return [name for name in named if name.startswith(("gemm", "quantize"))]


@pytest.fixture(scope="module")
def mixtral():
    return layer(8, 4096, 14336, "meta")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheme": "int4"}, "gate_up is int4 in groups of 32"),
        ({"scheme": "int4_zp_128"}, "gate_up is int4_zp in groups of 128"),
        ({"scheme": "fp8_block"}, "gate_up is fp8"),
        ({"scheme": None}, "gate_up is dense"),
        ({"intermediate_size": 120}, "multiple of 16"),
        ({"fp8_activations": "yes"}, "must be False or True"),
    ],
)
def test_other_weights_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        layer(**options)


def test_it_serves_large_batches_on_hopper(mixtral):
    assert steps(8192, mixtral) == [
        "quantize_rows",
        "gemm1 in FP8",
        "quantize_rows",
        "gemm2 in FP8",
    ]


def test_all_other_calls_keep_16_bits(mixtral):
    for found in (
        steps(8192, replace(mixtral, fp8_activations=False)),
        steps(8192, mixtral, batch_invariant=True),
        steps(8192, mixtral, "8.9"),
        steps(8192, layer(8, 4096, 16384 + 128, "meta")),
        steps(16, mixtral),
        steps(1, mixtral),
    ):
        assert found == ["gemm1", "gemm2"]


def test_it_is_tuned_apart_from_w4a16(mixtral):
    both = (mixtral, replace(mixtral, fp8_activations=False))
    assert len({layer_key(Request(call_of(1, experts), Gpu("9.0"))) for experts in both}) == 2


def test_the_weights_are_exact_in_e4m3():
    weight = moe.quantize(torch.randn(1, 16, 512), "int4_128")
    weight = replace(weight, scale=weight.scale[..., ::2])
    codes, scales = Int4().as_e4m3(weight.data[0], weight.scale[0])
    assert torch.equal(codes.float() * scales.repeat_interleave(128, 1), weight.dequantize(0))


def test_the_reference_rounds_as_much_as_the_docs_say():
    experts = layer(4, 512, 768)
    given = (*inputs(50, experts), experts, TOP2)
    assert (
        0.03 < row_error(moe.reference(*given, fp8_activations=True), moe.reference(*given)) < 0.06
    )


@pytest.mark.recorded
@pytest.mark.parametrize("encoding", [None, "fp8"])
def test_the_launches(posing, encoding):
    experts = layer()
    x, logits = inputs(40, experts)
    states = random_states(encoding, 40, 256, "cpu") if encoding else x
    moe.fused_moe(states, logits, experts, TOP2, force=BOTH)
    Dispatch.random(experts, [3, 0, 7, 1], (4, 8), encoding).run(experts, force=BOTH)
    middle = ["quantize_rows", "gemm"] * 2
    expected = ["route", "scatter", *middle, "combine", "tabulate", *middle]
    assert [function_of(launch.symbol) for launch in posing.launches] == expected


@pytest.mark.hopper
@pytest.mark.parametrize("states", [None, "fp8", "nvfp4"])
def test_against_both_references(states):
    experts = layer(8, 2048, 1536, "cuda", bias=True, expert_offset=2, total_experts=12)
    for tokens in (1, 13, 2501):
        x, logits = inputs(tokens, experts)
        given = (random_states(states, tokens, 2048) if states else x, logits, experts, TOP2)
        out = moe.fused_moe(*given, force=BOTH)
        assert row_error(out, moe.reference(*given, fp8_activations=True)) < FP8_TOLERANCE
        assert row_error(out, moe.reference(*given)) < 0.06


@pytest.mark.hopper
@pytest.mark.parametrize("rounded", [0, 1])
def test_either_gemm_can_keep_16_bits(rounded):
    experts = layer(4, 1024, 768, "cuda")
    given = (*inputs(700, experts), experts, TOP2)
    force = (BOTH[rounded], f"gemm{2 - rounded}_int4_g64_bf16_256x96x128_t_sm90a")
    assert TOLERANCE < row_error(moe.fused_moe(*given, force=force), moe.reference(*given)) < 0.06


@pytest.mark.hopper
def test_a_row_of_zeros_or_nan_leaves_the_others_alone():
    experts = layer(4, 512, 256, "cuda")
    x, logits = inputs(300, experts)
    expected = moe.fused_moe(x, logits, experts, TOP2, force=BOTH)
    x[0], x[1, 7], x[2, 7] = 0, torch.nan, torch.inf
    out = moe.fused_moe(x, logits, experts, TOP2, force=BOTH, out=x)
    assert not out[0].any() and out[1:3].isnan().all() and torch.equal(out[3:], expected[3:])


@pytest.mark.hopper
@pytest.mark.parametrize("encoding", [None, "fp8"])
@pytest.mark.parametrize(("shape", "alignment"), [((4, 320), 1), ((1024,), 128)])
def test_rows_from_a_dispatch(encoding, shape, alignment):
    experts = layer(4, 512, 384, "cuda")
    given = Dispatch.random(experts, [300, 0, 129, 5], shape, encoding, alignment, weighted=True)
    out, real = given.run(experts, force=BOTH), given.ids >= 0
    assert row_error(out[real], given.expected(experts, True)[real]) < FP8_TOLERANCE
