"""Random rows as DeepEP leaves them, and what `dispatched_experts` should make of them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.fp8 import FP8_GROUP, quantize_groups
from cubin_loader.moe.formats.states import QuantizedStates, States
from cubin_loader.moe.presorted import dispatched_experts
from cubin_loader.moe.testing.reference import reference_experts
from kernel_manifest.parameters import round_up

Encoding = Literal["fp8", "ue8m0"] | None  # the second has packed scales
_E8M0_BIAS = 127


def owners(counts: Tensor, shape: torch.Size, alignment: int = 1) -> Tensor:
    """The local expert of each row, or -1. `shape` is without the hidden size."""
    ids, first = torch.full(shape, -1, device=counts.device), 0
    for expert, given in enumerate(counts.tolist()):
        count = max(given, 0)
        (ids[expert] if len(shape) == 2 else ids[first:])[:count] = expert
        first += round_up(count, alignment)
    return ids


def states_of(rows: Tensor, scale: Tensor | None) -> States:
    """As [rows, hidden], with any scales in fp32."""
    rows = rows.flatten(0, -2)
    if scale is None:
        return rows
    scale = scale.flatten(0, -2)
    if scale.dtype == torch.int32:
        exponents = scale.reshape(-1).view(torch.float8_e8m0fnu).view(len(rows), -1)
        scale = exponents.float()[:, : ceil_div(rows.shape[1], FP8_GROUP)]
    return QuantizedStates("fp8", rows, scale)


def reference_rows(
    states: States, ids: Tensor, weights: Tensor | None, experts: Experts, **options: Any
) -> Tensor:
    """In fp32, with zeros in the rows that no expert owns."""
    local = replace(experts, expert_offset=0, total_experts=None, expert_map=None)
    weights = torch.ones_like(ids, dtype=torch.float32) if weights is None else weights
    out = reference_experts(states, ids.view(-1, 1), weights.reshape(-1, 1), local, **options)
    return out.view(*ids.shape, out.shape[1])


@dataclass
class Dispatch:
    """Every row past a count is NaN, as are its scales and its weight."""

    rows: Tensor
    counts: Tensor
    scale: Tensor | None
    weights: Tensor | None
    alignment: int

    @classmethod
    def random(
        cls,
        experts: Experts,
        counts: list[int],
        shape: tuple[int, ...],
        encoding: Encoding = None,
        alignment: int = 1,
        weighted: bool = False,
    ) -> "Dispatch":
        """`shape` is (experts, capacity) or (rows,)."""
        device, hidden = experts.gate_up.device, experts.sizes.hidden
        given = torch.tensor(counts, dtype=torch.int32, device=device)
        unreal = owners(given, torch.Size(shape), alignment).view(-1, 1) < 0
        rows = torch.randn(len(unreal), hidden, dtype=experts.sizes.dtype, device=device)
        weights = (torch.rand(unreal.shape, device=device) + 0.5).masked_fill_(unreal, torch.nan)
        scale = None
        if encoding is None:
            rows.masked_fill_(unreal, torch.nan)
        else:
            codes, scale = quantize_groups(rows)
            rows = codes.view(torch.uint8).masked_fill(unreal, 0xFF).contiguous().view(E4M3)
            scale = scale.masked_fill(unreal, torch.nan)
            if encoding == "ue8m0":
                exponents = (scale.log2().round() + _E8M0_BIAS).nan_to_num(0xFF).to(torch.uint8)
                scale = functional.pad(exponents, (0, -scale.shape[1] % 4)).view(torch.int32)
            scale = scale.view(*shape, scale.shape[1]).mT.contiguous().mT
        rows = rows.view(*shape, hidden)
        return cls(rows, given, scale, weights.view(shape) if weighted else None, alignment)

    @property
    def ids(self) -> Tensor:
        return owners(self.counts, self.rows.shape[:-1], self.alignment)

    def run(self, experts: Experts, **options: Any) -> Tensor:
        given = {"scale": self.scale, "weights": self.weights, "alignment": self.alignment}
        return dispatched_experts(self.rows, self.counts, experts, **given, **options)  # type: ignore[arg-type]

    def expected(self, experts: Experts, fp8_activations: bool = False) -> Tensor:
        states = states_of(self.rows, self.scale)
        return reference_rows(
            states, self.ids, self.weights, experts, fp8_activations=fp8_activations
        )
