"""Times a layer's kernels on this GPU, and saves the fastest for each number of tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from cubin_loader import NoKernelError, Pack, tuning
from cubin_loader.moe import arguments, execution
from cubin_loader.moe.call import Call
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.functions import fused_moe
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.pipelines import saved
from cubin_loader.moe.pipelines.choice import PIPELINES, Planner
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.routing.rule import Routing

Tactic = tuple[str, ...]  # the names of a GEMM1 and a GEMM2, for `force`


class Timing(NamedTuple):
    tokens: int
    untuned_us: float
    tuned_us: float
    tactic: Tactic


class Tuning(NamedTuple):
    layer: str
    file: Path
    timings: list[Timing]


class Tactics:
    """Those of one layer, by the cost model alone."""

    def __init__(self, experts: Experts, most_tokens: int, top_k: int, pack: Pack | None) -> None:
        arguments.check_count("top_k", top_k, 1, min(arguments.MAX_TOP_K, experts.sizes.total))
        arguments.check_count("tokens", most_tokens, 1, arguments.MAX_SLOTS // top_k)
        x = torch.empty(1, experts.sizes.hidden, dtype=experts.sizes.dtype, device="meta")
        given = (x.new_empty(1, top_k, dtype=torch.int32), x.new_empty(1, top_k))
        self._call, self.pack = Call(x, experts, None, None, *given), moe_pack(pack)
        self._device = arguments.device_index("experts", experts.flat.tensors[0])
        self._planners: dict[Tactic, Planner] = {}

    def planner(self, force: Tactic = ()) -> Planner:
        if force not in self._planners:
            request = Request(replace(self._call, force=force), self._device)
            self._planners[force] = Planner(self.pack, request, tuned=False)
        return self._planners[force]

    def planned(self, tokens: int, force: Tactic = ()) -> Tactic:
        plan = self.planner(force).plan(tokens)
        return plan.gemm1.name, plan.gemm2.name

    def groups(self, tokens: int) -> list[list[Tactic]]:
        """For each pipeline, since their kernels never mix."""
        planner, groups = self.planner(), [list[Tactic]() for _ in PIPELINES]
        for pipeline, group in zip(PIPELINES, groups, strict=True):
            for pair in product(*planner.fitting(planner.chooser(tokens), pipeline)):
                with suppress(NoKernelError):  # they do not go together, or need `fuse_finalize`
                    group.append(self.planned(tokens, tuple(entry.name for entry in pair)))
        return groups


def tactics(experts: Experts, tokens: int, top_k: int, *, pack: Pack | None = None) -> list[Tactic]:
    """Each pair of GEMMs that can run this call and that no quirk blocks. Pass one as `force`."""
    groups = Tactics(experts, tokens, top_k, pack).groups(tokens)
    return [tactic for group in groups for tactic in group]


@contextmanager
def tune(max_tokens: int = 8192) -> Iterator[list[Tuning]]:
    """On leaving, tunes each shape of layer that was called inside, for up to `max_tokens` tokens.

    The results are saved, and used from then on. The list that it gives then holds the timings.
    """
    arguments.check_count("max_tokens", max_tokens, 1, arguments.MAX_SLOTS // arguments.MAX_TOP_K)
    results: list[Tuning] = []
    with execution.watching() as calls:
        yield results
    layers = {}
    for call, pack in calls:
        device = arguments.device_index("hidden_states", call.data)
        layers[saved.layer_key(Request(call, device)), pack, device] = (
            call.experts,
            call.top_k,
            pack,
        )
    results += [tune_layer(*layer, max_tokens) for layer in layers.values()]


@torch.no_grad()
def tune_layer(
    experts: Experts,
    top_k: int,
    pack: Pack | None,
    max_tokens: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tuning:
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tuning cannot run while a CUDA graph is captured; tune before that")
    known = Tactics(experts, max_tokens, top_k, pack)
    request, counts = known.planner().request, saved.buckets(max_tokens)
    key, choices = saved.layer_key(request), saved.choices_of(known.pack, request.gpu)
    choices.check_writable()
    timings, winners = [], {}
    for tokens in counts:
        usual, time = known.planned(tokens), partial(measure, experts, tokens, top_k, pack)
        finalists = [_best_of(group, usual, time) for group in known.groups(tokens) if group]
        timings.append(timing := Timing(tokens, *tuning.fastest(usual, finalists, time)))
        winners[tokens] = () if timing.tactic == usual else timing.tactic
        progress(len(timings), len(counts))
    choices.save(key, winners)
    execution.forget_plans()
    return Tuning(key, choices.path, timings)


def _best_of(
    group: list[Tactic], usual: Tactic, time: Callable[[Sequence[Tactic]], list[float]]
) -> Tactic:
    """The two GEMMs hardly affect each other, so each is varied with the other held."""
    best = usual if usual in group else group[0]
    for held in (1, 0):
        rivals = [tactic for tactic in group if tactic[held] == best[held]]
        _, best = min(zip(time(rivals), rivals, strict=True))
    return best


def measure(
    experts: Experts, tokens: int, top_k: int, pack: Pack | None, rivals: Sequence[Tactic]
) -> list[float]:
    device, routing = experts.gate_up.device, Routing.renormalize(top_k)
    draw = partial(
        torch.randn, device=device, generator=torch.Generator(device).manual_seed(tokens)
    )
    x = draw(tokens, experts.sizes.hidden, dtype=experts.sizes.dtype)
    # With few tokens, one routing's weights would stay in L2.
    batches = draw(max(1, min(16, 256 // tokens)), tokens, experts.sizes.total)
    out = torch.empty_like(x)

    def run(force: Tactic) -> None:
        for logits in batches:
            fused_moe(x, logits, experts, routing, pack=pack, force=force, out=out)

    times = tuning.measure([partial(run, tactic) for tactic in rivals], device.index)
    return [time / len(batches) for time in times]
