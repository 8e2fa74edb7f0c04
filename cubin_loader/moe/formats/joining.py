"""Appends wide experts to narrower ones, each cut into pieces of their width.

An expert's output is a sum over its intermediate channels, so its pieces' outputs sum to its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe.formats.packing import SCALE_TYPES, Prepared, prepare
from cubin_loader.moe.records import flatten, rebuild

Cut = Callable[[Tensor], Tensor]


def by_rows(pieces: int, halves: int) -> Cut:
    """For gate_up, whose gate and up lie apart if there are two `halves`."""

    def cut(tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or tensor.shape[1] <= halves:
            return tensor.repeat_interleave(pieces, 0)
        split = torch.unflatten(tensor, 1, (halves, pieces, -1))
        return split.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    return cut


def by_columns(pieces: int) -> Cut:
    def cut(tensor: Tensor) -> Tensor:
        if tensor.ndim < 3 or tensor.shape[2] == 1:
            return tensor.repeat_interleave(pieces, 0)
        return torch.unflatten(tensor, 2, (pieces, -1)).movedim(2, 1).flatten(0, 1)

    return cut


def once(pieces: int) -> Cut:
    """For what is added to the output."""
    return lambda tensor: torch.stack([tensor, *[tensor * 0] * (pieces - 1)], 1).flatten(0, 1)


def joined(name: str, routed: Any, shared: Any, cut: Cut) -> Any:
    """Takes two tensors or two records of the same kind."""
    if isinstance(routed, Prepared) and isinstance(shared, Prepared):
        plain = shared.restore()
        plain = replace(plain, scale=plain.scale.to(SCALE_TYPES[routed.scale_type]))
        flat = flatten(plain)
        shared = prepare(rebuild(flat.text, map(cut, flat.tensors)), routed.layout)
        cut = by_columns(1)
    own, other = flatten(routed, name), flatten(shared, name)
    if own.text != other.text:
        raise ValueError(f"the shared experts' {name} is of another kind than the routed experts'")
    parts = []
    for each, first, second in zip(own.names, own.tensors, map(cut, other.tensors), strict=True):
        if (first.shape[1:], first.dtype) != (second.shape[1:], second.dtype):
            raise ValueError(
                f"the shared experts' {each} is {list(second.shape[1:])} {second.dtype} for each "
                f"piece, and the routed experts' is {list(first.shape[1:])} {first.dtype}"
            )
        parts.append(torch.cat([first, second]))
    return rebuild(own.text, iter(parts))
