"""A vLLM layer's activation and routing, in our terms."""

import math
from typing import Any

from vllm.model_executor.layers.fused_moe.config import RoutingMethodType

from cubin_loader import moe
from cubin_loader.moe.formats.packing import Layout

_PLAIN = {
    "gelu": moe.Activation.geglu(),
    "gelu_tanh": moe.Activation.geglu(tanh=True),
    "silu_no_mul": moe.Activation.ungated("silu"),
    "gelu_no_mul": moe.Activation.ungated("gelu"),
    "gelu_tanh_no_mul": moe.Activation.ungated("gelu_tanh"),
    "relu2_no_mul": moe.Activation.ungated("relu2"),
}
_GPT_OSS = {"alpha": 1.702, "beta": 1.0, "limit": 7.0}
_SWIGLU = {"alpha": 1.0, "beta": 0.0, "limit": math.inf}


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
    plain = (constants["alpha"], constants["beta"]) == (1, 0)
    if name == "swigluoai_uninterleave" or (name == "silu" and plain):
        return moe.Activation.swiglu(**constants), "gate_first"
    raise ValueError(f"its activation is {name}" + (f" with {given}" if given else ""))


def routing_of(layer: Any) -> moe.Routing | None:
    """With a stand-in for its bias. None if ours might choose or weigh otherwise than vLLM's."""
    kind, top_k, scale = layer.moe_config.routing_method, layer.top_k, layer.routed_scaling_factor
    groups = layer.num_expert_group if layer.use_grouped_topk else 1
    if kind == RoutingMethodType.Llama4 and layer.apply_router_weight_on_input and top_k == 1:
        return moe.Routing.llama4()
    if layer.custom_routing_function or layer.apply_router_weight_on_input:
        return None
    if (bias := layer.e_score_correction_bias) is not None:
        if kind not in (RoutingMethodType.DeepSeekV3, RoutingMethodType.MiniMax2):
            return None
        kept, bias = layer.topk_group if groups > 1 else 1, bias.detach().to("meta")
        return moe.Routing.deepseek_v3(
            top_k, groups=groups, top_groups=kept, bias=bias, scale=scale
        )
    # With no bias, vLLM ranks a group by its best expert, and only some of its routers scale.
    if groups > 1 or scale != 1:
        return None
    return {
        RoutingMethodType.Default: moe.Routing.softmax(top_k),
        RoutingMethodType.Renormalize: moe.Routing.renormalize(top_k),
        RoutingMethodType.RenormalizeNaive: moe.Routing.renormalize(top_k),
        RoutingMethodType.Sigmoid: moe.Routing.sigmoid(top_k, normalize=False),
        RoutingMethodType.SigmoidRenorm: moe.Routing.sigmoid(top_k, normalize=True),
    }.get(kind)
