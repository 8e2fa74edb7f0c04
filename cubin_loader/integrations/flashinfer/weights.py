"""From FlashInfer's stored weights to ours. Its first weight has the up rows before the gate's."""

from typing import NamedTuple

import torch
from torch import Tensor

from cubin_loader import moe
from cubin_loader.integrations.flashinfer import memory, shuffling
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.states import unswizzled

_TWOS_COMPLEMENT = 0x88  # flips both nibbles to the value plus 8


class Stored(NamedTuple):
    """How one projection of all local experts lies."""

    name: str
    experts: int
    k: int
    gated: bool = False
    interleaved: bool = False  # its up and gate rows alternate
    tile: int | None = None  # the epilogue_tile_m that its rows were shuffled for
    blocked: bool = False

    def in_order(self, per_row: Tensor) -> Tensor:
        if not self.interleaved and self.tile is None:
            return per_row
        order = shuffling.row_order(per_row.shape[1], self.tile, self.interleaved).argsort()
        return shuffling.take_rows(per_row, order, 1)

    def rows_of(self, weights: Tensor, bits: int) -> Tensor:
        """As bytes, [experts, n, k * bits / 8]."""
        data = (weights if weights.stride(-1) == 1 else weights.contiguous()).view(torch.uint8)
        width = self.k * bits // 8
        if len(data) != self.experts or data[0].numel() % width:
            raise ValueError(
                f"{self.name} is {list(weights.shape)}, which is not {self.experts} experts with "
                f"rows of {self.k} weights"
            )
        if self.blocked:
            data = data.reshape(
                self.experts, width // shuffling.BLOCK_BYTES, -1, shuffling.BLOCK_BYTES
            )
            data = data.transpose(1, 2)
        return self.in_order(data.reshape(self.experts, -1, width))

    def plain(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        """16-bit or FP8 weights: where they lie if they are not shuffled, and else one copy."""
        if weights.dtype not in (dtype, torch.uint8):
            raise TypeError(f"{self.name} must be {dtype}, not {weights.dtype}")

        def make() -> Tensor:
            return self.rows_of(weights.detach(), 8 * dtype.itemsize).view(dtype)

        if self.blocked or self.interleaved or self.tile:
            return memory.converted(self, [weights], make)
        return make().data

    def four_bit(self, weights: Tensor, scales: Tensor, integer: bool = False) -> moe.Prepared:
        """NVFP4 comes with global scales of one, for the caller to replace."""

        def make() -> moe.Prepared:
            data = self.rows_of(weights, 4)
            bits = scales if integer else scales.contiguous().view(torch.uint8)
            rows = 128 * ceil_div(data.shape[1], 128)
            sizes = {32: "int4"} if integer else {16: "nvfp4", 32: "mxfp4"}
            fitting = [
                g
                for g in sizes
                if bits.numel() == self.experts * rows * 4 * ceil_div(self.k, 4 * g)
            ]
            if not fitting:
                raise ValueError(f"the scales of {self.name}, {list(scales.shape)}, do not fit it")
            linear = unswizzled(bits, self.experts, data.shape[1], self.k // fitting[0])
            scale = self.in_order(linear)
            if integer:
                weight = moe.Quantized.int4(data ^ _TWOS_COMPLEMENT, scale)
            elif sizes[fitting[0]] == "mxfp4":
                weight = moe.Quantized.mxfp4(data, scale)
            else:
                weight = moe.Quantized.nvfp4(
                    data, scale.view(E4M3), data.new_ones(self.experts).float()
                )
            return moe.prepare(weight, "up_first" if self.gated else None)

        return memory.converted(self, [weights, scales], make)
