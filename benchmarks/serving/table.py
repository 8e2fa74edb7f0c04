"""Times vLLM or SGLang with and without the plugin, on Qwen3-30B-A3B's shape with random weights.

Each side starts once, with empty compile caches. If both fit on the GPU they start together, and
then take turns. The logs and every figure are left in --out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

import shape

HERE = Path(__file__).absolute().parent
BATCHES = (1, 2, 3, 4, 7, 9, 16, 33, 64, 100, 129, 256)
TUNERS = 4  # processes, since most of their time is Triton's compiler
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Child:
    """One of this folder's scripts, which answers in JSON lines."""

    def __init__(self, folder: Path, command: Sequence[object], **variables: str) -> None:
        folder.mkdir()
        self.name, self.log = folder.name, folder / "engine.log"
        for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            variables[name] = str(folder / name.lower())
        with self.log.open("w") as log:
            self.process: Any = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=os.environ | VARIABLES | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def send(self, *request: object) -> None:
        with suppress(BrokenPipeError):  # `answer` reports it
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self) -> Any:
        for line in self.process.stdout:
            with suppress(ValueError):
                return json.loads(line)
        raise RuntimeError(f"{self.name} stopped; {self.log} ends:\n{self.log.read_text()[-1500:]}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def tune(args: argparse.Namespace, stack: ExitStack) -> None:
    counts, tuners = sorted({*map(shape.padded, args.batches), args.prefill}), []
    for index in range(min(TUNERS, len(counts))):
        command = [HERE / "tunings.py", args.format, args.out / "lock", *counts[index::TUNERS]]
        tuners.append(Child(args.out / f"tuner-{index}", command))
        stack.callback(tuners[-1].stop)
    answers = [tuner.answer() for tuner in tuners]
    for tuner, answer in zip(tuners, answers, strict=True):
        tuner.stop()
        record(args, "stock", "tunings", answer)
    best = {count: tiling for answer in answers for count, tiling in answer["best"].items()}
    (args.out / answers[0]["file"]).write_text(json.dumps(best))


def record(args: argparse.Namespace, side: str, request: str, answer: Any) -> None:
    with (args.out / "figures.jsonl").open("a") as file:
        row = {"format": args.format, "side": side, "request": request, "answer": answer}
        print(json.dumps(row), file=file)


def measure(args: argparse.Namespace, sides: Sequence[Child], figures: dict[str, Any]) -> None:
    def keep(side: Child, request: str) -> None:
        figures[request] = figures.get(request, {}) | {side.name: side.answer()}
        record(args, side.name, request, figures[request][side.name])

    for side in sides:
        side.send("start", str(args.out), args.layers, args.batches, args.prefill)
    for side in sides:
        keep(side, "start")
    requests = [("decode", batch) for batch in args.batches]
    requests += [("host", args.batches[0])] if args.engine == "vllm" else []
    requests += [("prefill", args.prefill)]
    requests += [("prefill_profile", args.prefill), ("decode_profile", args.batches[0])]
    for name, size in (*requests, ("memory", 0), ("spread", args.prefill)):
        for side in sides:
            side.send(name, size)
            keep(side, f"{name} {size}")
    for side in sides:
        side.stop()


def moe_microseconds(own: dict[str, list[float]], other: dict[str, list[float]]) -> float:
    """The time of the launches that the other side does not make. The rest is the same model."""
    return sum(
        time * max(0, 1 - other.get(name, [0])[0] / count) for name, (count, time) in own.items()
    )


def show(engine: str, figures: dict[str, Any]) -> None:
    print(f"| | {ENGINES[engine]} | With the plugin | Ratio |\n|---|---|---|---|")
    for request, both in figures.items():
        if len(both) < 2 or None in both.values():
            print(f"| {request} | a side failed; see its log: {str(both)[:100]} | | |")
            continue
        stock, ours = both["stock"], both["ours"]
        if isinstance(stock, list):
            cells = [f"{median(r):.2f} ({min(r):.2f} to {max(r):.2f})" for r in (stock, ours)]
            print(f"| {request}, ms | {' | '.join(cells)} | {median(stock) / median(ours):.3f} |")
        elif "profile" in request:
            times = moe_microseconds(stock, ours), moe_microseconds(ours, stock)
            wholes = [sum(time for _, time in side.values()) for side in (stock, ours)]
            cells = [f"{t / 1e3:.2f} of {w / 1e3:.2f}" for t, w in zip(times, wholes, strict=True)]
            print(f"| {request}, MoE's GPU ms | {' | '.join(cells)} | {times[0] / times[1]:.3f} |")
        else:
            for name in stock:
                print(f"| {request.split()[0]}: {name} | {stock[name]} | {ours[name]} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="vllm")
    parser.add_argument("--format", choices=shape.FORMATS, default="bf16")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--prefill", type=int, default=8192, help="tokens in the one long prompt")
    parser.add_argument("--default-tiles", action="store_true", help="leave the engine untuned")
    parser.add_argument("--out", type=Path, help="an empty folder; by default a temporary one")
    args = parser.parse_args()
    if (args.engine, args.format) == ("sglang", "int4"):
        parser.error("SGLang is timed in bf16 and fp8 only")
    args.out = (args.out or Path(tempfile.mkdtemp(prefix="serving-"))).absolute()
    args.out.mkdir(parents=True, exist_ok=True)
    if (args.out / "config.json").exists():
        parser.error(f"{args.out} holds an earlier run, whose caches are not cold")
    (args.out / "config.json").write_text(json.dumps(shape.config(args.format, args.layers)))
    print(f"{args.format}, {args.layers} layers, in {args.out}", flush=True)

    figures: dict[str, Any] = {}
    with ExitStack() as stack:
        stack.callback(show, args.engine, figures)
        sides = []
        for name, setting in (("ours", "strict"), ("stock", "0")):
            variables = {f"CUBIN_LOADER_{args.engine.upper()}": setting}
            if args.engine == "vllm":
                variables["VLLM_TUNED_CONFIG_FOLDER"] = str(args.out)
            elif not args.default_tiles:  # the side puts a tuning there
                variables["SGLANG_MOE_CONFIG_DIR"] = str(args.out / name)
            sides.append(Child(args.out / name, [HERE / f"{args.engine}_side.py"], **variables))
            stack.callback(sides[-1].stop)
        # Marlin has no tunings.
        if args.engine == "vllm" and not args.default_tiles and args.format != "int4":
            tune(args, stack)
        both_fit = args.layers * {"bf16": 4, "fp8": 2, "int4": 1}[args.format] <= 96  # in 80 GB
        for group in [sides] if both_fit else [[side] for side in sides]:
            measure(args, group, figures)


if __name__ == "__main__":
    main()
