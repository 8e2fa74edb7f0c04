"""E4M3, with a 16-bit scale for each 32 or more of a row: MXFP8, and FP8 in small blocks."""

from types import MappingProxyType

import torch
from torch import Tensor

from cubin_loader.moe.formats.base import E4M3, E4M3_MAX, largest, scaled, to_e4m3
from cubin_loader.moe.formats.groups import PlainScales

_NAN = 0x7F  # in a code's low seven bits
_SCALE_LIMIT = 256  # the kernels fold a power of two into each scale


class Fp8Groups(PlainScales):
    name = "fp8_groups"
    code_type = E4M3
    bits = 8
    schemes = MappingProxyType({name: 32, "mxfp8": 32})
    decoding = 1.25

    def fault_in(self, part: str, values: Tensor) -> str | None:
        if part == "data":
            return "has a NaN" if (values.view(torch.uint8) & _NAN).max() == _NAN else None
        return None if values.abs().max() < _SCALE_LIMIT else f"is not below {_SCALE_LIMIT}"

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(data.float(), scale.float())

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        groups = self.groups_of(values, scheme)
        scale = largest(groups, 2) / E4M3_MAX
        scale = scale.log2().ceil().exp2() if scheme == "mxfp8" else scale
        steps, scale = self.divided(groups, scale, dtype)
        return to_e4m3(steps.flatten(1)), scale
