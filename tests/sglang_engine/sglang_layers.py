"""SGLang's real models, loaders and layers, with no engine around them."""

import os
import tempfile
from typing import NamedTuple

import sglang_posing
import torch
from sglang_posing import OLD
from support.engine_checkpoints import DEVICE, block_output

os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", SGLANG_HOST_IP="127.0.0.1")
if DEVICE == "cpu":
    sglang_posing.install()

from sglang.srt import distributed, runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_layer
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models import gpt_oss
from sglang.srt.server_args import ServerArgs

FusedMoE = fused_layer.FusedMoE


class Loaded(NamedTuple):
    model: torch.nn.Module

    @property
    def block(self):
        return self.model.model.layers[0].mlp

    @property
    def layer(self):
        return self.block.experts

    def logits(self, x):
        logits = (getattr(self.block, "gate", None) or self.block.router)(x)
        return logits[0] if isinstance(logits, tuple) else logits

    @torch.inference_mode()
    def __call__(self, x):
        """The routed experts alone."""
        return self.layer(x, self.block.topk(x, self.logits(x)))

    @torch.inference_mode()
    def expected(self, model, x):
        return block_output(model, x, self.logits(x))

    def update(self, tensors):
        """As SGLang's weight updater does."""
        device = torch.device(DEVICE)
        if not OLD:
            DefaultModelLoader.restore_weights_before_loading(self.model, device)
        DefaultModelLoader.load_weights_and_postprocess(self.model, iter(tensors.items()), device)


def configure(**arguments):
    """A world of one, with these arguments of the server."""
    if distributed.parallel_state.model_parallel_is_initialized():
        distributed.parallel_state.destroy_model_parallel()
        distributed.parallel_state.destroy_distributed_environment()
    runtime_context.reset_context()
    given = ServerArgs(model_path="dummy", device=DEVICE, **arguments)
    ranks = {} if OLD else {"ranks": runtime_context.SpawnRanks(world_rank=0)}
    runtime_context.publish(given, role="test", **ranks)
    distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    initialize_moe_config(*[given] * OLD)


def as_rank(monkeypatch, **place):
    """MoE layers that are made from now on take these for their place among the ranks."""

    class Parallel:
        def __getattr__(self, name):
            return place[name] if name in place else getattr(runtime_context.get_parallel(), name)

    for module in (fused_layer, standard, gpt_oss):
        monkeypatch.setattr(module, "get_parallel", Parallel)
    monkeypatch.setattr(standard, "get_device", lambda: DEVICE)


def load(folder, **arguments):
    configure(**arguments)
    config = ModelConfig(str(folder))
    if OLD:
        initialize_dp_attention(runtime_context.get_server_args(), config)
    model = get_model(
        model_config=config,
        load_config=LoadConfig(load_format=arguments.get("load_format", "auto")),
        device_config=DeviceConfig(DEVICE),
    )
    return Loaded(model)
