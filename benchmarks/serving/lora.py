"""Times one MoE block of Qwen3-30B-A3B's shape with LoRA in vLLM, on its back end and on ours.

Both are vLLM's real layer, router and LoRA buffers, in CUDA graphs, with no engine around them.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import shape

os.environ.update(CUBIN_LOADER_VLLM="strict", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import torch
import vllm_loader  # noqa: F401
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.v1.worker.workspace import init_workspace_manager

from cubin_loader import tuning

DEVICE, SLOTS, LONGEST = "cuda", 8, 8192
TOLERANCE = 0.08  # between the two, each of which may round its activations to FP8


class Side:
    def __init__(self, folder: str, plugin: str, rank: int) -> None:
        lora = {"enable_lora": True, "max_loras": SLOTS, "max_lora_rank": rank}
        self.config = config = EngineArgs(
            folder,
            load_format="random",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=LONGEST,
            max_num_batched_tokens=LONGEST,
            **lora,
        ).create_engine_config()
        os.environ["CUBIN_LOADER_VLLM"] = plugin
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
                initialize_model_parallel()
                init_workspace_manager(torch.device(DEVICE))
            model = get_model_loader(config.load_config).load_model(config, config.model_config)
            self.block = model.model.layers[0].mlp
            wrapped = FusedMoEWithLoRA(self.block.experts)
            wrapped.create_lora_weights(SLOTS, config.lora_config, config.model_config.hf_config)
            self.state = PunicaWrapperGPU(LONGEST, LONGEST, DEVICE, lora_config=config.lora_config)
            wrapped.set_mapping(self.state)
        torch.manual_seed(0)
        hidden, inner = shape.HIDDEN, shape.INTERMEDIATE
        for index in range(SLOTS):
            a = [_factor(rank, width) for width in (hidden, inner, hidden)]
            wrapped.set_lora(
                index, a, [_factor(width, rank) / 4 for width in (inner, hidden, inner)]
            )

    def runner(self, x: torch.Tensor, adapters: int) -> Callable[[], torch.Tensor]:
        """Each adapter has a run of the tokens. vLLM numbers them from 1."""
        numbers = [1 + token * adapters // len(x) for token in range(len(x))]
        slots = list(range(1, SLOTS + 1))
        self.state.update_metadata(
            LoRAMapping(numbers, numbers), slots, SLOTS + 1, shape.VOCABULARY
        )
        return partial(self._run, x)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        with set_forward_context(None, self.config, num_tokens=len(x)):
            return self.block(x)


def _factor(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(shape.EXPERTS, rows, columns, device=DEVICE) * columns**-0.5


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="bf16", choices=shape.FORMATS)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, nargs="+", default=[LONGEST, 1024, 64, 8, 1])
    options = parser.parse_args()
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config(options.format, 1)))
        sides = [Side(folder, plugin, options.rank) for plugin in ("0", "strict")]
        # The largest comes first, so that vLLM's workspace does not grow under a graph.
        for tokens, adapters in product(sorted(options.tokens, reverse=True), (1, SLOTS)):
            x = torch.randn(tokens, shape.HIDDEN, dtype=torch.bfloat16, device=DEVICE)
            runs = [side.runner(x, adapters) for side in sides]
            theirs, ours = (run().float() for run in runs)
            if not (error := float((ours - theirs).norm() / theirs.norm())) < TOLERANCE:
                raise SystemExit(f"{tokens} tokens, {adapters} adapters: apart by {error:.3g}")
            times = [round(time, 1) for time in tuning.measure(runs, 0, 4)]
            row = {"tokens": tokens, "adapters": adapters, "apart": round(error, 4)}
            print(json.dumps(row | dict(zip(("vllm", "ours"), times, strict=True))), flush=True)


if __name__ == "__main__":
    main()
