"""The layer's keys and sizes among the loader's saved choices."""

import math
from collections.abc import Mapping
from itertools import pairwise

from cubin_loader import Gpu, Pack
from cubin_loader.moe.kernels import EARLIER
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.tuning import Choices

_BUCKET_STEP = 1.5  # the most that neighbouring buckets differ by, from 2 on
_REACH = math.sqrt(_BUCKET_STEP) + 1e-9  # of a bucket, on either side


def buckets(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, and `most` itself."""
    counts = {step << power for power in range(most.bit_length()) for step in (1, 3)}
    return sorted({count for count in counts if count < most} | {most})


def choices_of(pack: Pack, gpu: Gpu) -> Choices:
    choices = pack.choices(gpu)
    choices.predecessors = tuple(EARLIER.values())
    return choices


def layer_key(request: Request) -> str:
    """What the best kernels depend on. The ranks of an even split share it."""
    first, sizes = request.gemm1, request.sizes
    kind = "-".join(map(str, first.needs.values())) + "-blocks" * bool(first.scales.get("column"))
    kind += "-fp8" * request.call.experts.fp8_activations
    return (
        f"{kind} {request.dtype} {first.depth}x{first.channels}{' gated' * first.gated}, "
        f"{sizes.local} of {sizes.total} experts, top {request.top_k}"
    )


def preferred(saved: Mapping[int, tuple[str, ...]], tokens: int) -> tuple[str, ...]:
    """The kernels of the nearest bucket. Far from any, the cost model is left to choose."""
    near = {abs(math.log(size / tokens)): kernels for size, kernels in saved.items()}
    return near[min(near)] if near and min(near) < math.log(_REACH) else ()


def edges(saved: Mapping[int, object]) -> list[int]:
    """The counts next to which `preferred` can change."""
    middles = [math.isqrt(below * above) for below, above in pairwise(sorted(saved))]
    return middles + [int(size * factor) for size in saved for factor in (_REACH, 1 / _REACH)]
