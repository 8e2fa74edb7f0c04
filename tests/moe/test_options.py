"""What each call asks of the driver."""

import dataclasses
import inspect
import json

import pytest
import torch
from support.layers import MODELS, inputs

from cubin_loader import Gpu, NoKernelError, moe, open_pack
from cubin_loader.moe import Activation, Experts, Routing, functions
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import plan_for
from cubin_loader.moe.experts import Sizes
from cubin_loader.moe.pipelines.workspace import Workspace
from cubin_loader.moe.testing.samples import random_experts

TOP2 = Routing.renormalize(2)


def options_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}


@pytest.fixture
def launches(posing):
    """All that the driver sees of a call. Its buffers stay put, so that their addresses do."""
    buffers = {"workspace": torch.empty(1 << 20, dtype=torch.uint8)}
    buffers["out"] = torch.empty(80, 128, dtype=torch.bfloat16)

    def record(function, x, *arguments, **options):
        posing.launches.clear()
        posing.maps.clear()
        experts = next(argument for argument in arguments if isinstance(argument, Experts))
        rows = len(x) * (1 if options.get("finalize", True) else 2 + experts.shared_experts)
        out = buffers["out"].view(-1)[: rows * experts.sizes.hidden].view(rows, -1)
        function(x, *arguments, **buffers | {"out": out} | options)
        return list(posing.launches), list(posing.maps)

    return record


@pytest.mark.recorded
@pytest.mark.parametrize("function", [moe.fused_moe, moe.fused_experts])
def test_every_option_of_a_call_changes_the_launch(launches, portable_pack, function):
    experts = random_experts(9, 128, 64, device="cpu", shared_experts=1)
    x, logits = inputs(4, experts)
    changes = {
        "batch_invariant": True,
        "padding": torch.zeros(4, dtype=torch.bool),
        "token_count": torch.tensor(3, dtype=torch.int32),
        "shared_gate": torch.zeros(4),
        "counts_out": torch.zeros(8, dtype=torch.int32),
        "finalize": False,
        "out": torch.empty_like(x),
        "workspace": torch.empty(1 << 20, dtype=torch.uint8),
        "fuse_finalize": True,
        "pdl": False,
        "pack": portable_pack,
        "force": ("gemm1_bf16_128x256x64_sm90a",),
    }
    if function is moe.fused_moe:
        arguments = (x, logits, experts, TOP2)
        changes["ids_out"] = torch.empty(4, 2, dtype=torch.int32)
        changes["token_ids"] = None  # which only a table reads; see test_rarer_rules.py
    else:
        arguments = (x, *moe.reference_route(logits, TOP2), experts)
        arguments, changes["scale_input"] = (x, arguments[1].contiguous(), *arguments[2:]), True
    assert changes.keys() == options_of(function) | functions.Options.__annotations__.keys()
    changes.pop("token_ids", None)
    usual = {"pack": open_pack("moe", allow_quirks=["unordered-sum"])}
    before = launches(function, *arguments, **usual)
    assert launches(function, *arguments, **usual) == before
    for name, value in changes.items():
        assert launches(function, *arguments, **usual | {name: value}) != before, name


def variations(record, **changes):
    assert changes.keys() == {field.name for field in dataclasses.fields(record)}
    return {name: dataclasses.replace(record, **{name: value}) for name, value in changes.items()}


@pytest.mark.recorded
def test_every_field_changes_the_launch(launches):
    experts = random_experts(8, 128, 64, device="cpu", total_experts=16)
    routing = Routing.deepseek_v3(2, groups=4, top_groups=2, bias=torch.zeros(16), scale=1.0)
    routings = variations(
        routing,
        top_k=3,
        score="softmax",
        normalize=False,
        scale=2.0,
        bias=None,
        bias_on="logit",
        groups=2,
        top_groups=3,
        scale_input=True,
        group_score="maximum",
        epsilon=1e-6,
        logit_cap=5.0,
        expert_scale=torch.ones(16),
        table=None,  # it takes no bias; see test_rarer_rules.py
    )
    del routings["table"]
    activations = variations(
        experts.activation, function="gelu", gated=True, alpha=2.0, beta=1.0, limit=7.0
    )
    weights = variations(
        experts,
        dtype=None,  # only quantized weights have one; see test_quantized.py
        gate_up=experts.gate_up.clone(),
        down=experts.down.clone(),
        activation=Activation.geglu(tanh=True),
        layout="up_first",
        gate_up_bias=torch.zeros(8, 128),
        down_bias=torch.zeros(8, 128),
        expert_offset=8,
        total_experts=8,
        hidden_size=64,
        intermediate_size=32,
        expert_map=torch.arange(16, dtype=torch.int32),
        shared_experts=1,
        identity_experts=2,
        fp8_activations=False,  # only INT4 takes it; see test_w4a8.py
    )
    del weights["dtype"], weights["fp8_activations"]
    weights |= {n: dataclasses.replace(experts, activation=a) for n, a in activations.items()}
    weights["gated"] = dataclasses.replace(
        experts, activation=Activation.ungated("silu"), intermediate_size=64
    )
    x, logits = inputs(40, experts)
    before = launches(moe.fused_moe, x, logits, experts, routing)
    assert launches(moe.fused_moe, x, logits, experts, routing) == before
    for name, changed in routings.items():
        assert launches(moe.fused_moe, x, logits, experts, changed) != before, name
    for name, changed in weights.items():
        narrow = logits.view(-1)[: 40 * changed.sizes.total].view(40, -1)
        rule = routing if changed.sizes.total == 16 else TOP2
        assert launches(moe.fused_moe, x, narrow, changed, rule) != before, name


@pytest.mark.recorded
def test_zero_tokens_launch_nothing(posing):
    experts = random_experts(8, 128, 64, device="cpu")
    x, logits = inputs(0, experts)
    assert moe.fused_moe(x, logits, experts, TOP2).shape == (0, 128)
    assert moe.fused_experts(x, *moe.route(logits, TOP2), experts).shape == (0, 128)
    assert posing.launches == []


def chosen(model, tokens, gpu, **options):
    shape = (model.local or model.experts, model.hidden, model.intermediate)
    experts = random_experts(*shape, device="meta", total_experts=model.experts)
    x, logits = inputs(tokens, experts)
    call = Call(x, experts, logits, Routing.renormalize(model.top_k), **options)
    return plan_for(call, Gpu(gpu)).kernels


@pytest.mark.parametrize("gpu", ["8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "12.0", "12.1"])
def test_every_model_resolves_within_the_shared_memory(gpu):
    families = ("hopper" if gpu == "9.0" else "portable", "direct")
    for model in MODELS.values():
        for tokens in (1, 8192):
            for kernel in chosen(model, tokens, gpu):
                launch = kernel.entry.launch
                assert launch.shared_bytes + launch.static_shared_bytes <= Gpu(gpu).shared_bytes
                assert kernel.attributes.get("family") in (None, *families)


def test_quirks_make_hopper_fall_back_on_the_portable_kernels(portable_pack):
    kernels = chosen(MODELS["granite"], 100, "9.0", pack=portable_pack)
    assert {kernel.entry.target for kernel in kernels} == {"sm_90"}


def test_a_quirk_can_name_a_shape(tmp_path):
    rule = {"id": "q", "reason": "A test.", "match": {"target": "sm_90a"}}
    rule["when"] = {"shape": {"tokens": {"min": 100}}}
    (path := tmp_path / "quirks.json").write_text(json.dumps({"quirks": [rule]}))
    for tokens, target in ((99, "sm_90a"), (100, "sm_90")):
        kernels = chosen(MODELS["granite"], tokens, "9.0", pack=open_pack("moe", quirks=path))
        assert kernels[2].entry.target == target


def test_a_quirky_kernel_needs_allowing_even_when_forced(portable_pack):
    with pytest.raises(NoKernelError, match="unordered-sum"):
        chosen(MODELS["granite"], 4, "9.0", fuse_finalize=True)
    with pytest.raises(NoKernelError, match="no-hopper"):
        force = ("gemm1_bf16_128x256x64_sm90a",)
        chosen(MODELS["granite"], 4, "9.0", pack=portable_pack, force=force)


def test_a_forced_name_must_be_launched():
    with pytest.raises(NoKernelError, match="force names 'gemm3'"):
        chosen(MODELS["granite"], 4, "9.0", force=("gemm3",))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("fp8", [False, True])
def test_the_workspace_is_linear_and_no_larger_than_vllms(model, fp8):
    def size(tokens):
        sizes = Sizes(
            torch.bfloat16, model.experts, model.experts, model.hidden, model.intermediate
        )
        return Workspace.of(tokens, model.top_k, sizes, fp8).size

    hidden, intermediate = model.hidden, model.intermediate
    per_token = model.top_k * 2 * (max(intermediate, hidden) + max(2 * intermediate, hidden))
    assert all(size(tokens) <= tokens * per_token for tokens in (1, 16, 1000, 8192, 100_000))
    assert size(80_000) == pytest.approx(10 * size(8000), rel=0.01)
