"""Times this checkout's layer beside another's, case by case and in turns.

Prints a JSON line for each case, and then a summary to stderr. The other checkout needs its C
extension built in place.
"""

import argparse
import itertools
import json
import multiprocessing
import operator
import statistics
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from cases import BYTES_PER_WEIGHT, MODELS, TOKENS

# The card's clock swings under load, so the two take many short turns, and each pair is compared.
LEAST_TURNS, SECONDS = 16, 0.3


def serve(checkout: Path, pipe: Connection) -> None:
    """One process can import only one cubin_loader."""
    sys.path.insert(0, str(checkout))
    import torch
    from cases import batches
    from ours import factory
    from reference import Weight
    from run import captured, replay_ms

    made, layer = (), None
    for case in iter(pipe.recv, None):
        name, fmt, tokens = case
        m = MODELS[name]
        if made[:2] != (name, fmt):
            layer = calls = graph = None
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            sizes = ((2 * m.intermediate, m.hidden), (m.hidden, m.intermediate))
            layer = factory(m, *(Weight.random(fmt, m.local_experts, *size) for size in sizes))
        if made != case:
            torch.manual_seed(tokens)
            calls = [partial(layer, batch) for batch in batches(m, tokens)]
            made, graph = case, captured(calls)
        pipe.send(1e3 * replay_ms(graph) / len(calls))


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
        for pipe in pipes.values():
            pipe.send(case)
        for pipe in pipes.values():
            pipe.recv()  # the first time is with the other's set-up beside it
        end = time.monotonic() + SECONDS
        while (turns := len(samples["ours"])) < LEAST_TURNS or time.monotonic() < end:
            for label in list(pipes)[:: -1 if turns % 2 else 1]:
                pipes[label].send(case)
                samples[label].append(pipes[label].recv())
        ratios[case] = statistics.median(map(operator.truediv, *samples.values()))
        row = dict(zip(("model", "format", "tokens"), case, strict=True))
        row |= {label: round(statistics.median(times), 2) for label, times in samples.items()}
        print(json.dumps(row | {"turns": turns, "ratio": round(ratios[case], 4)}), flush=True)
    for pipe in pipes.values():
        pipe.send(None)
    worst = max(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    print(f"{mean:.3f}x the other's time; at worst {ratios[worst]:.3f}x, {worst}", file=sys.stderr)


if __name__ == "__main__":
    main()
