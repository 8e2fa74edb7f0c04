"""Chooses a pipeline and its two GEMMs, for each number of tokens."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from weakref import ref

import numpy

from cubin_loader import Pack
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.pipelines import cost, saved
from cubin_loader.moe.pipelines.base import Pipeline
from cubin_loader.moe.pipelines.direct import Direct
from cubin_loader.moe.pipelines.grouped import Grouped
from cubin_loader.moe.pipelines.rates import rates_of
from cubin_loader.moe.pipelines.request import GEMMS, Request
from cubin_loader.moe.projections import Attributes
from cubin_loader.moe.routing.launch import check_slots
from kernel_manifest import KernelEntry

PIPELINES: tuple[type[Pipeline], ...] = (Grouped, Direct)  # the first serves every call
_ROUTERS = ("route", "route_extended")  # those that can sort serve every pipeline


def pipeline_of(entry: KernelEntry) -> type[Pipeline]:
    """The one that a GEMM belongs to. For any other kernel, the first."""
    return pipeline_with(entry.attributes)


def pipeline_with(attributes: Attributes) -> type[Pipeline]:
    marked = (p for p in PIPELINES if p.marks.items() <= attributes.items())
    return next(marked, PIPELINES[0])


class Planner:
    """One request's plans. It does not keep the pack alive."""

    def __init__(self, pack: Pack, request: Request, tuned: bool = True) -> None:
        self.request, self._pack = request, ref(pack)
        self._bounds = [(bounds, 1) for bounds in pack.bounds("tokens")]
        self._bounds += [(bounds, request.token_slots) for bounds in pack.bounds("slots")]
        choices = saved.choices_of(pack, request.gpu)
        self._saved = choices.get(saved.layer_key(request)) if tuned else {}
        self._loads = cost.likely_loads(request.share, request.sizes.local, request.gemm1)
        self._times: dict[object, list[float]] = {}
        self._choosers: dict[object, Chooser] = {}  # by the bounds that hold
        self._by_range: dict[object, Pipeline] = {}
        self._by_kernels: dict[object, Pipeline] = {}

    def chooser(self, tokens: int) -> Chooser:
        held = tuple([bounds.holds(tokens * factor) for bounds, factor in self._bounds])
        if held not in self._choosers:
            request, pack = self.request, self._pack()
            assert pack
            self._choosers[held] = Chooser(
                pack, request.device, request.call.force, **request.dimensions(tokens)
            )
        return self._choosers[held]

    def plan(self, tokens: int, given: type[Pipeline] | None = None) -> Pipeline:
        """`given` is a pipeline that the caller's layout decides."""
        check_slots(tokens, self.request.token_slots)
        chooser, index = self.chooser(tokens), cost.range_of(tokens)
        preferred = saved.preferred(self._saved, tokens) if self._saved else ()
        if plan := self._by_range.get((chooser, index, preferred, given)):
            return plan
        pipeline, pair = given or self._pipeline(chooser, index, preferred), list[KernelEntry]()

        def time(entry: KernelEntry) -> float:
            unfit = pipeline.objection(self.request, entry)
            return math.inf if unfit else self._times_of(pipeline, entry)[index]

        # A forced kernel may have no plan for one token, and then the caller has chosen its family.
        like_one = tokens > 1 and not any("tokens" in entry.requires for entry in chooser.forced)
        for op in GEMMS:
            more = pipeline.needs(self.request, pair[0] if pair else None)
            if self.request.call.batch_invariant and like_one:  # a family's tiles sum alike
                alone = getattr(self.plan(1, given), op).attributes
                more |= {name: alone[name] for name in ("family", "fp8_tokens")}
            needs = self.request.needs(op) | pipeline.marks | more
            pair.append(chooser.choose(op, time, preferred, **needs))
        key = (chooser, pipeline, pair[0].name, pair[1].name, pipeline.regime(tokens))
        if key not in self._by_kernels:
            kernels = [chooser.kernel(entry) for entry in pair]
            self._by_kernels[key] = pipeline(self.request, chooser, kernels, tokens)
        plan = self._by_range[chooser, index, preferred, given] = self._by_kernels[key]
        return plan

    def fitting(self, chooser: Chooser, pipeline: type[Pipeline]) -> list[Sequence[KernelEntry]]:
        """For each GEMM."""
        return [chooser.fitting(op, **self.request.needs(op), **pipeline.marks) for op in GEMMS]

    def _pipeline(self, chooser: Chooser, index: int, preferred: Sequence[str]) -> type[Pipeline]:
        serving = [pipeline for pipeline in PIPELINES if pipeline.serves(self.request)]
        bound = [e for e in chooser.forced if not (e.op in _ROUTERS and e.attributes["sorted"])]
        if forced := set(map(pipeline_of, bound)):
            return next((p for p in serving if {p} == forced), PIPELINES[0])
        able = {p: gemms for p in serving if all(gemms := self.fitting(chooser, p))}
        for pipeline, gemms in able.items():
            if len(able) == 1 or any(e.name in preferred for entries in gemms for e in entries):
                return pipeline

        rates = rates_of("direct", self.request.card)

        def time(pipeline: type[Pipeline]) -> float:
            least = (
                min(
                    self._times_of(pipeline, e)[index] for e in fit if e.priority == fit[0].priority
                )
                for fit in able[pipeline]
            )
            return pipeline.overhead(rates) + sum(least)

        return min(able, key=time, default=PIPELINES[0])

    def _times_of(self, pipeline: type[Pipeline], entry: KernelEntry) -> list[float]:
        """One for each range."""
        if (key := (pipeline, entry.name)) not in self._times:
            request = self.request
            attributes, side = request.attributes_here(entry), request.side(entry.op)
            rates = rates_of(attributes["family"], request.card)
            estimate = partial(pipeline.estimate, attributes, side)
            times = [odds * estimate(load, request.sms, rates) for odds, load in self._loads]
            self._times[key] = numpy.sum(times, 0).tolist()
        return self._times[key]

    def turning_points(self, most: int) -> Iterator[int]:
        """Counts up to `most` that between them have every plan that any of those counts has."""
        edges = [*cost.RANGES, *saved.edges(self._saved), 0, most]
        edges += [(edge or 0) // n for b, n in self._bounds for edge in (b.min, b.max)]
        # Between two edges, the plans repeat with this period.
        period = math.lcm(*(bounds.multiple_of for bounds, _ in self._bounds))
        stretches = pairwise(sorted({edge + step for edge in edges for step in (0, 1, 2)}))
        for start, stop in stretches:
            yield from range(max(start, 1), min(start + period, stop, most + 1))
