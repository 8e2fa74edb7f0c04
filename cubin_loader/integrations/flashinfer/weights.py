"""Describes FlashInfer's stored weights to the layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubin_loader.moe.arguments import aligned
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.foreign import BLOCK_BYTES, Foreign, swizzled_bytes
from cubin_loader.moe.formats.mxfp4 import Mxfp4
from cubin_loader.moe.formats.nvfp4 import Nvfp4
from cubin_loader.moe.formats.table import format_named
from cubin_loader.moe.projections import lies_readably

_CODE_TYPES = {"dense": torch.bfloat16, "fp8": E4M3}


class Stored(NamedTuple):
    """How one projection of all local experts lies."""

    name: str
    format: str  # the layer's name for it, or "fp4" to let the scales tell
    experts: int
    k: int
    shuffle: int = 0
    interleaved: bool = False
    blocked: bool = False

    def of(self, data: object, scale: Tensor | None = None, **factors: Tensor | None) -> Foreign:
        """Weights whose strides the kernels cannot follow are copied, for this call alone."""
        if not isinstance(data, Tensor):
            raise TypeError(f"{self.name} must be a tensor, not {type(data).__name__}")
        if data.dtype not in (wanted := _CODE_TYPES.get(self.format, data.dtype), torch.uint8):
            raise TypeError(f"{self.name} must be {wanted}, not {data.dtype}")
        width = self.k * (Nvfp4 if self.format == "fp4" else format_named(self.format)).bits // 8
        if data.ndim < 2 or len(data) != self.experts or not width or data[0].nbytes % width:
            raise ValueError(
                f"{self.name} is {list(data.shape)}, which is not {self.experts} experts with "
                f"rows of {self.k} weights"
            )
        n, name = data[0].nbytes // width, self.format
        if name not in _CODE_TYPES and scale is not None:
            scale = scale.contiguous()
        if name == "fp4":
            finer = self.experts * swizzled_bytes(Nvfp4(), n, self.k)
            name = Nvfp4.name if scale is None or scale.nbytes == finer else Mxfp4.name
        fields: dict[str, Any] = {key: t if t is None else t.float() for key, t in factors.items()}
        fields |= {"shuffle": self.shuffle, "interleaved": self.interleaved}
        try:
            weights = Foreign(name, data, scale, n=n, k=self.k, blocked=self.blocked, **fields)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        if not lies_readably(weights):
            weights = replace(weights, data=data.contiguous())
        if not lies_readably(weights):
            rows = weights.data.view(torch.uint8)
            rows = rows.view(self.experts, -1, BLOCK_BYTES if self.blocked else width)
            weights = replace(weights, data=aligned(rows))
        return weights


def detached(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None. FlashInfer takes parameters that need a gradient too."""
    return {
        name: tensor.detach() if getattr(tensor, "requires_grad", False) else tensor
        for name, tensor in tensors.items()
        if tensor is not None
    }
