"""After `Layer.preload`, no call loads a kernel."""

import json

import pytest
import torch
from support.layers import inputs

from cubin_loader import Gpu, moe, open_pack
from cubin_loader.moe.arguments import MAX_SLOTS
from cubin_loader.moe.call import Call
from cubin_loader.moe.pipelines import saved
from cubin_loader.moe.pipelines.choice import Planner
from cubin_loader.moe.pipelines.cost import RANGES
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.testing.merged import random_lora
from cubin_loader.moe.testing.samples import random_experts

pytestmark = [pytest.mark.recorded, pytest.mark.usefixtures("unloaded")]

MOST, EXPERTS, HIDDEN = 3000, 16, 512
COUNTS = (*[end for end in RANGES if end < MOST], *range(MOST, 40, -111))
TOP2 = moe.Routing.renormalize(2)


def layer_of(scheme=None, **options):
    experts = random_experts(EXPERTS, HIDDEN, 256, device="cpu", scheme=scheme, **options)
    return moe.Layer(experts, TOP2)


def batch(tokens):
    x, logits = torch.empty(tokens, HIDDEN).bfloat16(), torch.empty(tokens, EXPERTS)
    return x, logits, logits.new_empty(tokens, 2).long(), logits[:, :2]


def test_it_loads_just_what_the_usual_calls_launch(posing):
    layer = layer_of()
    names, loaded = layer.preload(MOST), len(posing.images)
    for x, logits, *given in map(batch, COUNTS):
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        for states in (x, moe.QuantizedStates.fp8(codes, torch.ones(()))):
            layer(states, logits)
            layer(states, *given)
    assert len(posing.images) == loaded
    assert len({each.cubin for each in posing.launches}) == len(names)


@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4"])
def test_adapters(posing, scheme):
    layer = layer_of(scheme)
    lora = random_lora(layer.experts, 1, (8, 8, 8))
    assert {*layer.preload(MOST)} < {*layer.preload(MOST, lora=True)}
    loaded = len(posing.images)
    for x, _, ids, weights in map(batch, COUNTS[::3]):
        moe.lora_experts(x, ids, weights, layer.experts, lora, ids[:, 0])
    assert len(posing.images) == loaded


@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4"])
def test_dispatched_rows(posing, scheme):
    layer, most = layer_of(scheme), 300
    layer.preload(most, dispatched=True)
    loaded, counts = len(posing.images), torch.zeros(EXPERTS, dtype=torch.int32)
    x = torch.empty(EXPERTS, most, HIDDEN, dtype=torch.bfloat16)
    for rows in range(1, most + 1, 7):
        moe.dispatched_experts(x, counts, layer.experts, expected_rows=rows)
        moe.dispatched_experts(x[:, :rows].flatten(0, 1), counts, layer.experts)
    assert len(posing.images) == loaded


def test_what_no_call_could_take_is_refused(posing):
    layer = layer_of(shared_experts=1)
    with pytest.raises(ValueError, match="no rows for shared"):
        layer.preload(dispatched=True)
    with pytest.raises(ValueError, match="max_tokens"):
        layer.preload(MAX_SLOTS // 2)


@pytest.mark.parametrize("buckets", [(), saved.buckets(700), (3, 50, 53, 400)])
@pytest.mark.parametrize("multiple", [1, 12])
def test_few_counts_stand_for_all(posing, tmp_path, buckets, multiple):
    """With tuned choices, and a quirk that hits only some of a range's counts."""
    rule = {"id": "q", "reason": "", "match": {"cluster_blocks": 2}}
    rule["when"] = {"shape": {"slots": {"min": 1002, "multiple_of": multiple}}}
    (path := tmp_path / "quirks.json").write_text(json.dumps({"quirks": [rule]}))
    pack, experts, gpu = open_pack("moe", quirks=path), layer_of().experts, Gpu("9.0")
    x, logits = inputs(1, experts)
    request = Request(Call(x, experts, logits, TOP2), gpu)
    tuned = {size: (f"kernel_{size}",) for size in buckets}
    saved.choices_of(pack, gpu).save(saved.layer_key(request), tuned)
    planner = Planner(pack, request)

    def facts(tokens):
        first_range = next(end for end in RANGES if end >= tokens)
        return planner.chooser(tokens), first_range, saved.preferred(tuned, tokens)

    assert {*map(facts, planner.turning_points(1500))} == {*map(facts, range(1, 1501))}
    assert len([*planner.turning_points(MAX_SLOTS // 2)]) < 10_000
