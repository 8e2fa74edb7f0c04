"""Reads a projection that an engine's own loader has cut for a rank, and stacked by expert."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.checkpoint import scales, words
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.formats.weights import Quantized


@dataclass(frozen=True)
class Stacked:
    """`tensors` go by the scheme's endings, and an error puts `prefix` before those.

    What has one value for a matrix is [experts], or [experts, 2] for a gate and an up.
    """

    scheme: Scheme
    tensors: Mapping[str, Tensor]
    prefix: str
    interleaved: bool = False

    def name(self, endings: str | None) -> str | None:
        """The first of `a|b` that it has."""
        return next((each for each in (endings or "").split("|") if each in self.tensors), None)

    def clear_rows(self, real: int, width: int, halves: int) -> None:
        """Zeroes gate_up's padding: each of the `halves` has `width` channels, of which `real`."""
        for name, tensor in self.tensors.items():
            if tensor.ndim == 3 or name == "bias":
                by_row = self._oriented(tensor) if tensor.ndim == 3 else tensor
                _clear(torch.unflatten(by_row, 1, (halves, -1)), 2, real, width)

    def clear_columns(self, real: int, width: int) -> None:
        """The same for down."""
        for tensor in self.tensors.values():
            if tensor.ndim == 3:
                _clear(self._oriented(tensor), 2, real, width)

    def weights(self, dtype: torch.dtype) -> Tensor | Quantized:
        """Codes that need unpacking get it where they lie, so this may be called once."""
        scheme, stored = self.scheme, self.tensors[self.name(self.scheme.data) or self.scheme.data]
        if scheme.format is None:
            return stored
        data = self._codes(stored)
        _, n, width = data.shape
        parts = {"scale": self._scale(n, width * 8 // FORMATS[scheme.format].bits, dtype)}
        if name := self.name(scheme.zero_point):
            zeros = self._oriented(self.tensors[name])
            rows = words.zero_points(scheme, zeros.flatten(0, 1), range(len(data) * n))
            parts["zero_point"] = torch.unflatten(rows, 0, (-1, n))
        if name := self.name(scheme.global_scale):
            overall = self._whole(self.tensors[name])
            overall = overall.reciprocal() if scheme.global_divides else overall
            parts["global_scale"] = self._checked(name, overall)
        if name := self.name(scheme.input_scale):
            parts["input_scale"] = self._checked(name, self.tensors[name], zero=False)
        made: Quantized = getattr(Quantized, scheme.format)(data, **parts)
        return made

    def _codes(self, stored: Tensor) -> Tensor:
        scheme, source = self.scheme, self._oriented(stored)
        n = source.shape[1] * scheme.element[0]
        data = stored.view(FORMATS[scheme.format or ""].code_type).view(len(stored), n, -1)
        if (scheme.transposed or words.is_offset(scheme, stored)) and not stored.is_meta:
            for target, matrix in zip(data, source, strict=True):
                target.copy_(words.codes(scheme, matrix, range(n)))
        return data

    def _scale(self, n: int, k: int, dtype: torch.dtype) -> Tensor:
        scheme, name = self.scheme, self.name(self.scheme.scale) or self.scheme.scale
        scale, (rows, columns) = self.tensors[name], scheme.block
        if scale.ndim < 3:
            return self._checked(name, self._whole(scale))
        scale = self._oriented(scale)
        if wanted := FORMATS[scheme.format or ""].scale_type_for(dtype):
            powers = scale.dtype == torch.uint8
            scale = (scale.view(torch.float8_e8m0fnu).float() if powers else scale).to(wanted)
        if scale.itemsize > 1:  # `prepare` checks the others
            self._checked(name, scale, signed=scheme.signed_scales)
        fp8 = scheme.format == "fp8"
        if rows and rows > 1 and not (fp8 and rows == FP8_GROUP):
            scale = scale.repeat_interleave(rows, 1)[:, :n]
        if fp8 and columns and columns > FP8_GROUP:
            scale = scale.repeat_interleave(columns // FP8_GROUP, 2)[..., : ceil_div(k, FP8_GROUP)]
        return scale.contiguous()

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.scheme.transposed else tensor

    def _whole(self, scale: Tensor) -> Tensor:
        """Gate and up keep their own, unless they were stored as one matrix."""
        return scale[:, 0] if self.interleaved else scale

    def _checked(self, name: str, scale: Tensor, **allowed: bool) -> Tensor:
        if not scale.is_meta:
            scales.check_values(self.prefix + name, scale, **allowed)
        return scale


def _clear(tensor: Tensor, axis: int, real: int, width: int) -> None:
    """An element that serves any real channel stays."""
    size = tensor.shape[axis]
    kept = ceil_div(real * size, width)
    tensor.narrow(axis, kept, size - kept).zero_()
