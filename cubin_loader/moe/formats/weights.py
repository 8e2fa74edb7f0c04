"""Quantized weights, as checkpoints and other libraries lay them out."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.formats.base import ANY_WEIGHT, E4M3, viewed, width_of
from cubin_loader.moe.formats.table import FORMATS, SCHEMES
from cubin_loader.moe.records import record


@record
@dataclass(frozen=True, eq=False)
class Quantized:
    """One projection of all local experts, [experts, n, k]. Make one with a class method.

    A weight is its code less any `zero_point`, times its `scale`, times any `global_scale`. 4-bit
    codes lie two to a byte along k, the even one low.
    """

    format: str
    data: Tensor
    scale: Tensor  # [experts, rows, columns], or for FP8 also [experts, 2]
    _: KW_ONLY
    global_scale: Tensor | None = None  # [experts, 1 or n]
    input_scale: Tensor | None = None
    zero_point: Tensor | None = None  # uint8, one for each scale

    @classmethod
    def fp8(cls, data: Tensor, scale: Tensor, *, input_scale: Tensor | None = None) -> Self:
        """E4M3, with a scale for each expert, half of the rows, row, or block of 128 x 128.

        `scale` is then [experts], [experts, 2], [experts, n], or [experts, n / 128, k / 128]
        rounded up, and is used where it lies: in fp32, 16 bits or E8M0. `input_scale`, [experts],
        makes this GEMM's activation scales static.
        """
        arguments.check_tensor("data", data, [E4M3], ANY_WEIGHT)
        if isinstance(scale, Tensor) and scale.ndim < 3 and scale.shape[1:] != (2,):
            scale = _by_row("scale", scale, data, FORMATS["fp8"].scale_types)[..., None]
        return cls("fp8", data, scale, input_scale=input_scale)

    @classmethod
    def fp8_groups(cls, data: Tensor, scale: Tensor) -> Self:
        """E4M3, with a 16-bit scale for each group of k, which is any multiple of 32.

        For blocks, repeat each scale for its rows. The arithmetic is 16-bit.
        """
        return cls("fp8_groups", data, scale)

    @classmethod
    def mxfp8(cls, data: Tensor, scale: Tensor) -> Self:
        """E4M3, with an E8M0 scale for each 32 of k. It is `fp8_groups`, with those in BF16."""
        scale = viewed("scale", scale, torch.float8_e8m0fnu, torch.uint8)
        arguments.check_tensor("scale", scale, [torch.float8_e8m0fnu], None)
        return cls.fp8_groups(data, scale.float().bfloat16())

    @classmethod
    def nvfp4(cls, data: Tensor, scale: Tensor, global_scale: Tensor) -> Self:
        """E2M1, with an E4M3 scale for each 16 of k, not swizzled.

        `global_scale` multiplies. It is [experts], [experts, n], or [experts, 2] for the two halves
        of the rows.
        """
        data = viewed("data", data, torch.uint8, torch.float4_e2m1fn_x2)
        arguments.check_tensor("data", data, [torch.uint8], ANY_WEIGHT)
        by_row = _by_row("global_scale", global_scale, data, arguments.FLOATS).float()
        return cls("nvfp4", data, viewed("scale", scale, E4M3, torch.uint8), global_scale=by_row)

    @classmethod
    def mxfp4(cls, data: Tensor, scale: Tensor) -> Self:
        """E2M1, with an E8M0 scale for each 32 of k."""
        data = viewed("data", data, torch.uint8, torch.float4_e2m1fn_x2)
        return cls("mxfp4", data, viewed("scale", scale, torch.uint8, torch.float8_e8m0fnu))

    @classmethod
    def int4(cls, data: Tensor, scale: Tensor) -> Self:
        """Values plus 8, in uint8 or int32, with a 16-bit scale for each 32 or 128 of k."""
        return cls("int4", viewed("data", data, torch.uint8, torch.int32), scale)

    @classmethod
    def int4_zp(cls, data: Tensor, scale: Tensor, zero_point: Tensor) -> Self:
        """Codes from 0 to 15, in uint8 or int32, with a 16-bit scale for each group of k.

        A group is any multiple of 32. `zero_point` is uint8, not packed, and of the scales' shape.
        """
        data = viewed("data", data, torch.uint8, torch.int32)
        return cls("int4_zp", data, scale, zero_point=zero_point)

    @classmethod
    def int8(cls, data: Tensor, scale: Tensor) -> Self:
        """Signed, with a 16-bit scale for each row, or for each group of a multiple of 32.

        `scale` is then [experts, n], or [experts, n, groups].
        """
        by_row = isinstance(scale, Tensor) and scale.ndim == 2
        return cls("int8", data, scale[..., None] if by_row else scale)

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, width = self.data.shape
        return experts, n, width * 8 // FORMATS[self.format].bits

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def by_halves(self) -> bool:
        """Whether each half of the rows has its own scales, as both may within one block."""
        n = self.shape[1]
        return (
            self.format == "fp8" and self.scale.shape[1] == 2 and (self.scale.ndim == 2 or n <= 128)
        )

    def by_rows(self) -> Self:
        """With a copy of each half's scales for each of its rows."""
        scale = self.scale.float().reshape(len(self.scale), 2, -1)
        return replace(self, scale=scale.repeat_interleave(self.shape[1] // 2, 1))

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights in fp32, for checks. The layer never does this."""
        if self.by_halves and self.shape[1] > 2:
            return self.by_rows().dequantize(expert)
        zeros = None if self.zero_point is None else self.zero_point[expert]
        values = FORMATS[self.format].dequantize(self.data[expert], self.scale[expert], zeros)
        return values if self.global_scale is None else values * self.global_scale[expert, :, None]

    def __post_init__(self) -> None:
        arguments.check_choice("format", self.format, tuple(FORMATS))
        kind = FORMATS[self.format]
        arguments.check_tensor("data", self.data, [kind.code_type], ANY_WEIGHT)
        kind.check(self)
        for name in ("global_scale", "input_scale", "zero_point"):
            if name not in kind.extras and getattr(self, name) is not None:
                owners = [each.name.upper() for each in FORMATS.values() if name in each.extras]
                raise ValueError(f"{name} belongs to {' and '.join(owners)} alone")


@torch.no_grad()
def quantize(weight: Tensor, scheme: str) -> Quantized:
    """Rounds [experts, n, k] weights to the nearest codes, one expert at a time."""
    arguments.check_choice("scheme", scheme, tuple(SCHEMES))
    arguments.check_tensor("weight", weight, arguments.FLOATS, ("experts", "n", "k"))
    kind = SCHEMES[scheme]
    if not weight.numel() or weight.shape[2] % kind.schemes[scheme]:
        raise ValueError(
            f"weight is {list(weight.shape)}, and {scheme} needs a k that is a multiple of "
            f"{kind.schemes[scheme]}; pad it with zeros"
        )
    wholes: list[Tensor] = []
    for index, expert in enumerate(weight):
        parts = kind.encode(expert.float(), scheme, weight.dtype)
        wholes = wholes or [part.new_empty(len(weight), *part.shape) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[index] = part
    made: Quantized = getattr(Quantized, kind.name)(*wholes)
    return made


def _by_row(name: str, scale: Tensor, data: Tensor, types: Collection[torch.dtype]) -> Tensor:
    """[experts, 1] or [experts, n]."""
    experts, n, _ = data.shape
    if isinstance(scale, Tensor) and scale.ndim == 1:
        scale = scale[:, None]
    width = width_of(scale)
    arguments.check_tensor(name, scale, types, (experts, width if width in (1, 2) else n))
    return scale.repeat_interleave(n // 2, 1) if width == 2 else scale
