"""The kernels against the reference, over models, methods and options. Errors are per row."""

import itertools

import pytest
import torch
from support.layers import METHODS, MODELS, inputs

from cubin_loader import moe, open_pack
from cubin_loader.moe import Activation, Experts, Routing
from cubin_loader.moe.testing.check import TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts

pytestmark = pytest.mark.gpu

TOP2 = Routing.renormalize(2)


def agrees(x, logits, experts, routing, **options):
    out = moe.fused_moe(x, logits, experts, routing, **options)
    assert out.shape == (len(x), experts.sizes.hidden)
    assert row_error(out, moe.reference(x, logits, experts, routing)) < TOLERANCE
    assert torch.equal(out, moe.fused_moe(x, logits, experts, routing, **options))
    return out


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_models(model, pack):
    local = model.local or model.experts
    shard = {"expert_offset": model.experts - local, "total_experts": model.experts}
    experts = random_experts(
        local, model.hidden, model.intermediate, **shard, **model.options or {}
    )
    routing = METHODS[model.method](model.top_k, torch.randn(model.experts, device="cuda") / 20)
    for tokens, crowded in ((0, False), (1, True), (37, False), (1501, False), (701, True)):
        x, logits = inputs(tokens, experts)
        logits[:, -1] += 20 * crowded
        agrees(x, logits, experts, routing, pack=pack)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_methods(method, dtype):
    experts = random_experts(48, 256, 176, dtype)
    routing = METHODS[method](6, torch.randn(48, device="cuda") / 10)
    for tokens in (0, 1, 15, 333):
        agrees(*inputs(tokens, experts), experts, routing)


def test_every_token_to_one_expert(pack):
    experts = random_experts(16, 512, 256)
    x, logits = inputs(9001, experts)
    logits[:, 5] = 50
    agrees(x, logits, experts, Routing.renormalize(1), pack=pack)


def activations():
    each = [torch.rand(6, device="cuda") + least for least in (1, 0, 0.5)]
    yield Activation.swiglu(alpha=each[0], beta=each[1], limit=each[2])
    yield from (Activation.swiglu(), Activation.geglu(), Activation.geglu(tanh=True))
    yield from map(Activation.ungated, ("relu2", "relu", "gelu", "gelu_tanh", "silu"))


@pytest.mark.parametrize("tokens", [9, 2100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_activations_layouts_and_biases(tokens, dtype, pack):
    for activation, bias in itertools.product(activations(), (False, True)):
        for layout in ("gate_first", "up_first", "interleaved")[: 3 if activation.gated else 1]:
            experts = random_experts(
                6, 264, 136, dtype, bias=bias, activation=activation, layout=layout
            )
            agrees(*inputs(tokens, experts), experts, TOP2, pack=pack)


@pytest.mark.parametrize(("hidden", "intermediate"), [(8, 72), (72, 8), (2880, 176), (1000, 1016)])
def test_small_and_odd_sizes(hidden, intermediate, pack):
    # With a bias no row is near zero, where a relative error says nothing.
    experts = random_experts(5, hidden, intermediate, torch.float16, bias=True)
    for tokens in (3, 1300):
        agrees(*inputs(tokens, experts), experts, TOP2, pack=pack)


@pytest.mark.parametrize("padded_input", [False, True])
def test_zero_padded_weights(padded_input, pack):
    plain, pad = random_experts(4, 200, 176), torch.nn.functional.pad
    gate_up = pad(plain.gate_up.view(4, 2, 176, 200), (0, 56, 0, 80)).view(4, 512, 256)
    down = pad(plain.down, (0, 80, 0, 56))
    padded = Experts.bf16(gate_up, down, hidden_size=200, intermediate_size=176)
    x, logits = inputs(50, plain)
    out = agrees(pad(x, (0, 56 * padded_input)), logits, padded, TOP2, pack=pack)
    assert torch.equal(out, moe.fused_moe(x, logits, plain, TOP2, pack=pack))


@pytest.mark.parametrize("routing", [Routing.renormalize(3, scale=2.5), Routing.llama4()])
def test_without_finalize(routing):
    experts = random_experts(4, 256, 128, bias=True, expert_offset=2, total_experts=8)
    x, logits = inputs(90, experts)
    rows, weights, positions = moe.fused_moe(x, logits, experts, routing, finalize=False)
    terms = torch.where(positions[..., None] >= 0, rows[positions] * weights[..., None], 0)
    assert (positions == -1).any()
    assert row_error(terms.sum(1), moe.reference(x, logits, experts, routing)) < TOLERANCE


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [3, 3000])
def test_finalize_fused_into_gemm2(tokens):
    experts, pack = random_experts(8, 512, 256), open_pack("moe", allow_quirks=["unordered-sum"])
    x, logits = inputs(tokens, experts)
    expected = moe.reference(x, logits, experts, TOP2)
    out = moe.fused_moe(x, logits, experts, TOP2, pack=pack, fuse_finalize=True, out=x)
    assert row_error(out, expected) < TOLERANCE


def test_pdl_out_and_workspace_leave_the_bits_alone():
    experts = random_experts(8, 512, 256)
    x, logits = inputs(200, experts)
    expected = agrees(x, logits, experts, TOP2)
    workspace = torch.empty(moe.workspace_bytes(500, 2, experts), dtype=torch.uint8, device="cuda")
    assert torch.equal(moe.fused_moe(x, logits, experts, TOP2, pdl=False), expected)
    assert moe.fused_moe(x, logits, experts, TOP2, out=x, workspace=workspace) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_a_replay_gives_the_same_bits(dtype):
    experts = random_experts(8, 256, 128, expert_offset=8, total_experts=24)
    x, logits = inputs(70, experts)
    recorded, routing = torch.empty(70, 4, dtype=dtype, device="cuda"), Routing.softmax(4)
    out = moe.fused_moe(x, logits, experts, routing, ids_out=recorded)
    ids, weights = moe.route(logits, routing)
    assert torch.equal(recorded.int(), ids)
    assert torch.equal(moe.fused_experts(x, recorded.long(), weights, experts), out)


def test_two_streams_run_one_layer_at_once():
    experts = random_experts(16, 1024, 512)
    batches = [inputs(tokens, experts) for tokens in (24, 900)]
    expected = [moe.fused_moe(*batch, experts, TOP2) for batch in batches]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(50_000_000)  # lets both queues fill
            results.append(moe.fused_moe(*batches[turn % 2], experts, TOP2))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(results))


def test_the_host_never_waits_for_the_gpu():
    experts = random_experts(8, 256, 128)
    x, logits = inputs(100, experts)
    moe.fused_moe(x, logits, experts, TOP2)
    torch.cuda._sleep(1_000_000_000)
    moe.fused_moe(x, logits, experts, TOP2)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("tokens", [4, 600])
def test_a_graph_replays_with_new_routing(tokens, pack):
    experts = random_experts(16, 256, 128)
    x, logits = inputs(tokens, experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe.fused_moe(x, logits, experts, TOP2, pack=pack)
    for crowding in (0, 30, 0):
        logits.normal_()[:, 3] += crowding
        graph.replay()
        assert row_error(out, moe.reference(x, logits, experts, TOP2)) < TOLERANCE
