"""Signed bytes, with a 16-bit scale for each 32 or more."""

from types import MappingProxyType

import torch
from torch import Tensor

from cubin_loader.moe.formats.base import largest, scaled
from cubin_loader.moe.formats.groups import PlainScales

_MOST = 127


class Int8(PlainScales):
    name = "int8"
    code_type = torch.int8
    bits = 8
    schemes = MappingProxyType({name: 32, "int8_128": 128, "int8_channel": 32})
    decoding = 1.25

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(data.float(), scale.float())

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        groups = values[:, None] if scheme == "int8_channel" else self.groups_of(values, scheme)
        steps, scale = self.divided(groups, largest(groups, 2) / _MOST, dtype)
        return steps.round().clamp(-_MOST - 1, _MOST).flatten(1).to(torch.int8), scale
