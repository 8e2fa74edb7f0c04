"""Hidden states: 16-bit, or already quantized."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor
from torch.nn import functional

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import TYPE_NAMES, ceil_div, readable_in_place
from cubin_loader.moe.formats.base import E4M3, scaled, viewed, width_of
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.table import FORMATS

StatesFormat = Literal["fp8", "mxfp8", "nvfp4"]

GROUPS = {"nvfp4": 16, "mxfp8": 32}  # the channels that share a scale
_SCALE_TYPES = {"fp8": torch.float32, "nvfp4": E4M3, "mxfp8": torch.uint8}


@dataclass(frozen=True, eq=False)
class QuantizedStates:
    """Hidden states that are already quantized, [tokens, hidden]. Make one with a class method.

    `swizzled` scales lie in tiles of 128 tokens by 4 columns, padded, as Blackwell's MMA has them.
    FP8's scale and NVFP4's global one may be None, for 1.
    """

    format: StatesFormat
    data: Tensor
    scale: Tensor | None
    _: KW_ONLY
    global_scale: Tensor | None = None
    swizzled: bool = False

    @classmethod
    def fp8(cls, data: Tensor, scale: Tensor | None) -> Self:
        """E4M3. The fp32 scale is one number, [tokens, 1], or [tokens, hidden / 128] rounded up."""
        arguments.check_tensor("data", data, [E4M3], ("tokens", "hidden"))
        if isinstance(scale, Tensor) and scale.numel() == 1:
            scale = scale.reshape(1, 1).expand(data.shape[0], 1)
        return cls("fp8", data, scale)

    @classmethod
    def mxfp8(cls, data: Tensor, scale: Tensor, *, swizzled: bool = False) -> Self:
        """E4M3, with an E8M0 scale for each 32 channels."""
        scale = viewed("scale", scale, torch.uint8, torch.float8_e8m0fnu)
        return cls("mxfp8", data, scale.reshape(-1) if swizzled else scale, swizzled=swizzled)

    @classmethod
    def nvfp4(
        cls, data: Tensor, scale: Tensor, global_scale: Tensor | None, *, swizzled: bool = False
    ) -> Self:
        """E2M1, with an E4M3 scale for each 16 channels, and one fp32 number that multiplies."""
        data = viewed("data", data, torch.uint8, torch.float4_e2m1fn_x2)
        scale = viewed("scale", scale, E4M3, torch.uint8)
        if isinstance(global_scale, Tensor):
            global_scale = global_scale.reshape(-1)
        scale = scale.reshape(-1) if swizzled else scale
        return cls("nvfp4", data, scale, global_scale=global_scale, swizzled=swizzled)

    @property
    def shape(self) -> tuple[int, int]:
        tokens, width = self.data.shape
        return tokens, 2 * width if self.format == "nvfp4" else width

    def dequantize(self) -> Tensor:
        """In fp32, for checks."""
        scale, (tokens, hidden) = self.scale, self.shape
        if scale is None:
            return self.data.float()
        if self.swizzled:
            scale = unswizzled(scale, 1, tokens, hidden // GROUPS[self.format])[0]
        if self.format == "mxfp8":
            values = scaled(self.data.float(), scale.view(torch.float8_e8m0fnu).float())
        else:
            values = FORMATS[self.format].decode(self.data, scale)
        return values if self.global_scale is None else values * self.global_scale

    @property
    def padded_columns(self) -> int:
        return 4 * ceil_div(self.shape[1], 4 * GROUPS[self.format])

    def __post_init__(self) -> None:
        arguments.check_choice("format", self.format, get_args(StatesFormat))
        arguments.check_choice("swizzled", self.swizzled, (False, self.format != "fp8"))
        code_type = torch.uint8 if self.format == "nvfp4" else E4M3
        arguments.check_tensor("data", self.data, [code_type], ("tokens", "hidden"))
        (tokens, hidden), device = self.shape, self.data.device
        if self.format == "fp8":
            shape = [tokens, 1 if width_of(self.scale) == 1 else ceil_div(hidden, FP8_GROUP)]
        elif hidden % GROUPS[self.format]:
            raise ValueError(f"data has {hidden} channels, not a multiple of {GROUPS[self.format]}")
        elif self.swizzled:
            shape = [128 * ceil_div(tokens, 128) * self.padded_columns]
        else:
            shape = [tokens, hidden // GROUPS[self.format]]
        if self.scale is not None or self.format != "fp8":
            arguments.check_tensor("scale", self.scale, [_SCALE_TYPES[self.format]], shape, device)
        if self.global_scale is not None:
            if self.format != "nvfp4":
                raise ValueError("global_scale belongs to NVFP4 alone")
            arguments.check_tensor("global_scale", self.global_scale, [torch.float32], (1,), device)


States = Tensor | QuantizedStates


def swizzled(scales: Tensor) -> Tensor:
    """Each matrix in padded tiles of 128 rows by 4 columns, all in one dimension."""
    rows, columns = scales.shape[-2:]
    padded = functional.pad(scales, (0, -columns % 4, 0, -rows % 128))
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def unswizzled(scales: Tensor, matrices: int, rows: int, columns: int) -> Tensor:
    """[matrices, rows, columns], from padded tiles of 128 rows by 4 columns."""
    tiles = scales.reshape(matrices, -1, ceil_div(columns, 4), 32, 4, 4).permute(0, 1, 4, 3, 2, 5)
    return tiles.flatten(4).flatten(1, 3)[:, :rows, :columns]


class Source(NamedTuple):
    """What the kernels need to know of the hidden states."""

    encoding: str
    row_bytes: int
    scale_strides: tuple[int, ...] = (0, 0)
    swizzled_columns: int = 0


def source_of(states: States) -> Source:
    if isinstance(states, Tensor):
        return Source(TYPE_NAMES[states.dtype], states.stride(0) * states.element_size())
    if states.swizzled:
        return Source(states.format, states.data.stride(0), (0, 0), states.padded_columns)
    if states.scale is None:
        return Source(states.format, states.data.stride(0))
    token, column = states.scale.stride()
    return Source(
        states.format, states.data.stride(0), (token, column * (states.scale.shape[1] > 1))
    )


def is_readable(states: States) -> bool:
    """Whether the kernels can read them where they are."""
    if isinstance(states, Tensor):
        return readable_in_place(states)
    scale = states.scale
    return (
        readable_in_place(states.data)
        and not any(t is not None and t.is_neg() for t in (scale, states.global_scale))
        and not (states.swizzled and scale is not None and scale.stride(0) != 1)
    )


def readable(states: States) -> States:
    """The states themselves, or else a copy that the kernels can read."""
    if is_readable(states):
        return states
    if isinstance(states, Tensor):
        return arguments.aligned(states)
    scale, whole = states.scale, torch.contiguous_format
    scale = None if scale is None else scale.clone(memory_format=whole)
    overall = None if states.global_scale is None else states.global_scale.resolve_neg()
    return dataclasses.replace(
        states, data=arguments.aligned(states.data), scale=scale, global_scale=overall
    )
