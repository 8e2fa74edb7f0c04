"""Decides which layers are ours, before their weights are made, and says so."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from cubin_loader import CubinLoaderError, Gpu, gpu_of, moe
from cubin_loader.integrations.vllm import method, rules
from cubin_loader.integrations.vllm.dispatched import FORMS
from cubin_loader.integrations.vllm.schemes import scheme_of
from cubin_loader.integrations.vllm.setting import VARIABLE, Setting
from cubin_loader.integrations.vllm.weights import Binding
from cubin_loader.moe.call import Call
from cubin_loader.moe.checkpoint.schemes.base import with_8_bit_inputs
from cubin_loader.moe.execution import plan_for
from cubin_loader.moe.records import rebuild
from kernel_manifest.errors import printable, runs

log = init_logger("vllm.cubin_loader")  # vLLM shows only the loggers under its own

_HOPPER = (9, 0)
_REFUSALS = (ValueError, TypeError, CubinLoaderError)


def decide(layer: Any, stock: Any, setting: Setting) -> Any:
    """Our method if we can serve the layer, and else `stock`, the one that vLLM chose."""
    try:
        for objection in _objections(layer):
            raise ValueError(objection)
        scheme, gpu = scheme_of(stock), gpu_of()
        if gpu.capability != _HOPPER:
            raise ValueError("the GPU is not a Hopper")
        binding = Binding(layer, stock, with_8_bit_inputs(scheme) if setting.w4a8 else scheme)
        _plan(layer, binding.stand_in, None, gpu)
    except _REFUSALS as refusal:
        _leave(layer, str(refusal), setting)
        return stock
    return method.taken_over(stock, binding)


def fused_routing(runner: Any) -> moe.Routing | None:
    """For a layer that is ours. None leaves the routing to vLLM, which can do any."""
    layer, config = runner.routed_experts, runner.moe_config
    moves_tokens = config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel
    changes_ids = config.moe_parallel_config.enable_eplb or config.require_decomposed_backend
    if moves_tokens or changes_ids:
        return None
    try:
        if routing := rules.routing_of(runner.router, layer.apply_router_weight_on_input):
            _plan(layer, layer.quant_method.binding.stand_in, routing, gpu_of())
    except _REFUSALS:
        return None
    return routing


def report(layers: Sequence[Any], setting: Setting) -> None:
    by_verdict = defaultdict(list)
    for layer in layers:
        if isinstance(ours := layer.quant_method, method.Method):
            form = "vLLM's routing" if ours.routing is None else "fused routing"
            layer.cubin_loader_verdict = f"ours ({ours.binding.scheme}, {form})"
        elif not hasattr(layer, "cubin_loader_verdict"):
            _leave(layer, f"{type(layer).__name__} chooses its own kernels", setting)
        by_verdict[layer.cubin_loader_verdict].append(layer.layer_name)
    parts = [f"{_listed(names)}: {verdict}" for verdict, names in by_verdict.items()]
    line = "; ".join(parts) or "this model has none of vLLM's MoE layers"
    log.info("cubin-loader: %s", printable(line))


def _objections(layer: Any) -> Iterator[str]:
    """Those that the layer's own checks cannot know of."""
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if config.moe_backend != "auto":
        yield f"--moe-backend asks for {config.moe_backend}"
    for name in ("forward_modular", "forward_monolithic"):
        if getattr(type(layer), name) is not getattr(RoutedExperts, name):
            yield f"{type(layer).__name__} runs its experts in its own way"
    if config.is_lora_enabled:
        yield "LoRA is on"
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


def _plan(layer: Any, stand_in: moe.Experts, routing: moe.Routing | None, gpu: Gpu) -> None:
    """Raises unless the pack has kernels for such a call, on this GPU and its driver."""
    sizes, slots = stand_in.sizes, (1, layer.top_k)
    x = torch.empty(1, sizes.hidden, dtype=layer.moe_config.in_dtype, device="meta")
    if routing is None:
        call = Call(x, stand_in, None, None, x.new_empty(slots).int(), x.new_empty(slots))
    else:
        rule = rebuild(routing.flat.text, (t.detach().to("meta") for t in routing.flat.tensors))
        call = Call(x, stand_in, x.new_empty(1, sizes.total), rule)
        call.token_ids = None if routing.table is None else x.new_empty(1).int()
    call.check_inputs()
    plan_for(call, gpu)


def _leave(layer: Any, reason: str, setting: Setting) -> None:
    if setting.strict:
        raise CubinLoaderError(
            f"cubin-loader cannot serve {layer.layer_name}: {reason}. "
            f"With {VARIABLE}=1, such a layer stays on vLLM's own back end"
        )
    layer.cubin_loader_verdict = f"vLLM's, because {' '.join(reason.split())}"


def _listed(names: Sequence[str]) -> str:
    """Such as `model.layers.{0-2,5}.mlp.experts`."""
    numbers = defaultdict[tuple[str, ...], list[int]](list)
    for name in names:
        before, *rest = re.split(r"(?<=\.)([0-9]+)(?=\.)", name, maxsplit=1)
        numbers[before, *rest[1:]] += map(int, rest[:1])
    return ", ".join(f"{{{runs(found, ',')}}}".join(ends) for ends, found in numbers.items())
