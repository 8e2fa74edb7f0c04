"""Where a call's scratch arrays lie in its one buffer. No size depends on the kernels chosen."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.experts import Experts, Sizes, format_of
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.routing.launch import MAX_CHUNKS, SORT_WARPS
from kernel_manifest.parameters import round_up

_SMALLEST_TILE = 8
_TABLE_ENTRY = 16
_aligned = partial(round_up, step=256)
UNSORTED_SLOTS = 32  # up to this many may go to kernels that give each slot a row


def table_capacity(rows: int, local_experts: int, tile_tokens: int) -> int:
    """The most token tiles that any routing can give."""
    started = min(local_experts, rows)
    return started + (rows - started) // tile_tokens


class Workspace(NamedTuple):
    """Byte offsets, or the inputs that stand for them. GEMM2's input comes first."""

    expert_rows: Any  # until GEMM2 writes them, what GEMM1 reads or leaves in 16 bits
    slot_weights: Any
    slot_rows: Any
    row_slots: Any
    row_weights: Any
    counts: Any
    table1: Any
    table2: Any
    token_scales: Any
    row_scales: Any
    counters: Any
    size: Any
    fp8_tokens: Any  # the quantized hidden states, at the end of `expert_rows`
    spread_scales: Any  # in their place, a copy for each row: the scales, and then the codes
    spread_tokens: Any
    rows: Any  # how many there is room for

    @classmethod
    def of(cls, tokens: int, top_k: int, sizes: Sizes, fp8: bool, merging: bool = True) -> Self:
        """With `merging`, a token has at most one row for each local expert."""
        _, local, _, hidden, intermediate, shared = sizes
        rows = slots = tokens * (top_k + shared)
        if merging and top_k + shared > local:
            rows = max(tokens * local, min(slots, UNSORTED_SLOTS))
        table = (table_capacity(rows, local, _SMALLEST_TILE) + 1) * _TABLE_ENTRY  # and its end
        converted, codes = _aligned(tokens * hidden), _aligned(rows * hidden)
        spread = codes + _aligned(rows * ceil_div(hidden, FP8_GROUP) * 4)
        lengths = (
            rows * intermediate * 2,
            max(rows * hidden * 2, fp8 * (converted + rows * intermediate * 2), fp8 * spread),
            *(slots * 4, slots * 4, rows * 4, rows * 4),
            min(ceil_div(tokens, SORT_WARPS), MAX_CHUNKS) * local * 4,
            table,
            table,
            fp8 * tokens * ceil_div(hidden, FP8_GROUP) * 4,
            *[fp8 * rows * ceil_div(intermediate, FP8_GROUP) * 4] * 2,
        )
        offsets = list(accumulate(map(_aligned, lengths)))
        end = offsets[1]
        return cls._make([*offsets, end - converted, end - spread, end - codes, rows])


def lora_bytes(rows: int, sizes: Sizes) -> tuple[int, int]:
    """What adapters need after the rest: GEMM1's sums, and its results in 16 bits."""
    results = rows * sizes.intermediate * 2
    return 2 * results, results


def has_fp8_rows(experts: Experts) -> bool:
    return format_of(experts.gate_up).fp8_tokens or experts.fp8_activations
