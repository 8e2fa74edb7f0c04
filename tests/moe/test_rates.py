"""The cost model's rates and the GEMMs' grids, on cards other than the one that was fitted."""

import pytest
import torch
from support.layers import planned

from cubin_loader import Gpu, gpu_of, moe, open_pack
from cubin_loader.moe.call import Call
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.pipelines import rates
from cubin_loader.moe.pipelines.rates import card_of, fits, rates_of
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.testing.samples import random_experts
from cubin_loader.moe.testing.twins import rules_like


def geforce(name="NVIDIA GeForce RTX 4090"):
    facts = {"multiprocessors": 128, "clock": 2_520_000_000, "bandwidth": 1008 * 10**9}
    return card_of(Gpu("8.9", name=name, **facts))


def test_a_fitted_card_gets_its_own_rates():
    for fit in fits():
        assert rates_of(fit.family, fit.card) == fit.rates
    assert rates_of("hopper", card_of(Gpu("9.0"))) == fits()[0].rates


@pytest.mark.recorded
def test_the_driver_describes_the_card(driver):
    assert rates_of("direct", card_of(gpu_of(0))) == fits()[0].rates
    assert (gpu_of(0).bandwidth, gpu_of(0).l2_bytes) == (3_352_320_000_000, 50 << 20)


def test_another_card_scales_the_nearest_fit():
    here, fitted = rates_of("portable", geforce()), rates_of("portable", fits()[0].card)
    assert 0.7 < here.memory * 128 / 1008 < 1
    assert here.decode / fitted.decode == pytest.approx(fitted.tile / here.tile) == 2.52 / 1.98
    assert 2 * here.multiply * 128 / 1000 == pytest.approx(165, 0.01)  # its published TFLOP/s
    assert rates_of("portable", geforce("NVIDIA L40S")).multiply == 2 * here.multiply


def test_a_fit_serves_the_other_cards_of_its_capability(monkeypatch):
    own = rates.replace(fits()[0].rates, overlap=2.0)
    known = [rates.replace(fits()[0], family="portable"), rates.Fit("portable", geforce(), own)]
    monkeypatch.setattr(rates, "fits", lambda: known)
    assert rates_of.__wrapped__("direct", geforce("NVIDIA L4")).overlap == 2
    assert rates_of.__wrapped__("portable", card_of(Gpu("8.0"))).overlap != 2


@pytest.mark.parametrize("capability", ["8.0", "8.6", "9.0", "12.0"])
def test_no_more_blocks_are_counted_on_than_shared_memory_holds(capability):
    x, gpu = torch.empty(1, 64, dtype=torch.bfloat16), Gpu(capability)
    call = Call(x, random_experts(2, 64, 64, device="cpu"), x[:, :2], moe.Routing.renormalize(1))
    request = Request(call, gpu)
    for entry in moe_pack(None).explain("gemm1", device=gpu, sorted=True).eligible:
        blocks = request.attributes_here(entry)["blocks_per_sm"]
        assert 1 <= blocks <= (gpu.shared_bytes + 1024) / (entry.launch.shared_bytes + 1024)


@pytest.mark.recorded
def test_the_driver_bounds_a_gemms_grid(posing, portable_pack, monkeypatch):
    experts, x = random_experts(64, 256, 256, device="cpu"), torch.empty(64, 256).bfloat16()
    grids = []
    for most, top_k in ((32, 7), (1, 8)):  # another top_k has another plan
        monkeypatch.setattr(posing, "most_blocks_per_sm", most)
        moe.fused_moe(x, x[:, :64], experts, moe.Routing.renormalize(top_k), pack=portable_pack)
        grids.append(posing.launches[-3].grid[0])
    assert grids[0] > grids[1] == 132


@pytest.mark.parametrize(
    ("like", "scheme", "shape", "tokens", "tiles"),
    [
        ("8.0", "fp8_block", (8, 4096, 14336, 8, 2), 128, ["128x48x128"] * 2),
        ("8.9", "fp8_block", (8, 4096, 14336, 8, 2), 128, ["128x48x128"] * 2),
        ("8.9", "int4", (32, 7168, 2048, 256, 8), 16, ["128x16x128"] * 2),
        ("8.9", "int4", (32, 7168, 2048, 256, 8), 128, ["128x16x256", "128x16x128"]),
    ],
)
def test_it_chooses_the_portable_tiles_that_were_fastest(
    tmp_path, like, scheme, shape, tokens, tiles
):
    *sizes, total, top_k = shape
    (rules := tmp_path / "rules.json").write_text(rules_like(moe_pack(None).manifest, like))
    experts = random_experts(*sizes, device="meta", scheme=scheme, total_experts=total)
    plan = planned(experts, tokens, top_k, pack=open_pack("moe", quirks=rules))
    assert tiles[0] in plan.gemm1.name and tiles[1] in plan.gemm2.name
