"""Finds the fastest of vLLM's tilings for some token counts: tunings.py FORMAT LOCK COUNT...

vLLM ships none for this shape on the H100. So its default and its tuning for the H200 both run.
It prints the name of the file that vLLM would read, and the winners.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from shape import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K
from vllm.model_executor.layers.fused_moe import config, fused_moe, override_config

ROUTINGS = 4  # in one graph, so that a call does not find its experts in L2


def candidates(tokens: int, dtype: str | None, block: list[int] | None) -> list[dict[str, int]]:
    found = [
        fused_moe.get_default_config(tokens, EXPERTS, INTERMEDIATE, HIDDEN, TOP_K, dtype, block)
    ]
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if block else ""
    name = f"E={EXPERTS},N={INTERMEDIATE},device_name=NVIDIA_H200{suffix}.json"
    shipped = json.loads((Path(fused_moe.__file__).with_name("configs") / name).read_text())
    nearest = min(filter(str.isdigit, shipped), key=lambda count: abs(int(count) - tokens))
    return [*found, shipped[nearest]]


def microseconds(calls: list[partial[torch.Tensor]], tiling: dict[str, int], lock: str) -> float:
    with override_config(tiling):
        calls[0]()  # compiles it
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for call in calls:
                call()
    times = []
    with FileLock(lock):
        for _ in range(30):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return min(times) * 1e3 / len(calls)


def main() -> None:
    kind, lock, *counts = sys.argv[1:]
    torch.set_default_device("cuda")
    shapes = ((EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE))
    weights = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    dtype, block, quantization = None, None, None
    if kind == "fp8":
        dtype, block = "fp8_w8a8", [128, 128]
        weights = [each.to(torch.float8_e4m3fn) for each in weights]
        first, second = (torch.full((e, n // 128, k // 128), 0.02) for e, n, k in shapes)
        quantization = config.fp8_w8a8_moe_quant_config(first, second, block_shape=block)
    layer, best, times = partial(fused_moe.fused_experts, quant_config=quantization), {}, {}
    for tokens in map(int, counts):
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16)
        routings = [torch.randn(tokens, EXPERTS).softmax(1).topk(TOP_K) for _ in range(ROUTINGS)]
        calls = [partial(layer, x, *weights, shares, ids.int()) for shares, ids in routings]
        tilings = candidates(tokens, dtype, block)
        times[tokens] = [round(microseconds(calls, tiling, lock), 1) for tiling in tilings]
        best[tokens] = tilings[times[tokens].index(min(times[tokens]))]
    name = fused_moe.get_config_file_name(EXPERTS, INTERMEDIATE, dtype, block)
    print(json.dumps({"file": name, "best": best, "default_and_h200_us": times}))


if __name__ == "__main__":
    main()
