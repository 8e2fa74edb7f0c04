"""Random layers and inputs, for checks, tests and benchmarks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.fp8 import quantize_groups
from cubin_loader.moe.formats.states import GROUPS, QuantizedStates
from cubin_loader.moe.formats.weights import quantize


def random_experts(
    count: int,
    hidden: int,
    intermediate: int,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cuda",
    bias: bool = False,
    scheme: str | None = None,
    static: bool = False,
    **options: Any,
) -> Experts:
    """Weights that keep unit-sized inputs at about unit size."""
    rows = intermediate * (2 if options.get("activation", Activation.swiglu()).gated else 1)

    def draw(*shape: int, scale: float) -> Tensor:
        return torch.randn(count, *shape, dtype=dtype, device=device).mul_(scale)

    def uneven(*shape: int) -> Tensor:
        return torch.rand(count, *shape, device=device) + 0.5

    if bias:
        options |= {"gate_up_bias": draw(rows, scale=0.5), "down_bias": draw(hidden, scale=0.5)}
    gate_up = draw(rows, hidden, scale=hidden**-0.5)
    down = draw(hidden, intermediate, scale=intermediate**-0.5)
    if scheme is None:
        return Experts(gate_up, down, **options)
    weights = []
    for dense in (gate_up, down):  # with scales that differ, so that a wrong one shows
        weight = quantize(dense, scheme)
        changes: dict[str, Any] = {"input_scale": uneven() / 16} if static else {}
        if weight.format == "fp8":
            changes["scale"] = weight.scale * uneven(*weight.scale.shape[1:])
        elif weight.global_scale is not None:
            changes["global_scale"] = weight.global_scale * uneven(dense.shape[1])
        weights.append(dataclasses.replace(weight, **changes))
    return Experts.quantized(*weights, dtype=dtype, **options)


def random_states(
    kind: str, tokens: int, hidden: int, device: str = "cuda", swizzled: bool = False
) -> QuantizedStates:
    """Of about unit size."""
    x = torch.randn(tokens, hidden, device=device)
    if kind == "fp8":
        return QuantizedStates.fp8(*quantize_groups(x))
    columns = hidden // GROUPS[kind]
    shape = (
        (128 * ceil_div(tokens, 128), 4 * ceil_div(columns, 4)) if swizzled else (tokens, columns)
    )
    if kind == "mxfp8":
        scale = torch.randint(122, 125, shape, dtype=torch.uint8, device=device)
        return QuantizedStates.mxfp8((x * 16).to(E4M3), scale, swizzled=swizzled)
    codes = torch.randint(256, (tokens, hidden // 2), dtype=torch.uint8, device=device)
    scale = (torch.rand(shape, device=device) * 200 + 50).to(E4M3)
    return QuantizedStates.nvfp4(codes, scale, x.new_tensor(1 / 400), swizzled=swizzled)
