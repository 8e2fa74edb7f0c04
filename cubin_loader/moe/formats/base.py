"""What a weight format answers on the host."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from cubin_loader.moe import arguments

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
ANY_WEIGHT = ("experts", "rows", "columns")

_SMALLEST = 2.0**-100  # stands in for a largest value of zero


class Format:
    """`name` is also the `weights` attribute of the kernels that read it.

    The defaults are those of 16-bit weights. A `weights` argument is a `Quantized` of this format.
    """

    name: ClassVar[str] = "dense"
    code_type: ClassVar[torch.dtype]
    scale_types: ClassVar[tuple[torch.dtype, ...]]
    schemes: ClassVar[Mapping[str, int]]  # of `quantize`, each with the step that k comes in
    size_step: ClassVar[int] = 8  # of the hidden and intermediate sizes
    bits: ClassVar[int] = 16  # of a code
    extras: ClassVar[tuple[str, ...]] = ()  # the optional tensors that it has
    packed: ClassVar[bool] = False  # `prepare` repacks it; otherwise it is read where it lies
    fp8_tokens: ClassVar[bool] = False  # its kernels may quantize their inputs

    def check(self, weights: Any) -> None:
        """Raises unless the scales fit the codes."""
        raise NotImplementedError

    def decode(self, data: Tensor, scale: Tensor) -> Tensor:
        """One matrix in fp32, without a global scale."""
        raise NotImplementedError

    def dequantize(self, data: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        """The same, less any zero points."""
        values = self.decode(data, scale)
        if zero_point is None:
            return values
        return values - scaled(torch.ones_like(values), zero_point * scale.float())

    def encode(self, values: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """One matrix of `dtype`, given in fp32, as the arguments of this format's constructor."""
        raise NotImplementedError

    def blocks(self, n: int, k: int) -> tuple[int, int]:
        """How many there are down and across, where scales may be for blocks."""
        raise NotImplementedError

    def scale_type_for(self, dtype: torch.dtype) -> torch.dtype | None:
        """What the scales must be for hidden states of this type, if that matters."""
        return None

    def check_scale(self, weights: Any, rows: int | str) -> tuple[int, int]:
        """Gives the rows and columns of one expert's."""
        shape = (weights.shape[0], rows, "columns")
        arguments.check_tensor("scale", weights.scale, self.scale_types, shape, weights.device)
        return weights.scale.shape[1], weights.scale.shape[2]


def largest(values: Tensor, *axes: int) -> Tensor:
    return values.abs().amax(axes, keepdim=True).clamp(min=_SMALLEST)


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def scaled(values: Tensor, scale: Tensor, run: int | None = None) -> Tensor:
    """Each scale serves `run` values along each axis, or else an equal share of them."""
    for axis, (have, need) in enumerate(zip(scale.shape, values.shape, strict=True)):
        if have not in (1, need):
            scale = scale.repeat_interleave(run or need // have, axis).narrow(axis, 0, need)
    return values * scale


def width_of(tensor: object) -> int | None:
    return tensor.shape[-1] if isinstance(tensor, Tensor) and tensor.ndim else None


def viewed(name: str, tensor: Tensor, dtype: torch.dtype, other_name: torch.dtype) -> Tensor:
    """Libraries disagree on which dtype holds these same bytes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype != other_name:
        return tensor
    return (tensor if other_name.itemsize == 1 else tensor.contiguous()).view(dtype)
