"""Times a layer's kernels on this GPU, and saves the fastest for each number of tokens."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from cubin_loader import NoKernelError, Pack, gpu_of
from cubin_loader.moe import arguments, execution, tuned
from cubin_loader.moe.call import Call
from cubin_loader.moe.choice import GEMMS, dimensions, needs
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.kernels import Chooser, moe_pack
from cubin_loader.moe.layer import fused_moe
from cubin_loader.moe.operands import operands_of
from cubin_loader.moe.routing import Routing

Tactic = tuple[str, ...]  # the names of a GEMM1 and a GEMM2, for `force`

_NOISE = 0.02  # the cost model's choice stays unless another wins by more than this
_ROUNDS = 3
_HOPELESS = 1.5  # a tactic that is this much slower than the best is timed only once
_TIMED_MS = 2.0


class Timing(NamedTuple):
    tokens: int
    untuned_us: float
    tuned_us: float
    tactic: Tactic


class Tuning(NamedTuple):
    layer: str
    file: Path
    timings: list[Timing]


def tactics(experts: Experts, tokens: int, top_k: int, *, pack: Pack | None = None) -> list[Tactic]:
    """Each pair of GEMMs that can run this call and that no quirk blocks. Pass one as `force`."""
    return [tactic for group in _groups(experts, tokens, top_k, pack) for tactic in group]


def _groups(experts: Experts, tokens: int, top_k: int, pack: Pack | None) -> list[list[Tactic]]:
    """The tactics on sorted rows and the direct ones, whose kernels never mix."""
    _check_sizes(experts, tokens, top_k)
    device, shape = arguments.device_index("experts", _anchor(experts)), operands_of(experts).shape
    chooser = Chooser(pack, device, (), **dimensions(shape, tokens, top_k))
    groups: list[list[Tactic]] = [[], []]
    for group, is_sorted in zip(groups, (True, False), strict=True):
        fitting = (chooser.fitting(op, **needs(shape, op), sorted=is_sorted) for op in GEMMS)
        for first, second in product(*fitting):
            with suppress(NoKernelError):  # they do not go together, or one needs `fuse_finalize`
                group.append(_planned(experts, tokens, top_k, pack, (first.name, second.name)))
    return groups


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
    for experts, top_k, pack in calls:
        key = tuned.layer_key(operands_of(experts).shape, top_k)
        layers[key, moe_pack(pack), _anchor(experts).device] = (experts, top_k, pack)
    results += [tune_layer(*layer, max_tokens) for layer in layers.values()]


@torch.no_grad()
def tune_layer(
    experts: Experts,
    top_k: int,
    pack: Pack | None,
    max_tokens: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tuning:
    _check_sizes(experts, max_tokens, top_k)
    if _capturing():
        raise RuntimeError("tuning cannot run while a CUDA graph is captured; tune before that")
    gpu = gpu_of(arguments.device_index("experts", _anchor(experts)))
    key, counts = tuned.layer_key(operands_of(experts).shape, top_k), tuned.buckets(max_tokens)
    timings, choices = [], []
    for tokens in counts:
        usual = _planned(experts, tokens, top_k, pack, ())
        measure = partial(_measure, experts, tokens, top_k, pack)
        timings.append(
            timing := _search(tokens, usual, _groups(experts, tokens, top_k, pack), measure)
        )
        choices.append(tuned.Choice(tokens, () if timing.tactic == usual else timing.tactic))
        progress(len(timings), len(counts))
    path = tuned.save(moe_pack(pack), gpu, key, choices)
    execution.forget_plans()
    return Tuning(key, path, timings)


def _search(
    tokens: int,
    usual: Tactic,
    groups: list[list[Tactic]],
    measure: Callable[[Sequence[Tactic]], list[float]],
) -> Timing:
    """The two GEMMs hardly affect each other, so each is varied with the other held."""
    winners = []
    for group in filter(None, groups):
        best = usual if usual in group else group[0]
        for held in (1, 0):
            rivals = [tactic for tactic in group if tactic[held] == best[held]]
            time, best = min(zip(measure(rivals), rivals, strict=True))
        winners.append((time, best))
    _, best = min(winners)
    # Afresh, since the least of many noisy times is too low.
    before, after = measure([usual, best])
    if best == usual or after > before * (1 - _NOISE):
        return Timing(tokens, before, before, usual)
    return Timing(tokens, before, after, best)


def _measure(
    experts: Experts, tokens: int, top_k: int, pack: Pack | None, rivals: Sequence[Tactic]
) -> list[float]:
    """Microseconds for each, from CUDA graphs that take turns, so that drift reaches all alike."""
    device, routing = _anchor(experts).device, Routing.renormalize(top_k)
    draw = partial(
        torch.randn, device=device, generator=torch.Generator(device).manual_seed(tokens)
    )
    x = draw(tokens, experts._hidden, dtype=experts._dtype)
    # With few tokens, one routing's weights would stay in L2.
    batches, graphs = draw(max(1, min(16, 256 // tokens)), tokens, experts._total), []
    out, pool = torch.empty_like(x), torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    with torch.cuda.device(device), torch.cuda.stream(stream):
        torch.cuda.synchronize()
        for tactic in rivals:
            layer = partial(
                fused_moe, experts=experts, routing=routing, pack=pack, force=tactic, out=out
            )
            layer(x, batches[0])
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool, "thread_local")
            for logits in batches:
                layer(x, logits)
            graph.capture_end()
        samples = [[_replay_ms(graph, 1)] for graph in graphs]
        fastest = min(times[0] for times in samples)
        close = [
            pair for pair in zip(graphs, samples, strict=True) if pair[1][0] < _HOPELESS * fastest
        ]
        for _ in range(_ROUNDS):
            for graph, times in close:
                times.append(_replay_ms(graph, 1 + int(_TIMED_MS / fastest)))
    return [1e3 * statistics.median(times[-_ROUNDS:]) / len(batches) for times in samples]


def _replay_ms(graph: torch.cuda.CUDAGraph, count: int) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    graph.replay()  # so that the timed ones start with no gap
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / count


def _planned(experts: Experts, tokens: int, top_k: int, pack: Pack | None, force: Tactic) -> Tactic:
    x = torch.empty(tokens, experts._hidden, dtype=experts._dtype, device="meta")
    ids = x.new_empty(tokens, top_k, dtype=torch.int32)
    call = Call(x, experts, None, None, ids, ids, pack=pack, force=force)
    plan = execution.plan_for(
        call, arguments.device_index("experts", _anchor(experts)), x, tuned=False
    )
    return plan.gemm1.kernel.name, plan.gemm2.kernel.name


def _check_sizes(experts: Experts, tokens: int, top_k: int) -> None:
    arguments.check_count("top_k", top_k, 1, min(arguments.MAX_TOP_K, experts._total))
    arguments.check_count("tokens", tokens, 1, arguments.MAX_SLOTS // top_k)


def _anchor(experts: Experts) -> torch.Tensor:
    return experts.gate_up.data


def _capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
