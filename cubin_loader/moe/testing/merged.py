"""Random adapters, and what `lora_experts` should make of them: the layer on merged weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe.conversion import converted
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.lora import Lora
from cubin_loader.moe.testing.reference import reference_experts


def random_lora(experts: Experts, adapters: int, ranks: tuple[int, int, int]) -> Lora:
    """Each changes its projection's results by about their size. A rank of 0 leaves one out."""
    sizes, pairs = experts.sizes, {}

    def draw(rows: int, columns: int) -> Tensor:
        shape, device = (adapters, sizes.local, rows, columns), experts.gate_up.device
        return torch.randn(shape, dtype=sizes.dtype, device=device).mul_(columns**-0.5)

    for name, rank in zip(Lora._fields, ranks, strict=True):
        inputs, outputs = (sizes.hidden, sizes.intermediate)[:: -1 if name == "down" else 1]
        if rank:
            pairs[name] = draw(rank, inputs), draw(outputs, rank)
    return Lora(**pairs)


def merged(experts: Experts, lora: Lora, adapter: int | None) -> Experts:
    """In FP16, which rounds the sums an eighth as much as BF16 would."""
    experts = converted(experts)
    _, local, _, hidden, intermediate, _ = experts.sizes
    gate_up, down = (
        torch.stack(
            [w[e].float() if isinstance(w, Tensor) else w.dequantize(e) for e in range(local)]
        )
        for w in (experts.gate_up, experts.down)
    )
    halves = experts.by_half(gate_up)[..., :hidden]
    gate, up = (-1, 0) if experts.layout == "up_first" else (0, -1)
    places = (halves[:, gate], halves[:, up], down[:, :hidden, :intermediate])
    for place, pair in zip(places, lora, strict=True):
        if pair is not None and adapter is not None:
            place += pair[1][adapter].float() @ pair[0][adapter].float()
    sides = {"gate_up": gate_up.half(), "down": down.half(), "dtype": None}
    return replace(experts, **sides, fp8_activations=False)  # type: ignore[arg-type]


def reference_lora(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    lora: Lora,
    adapter_ids: Tensor,
    **options: Any,
) -> Tensor:
    """In fp32."""
    adapters = max([len(pair[0]) for pair in lora if pair is not None], default=0)
    out = reference_experts(x, ids, weights, merged(experts, lora, None), **options)
    for adapter in set(adapter_ids.tolist()) & set(range(adapters)):
        own = reference_experts(x, ids, weights, merged(experts, lora, adapter), **options)
        out = torch.where(adapter_ids[:, None] == adapter, own, out)
    return out
