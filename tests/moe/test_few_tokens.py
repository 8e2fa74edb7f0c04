"""The direct kernels, which take a few tokens with no sort and no combine."""

import itertools

import pytest
import torch
from support.layers import METHODS, MODELS, function_of, inputs

from cubin_loader import Gpu, NoKernelError, moe
from cubin_loader.moe import Activation, Experts, Routing
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import plan_for
from cubin_loader.moe.testing.check import TOLERANCE, check_placement, row_error
from cubin_loader.moe.testing.samples import random_experts, random_states

TOP2 = Routing.renormalize(2)
DIRECT = {"force": ("gemm1_dense_bf16_direct_sm90",)}


def kernels(model, tokens, states=None, gpu="9.0", scheme=None, **options):
    shape = (model.local or model.experts, model.hidden, model.intermediate)
    experts = random_experts(*shape, device="meta", total_experts=model.experts, scheme=scheme)
    x, logits = inputs(tokens, experts)
    call = Call(states or x, experts, logits, Routing.renormalize(model.top_k), **options)
    return plan_for(call, Gpu(gpu)).kernels


def symbols(*arguments, **options):
    return [function_of(kernel.entry.symbol) for kernel in kernels(*arguments, **options)]


@pytest.mark.parametrize("name", ["qwen3-30b", "deepseek-v3", "granite", "olmoe", "qwen3-next"])
@pytest.mark.parametrize("gpu", ["9.0", "8.0"])
def test_one_token_goes_direct_and_sixteen_do_not(name, gpu):
    first = ["route"] if MODELS[name].experts > 256 else []
    assert symbols(MODELS[name], 1, gpu=gpu) == [*first, "gemv", "gemv"]
    assert symbols(MODELS[name], 16, gpu=gpu) == ["route", "gemm", "gemm", "combine"]


@pytest.mark.parametrize("scheme", [None, "nvfp4", "mxfp4", "int4", "int4_zp", "fp8_block", "int8"])
def test_other_cards_have_those_that_fit_their_shared_memory(scheme):
    cards, model = ("8.0", "8.6", "8.9", "10.0", "12.0"), MODELS["qwen3-30b"]._replace(local=2)
    having = [gpu for gpu in cards if "gemv" in symbols(model, 1, gpu=gpu, scheme=scheme)]
    assert having == ([] if scheme == "int8" else list(cards))


@pytest.mark.parametrize(
    ("gpu", "scheme", "kind"),
    [
        ("9.0", None, "dense_bf16"),
        ("9.0", "fp8_block", "fp8_bf16"),
        ("8.0", None, "dense_bf16"),
        ("8.0", "fp8_block", "fp8_bf16_widening"),
        ("8.9", "fp8_block", "fp8_bf16"),
    ],
)
def test_a_card_takes_the_best_that_it_can_run(gpu, scheme, kind):
    chosen = kernels(MODELS["qwen3-30b"]._replace(local=2), 1, gpu=gpu, scheme=scheme)
    target = gpu.replace(".", "")
    assert [kernel.name for kernel in chosen] == [f"gemm{n}_{kind}_direct_sm{target}" for n in "12"]


def test_the_second_rounds_to_fp8_only_if_the_first_does():
    force = ("gemm1_fp8_bf16_widening_direct_sm90",)
    _, second = kernels(MODELS["qwen3-30b"]._replace(local=2), 1, scheme="fp8_block", force=force)
    assert not second.attributes["fp8_tokens"]


def test_tokens_that_share_large_experts_read_them_once():
    assert "gemm" in symbols(MODELS["mixtral"], 4)


def test_what_they_cannot_do_goes_to_the_grouped_kernels(portable_pack):
    model = MODELS["granite"]
    assert symbols(model, 1, finalize=False) == ["route", "gemm", "gemm"]
    assert "gemm" in symbols(model, 1, random_states("fp8", 1, model.hidden, "meta"))
    assert "gemm" in symbols(model, 1, pack=portable_pack)
    assert "gemm" in symbols(model, 1, force=("combine_bf16_sm90",))


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (5, DIRECT, "slots must be .*32, and is 40"),
        (1, DIRECT | {"finalize": False}, "sorted is False"),
        (1, {"force": (*DIRECT["force"], "gemm2_bf16_128x256x64_sm90a")}, "sorted is False"),
    ],
)
def test_forcing_them_where_they_do_not_fit(tokens, options, message):
    with pytest.raises(NoKernelError, match=message):
        symbols(MODELS["granite"], tokens, **options)


@pytest.mark.recorded
def test_given_ids_take_two_launches(posing):
    experts = random_experts(8, 128, 64, device="cpu")
    ids, weights = torch.zeros(1, 2, dtype=torch.int64), torch.ones(1, 2)
    moe.fused_experts(inputs(1, experts)[0], ids, weights, experts)
    assert [function_of(launch.symbol) for launch in posing.launches] == ["gemv", "gemv"]


@pytest.mark.hopper
@pytest.mark.parametrize(("hidden", "intermediate"), [(8, 72), (72, 8), (264, 136), (4104, 3080)])
def test_sizes_activations_and_layouts(hidden, intermediate):
    limit = torch.rand(5, device="cuda") + 0.5
    layers = [
        {"activation": Activation.ungated("relu2")},
        {"activation": Activation.geglu(), "layout": "up_first"},
        {"activation": Activation.swiglu(limit=limit), "layout": "interleaved"},
    ]
    calls = [(1, TOP2), (16, TOP2), (31, Routing.llama4())]
    for options, (tokens, routing) in itertools.product(layers, calls):
        experts = random_experts(5, hidden, intermediate, torch.float16, bias=True, **options)
        x, logits = inputs(tokens, experts)
        out = moe.fused_moe(x, logits, experts, routing, force=("gemm1_dense_f16_direct_sm90",))
        assert row_error(out, moe.reference(x, logits, experts, routing)) < TOLERANCE


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_repeated_skipped_and_foreign_ids(dtype):
    experts = random_experts(8, 128, 64, bias=True, expert_offset=2, total_experts=12)
    huge, wraps = torch.iinfo(dtype).max, 2**32 + 3 if dtype == torch.int64 else 11
    rows = [[3, 3, 3], [-1, 2, 10], [-1, 1, huge], [wraps, -huge, 9], [2, 4, 2]]
    ids = torch.tensor(rows, dtype=dtype, device="cuda")
    x, weights = inputs(5, experts)[0], torch.rand(5, 3, device="cuda").bfloat16()
    weights[(ids < 2) | (ids > 9)] = torch.nan
    poisoned = torch.full((moe.workspace_bytes(5, 3, experts),), 0xFF, dtype=torch.uint8).cuda()
    out = moe.fused_experts(x, ids, weights, experts, workspace=poisoned, **DIRECT)
    assert row_error(out, moe.reference_experts(x, ids, weights, experts)) < TOLERANCE
    assert not out[2].any()
    assert not moe.fused_experts(x, ids * 0, weights, experts, out=out, **DIRECT).any()


@pytest.mark.hopper
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [16, 72, 256, 384])
def test_they_route_as_the_routing_kernel_does(method, count):
    experts = random_experts(9, 64, 32, expert_offset=3, total_experts=count)
    routing = METHODS[method](4, torch.randn(count, device="cuda") / 8)
    for tokens, dtype in ((1, torch.float32), (8, torch.bfloat16)):
        x, logits = inputs(tokens, experts)
        logits[:, 3:6] += 2
        ids, weights = moe.route(logits.to(dtype), routing)
        chosen = torch.empty_like(ids)
        out = moe.fused_moe(x, logits.to(dtype), experts, routing, ids_out=chosen, **DIRECT)
        options = {"scale_input": routing.scale_input, **DIRECT}
        assert torch.equal(chosen, ids)
        assert torch.equal(out, moe.fused_experts(x, ids, weights, experts, **options))


@pytest.mark.hopper
def test_a_routing_kernel_that_can_sort_leaves_them_the_slots():
    """8.0 has no other for over 256 experts."""
    experts = random_experts(384, 64, 32)
    x, logits = inputs(2, experts)
    out = moe.fused_moe(x, logits, experts, TOP2, force=(*DIRECT["force"], "route_16_sm90"))
    assert torch.equal(out, moe.fused_moe(x, logits, experts, TOP2, **DIRECT))


@pytest.mark.hopper
@pytest.mark.parametrize("op", ["route", "assign"])
def test_padding_maps_counts_and_shared_experts(op):
    check_placement(op, (1, 3, 5), **DIRECT)


@pytest.mark.hopper
def test_views_options_and_a_row_of_nan_leave_the_bits_alone():
    large = random_experts(8, 512, 256)
    experts = Experts.bf16(large.gate_up[::2, 64:448, 8:392], large.down[1::2, :384, 64:])
    x, logits = inputs(6, experts)
    ids = torch.empty(6, 2, dtype=torch.int16, device="cuda")
    expected = moe.fused_moe(x, logits, experts, TOP2, ids_out=ids, **DIRECT)
    assert row_error(expected, moe.reference(x, logits, experts, TOP2)) < TOLERANCE
    weights, wide = moe.route(logits, TOP2)[1], torch.nn.functional.pad(x, (0, 8))[:, :-8]
    given = moe.fused_experts(wide, ids.long(), weights, experts, pdl=False, **DIRECT)
    assert torch.equal(given, expected)
    x[3] = torch.nan
    moe.fused_moe(x, logits, experts, TOP2, out=x, **DIRECT)
    assert x[3].isnan().all() and torch.equal(x[[0, 1, 2, 4, 5]], expected[[0, 1, 2, 4, 5]])


@pytest.mark.hopper
def test_layers_in_a_row_share_a_workspace():
    """Each kernel starts before the one before it ends, and must not read or write too soon."""
    experts, routing = random_experts(32, 1024, 512), Routing.renormalize(8)
    x, logits = inputs(1, experts)[0], torch.randn(50, 1, 32, device="cuda")
    workspace = torch.empty(moe.workspace_bytes(1, 8, experts), dtype=torch.uint8, device="cuda")
    outs = x.new_empty(len(logits), *x.shape)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each, out in zip(logits, outs, strict=True):
            moe.fused_moe(x, each, experts, routing, workspace=workspace, out=out)
    graph.replay()
    alone = [moe.fused_moe(x, each, experts, routing, pdl=False) for each in logits]
    assert torch.equal(outs, torch.stack(alone))
