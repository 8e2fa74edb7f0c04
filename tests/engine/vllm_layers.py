"""vLLM's real models, loaders and layers, with no engine around them."""

import re
import sys
import tempfile
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import NamedTuple
from unittest.mock import MagicMock

import torch
import vllm_environment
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
from vllm_checkpoints import PROJECTIONS, TOP_K

from cubin_loader import moe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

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


def states(model, tokens):
    generator = torch.Generator().manual_seed(tokens)
    values = torch.randn(tokens, model.config["hidden_size"], generator=generator)
    return values.bfloat16().to(DEVICE)


@torch.inference_mode()
def expected(model, loaded, x):
    """The MoE block in fp32, from the weights that the checkpoint was made of."""
    prefix, kind = f"model.layers.{loaded.index}.mlp.", model.config["model_type"]
    other = {name.removeprefix(prefix): t.to(DEVICE) for name, t in model.others.items()}
    gate, up, down = (matrix.values.bfloat16().to(DEVICE) for matrix in model.experts[loaded.index])
    experts, routing = moe.Experts(torch.cat((gate, up), 1), down), moe.Routing.renormalize(TOP_K)
    if kind == "gpt_oss":
        experts = moe.Experts(
            torch.stack((gate, up), 2).flatten(1, 2),
            down,
            layout="interleaved",
            activation=moe.Activation.swiglu(alpha=1.702, beta=1.0, limit=7.0),
            gate_up_bias=other["experts.gate_up_proj_bias"],
            down_bias=other["experts.down_proj_bias"],
        )
        return moe.reference(x, loaded.block.router(x), experts, routing)
    if kind == "llama4_text":
        routed = moe.reference(x, loaded.block.router(x)[0], experts, moe.Routing.llama4())
        return routed + _shared(other, "shared_expert", x)
    logits = loaded.block.gate(x)[0]  # rounded as vLLM rounds them, which decides near ties
    if kind == "qwen3_moe":
        return moe.reference(x, logits, experts, routing)
    bias = other["gate.e_score_correction_bias"]
    routing = moe.Routing.deepseek_v3(TOP_K, groups=4, top_groups=2, bias=bias, scale=2.5)
    return moe.reference(x, logits, experts, routing) + _shared(other, "shared_experts", x)


def _shared(tensors, module, x):
    gate, up, down = (tensors[f"{module}.{name}.weight"].float() for name in PROJECTIONS)
    return (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T


def error(got, wanted):
    """Of the worst row."""
    return ((got.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)).max().item()


def tolerance(scheme):
    """Rounding both GEMMs' inputs to FP8 moves a row by about 4.5%. The CPU's stand-in does not."""
    rounds = re.search("fp8|compressed_w4a8", scheme) and not re.search("mxfp|_64", scheme)
    return 0.08 if rounds and DEVICE == "cuda" else 0.01


@cache
def _join_a_world_of_one():
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel()
    get_tp_group().device = torch.device(DEVICE)
