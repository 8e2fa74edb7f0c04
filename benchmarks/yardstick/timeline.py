"""When each of our layer's kernels starts and ends in a CUDA graph, from torch's profiler.

A dependent launch starts before the kernel ahead of it ends, so durations alone would mislead.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from cases import ALL_MODELS, add_case_options, batches, chosen_cases
from ours import factory
from run import by_weights
from timing import captured

REPLAYS = 5


class Span(NamedTuple):
    start: float  # microseconds
    end: float
    name: str


def profiled(graph: torch.cuda.CUDAGraph) -> list[Span]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
    events = (e for e in recorded.events() if e.device_type == torch.profiler.DeviceType.CUDA)
    return sorted(Span(e.time_range.start, e.time_range.end, e.name) for e in events)


def typical(spans: Sequence[Span], calls: int) -> Iterator[Span]:
    """Each kernel of a call, with median times from the end of the call before."""
    launches, extra = divmod(len(spans), calls)
    if extra or not launches:
        raise RuntimeError(f"the profiler saw {len(spans)} kernels in {calls} calls; run it again")
    origins = [span.end for span in spans[launches - 1 : -1 : launches]]
    for place in range(launches):
        pairs = list(zip(spans[launches + place :: launches], origins, strict=True))
        start = median(span.start - origin for span, origin in pairs)
        yield Span(start, median(span.end - origin for span, origin in pairs), spans[place].name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser)
    for alike, weights in by_weights(chosen_cases(parser.parse_args())):
        model = ALL_MODELS[alike[0].model]
        layer = factory(model, *weights)
        for case in alike:
            calls = [partial(layer, batch) for batch in batches(model, case.tokens, case.skew)]
            print(case)
            for span in typical(profiled(captured(calls)), REPLAYS * len(calls)):
                print(f"{span.start:10.1f}{span.end:10.1f}  {span.name[:120]}", flush=True)


if __name__ == "__main__":
    main()
