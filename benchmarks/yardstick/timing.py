"""Times CUDA graphs, and measures what the card can do."""

import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

Calls = Sequence[Callable[[], object]]
LEAST_TURNS = 9


def captured(calls: Calls) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def replay_ms(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the queue full, so that the timed replay starts without a gap
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def in_turns(
    rivals: Sequence[Calls], budget_ms: float = 20, names: Sequence[str] = ()
) -> list[float]:
    """The median microseconds of one call of each rival, from a graph that holds all its calls.

    The card's clock swings under load. So they take short turns, in a new order each round, until
    they have had the budget on average. `names` mark the turns for a profiler.
    """
    graphs = [captured(calls) for calls in rivals]
    samples: list[list[float]] = [[] for _ in rivals]
    draw = random.Random(0)
    while len(samples[0]) < LEAST_TURNS or sum(map(sum, samples)) < budget_ms * len(rivals):
        for i in draw.sample(range(len(rivals)), len(rivals)):
            with torch.cuda.nvtx.range(names[i]) if names else nullcontext():
                samples[i].append(replay_ms(graphs[i]))
    return [1e3 * statistics.median(ms) / len(c) for ms, c in zip(samples, rivals, strict=True)]


def time_us(calls: Calls, budget_ms: float = 60) -> float:
    return in_turns([calls], budget_ms)[0]


def ceilings() -> dict[str, float]:
    """This card's copy bandwidth and dense matrix rates on random data, in bytes or FLOP per s."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    a8, b8 = ((t * 64).to(torch.float8_e4m3fn) for t in (a, b))
    one = torch.ones((), device="cuda")
    fp8 = time_us([lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16)])
    return {
        "bytes": 2e6 * source.nbytes / time_us([lambda: torch.neg(source, out=target)]),
        "bf16": 2e6 * 8192**3 / time_us([lambda: a @ b.T]),
        "fp8": 2e6 * 8192**3 / fp8,
    }
