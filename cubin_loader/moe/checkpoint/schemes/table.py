"""Every known `quant_method`."""

from collections.abc import Iterator
from contextlib import contextmanager

from cubin_loader.moe.checkpoint.files import CheckpointError, no_kernel
from cubin_loader.moe.checkpoint.schemes.base import Scheme, Settings, Writer
from cubin_loader.moe.checkpoint.schemes.compressed_tensors import CompressedTensors
from cubin_loader.moe.checkpoint.schemes.fp8 import Fp8, W4aFp8
from cubin_loader.moe.checkpoint.schemes.gptq import AutoRound, Awq, Gptq
from cubin_loader.moe.checkpoint.schemes.modelopt import ModelOpt
from cubin_loader.moe.checkpoint.schemes.mxfp4 import Mxfp4

WRITERS: tuple[type[Writer], ...] = (
    Fp8,
    CompressedTensors,
    ModelOpt,
    Mxfp4,
    Gptq,
    AutoRound,
    Awq,
    W4aFp8,
)

# AutoRound's, under whichever `quant_method` it writes.
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")


class Quantization:
    """The scheme of each of a checkpoint's projections."""

    def __init__(self, settings: Settings | None, expert_dtype: str | None) -> None:
        self._writer: Writer | None = None
        if not settings:
            return
        known = {method: writer for writer in WRITERS for method in writer.methods}
        with _well_formed():
            method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
            if method not in known:
                raise CheckpointError(f"quant_method is {method!r}; known are {', '.join(known)}")
            if rotation := next(filter(settings.get, _ROTATIONS), None):
                raise no_kernel(f"the checkpoint has a {rotation}", "transforms at run time")
            self._writer = known[method]({"expert_dtype": expert_dtype, **settings})

    def singles_out(self, module: str) -> bool:
        with _well_formed():
            return self._writer is not None and self._writer.singles_out(module)

    def scheme(self, module: str) -> Scheme:
        if self._writer is None or self._writer.leaves_out(module):
            return Scheme()
        with _well_formed():
            return self._writer.scheme(module)


@contextmanager
def _well_formed() -> Iterator[None]:
    """The settings are any JSON, and each writer reads them as it would have written them."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"the quantization settings are not as their quant_method writes them ({error!r})"
        ) from error
