"""Times every GEMM variant of a pack by itself, for fitting the cost model and pruning variants.

Prints one JSON line for each case. Each figure is that of the whole layer with a pair of kernels
forced. One of the pair is varied at a time.
"""

import argparse
import itertools
import json
from functools import partial

import torch
from cases import ALL_MODELS, SCORED_FORMATS, Batch, batches
from ours import experts_of, routing_of
from reference import random_weights
from timing import time_us

import cubin_loader
from cubin_loader import moe
from cubin_loader.moe.projections import tile_sides


def plausible(attributes: dict, rows: float) -> bool:
    """Leaves out tiles that are far too narrow, which are slow to time, or far too wide."""
    if attributes["family"] != "hopper":
        return attributes["family"] == "direct"
    tokens, _ = tile_sides(attributes)
    return min(rows / 2, 128) <= tokens <= max(32, 6 * rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pack", default="moe")
    parser.add_argument("--models", nargs="+", default=list(ALL_MODELS), choices=ALL_MODELS)
    parser.add_argument("--formats", nargs="+", default=SCORED_FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 128, 512, 1024, 8192])
    args = parser.parse_args()
    pack = cubin_loader.open_pack(args.pack)
    entries = {entry.name: entry.attributes for entry in pack.manifest.kernels}
    for name, fmt in itertools.product(args.models, args.formats):
        m = ALL_MODELS[name]
        experts = experts_of(m, *random_weights(m, fmt))

        def layer(batch: Batch, force: tuple[str, ...], m=m, experts=experts) -> torch.Tensor:
            routing = routing_of(m, batch.bias)
            return moe.fused_moe(
                batch.hidden_states, batch.logits, experts, routing, pack=pack, force=force
            )

        for tokens in args.tokens:
            inputs, rows = batches(m, tokens), tokens * m.top_k / m.experts
            valid = moe.tactics(experts, tokens, m.top_k, pack=pack)
            useful = [pair for pair in valid if all(plausible(entries[n], rows) for n in pair)]
            tactics = [
                (),
                *(pair for pair in useful if set(pair) & set(useful[0]) or "direct" in pair[0]),
            ]
            times = {
                " ".join(force) or "default": round(
                    time_us([partial(layer, b, force) for b in inputs], 10), 1
                )
                for force in tactics
            }
            print(json.dumps({"model": name, "format": fmt, "tokens": tokens, **times}), flush=True)


if __name__ == "__main__":
    main()
