"""Checks on single arguments. Every error names the argument."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kernel_manifest.parameters import round_up

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = (torch.bfloat16, torch.float16)  # of the hidden states and the output
TYPE_NAMES = {  # as the pack has them
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
    torch.uint8: "u8",
}

MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_WIDTH = 1 << 17  # hidden or intermediate size
MAX_SLOTS = 1 << 24  # tokens x top_k
_GATHER_REACH = 1 << 36  # bytes from a tensor's start


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str] | None,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a word stands for any extent."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if shape is not None:
        check_shape(name, tensor.shape, shape)
    if device is not None:
        check_device(name, tensor.device, device)


def check_shape(name: str, actual: Sequence[int], shape: Sequence[int | str]) -> None:
    fits = len(actual) == len(shape)
    for extent, wanted in zip(actual, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or extent == wanted)
    if not fits:
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(actual)}")


def check_device(name: str, actual: torch.device, device: torch.device) -> None:
    if actual != device:
        raise ValueError(f"{name} is on {actual}, and the other tensors are on {device}")


def check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_number(name: str, value: object) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if value != value:
        raise ValueError(f"{name} must be a number, not NaN")


def check_no_gradient(*named: tuple[str, Tensor | None]) -> None:
    for name, value in named:
        if value is not None and value.requires_grad:
            raise RuntimeError(
                f"{name} requires a gradient, and this layer is for inference only. Call it "
                "under torch.no_grad() or torch.inference_mode(), or detach the tensor"
            )


def readable_in_place(tensor: Tensor) -> bool:
    """Whether 16-byte loads can read its rows."""
    (*outer, inner), size = tensor.stride(), tensor.element_size()
    if inner != 1 or tensor.data_ptr() % 16 or tensor.is_neg():
        return False
    return within_reach(tensor.shape, [stride * size for stride in outer])


def within_reach(extents: Sequence[int], byte_strides: Sequence[int]) -> bool:
    return all(
        extent == 1 or (stride % 16 == 0 and extent * stride <= _GATHER_REACH)
        for extent, stride in zip(extents, byte_strides, strict=False)
    )


def aligned(tensor: Tensor) -> Tensor:
    """A copy whose rows start at multiples of 16 bytes."""
    *outer, width = tensor.shape
    padded = tensor.new_empty(*outer, round_up(width, 16 // tensor.element_size()))
    return padded[..., :width].copy_(tensor)


def device_index(name: str, tensor: Tensor) -> int:
    if not tensor.is_cuda:
        raise ValueError(
            f"{name} is on {tensor.device}, and the kernels need an NVIDIA GPU. "
            "Move it there, or call moe.reference"
        )
    return tensor.get_device()


def dense(tensor: Tensor | None) -> Tensor | None:
    """The tensor itself if a kernel can read it as a plain array, and else a copy."""
    return None if tensor is None else tensor.contiguous().resolve_neg()
