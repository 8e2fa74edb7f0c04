import itertools

import pytest
import torch
from support.layers import METHODS

from cubin_loader import moe
from cubin_loader.moe import Routing
from cubin_loader.moe.arguments import FLOATS

pytestmark = pytest.mark.gpu


def same_as_reference(logits, routing):
    ids, weights = moe.route(logits, routing)
    expected_ids, expected_weights = moe.reference_route(logits, routing)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights, rtol=2e-5, atol=1e-30)
    return ids, weights


def coarse(*shape, step):
    """Values on a grid, so that two keys are equal or differ by more than rounding could."""
    return (torch.randn(*shape, device="cuda") / step).round() * step


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(16, 1), (16, 8), (72, 6), (160, 8), (384, 8), (512, 10), (1024, 32)]
)
def test_methods_and_sizes(method, experts, top_k):
    routing = METHODS[method](top_k, coarse(experts, step=0.5) / 8)
    for tokens in (0, 1, 77):
        same_as_reference(coarse(tokens, experts, step=0.25), routing)


@pytest.mark.parametrize("experts", [1, 2, 33, 1023])
def test_counts_that_no_group_divides(experts):
    logits = torch.randn(5000, experts, device="cuda")
    same_as_reference(logits, Routing.softmax(min(experts, 32)))


@pytest.mark.parametrize(("groups", "top_groups"), [(2, 1), (3, 2), (6, 6), (12, 5), (32, 4)])
def test_group_counts(groups, top_groups):
    bias = coarse(192, step=0.5) / 8
    routing = Routing.deepseek_v3(7, groups=groups, top_groups=top_groups, bias=bias, scale=1.0)
    same_as_reference(coarse(60, 192, step=0.25), routing)


@pytest.mark.parametrize("method", METHODS)
def test_logits_and_bias_of_any_float_type(method):
    for logits_type, bias_type in itertools.product(FLOATS, FLOATS):
        routing = METHODS[method](4, (coarse(64, step=0.5) / 8).to(bias_type))
        same_as_reference(coarse(30, 64, step=0.25).to(logits_type), routing)


@pytest.mark.parametrize("method", ["default", "renormalize", "top_k", "sigmoid"])
def test_fp32_logits_are_not_rounded_first(method):
    logits = 1 + torch.arange(64.0, device="cuda")[None] * 2**-20
    assert same_as_reference(logits, METHODS[method](3, None))[0].tolist() == [[63, 62, 61]]


@pytest.mark.parametrize("experts", [8, 100, 1024])
def test_logits_that_differ_in_their_last_bits_or_not_at_all(experts):
    logits = coarse(3000, experts, step=0.5) + 0.25
    logits[1500:] -= 8
    last_bits = torch.randint(0, 2048, logits.shape, dtype=torch.int32, device="cuda")
    logits.view(torch.int32)[::2] += last_bits[::2]
    logits[::5, ::3] = torch.nan
    ids = moe.route(logits, Routing.top_logits(7))[0]
    assert torch.equal(ids, moe.reference_route(logits, Routing.top_logits(7))[0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("middle", [-1e30, -200, -60, -20, 20, 200, 1e30])
def test_the_whole_range_of_logits(method, middle):
    routing = METHODS[method](4, coarse(64, step=0.5) / 8)
    _, weights = same_as_reference(middle + coarse(30, 64, step=0.25), routing)
    assert weights.isfinite().all()


@pytest.mark.parametrize("method", ["deepseek_v3", "minimax2", "logit_bias_renorm"])
@pytest.mark.parametrize("middle", [-1e4, -5, 12, 1e4])
def test_the_whole_range_of_biases(method, middle):
    routing = METHODS[method](8, middle + coarse(256, step=0.5) / 8)
    same_as_reference(coarse(30, 256, step=0.25), routing)


@pytest.mark.parametrize("method", ["default", "renormalize", "sigmoid_renorm"])
def test_infinite_logits(method):
    logits = coarse(3, 16, step=0.25)
    logits[0, 2:], logits[1, 5], logits[2] = -torch.inf, torch.inf, -torch.inf
    assert same_as_reference(logits, METHODS[method](4, None))[1].isfinite().all()


@pytest.mark.parametrize("method", METHODS)
def test_the_lowest_index_wins_a_tie(method):
    routing = METHODS[method](4, torch.zeros(256, device="cuda"))
    logits = torch.zeros(1, 256, device="cuda")
    logits[0, ::2] = -0.0
    assert moe.route(logits, routing)[0].tolist() == [[0, 1, 2, 3][: routing.top_k]]
