"""Times each layout that the kernels read in place, against our own layout of the same format.

Whole layers run in CUDA graphs, over differently routed batches, so that L2 does not keep the
weights. Arguments name the models to run; the default is all.
"""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from cubin_loader import moe
from cubin_loader.integrations import flashinfer
from cubin_loader.moe.testing.samples import as_foreign, random_experts, transposed, with_scales_in

TOKENS = (1, 16, 128, 1024, 8192)
# Local experts, hidden size, intermediate size, all experts, top_k.
MODELS = {
    "qwen3-30b": (128, 2048, 768, 128, 8),
    "dsv3-tp8": (256, 7168, 256, 256, 8),
    "mixtral": (8, 4096, 14336, 8, 2),
}
SHUFFLED, BLOCKED = partial(as_foreign, shuffle=32), partial(as_foreign, shuffle=32, blocked=True)
LAYOUTS: dict[str | None, dict[str, Callable[[moe.Experts], moe.Experts]]] = {
    None: {
        "shuffled blocks": BLOCKED,
        "transposed": lambda experts: transposed(
            dataclasses.replace(experts, layout="interleaved")
        ),
    },
    "fp8_block": {
        "shuffled blocks": lambda experts: without_factors(as_foreign(experts, 16, True)),
        "BF16 scales": partial(with_scales_in, torch.bfloat16),
    },
    "fp8_tensor": {"shuffled": SHUFFLED},
    "nvfp4": {"shuffled": SHUFFLED},
    "mxfp4": {"shuffled": SHUFFLED},
    "int4": {"shuffled blocks": BLOCKED},
}
_SECONDS = 0.02  # of each of a case's turns


def without_factors(experts: moe.Experts) -> moe.Experts:
    """FlashInfer's call for block FP8 has no scalars."""
    none = {"unit": None, "multiplier": None, "divisor": None}
    sides = {s: dataclasses.replace(getattr(experts, s), **none) for s in ("gate_up", "down")}
    return dataclasses.replace(experts, **sides)


def many(count: int, hidden: int, intermediate: int, scheme: str | None) -> moe.Experts:
    """Copies of one random expert, which are far quicker to make."""
    one = random_experts(1, hidden, intermediate, scheme=scheme)
    sides = {}
    for side in ("gate_up", "down"):
        weights = getattr(one, side)
        parts = {"": weights} if scheme is None else vars(weights)
        parts = {
            name: part.expand(count, *part.shape[1:]).contiguous()
            for name, part in parts.items()
            if isinstance(part, torch.Tensor)
        }
        sides[side] = parts[""] if scheme is None else dataclasses.replace(weights, **parts)
    return dataclasses.replace(one, **sides)


def microseconds(layers: list[moe.Experts], tokens: int, total: int, top_k: int) -> list[float]:
    hidden, routing = layers[0].sizes.hidden, moe.Routing.renormalize(top_k)
    x = torch.randn(16 if tokens <= 16 else 2, tokens, hidden, device="cuda", dtype=torch.bfloat16)
    batches = list(zip(x, torch.randn(len(x), tokens, total, device="cuda"), strict=True))
    graphs = [torch.cuda.CUDAGraph() for _ in layers]
    for experts, graph in zip(layers, graphs, strict=True):
        moe.fused_moe(*batches[0], experts, routing)
        with torch.cuda.graph(graph):
            for batch in batches:
                moe.fused_moe(*batch, experts, routing)

    def seconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays

    replays, took = 1 + int(_SECONDS / seconds(graphs[0], 1)), [0.0] * len(layers)
    for turn in (*range(len(layers)), *reversed(range(len(layers)))):  # the card warms meanwhile
        took[turn] += seconds(graphs[turn], replays) / 2 / len(batches) * 1e6
    return took


def lines(model: str) -> Iterator[str]:
    local, hidden, intermediate, total, top_k = MODELS[model]
    for scheme, layouts in LAYOUTS.items():
        ours = many(local, hidden, intermediate, scheme)
        layers = [ours, *(stored(ours) for stored in layouts.values())]
        times = [microseconds(layers, tokens, total, top_k) for tokens in TOKENS]
        for index, name in enumerate(layouts, 1):
            cells = [f"{each[index] / each[0]:.2f} ({each[index]:.0f})" for each in times]
            yield f"| {model} | {scheme or 'bf16'} | {name} | {' | '.join(cells)} |"


def host_microseconds() -> float:
    """Of an eager FlashInfer call whose weights are new views each time."""
    bf16 = {"dtype": torch.bfloat16, "device": "cuda"}
    first, second = (torch.randn(8, *shape, 64, **bf16) for shape in ((4, 256), (2, 256)))
    x, logits = torch.randn(1, 256, **bf16), torch.randn(1, 8, **bf16)
    views = [(first[:], second[:]) for _ in range(1001)]
    flashinfer.trtllm_bf16_moe(logits, None, x, *views.pop(), 8, 2, None, None, 128, 0, 8)
    start = time.perf_counter()
    for pair in views:
        flashinfer.trtllm_bf16_moe(logits, None, x, *pair, 8, 2, None, None, 128, 0, 8)
    return (time.perf_counter() - start) / len(views) * 1e6


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}: time over our own layout's (and microseconds)")
    print(f"| Model | Format | Layout | {' | '.join(map(str, TOKENS))} |")
    for model in sys.argv[1:] or MODELS:
        for line in lines(model):
            print(line, flush=True)
    print(f"Host time of trtllm_bf16_moe: {host_microseconds():.0f} us")


if __name__ == "__main__":
    main()
