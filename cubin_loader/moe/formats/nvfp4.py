"""E2M1, with an E4M3 scale for each 16, and a global one for each expert or row."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.formats.base import E4M3, E4M3_MAX, largest, scaled, to_e4m3, width_of
from cubin_loader.moe.formats.four_bit import E2M1, FourBit, from_e2m1, to_e2m1

_E4M3_NAN = 0x7F  # and all that is greater is negative


class Nvfp4(FourBit):
    name = "nvfp4"
    group = 16
    scale_types = (E4M3,)
    schemes = MappingProxyType({name: group})
    extras = ("global_scale",)

    def check(self, weights: Any) -> None:
        super().check(weights)
        (experts, n, _), overall = weights.shape, weights.global_scale
        shape = (experts, 1 if width_of(overall) == 1 else n)
        arguments.check_tensor("global_scale", overall, [torch.float32], shape, weights.device)

    def fault_in(self, part: str, values: Tensor) -> str | None:
        faulty = part == "scale" and values.view(torch.uint8).max() >= _E4M3_NAN
        return "has a negative or NaN value" if faulty else None

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(from_e2m1(data), scale.float())

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        groups = self.groups_of(values, scheme)
        needed = largest(groups, 2) / E2M1[-1]
        global_scale = needed.amax() / E4M3_MAX
        scale = to_e4m3(needed / global_scale)
        codes = to_e2m1((groups / (scale.float() * global_scale)).nan_to_num())
        return codes, scale[..., 0], global_scale
