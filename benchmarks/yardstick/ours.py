"""cubin-loader's layer, as a user gets it by default."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cases import Batch, Model
from reference import Weight

from cubin_loader import Pack, moe, open_pack


def routing_of(model: Model, bias: torch.Tensor) -> moe.Routing:
    if model.deepseek_routing:
        return moe.Routing.deepseek_v3(model.top_k, groups=8, top_groups=4, bias=bias, scale=2.5)
    return moe.Routing.renormalize(model.top_k)


def quantized(weight: Weight) -> moe.Quantized:
    if weight.fmt == "nvfp4":
        overall = torch.full((len(weight.data),), weight.global_scale, device="cuda")
        return moe.Quantized.nvfp4(weight.data, weight.scale, overall)
    if weight.zero_point is not None:
        return moe.Quantized.int4_zp(weight.data, weight.scale, weight.zero_point)
    make = moe.Quantized.fp8 if weight.fmt == "fp8_block" else moe.Quantized.int4
    return make(weight.data, weight.scale)


def experts_of(model: Model, gate_up: Weight, down: Weight) -> moe.Experts:
    if down.fmt == "bf16":
        return moe.Experts.bf16(gate_up.data, down.data, total_experts=model.experts)
    pair = quantized(gate_up), quantized(down)
    options = {"fp8_activations": True} if down.fmt == "w4a8" else {}  # which 0.1.0 lacks
    return moe.Experts.quantized(*pair, total_experts=model.experts, **options)


def factory(
    model: Model, gate_up: Weight, down: Weight, **options: Any
) -> Callable[[Batch], torch.Tensor]:
    experts = experts_of(model, gate_up, down)
    layer = partial(moe.fused_moe, **options)
    return lambda b: layer(b.hidden_states, b.logits, experts, routing_of(model, b.bias))


def pack_like(capability: str) -> Pack:
    """With only the twins of the kernels that such a GPU would load."""
    from cubin_loader.moe.testing.twins import rules_like  # which 0.1.0 lacks

    with tempfile.NamedTemporaryFile("w", suffix=".json") as rules:
        print(rules_like(open_pack("moe").manifest, capability), file=rules, flush=True)
        return open_pack("moe", quirks=rules.name)
