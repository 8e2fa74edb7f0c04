"""Reads one rank's part of a projection, one expert at a time.

On the meta device, only headers are read, and all that they can show is checked.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.checkpoint import scales, words
from cubin_loader.moe.checkpoint.files import CheckpointError, Tensors, no_kernel
from cubin_loader.moe.checkpoint.schemes.base import (
    CHANNELS,
    LEFT_OUT,
    WHOLE,
    Block,
    Scheme,
    reordered,
)
from cubin_loader.moe.checkpoint.shares import size_step
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.groups import Groups
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.formats.weights import Quantized

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_STORED_SCALES = {  # the others' are floats
    "fp8": (*arguments.FLOATS, *_E8M0),
    "fp8_groups": (*arguments.FLOATS, *_E8M0),
    "nvfp4": (E4M3, torch.uint8),
    "mxfp4": _E8M0,
}
_NIBBLES = 8  # in a word

Grain = tuple[int, int]  # the rows and columns that a scale serves in the result


class Matrix(NamedTuple):
    """One expert's stored [n, k] matrix, and the part of it that is wanted."""

    module: str
    expert: tuple[int, int] | None  # its index and the count, if a tensor holds all experts
    n: int
    k: int
    rows: range
    columns: range
    transposed: bool = False


class Reader:
    """Each expert's matrices go one below the other, and zeros pad each to `size`."""

    def __init__(
        self,
        tensors: Tensors,
        experts: Sequence[Sequence[Matrix]],
        size: tuple[int, int],
        dtype: torch.dtype,
    ) -> None:
        self._tensors, self._experts, self._dtype = tensors, experts, dtype
        self._height, self._width = size
        self._n = self._height * len(experts[0])

    def weights(
        self, scheme: Scheme, device: torch.device, advance: Callable[[], object] = lambda: None
    ) -> Tensor | Quantized:
        """`advance` is called after each expert."""
        grain = self._scale_rows(scheme), self._scale_columns(scheme)
        wholes = self._allocate(scheme, grain, device)
        # Reading a slice can map the whole matrix, so the files are let go before that adds up.
        first = self._experts[0][0]
        batch = ceil_div(len(self._experts) * self._height * self._width, 2 * first.n * first.k)
        for index, matrices in enumerate(self._experts):
            for place, m in enumerate(matrices):
                m = m._replace(transposed=m.transposed or scheme.transposed)
                wanted = device.type != "meta" and bool(m.rows and m.columns)
                parts = self._check(scheme, m)
                for key, part in self._read(scheme, m, parts, grain).items() if wanted else ():
                    whole, top = wholes[key][index], place * self._height
                    if key == "input_scale":  # gate and up share their input
                        whole.copy_(whole.cpu().maximum(part) if place else part)
                    elif key == "global_scale":
                        whole[top : top + self._height] = part
                    else:
                        top //= grain[0] if key == "scale" else 1
                        whole[top : top + len(part), : part.shape[1]] = part
            advance()
            if device.type != "meta" and (len(self._experts) - 1 - index) % batch == 0:
                self._tensors.close()
        if scheme.format is None:
            return wholes["data"]
        made: Quantized = getattr(Quantized, scheme.format)(**wholes)
        return made

    def bias(self, device: torch.device, *, required: bool) -> Tensor | None:
        first = self._tensors.find(self._experts[0][0].module, "bias")
        if not required and first not in self._tensors.names:
            return None
        whole = torch.zeros(len(self._experts), self._n, dtype=self._tensors.dtype(first))
        for index, matrices in enumerate(self._experts):
            for place, m in enumerate(matrices):
                name = self._tensors.find(m.module, "bias")
                self._tensors.check_shape(name, [*(m.expert or ())[1:], m.n])
                if device.type != "meta" and m.rows:
                    part = self._tensors.read(name, *(m.expert or ())[:1])
                    top = place * self._height
                    whole[index, top : top + len(m.rows)] = part[m.rows.start : m.rows.stop]
        return whole.to(device)

    def _scale_rows(self, scheme: Scheme) -> int:
        """The rows that a scale serves in the result: one, if blocks straddle a joint or a cut."""
        matrices, rows = self._experts[0], scheme.block[0]
        joined = len(matrices) > 1
        if scheme.format != "fp8":
            return 1
        if rows is None:
            return 1 if joined else self._n
        if rows != FP8_GROUP:
            return 1
        # A fused up half starts where the gate's ends, on every rank.
        starts = [self._height, matrices[0].n // 2 * (matrices[0].module == matrices[-1].module)]
        return 1 if joined and any(start % rows for start in starts) else rows

    def _scale_columns(self, scheme: Scheme) -> int:
        """The columns that a scale serves in the result. Only FP8 may end in part of a block."""
        if (columns := scheme.block[1]) is None:
            return self._width
        if scheme.format == "fp8":
            return FP8_GROUP
        wanted, step = self._experts[0][0].columns, size_step(scheme)
        ends = (ceil_div(end, step) * step for end in (wanted.start, wanted.stop))
        return math.gcd(columns, self._width, *ends)

    def _allocate(self, scheme: Scheme, grain: Grain, device: torch.device) -> dict[str, Tensor]:
        def new(value: int, dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.full((len(self._experts), *shape), value, dtype=dtype, device=device)

        if scheme.format is None:
            return {"data": new(0, self._dtype, self._n, self._width)}
        kind = FORMATS[scheme.format]
        grid = ceil_div(self._n, grain[0]), ceil_div(self._width, grain[1])
        # FP8's kernels are fastest with scales in fp32, and these are ours to convert.
        scale_type = kind.scale_type_for(self._dtype) or kind.scale_types[0]
        scale_type = torch.float32 if scheme.format == "fp8" else scale_type
        width = self._width * kind.bits // 8
        wholes = {
            "data": new(0, kind.code_type, self._n, width),
            # INT4's code 0 is not zero, so 4-bit padding has scales of zero.
            "scale": new(int(not kind.packed), scale_type, *grid),
        }
        if scheme.zero_point:
            wholes["zero_point"] = new(0, torch.uint8, *grid)
        if scheme.global_scale:
            rows = self._n if len(self._experts[0]) > 1 else 1
            wholes["global_scale"] = new(1, torch.float32, rows)
        if scheme.input_scale:
            wholes["input_scale"] = new(1, torch.float32)
        return wholes

    def _check(self, scheme: Scheme, m: Matrix) -> dict[str, "_Part"]:
        tensors, name = self._tensors, self._tensors.find(m.module, scheme.data)
        dtype = tensors.dtype(name)
        if dtype not in scheme.data_types:
            raise CheckpointError(
                f"{name} is {dtype}, and the configuration says that it is "
                f"{scheme.format or 'not quantized'}. See its {', '.join(LEFT_OUT)}"
            )
        if (smoothing := tensors.find(m.module, "pre_quant_scale")) in tensors.names:
            raise no_kernel(f"{smoothing} smooths one projection's input", "that")
        parts = {"data": _Part(tensors, m, name, scheme.element)}
        for key in ("scale", "global_scale", "input_scale") if scheme.format else ():
            if endings := getattr(scheme, key):
                name, own = tensors.find(m.module, endings), key == "scale"
                parts[key] = _Part(tensors, m, name, scheme.block if own else WHOLE)
                types = _STORED_SCALES.get(scheme.format or "") if own else None
                if (dtype := tensors.dtype(name)) not in (types or arguments.FLOATS):
                    raise CheckpointError(f"{name} is {dtype}, which no scale of {scheme} is")
        if scheme.zero_point:
            name = tensors.find(m.module, scheme.zero_point)
            if (dtype := tensors.dtype(name)) != torch.int32:
                raise CheckpointError(f"{name} is {dtype}, and packed zero points are torch.int32")
            parts["zero_point"] = _Part(tensors, m, name, (_NIBBLES, scheme.block[1]))
        return parts

    def _read(
        self, scheme: Scheme, m: Matrix, parts: dict[str, "_Part"], grain: Grain
    ) -> dict[str, Tensor]:
        read = {key: part.read() for key, part in parts.items()}
        if scheme.format is None:
            return read
        self._check_order(scheme, m)
        unpacked = (scheme.format, scheme.per_element) == ("int4", 1)
        if unpacked and not torch.equal(read["data"], read["data"].clamp(-8, 7)):
            raise CheckpointError(f"{parts['data'].name} has a value that INT4 cannot hold")
        kind, name, scale = FORMATS[scheme.format], parts["scale"].name, read["scale"]
        data = read["data"] = words.codes(scheme, read["data"], m.rows)
        zeros = words.zero_points(scheme, read["zero_point"], m.rows) if scheme.zero_point else None
        if kind.code_type == E4M3:
            scale = (scale.view(_E8M0[1]) if scale.dtype in _E8M0 else scale).float()
        elif scale.itemsize == 1:
            scale = scale.view(kind.scale_types[0])
        for axis, part in enumerate((m.rows, m.columns)):
            if (stored := scheme.block[axis] or (m.n, m.k)[axis]) != grain[axis]:
                places = torch.tensor(part[:: grain[axis]]) // stored - part.start // stored
                scale = scale.index_select(axis, places)
                zeros = None if zeros is None else zeros.index_select(axis, places)
        scales.check_weight_scale(name, scheme, data, scale, zeros)
        if (wanted := kind.scale_type_for(self._dtype)) and wanted != scale.dtype:
            scales.check_values(f"{name}, as {wanted},", scale.to(wanted), signed=True)
        for key, values in (("data", data), ("scale", scale.to(wanted or scale.dtype))):
            if isinstance(kind, Groups) and (fault := kind.fault_in(key, values)):
                raise CheckpointError(f"{parts[key].name} {fault}, so the kernels cannot read it")
        read |= {"scale": scale} | ({} if zeros is None else {"zero_point": zeros})
        if scheme.global_scale:
            name, overall = parts["global_scale"].name, read["global_scale"].float().reshape(())
            scales.check_values(name, overall, zero=not scheme.global_divides)
            read["global_scale"] = overall = 1 / overall if scheme.global_divides else overall
            scales.check_global_scale(name, overall, data, scale)
        if scheme.input_scale:
            read["input_scale"] = read["input_scale"].float().reshape(())
            scales.check_values(parts["input_scale"].name, read["input_scale"], zero=False)
        return read

    def _check_order(self, scheme: Scheme, m: Matrix) -> None:
        name = scheme.group_index and self._tensors.find(m.module, scheme.group_index)
        if name and name in self._tensors.names:
            groups = self._tensors.read(name, *(m.expert or ())[:1]).long()
            if not torch.equal(groups, torch.arange(m.k) // (scheme.block[1] or m.k)):
                raise reordered(f"{name} is not in order")


class _Part:
    """The wanted part of a tensor that has one element for each `block` of the matrix."""

    def __init__(self, tensors: Tensors, m: Matrix, name: str, block: Block) -> None:
        self.name, self._tensors, self._transposed = name, tensors, m.transposed
        steps = (block[0] or m.n, block[1] or m.k)
        shape = [ceil_div(size, step) for size, step in zip((m.n, m.k), steps, strict=True)]
        index = [
            slice(part.start // step, ceil_div(part.stop, step))
            for part, step in zip((m.rows, m.columns), steps, strict=True)
        ]
        order = -1 if m.transposed else 1
        self._shape, self._index = shape[::order], index[::order]
        stored = tensors.shape(name)
        # One number may serve all experts.
        expert = () if block == WHOLE and math.prod(stored) == 1 else m.expert or ()
        self._lead, self._stored = expert[:1], stored[len(expert[1:]) :]
        # ModelOpt's scales by channel are one for each expert, where the experts are fused.
        self._repeated = block == CHANNELS and bool(expert) and not self._stored
        whole = self._repeated or math.prod(self._stored) == math.prod(shape)
        tensors.check_shape(name, [*expert[1:], *(self._stored if whole else self._shape)])
        # Writers add, drop, split and flatten axes. But rows of another length mean something else.
        rows = accumulate(self._stored, operator.mul, initial=1)
        if len(self._stored) > 1 and self._shape[0] not in rows:
            raise CheckpointError(
                f"{name} is {stored}, and config.json implies {[*expert[1:], *self._shape]}. It "
                "is grouped along the wrong axis; quantize the model in another scheme"
            )

    def read(self) -> Tensor:
        (rows, columns), shape = self._index, self._shape
        if self._repeated:
            part = self._tensors.read(self.name, *self._lead).expand(shape)[rows, columns]
        elif self._stored == shape:
            part = self._tensors.read(self.name, *self._lead, rows, columns)
        elif self._stored[:1] == shape[:1]:
            part = self._tensors.read(self.name, *self._lead, rows)
            part = part.reshape(-1, shape[1])[:, columns]
        else:
            part = self._tensors.read(self.name, *self._lead).reshape(shape)[rows, columns]
        return part.T if self._transposed else part
