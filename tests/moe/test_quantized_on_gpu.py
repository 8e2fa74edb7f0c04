"""Each weight format against the fp32 reference on its dequantized weights. Errors are per row."""

import dataclasses

import pytest
import torch
from support.layers import METHODS, MODELS, inputs

from cubin_loader import gpu_of, moe, open_pack
from cubin_loader.moe import Activation, Experts, Quantized, QuantizedStates, Routing
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import plan_for, takes_fp8
from cubin_loader.moe.testing.check import FP8_TOLERANCE, TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts, random_states

pytestmark = pytest.mark.gpu

TOP2 = Routing.renormalize(2)
SCHEMES = ["fp8_block", "fp8_channel", "fp8_tensor", "nvfp4", "mxfp4", "int4", "int4_128"]
SCHEMES += ["int4_zp", "int4_zp_128", "int8", "int8_channel", "fp8_groups", "mxfp8"]
FAMILIES = ["fp8_block", "nvfp4", "mxfp4", "int4", "int4_zp", "int8", "mxfp8"]
UNROUNDED_FP8_TOLERANCE = 0.06


def agrees(x, logits, experts, routing, pack=None, **options):
    out = moe.fused_moe(x, logits, experts, routing, pack=pack, **options)
    error = row_error(out, moe.reference(x, logits, experts, routing))
    if takes_fp8(experts, pack):
        assert error < UNROUNDED_FP8_TOLERANCE
        call = Call(x, experts, logits, routing, pack=pack)
        exact = len(out) > 0 and plan_for(call, 0).gemm1.attributes["family"] != "hopper"
        rounded = moe.reference(x, logits, experts, routing, fp8_activations=True, fp32_sums=exact)
        assert row_error(out, rounded) < FP8_TOLERANCE
    else:
        assert error < TOLERANCE
    assert torch.equal(out, moe.fused_moe(x, logits, experts, routing, pack=pack, **options))
    return out


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_schemes(scheme, dtype, pack):
    experts = random_experts(16, 2048, 1536, dtype, scheme=scheme)
    for tokens in (0, 1, 13, 150, 2501):
        agrees(*inputs(tokens, experts), experts, Routing.renormalize(4), pack)


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_channel"])
def test_static_activation_scales(scheme):
    experts = random_experts(8, 2048, 1536, scheme=scheme, static=True)
    for tokens in (1, 40, 1500):
        agrees(*inputs(tokens, experts), experts, Routing.renormalize(4))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("deepseek-v3", "fp8_block"),
        ("deepseek-v3", "nvfp4"),
        ("kimi-k2", "int4"),
        ("gpt-oss-20b", "mxfp4"),
        ("llama4-scout", "fp8_channel"),
        ("mixtral", "fp8_tensor"),
    ],
)
def test_models(name, scheme):
    model = MODELS[name]
    options = {"scheme": scheme, "total_experts": model.experts} | (model.options or {})
    experts = random_experts(8, model.hidden, model.intermediate, **options)
    routing = METHODS[model.method](model.top_k, torch.randn(model.experts, device="cuda") / 20)
    for tokens in (1, 37, 1201):
        x, logits = inputs(tokens, experts)
        logits[:, :8] += 3
        agrees(x, logits, experts, routing)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_methods_and_activations(scheme):
    activations = [Activation.swiglu(), Activation.geglu(), Activation.ungated("silu")]
    layers = [
        random_experts(16, 2048, 1536, scheme=scheme, bias=True, activation=a) for a in activations
    ]
    for turn, method in enumerate(METHODS.values()):
        experts, routing = layers[turn % 3], method(4, torch.randn(16, device="cuda") / 10)
        agrees(*inputs((7, 700)[turn % 2], experts), experts, routing)


@pytest.mark.parametrize("scheme", [None, *FAMILIES])
def test_states_that_are_already_quantized(scheme, pack):
    experts, routing = random_experts(8, 2080, 1536, scheme=scheme), Routing.renormalize(4)
    for tokens in (1, 300):
        logits, blocks = inputs(tokens, experts)[1], random_states("fp8", tokens, 2080)
        shifted = blocks.data.new_empty(tokens, 2081)[:, 1:].copy_(blocks.data)
        for states in (
            blocks,
            QuantizedStates.fp8(shifted, blocks.scale.T.contiguous().T),
            QuantizedStates.fp8(blocks.data, blocks.scale[:, :1]),
            QuantizedStates.fp8(blocks.data, blocks.scale[0, 0]),
            *(
                random_states(k, tokens, 2080, swizzled=s)
                for k in ("mxfp8", "nvfp4")
                for s in (False, True)
            ),
        ):
            agrees(states, logits, experts, routing, pack)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_the_options_of_a_call(scheme):
    experts = random_experts(8, 2048, 1536, scheme=scheme)
    (x, logits), routing = inputs(90, experts), Routing.renormalize(4)
    expected = agrees(x, logits, experts, routing)
    workspace = torch.full((moe.workspace_bytes(100, 4, experts),), 255, dtype=torch.uint8).cuda()
    rows, weights, positions = moe.fused_moe(x, logits, experts, routing, finalize=False, pdl=False)
    assert row_error((rows[positions] * weights[..., None]).sum(1), expected.float()) < TOLERANCE
    given = moe.fused_experts(x, *moe.route(logits, routing), experts, workspace=workspace)
    assert torch.equal(given, expected)
    if gpu_of().capability == (9, 0):
        pack = open_pack("moe", allow_quirks=["unordered-sum"])
        fused = moe.fused_moe(x, logits, experts, routing, fuse_finalize=True, pack=pack)
        assert row_error(fused, expected.float()) < TOLERANCE
    assert torch.equal(moe.fused_moe(x, logits, experts, routing, out=x), expected)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_zero_padded_weights(scheme, pack):
    plain, pad = random_experts(4, 1952, 1440), torch.nn.functional.pad
    gate_up = pad(plain.gate_up.view(4, 2, 1440, 1952), (0, 96, 0, 96)).flatten(1, 2)
    weights = (moe.quantize(w, scheme) for w in (gate_up, pad(plain.down, (0, 96, 0, 96))))
    experts = Experts.quantized(*weights, hidden_size=1952, intermediate_size=1440)
    agrees(*inputs(50, experts), experts, Routing.renormalize(4), pack)


@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4"])
def test_compiled_graphs_replay_with_new_inputs(scheme):
    experts = random_experts(8, 512, 256, scheme=scheme)

    def program(codes, scale, logits):
        return moe.fused_moe(QuantizedStates.fp8(codes, scale), logits, experts, TOP2)

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        states = random_states("fp8", 33, 512)
        batch = (states.data, states.scale, inputs(33, experts)[1])
        assert torch.equal(compiled(*batch), program(*batch))


@pytest.mark.parametrize("largest", [0, 1e-38])
@pytest.mark.parametrize("tokens", [4, 900])
def test_fp8_blocks_that_are_zero_or_tiny(largest, tokens):
    dense = random_experts(4, 512, 256)
    dense.gate_up[:, :128] = dense.down[:, :128, :128] = largest
    experts = Experts.quantized(
        *(moe.quantize(w, "fp8_block") for w in (dense.gate_up, dense.down))
    )
    x, logits = inputs(tokens, experts)
    x[0] = x[1, :128] = largest
    x[2] = torch.nan
    out = moe.fused_moe(x, logits, experts, TOP2)
    assert out[:2].isfinite().all() and out[3:].isfinite().all() and not out[0].any()


def test_gate_and_up_keep_their_own_global_scales(pack):
    dense = random_experts(4, 512, 256)
    gate_up, down = (moe.quantize(w, "nvfp4") for w in (dense.gate_up, dense.down))
    halves = gate_up.global_scale * torch.tensor([0.25, 3], device="cuda")
    experts = Experts.quantized(Quantized.nvfp4(gate_up.data, gate_up.scale, halves), down)
    x, logits = inputs(20, experts)
    out = agrees(x, logits, experts, TOP2, pack)
    assert row_error(out, moe.reference(x, logits, Experts.quantized(gate_up, down), TOP2)) > 0.2


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_whole_range_of_fp4_scales(scheme, dtype, pack):
    """Each row of `down` has one scale, so each output channel shows whether it was decoded."""
    dense = random_experts(2, 256, 128, dtype)
    gate_up, down = (moe.quantize(w, scheme) for w in (dense.gate_up, dense.down))
    every = torch.arange(127) if scheme == "nvfp4" else torch.arange(113, 136)
    scale = every.repeat(12)[:256, None].expand(down.scale.shape).to("cuda", torch.uint8)
    down = dataclasses.replace(down, scale=scale.view(down.scale.dtype))
    if scheme == "nvfp4":
        down = dataclasses.replace(down, global_scale=torch.ones_like(down.global_scale) / 4)
    experts = Experts.quantized(gate_up, down, dtype=dtype)
    x, logits = inputs(64, experts)
    out = moe.fused_moe(x, logits, experts, TOP2, pack=pack)
    assert row_error(out.T, moe.reference(x, logits, experts, TOP2).T) < TOLERANCE


@pytest.mark.parametrize("scheme", FAMILIES)
def test_no_dequantized_copy_is_made(scheme):
    dense = random_experts(64, 1024, 512)
    weights = [moe.quantize(w, scheme) for w in (dense.gate_up, dense.down)]
    batch, size = inputs(8, dense), dense.gate_up.nbytes + dense.down.nbytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    moe.fused_moe(*batch, Experts.quantized(*weights), TOP2)
    room = 0.01 if scheme == "fp8_block" else weights[0].data.nbytes / dense.gate_up.nbytes + 0.1
    assert torch.cuda.max_memory_allocated() - before < size * room
