"""What the process of a real engine does, whichever engine it is. It runs as SCRIPT JOB.json"""

import json
import random
import sys
import time
from pathlib import Path

BEGAN = time.perf_counter()


def prompts(count, length):
    generator = random.Random(length)
    return [generator.choices(range(512), k=length) for _ in range(count)]


def through_graphs(decode, scores):
    """Decodes padded batches through full graphs, after prefills through piecewise ones.

    Then it scores the same tokens in one batch that is too large for any graph.
    """
    starts = [prompts(count, 12 // count + 1) for count in (1, 3, 9)]
    decoded = [each for batch in starts for each in decode(batch)]
    whole = [p + tokens for p, (tokens, _) in zip(sum(starts, []), decoded, strict=True)]  # noqa: RUF017
    rescored = [row[-12:] for row in scores(whole)]
    return {"decoded": [values for _, values in decoded], "rescored": rescored}


def run_job(start, tasks):
    """Adds to RESULT.json, beside the job, after each step. So a failure keeps the others."""
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    engine = start(job)
    results = {"seconds to start": time.perf_counter() - BEGAN}
    for name, value in tasks[job["task"]](engine, job):
        results[name] = value
        path.with_name("RESULT.json").write_text(json.dumps(results))
