"""How the kernels find a projection's weights where they lie: in rows, or in prepared units.

packs/moe/formats/layouts is the other side of this, and packs/moe/gemm/problem.cuh has the fields.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cubin_loader import TensorMap, View
from cubin_loader.moe.arguments import TYPE_NAMES, readable_in_place
from cubin_loader.moe.experts import Experts, Weights, format_of
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.packing import LINE, Prepared, Tiling
from cubin_loader.moe.formats.weights import Quantized

SWIZZLE = 128  # bytes in a row of shared memory

Attributes = Mapping[str, Any]


def tile_sides(attributes: Attributes) -> tuple[int, int]:
    """A block's tile, as (tokens, weight rows)."""
    m, n = attributes["tile_m"], attributes["tile_n"]
    return (n, m) if attributes["transpose_mma_output"] else (m, n)


class Projection:
    """One GEMM's weights, with their scales and bias. A plan makes it from stand-in tensors."""

    weight_bytes: float  # for each weight, with its share of the scales

    def __init__(self, experts: Experts, name: str) -> None:
        weights, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
        first, sizes = name == "gate_up", experts.sizes
        self.channels, self.depth = (sizes.hidden, sizes.intermediate)[:: -1 if first else 1]
        self.gated, self.format = first and experts.activation.gated, format_of(weights)
        self.data: Tensor = weights if isinstance(weights, Tensor) else weights.data
        self.needs: dict[str, int | str] = {"weights": self.format.name}  # of a kernel's attributes
        scales, rows = _scales(weights), weights.shape[1]
        if self.gated and scales is not None and rows % 16:
            raise ValueError(f"{name} must have a multiple of 8 rows each for gate and for up")
        self.rows = {"half": rows // 2 * self.gated, "group": 8, "channel": 1, "shuffle": 0}
        if self.gated and experts.layout == "interleaved":
            self.rows |= {"half": 1, "group": 16, "channel": 2}
        self.scales = _scale_steps(scales, rows)
        self.input_scale: Tensor | None = getattr(weights, "input_scale", None)
        self.tensors: dict[Any, object] = {"weight_scales": scales, "bias": bias}
        size = self.data.itemsize
        self.problem: dict[Any, object] = {
            "channels": self.channels,
            "depth": self.depth,
            "gated": self.gated,
            "up_first": first and experts.layout == "up_first",
            "rows": self.rows,
            "weight_strides": {
                "expert": self.data.stride(0) * size,
                "row": self.data.stride(1) * size,
                ...: 0,
            },
            "weight_scales": self.scales,
        }
        if bias is not None:
            self.problem["bias"] = (*bias.stride(), TYPE_NAMES[bias.dtype])

    @property
    def scale_run(self) -> int:
        """Scales that change along K are shared by this many rows, from the start of each half."""
        if not (self.scales.get("row") and self.scales.get("column")):
            return FP8_GROUP
        if not self.scales["shift"]:
            return 1
        apart = self.gated and self.rows["channel"] == 1
        return (
            math.gcd(FP8_GROUP, self.rows["half"]) if apart else FP8_GROUP // self.rows["channel"]
        )

    def argument(self, attributes: Attributes) -> object:
        """A kernel's `weights`."""
        if attributes["family"] != "hopper":
            return self.data
        return self.tensor_map(
            attributes, tile_sides(attributes)[1] // attributes["cluster_blocks"]
        )

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        """Five axes, with a box of the weight rows that one block loads."""
        raise NotImplementedError


class Rows(Projection):
    def __init__(self, experts: Experts, name: str) -> None:
        super().__init__(experts, name)
        self.weight_bytes = self.data.itemsize

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        data, k = self.data, SWIZZLE // self.data.itemsize
        if self.gated:
            shape, box = (self.channels // 8, 2, 8), (rows // 16, 2, 8)
            steps = [self.rows[axis] * data.stride(1) for axis in ("group", "half", "channel")]
        else:
            shape, box, steps = (1, 1, self.channels), (1, 1, rows), [0, 0, data.stride(1)]
        element, strides = TYPE_NAMES[data.dtype], (data.stride(0), *steps, 1)
        view = View(data, element, (len(data), *shape, self.depth), strides)
        return TensorMap(view, (1, *box, k), SWIZZLE)


class Units(Projection):
    def __init__(self, experts: Experts, name: str) -> None:
        super().__init__(experts, name)
        weights: Prepared = getattr(experts, name)
        self._unit_bytes, tiling = weights.unit_bytes, Tiling(*weights.tiling)
        self.needs |= tiling._asdict()
        self.weight_bytes = weights.unit_bytes / (tiling.unit_rows * tiling.unit_k)

    def tensor_map(self, attributes: Attributes, rows: int) -> TensorMap:
        (experts, *shape), (expert, *strides) = self.data.shape, self.data.stride()
        view = View(self.data, "u8", (experts, 1, *shape), (expert, 0, *strides))
        lines = attributes["tile_k"] // attributes["unit_k"] * self._unit_bytes // LINE
        return TensorMap(view, (1, 1, rows // attributes["unit_rows"], lines, LINE))


def projection(experts: Experts, name: str) -> Projection:
    return (Units if isinstance(getattr(experts, name), Prepared) else Rows)(experts, name)


def check_in_place(experts: Experts) -> None:
    """Raises unless the kernels can read these very tensors."""
    for name in ("gate_up", "down"):
        weights, bias = getattr(experts, name), getattr(experts, f"{name}_bias")
        data = weights if isinstance(weights, Tensor) else weights.data
        if not readable_in_place(data) or (
            isinstance(weights, Prepared) and not data[0].is_contiguous()
        ):
            raise ValueError(
                f"{name} is used in place, so its rows must be contiguous and 16-byte aligned. "
                f"Make the Experts from {name}.clone(memory_format=torch.contiguous_format)"
            )
        if any(t is not None and t.is_neg() for t in (bias, _scales(weights))):
            raise ValueError(f"{name}_bias is a negated view, or a scale is; use .resolve_neg()")


def _scales(weights: Weights) -> Tensor | None:
    """Those that the kernels apply to sums: [experts, rows], or [experts, rows, columns]."""
    return (
        weights.scale if isinstance(weights, Quantized) else getattr(weights, "global_scale", None)
    )


def _scale_steps(scales: Tensor | None, rows: int) -> dict[Any, Any]:
    if scales is None:
        return {...: 0}
    axes = zip(("expert", "row", "column"), scales.stride(), scales.shape, strict=False)
    return {axis: step * (size > 1) for axis, step, size in axes} | {
        "shift": 0 if scales.shape[1] == rows else FP8_GROUP.bit_length() - 1,
        "type": TYPE_NAMES[scales.dtype],
        ...: 0,
    }
