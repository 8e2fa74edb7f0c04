"""Host time of one MoE layer: eager, compiled, and at a token count not seen before."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from cubin_loader import moe
from cubin_loader.moe.testing.samples import random_experts

CALLS = 20  # few enough that the stream's queue never fills
ROUNDS = 300
EXPERTS, HIDDEN, TOP_K = 8, 128, 2


def batch(tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    return x, torch.randn(tokens, EXPERTS, device="cuda")


def microseconds(call: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


@torch.no_grad()
def main() -> None:
    experts, routing = random_experts(EXPERTS, HIDDEN, 64), moe.Routing.renormalize(TOP_K)
    layer = moe.Layer(experts, routing)
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    nothing = torch.compile(lambda x: x + 1, fullgraph=True)
    ways: dict[str, Callable[[], object]] = {}
    for tokens in (1, 16, 64):
        x, logits = batch(tokens)
        ways[f"Layer, {tokens}"] = partial(layer, x, logits)
        ways[f"fused_moe, {tokens}"] = partial(moe.fused_moe, x, logits, experts, routing)
        ways[f"compiled Layer, {tokens}"] = partial(compiled, x, logits)
    ways |= {"torch.add": partial(torch.add, x, x), "compiled x + 1": partial(nothing, x)}
    samples: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):  # in turn, so that drift reaches them all alike
        for name, call in ways.items():
            samples[name].append(microseconds(call, CALLS))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, times in sorted(samples.items()):
        print(f"{name:22}{statistics.median(times):7.1f} us")

    layer.preload(4096)
    layer(*batch(4096))  # so that torch's allocator has the memory
    more = []
    for tokens in random.Random(0).sample(range(65, 4096), 500):
        call = partial(layer, *batch(tokens))
        more.append(microseconds(call, 1) - microseconds(call, 1))
    middle, most = statistics.median(more), statistics.quantiles(more, n=10)[-1]
    print(f"A new token count takes {middle:.1f} us more, and nine in ten at most {most:.1f}")


if __name__ == "__main__":
    main()
