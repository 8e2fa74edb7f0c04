"""E2M1, with an E8M0 scale for each 32."""

from types import MappingProxyType

import torch
from torch import Tensor

from cubin_loader.moe.formats.base import largest, scaled
from cubin_loader.moe.formats.four_bit import E2M1, FourBit, from_e2m1, to_e2m1

_BIAS = 127
_LARGEST_POWER = 8  # the kernels fold a power of two into each scale


class Mxfp4(FourBit):
    name = "mxfp4"
    group = 32
    scale_types = (torch.uint8,)
    schemes = MappingProxyType({name: group})

    def fault_in(self, part: str, values: Tensor) -> str | None:
        too_large = part == "scale" and values.max() > _BIAS + _LARGEST_POWER
        return f"is over the limit of 2^{_LARGEST_POWER}" if too_large else None

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(from_e2m1(data), scale.view(torch.float8_e8m0fnu).float())

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        groups = self.groups_of(values, scheme)
        exponent = (largest(groups, 2) / E2M1[-1]).log2().ceil()
        return to_e2m1(groups / exponent.exp2()), (exponent[..., 0] + _BIAS).to(torch.uint8)
