"""Random layers and inputs, for checks, tests and benchmarks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.arguments import FLOATS, ceil_div
from cubin_loader.moe.experts import Experts, format_of
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.foreign import FACTORS, Foreign
from cubin_loader.moe.formats.four_bit import FourBit
from cubin_loader.moe.formats.fp8 import quantize_groups
from cubin_loader.moe.formats.packing import Prepared
from cubin_loader.moe.formats.states import GROUPS, QuantizedStates
from cubin_loader.moe.formats.states import swizzled as swizzle
from cubin_loader.moe.formats.weights import Quantized, quantize
from cubin_loader.moe.routing.rule import Routing

_SIDES = ("gate_up", "down")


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


def extended_routings(experts: int, top_k: int, device: str = "cuda") -> dict[str, Routing]:
    """One for each choice that needs `route_extended`. The table has 60 words and stray entries."""
    bias, factors = (
        torch.randn(experts, device=device) / 10,
        torch.rand(experts, device=device) + 0.5,
    )
    table = torch.randint(-1, experts + 1, (60, top_k), device=device)
    return {
        "softplus": Routing.deepseek_v4(top_k, bias=bias, scale=1.5),
        "table": Routing.deepseek_v4(top_k, table=table, scale=1.5),
        "table and softmax": Routing(top_k, "softmax", normalize=True, table=table.int()),
        "maximum": Routing.deepseek_v2(top_k, groups=8, top_groups=3, scale=16.0),
        "expert scale": Routing(top_k, "softmax", normalize=True, expert_scale=factors.bfloat16()),
        "cap": Routing(top_k, "sigmoid", normalize=True, bias=bias, logit_cap=2.0),
        "cap and softmax": Routing(top_k, "softmax", normalize=False, logit_cap=4.0),
        "epsilon": Routing(top_k, "sigmoid", normalize=True, epsilon=0.5),
    }


def transposed(experts: Experts) -> Experts:
    """The same 16-bit weights, stored as [experts, k, n]."""
    sides = {side: getattr(experts, side).mT.contiguous().mT for side in _SIDES}
    return dataclasses.replace(experts, **sides)


def with_scales_in(dtype: torch.dtype, experts: Experts, halves: bool = False) -> Experts:
    """FP8 experts with their scales rounded to this type, and with `halves` two for gate_up."""
    sides = {}
    for side in _SIDES:
        weights = getattr(experts, side)
        scale, static = weights.scale, weights.input_scale
        if halves and side == "gate_up":
            scale = scale[:, :1, 0] * scale.new_tensor([0.5, 1.5])
        if static is not None and dtype in FLOATS:
            static = static.to(dtype)
        sides[side] = Quantized.fp8(weights.data, scale.to(dtype), input_scale=static)
    return dataclasses.replace(experts, **sides)  # type: ignore[arg-type]


def as_foreign(experts: Experts, shuffle: int = 0, blocked: bool = False) -> Experts:
    """Other random experts: these bytes, taken to lie as FlashInfer's do, with every factor."""
    sides: dict[str, Any] = {}
    for side in _SIDES:
        weights = getattr(experts, side)
        weights = weights.restore() if isinstance(weights, Prepared) else weights
        (count, n, k), kind = weights.shape, format_of(weights)
        data, scale, fields = weights.data, getattr(weights, "scale", None), {}
        if kind.name not in ("dense", "int4"):
            values = torch.rand(len(FACTORS), count, device=data.device) / 2 + 0.75
            fields = dict(zip(FACTORS, values, strict=True))
            fields["multiplier" if side == "down" else "divisor"] = values[1, 0]
        if isinstance(kind, FourBit):
            bits = weights.scale if kind.name == "int4" else weights.scale.view(torch.uint8)
            data, scale = data ^ kind.foreign_flips, swizzle(bits)
            if weights.global_scale is not None:
                fields["global_scale"] = weights.global_scale[:, 0].contiguous()
        elif scale is not None and scale.shape[1:] == (1, 1):
            fields["multiplier"], scale = scale.flatten(), None
        elif scale is not None and scale.shape[1] == n:
            scale = scale[..., 0]
        interleaved = side == "gate_up" and experts.activation.gated and shuffle == 32
        order = {"shuffle": shuffle, "interleaved": interleaved, "blocked": blocked}
        sides[side] = Foreign(kind.name, data, scale, n=n, k=k, **order, **fields)  # type: ignore[arg-type]
    return dataclasses.replace(experts, **sides)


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
