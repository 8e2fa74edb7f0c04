"""What is measured of one side's engine, whichever engine it is."""

import json
import os
import random
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import shape

CONTEXT = 64  # each sequence's prompt, when decoding
SETTLE, STEPS, ROUNDS = 8, 16, 3  # untimed steps on either side, steps in a round, timed rounds
NEW = 2 * SETTLE + ROUNDS * STEPS  # with CONTEXT, it must fill whole blocks of the cache
PROFILED = 8  # decode steps
PREFILLS = 5  # timed, after two to warm up


def cached_tokens(batches: Sequence[int], prefill: int) -> int:
    return max(max(batches) * (CONTEXT + NEW), prefill) + 1024


def prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(shape.VOCABULARY), k=length) for _ in range(count)]


def decode_rounds(steps: Sequence[tuple[float, int]], batch: int) -> list[float]:
    """Milliseconds for a step, in each round, from when each ended and how many it served."""
    steps = steps[SETTLE : SETTLE + ROUNDS * STEPS + 1]
    if {tokens for _, tokens in steps} != {batch}:
        raise RuntimeError(f"a batch of {batch} was split over the steps")
    ends = [at for at, _ in steps[::STEPS]]
    return [round((b - a) / STEPS * 1e3, 4) for a, b in pairwise(ends)]


def prefill_rounds(seconds: Callable[[], float]) -> list[float]:
    """Milliseconds for one prompt, in each round."""
    return [round(seconds() * 1e3, 3) for _ in range(2 + PREFILLS)][2:]


@contextmanager
def profile(steps: int) -> Iterator[dict[str, list[float]]]:
    """Each kernel's launches and microseconds in a step. An overlap counts for the earlier one."""
    import torch

    kernels, reached = defaultdict(lambda: [0.0, 0.0]), 0.0
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        yield kernels
        torch.cuda.synchronize()
    events = [e for e in recorded.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, reached = max(event.time_range.start, reached), max(event.time_range.end, reached)
        kernels[event.name[:200]][0] += 1 / steps
        kernels[event.name[:200]][1] += (reached - start) / steps


def memory(loading_bytes: int) -> dict[str, float]:
    import torch

    peaks = {"loading_gib": loading_bytes, "peak_gib": torch.cuda.max_memory_reserved()}
    return {name: round(size / 2**30, 2) for name, size in peaks.items()}


def watch_routing(model: Any, chosen: list[Any]) -> None:
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(
            lambda gate, x, out: chosen.append(out[0].topk(shape.TOP_K).indices)
        )


def spread(chosen: Sequence[Any]) -> dict[str, float]:
    """Of one long prompt's tokens over the experts."""
    import torch

    loads = torch.stack([ids.flatten().bincount(minlength=shape.EXPERTS) for ids in chosen])
    return {
        "busiest_over_mean": round((loads.amax(1) / loads.float().mean(1)).mean().item(), 2),
        "experts_of_16_tokens": sum(len(ids[-16:].unique()) for ids in chosen) / len(chosen),
    }


def serve(make: Callable[[], object]) -> None:
    """Reads [method, arguments...] as JSON lines, and answers each with one."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever else prints goes to the log
    random.seed(0)
    side = make()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = getattr(side, name)(*arguments)
        except Exception:  # a start takes too long to lose the other figures
            if name == "start":
                raise
            answer = traceback.print_exc()
        print(json.dumps(answer), file=answers, flush=True)
