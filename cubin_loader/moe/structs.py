"""The structs that packs/moe/pack.toml declares, in field order."""

from typing import NamedTuple

NO_TABLE = (0, 0, 0)


class Rule(NamedTuple):
    experts: int
    groups: int
    top_groups: int
    group_lanes: int
    score: int
    rank_by_score: bool
    normalize: bool
    scale: float
    logits_type: int
    bias_type: int
    id_bytes: int


class Sort(NamedTuple):
    tokens: int
    top_k: int
    chunk_tokens: int
    chunks: int
    expert_offset: int = 0
    local_experts: int = 0
    slot_weights: int = 0
    slot_rows: int = 0
    row_slots: int = 0
    counts: int = 0
    gemm1: tuple[int, int, int] = NO_TABLE
    gemm2: tuple[int, int, int] = NO_TABLE


class Conversion(NamedTuple):
    """What the first kernel does beside the sort: Input in packs/moe/routing/input.cuh."""

    source: int = 0
    target: int = 0
    hidden: int = 0  # 0 if GEMM1 reads the hidden states as they are
    swizzled_columns: int = 0
    row_bytes: int = 0
    scale_row_stride: int = 0
    scale_column_stride: int = 0
    converted: int = 0
    converted_scales: int = 0
    counters: int = 0
    counter_count: int = 0


class Problem(NamedTuple):
    channels: int
    depth: int
    top_k: int
    gated: bool
    up_first: bool
    bias_type: int
    bias_strides: tuple[int, ...]
    weight_strides: tuple[int, ...]
    weight_scales: tuple[int, ...]
    activation: tuple[float, ...]
    scale_rows: bool
    token_stride: int
    # The direct kernels need none of the rest.
    stream_weights: bool = False
    table_capacity: int = 0
    token_offset: int = 0
    out_offset: int = 0
    table: int = 0
    row_slots: int = 0
    slot_weights: int = 0
    token_scales: tuple[int, ...] = (0, 0, 0)
    requantize: tuple[int, ...] = (False, 0, 0, 0)


class Slots(NamedTuple):
    tokens: int
    expert_offset: int
    local_experts: int
    id_bytes: int = 4
    weights_type: int = 0
    ids_offset: int = 0
    weights_offset: int = 0


class Combine(NamedTuple):
    top_k: int
    hidden: int
    weighted: bool
    expert_rows: int
    slot_rows: int
    slot_weights: int
    discard: bool
