"""Decides which layers are ours, before their weights are made, and says so."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from cubin_loader import moe
from cubin_loader.integrations.engines import verdicts
from cubin_loader.integrations.engines.setting import Setting
from cubin_loader.integrations.vllm import lora, method, rules
from cubin_loader.integrations.vllm.dispatched import FORMS
from cubin_loader.integrations.vllm.schemes import scheme_of
from cubin_loader.integrations.vllm.weights import Binding
from cubin_loader.moe.checkpoint.schemes.base import with_8_bit_inputs

log = init_logger("vllm.cubin_loader")  # vLLM shows only the loggers under its own


def decide(layer: Any, stock: Any, setting: Setting) -> Any:
    """Our method if we can serve the layer, and else `stock`, the one that vLLM chose."""
    try:
        for objection in _objections(layer):
            raise ValueError(objection)
        scheme = scheme_of(stock)
        verdicts.hopper()
        binding = Binding(layer, stock, with_8_bit_inputs(scheme) if setting.w4a8 else scheme)
        for objection in lora.objections(layer.moe_config, binding):
            raise ValueError(objection)
        verdicts.plan(binding.stand_in, layer.top_k)
    except verdicts.REFUSALS as refusal:
        verdicts.leave(layer, str(refusal), setting)
        return stock
    return method.taken_over(stock, binding)


def fused_routing(runner: Any) -> moe.Routing | None:
    """For a layer that is ours. None leaves the routing to vLLM, which can do any."""
    layer, config = runner.routed_experts, runner.moe_config
    moves_tokens = config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel
    changes_ids = config.moe_parallel_config.enable_eplb or config.require_decomposed_backend
    if moves_tokens or changes_ids or config.is_lora_enabled:
        return None
    try:
        if routing := rules.routing_of(runner.router, layer.apply_router_weight_on_input):
            verdicts.plan(layer.quant_method.binding.stand_in, layer.top_k, routing)
    except verdicts.REFUSALS:
        return None
    return routing


def report(layers: Sequence[Any], setting: Setting) -> None:
    for layer in layers:
        if isinstance(ours := layer.quant_method, method.Method):
            form = "vLLM's routing" if ours.routing is None else "fused routing"
            layer.cubin_loader_verdict = f"ours ({ours.binding.scheme}, {form})"
    log.info("%s", verdicts.summary(layers, setting))


def _objections(layer: Any) -> Iterator[str]:
    """Those that the layer's own checks cannot know of."""
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if config.moe_backend != "auto":
        yield f"--moe-backend asks for {config.moe_backend}"
    for name in ("forward_modular", "forward_monolithic"):
        if getattr(type(layer), name) is not getattr(RoutedExperts, name):
            yield f"{type(layer).__name__} runs its experts in its own way"
    if layer.expert_map_manager.num_fused_shared_experts:
        yield "vLLM has put the shared experts among the routed ones"
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        yield "elastic expert parallelism is on"
    if parallel.use_passthrough_all2all or (
        parallel.use_all2all_kernels and parallel.all2all_backend not in FORMS
    ):
        yield f"--all2all-backend is {parallel.all2all_backend}, and none of {', '.join(FORMS)}"
    hidden = config.hidden_dim
    if maybe_roundup_layer_hidden_size(hidden, config.in_dtype, parallel) != hidden:
        yield f"{parallel.all2all_backend} pads the hidden size"
