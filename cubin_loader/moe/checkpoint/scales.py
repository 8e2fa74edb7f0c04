"""Finds scales that no quantizer writes."""

import torch
from torch import Tensor

from cubin_loader.moe.checkpoint.files import CheckpointError
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.formats.table import FORMATS

_MIX = 0.3  # how far from a half the share of negative scales may be


def check_values(name: str, scale: Tensor, *, signed: bool = False, zero: bool = True) -> None:
    values = scale.float()
    if not values.isfinite().all():
        raise _damaged(name, "that is NaN or infinite")
    if not signed and (values < 0).any():
        raise _damaged(name, "that is negative")
    if not zero and not values.all():
        raise _damaged(name, "of zero")


def check_weight_scale(
    name: str, scheme: Scheme, data: Tensor, scale: Tensor, zero_point: Tensor | None
) -> None:
    """`scale` is as `Format.decode` takes it."""
    kind = FORMATS[scheme.format or ""]
    if scale.dtype == torch.uint8:  # a power of two, which has no zero and no sign
        check_values(name, scale.view(torch.float8_e8m0fnu))
        return
    # AutoRound gives each scale the sign that puts the largest weight at the lowest code. It also
    # writes under other names, and is then known by its even mix of signs.
    mixed = kind.name.startswith("int") and abs((scale < 0).float().mean() - 0.5) < _MIX
    check_values(name, scale, signed=scheme.signed_scales or bool(mixed))
    zeros = scale.float() == 0
    if zeros.any() and kind.dequantize(data, zeros.float(), zero_point).any():
        raise _damaged(name, "of zero, beside codes that are not")


def check_global_scale(name: str, overall: Tensor, data: Tensor, scale: Tensor) -> None:
    check_values(name, overall)
    if not overall.all() and FORMATS["nvfp4"].decode(data, scale).any():
        raise _damaged(name, "of zero, beside codes that are not")


def _damaged(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{name} has a scale {what}. Download the checkpoint or quantize it again"
    )
