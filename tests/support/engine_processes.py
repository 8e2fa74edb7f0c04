"""Real engines side by side on a GPU, and how their results are compared.

Each is a process, and leaves its log in pytest's temporary folder. ENGINE_SECONDS is how long they
may take.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).absolute().parents[1]
SAME_MODEL = 0.25  # a bound on `distance`; with another seed it is about 2
OUR_GEMMS = re.compile(r"hopper(::|4)gemm|direct(::|4)gemv")


def needs(*names):
    """Of the engines that a test reads, with fields such as {case} in them."""

    def mark(test):
        test.engines = names
        return test

    return mark


class Engine:
    def __init__(self, folder, command, variables, deadline):
        self.folder, self.deadline = folder, deadline
        path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(TESTS)])
        with (folder / "engine.log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables,
                cwd=folder,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    @property
    def log(self):
        return (self.folder / "engine.log").read_text(errors="replace")

    def fail(self, what):
        state = "still running" if self.process.poll() is None else "stopped"
        pytest.fail(f"{self.folder.name} ({state}) {what}:\n{self.log[-1500:]}", pytrace=False)

    def wait_for(self, what, attempt):
        while True:
            over = self.process.poll() is not None or time.monotonic() > self.deadline
            with suppress(OSError, KeyError, ValueError):
                return attempt()
            if over:
                self.fail(f"gave no {what!r}")
            time.sleep(0.25)

    def __getitem__(self, step):
        return self.wait_for(
            step, lambda: json.loads((self.folder / "RESULT.json").read_text())[step]
        )

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Engines(dict):
    """By name. `fields` gives the other fields of the names that a test of some case needs."""

    def __init__(self, request, folders, fields=lambda case: {}):
        self.root, self.wanted = folders.mktemp("engines"), set()
        self.deadline = time.monotonic() + float(os.environ.get("ENGINE_SECONDS", 900))
        for item in request.session.items:
            if getattr(item, "module", None) is request.module:
                case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
                for name in getattr(item.function, "engines", ()):
                    self.wanted.add(name.format(case=case, **fields(case) if case else {}))

    def start(self, name, command, variables, job=None):
        """Unless no chosen test needs it. A job's file is the command's last argument."""
        if name not in self.wanted:
            return None
        (folder := self.root / name).mkdir()
        if job:
            (path := folder / "JOB.json").write_text(json.dumps(job))
            command = [*command, path]
        self[name] = Engine(folder, command, variables, self.deadline)
        return self[name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for engine in self.values():
            engine.stop()


def distance(first, second):
    """The mean difference of log-probabilities."""
    return (torch.tensor(first) - torch.tensor(second)).abs().mean().item()


def launches(profile, pattern):
    return sum(count for name, count in profile.items() if pattern.search(name))


def assert_agreement(case, ours, stock, twin):
    """Of log-probabilities. The twin holds the same numbers, so only the kernels differ."""
    to, between = [distance(ours, stock), distance(ours, twin)], distance(stock, twin)
    print(
        f"{case}: ours to stock {to[0]:.4f}, to its twin {to[1]:.4f}, between those {between:.4f}"
    )
    # Two back ends that each round to FP8 in their own way lie 1.41 times as far apart as either
    # does from one that does not round.
    assert min(to) < 1.25 * between and to[0] < 1.75 * between
