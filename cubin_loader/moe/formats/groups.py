"""What the formats share that have a scale for each group of a row, and are decoded to 16 bits."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from cubin_loader.moe.formats.base import Format


class Groups(Format):
    packed = True
    group: ClassVar[int]  # the codes that share a scale
    larger_groups: ClassVar[bool] = False  # any multiple of `group` will do
    decoding: ClassVar[float] = 1.0  # the work for each weight, against that for one of INT4

    def check(self, weights: Any) -> None:
        (_, n, k), step = weights.shape, self.group
        columns = self.check_scale(weights, n)[1]
        group = k // max(1, columns)
        fits = group > 0 and group % step == 0 if self.larger_groups else group == step
        if not fits or group * columns != k:
            wanted = f"a multiple of {step}" if self.larger_groups else step
            raise ValueError(
                f"scale has {columns} columns for a k of {k}; {self.name} groups are {wanted}"
            )

    def fault_in(self, part: str, values: Tensor) -> str | None:
        """What is wrong with one matrix's `data`, `scale` or `zero_point`, for the kernels."""
        return None

    def groups_of(self, values: Tensor, scheme: str) -> Tensor:
        return torch.unflatten(values, 1, (-1, self.schemes[scheme]))


class PlainScales(Groups):
    """Its scales are of the hidden states' type, for each 32 or more."""

    group = 32
    larger_groups = True
    scale_types = (torch.bfloat16, torch.float16)

    def scale_type_for(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def divided(self, groups: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Rounds the scales for weights of `dtype`. Gives the groups over those, and those."""
        scale = scale.to(dtype if dtype.itemsize == 2 else torch.bfloat16)
        return (groups / scale.float()).nan_to_num(), scale[..., 0]
