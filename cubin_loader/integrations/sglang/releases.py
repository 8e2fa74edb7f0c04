"""The releases of SGLang that the plugin serves, and all that it must know of their differences."""

from typing import Any

TESTED = ("0.5.17", "1.0.1")  # the first is the last that runs on torch 2.11


def newer(owner: object, name: str) -> Any:
    """An attribute that 0.5.17 lacks, or sets only sometimes. There, it behaves as if None."""
    return getattr(owner, name, None)


def restores_weights(loader: type) -> bool:
    """Whether an update from disk tells the quantization methods before it loads."""
    return hasattr(loader, "restore_weights_before_loading")
