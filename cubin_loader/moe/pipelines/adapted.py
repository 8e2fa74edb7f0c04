"""The grouped pipeline with LoRA: GEMM1 leaves its sums, and adapters add to both results."""

import math
from itertools import islice
from typing import Any, NamedTuple

from cubin_loader import Input, Kernel
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.pipelines.grouped import Grouped, Numbers
from cubin_loader.moe.pipelines.request import OUT, OWN, SCRATCH, Request
from cubin_loader.moe.pipelines.workspace import Workspace
from kernel_manifest import KernelEntry

FACTOR_INPUTS = 9  # for a projection: A and B, each with three strides, and the rank

_PIECE = 16  # rows that `adapt` takes at once, and groups of channels that `activate` does
_MOST_SUMS = 128 * 128  # of a warpgroup
_BLOCKS_PER_SM = 16  # past this many, a block takes more of its tile
# gate * sigmoid(0) * (clamp(up, 0, 0) + 1): packs/moe/lora/span.cuh
_HALVING = {"alpha": 0.0, "beta": 1.0, "limit": 0.0, "gate_headroom": math.inf, ...: 0}


class Given(NamedTuple):
    """A plan has these as inputs, and then the factors of the gate, the up and the down."""

    adapter_ids: Any
    id_bytes: Any
    adapters: Any
    deltas: Any
    delta_stride: Any
    activations: Any  # where the 16-bit input of GEMM2 is kept
    activations_offset: Any
    sums_offset: Any


class _Shares(NamedTuple):
    """How many blocks take each of GEMM1's tiles."""

    adapting: Any
    activating: Any
    tiles_by_halves: Any


class Adapted(Grouped):
    """A call with adapters asks for it, so it is not among those that are chosen by their cost."""

    own_numbers = Grouped.own_numbers + len(_Shares._fields + Given._fields) + 3 * FACTOR_INPUTS

    @classmethod
    def objection(cls, request: Request, entry: KernelEntry) -> str:
        """`SPLITS` in packs/moe/gemm/epilogue.cuh"""
        a: Any = entry.attributes
        large = entry.op == "gemm1" and a["tile_m"] * a["tile_n"] >= a["warpgroups"] * _MOST_SUMS
        return "is too large for adapters; use a smaller tile" if large else ""

    def inputs(self, tokens: int, workspace: Workspace, given: Given) -> tuple[Any, ...]:
        """All that lies between a call's tensors and the factors."""
        request, n = self.request, self.numbers(tokens, workspace)
        rows = min(self._tiles[0].tokens, tokens)
        most = ceil_div(_BLOCKS_PER_SM * request.sms, n.capacity1)
        pieces = min(rows, ceil_div(rows, _PIECE) + max(given.adapters, 1) - 1)
        groups = rows * ceil_div(request.sizes.intermediate, FP8_GROUP)
        shares = (min(count, most) for count in (pieces, ceil_div(groups, _PIECE)))
        return *workspace, *n, *shares, n.capacity1 << request.gemm1.gated, *given

    def _free_rows(self, workspace: Workspace) -> int:
        """Other kernels run between the GEMMs."""
        return 0

    def launches(
        self, chooser: Chooser, workspace: Workspace, numbers: list[Input], tokens: int
    ) -> list[list[Any]]:
        request, rest = self.request, iter(numbers)
        n = Numbers._make(islice(rest, len(Numbers._fields)))
        shares = _Shares._make(islice(rest, len(_Shares._fields)))
        given = Given._make(islice(rest, len(Given._fields)))
        gate, up, down = (_factors(*[next(rest) for _ in range(FACTOR_INPUTS)]) for _ in range(3))
        self._sums_offset, self._seen = given.sums_offset, dict[Kernel, Any]()
        [steps] = super().launches(chooser, workspace, list(n), tokens)
        adapt, activate = (
            chooser.kernel(chooser.choose(op, dtype=request.dtype)) for op in ("adapt", "activate")
        )
        assert adapt.entry.launch.block and self._tiles[0].tokens <= adapt.entry.launch.block[0]
        tables = (workspace.table1, workspace.row_slots, workspace.row_weights)
        rows = (*tables, self._tiles[0].tokens, request.token_slots)

        def adapting(kernel: Kernel, source: object, out: object, pair: Any, **shape: Any) -> Any:
            problem, first = self._seen[kernel][1], kernel is self.gemm1
            shape |= {name: problem[name] for name in ("depth", "channels", "scale_rows")}
            shape |= {"adapters": given.adapters, "id_bytes": given.id_bytes, "first_gemm": first}
            shape["halves"] = 1 + problem["gated"]
            grid = (shares.tiles_by_halves if first else n.capacity1, shares.adapting)
            arguments = (SCRATCH, source, out, given.adapter_ids, *pair, rows, shape)
            return self.bind(adapt, *arguments, grid=grid)

        before = adapting(
            self.gemm1,
            OWN.x,
            SCRATCH,
            (gate if request.gemm1.gated else up, up),
            source_offset=0,
            source_stride=request.source.row_bytes,
            out_offset=given.sums_offset,
        )
        tensors, problem = self._seen[self.gemm1]
        between = self.bind(
            activate,
            given.sums_offset,
            (given.deltas, given.delta_stride),
            rows,
            tensors | {"out": given.activations},
            problem | {"out_offset": given.activations_offset},
            grid=(n.capacity1, shares.activating),
        )
        after = adapting(
            self.gemm2,
            given.activations,
            SCRATCH if request.call.finalize else OUT,
            (down, down),
            source_offset=given.activations_offset,
            source_stride=request.sizes.intermediate * request.sizes.dtype.itemsize,
            out_offset=self._seen[self.gemm2][1]["out_offset"],
        )
        added = {self.gemm1: [before, between], self.gemm2: [after]}
        return [[each for step in steps for each in (step, *added.get(step.kernel, ()))]]

    def bind(self, kernel: Kernel, *arguments: Any, grid: object) -> Any:
        """Keeps each GEMM's usual tensors and problem, and has GEMM1 leave its sums."""
        if kernel in (self.gemm1, self.gemm2):
            self._seen[kernel] = tensors, problem = arguments[-2:]
        if kernel is self.gemm1:
            changes = {"activation": _HALVING, "requantize": {...: 0}}
            changes |= {"both_halves": problem["gated"], "out_offset": self._sums_offset}
            constants = dict.fromkeys(("alphas", "betas", "limits"))
            arguments = (*arguments[:-2], tensors | constants, problem | changes)
        return super().bind(kernel, *arguments, grid=grid)


def _factors(*inputs: Input) -> tuple[Any, ...]:
    """packs/moe/lora/adapt.cu"""
    return inputs[:4], inputs[4:8], inputs[8]
