"""E4M3, with a scale for each expert, half, row or block."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.base import E4M3, E4M3_MAX, Format, largest, scaled, to_e4m3

FP8_GROUP = 128  # the side of a block, and the channels of a token that share a scale


class Fp8(Format):
    name = "fp8"
    code_type = E4M3
    bits = 8
    scale_types = (*arguments.FLOATS, torch.float8_e8m0fnu)
    schemes = MappingProxyType({"fp8_block": 1, "fp8_channel": 1, "fp8_tensor": 1})
    size_step = 16
    extras = ("input_scale",)
    fp8_tokens = True

    def check(self, weights: Any) -> None:
        (experts, n, k), scale = weights.shape, weights.scale
        blocks = rows, columns = self.blocks(n, k)
        if getattr(scale, "ndim", 0) == 2:
            arguments.check_tensor("scale", scale, self.scale_types, (experts, 2), weights.device)
        else:
            rows, columns = self.check_scale(weights, "rows")
        if (rows not in (1, n, blocks[0]) and not weights.by_halves) or columns not in (
            1,
            blocks[1],
        ):
            raise ValueError(
                f"scale is {list(weights.scale.shape)}, and blocks of 128 x 128 need "
                f"{[experts, *blocks]}"
            )
        if (static := weights.input_scale) is not None:
            arguments.check_tensor(
                "input_scale", static, arguments.FLOATS, [experts], weights.device
            )

    def blocks(self, n: int, k: int) -> tuple[int, int]:
        return ceil_div(n, FP8_GROUP), ceil_div(k, FP8_GROUP)

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        return scaled(data.float(), scale.float(), FP8_GROUP)

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if scheme != "fp8_block":
            scale = largest(values, 1) if scheme == "fp8_channel" else largest(values, 0, 1)
            return to_e4m3(values / (scale := scale / E4M3_MAX)), scale
        padded, (n, k) = _padded(values, FP8_GROUP), values.shape
        blocks = padded.view(len(padded) // FP8_GROUP, FP8_GROUP, -1, FP8_GROUP)
        scale = largest(blocks, 1, 3) / E4M3_MAX
        return to_e4m3(blocks / scale).view(padded.shape)[:n, :k], scale[:, 0, :, 0]


def quantize_groups(x: Tensor, fixed_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Rows as E4M3, with a scale for each 128 channels, bit for bit as the kernels make them."""
    groups = torch.unflatten(_padded(x.float(), 1), 1, (-1, FP8_GROUP))
    scale = largest(groups, 2) * (1 / E4M3_MAX)
    scale = scale if fixed_scale is None else fixed_scale.float().expand_as(scale)
    return to_e4m3(groups * scale.reciprocal()).flatten(1)[:, : x.shape[1]], scale[..., 0]


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The same with one scale for each row, as for W4A8."""
    scale = largest(x.float(), 1) * (1 / E4M3_MAX)
    return to_e4m3(x.float() * scale.reciprocal()), scale


def _padded(matrix: Tensor, row_step: int) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % FP8_GROUP, 0, -len(matrix) % row_step))
