"""One side's SGLang engine. Its scheduler is another process, where a `Probe` takes the figures."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import engine
import shape
from engine import CONTEXT, NEW, PROFILED, SETTLE

VARIABLES = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",  # or a failed engine waits for a minute
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
}
HOPPERS = ("NVIDIA_H100_80GB_HBM3", "NVIDIA_H200")


class Side:
    def __init__(self) -> None:
        began, self.scratch = time.perf_counter(), Path(tempfile.mkdtemp(prefix="sglang-"))
        os.environ.update(VARIABLES)
        # By default, torch's store would listen on every address.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.scratch}/store"
        from sglang.srt.entrypoints.engine import Engine

        class Probed(Engine):
            run_scheduler_process_func = staticmethod(_run_scheduler)

        self.make, self.importing = Probed, time.perf_counter() - began

    def start(self, folder: str, layers: int, batches: list[int], prefill: int) -> dict[str, Any]:
        began, longest = time.perf_counter(), max(prefill, 8192)
        self.llm = self.make(
            model_path=folder,
            skip_tokenizer_init=True,
            disable_radix_cache=True,
            attention_backend="triton",
            sampling_backend="pytorch",
            grammar_backend="none",
            context_length=max(prefill, CONTEXT + NEW) + 16,
            max_running_requests=shape.padded(max(batches)),
            chunked_prefill_size=longest,
            max_prefill_tokens=2 * longest,
            cuda_graph_bs_decode=sorted({*map(shape.padded, batches)}),
            disable_prefill_cuda_graph=True,
            # With a cache of a fixed size, two engines can share the GPU.
            max_total_tokens=engine.cached_tokens(batches, prefill),
            mem_fraction_static=0.99,
            sleep_on_idle=True,
            log_level="info",
        )
        seconds = self.importing + time.perf_counter() - began
        return {"seconds": round(seconds, 1), **self._ask("describe")}

    def decode(self, batch: int) -> list[float]:
        return engine.decode_rounds(self._steps(batch, CONTEXT, NEW), batch)

    def prefill(self, tokens: int) -> list[float]:
        return engine.prefill_rounds(lambda: self._steps(1, tokens, 1)[0][0])

    def decode_profile(self, batch: int) -> Any:
        self._ask("profile", SETTLE, PROFILED)
        self._steps(batch, CONTEXT, 2 * SETTLE + PROFILED)
        return self._ask("profiled")

    def prefill_profile(self, tokens: int) -> Any:
        self._ask("profile", 0, 1)
        self._steps(1, tokens, 1)
        return self._ask("profiled")

    def memory(self, _: int) -> Any:
        return self._ask("memory")

    def spread(self, tokens: int) -> Any:
        self._ask("watch")
        self._steps(1, tokens, 1)
        return self._ask("spread")

    def _steps(self, batch: int, prompt: int, new: int) -> Any:
        how = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        self.llm.generate(input_ids=engine.prompts(batch, prompt), sampling_params=how)
        return self._ask("steps")

    def _ask(self, name: str, *arguments: int) -> Any:
        """SGLang's calls to its scheduler return nothing, so the answer goes through a file."""
        path = self.scratch / "answer.json"
        self.llm.collective_rpc("probe", name=name, arguments=arguments, path=str(path))
        return json.loads(path.read_text())


class Probe:
    loading_bytes = 0
    tuning = "SGLang's choice"

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._model = scheduler, scheduler.tp_worker.model_runner.model
        self._run, self._finish = scheduler.run_batch, scheduler.process_batch_result
        vars(scheduler).update(
            run_batch=self._launch, process_batch_result=self._end, probe=self._answer
        )
        self._launched, self._began, self._window = 0, 0.0, range(0)
        self._ended: list[tuple[float, int]] = []
        self._chosen: list[Any] = []
        self._profiling = ExitStack()

    def describe(self) -> dict[str, str]:
        layer = self._model.model.layers[0].mlp.experts
        if verdict := getattr(layer, "cubin_loader_verdict", None):
            return {"experts": verdict, "tiles": "ours"}
        return {"experts": type(layer.quant_method).__name__, "tiles": self.tuning}

    def steps(self) -> list[tuple[float, int]]:
        """For each since the engine was idle, when it ended and how many sequences it served."""
        return self._ended

    def profile(self, skipped: int, count: int) -> None:
        self._window = range(skipped, skipped + count)

    def profiled(self) -> dict[str, list[float]]:
        self._window = range(0)
        return self._kernels

    def memory(self) -> dict[str, float]:
        return engine.memory(self.loading_bytes)

    def watch(self) -> None:
        engine.watch_routing(self._model, self._chosen)

    def spread(self) -> dict[str, float]:
        return engine.spread(self._chosen)

    def _answer(self, name: str, arguments: list[int], path: str) -> None:
        Path(path).write_text(json.dumps(getattr(self, name)(*arguments)))

    def _launch(self, batch: Any) -> Any:
        if self._scheduler.last_batch is None:
            self._launched, self._began, self._ended = 0, time.perf_counter(), []
        if self._launched in self._window[:1]:
            self._kernels = self._profiling.enter_context(engine.profile(len(self._window)))
        result = self._run(batch)
        if self._launched in self._window[-1:]:
            self._profiling.close()
        self._launched += 1
        return result

    def _end(self, batch: Any, result: Any) -> None:
        self._finish(batch, result)
        self._ended.append((time.perf_counter() - self._began, len(batch.reqs)))


def _tune(folder: str, fp8: bool) -> str:
    """Gives SGLang the newest tuning that it ships for this card, or else for another Hopper."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as configs

    kind = ("fp8_w8a8", [128, 128]) if fp8 else (None, None)
    name = configs.get_config_file_name(shape.EXPERTS, shape.INTERMEDIATE, *kind)
    own = configs.get_device_name().replace(" ", "_")
    versions = sorted(Path(configs.__file__).with_name("configs").glob("triton_*"), reverse=True)
    shipped = (each / name.replace(own, card) for card in (own, *HOPPERS) for each in versions)
    best = next(filter(Path.exists, shipped))
    target = Path(folder, "configs", f"triton_{version('triton').replace('.', '_')}", name)
    target.parent.mkdir(parents=True)
    shutil.copyfile(best, target)
    return f"{best.parent.name}/{best.name}"


def _run_scheduler(*arguments: Any) -> None:
    import torch
    import weights
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

    def load(model: Any, _: object) -> None:
        weights.fill(model)
        if folder := os.environ.get("SGLANG_MOE_CONFIG_DIR"):
            Probe.tuning = _tune(folder, fp8=model.quant_config is not None)

    def load_model(*args: Any, run: Any = DefaultModelLoader.load_model, **kwargs: Any) -> Any:
        model = run(*args, **kwargs)
        Probe.loading_bytes = torch.cuda.max_memory_reserved()
        return model

    def loop(scheduler: Any, run: Callable[[Any], None] = Scheduler.run_event_loop) -> None:
        Probe(scheduler)
        run(scheduler)

    Qwen3MoeForCausalLM.load_weights, Scheduler.run_event_loop = load, loop
    DefaultModelLoader.load_model = load_model
    run_scheduler_process(*arguments)


if __name__ == "__main__":
    engine.serve(Side)
