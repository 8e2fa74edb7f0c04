"""One side's engine. It reads [function, arguments...] as JSON lines, and answers each with one."""

import json
import os
import random
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import shape

CONTEXT = 64  # each sequence's prompt, when decoding
SETTLE, STEPS, ROUNDS = 8, 16, 3  # untimed steps on either side, steps in a round, timed rounds
NEW = 2 * SETTLE + ROUNDS * STEPS  # with CONTEXT, it must fill whole blocks of the cache
PROFILED = 8  # decode steps
PREFILLS = 5  # timed, after two to warm up


class Side:
    def __init__(self) -> None:
        began = time.perf_counter()
        import weights  # noqa: F401
        from vllm import LLM, ModelRegistry
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

        ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
        self.make, self.importing = LLM, time.perf_counter() - began

    def start(self, folder: str, layers: int, batches: list[int], prefill: int) -> dict[str, Any]:
        began, cached = time.perf_counter(), max(max(batches) * (CONTEXT + NEW), prefill) + 1024
        self.llm = self.make(
            folder,
            load_format="random",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=max(prefill, CONTEXT + NEW) + 16,
            max_num_seqs=shape.padded(max(batches)),
            max_num_batched_tokens=max(prefill, 8192),
            compilation_config={"cudagraph_capture_sizes": sorted({*map(shape.padded, batches)})},
            # With a cache of a fixed size, two engines can share the GPU.
            kv_cache_memory_bytes=cached * layers * shape.KV_BYTES,
            gpu_memory_utilization=0.05,
        )
        seconds = self.importing + time.perf_counter() - began
        [kind] = self.llm.apply_model(_experts_class)
        return {"seconds": round(seconds, 1), "experts": kind}

    def decode(self, batch: int) -> list[float]:
        """Milliseconds for a step, in each round."""
        steps = list(self._steps(batch, CONTEXT, NEW))[SETTLE : SETTLE + ROUNDS * STEPS + 1]
        if {tokens for _, tokens in steps} != {batch}:
            raise RuntimeError(f"a batch of {batch} was split over the steps")
        ends = [at for at, _ in steps[::STEPS]]
        return [round((b - a) / STEPS * 1e3, 4) for a, b in pairwise(ends)]

    def host(self, batch: int) -> list[float]:
        """The host's own milliseconds for each of some steps. No step can be quicker."""
        import torch

        times, began = [], time.perf_counter()
        for _ in self._steps(batch, CONTEXT, 2 * SETTLE + STEPS):
            times.append(round((time.perf_counter() - began) * 1e3, 4))
            torch.cuda.synchronize()
            began = time.perf_counter()
        return times[SETTLE:-SETTLE]

    def prefill(self, tokens: int) -> list[float]:
        """Milliseconds for one prompt, in each round."""
        rounds = [list(self._steps(1, tokens, 1))[-1][0] for _ in range(2 + PREFILLS)]
        return [round(seconds * 1e3, 3) for seconds in rounds[2:]]

    def decode_profile(self, batch: int) -> dict[str, list[float]]:
        steps = self._steps(batch, CONTEXT, 2 * SETTLE + PROFILED)
        for _ in range(SETTLE):
            next(steps)
        kernels = _profile(lambda: [next(steps) for _ in range(PROFILED)], PROFILED)
        list(steps)
        return kernels

    def prefill_profile(self, tokens: int) -> dict[str, list[float]]:
        return _profile(lambda: list(self._steps(1, tokens, 1)), 1)

    def memory(self, _: int) -> dict[str, float]:
        import torch
        from weights import RandomLoader

        peaks = {
            "loading_gib": RandomLoader.peak_bytes,
            "peak_gib": torch.cuda.max_memory_reserved(),
        }
        return {name: round(size / 2**30, 2) for name, size in peaks.items()}

    def spread(self, tokens: int) -> dict[str, float]:
        """Of one long prompt's tokens over the experts."""
        import torch

        chosen = []

        def watch(model: Any) -> None:
            for layer in model.model.layers:
                layer.mlp.gate.register_forward_hook(
                    lambda gate, x, out: chosen.append(out[0].topk(shape.TOP_K).indices)
                )

        self.llm.apply_model(watch)
        list(self._steps(1, tokens, 1))
        loads = torch.stack([ids.flatten().bincount(minlength=shape.EXPERTS) for ids in chosen])
        return {
            "busiest_over_mean": round((loads.amax(1) / loads.float().mean(1)).mean().item(), 2),
            "experts_of_16_tokens": sum(len(ids[-16:].unique()) for ids in chosen) / len(chosen),
        }

    def _steps(self, batch: int, prompt: int, new: int) -> Iterator[tuple[float, int]]:
        """Runs random prompts. For each step, when it ended and how many sequences it served."""
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        how = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        for index in range(batch):
            tokens = random.choices(range(shape.VOCABULARY), k=prompt)
            engine.add_request(str(index), {"prompt_token_ids": tokens}, how)
        began = time.perf_counter()
        while engine.has_unfinished_requests():
            if outputs := engine.step():
                yield time.perf_counter() - began, len(outputs)


def _experts_class(model: Any) -> str:
    method = model.model.layers[0].mlp.experts.routed_experts.quant_method
    kind = type(method.moe_kernel.fused_experts)
    return f"{kind.__module__}.{kind.__name__}"


def _profile(work: Callable[[], object], steps: int) -> dict[str, list[float]]:
    """Each kernel's launches and microseconds in a step. An overlap counts for the earlier one."""
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    kernels, reached = defaultdict(lambda: [0.0, 0.0]), 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, reached = max(event.time_range.start, reached), max(event.time_range.end, reached)
        kernels[event.name[:200]][0] += 1 / steps
        kernels[event.name[:200]][1] += (reached - start) / steps
    return kernels


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever else prints goes to the log
    random.seed(0)
    side = Side()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = getattr(side, name)(*arguments)
        except Exception:  # a start takes too long to lose the other figures
            if name == "start":
                raise
            answer = traceback.print_exc()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
