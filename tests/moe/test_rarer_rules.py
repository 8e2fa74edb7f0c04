"""The rules that need `route_extended`, and identity experts."""

import math
import struct
from dataclasses import replace

import pytest
import torch
from support.layers import inputs

from cubin_loader import moe
from cubin_loader.moe import Routing
from cubin_loader.moe.testing.check import FP8_TOLERANCE, TOLERANCE, row_error
from cubin_loader.moe.testing.samples import extended_routings, random_experts, random_states

RULES = list(extended_routings(16, 2, "cpu"))
TABLE = torch.tensor([[2, 0], [1, 1], [3, 4]])


def root(z):
    return math.sqrt(math.log1p(math.exp(z)))


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def test_each_rule_on_numbers_worked_out_by_hand(device):
    def routed(routing, logits, **options):
        ids, weights = moe.route(torch.tensor([logits], device=device), routing, **options)
        return ids[0].tolist(), pytest.approx(weights[0].tolist(), rel=1e-5)

    z, vector = [0.0, 1.0, -2.0, 30.0], torch.tensor([1.0, 0, 0, -9], device=device)
    shares = [2 * root(each) / (root(0) + root(1)) for each in (0, 1)]
    assert routed(Routing.deepseek_v4(2, bias=vector, scale=2.0), z) == ([0, 1], shares)
    scaled = Routing(2, "logit", normalize=False, expert_scale=vector + 2)
    assert routed(scaled, z) == ([3, 1], [-210, 2])
    capped = Routing(2, "logit", normalize=False, logit_cap=2.0)
    assert routed(capped, z) == ([3, 1], [2, 2 * math.tanh(0.5)])
    loose = Routing(1, "sigmoid", normalize=True, epsilon=1e-6)
    assert routed(loose, [-14.0]) == ([0], [sigmoid(-14) / (sigmoid(-14) + 1e-6)])
    groups = Routing.deepseek_v2(2, groups=2, top_groups=1, scale=1.0)
    z = [math.log(each) for each in (0.3, 0.3, 0.05, 0.35)]
    assert routed(groups, z) == ([3, 2], [0.35, 0.05])
    assert routed(replace(groups, group_score="top_two"), z) == ([0, 1], [0.3, 0.3])
    listed = Routing(2, "logit", normalize=True, table=TABLE.to(device))
    for word, expected in {
        0: ([2, 0], [0.75, 0.25]),
        1: ([1, 1], [0.5, 0.5]),
        2: ([3, -1], [1, 0]),
        3: ([-1, -1], [0, 0]),
        -1: ([-1, -1], [0, 0]),
        1 << 32: ([-1, -1], [0, 0]),
    }.items():
        words = torch.tensor([word], device=device)
        assert routed(listed, [1.0, 2, 3, 4], token_ids=words) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("experts", "top_k"), [(16, 2), (160, 6), (384, 8), (1024, 32)])
def test_the_kernels_choose_as_the_reference_does(rule, experts, top_k):
    routing = extended_routings(experts, top_k)[rule]
    for tokens, dtype, word in ((1, torch.float32, torch.int64), (77, torch.float16, torch.int32)):
        logits = ((torch.randn(tokens, experts, device="cuda") * 8).round() / 4).to(dtype)
        words = torch.randint(-2, 62, (tokens, 2), device="cuda", dtype=word)[:, 0]
        ids, weights = moe.route(logits, routing, token_ids=words)
        expected = moe.reference_route(logits, routing, token_ids=words)
        assert torch.equal(ids, expected[0])
        torch.testing.assert_close(weights, expected[1], rtol=2e-5, atol=1e-30)


@pytest.mark.gpu
@pytest.mark.parametrize("middle", [-1e30, -60, -20, 20, 200, 1e30])
def test_the_whole_range_of_softplus(middle):
    logits = middle + (torch.randn(30, 64, device="cuda") * 4).round() / 4
    routing = Routing.deepseek_v4(4, scale=1.5)
    found, expected = moe.route(logits, routing), moe.reference_route(logits, routing)
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("rule", ["table", "expert scale", "softplus"])
def test_a_layer_owns_its_rule(device, rule):
    experts = random_experts(16, 128, 64, device=device)
    routing = extended_routings(16, 4, device)[rule]
    routing = replace(routing, expert_scale=torch.rand(16, device=device) + 0.5)
    layer = moe.Layer(experts, routing)
    assert "routing_expert_scale" in layer.state_dict()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for tokens in (2, 2, 50, 51):
        (x, logits), words = inputs(tokens, experts), torch.randint(60, (tokens,), device=device)
        expected = moe.reference(x, logits, experts, routing, token_ids=words)
        given = moe.route(logits, routing, token_ids=words)
        outs = [layer(x, logits, token_ids=words), layer(x, *given)]
        outs += [compiled(x, logits, token_ids=words)] if (rule, tokens) == ("table", 50) else []
        assert max(row_error(out, expected) for out in outs) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, "fp8_block")],
)
def test_identity_experts_give_back_their_input(device, tokens, dtype, scheme):
    plain = random_experts(3, 384, 128, dtype, device, scheme=scheme, total_experts=8)
    experts, routing = replace(plain, identity_experts=4), Routing.softmax(5, scale=6.0)
    x, logits = inputs(tokens, experts)
    ids, weights = moe.reference_route(logits, routing)
    fp8 = bool(scheme) and device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    expected = moe.reference(x, logits, plain, routing, fp8_activations=fp8)
    expected += x * (weights * (ids >= 4)).sum(1, keepdim=True)
    assert (
        row_error(moe.reference(x, logits, experts, routing, fp8_activations=fp8), expected) < 1e-6
    )
    outs = [moe.fused_experts(x, ids, weights, experts)]
    outs.append(moe.fused_moe(x, logits, experts, routing, out=x))
    assert max(row_error(out, expected) for out in outs) < (FP8_TOLERANCE if fp8 else TOLERANCE)


@pytest.mark.recorded
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("rule", RULES)
def test_what_reaches_the_driver(posing, rule, tokens):
    experts = random_experts(16, 128, 64, device="cpu", identity_experts=8 * (tokens > 1))
    routing = extended_routings(experts.sizes.total, 2, "cpu")[rule]
    (x, logits), words = inputs(tokens, experts), torch.zeros(tokens, dtype=torch.int64)
    moe.route(logits, routing, token_ids=words)
    moe.fused_moe(x, logits, experts, routing, token_ids=words)
    alone, first, *_, last = posing.launches
    assert "route_extended" in first.symbol and alone.arguments[-1] == first.arguments[-1]
    addresses = [
        0 if t is None else t.data_ptr() for t in (routing.expert_scale, routing.table, words)
    ]
    assert first.arguments[-1] == struct.pack("3Q", *addresses)
    if tokens > 1:
        assert "combine_identity" in last.symbol
        assert list(last.arguments[-2:]) == [struct.pack("Q", n) for n in (x.data_ptr(), 256)]
        moe.fused_experts(x, *moe.reference_route(logits, routing, token_ids=words), experts)
        given = next(each for each in posing.launches if each.symbol == "assign_identity")
        assert given.arguments[-1] == struct.pack("i", 8)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("epsilon must be finite", {"epsilon": -1.0}),
        ("logit_cap must be finite", {"logit_cap": math.inf}),
        ("group_score", {"group_score": "mean"}),
        ("no bias and no groups", {"table": TABLE, "bias": torch.zeros(4)}),
        ("table", {"table": TABLE[:, :1]}),
        ("table", {"table": TABLE.float()}),
        ("contiguous", {"table": TABLE[::2]}),
        ("needs token_ids", {"table": TABLE}),
        ("expert_scale", {"expert_scale": torch.ones(5)}),
    ],
)
def test_bad_rules(words, options):
    with pytest.raises((TypeError, ValueError), match=words):
        moe.route(torch.zeros(1, 4), Routing(2, "sigmoid", normalize=True, **options))


def test_what_identity_experts_rule_out():
    experts = random_experts(2, 128, 64, device="cpu", identity_experts=2)
    (x, logits), top2 = inputs(3, experts), Routing.softmax(2)
    quantized = random_states("fp8", 3, 128, "cpu")
    for states, options in (
        (x, {"finalize": False}),
        (x, {"fuse_finalize": True}),
        (quantized, {}),
    ):
        with pytest.raises(ValueError, match="identity experts"):
            moe.fused_moe(states, logits, experts, top2, **options)
    with pytest.raises(ValueError, match="total_experts"):
        replace(experts, total_experts=3)
