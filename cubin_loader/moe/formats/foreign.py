"""Weights as FlashInfer's and TensorRT-LLM's kernels take them. Ours read them where they lie."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.base import E4M3, Format
from cubin_loader.moe.formats.four_bit import FourBit
from cubin_loader.moe.formats.states import unswizzled
from cubin_loader.moe.formats.table import format_named
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.records import record

BLOCK_BYTES = 128  # of k, in blocked weights
HAND = 8  # a shuffle deals rows out to hands of this many
FACTORS = ("unit", "multiplier", "divisor")

_F32 = (torch.float32,)


@record
@dataclass(frozen=True, eq=False)
class Foreign:
    """One projection of all local experts. It holds its tensors as they were given, not views.

    A weight is its code times its scales, its `unit` and its `multiplier`, over its `divisor`. Each
    of those three has one value for each expert, and the last two may have one for all. The layer's
    bias for it lies in the order of its stored rows, and that, beta and the limit count in `unit`.
    """

    format: str  # "dense" is BF16
    data: Tensor  # the bytes of [experts, n, k], or if blocked of [experts, blocks, n, 128 bytes]
    # FP8's: [experts], [experts, n] by stored row, or for blocks of 128 x 128; None is 1. Those of
    # 4-bit weights are by stored row too, and swizzled.
    scale: Tensor | None = None
    _: KW_ONLY
    n: int
    k: int
    shuffle: int = 0  # each 16 or 32 rows are dealt out
    interleaved: bool = False  # before that, the rows of the two halves alternate
    blocked: bool = False
    global_scale: Tensor | None = None  # FP4's, [experts]
    unit: Tensor | None = None
    multiplier: Tensor | None = None
    divisor: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.data.shape[0], self.n, self.k

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def kind(self) -> Format:
        return format_named(self.format)

    @property
    def row_bytes(self) -> int:
        return self.k * self.kind.bits // 8

    @property
    def strides(self) -> tuple[int, int, int] | None:
        """In bytes, to the next expert, row and block. None if no strides describe the data."""
        data, size = self.data, self.data.itemsize
        if not self.blocked and data.shape[1:] == (self.n, self.row_bytes // size):
            return (data.stride(0) * size, data.stride(1) * size, 0)
        if not data[0].is_contiguous():
            return None
        within = (BLOCK_BYTES, self.n * BLOCK_BYTES) if self.blocked else (self.row_bytes, 0)
        return data.stride(0) * size, *within

    def in_order(self, per_row: Tensor) -> Tensor:
        """A copy of [experts, stored rows, ...], with the halves apart and nothing shuffled."""
        return take_rows(per_row, row_order(self.n, self.shuffle, self.interleaved).argsort(), 1)

    def converted(self) -> Tensor | Quantized:
        """A copy in a checkpoint's layout, with the factors in its scales."""
        plain, factor = self._plain(slice(None)), self._factor()
        if isinstance(plain, Tensor):
            return plain
        if plain.format == "fp8":
            return Quantized.fp8(plain.data, plain.scale * factor[:, None, None])
        if plain.global_scale is not None:
            return Quantized.nvfp4(plain.data, plain.scale, factor)
        if (factor != 1).any():
            raise ValueError(
                f"{self.format} in our own layout has no global scale, so its scalars must be 1; "
                "leave these weights as they are"
            )
        return plain

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights in fp32, for checks. The layer never does this."""
        plain = self._plain(slice(expert, expert + 1))
        values = plain[0].float() if isinstance(plain, Tensor) else plain.dequantize(0)
        return values * self._factor()[expert]

    def __post_init__(self) -> None:
        experts, device, step = len(self.data), self.device, self.shuffle or 1
        if self.data[0].nbytes != self.n * self.row_bytes or self.k * self.kind.bits % 8:
            raise ValueError(f"it is {list(self.data.shape)}, not {self.n} rows of {self.k}")
        arguments.check_choice("shuffle", self.shuffle, (32,) if self.interleaved else (0, 16, 32))
        if self.n % step:
            raise ValueError(f"shuffled weights need a multiple of {step} rows, not {self.n}")
        if self.blocked and self.row_bytes % BLOCK_BYTES:
            raise ValueError(f"rows of {self.row_bytes} bytes are not whole blocks of 128")
        self._check_scale()
        for name in (*FACTORS, "global_scale"):
            if (tensor := getattr(self, name)) is not None:
                if self.format in ("dense", "int4"):
                    raise ValueError(f"{self.format} weights take no {name}")
                for_all = name in FACTORS[1:] and tensor.numel() == 1
                arguments.check_tensor(name, tensor, _F32, None if for_all else [experts], device)

    def _check_scale(self) -> None:
        experts, kind, scale = len(self.data), self.kind, self.scale
        if isinstance(kind, FourBit):
            if scale is None or scale.nbytes != experts * swizzled_bytes(kind, self.n, self.k):
                raise ValueError(f"its scales do not fit {self.n} rows of {self.k}")
            if self.format == "int4":
                arguments.check_tensor("scale", scale, [torch.bfloat16], None)
            arguments.check_device("scale", scale.device, self.device)
        elif scale is not None:
            shapes = (
                [experts],
                [experts, 1 if scale.shape[-1:] == (1,) else self.n],
                [experts, *kind.blocks(self.n, self.k)],
            )
            shape = shapes[min(max(scale.ndim, 1), 3) - 1]
            arguments.check_tensor("scale", scale, kind.scale_types, shape, self.device)

    def _factor(self) -> Tensor:
        factor = torch.ones(len(self.data), device=self.device)
        for part in (self.global_scale, self.unit, self.multiplier):
            factor = factor if part is None else factor * part.flatten()
        return factor if self.divisor is None else factor / self.divisor.flatten()

    def _plain(self, which: slice) -> Tensor | Quantized:
        """Without the factors."""
        kind, data = self.kind, self.data[which].contiguous().view(torch.uint8)
        if self.blocked:
            data = data.view(len(data), -1, self.n, BLOCK_BYTES).transpose(1, 2)
        data, one = self.in_order(data.reshape(len(data), self.n, -1)), self._factor()[which] ** 0
        if self.format == "dense":
            return data.view(torch.bfloat16)
        if not isinstance(kind, FourBit):
            scale = one if self.scale is None else self.scale[which].float()
            scale = self.in_order(scale) if scale.shape[1:] == (self.n,) else scale
            return Quantized.fp8(data.view(E4M3), scale)
        assert self.scale is not None
        tiles = self.scale.reshape(len(self.data), -1)[which].view(kind.scale_types[0])
        scale = self.in_order(unswizzled(tiles, len(data), self.n, self.k // kind.group))
        overall = one[:, None] if "global_scale" in kind.extras else None
        return Quantized(self.format, data ^ kind.foreign_flips, scale, global_scale=overall)


def padded_columns(kind: FourBit, k: int) -> int:
    return 4 * ceil_div(k, 4 * kind.group)


def swizzled_bytes(kind: FourBit, n: int, k: int) -> int:
    """Of one expert's scales."""
    return 128 * ceil_div(n, 128) * padded_columns(kind, k) * kind.scale_types[0].itemsize


def row_order(rows: int, shuffle: int, interleaved: bool) -> Tensor:
    """For each stored row, the plain row that it holds."""
    order = torch.arange(rows)
    if interleaved:
        order = order.view(2, -1).T.flatten()
    if rows % (shuffle or 1):
        raise ValueError(f"shuffled weights need a multiple of {shuffle} rows, not {rows}")
    return order.view(-1, HAND, shuffle // HAND).mT.flatten() if shuffle else order


def take_rows(tensor: Tensor, order: Tensor, axis: int = 0) -> Tensor:
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return bits.index_select(axis, order.to(tensor.device)).view(tensor.dtype)
