"""What the 4-bit formats share. Their codes lie two to a byte along k, the even one low."""

from typing import ClassVar

import torch
from torch import Tensor

from cubin_loader.moe.formats.groups import Groups

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 of a code is its sign


class FourBit(Groups):
    code_type = torch.uint8
    bits = 4
    # For each of the four packed codes in 16 bits: where its low three bits lie, and its high bit.
    places: ClassVar[tuple[tuple[int, ...], ...]] = ((6, 0, 3, 10), (15, 9, 13, 14))
    foreign_flips: ClassVar[int] = 0  # the bits of a byte in which foreign codes differ from ours
    decoding_in_rows: ClassVar[float] = 1.5  # its work, against that of prepared weights


def codes_of(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def bytes_of(codes: Tensor) -> Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def from_e2m1(data: Tensor) -> Tensor:
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=data.device)
    return table[codes_of(data).int()]


def to_e2m1(groups: Tensor) -> Tensor:
    values, sizes = groups.flatten(1), groups.new_tensor(E2M1)
    codes = torch.bucketize(values.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True)
    return bytes_of(codes + 8 * (values < 0))
