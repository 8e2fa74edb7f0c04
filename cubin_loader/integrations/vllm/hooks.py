"""The places where vLLM is made to call us.

vLLM has no registry of MoE back ends. Its way of replacing a layer goes by the class's name, which
misses the models that have a subclass, such as gpt-oss. So its methods are wrapped.
"""

import inspect
from collections.abc import Callable
from functools import partialmethod
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from cubin_loader.integrations.engines.setting import read_setting, variable_of
from cubin_loader.integrations.vllm import choice, experts, gpt_oss
from cubin_loader.integrations.vllm.method import Method

_ENGINE = "vLLM"
_VARIABLE = variable_of(_ENGINE)


def install(version: str) -> None:
    if _VARIABLE in envs.environment_variables:
        return
    wrappers: dict[tuple[type, str], Callable[..., Any]] = {
        (RoutedExperts, "_get_quant_method"): _get_quant_method,
        (MoERunner, "__init__"): _make_runner,
        (BaseModelLoader, "create_model"): _create_model,
    }
    originals = {place: getattr(*place) for place in wrappers}
    for form in (experts.ModularExperts, experts.MonolithicExperts):
        if inspect.isabstract(form):
            raise AttributeError(f"its experts need {', '.join(sorted(form.__abstractmethods__))}")
    for place, wrapper in wrappers.items():
        setattr(*place, partialmethod(wrapper, originals[place]))
    # These variables are part of the compile cache's key, and Ray hands them to its workers. A
    # compiled graph holds the hidden size, which vLLM's own back ends may pad.
    envs.environment_variables[_VARIABLE] = lambda: f"{read_setting(_ENGINE)} {version}"


def _get_quant_method(layer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    stock, setting = original(layer, *args, **kwargs), read_setting(_ENGINE)
    return choice.decide(layer, stock, setting) if setting.on else stock


def _make_runner(runner: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    if isinstance(ours := runner.routed_experts.quant_method, Method):
        vars(ours)["gate"] = runner.gate  # a method may be a module, which would adopt it
        ours.routing = None if read_setting(_ENGINE).modular else choice.fused_routing(runner)


def _create_model(loader: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model: nn.Module = original(loader, *args, **kwargs)
    if (setting := read_setting(_ENGINE)).on:
        layers = [each for each in model.modules() if isinstance(each, RoutedExperts)]
        choice.report(layers, setting)
        gpt_oss.teach(model, layers)
    return model
