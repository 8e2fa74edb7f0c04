"""For rows that arrive grouped by expert: the grouped GEMMs, with neither a sort nor a combine."""

from typing import Any, NamedTuple

from cubin_loader import Input, Kernel
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.pipelines import cost
from cubin_loader.moe.pipelines.grouped import Grouped, Numbers
from cubin_loader.moe.pipelines.request import SCRATCH
from cubin_loader.moe.pipelines.workspace import Workspace

_CONVERTERS_PER_SM = 3  # blocks of the first kernel, if it has more to do than to copy scales


class Groups(NamedTuple):
    """Where each expert's rows lie: packs/moe/routing/tabulate.cu. A plan has them as inputs."""

    counts: Any
    scales: Any
    weights: Any
    weighted: Any
    capacity: Any
    alignment: Any
    packed: Any
    scale_expert: Any
    scale_row: Any
    scale_column: Any


class Presorted(Grouped):
    """The caller's layout asks for it, so it is not among those that are chosen by their cost."""

    own_numbers = Grouped.own_numbers + len(Groups._fields)
    arrives_sorted = True
    estimate = staticmethod(cost.tiled)

    @staticmethod
    def regime(tokens: int) -> bool:
        return False

    def inputs(self, tokens: int, workspace: Workspace, groups: Groups) -> tuple[Any, ...]:
        """All that follows a call's tensors. `tokens` are those that the plan was chosen for."""
        most = self.request.sms * (_CONVERTERS_PER_SM if self._converts else 1)
        grid = min(ceil_div(workspace.rows * self.request.sizes.hidden, self._first_channels), most)
        return *workspace, *self.numbers(tokens, workspace)._replace(first_grid=grid), *groups

    def _free_rows(self, workspace: Workspace) -> int:
        """A result can overwrite only its own row."""
        return int(workspace.rows)

    def launches(
        self, chooser: Chooser, workspace: Workspace, numbers: list[Input], tokens: int
    ) -> list[list[Any]]:
        sizes = self.request.sizes
        n, groups = (
            Numbers(*numbers[: Grouped.own_numbers]),
            Groups(*numbers[Grouped.own_numbers :]),
        )
        first = chooser.kernel(chooser.choose("tabulate"))
        sort, target = self._set_up(first, workspace, n)
        layout = groups._asdict() | {
            "counters": self._row_counters,
            "scales": (target == "fp8") * ceil_div(sizes.hidden, FP8_GROUP),
            "copied_scales": workspace.token_scales,
        }
        del layout["counts"], layout["weights"], layout["weighted"]
        given = (groups.counts, groups.scales, groups.weights)
        self._changes = {
            self.gemm1: {"token_scales": (workspace.token_scales, 1, workspace.rows)},
            self.gemm2: {"scale_rows": groups.weighted},
        }
        arguments = (SCRATCH, sort | {"tokens": workspace.rows}, layout, given)
        start = self.bind(
            first, *arguments, *self._conversion(workspace, n, target), grid=n.first_grid
        )
        first_half = self._first_half(chooser, workspace, n, target)
        return [[start, *first_half, self._second_gemm(workspace, n)]]

    def multiply(
        self, kernel: Kernel, tokens: object, tensors: Any, problem: Any, *rest: Any, **named: Any
    ) -> Any:
        """The first kernel leaves the tokens' scales in the workspace, a column after another."""
        tensors, problem = tensors | {"token_scales": SCRATCH}, problem | self._changes[kernel]
        return super().multiply(kernel, tokens, tensors, problem, *rest, **named)
