"""Repacks 4-bit weights in the order in which the kernels' threads read them, and back.

A unit is 64 rows by 64 of k: for each of 128 threads 16 bytes of codes, and then for each four
threads their two rows' scales. Ragged edges are zeros. packs/moe/formats/layouts/units.cuh
reads it.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional

from cubin_loader import Pack
from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.four_bit import FourBit, bytes_of, codes_of
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.records import record

Layout = Literal["gate_first", "up_first", "interleaved"]

PACKING = 1  # the version of the layout that this file writes
LINE = 128  # bytes
SCALE_TYPES = {"e4m3": E4M3, "e8m0": torch.uint8, "bf16": torch.bfloat16, "f16": torch.float16}

# Codes as (unit row, warp, 8 rows, row, unit, MMA step, 8 of k, thread, neighbour), and the order
# in which they are stored. Scales likewise, as (unit row, warp, 8 rows, row, unit, group).
_CODE_ORDER, _SCALE_ORDER = (0, 4, 1, 3, 7, 5, 8, 6, 2), (0, 4, 1, 3, 5, 2)


class Tiling(NamedTuple):
    """The attributes in which a kernel states the layout that it reads."""

    packing: int
    unit_rows: int
    unit_k: int
    scale_group: int


@record
@dataclass(frozen=True, eq=False)
class Prepared:
    """4-bit weights as the kernels read them, from `prepare`.

    To store one, save `vars(prepared)`, which holds only tensors, text and numbers.
    """

    format: str
    data: Tensor  # uint8 [experts, rows of units, lines, 128]
    _: KW_ONLY
    global_scale: Tensor | None
    n: int
    k: int
    group_size: int
    scale_type: str
    layout: Layout | None
    tiling: tuple[int, ...]  # a Tiling

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.data.shape[0], self.n, self.k

    @property
    def device(self) -> torch.device:
        return self.data.device

    def restore(self) -> Quantized:
        """Exactly the weights that were prepared."""
        parts = zip(*map(self._restore, range(len(self.data))), strict=True)
        return Quantized(self.format, *map(torch.stack, parts), global_scale=self.global_scale)

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights in fp32, for checks. The layer never does this."""
        data, scale = self._restore(expert)
        overall = None if self.global_scale is None else self.global_scale[expert, None]
        return Quantized(self.format, data[None], scale[None], global_scale=overall).dequantize(0)

    def __post_init__(self) -> None:
        if self.tiling[0] != PACKING:
            raise ValueError(
                f"these weights are in packing {self.tiling[0]}, and this cubin-loader reads "
                f"{PACKING}; upgrade it, or prepare them again"
            )
        _, unit_rows, unit_k, _ = self.tiling
        lines = ceil_div(self.k, unit_k) * self.unit_bytes // LINE
        shape = ("experts", ceil_div(self.n, unit_rows), lines, LINE)
        arguments.check_tensor("data", self.data, [torch.uint8], shape)
        if "global_scale" in _four_bit(self.format).extras:
            shape2 = (self.data.shape[0], "rows")
            overall = self.global_scale
            arguments.check_tensor("global_scale", overall, [torch.float32], shape2, self.device)

    @property
    def unit_bytes(self) -> int:
        return _unit_bytes(Tiling(*self.tiling), SCALE_TYPES[self.scale_type])

    def _restore(self, expert: int) -> tuple[Tensor, Tensor]:
        tiling, dtype = Tiling(*self.tiling), SCALE_TYPES[self.scale_type]
        units = self.data[expert].view(self.data.shape[1], -1, self.unit_bytes)
        code_shape, scale_shape = _shapes(tiling, *units.shape[:2])
        split = tiling.unit_rows * tiling.unit_k // 2
        halves = units[..., :split].contiguous().view(torch.int16).int()[..., None]
        low, high = _places(self.format, self.device)
        codes = _unpermuted(halves >> low & 7 | (halves >> high & 1) << 3, code_shape, _CODE_ORDER)
        scale = _unpermuted(units[..., split:].contiguous().view(dtype), scale_shape, _SCALE_ORDER)
        rows = _row_order(self.n, self.layout, self.device).argsort()
        columns = slice(0, self.k // tiling.scale_group, self.group_size // tiling.scale_group)
        scale = scale[:, columns].contiguous().view(torch.uint8)[rows].view(dtype)
        return bytes_of(codes[rows, : self.k]), scale


def prepare(
    weight: Quantized,
    layout: Layout | None,
    *,
    device: torch.device | str | None = None,
    pack: Pack | None = None,
) -> Prepared:
    """Repacks 4-bit weights, one expert at a time, on `device` or else where they are.

    `layout` says where the gate's rows are, and is None for `down` and for weights with no gate.
    """
    if not isinstance(weight, Quantized) or not FORMATS[weight.format].packed:
        raise TypeError("weight must be a 4-bit moe.Quantized; other weights are used as they are")
    arguments.check_choice("layout", layout, (*get_args(Layout), None))
    (experts, n, k), dtype = weight.shape, weight.scale.dtype
    if layout and n % 16:
        raise ValueError(f"weight has {n} rows, and gate and up each need a multiple of 8")
    group_size = k // weight.scale.shape[2]
    tiling = _tiling(moe_pack(pack), weight.format, group_size)
    place = torch.device(device or weight.device)
    lines = ceil_div(k, tiling.unit_k) * _unit_bytes(tiling, dtype) // LINE
    shape = (experts, ceil_div(n, tiling.unit_rows), lines, LINE)
    prepared = Prepared(
        weight.format,
        torch.empty(shape, dtype=torch.uint8, device=place),
        global_scale=None if weight.global_scale is None else weight.global_scale.to(place),
        n=n,
        k=k,
        group_size=group_size,
        scale_type=next(name for name, each in SCALE_TYPES.items() if each == dtype),
        layout=layout,
        tiling=tuple(tiling),
    )
    if not weight.data.is_meta:
        check_scales(weight)
        pack_into(prepared, weight)
    return prepared


def check_scales(weight: Quantized) -> None:
    for expert, bits in enumerate(weight.scale.view(_INTEGERS[weight.scale.itemsize])):
        if fault := _four_bit(weight.format).fault_in(bits):
            raise ValueError(f"scale {fault} for expert {expert}")


def pack_into(prepared: Prepared, weight: Quantized) -> None:
    """Writes the codes and their scales over those of `prepared`, one expert at a time."""
    tiling, place = Tiling(*prepared.tiling), prepared.device
    grid = (prepared.data.shape[1], ceil_div(prepared.k, tiling.unit_k))
    rows = _row_order(prepared.n, prepared.layout, place)
    (low, high), (code_shape, scale_shape) = _places(weight.format, place), _shapes(tiling, *grid)
    for expert, units in enumerate(prepared.data):
        scale = weight.scale[expert].to(place).view(_INTEGERS[weight.scale.itemsize])
        scale = scale[rows].repeat_interleave(prepared.group_size // tiling.scale_group, 1)
        codes = _permuted(codes_of(weight.data[expert].to(place)[rows]), code_shape, _CODE_ORDER)
        codes = codes.view(*grid, -1, 4).short()
        halves = ((codes & 7) << low | codes >> 3 << high).sum(3, dtype=torch.int16)
        parts = (halves, _permuted(scale, scale_shape, _SCALE_ORDER).view(*grid, -1))
        units.copy_(torch.cat([part.view(torch.uint8) for part in parts], 2).view(units.shape))


_INTEGERS = {1: torch.uint8, 2: torch.int16}


def _tiling(pack: Pack, kind: str, group_size: int) -> Tiling:
    """Of the layouts that the pack's kernels read, the one that repeats the scales least."""
    stated = {
        Tiling(*(int(kernel.attributes[key]) for key in Tiling._fields))
        for kernel in pack.manifest.kernels
        if kernel.attributes.get("weights") == kind
    }
    fitting = [t for t in stated if t.packing == PACKING and group_size % t.scale_group == 0]
    if not fitting:
        raise ValueError(f"{pack} has no kernel for {kind} in groups of {group_size}")
    return max(fitting)


def _four_bit(name: str) -> FourBit:
    if not isinstance(kind := FORMATS.get(name), FourBit):
        raise ValueError(f"format must be a 4-bit one, not {name!r}")
    return kind


def _unit_bytes(tiling: Tiling, scale_type: torch.dtype) -> int:
    weights = tiling.unit_rows * tiling.unit_k
    return weights // 2 + weights // tiling.scale_group * scale_type.itemsize


def _shapes(tiling: Tiling, down: int, across: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    rows = (down, tiling.unit_rows // 16, 2, 8, across)
    return (*rows, tiling.unit_k // 16, 2, 4, 2), (*rows, tiling.unit_k // tiling.scale_group)


def _places(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(_four_bit(kind).places, dtype=torch.int16, device=device)


def _row_order(n: int, layout: Layout | None, device: torch.device) -> Tensor:
    """The row of the weights for each row of the tiles: `weight_row` of index_math.h."""
    rows = torch.arange(n, device=device)
    if layout is None:
        return rows
    halves = rows.view(-1, 2).T if layout == "interleaved" else rows.view(2, -1)
    return halves.reshape(2, -1, 8).transpose(0, 1).flatten()


def _permuted(matrix: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    rows, columns = torch.Size(shape[:4]).numel(), torch.Size(shape[4:]).numel()
    padded = functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))
    return padded.reshape(shape).permute(order).contiguous()


def _unpermuted(stored: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    spread = stored.reshape([shape[axis] for axis in order]).movedim(
        tuple(range(len(order))), order
    )
    return spread.reshape(torch.Size(shape[:4]).numel(), -1)
