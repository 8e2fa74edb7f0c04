"""The places where SGLang is made to call us, and the choice of the layers that are ours.

Its registry of runners is not enough: each quantization method builds only those that it knows,
and repacks its weights for them.
"""

import logging
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from torch import nn

from cubin_loader.integrations.engines import verdicts
from cubin_loader.integrations.engines.setting import read_setting
from cubin_loader.integrations.sglang.experts import Binding
from cubin_loader.integrations.sglang.releases import newer, restores_weights

log = logging.getLogger("sglang.cubin_loader")

_ENGINE = "SGLang"
_RUNNERS = ("auto", "triton", "marlin")  # the others lay weights out, or route, in their own ways


def install() -> None:
    """SGLang only logs a hook that it cannot apply, so each is looked up here first."""
    layer, loader = f"{FusedMoE.__module__}.FusedMoE", "sglang.srt.model_loader.loader"
    hooks: list[tuple[object, str, str, Callable[..., Any]]] = [
        (FusedMoE, layer, "__init__", _make_layer),
        (FusedMoE, layer, "weight_loader", _load),
        (FusedMoE, layer, "weight_loader_fused", _load),
        (import_module(loader), loader, "_initialize_model", _make_model),
    ]
    if not restores_weights(default := import_module(loader).DefaultModelLoader):
        path = f"{loader}.DefaultModelLoader"
        hooks.append((default, path, "load_weights_and_postprocess", _load_model))
    for owner, _, name, _ in hooks:
        getattr(owner, name)
    for _, path, name, hook in hooks:
        HookRegistry.register(f"{path}.{name}", hook, HookType.AROUND)


def _make_layer(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if not (setting := read_setting(_ENGINE)).on:
        return
    try:
        for objection in _objections(layer, kwargs.get("quant_method")):
            raise ValueError(objection)
        verdicts.hopper()
        binding = Binding(layer, setting.w4a8)
        verdicts.plan(binding.stand_in, binding.top_k)
    except verdicts.REFUSALS as refusal:
        verdicts.leave(layer, str(refusal), setting)
        return
    binding.take_over()
    layer.cubin_loader, layer.cubin_loader_verdict = binding, f"ours ({binding.scheme})"


def _load(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    if binding := getattr(layer, "cubin_loader", None):
        binding.before_loading(*args, **kwargs)
    return original(layer, *args, **kwargs)


def _load_model(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for layer in model.modules():
        if binding := getattr(layer, "cubin_loader", None):
            binding.restore(layer)
    return original(model, *args, **kwargs)


def _make_model(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    model = original(*args, **kwargs)
    if (setting := read_setting(_ENGINE)).on:
        layers = [each for each in model.modules() if isinstance(each, FusedMoE)]
        log.info("%s", verdicts.summary(layers, setting))
    return model


def _objections(layer: Any, given_method: object) -> Iterator[str]:
    """Those that the layer's own checks cannot know of."""
    config, offload = layer.moe_runner_config, get_exec().offload
    if not (dispatch := get_moe_a2a_backend()).is_none():
        yield f"--moe-a2a-backend is {dispatch.value}"
    for runner in (get_moe_runner_backend(), newer(layer, "runner_backend")):
        if runner is not None and runner.value not in _RUNNERS:
            yield f"its runner is {runner.value}; try --moe-runner-backend triton or marlin"
    own = [getattr(type(layer), name) is not getattr(FusedMoE, name) for name in _RUNNING]
    if any(own) or given_method is not None:
        yield f"{type(layer).__name__} runs its experts in the model's own way"
    if config.no_combine or newer(config, "no_combine_rows"):
        yield "the model sums the experts' rows itself"
    if config.apply_router_weight_on_input and config.routed_scaling_factor not in (None, 1):
        yield "it scales both the experts' input and their output"
    if get_lora().enable_lora or get_lora().lora_paths:
        yield "LoRA is on"
    if get_parallel().dwdp_size > 1 or offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        yield "its weights are offloaded, or fetched from other ranks"


_RUNNING = ("forward", "forward_impl", "run_moe_core", "weight_loader")
