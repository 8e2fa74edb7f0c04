"""The ways in which a caller names a GPU."""

import re
from typing import TYPE_CHECKING, TypeAlias

from cubin_loader.runtime import driver
from kernel_manifest.targets import Gpu

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "int | str | torch.device | Gpu | None"


def index_of(device: Device) -> int:
    """None and "cuda" are the current GPU."""
    if isinstance(device, int):
        return device
    found = re.fullmatch(r"cuda(?::([0-9]+))?", "cuda" if device is None else str(device))
    if not found:
        raise TypeError(
            "device takes a GPU's index, a CUDA torch.device or, to choose and fetch only, a Gpu "
            f"such as Gpu('9.0'); not {device!r}"
        )
    return int(found[1]) if found[1] else driver.current_device()


def gpu_of(device: Device = None) -> Gpu:
    """Describes a GPU, by default the current one."""
    return device if isinstance(device, Gpu) else driver.describe(index_of(device))
