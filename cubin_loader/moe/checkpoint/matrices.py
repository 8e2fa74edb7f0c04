"""Reads one rank's part of a projection, one expert at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.checkpoint.files import CheckpointError, Tensors
from cubin_loader.moe.checkpoint.schemes import Scheme
from cubin_loader.moe.formats.base import E4M3

Parts = dict[str, Tensor]


class Matrix(NamedTuple):
    """One expert's stored [n, k] matrix, and the part of it that is wanted."""

    name: Callable[[str], str]  # of the tensor with this ending
    expert: tuple[int, int] | None  # its index and the count, if a tensor holds all experts
    n: int
    k: int
    rows: range
    columns: range
    transposed: bool = False


def read_projection(
    tensors: Tensors,
    scheme: Scheme,
    experts: Sequence[Sequence[Matrix]],
    dtype: torch.dtype,
    device: torch.device | str,
) -> Parts:
    """Each expert's matrices go one below the other. The keys are the fields of `Quantized`."""
    wholes: Parts = {}
    for index, matrices in enumerate(experts):
        pieces = [_read(tensors, scheme, m, dtype, len(matrices) > 1) for m in matrices]
        for key in pieces[0]:
            part = torch.cat([piece[key] for piece in pieces])
            part = part.max() if key == "input_scale" else part
            if key not in wholes:
                wholes[key] = part.new_empty((len(experts), *part.shape), device=device)
            wholes[key][index] = part
    return wholes


def _read(tensors: Tensors, scheme: Scheme, m: Matrix, dtype: torch.dtype, joined: bool) -> Parts:
    name = m.name(scheme.data)
    data = _slice(tensors, m, name, (1, scheme.per_element))
    wanted = {1: [E4M3], 2: [torch.uint8], 8: [torch.int32]}[scheme.per_element]
    if data.dtype not in (wanted if scheme.format else arguments.FLOATS):
        raise CheckpointError(
            f"{name} is {data.dtype}, and the configuration says that it is "
            f"{scheme.format or 'not quantized'}"
        )
    if scheme.format is None:
        return {"data": data.to(dtype)}
    scale, step = _slice(tensors, m, m.name(scheme.scale), scheme.block), scheme.block[0] or m.n
    if m.rows.start % step or (joined and (len(m.rows) % step or scheme.block[0] is None)):
        # Blocks would straddle the joint or the cut, so each row gets its own scales.
        scale = scale[torch.tensor(m.rows) // step - m.rows.start // step]
    # FP8's kernels are fastest with scales in fp32, and these are ours to convert.
    parts = {"data": data, "scale": scale.float() if scheme.format == "fp8" else scale}
    if scheme.global_scale:
        overall = _slice(tensors, m, m.name(scheme.global_scale), (None, None)).float()[0]
        overall = 1 / overall if scheme.global_divides else overall
        parts["global_scale"] = overall.expand(len(m.rows) if joined else 1)
    if scheme.input_scale:
        parts["input_scale"] = _slice(tensors, m, m.name(scheme.input_scale), (None, None)).float()
    return parts


def _slice(tensors: Tensors, m: Matrix, name: str, block: tuple[int | None, int | None]) -> Tensor:
    """The wanted part of a tensor that has one element for each `block` of the matrix."""
    if block[1] and (
        m.columns.start % block[1] or (m.columns.stop % block[1] and m.columns.stop < m.k)
    ):
        raise CheckpointError(
            f"{name} has blocks of {block[1]} columns, which a rank's share of {len(m.columns)} "
            "would cut; use another tp_size"
        )
    steps = (block[0] or m.n, block[1] or m.k)
    shape = [ceil_div(size, step) for size, step in zip((m.n, m.k), steps, strict=True)]
    index = [
        slice(part.start // step, ceil_div(part.stop, step))
        for part, step in zip((m.rows, m.columns), steps, strict=True)
    ]
    lead, count = ((m.expert[0],), [m.expert[1]]) if m.expert else ((), [])
    if m.transposed:
        return tensors.read(name, [*count, *shape[::-1]], *lead, *index[::-1]).T
    stored = tensors.shape(name)[len(count) :]
    if stored == shape or math.prod(stored) != math.prod(shape) or stored == shape[::-1]:
        return tensors.read(name, [*count, *shape], *lead, *index)
    # Writers add, drop and split axes. One that keeps the rows can still be read by rows.
    if stored[:1] == shape[:1]:
        return tensors.read(name, [*count, *stored], *lead, index[0]).reshape(-1, shape[1])[
            :, index[1]
        ]
    return tensors.read(name, [*count, *stored], *lead).reshape(shape)[tuple(index)]
