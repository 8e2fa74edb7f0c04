"""What each family of models means by its configuration."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.checkpoint.files import CheckpointError, setting
from cubin_loader.moe.routing.rule import Routing

Config = Mapping[str, Any]

_SOFTMAX = ("olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next")
_RENORMALIZED = ("gpt_oss", "granitemoe", "mixtral")
_DEEPSEEK = ("deepseek_v3", "deepseek_v32", "glm4_moe", "kimi_k2")
FAMILIES = (*_SOFTMAX, *_RENORMALIZED, *_DEEPSEEK, "llama4_text")
TRANSPOSED = ("gpt_oss", "llama4_text")  # their fused 16-bit tensors are [experts, k, n]

_ACTIVATIONS = {
    "silu": Activation.swiglu(),
    "gelu": Activation.geglu(),
    "gelu_pytorch_tanh": Activation.geglu(tanh=True),
}


def family_of(config: Config) -> str:
    if (family := setting(config, "model_type")) not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise CheckpointError(
            f"the routing of model_type {family!r} is not known; known are {known}"
        )
    return str(family)


def routing_of(config: Config, read_bias: Callable[[], Tensor]) -> Routing:
    family, top_k = family_of(config), setting(config, "num_experts_per_tok")
    if family == "llama4_text":
        return Routing(top_k, "sigmoid", normalize=False, scale_input=True)
    normalize = family in _RENORMALIZED or setting(config, "norm_topk_prob")
    if family not in _DEEPSEEK:
        return Routing(top_k, "softmax", normalize=normalize)
    if (score := config.get("scoring_func", "sigmoid")) != "sigmoid":
        raise CheckpointError(f"scoring_func is {score!r}, and only sigmoid is known for {family}")
    return Routing.deepseek_v3(
        top_k,
        groups=setting(config, "n_group"),
        top_groups=setting(config, "topk_group"),
        bias=read_bias(),
        scale=setting(config, "routed_scaling_factor"),
        normalize=normalize,
    )


def activation_of(config: Config) -> Activation:
    if family_of(config) == "gpt_oss":
        return Activation.swiglu(alpha=1.702, beta=1.0, limit=config.get("swiglu_limit", 7.0))
    if (name := setting(config, "hidden_act")) not in _ACTIVATIONS:
        raise CheckpointError(f"hidden_act is {name!r}; known are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
