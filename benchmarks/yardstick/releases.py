"""Times this checkout's layer beside another's, case by case and in turns.

Prints a JSON line for each case, and then a summary to stderr. The other checkout needs its C
extension built in place.
"""

import argparse
import json
import multiprocessing
import operator
import statistics
import sys
import time
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from cases import ALL_MODELS, add_case_options, chosen_cases

# The card's clock swings under load, so the two take many short turns, and each pair is compared.
LEAST_TURNS = 16


def serve(checkout: Path, pipe: Connection) -> None:
    """One process can import only one cubin_loader."""
    sys.path.insert(0, str(checkout))
    import torch
    from cases import batches
    from ours import factory
    from reference import random_weights
    from timing import captured, replay_ms

    made = layer = None
    for case in iter(pipe.recv, None):
        m = ALL_MODELS[case.model]
        if not made or (made.model, made.format) != (case.model, case.format):
            layer = calls = graph = None
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            layer = factory(m, *random_weights(m, case.format))
        if made != case:
            calls = [partial(layer, batch) for batch in batches(m, case.tokens, case.skew)]
            made, graph = case, captured(calls)
        pipe.send(1e3 * replay_ms(graph) / len(calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each case, at least")
    add_case_options(parser)
    options = parser.parse_args()
    checkouts = {"ours": Path(__file__).resolve().parents[2], "other": options.other}
    context, pipes, ratios = multiprocessing.get_context("spawn"), {}, {}
    for label, checkout in checkouts.items():
        pipes[label], theirs = context.Pipe()
        context.Process(target=serve, args=(checkout.resolve(), theirs), daemon=True).start()
        theirs.close()
    for case in chosen_cases(options):
        samples: dict[str, list[float]] = {label: [] for label in pipes}
        for pipe in pipes.values():
            pipe.send(case)
        for pipe in pipes.values():
            pipe.recv()  # the first time is with the other's set-up beside it
        end = time.monotonic() + options.seconds
        while (turns := len(samples["ours"])) < LEAST_TURNS or time.monotonic() < end:
            for label in list(pipes)[:: -1 if turns % 2 else 1]:
                pipes[label].send(case)
                samples[label].append(pipes[label].recv())
        ratios[case] = statistics.median(map(operator.truediv, *samples.values()))
        row = asdict(case)
        row |= {label: round(statistics.median(times), 2) for label, times in samples.items()}
        print(json.dumps(row | {"turns": turns, "ratio": round(ratios[case], 4)}), flush=True)
    for pipe in pipes.values():
        pipe.send(None)
    worst = max(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    print(f"{mean:.3f}x the other's time; at worst {ratios[worst]:.3f}x, {worst}", file=sys.stderr)


if __name__ == "__main__":
    main()
