"""Everything about a call's launches that does not change while its shapes stay the same."""

import math
from functools import lru_cache
from typing import NamedTuple, get_args

import torch

from cubin_loader import Kernel, Pack
from cubin_loader.moe import arguments
from cubin_loader.moe.choice import Request, choose_pair, dimensions, is_direct
from cubin_loader.moe.experts import DTYPE_NAMES
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.operands import SWIZZLE, Projection, tile_sides
from cubin_loader.moe.routing import Routing, Score
from cubin_loader.moe.source import ENCODINGS
from cubin_loader.moe.structs import Combine, Conversion, Problem, Rule, Slots, Sort
from cubin_loader.moe.workspace import FP8_GROUP, Workspace, ceil_div, chunk_tokens, table_capacity
from kernel_manifest import KernelEntry

_PLANS_KEPT = 4096
_WARP = 32
_THREAD_CHANNELS = 8  # in the combine, and in the conversion of the hidden states
_HELPERS_PER_SM = 4  # blocks that convert the hidden states
_COMBINERS_PER_SM = 64  # past this many blocks, each takes more of a token's channels
_DIRECT_BLOCK_STEP = 8
_L2_BYTES = 50 << 20
_MOST_WORK = 1 << 30  # a GEMM numbers its tiles with an int


class Step(NamedTuple):
    kernel: Kernel
    grid: int | tuple[int, int]
    constants: tuple[object, ...]  # its last argument


class Tokens(NamedTuple):
    """Where a GEMM finds its tokens."""

    stride: int
    offset: int
    scales: tuple[int, ...]


class Plan(NamedTuple):
    workspace: Workspace
    rule: Rule | None
    first: Step | None  # route or assign
    gemm1: Step
    gemm2: Step
    row_type: torch.dtype  # of GEMM2's tokens
    token_box: tuple[int, int] | None = None  # if it reads them by TMA
    conversion: Conversion = Conversion()
    scatter: Step | None = None
    combine: Step | None = None
    slots: Slots | None = None  # if the kernels are the direct ones

    @property
    def kernels(self) -> list[Kernel]:
        steps = (self.first, self.scatter, self.gemm1, self.gemm2, self.combine)
        return [step.kernel for step in steps if step]


_SCORES = get_args(Score)


def rule_of(routing: Routing, experts: int, logits_type: int, id_bytes: int) -> Rule:
    return Rule(
        experts,
        routing.groups,
        routing.top_groups,
        1 << (_WARP // routing.groups).bit_length() - 1,
        _SCORES.index(routing.score),
        routing._ranks_by_score,
        routing.normalize,
        routing.scale,
        logits_type,
        0 if routing.bias is None else arguments.FLOATS.index(routing.bias.dtype),
        id_bytes,
    )


@lru_cache(_PLANS_KEPT)
def plan_route(pack: Pack | None, device: int, rule: Rule, tokens: int, top_k: int) -> Step:
    _check_slots(tokens, top_k)
    chooser = Chooser(pack, device, tokens=tokens, top_k=top_k, experts=rule.experts)
    sort = _sort(tokens, top_k)
    return Step(_router(chooser, rule), sort.chunks, sort)


@lru_cache(_PLANS_KEPT)
def plan_layer(request: Request) -> Plan:
    shape, tokens, top_k = request.shape, request.tokens, request.top_k
    _check_slots(tokens, top_k)
    sizes = dimensions(shape, tokens, top_k)
    chooser = Chooser(request.pack, request.device, request.force, **sizes)
    fp8 = ("weights", "fp8") in shape.gemm1.needs
    workspace = Workspace.of(
        tokens, top_k, shape.local_experts, sizes["hidden"], sizes["intermediate"], fp8
    )
    sort = _sort(tokens, top_k)._replace(
        expert_offset=shape.expert_offset,
        local_experts=shape.local_experts,
        slot_weights=workspace.slot_weights,
        slot_rows=workspace.slot_rows,
        row_slots=workspace.row_slots,
        counts=workspace.counts,
    )
    pair = choose_pair(request, chooser)
    lay_out = _direct if is_direct(pair[0].entry) else _grouped
    plan = lay_out(request, chooser, workspace, sort, *pair)
    chooser.finish()
    return plan


def _sort(tokens: int, top_k: int) -> Sort:
    chunk = chunk_tokens(tokens)
    return Sort(tokens, top_k, chunk, ceil_div(tokens, chunk))


def _direct(
    request: Request,
    chooser: Chooser,
    workspace: Workspace,
    sort: Sort,
    kernel1: Kernel,
    kernel2: Kernel,
) -> Plan:
    shape, first = request.shape, None
    slots = Slots(request.tokens, shape.expert_offset, shape.local_experts)
    if request.rule:  # it leaves local ids in the workspace
        first = Step(_router(chooser, request.rule), sort.chunks, sort)
        slots = slots._replace(
            expert_offset=0, ids_offset=sort.slot_rows, weights_offset=sort.slot_weights
        )
    row_bytes = shape.gemm2.depth * shape.dtype.itemsize
    problem1 = _problem(request, shape.gemm1, request.scale_input, request.source.row_bytes)
    problem2 = _problem(request, shape.gemm2, not request.scale_input, row_bytes)
    # Slots and strips mostly come in powers of two, and this many blocks get equal shares of them.
    grid = request.sms - request.sms % _DIRECT_BLOCK_STEP or request.sms
    steps = (Step(kernel1, grid, problem1), Step(kernel2, grid, problem2))
    return Plan(workspace, request.rule, first, *steps, shape.dtype, slots=slots)


def _grouped(
    request: Request,
    chooser: Chooser,
    workspace: Workspace,
    sort: Sort,
    kernel1: Kernel,
    kernel2: Kernel,
) -> Plan:
    shape, tokens, top_k = request.shape, request.tokens, request.top_k
    intermediate = shape.gemm2.depth
    fp8_input, fp8_rows = (kernel.attributes["fp8_tokens"] for kernel in (kernel1, kernel2))
    row_type = torch.uint8 if fp8_rows else shape.dtype
    groups = ceil_div(intermediate, FP8_GROUP)
    conversion, tokens1 = _conversion(
        request, workspace, fp8_input, fp8_rows * tokens * top_k * groups
    )
    tokens2 = Tokens(intermediate * row_type.itemsize, 0, (workspace.row_scales, 1, tokens * top_k))
    gemm1, table1 = _gemm(kernel1, request, workspace, tokens1, fp8_rows)
    gemm2, table2 = _gemm(kernel2, request, workspace, tokens2, False)

    sort = sort._replace(gemm1=table1, gemm2=table2)
    first = _router(chooser, request.rule) if request.rule else chooser.choose("assign")
    scatter = Step(chooser.choose("scatter"), sort.chunks, sort) if sort.chunks > 1 else None

    combines = request.finalize and not request.fuse_finalize
    combine = _combine(request, chooser, workspace) if combines else None

    box = (kernel2.attributes["token_step"], SWIZZLE // row_type.itemsize)
    token_box = box if kernel2.attributes["family"] == "hopper" else None
    work = max(tokens * conversion.hidden, conversion.counter_count)
    wanted = ceil_div(work, first.entry.launch.block[0] * _THREAD_CHANNELS)
    helpers = min(wanted, _HELPERS_PER_SM * request.sms)
    start = Step(first, sort.chunks + helpers, sort)
    return Plan(
        workspace,
        request.rule,
        start,
        gemm1,
        gemm2,
        row_type,
        token_box,
        conversion,
        scatter,
        combine,
    )


def _combine(request: Request, chooser: Chooser, workspace: Workspace) -> Step:
    tokens, hidden = request.tokens, request.shape.gemm2.channels
    kernel = chooser.choose("combine", dtype=DTYPE_NAMES[request.shape.dtype])
    blocks = ceil_div(hidden, kernel.entry.launch.block[0] * _THREAD_CHANNELS)
    blocks = min(blocks, ceil_div(_COMBINERS_PER_SM * request.sms, tokens))
    constants = Combine(
        request.top_k,
        hidden,
        not request.scale_input,
        workspace.expert_rows,
        workspace.slot_rows,
        workspace.slot_weights,
        _stays_in_l2(request),
    )
    return Step(kernel, (tokens, blocks), constants)


def _stays_in_l2(request: Request) -> bool:
    """Whether much of GEMM2's output is still there when the combine reads it."""
    return request.rows * request.shape.gemm2.channels * 2 <= _L2_BYTES


def _conversion(
    request: Request, workspace: Workspace, fp8: bool, counters: int
) -> tuple[Conversion, Tokens]:
    source, hidden = request.source, request.shape.gemm1.depth
    target = "fp8" if fp8 else DTYPE_NAMES[request.shape.dtype]
    if source.encoding == target:
        unchanged = Conversion(counters=workspace.counters, counter_count=counters)
        return unchanged, Tokens(source.row_bytes, 0, (0, *source.scale_strides))
    encodings = map(ENCODINGS.index, (source.encoding, target))
    given = (hidden, source.swizzled_columns, source.row_bytes, *source.scale_strides)
    places = (workspace.expert_rows, workspace.token_scales, workspace.counters)
    scales = (workspace.token_scales, ceil_div(hidden, FP8_GROUP), 1)
    tokens = Tokens(hidden * (1 if fp8 else 2), workspace.expert_rows, scales)
    return Conversion._make((*encodings, *given, *places, counters)), tokens


def _check_slots(tokens: int, top_k: int) -> None:
    if tokens * top_k > arguments.MAX_SLOTS:
        raise ValueError(
            f"{tokens} tokens x top_k {top_k} is over the limit of {arguments.MAX_SLOTS}; "
            "split the batch"
        )


def _router(chooser: Chooser, rule: Rule) -> Kernel:
    needed = ceil_div(rule.experts // rule.groups, rule.group_lanes)

    def spare(entry: KernelEntry) -> float:
        room = int(entry.attributes["experts_per_lane"]) - needed
        return room if room >= 0 else math.inf

    kernel = chooser.choose("route", spare)
    if spare(kernel.entry) == math.inf:
        most = kernel.attributes["experts_per_lane"] * rule.group_lanes
        raise ValueError(
            f"with groups={rule.groups}, {kernel.name} takes {most} experts to a group, and no "
            f"routing kernel takes {rule.experts // rule.groups}; use a power of two for groups"
        )
    return kernel


def _problem(request: Request, side: Projection, scale_rows: bool, token_stride: int) -> Problem:
    return Problem(
        side.channels,
        side.depth,
        request.top_k,
        side.gated,
        side.up_first,
        side.bias_type,
        side.bias_strides,
        side.weight_strides,
        side.scale_strides,
        request.shape.activation,
        scale_rows,
        token_stride,
    )


def _gemm(
    kernel: Kernel, request: Request, workspace: Workspace, tokens: Tokens, requantize: bool
) -> tuple[Step, tuple[int, int, int]]:
    """Returns the step, and the table of tiles that the sort must write for it."""
    shape, attributes = request.shape, kernel.attributes
    first, fused = attributes["gemm"] == 1, attributes["fused_finalize"]
    projection = shape.gemm1 if first else shape.gemm2
    cluster = attributes["cluster_blocks"]
    tile_tokens, block_rows = tile_sides(attributes)
    slots = request.tokens * request.top_k
    capacity = table_capacity(slots, shape.local_experts, tile_tokens)
    work = capacity * ceil_div(projection.channels << projection.gated, block_rows)
    if work > _MOST_WORK:
        raise ValueError(f"{kernel.name} would have over {_MOST_WORK} tiles; split the batch")
    table = workspace.table1 if first else workspace.table2
    to_workspace = not first and request.finalize and not fused
    scale_rows = request.scale_input if first else fused and not request.scale_input
    problem = _problem(request, projection, scale_rows, tokens.stride)._replace(
        stream_weights=first or _stays_in_l2(request),  # or else it slows GEMM2's writes
        table_capacity=capacity,
        token_offset=tokens.offset,
        out_offset=workspace.expert_rows if to_workspace else workspace.unquantized * requantize,
        table=table,
        row_slots=workspace.row_slots,
        slot_weights=workspace.slot_weights,
        token_scales=tokens.scales,
        requantize=(requantize, slots, workspace.row_scales, workspace.counters),
    )
    clusters = min(ceil_div(work, cluster), request.sms * attributes["blocks_per_sm"] // cluster)
    return Step(kernel, clusters * cluster, problem), (table, tile_tokens, capacity)
