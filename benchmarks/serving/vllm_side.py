"""One side's vLLM engine, in this process."""

import time
from collections.abc import Iterator
from typing import Any

import engine
import shape
from engine import CONTEXT, NEW, PROFILED, SETTLE, STEPS


class Side:
    def __init__(self) -> None:
        began = time.perf_counter()
        import vllm_loader  # noqa: F401
        from vllm import LLM, ModelRegistry
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

        ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
        self.make, self.importing = LLM, time.perf_counter() - began

    def start(self, folder: str, layers: int, batches: list[int], prefill: int) -> dict[str, Any]:
        began, cached = time.perf_counter(), engine.cached_tokens(batches, prefill)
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
        return engine.decode_rounds(list(self._steps(batch, CONTEXT, NEW)), batch)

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
        return engine.prefill_rounds(lambda: list(self._steps(1, tokens, 1))[-1][0])

    def decode_profile(self, batch: int) -> dict[str, list[float]]:
        steps = self._steps(batch, CONTEXT, 2 * SETTLE + PROFILED)
        for _ in range(SETTLE):
            next(steps)
        with engine.profile(PROFILED) as kernels:
            for _ in range(PROFILED):
                next(steps)
        list(steps)
        return kernels

    def prefill_profile(self, tokens: int) -> dict[str, list[float]]:
        with engine.profile(1) as kernels:
            list(self._steps(1, tokens, 1))
        return kernels

    def memory(self, _: int) -> dict[str, float]:
        from vllm_loader import RandomLoader

        return engine.memory(RandomLoader.peak_bytes)

    def spread(self, tokens: int) -> dict[str, float]:
        chosen: list[Any] = []
        self.llm.apply_model(lambda model: engine.watch_routing(model, chosen))
        list(self._steps(1, tokens, 1))
        return engine.spread(chosen)

    def _steps(self, batch: int, prompt: int, new: int) -> Iterator[tuple[float, int]]:
        """Runs random prompts. For each step, when it ended and how many sequences it served."""
        from vllm import SamplingParams

        core = self.llm.llm_engine
        how = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        for index, tokens in enumerate(engine.prompts(batch, prompt)):
            core.add_request(str(index), {"prompt_token_ids": tokens}, how)
        began = time.perf_counter()
        while core.has_unfinished_requests():
            if outputs := core.step():
                yield time.perf_counter() - began, len(outputs)


def _experts_class(model: Any) -> str:
    method = model.model.layers[0].mlp.experts.routed_experts.quant_method
    kind = type(method.moe_kernel.fused_experts)
    return f"{kind.__module__}.{kind.__name__}"


if __name__ == "__main__":
    engine.serve(Side)
