"""Sorts the slots by expert, runs two grouped GEMMs on the rows, and sums each token's rows."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from cubin_loader import Input, Kernel, TensorMap, View
from cubin_loader.moe.arguments import TYPE_NAMES, ceil_div
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.pipelines import cost
from cubin_loader.moe.pipelines.base import Pipeline
from cubin_loader.moe.pipelines.rates import Rates
from cubin_loader.moe.pipelines.request import OUT, OWN, SCRATCH, Request
from cubin_loader.moe.pipelines.workspace import Workspace, table_capacity
from cubin_loader.moe.projections import SWIZZLE, is_on_rows, is_w4a8, tile_sides
from cubin_loader.moe.routing.launch import SORT_WARPS, chunks_of
from kernel_manifest import KernelEntry

_THREAD_CHANNELS = 8  # in the combine, and in the conversion of the hidden states
_HELPERS_PER_SM = 4  # blocks that convert the hidden states
_COMBINERS_PER_SM = 64  # past this many blocks, each takes more of a token's channels
_MOST_WORK = 1 << 30  # a GEMM numbers its tiles with an int


class Numbers(NamedTuple):
    tokens: Any
    chunk_tokens: Any
    chunks: Any
    counters: Any
    first_grid: Any
    capacity1: Any  # of each GEMM's table of tiles
    grid1: Any
    capacity2: Any
    grid2: Any
    combiners: Any  # for each token
    stays_in_l2: Any  # whether much of GEMM2's output is still there when the combine reads it
    free_rows: Any  # that GEMM2 may compute before GEMM1 ends


class _Tiles(NamedTuple):
    """What a GEMM's grid depends on."""

    name: str
    tokens: int
    columns: int  # for each tile of tokens
    cluster: int
    most_clusters: int


class Grouped(Pipeline):
    marks: ClassVar = {"sorted": True}
    own_numbers = len(Numbers._fields)
    arrives_sorted: ClassVar[bool] = False  # with gaps, which only GEMM1's table knows of
    estimate = staticmethod(cost.routed)

    @staticmethod
    def overhead(rates: Rates) -> float:
        return rates.sort_and_combine

    @classmethod
    def objection(cls, request: Request, entry: KernelEntry) -> str:
        """Results that are quantized later would lie where the tokens' copies do."""
        if is_on_rows(entry.attributes) and not (request.gemm1.gated or cls.arrives_sorted):
            return "takes only gated experts, unless their rows are dispatched; force another"
        return ""

    @staticmethod
    def needs(request: Request, first: KernelEntry | None) -> dict[str, Any]:
        if first is None:
            return {"fused_finalize": False}
        # For FP8 weights, only a GEMM1 that reads FP8 can also write it.
        free = first.attributes["fp8_tokens"] or request.call.experts.fp8_activations
        tokens = {} if free else {"fp8_tokens": False}
        return {"fused_finalize": bool(request.call.fuse_finalize), **tokens}

    @staticmethod
    def regime(tokens: int) -> bool:
        """Whether the sort takes several blocks, and so needs the scatter."""
        return tokens > SORT_WARPS

    def numbers(self, tokens: int, workspace: Workspace) -> Numbers:
        request, sizes, sms = self.request, self.request.sizes, self.request.sms
        each, chunks = chunks_of(tokens)
        counters = self._row_counters * workspace.rows
        work = max(tokens * sizes.hidden * self._converts, counters)
        helpers = min(ceil_div(work, self._first_channels), _HELPERS_PER_SM * sms)
        tables: list[int] = []
        for name, tile_tokens, columns, cluster, most in self._tiles:
            capacity = table_capacity(workspace.rows, sizes.local, tile_tokens)
            if capacity * columns > _MOST_WORK:
                raise ValueError(f"{name} would have over {_MOST_WORK} tiles; split the batch")
            tables += capacity, min(ceil_div(capacity * columns, cluster), most) * cluster
        combiners = min(self._most_combiners, ceil_div(_COMBINERS_PER_SM * sms, tokens))
        stays = tokens * request.share * sizes.local * sizes.hidden * 2 <= request.card.l2_bytes
        start = (tokens, each, chunks, counters, chunks + helpers)
        return Numbers._make((*start, *tables, combiners, stays, self._free_rows(workspace)))

    def _free_rows(self, workspace: Workspace) -> int:
        """Their results must overwrite nothing that GEMM1 needs, which the caller's `out` might."""
        if self._fills_rows or not self._combined:
            return 0
        if not (self._spreads or self._converts):
            return int(workspace.rows)
        tokens = workspace.spread_scales if self._spreads else workspace.fp8_tokens
        return int(tokens - workspace.expert_rows) // (2 * self.request.sizes.hidden)

    def launches(
        self, chooser: Chooser, workspace: Workspace, numbers: list[Input], tokens: int
    ) -> list[list[Any]]:
        request, call, n = self.request, self.request.call, Numbers(*numbers)
        first = self.first_kernel(chooser)
        sort, target = self._set_up(first, workspace, n)
        steps = [self.start(first, sort, n.first_grid, self._conversion(workspace, n, target))]
        if self.regime(tokens):
            scatter = chooser.kernel(chooser.choose("scatter"))
            steps.append(self.bind(scatter, SCRATCH, sort, grid=n.chunks))
        if self._spreads:
            spread = chooser.kernel(chooser.choose("spread"))
            given = self._input(target, workspace.spread_tokens, workspace.spread_scales, {...: 0})
            steps.append(self.bind(spread, SCRATCH, sort, workspace.rows, *given, grid=n.tokens))
        steps += self._first_half(chooser, workspace, n, target)
        second = self._second_gemm(workspace, n)
        if call.fuse_finalize:  # the zeros come only now, since the output may be the hidden states
            return [steps, [second]]
        if not call.finalize:
            return [[*steps, second]]
        own = (OWN.x, request.source.row_bytes) if call.experts.identity_experts else ()
        op = "combine_identity" if own else "combine"
        combine = chooser.kernel(chooser.choose(op, dtype=request.dtype))
        self._most_combiners = ceil_div(request.sizes.hidden, _channels_of(combine))
        shape = {
            "top_k": request.token_slots,
            "hidden": request.sizes.hidden,
            "weighted": not call.scale_input,
            "expert_rows": workspace.expert_rows,
            "slot_rows": workspace.slot_rows,
            "slot_weights": workspace.slot_weights,
            "discard": n.stays_in_l2,
        }
        last = self.bind(combine, SCRATCH, OUT, shape, *own, grid=(n.tokens, n.combiners))
        return [[*steps, second, last]]

    def _set_up(self, first: Kernel, workspace: Workspace, n: Numbers) -> tuple[Any, str]:
        """Keeps what `numbers` needs. Gives the sort's fields, and the encoding for GEMM1."""
        request = self.request
        self._fp8_rows = _reads_groups(self.gemm2)
        counted = self._fp8_rows and not _quantizes_at_once(self.gemm1, request.gemm1.gated)
        self._row_counters = counted * ceil_div(request.sizes.intermediate, FP8_GROUP)
        self._tiles = [self._tiles_of(kernel) for kernel in (self.gemm1, self.gemm2)]
        sort = self.sort(workspace, n.tokens, n.chunk_tokens, n.chunks) | {
            "gemm1": (workspace.table1, self._tiles[0].tokens, n.capacity1),
            "gemm2": (workspace.table2, self._tiles[1].tokens, n.capacity2),
        }
        target = "fp8" if _reads_groups(self.gemm1) else request.dtype
        self._spreads = is_on_rows(self.gemm1.attributes) and not self.arrives_sorted
        self._converts = request.source.encoding != target and not self._spreads
        self._combined = request.call.finalize and not request.call.fuse_finalize
        self._fills_rows = counted or (self._converts and target != "fp8")  # `expert_rows`
        self._first_channels, self._most_combiners = _channels_of(first), 0
        return sort, target

    def _tiles_of(self, kernel: Kernel) -> _Tiles:
        attributes, side = kernel.attributes, self.request.side(kernel.entry.op)
        (tokens, rows), cluster = tile_sides(attributes), attributes["cluster_blocks"]
        most = self.request.resident_blocks(kernel) // cluster
        return _Tiles(
            kernel.name, tokens, ceil_div(side.channels << side.gated, rows), cluster, most
        )

    def _conversion(self, workspace: Workspace, n: Numbers, target: str) -> Sequence[object]:
        """What the first kernel's spare blocks do: packs/moe/routing/input.cuh."""
        fields: dict[Any, object] = {"counters": workspace.counters, "counter_count": n.counters}
        if not self._converts:
            return {...: 0}, fields | {...: 0}
        return self._input(target, _converted(workspace, target), workspace.token_scales, fields)

    def _input(
        self, target: str, converted: Input, scales: Input, fields: dict[Any, object]
    ) -> Sequence[object]:
        source, static = self.request.source, self.request.gemm1.input_scale
        return (OWN.x, OWN.x_scale, OWN.x_global_scale, static), fields | {
            "source": source.encoding,
            "target": target,
            "hidden": self.request.sizes.hidden,
            "swizzled_columns": source.swizzled_columns,
            "row_bytes": source.row_bytes,
            "scale_row_stride": source.scale_strides[0],
            "scale_column_stride": source.scale_strides[1],
            "converted": converted,
            "converted_scales": scales,
            "input_scale_type": "f32" if static is None else TYPE_NAMES[static.dtype],
        }

    def _first_half(
        self, chooser: Chooser, workspace: Workspace, n: Numbers, target: str
    ) -> list[Any]:
        """GEMM1, and around it the kernels that quantize rows for W4A8."""
        request, source, hidden = self.request, self.request.source, self.request.sizes.hidden
        problem = _sorted_rows(workspace, workspace.table1, n.capacity1) | {
            "scale_rows": bool(request.call.scale_input),
            "stream_weights": True,
            "token_stride": source.row_bytes,
            "token_scales": (0, *source.scale_strides),
            "out_offset": workspace.expert_rows if self._fp8_rows else 0,
            "requantize": (
                self._fp8_rows,
                workspace.rows,
                workspace.row_scales,
                workspace.counters,
            ),
        }
        tokens, scales = OWN.x, OWN.x_scale
        if self._converts:
            tokens = scales = SCRATCH
            problem |= {
                "token_stride": hidden * (1 if target == "fp8" else 2),
                "token_offset": _converted(workspace, target),
                "token_scales": (workspace.token_scales, ceil_div(hidden, FP8_GROUP), 1),
            }
        if self._spreads:
            tokens = scales = SCRATCH
            problem |= {"token_stride": hidden, "token_offset": workspace.spread_tokens}
            problem["token_scales"] = (workspace.spread_scales, 1, workspace.rows)
        before, after = [], []
        if is_w4a8(self.gemm1.attributes):
            given = (problem.get("token_offset", 0), problem["token_stride"])
            made = (workspace.expert_rows, workspace.token_scales)
            table = (n.capacity1, self._tiles[0].tokens, workspace.table1)
            which = table if self.arrives_sorted else (n.tokens, 0, 0)
            before = [self._quantize(chooser, tokens, (hidden, given, made, which))]
            tokens = scales = SCRATCH
            problem |= {"token_offset": made[0], "token_stride": 2 * hidden}
            problem["token_scales"] = (made[1], 1, 0)
        if is_w4a8(self.gemm2.attributes):
            width, table = (
                request.gemm2.depth,
                (n.capacity2, self._tiles[1].tokens, workspace.table2),
            )
            in_place = (width, (0, 2 * width), (0, workspace.row_scales), table)
            after = [self._quantize(chooser, SCRATCH, in_place)]
        tensors = {"out": SCRATCH, "token_scales": scales}
        rows: object = tokens
        if is_on_rows(self.gemm1.attributes):
            rows = self._by_tma(self.gemm1, tokens, workspace, problem)
        gemm = self.multiply(self.gemm1, rows, tensors, problem, request.gemm2, n.grid1)
        return [*before, gemm, *after]

    def _quantize(self, chooser: Chooser, rows: object, quantizing: tuple[object, ...]) -> Any:
        """packs/moe/quantize_rows.cu"""
        kernel = chooser.kernel(chooser.choose("quantize_rows", dtype=self.request.dtype))
        grid = self.request.resident_blocks(kernel)
        return self.bind(kernel, rows, SCRATCH, quantizing, grid=grid)

    def _second_gemm(self, workspace: Workspace, n: Numbers) -> Any:
        request, call, attributes = self.request, self.request.call, self.gemm2.attributes
        # An FP16 row could overflow before the combine weighs it, so GEMM2 applies part of that.
        weighs = call.fuse_finalize or (call.finalize and request.dtype == "f16")
        problem = _sorted_rows(workspace, workspace.table2, n.capacity2) | {
            "scale_rows": bool(weighs and not call.scale_input),
            "stream_weights": n.stays_in_l2,  # or else it slows GEMM2's writes
            "token_stride": request.gemm2.depth * (1 if self._fp8_rows else 2),
            "token_scales": (workspace.row_scales, 1, workspace.rows),
            "out_offset": workspace.expert_rows if self._combined else 0,
        }
        both = (self.gemm1.attributes, attributes)
        if all(each["family"] == "hopper" and not is_w4a8(each) for each in both):
            problem["overlap"] = (n.free_rows, n.capacity1, workspace.table1)
        tokens: object = SCRATCH
        if attributes["family"] == "hopper":
            tokens = self._by_tma(self.gemm2, SCRATCH, workspace, problem)
        tensors: dict[str, object] = {"out": SCRATCH if self._combined else OUT}
        tensors["token_scales"] = SCRATCH
        return self.multiply(self.gemm2, tokens, tensors, problem, None, n.grid2)

    def _by_tma(self, gemm: Kernel, tokens: Input, workspace: Workspace, problem: Any) -> TensorMap:
        """A token for each row, where `problem` has them."""
        element, size = ("u8", 1) if gemm.attributes["fp8_tokens"] else (self.request.dtype, 2)
        shape = (workspace.rows, self.request.side(gemm.entry.op).depth)
        strides = (problem["token_stride"] // size, 1)
        rows = View(tokens, element, shape, strides, problem.get("token_offset", 0))
        return TensorMap(rows, (gemm.attributes["token_step"], SWIZZLE // size), SWIZZLE)


def _quantizes_at_once(gemm1: Kernel, gated: bool) -> bool:
    """`requantizes_at_once` in packs/moe/gemm/epilogue.cuh. Otherwise it needs counters."""
    a = gemm1.attributes
    return gated and a["warpgroups"] == 2 and tile_sides(a)[1] == 2 * FP8_GROUP


def _converted(workspace: Workspace, target: str) -> Any:
    return workspace.fp8_tokens if target == "fp8" else workspace.expert_rows


def _reads_groups(gemm: Kernel) -> bool:
    """Whether its tokens are FP8 with a scale for each 128, which the kernel before it makes."""
    return bool(gemm.attributes["fp8_tokens"]) and not is_w4a8(gemm.attributes)


def _sorted_rows(workspace: Workspace, table: Input, capacity: Input) -> dict[str, object]:
    rows = {"row_slots": workspace.row_slots, "row_weights": workspace.row_weights}
    return {"table": table, "table_capacity": capacity, **rows}


def _channels_of(kernel: Kernel) -> int:
    """That one block converts or sums."""
    assert kernel.entry.launch.block
    return kernel.entry.launch.block[0] * _THREAD_CHANNELS
