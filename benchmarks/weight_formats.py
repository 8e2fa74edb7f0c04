"""Times INT4 with zero points beside symmetric INT4, and W4A8 and 8-bit formats beside block FP8.

It times as in_place.py does. Arguments name the models to run; the default is two of them.
"""

import sys
from dataclasses import replace

import torch
from in_place import MODELS, TOKENS, many, microseconds

from cubin_loader import moe

# Each scheme of `quantize` or `w4a8`, with those that are timed beside it.
BESIDE = {
    "int4_128": ["int4_zp_128", "w4a8"],
    "int4": ["int4_zp"],
    "fp8_block": ["int8_128", "mxfp8", "w4a8"],
}


def layer(local: int, hidden: int, intermediate: int, scheme: str) -> moe.Experts:
    if scheme == "w4a8":
        return replace(many(local, hidden, intermediate, "int4_128"), fp8_activations=True)
    return many(local, hidden, intermediate, scheme)


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}: time over the other scheme's (and microseconds)")
    print(f"| Scheme | Beside | Model | {' | '.join(map(str, TOKENS))} |")
    for usual, schemes in BESIDE.items():
        for model in sys.argv[1:] or ("qwen3-30b", "mixtral"):
            local, hidden, intermediate, total, top_k = MODELS[model]
            layers = [layer(local, hidden, intermediate, scheme) for scheme in (usual, *schemes)]
            times = [microseconds(layers, tokens, total, top_k) for tokens in TOKENS]
            for index, scheme in enumerate(schemes, 1):
                cells = [f"{each[index] / each[0]:.2f} ({each[index]:.0f})" for each in times]
                print(f"| {scheme} | {usual} | {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
