"""A vLLM layer's activation and routing, in our terms."""

import math
from typing import Any

from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from cubin_loader import moe
from cubin_loader.moe.formats.packing import Layout
from cubin_loader.moe.routing.rule import Score

_PLAIN = {
    "gelu": moe.Activation.geglu(),
    "gelu_tanh": moe.Activation.geglu(tanh=True),
    "silu_no_mul": moe.Activation.ungated("silu"),
    "gelu_no_mul": moe.Activation.ungated("gelu"),
    "gelu_tanh_no_mul": moe.Activation.ungated("gelu_tanh"),
    "relu2_no_mul": moe.Activation.ungated("relu2"),
}
_GPT_OSS = {"alpha": 1.702, "beta": 1.0, "limit": 7.0}
_STEP = {"limit": 7.0}
_SWIGLU = {"alpha": 1.0, "beta": 0.0, "limit": math.inf}
_SCORES: dict[str, Score] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt_softplus",
}


def activation_of(config: Any) -> tuple[moe.Activation, Layout]:
    """vLLM's back ends differ on a constant that its function does not take, so that is refused."""
    name = config.activation.value
    stated = {key: getattr(config, f"swiglu_{key}") for key in _SWIGLU}
    given = {key: float(value) for key, value in stated.items() if value is not None}
    constants = _SWIGLU | given
    if name in _PLAIN and constants == _SWIGLU:
        return _PLAIN[name], "gate_first"
    if name == "swigluoai" and given.items() <= _GPT_OSS.items():
        return moe.Activation.swiglu(**_GPT_OSS), "interleaved"
    if name == "swiglustep" and given.items() <= _STEP.items():
        return moe.Activation.capped_swiglu(**_STEP), "gate_first"
    if name == "situ" and constants == _SWIGLU:
        alpha, beta = config.activation_situ_beta, config.activation_situ_linear_beta
        return moe.Activation.situ(alpha=alpha, beta=beta or math.inf), "gate_first"
    plain = (constants["alpha"], constants["beta"]) == (1, 0)
    if name == "swigluoai_uninterleave" or (name == "silu" and plain):
        return moe.Activation.swiglu(**constants), "gate_first"
    raise ValueError(f"its activation is {name}" + (f" with {given}" if given else ""))


def routing_of(router: Any, weights_on_input: bool) -> moe.Routing | None:
    """Of the router's own tensors. None if ours might choose or weigh otherwise than it does."""
    kind, top_k = type(router), router.top_k
    if kind is CustomRoutingRouter:
        routing = _custom_routing(router)
        return routing if routing and routing.scale_input == weights_on_input else None
    known = (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
    if kind not in known or weights_on_input or router.bias_vl is not None:
        return None
    options: dict[str, Any] = {"normalize": bool(router.renormalize)}
    if kind is not FusedTopKRouter:
        options |= {"scale": router.routed_scaling_factor, "bias": router.e_score_correction_bias}
    if kind is FusedTopKBiasRouter:
        if (table := router._hash_indices_table) is not None:
            if router.scoring_func != "sqrtsoftplus":  # the others' kernels ignore a table
                return None
            options |= {"table": table, "bias": None}
    elif kind is GroupedTopKRouter:
        # vLLM ignores groups that do not split the experts, and the rule's checks refuse those.
        options |= {"groups": router.num_expert_group, "top_groups": router.topk_group}
        options["group_score"] = "maximum" if options["bias"] is None else "top_two"
    return moe.Routing(top_k, _SCORES[router.scoring_func], **options)


def _custom_routing(router: Any) -> moe.Routing | None:
    kind, top_k, function = router.routing_method_type, router.top_k, router.custom_routing_function
    if kind == RoutingMethodType.Llama4 and top_k == 1:
        return moe.Routing.llama4()
    if kind in (RoutingMethodType.Sigmoid, RoutingMethodType.SigmoidRenorm):
        return moe.Routing.sigmoid(top_k, normalize=bool(router.renormalize))
    if getattr(function, "__qualname__", None) == "Gemma4Router.routing_function":
        scale = function.__self__.per_expert_scale
        return moe.Routing(top_k, "softmax", normalize=True, expert_scale=scale)
    return None
