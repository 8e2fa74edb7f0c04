"""Integers from 0 to 15, with a zero point and a 16-bit scale for each 32 or more."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.formats.base import largest, scaled
from cubin_loader.moe.formats.four_bit import FourBit, bytes_of, codes_of
from cubin_loader.moe.formats.groups import PlainScales
from cubin_loader.moe.formats.int4 import Int4

_MOST = 15


class Int4Zp(FourBit, PlainScales):
    name = "int4_zp"
    schemes = MappingProxyType({name: 32, "int4_zp_128": 128})
    extras = ("zero_point",)
    places = Int4.places

    def check(self, weights: Any) -> None:
        super().check(weights)
        zeros, shape = weights.zero_point, weights.scale.shape
        arguments.check_tensor("zero_point", zeros, [torch.uint8], shape, weights.device)

    def fault_in(self, part: str, values: Tensor) -> str | None:
        return f"is over {_MOST}" if part == "zero_point" and values.max() > _MOST else None

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(codes_of(data).float(), scale.float())

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        groups = self.groups_of(values, scheme)
        low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
        steps, scale = self.divided(groups, largest(high - low, 2) / _MOST, dtype)
        zeros = (-steps.amin(2, True)).round().clamp(0, _MOST)
        codes = (steps.round() + zeros).clamp(0, _MOST).flatten(1)
        return bytes_of(codes.to(torch.uint8)), scale, zeros[..., 0].to(torch.uint8)
