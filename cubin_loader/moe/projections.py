"""How the kernels find a projection's weights where they lie: in rows, in columns or in units.

packs/moe/formats is the other side of this, and packs/moe/gemm/problem.cuh has the fields.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cubin_loader import TensorMap, View
from cubin_loader.moe.arguments import TYPE_NAMES, ceil_div, readable_in_place, within_reach
from cubin_loader.moe.experts import Experts, Weights, format_of, halves_apart
from cubin_loader.moe.formats.foreign import (
    BLOCK_BYTES,
    FACTORS,
    HAND,
    Foreign,
    padded_columns,
    swizzled_bytes,
)
from cubin_loader.moe.formats.four_bit import FourBit
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.groups import Groups
from cubin_loader.moe.formats.packing import LINE, Prepared, Tiling
from cubin_loader.moe.formats.weights import Quantized

SWIZZLE = 128  # bytes in a row of shared memory

Attributes = Mapping[str, Any]


def tile_sides(attributes: Attributes) -> tuple[int, int]:
    """A block's tile, as (tokens, weight rows)."""
    m, n = attributes["tile_m"], attributes["tile_n"]
    return (n, m) if attributes["transpose_mma_output"] else (m, n)


def is_on_rows(attributes: Attributes) -> bool:
    """`OnRows` in packs/moe/gemm/config.cuh"""
    return bool(attributes.get("on_rows"))


def is_w4a8(attributes: Attributes) -> bool:
    """Whether a GEMM multiplies packed weights by FP8 rows, which `quantize_rows` must make."""
    return bool(attributes.get("fp8_tokens") and attributes.get("packing"))


class Projection:
    """One GEMM's weights, with their scales and bias. A plan makes it from stand-in tensors."""

    decoding = 0.0  # the work for each weight, against that for one of prepared INT4
    in_pieces = True  # whether a step reads a short piece of each row

    def __init__(self, experts: Experts, name: str) -> None:
        self.weights, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
        weights, first, sizes = self.weights, name == "gate_up", experts.sizes
        self.channels, self.depth = (sizes.hidden, sizes.intermediate)[:: -1 if first else 1]
        self.gated, self.format = first and experts.activation.gated, format_of(weights)
        self.data: Tensor = weights if isinstance(weights, Tensor) else weights.data
        self.element = TYPE_NAMES[sizes.dtype] if self.format.bits == 16 else "u8"
        self.weight_bytes = self.format.bits / 8  # for each weight, with its share of the scales
        self.needs: dict[str, int | str] = {"weights": self.format.name}  # of a kernel's attributes
        scales, rows = _scales(weights), weights.shape[1]
        if self.gated and scales is not None and rows % 16:
            raise ValueError(f"{name} must have a multiple of 8 rows each for gate and for up")
        self.rows = {"half": rows // 2 * self.gated, "group": 8, "channel": 1, "shuffle": 0}
        if self.gated and experts.layout == "interleaved":
            self.rows |= {"half": 1, "group": 16, "channel": 2}
        expert, row = (stride * self.data.itemsize for stride in self.data.stride()[:2])
        self.strides = {"expert": expert, "row": row, "block": 0, "block_groups": 0}
        self.scales = _scale_steps(scales, weights)
        self.input_scale: Tensor | None = getattr(weights, "input_scale", None)
        self.tensors: dict[Any, object] = {"weight_scales": scales, "bias": bias}
        self.problem: dict[Any, object] = {
            "channels": self.channels,
            "depth": self.depth,
            "gated": self.gated,
            "up_first": first and experts.layout == "up_first",
            "rows": self.rows,
            "weight_strides": self.strides,
            "weight_scales": self.scales,
        }
        if bias is not None:
            self.problem["bias"] = (*bias.stride(), TYPE_NAMES[bias.dtype])
        self.describe()

    def describe(self) -> None:
        """Changes what this layout has otherwise."""

    @property
    def scale_run(self) -> int:
        """Scales that change along K are shared by this many rows, from the start of each half."""
        if not (self.scales.get("row") and self.scales.get("column")):
            return FP8_GROUP
        if not self.scales["shift"]:
            return 1
        apart = self.gated and self.rows["group"] == 8
        return math.gcd(FP8_GROUP, self.rows["half"]) if apart else FP8_GROUP >> self.gated

    def argument(self, attributes: Attributes) -> object:
        """A kernel's `weights`."""
        if attributes["family"] != "hopper":
            return self.data
        return self.tensor_map(
            attributes, tile_sides(attributes)[1] // attributes["cluster_blocks"]
        )

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        """Five axes, for a block that loads this many weight rows."""
        raise NotImplementedError


class Rows(Projection):
    @property
    def group_rows(self) -> int:
        """From one step along the map's fourth axis to the next, in stored rows; or 0."""
        shuffle = self.rows["shuffle"]
        return self.rows["group"] if self.gated else HAND << shuffle if shuffle else 0

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        bits, order, strides = self.format.bits, self.rows, self.strides
        group, row, size = self.group_rows, strides["row"], ceil_div(bits, 8)
        # For each axis: its extent, the box's side, and its stride in bytes.
        if self.gated:
            axes = [(self.channels // 8, rows // 16, group * row)]
            axes += [(2, 2, order["half"] * row), (8, 8, order["channel"] * row)]
        elif group:
            axes = [(ceil_div(self.channels, group), rows // group, group * row)]
            axes += [(HAND, HAND, row), (group // HAND, group // HAND, HAND * row)]
        else:
            axes = [(1, 1, strides["block"]), (1, 1, 0), (self.channels, rows, row)]
        length, pitch = self.depth * bits // 8, min(attributes["tile_k"] * bits // 8, SWIZZLE)
        if strides["block"]:
            later = (ceil_div(length, BLOCK_BYTES) - 1) * strides["block_groups"]
            axes[0], length = (axes[0][0] + later, *axes[0][1:]), BLOCK_BYTES
        shape, box, steps = zip((len(self.data), 1, strides["expert"]), *axes, strict=True)
        elements = (*(step // size for step in steps), 1)
        view = View(self.data, self.element, (*shape, length // size), elements)
        return TensorMap(view, (*box, pitch // size), pitch)


class ForeignRows(Rows):
    weights: Foreign

    def describe(self) -> None:
        weights, kind = self.weights, self.format
        if weights.interleaved:  # the shuffle then leaves eight rows of each half in turn
            self.rows |= {"half": 8, "group": 16}
        hands = weights.shuffle // HAND >> weights.interleaved
        self.rows["shuffle"] = max(0, hands.bit_length() - 1)
        assert weights.strides
        self.strides |= zip(("expert", "row", "block"), weights.strides, strict=True)
        if weights.blocked:
            self.strides["block_groups"] = weights.n // (self.group_rows or weights.n)
        for name in FACTORS:
            self.tensors[f"{name}s"] = factor = getattr(weights, name)
            if factor is not None and name != "unit":
                self.scales[name] = int(factor.numel() > 1)
        if isinstance(kind, FourBit):
            size = kind.scale_types[0].itemsize
            expert = swizzled_bytes(kind, weights.n, weights.k) // size
            self.needs = {"weights": f"{kind.name}_rows"}
            self.tensors["group_scales"] = weights.scale
            self.problem["group_scales"] = (expert, padded_columns(kind, weights.k))
            self.weight_bytes += size / kind.group
            self.decoding, self.in_pieces = kind.decoding_in_rows, False


class Columns(Projection):
    """A transposed view of 16-bit weights."""

    in_pieces = False

    def describe(self) -> None:
        self.needs = {"weights": "dense_transposed"}
        self.strides["row"] = self.data.stride(2) * self.data.itemsize

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        (experts, n, _), (expert, _, k) = self.data.shape, self.data.stride()
        view = View(self.data, self.element, (experts, 1, 1, self.depth, n), (expert, 0, 0, k, 1))
        return TensorMap(view, (1, 1, 1, attributes["tile_k"], SWIZZLE // 2), SWIZZLE)


class Units(Projection):
    weights: Prepared
    in_pieces = False

    def describe(self) -> None:
        tiling = Tiling(*self.weights.tiling)
        assert isinstance(self.format, Groups)
        self.needs |= tiling._asdict()
        self.decoding = self.format.decoding
        self.weight_bytes = self.weights.unit_bytes / (tiling.unit_rows * tiling.unit_k)

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        (experts, *shape), (expert, *strides) = self.data.shape, self.data.stride()
        view = View(self.data, "u8", (experts, 1, *shape), (expert, 0, *strides))
        lines = attributes["tile_k"] // attributes["unit_k"] * self.weights.unit_bytes // LINE
        return TensorMap(view, (1, 1, rows // attributes["unit_rows"], lines, LINE))


def projection(experts: Experts, name: str) -> Projection:
    weights = getattr(experts, name)
    if isinstance(weights, Tensor) and weights.stride(2) != 1:
        return Columns(experts, name)
    return {Prepared: Units, Foreign: ForeignRows}.get(type(weights), Rows)(experts, name)


def lies_readably(weights: Weights) -> bool:
    """Whether the kernels can read these very codes."""
    if isinstance(weights, Tensor):
        return readable_in_place(weights if weights.stride(2) == 1 else weights.mT)
    data = weights.data
    if not isinstance(weights, Foreign):
        return readable_in_place(data) and (
            isinstance(weights, Quantized) or data[0].is_contiguous()
        )
    if (strides := weights.strides) is None or data.stride(-1) != 1 or data.is_neg():
        return False
    return data.data_ptr() % 16 == 0 and within_reach(weights.shape[:2], strides[:2])


def check_in_place(experts: Experts) -> None:
    """Raises unless the kernels can read these very tensors."""
    for name in ("gate_up", "down"):
        weights, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
        apart = name == "gate_up" and halves_apart(experts)
        columns = isinstance(weights, Tensor) and weights.stride(2) != 1
        if not lies_readably(weights) or (columns and apart and weights.shape[1] % 16):
            raise ValueError(
                f"{name} is used in place, so its rows must be contiguous and 16-byte aligned. "
                f"Make the Experts from {name}.clone(memory_format=torch.contiguous_format)"
            )
        if any(t is not None and t.is_neg() for t in (bias, _scales(weights))):
            raise ValueError(f"{name}_bias is a negated view, or a scale is; use .resolve_neg()")


def _scales(weights: Weights) -> Tensor | None:
    """Those that the kernels apply to sums: by expert, and then maybe by row and by column."""
    if isinstance(weights, Tensor):
        return None
    if isinstance(weights, Prepared) or format_of(weights).packed:
        return weights.global_scale
    return weights.scale


def _scale_steps(scales: Tensor | None, weights: Weights) -> dict[Any, Any]:
    shift = FP8_GROUP.bit_length() - 1
    if scales is None:
        return {"shift": shift, ...: 0}
    halves = isinstance(weights, Quantized) and weights.by_halves
    names = ("expert", "half" if halves else "row", "column")
    axes = zip(names, scales.stride(), scales.shape, strict=False)
    return {axis: step * (size > 1) for axis, step, size in axes} | {
        "shift": 0 if scales.shape[1:2] == weights.shape[1:2] else shift,
        "type": TYPE_NAMES[scales.dtype],
        ...: 0,
    }
