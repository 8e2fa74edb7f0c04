import numpy
import pytest
from support.layers import planned

from cubin_loader.moe.pipelines import cost
from cubin_loader.moe.projections import tile_sides
from cubin_loader.moe.testing.samples import random_experts


@pytest.mark.parametrize("load_of", [cost.expected_load, cost.skewed_load])
@pytest.mark.parametrize(("top_k", "experts"), [(1, 1024), (10, 512), (8, 128), (2, 8), (4, 4)])
def test_a_load_keeps_the_slots(load_of, top_k, experts):
    load = load_of(top_k / experts, experts)
    assert numpy.allclose(load.odds.sum(0), 1)
    assert (load.rows >= 1).all() and (load.rows <= cost.RANGES).all()
    assert numpy.allclose(load.experts * (load.odds * load.rows).sum(0), load.slots, rtol=0.2)


def test_skew_leaves_experts_idle_and_makes_others_hot():
    at = cost.range_of(400)
    even, skewed = cost.expected_load(10 / 512, 512), cost.skewed_load(10 / 512, 512)
    assert skewed.experts[at] < 0.7 * even.experts[at]
    assert skewed.rows[:, at].max() > 10 * even.rows[:, at].max()


def test_tiles_leave_room_for_hot_experts():
    """With eight rows an expert on average, tiles of 16 would do only for even routing."""
    experts = random_experts(512, 2048, 512, device="meta")
    assert tile_sides(planned(experts, 400, 10).gemm1.attributes)[0] >= 64


def test_a_small_fp8_layer_does_not_pay_for_wide_tiles():
    granite = random_experts(32, 1024, 512, device="meta", scheme="fp8_block")
    plan = planned(granite, 48, 8)
    assert all(tile_sides(gemm.attributes)[0] <= 64 for gemm in (plan.gemm1, plan.gemm2))
