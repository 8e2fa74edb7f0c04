"""Times launches in CUDA graphs."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Names = tuple[str, ...]

_NOISE = 0.02  # the usual choice stays unless another wins by more than this
_ROUNDS = 3
_HOPELESS = 1.5  # a run that is this much slower than the best is timed only once
_TIMED_MS = 2.0


class Timing(NamedTuple):
    untuned_us: float
    tuned_us: float
    kernels: Names


def fastest(
    usual: Names, rivals: Sequence[Names], time: Callable[[Sequence[Names]], list[float]]
) -> Timing:
    """The rival that `time` finds quickest, if it clearly beats the usual choice."""
    _, best = min(zip(time(rivals), rivals, strict=True))
    before, after = time([usual, best])  # afresh, since the least of many noisy times is too low
    if best == usual or after > before * (1 - _NOISE):
        return Timing(before, before, usual)
    return Timing(before, after, best)


def measure(runs: Sequence[Callable[[], object]], device: int, repeats: int = 1) -> list[float]:
    """Microseconds for each, from CUDA graphs that take turns, so that drift reaches all alike.

    A run launches on torch's current stream. A graph holds it `repeats` times.
    """
    import torch

    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tuning cannot run while a CUDA graph is captured; tune before that")
    graphs, pool = [], torch.cuda.graph_pool_handle()
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        for run in runs:
            run()
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool, "thread_local")
            try:
                for _ in range(repeats):
                    run()
            finally:
                graph.capture_end()
        samples = [[_replay_ms(graph, 1)] for graph in graphs]
        least = min(times[0] for times in samples)
        close = [
            pair for pair in zip(graphs, samples, strict=True) if pair[1][0] < _HOPELESS * least
        ]
        for _ in range(_ROUNDS):
            for graph, times in close:
                times.append(_replay_ms(graph, 1 + int(_TIMED_MS / least)))
    return [1e3 * statistics.median(times[-_ROUNDS:]) / repeats for times in samples]


def _replay_ms(graph: Any, count: int) -> float:
    import torch

    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    graph.replay()  # so that the timed ones start with no gap
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / count
