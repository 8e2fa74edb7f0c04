"""Integers plus 8, with a 16-bit scale for each 32 or more."""

from types import MappingProxyType

import torch
from torch import Tensor

from cubin_loader.moe.formats.base import E4M3, largest, scaled
from cubin_loader.moe.formats.four_bit import FourBit, bytes_of, codes_of
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.groups import PlainScales

_ZERO, _REACH = 8, 7.5
_FP8_GAIN = 512  # E4M3's smallest step is one over this


class Int4(FourBit, PlainScales):
    name = "int4"
    schemes = MappingProxyType({name: 32, "int4_128": 128})
    places = ((0, 4, 8, 12), (3, 7, 11, 15))
    foreign_flips = 0x88  # they are in two's complement
    decoding_in_rows = 1.35

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(codes_of(data).float() - _ZERO, scale.float())

    def as_e4m3(self, data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """One matrix exactly, as W4A8's kernels decode it: codes, and a scale for each 128."""
        values = (codes_of(data).float() - _ZERO) / _FP8_GAIN
        repeats = values.shape[1] // FP8_GROUP // scale.shape[1]
        return values.to(E4M3), scale.float().repeat_interleave(repeats, 1) * _FP8_GAIN

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        groups = self.groups_of(values, scheme)
        steps, scale = self.divided(groups, largest(groups, 2) / _REACH, dtype)
        codes = steps.round().clamp(-_ZERO, _ZERO - 1) + _ZERO
        return bytes_of(codes.flatten(1).to(torch.uint8)), scale
