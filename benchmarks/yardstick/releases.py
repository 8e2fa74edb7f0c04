"""Times this checkout's layer beside another's, case by case and in turns.

Prints a JSON line for each case, and then a summary to stderr. The other checkout needs its C
extension built in place.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from cases import BYTES_PER_WEIGHT, MODELS, TOKENS

TURNS = 6


def serve(checkout: Path, pipe: Connection) -> None:
    """One process can import only one cubin_loader."""
    sys.path.insert(0, str(checkout))
    import torch
    from cases import batches
    from ours import factory
    from reference import Weight
    from run import time_us

    made = layer = None
    for name, fmt, tokens in iter(pipe.recv, None):
        m = MODELS[name]
        if made != (name, fmt):
            layer, made = None, (name, fmt)
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            sizes = ((2 * m.intermediate, m.hidden), (m.hidden, m.intermediate))
            layer = factory(m, *(Weight.random(fmt, m.local_experts, *size) for size in sizes))
        torch.manual_seed(tokens)
        pipe.send(time_us([partial(layer, batch) for batch in batches(m, tokens)], 15))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    checkouts = {"ours": Path(__file__).resolve().parents[2], "other": parser.parse_args().other}
    context, pipes, ratios = multiprocessing.get_context("spawn"), {}, {}
    for label, checkout in checkouts.items():
        pipes[label], theirs = context.Pipe()
        context.Process(target=serve, args=(checkout.resolve(), theirs), daemon=True).start()
        theirs.close()
    for case in itertools.product(MODELS, BYTES_PER_WEIGHT, TOKENS):
        samples: dict[str, list[float]] = {label: [] for label in pipes}
        for turn in range(TURNS):  # so that a warm card favours neither
            for label in list(pipes)[:: -1 if turn % 2 else 1]:
                pipes[label].send(case)
                samples[label].append(round(pipes[label].recv(), 2))
        ratios[case] = statistics.median(samples["ours"]) / statistics.median(samples["other"])
        row = dict(zip(("model", "format", "tokens"), case, strict=True)) | samples
        print(json.dumps(row | {"ratio": round(ratios[case], 4)}), flush=True)
    for pipe in pipes.values():
        pipe.send(None)
    worst = max(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    print(f"{mean:.3f}x the other's time; at worst {ratios[worst]:.3f}x, {worst}", file=sys.stderr)


if __name__ == "__main__":
    main()
