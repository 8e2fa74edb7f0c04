"""The router's linear layer, alone and in a `Layer`."""

import pytest
import torch

from cubin_loader import moe
from cubin_loader.moe.testing.samples import random_experts

TOP2 = moe.Routing.renormalize(2)


def operands(tokens, device, experts=12, hidden=128, weight_type=torch.bfloat16):
    x = torch.randn(tokens, hidden, device=device).bfloat16()
    weight = (torch.randn(experts, hidden, device=device) / hidden**0.5).to(weight_type)
    return x, weight, torch.randn(experts, device=device)


@pytest.mark.parametrize("tokens", [0, 1, 8, 9, 100])
@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_logits_are_sums_in_fp32_rounded_once(device, tokens, weight_type, dtype):
    x, weight, bias = operands(tokens, device, weight_type=weight_type)
    exact = x.double() @ weight.double().T
    for each, expected in ((None, exact), (bias, exact + bias)):
        logits = moe.router_logits(x, weight, each, dtype=dtype)
        assert logits.dtype == dtype
        rounding = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(logits.double(), expected, rtol=rounding, atol=1e-5)


@pytest.mark.gpu
def test_batch_invariance_and_views():
    x, weight, bias = operands(301, "cuda", 256, 7168)
    together = moe.router_logits(x, weight, bias, batch_invariant=True)
    assert torch.equal(moe.router_logits(x[298:], weight, bias), together[298:])
    odd = torch.nn.functional.pad(x[::100], (1, 0))[:, 1:]
    columns = weight.T.contiguous().T
    assert torch.equal(moe.router_logits(odd, columns, bias), together[::100])


@pytest.mark.recorded
def test_only_a_few_tokens_take_the_kernel(posing):
    for tokens in (8, 9):
        moe.router_logits(*operands(tokens, "cpu"))
    [launch] = posing.launches
    assert "logits" in launch.symbol and launch.grid[:2] == (4, 12)


def test_a_layer_with_a_router_needs_no_logits(device):
    x, weight, bias = operands(3, device)
    experts = random_experts(12, 128, 64, device=device)
    layer = moe.Layer(experts, TOP2, router=weight, router_bias=bias)
    expected = moe.fused_moe(x, moe.router_logits(x, weight, bias), experts, TOP2)
    assert torch.equal(layer(x), expected)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), expected)
    logits = torch.randn(3, 12, device=device)
    assert torch.equal(layer(x, logits), moe.fused_moe(x, logits, experts, TOP2))


@pytest.mark.parametrize("tokens", [3, 100])
def test_autocast_casts_the_hidden_states_and_leaves_the_sums_in_fp32(device, tokens):
    x, weight, _ = operands(tokens, device, weight_type=torch.float32)
    layer = moe.Layer(random_experts(12, 128, 64, device=device), TOP2, router=weight)
    logits, out = moe.router_logits(x, weight), layer(x)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(moe.router_logits(x, weight), logits)
        assert torch.equal(layer(x.float()), out)


def test_the_router_is_loaded_in_place_and_moved():
    _, weight, _ = operands(1, "cpu")
    layer = moe.Layer(random_experts(12, 128, 64, device="cpu"), TOP2, router=weight)
    layer.load_state_dict(layer.state_dict() | {"router.weight": torch.ones(12, 128)})
    assert weight.eq(1).all()
    with pytest.raises(RuntimeError, match=r"Unexpected.*router\.bias"):
        layer.load_state_dict(layer.state_dict() | {"router.bias": torch.ones(12)})
    moved = layer.to("meta", torch.float16).router.weight
    assert moved.is_meta and moved.dtype == torch.float16


@pytest.mark.parametrize(
    ("routing", "options", "message"),
    [
        (TOP2, {"router": torch.ones(11, 128)}, r"router's weight.*\b12\b"),
        (TOP2, {"router": torch.ones(12, 128).half()}, "router's weight.*float16"),
        (TOP2, {"router_bias": torch.ones(12)}, "router's weight"),
        (None, {"router": torch.ones(12, 128)}, "routing must be"),
    ],
)
def test_a_router_that_does_not_fit(routing, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe.Layer(random_experts(12, 128, 64, device="cpu"), routing, **options)
