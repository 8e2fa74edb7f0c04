"""vLLM's real models, loaders and layers, with no engine around them."""

import sys
import tempfile
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import NamedTuple
from unittest.mock import MagicMock

import torch
import vllm_environment
from support.engine_checkpoints import DEVICE, block_output
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.quantization import moe_wna16
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

vllm_environment.register_models()


def register_llama4(monkeypatch):
    """Its module imports an image processor, which needs torchvision and is never used here."""
    name = "transformers.models.llama4.image_processing_llama4"
    monkeypatch.setitem(sys.modules, name, MagicMock())
    model = import_module("vllm.model_executor.models.mllama4").Llama4ForConditionalGeneration
    ModelRegistry.register_model(model.__name__, model)


class Loaded(NamedTuple):
    config: object
    model: torch.nn.Module
    index: int = 0  # of the layer in question

    @property
    def block(self):
        layer = getattr(self.model, "language_model", self.model).model.layers[self.index]
        return getattr(layer, "mlp", None) or layer.feed_forward

    @property
    def layer(self):
        return self.block.experts.routed_experts

    @property
    def form(self):
        return type(self.layer.quant_method.moe_kernel.fused_experts).__name__

    @torch.inference_mode()
    def __call__(self, x, padding=None):
        with set_forward_context(None, self.config, num_tokens=len(x), is_padding=padding):
            return self.block(x)

    def reload(self, folder):
        with set_current_vllm_config(self.config), torch.no_grad():
            reload_weights(self.config, self.model, None, str(folder), True)


def configure(folder, **arguments):
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 512}
    defaults["language_model_only"] = True
    config = EngineArgs(str(folder), **defaults | arguments).create_engine_config()
    with set_current_vllm_config(config):
        _join_a_world_of_one()
    init_workspace_manager(torch.device(DEVICE))
    return config


def load(folder, **arguments):
    config = configure(folder, **arguments)
    with set_current_vllm_config(config):
        model = get_model_loader(config.load_config).load_model(config, config.model_config)
    return Loaded(config, model)


def create(folder, **arguments):
    """As far as the parameters, which stay unfilled."""
    config = configure(folder, **arguments)
    dtype = set_default_torch_dtype(config.model_config.dtype)
    with set_current_vllm_config(config), dtype, torch.device(DEVICE):
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
    return Loaded(config, model)


def as_rank(monkeypatch, **fields):
    """MoE layers that are made from now on take these for their place among the ranks."""
    parallel = replace(FusedMoEParallelConfig.make_no_parallel(), **fields)
    place = parallel.tp_size, parallel.tp_rank
    monkeypatch.setattr(FusedMoEParallelConfig, "make", lambda **_: parallel)
    monkeypatch.setattr(FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", lambda **_: place)
    monkeypatch.setattr(moe_wna16, "get_tensor_model_parallel_rank", lambda: parallel.tp_rank)


@torch.inference_mode()
def expected(model, loaded, x):
    """With the logits rounded as vLLM rounds them, which decides near ties."""
    logits = (getattr(loaded.block, "gate", None) or loaded.block.router)(x)
    return block_output(model, x, logits[0] if isinstance(logits, tuple) else logits, loaded.index)


@cache
def _join_a_world_of_one():
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel()
    get_tp_group().device = torch.device(DEVICE)
