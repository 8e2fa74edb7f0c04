"""What the kernels need to know of an `Experts`, worked out once for each."""

from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cubin_loader import Kernel, TensorMap
from cubin_loader.moe.activation import POLYNOMIALS, Activation
from cubin_loader.moe.arguments import FLOATS
from cubin_loader.moe.experts import Experts, Weights
from cubin_loader.moe.packing import LINE, Prepared, Tiling
from cubin_loader.moe.quantized import Quantized
from cubin_loader.moe.workspace import FP8_GROUP

SWIZZLE = 128  # bytes in a row of shared memory
_SHAPES_KEPT = 64
_NO_STRIDES = (0, 0, 0)
_GATHER_REACH = 1 << 36  # bytes from a tensor's start


class Projection(NamedTuple):
    """One GEMM's weights, without the tensors. Strides are by expert, half and channel."""

    channels: int
    depth: int
    gated: bool
    up_first: bool
    bias_type: int
    bias_strides: tuple[int, ...]
    weight_strides: tuple[int, ...]  # in bytes
    scale_strides: tuple[int, ...]  # WeightScales in packs/moe/gemm/problem.cuh
    weight_bytes: float  # for each weight, with its share of the scales
    needs: tuple[tuple[str, int | str], ...]  # of a kernel's attributes


class Shape(NamedTuple):
    """All that a plan depends on. Layers of one model have equal shapes, and so share plans."""

    dtype: torch.dtype
    local_experts: int
    expert_offset: int
    total_experts: int
    gemm1: Projection
    gemm2: Projection
    activation: tuple[float, ...]


class Operand:
    """One GEMM's tensors."""

    def __init__(self, experts: Experts, first: bool) -> None:
        name = "gate_up" if first else "down"
        weights, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
        channels, depth = (experts._hidden, experts._intermediate)[:: -1 if first else 1]
        gated = first and experts.activation.gated

        def by_half(per_row: Tensor) -> Tensor:
            return experts._by_half(per_row) if first else per_row[:, None, :channels]

        self.bias, self.scales, self.input_scale = bias, _scales(weights), None
        needs: dict[str, int | str] = {"weights": getattr(weights, "format", "dense")}
        strides: tuple[int, ...]
        self._prepared = weights if isinstance(weights, Prepared) else None
        if isinstance(weights, Prepared):
            self._weights = weights.data
            needs |= Tiling(*weights.tiling)._asdict()
            strides = (weights.data.stride(0), 0, weights.data.stride(1))
            weight_bytes = weights._unit_bytes / (weights.tiling[1] * weights.tiling[2])
        else:
            self._weights = by_half(weights.data)[..., :depth]  # [e, half, channel, k]
            weight_bytes = size = self._weights.element_size()
            strides = tuple(stride * size for stride in self._weights.stride()[:3])
            self.input_scale = getattr(weights, "input_scale", None)
        if not readable_in_place(self._weights) or (
            self._prepared and not weights.data[0].is_contiguous()
        ):
            raise ValueError(
                f"{name} is used in place, so its rows must be contiguous and 16-byte aligned. "
                f"Make the Experts from {name}.clone(memory_format=torch.contiguous_format)"
            )
        if any(t is not None and t.is_neg() for t in (bias, self.scales)):
            raise ValueError(f"{name}_bias is a negated view, or a scale is; use .resolve_neg()")
        rows = (1, 2) if gated and experts.layout == "interleaved" else (weights.shape[1] // 2, 1)
        if gated and self.scales is not None and weights.shape[1] % 16:
            raise ValueError(f"{name} must have a multiple of 8 rows each for gate and for up")
        self.projection = Projection(
            channels,
            depth,
            gated,
            first and experts.layout == "up_first",
            0 if bias is None else FLOATS.index(bias.dtype),
            _NO_STRIDES if bias is None else by_half(bias).stride(),
            strides,
            (*_scale_strides(self.scales, weights.shape[1]), *rows),
            weight_bytes,
            tuple(needs.items()),
        )
        self._arguments: dict[Kernel, object] = {}

    def weights_for(self, kernel: Kernel) -> object:
        if kernel not in self._arguments:
            by_tma = kernel.attributes["family"] == "hopper"
            self._arguments[kernel] = (
                self._tensor_map(kernel.attributes) if by_tma else self._weights
            )
        return self._arguments[kernel]

    def _tensor_map(self, attributes: Any) -> TensorMap:
        """The five axes that each `load_weights` in packs/moe/hopper describes."""
        weights, rows = self._weights, tile_sides(attributes)[1] // attributes["cluster_blocks"]
        if self._prepared:
            lines = (
                attributes["tile_k"] // attributes["unit_k"] * self._prepared._unit_bytes // LINE
            )
            return TensorMap(weights[:, None], (1, 1, rows // attributes["unit_rows"], lines, LINE))
        k = SWIZZLE // weights.element_size()
        if weights.shape[1] == 1:
            return TensorMap(weights[:, None], (1, 1, 1, rows, k), SWIZZLE)
        groups = torch.unflatten(weights, 2, (-1, 8)).transpose(1, 2)
        return TensorMap(groups, (1, rows // 16, 2, 8, k), SWIZZLE)


class Operands:
    def __init__(self, experts: Experts) -> None:
        self.addresses = _addresses(experts)
        self.gemm1, self.gemm2 = Operand(experts, True), Operand(experts, False)
        self.shape = Shape(
            experts._dtype,
            experts._local,
            experts.expert_offset,
            experts._total,
            self.gemm1.projection,
            self.gemm2.projection,
            _activation(experts.activation),
        )
        values = experts.activation._constants().values()
        per_expert = [value if isinstance(value, Tensor) else None for value in values]
        self.per_expert = per_expert if any(t is not None for t in per_expert) else []
        self.checked_calls = _checked_calls(
            self.shape, experts.gate_up.shape[2], experts.gate_up.device
        )


_known: WeakKeyDictionary[Experts, Operands] = WeakKeyDictionary()


@lru_cache(_SHAPES_KEPT)
def _checked_calls(shape: Shape, padded_width: int, device: torch.device) -> dict[object, Any]:
    """One table for all the layers to which the same checks and plans apply."""
    return {}


def forget_checked_calls() -> None:
    _checked_calls.cache_clear()
    for operands in list(_known.values()):
        operands.checked_calls.clear()


def operands_of(experts: Experts) -> Operands:
    operands = _known.get(experts)
    # Assigning a parameter's `.data`, as Module.to does, moves it from under its views.
    if operands is None or operands.addresses != _addresses(experts):
        operands = _known[experts] = Operands(experts)
    return operands


def tile_sides(attributes: Any) -> tuple[int, int]:
    """A block's tile, as (tokens, weight rows)."""
    m, n = attributes["tile_m"], attributes["tile_n"]
    return (n, m) if attributes["transpose_mma_output"] else (m, n)


def readable_in_place(tensor: Tensor) -> bool:
    """Whether 16-byte loads can read its rows."""
    (*outer, inner), size = tensor.stride(), tensor.element_size()
    if inner != 1 or tensor.data_ptr() % 16 or tensor.is_neg():
        return False
    return all(
        extent == 1 or (stride * size % 16 == 0 and extent * stride * size <= _GATHER_REACH)
        for extent, stride in zip(tensor.shape, outer, strict=False)
    )


def _addresses(experts: Experts) -> tuple[int, int]:
    gate_up, down = experts.gate_up, experts.down
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        return gate_up.data_ptr(), down.data_ptr()
    return gate_up.data.data_ptr(), down.data.data_ptr()


def _scales(weights: Weights) -> Tensor | None:
    """The fp32 scales that the kernels apply to sums, as [experts, rows, columns]."""
    if isinstance(weights, Quantized):
        return weights.scale
    overall: Tensor | None = getattr(weights, "global_scale", None)
    return None if overall is None else overall[..., None]


def _scale_strides(scales: Tensor | None, rows: int) -> tuple[int, ...]:
    if scales is None:
        return 0, 0, 0, 0
    steps = (step * (size > 1) for step, size in zip(scales.stride(), scales.shape, strict=True))
    return *steps, 0 if scales.shape[1] == rows else FP8_GROUP.bit_length() - 1


def _activation(activation: Activation) -> tuple[float, ...]:
    """The Activation struct of packs/moe/gemm/problem.cuh."""
    function = activation.function
    plain = activation.gated and function == "silu" and activation._has_default_constants
    constants = (0.0 if isinstance(c, Tensor) else c for c in activation._constants().values())
    return (plain, function == "relu2", *constants, *POLYNOMIALS[function])
