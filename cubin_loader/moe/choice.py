"""Chooses the pair of kernels that multiply: grouped GEMMs, or for a few tokens the direct ones."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cubin_loader import Gpu, Kernel, Pack, gpu_of
from cubin_loader.moe import cost, tuned
from cubin_loader.moe.experts import DTYPE_NAMES
from cubin_loader.moe.kernels import Chooser, moe_pack
from cubin_loader.moe.operands import Projection, Shape
from cubin_loader.moe.source import Source
from cubin_loader.moe.structs import Rule
from cubin_loader.moe.workspace import FP8_GROUP
from kernel_manifest import KernelEntry

GEMMS = ("gemm1", "gemm2")

_H100_SMS = 132  # for a stand-in GPU


class Request(NamedTuple):
    """A call without its tensors."""

    pack: Pack | None
    force: tuple[str, ...]
    device: int | Gpu
    shape: Shape
    tokens: int
    top_k: int
    rule: Rule | None  # None if the ids are given
    source: Source
    scale_input: bool
    finalize: bool
    fuse_finalize: bool
    tuned: bool  # whether saved choices count

    @property
    def sms(self) -> int:
        return gpu_of(self.device).multiprocessors or _H100_SMS

    @property
    def share(self) -> float:
        """The chance that a token chooses a given expert."""
        return min(1.0, self.top_k / self.shape.total_experts)

    @property
    def rows(self) -> float:
        """How many go to this rank's experts, on average."""
        return self.tokens * self.share * self.shape.local_experts


def dimensions(shape: Shape, tokens: int, top_k: int) -> dict[str, int]:
    """What a kernel's `requires` and a quirk rule's `when.shape` can name."""
    return {
        "tokens": tokens,
        "top_k": top_k,
        "slots": tokens * top_k,
        "experts": shape.total_experts,
        "hidden": shape.gemm2.channels,
        "intermediate": shape.gemm2.depth,
        "scale_run": min(map(_scale_run, (shape.gemm1, shape.gemm2))),
    }


def needs(shape: Shape, op: str) -> dict[str, Any]:
    """The attributes of the kernels that can read these weights."""
    return {"dtype": DTYPE_NAMES[shape.dtype], **dict(_side(shape, op).needs)}


def choose_pair(request: Request, chooser: Chooser) -> tuple[Kernel, Kernel]:
    shape, sms = request.shape, request.sms
    load = cost.expected_load(request.tokens, request.share, shape.local_experts)
    saved: tuple[str, ...] = ()
    if request.tuned:
        layer, gpu = tuned.layer_key(shape, request.top_k), gpu_of(request.device)
        saved = tuned.preferred(moe_pack(request.pack), gpu, layer, request.tokens)

    def estimate(entry: KernelEntry) -> float:
        return cost.estimate(entry.attributes, _side(shape, entry.op), load, sms)

    def choose(op: str, **more: bool) -> Kernel:
        return chooser.choose(op, estimate, saved, **needs(shape, op), **more)

    if _goes_direct(request, chooser, saved, estimate):
        return choose("gemm1", sorted=False), choose("gemm2", sorted=False)
    first = choose("gemm1", sorted=True, fused_finalize=False)
    # Only a GEMM1 that reads FP8 can also write it.
    tokens = {} if first.attributes["fp8_tokens"] else {"fp8_tokens": False}
    return first, choose("gemm2", sorted=True, fused_finalize=request.fuse_finalize, **tokens)


def _goes_direct(
    request: Request,
    chooser: Chooser,
    saved: tuple[str, ...],
    estimate: Callable[[KernelEntry], float],
) -> bool:
    shape = request.shape
    plain = request.source.encoding == DTYPE_NAMES[shape.dtype]
    if not plain or not request.finalize or request.fuse_finalize:
        return False
    if forced := [entry for entry in chooser.forced if entry.op != "route"]:
        return all(map(is_direct, forced))
    fitting = []
    for op in GEMMS:
        fitting.append(entries := chooser.fitting(op, **needs(shape, op)))
        if not any(map(is_direct, entries)):
            return False
    if timed := [entry for entries in fitting for entry in entries if entry.name in saved]:
        return all(map(is_direct, timed))

    def least(direct: bool) -> float:
        times = ([estimate(e) for e in entries if is_direct(e) == direct] for entries in fitting)
        return sum(min(each, default=math.inf) for each in times)

    return least(True) < least(False) + cost.H100.sort_and_combine


def is_direct(entry: KernelEntry) -> bool:
    return entry.attributes.get("sorted") is False


def _side(shape: Shape, op: str) -> Projection:
    return shape.gemm1 if op == "gemm1" else shape.gemm2


def _scale_run(projection: Projection) -> int:
    """FP8 scales that change along K are shared by this many rows, from the start of each half."""
    _, row, column, shift, half_rows, channel_rows = projection.scale_strides
    if not (row and column):
        return FP8_GROUP
    if not shift:
        return 1
    apart = projection.gated and channel_rows == 1
    return math.gcd(FP8_GROUP, half_rows) if apart else FP8_GROUP // channel_rows
