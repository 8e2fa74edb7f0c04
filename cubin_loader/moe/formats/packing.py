"""Repacks weights in the order in which the kernels' threads read them, and back.

A unit is 64 rows by 64 of k: for each of 128 threads 16 bytes of codes, twice if they are 8-bit,
and then for each four threads their two rows' scales and any zero points. Ragged edges are zeros.
packs/moe/formats/layouts/units.cuh reads it.
"""

from collections.abc import Sequence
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
from cubin_loader.moe.formats.groups import Groups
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
_NIBBLE_ORDER, _BYTE_ORDER = (0, 4, 1, 3, 7, 5, 8, 6, 2), (0, 4, 6, 1, 3, 7, 5, 8, 2)
_SCALE_ORDER = (0, 4, 1, 3, 5, 2)
_ZERO_GROUP = 32  # a zero point is repeated for a larger group


class Tiling(NamedTuple):
    """The attributes in which a kernel states the layout that it reads."""

    packing: int
    unit_rows: int
    unit_k: int
    scale_group: int


@record
@dataclass(frozen=True, eq=False)
class Prepared:
    """Weights as the kernels read them, from `prepare`.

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
        return self._restore(range(len(self.data)), self.global_scale)

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights in fp32, for checks. The layer never does this."""
        overall = None if self.global_scale is None else self.global_scale[expert, None]
        return self._restore([expert], overall).dequantize(0)

    def outline(self) -> Quantized:
        """What `restore` gives, on the meta device."""
        overall = None if self.global_scale is None else self.global_scale.to("meta")
        return self._empty(len(self.data), overall, torch.device("meta"))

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
        if "global_scale" in _kind(self.format).extras:
            shape2 = (self.data.shape[0], "rows")
            overall = self.global_scale
            arguments.check_tensor("global_scale", overall, [torch.float32], shape2, self.device)

    @property
    def unit_bytes(self) -> int:
        return _unit_bytes(self.format, Tiling(*self.tiling), SCALE_TYPES[self.scale_type])

    def _empty(self, experts: int, overall: Tensor | None, device: torch.device) -> Quantized:
        def new(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(experts, self.n, columns, dtype=dtype, device=device)

        kind, groups = _kind(self.format), self.k // self.group_size
        return Quantized(
            self.format,
            new(self.k * kind.bits // 8, kind.code_type),
            new(groups, SCALE_TYPES[self.scale_type]),
            global_scale=overall,
            zero_point=new(groups, torch.uint8) if "zero_point" in kind.extras else None,
        )

    def _restore(self, experts: Sequence[int], overall: Tensor | None) -> Quantized:
        kind, tiling = _kind(self.format), Tiling(*self.tiling)
        plain = self._empty(len(experts), overall, self.device)
        rows = _row_order(self.n, self.layout, self.device).argsort()
        split, grid = _code_bytes(kind, tiling), _grid(self)
        sides = _by_group(plain, tiling)
        widths = [2 * tiling.unit_k // group * side.itemsize for side, group in sides]
        for index, expert in enumerate(experts):
            units = self.data[expert].view(*grid, self.unit_bytes)
            codes = _unpacked_codes(kind, units[..., :split].contiguous(), tiling)
            plain.data[index].view(torch.uint8).copy_(codes[rows, : plain.data.shape[2]])
            quads = torch.split(
                torch.unflatten(units[..., split:], 2, (-1, sum(widths))), widths, 3
            )
            for (side, group), part in zip(sides, quads, strict=True):
                bits = part.contiguous().view(side.dtype)
                bits = _unpermuted(bits, _scale_shape(tiling, grid, group), _SCALE_ORDER)
                side[index] = bits[rows, : self.k // group : self.group_size // group]
        return plain


def prepare(
    weight: Quantized,
    layout: Layout | None,
    *,
    device: torch.device | str | None = None,
    pack: Pack | None = None,
) -> Prepared:
    """Repacks weights, one expert at a time, on `device` or else where they are.

    `layout` says where the gate's rows are, and is None for `down` and for weights with no gate.
    """
    if not isinstance(weight, Quantized) or not FORMATS[weight.format].packed:
        raise TypeError(
            "weight must be a moe.Quantized, and not from `fp8`; those are used as they are"
        )
    arguments.check_choice("layout", layout, (*get_args(Layout), None))
    (experts, n, k), dtype = weight.shape, weight.scale.dtype
    if layout and n % 16:
        raise ValueError(f"weight has {n} rows, and gate and up each need a multiple of 8")
    group_size = k // weight.scale.shape[2]
    tiling = _tiling(moe_pack(pack), weight.format, group_size)
    place = torch.device(device or weight.device)
    lines = ceil_div(k, tiling.unit_k) * _unit_bytes(weight.format, tiling, dtype) // LINE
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
        check_values(weight)
        pack_into(prepared, weight)
    return prepared


def check_values(weight: Quantized) -> None:
    for part in packed_parts(weight.format):
        for expert, values in enumerate(getattr(weight, part)):
            if fault := _kind(weight.format).fault_in(part, values):
                raise ValueError(f"{part} {fault} for expert {expert}")


def packed_parts(name: str) -> tuple[str, ...]:
    """The fields of a `Quantized` that go into the units."""
    return "data", "scale", *{"zero_point"}.intersection(_kind(name).extras)


def pack_into(prepared: Prepared, weight: Quantized) -> None:
    """Writes those parts over the ones of `prepared`, one expert at a time."""
    tiling, place, grid = Tiling(*prepared.tiling), prepared.device, _grid(prepared)
    rows = _row_order(prepared.n, prepared.layout, place)
    for expert, units in enumerate(prepared.data):
        data = weight.data[expert].view(torch.uint8).to(place)[rows]
        quads = []
        for side, group in _by_group(weight, tiling):
            bits = side[expert].to(place)[rows].repeat_interleave(prepared.group_size // group, 1)
            bits = _permuted(bits, _scale_shape(tiling, grid, group), _SCALE_ORDER)
            quads.append(bits.view(*grid, tiling.unit_rows // 2, -1).view(torch.uint8))
        codes = _packed_codes(_kind(weight.format), data, tiling, grid)
        units.copy_(torch.cat([codes, torch.cat(quads, 3).flatten(2)], 2).view(units.shape))


def _by_group(weight: Quantized, tiling: Tiling) -> list[tuple[Tensor, int]]:
    """The scales' bits and any zero points, each with the codes that one serves in a unit."""
    bits = weight.scale.view(torch.int16 if weight.scale.itemsize == 2 else torch.uint8)
    zeros = [] if weight.zero_point is None else [(weight.zero_point, _ZERO_GROUP)]
    return [(bits, tiling.scale_group), *zeros]


def _packed_codes(kind: Groups, data: Tensor, tiling: Tiling, grid: tuple[int, int]) -> Tensor:
    shape = _code_shape(tiling, grid)
    if not isinstance(kind, FourBit):
        return _permuted(data, shape, _BYTE_ORDER).view(*grid, -1)
    codes = _permuted(codes_of(data), shape, _NIBBLE_ORDER).view(*grid, -1, 4).short()
    low, high = codes.new_tensor(kind.places)
    halves: Tensor = ((codes & 7) << low | codes >> 3 << high).sum(3, dtype=torch.int16)
    return halves.view(torch.uint8)


def _unpacked_codes(kind: Groups, units: Tensor, tiling: Tiling) -> Tensor:
    shape = _code_shape(tiling, units.shape[:2])
    if not isinstance(kind, FourBit):
        return _unpermuted(units, shape, _BYTE_ORDER)
    halves = units.view(torch.int16).int()[..., None]
    low, high = halves.new_tensor(kind.places)
    codes = halves >> low & 7 | (halves >> high & 1) << 3
    return bytes_of(_unpermuted(codes, shape, _NIBBLE_ORDER))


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


def _kind(name: str) -> Groups:
    if not isinstance(kind := FORMATS.get(name), Groups):
        raise ValueError(f"format must be one that `prepare` takes, not {name!r}")
    return kind


def _code_bytes(kind: Groups, tiling: Tiling) -> int:
    return tiling.unit_rows * tiling.unit_k * kind.bits // 8


def _unit_bytes(name: str, tiling: Tiling, scale_type: torch.dtype) -> int:
    kind, weights = _kind(name), tiling.unit_rows * tiling.unit_k
    zeros = weights // _ZERO_GROUP * ("zero_point" in kind.extras)
    return _code_bytes(kind, tiling) + weights // tiling.scale_group * scale_type.itemsize + zeros


def _grid(prepared: Prepared) -> tuple[int, int]:
    """The units down and across."""
    return prepared.data.shape[1], ceil_div(prepared.k, Tiling(*prepared.tiling).unit_k)


def _scale_shape(tiling: Tiling, grid: Sequence[int], group: int) -> tuple[int, ...]:
    return grid[0], tiling.unit_rows // 16, 2, 8, grid[1], tiling.unit_k // group


def _code_shape(tiling: Tiling, grid: Sequence[int]) -> tuple[int, ...]:
    return *_scale_shape(tiling, grid, 16), 2, 4, 2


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
