"""The choices that tuning has saved: one file for each GPU, driver and pack."""

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from cubin_loader import Gpu, ManifestError, Pack
from cubin_loader.files import write_atomically
from cubin_loader.moe.experts import DTYPE_NAMES
from cubin_loader.moe.operands import Shape
from cubin_loader.settings import log
from kernel_manifest import documents
from kernel_manifest.errors import printable
from kernel_manifest.schema import Line, Name, Record, Sha256
from kernel_manifest.source_layout import digest

_BUCKET_STEP = 1.5  # the most that neighbouring buckets differ by, from 2 on


class Choice(Record, frozen=True):
    tokens: Annotated[int, Meta(ge=1)]
    kernels: tuple[Name, ...]  # none if the cost model's own were as fast


class TuningFile(Record, frozen=True):
    schema_version: Literal[1]
    gpu: Line
    driver: Line
    pack: Sha256
    layers: dict[Line, tuple[Choice, ...]]


def buckets(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, and `most` itself."""
    counts = {step << power for power in range(most.bit_length()) for step in (1, 3)}
    return sorted({count for count in counts if count < most} | {most})


def layer_key(shape: Shape, top_k: int) -> str:
    """What the best kernels depend on. The ranks of an even split share it."""
    first = shape.gemm1
    kind = "-".join(str(value) for _, value in first.needs) + "-blocks" * bool(
        first.scale_strides[2]
    )
    sizes = f"{first.depth}x{first.channels}{' gated' * first.gated}"
    return (
        f"{kind} {DTYPE_NAMES[shape.dtype]} {sizes}, "
        f"{shape.local_experts} of {shape.total_experts} experts, top {top_k}"
    )


def preferred(pack: Pack, gpu: Gpu, layer: str, tokens: int) -> tuple[str, ...]:
    """The kernels of the nearest bucket. Far from any, the cost model is left to choose."""
    near = {abs(math.log(c.tokens / tokens)): c.kernels for c in saved(pack, gpu).get(layer, ())}
    return near[min(near)] if near and min(near) < math.log(_BUCKET_STEP) / 2 + 1e-9 else ()


@lru_cache(16)
def saved(pack: Pack, gpu: Gpu) -> dict[str, tuple[Choice, ...]]:
    path, here = _locate(pack, gpu)
    try:
        if not path.exists():
            if other := next(path.parent.glob(f"{_slug(gpu)}_*.json"), None):
                raise ManifestError(f"{other} is for another driver or pack")
            return {}
        file = documents.decode_json(
            documents.read_file(path, "tuning file"), TuningFile, str(path)
        )
        if (file.gpu, file.driver, file.pack) != here:
            raise ManifestError(f"{path} is for another GPU, driver or pack")
    except (ManifestError, OSError) as error:
        log.warning("%s", printable(f"tuning is ignored: {error}. Run `cubin-loader tune` again"))
        return {}
    return file.layers


def save(pack: Pack, gpu: Gpu, layer: str, choices: list[Choice]) -> Path:
    """Other layers' choices stay, and so do this layer's for other buckets."""
    path, here = _locate(pack, gpu)
    saved.cache_clear()  # another process may have added to it
    layers = saved(pack, gpu) if path.exists() else {}
    by_tokens = {choice.tokens: choice for choice in (*layers.get(layer, ()), *choices)}
    layers = layers | {layer: tuple(choice for _, choice in sorted(by_tokens.items()))}
    write_atomically(path, documents.encode(TuningFile(1, *here, layers)))
    saved.cache_clear()
    return path


def _slug(gpu: Gpu) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.name.lower())


def _locate(pack: Pack, gpu: Gpu) -> tuple[Path, tuple[str, str, str]]:
    """The file, and the GPU, driver and pack that it must name."""
    driver, sha256 = str(gpu.driver), digest(pack._catalog.opened.data)
    path = pack._catalog.settings.tuning / f"{_slug(gpu)}_cuda{driver}_{sha256[:16]}.json"
    return path, (gpu.name, driver, sha256)
