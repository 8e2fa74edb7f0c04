"""An architecture's routing and activation, as the kernels take them."""

import math
from typing import Any

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.checkpoint.architectures.base import Config
from cubin_loader.moe.checkpoint.files import CheckpointError, no_kernel
from cubin_loader.moe.routing.rule import Routing

_PLAIN = {
    "gelu": Activation.geglu(),
    "gelu_pytorch_tanh": Activation.geglu(tanh=True),
    "relu2": Activation.ungated("relu2"),
}
ACTIVATIONS = ("silu", "swigluoai", "situ", *_PLAIN)


def routing_of(config: Config, **tensors: Any) -> Routing:
    model = config.architecture
    score = config.get("score", str) if config.has("score") else model.score
    if score.replace("_", "") != model.score.replace("_", ""):
        raise CheckpointError(
            f"{config.key('score')} is {score!r}, and only {model.score} is known for this type. "
            "Describe the model with a moe.Architecture"
        )
    greedy = config.has("topk_method") and config.get("topk_method", str) == "greedy"
    grouped = model.groups == "top_two" or (model.groups == "maximum" and not greedy)
    return Routing(
        config.size("top_k"),
        model.score,
        normalize=config.get(model.normalize, bool),
        scale=config.get(model.scale, float) / (2 if model.averaged else 1),
        groups=config.size("groups") if grouped else 1,
        top_groups=config.size("top_groups") if grouped else 1,
        group_score=model.groups or "top_two",
        bias_on=model.bias_on if "bias" in tensors else "score",
        scale_input=config.get(model.scale_input, bool),
        epsilon=model.epsilon,
        logit_cap=config.get(model.logit_cap, float),
        **tensors,
    )


def activation_of(config: Config, *, shared: bool = False) -> Activation:
    model = config.architecture
    name = model.activation or config.get("activation", str)
    if name not in ACTIVATIONS:
        key = "the activation" if model.activation else config.key("activation")
        raise no_kernel(f"{key} is {name!r}", f"activations other than {', '.join(ACTIVATIONS)}")
    limit = config.get((model.shared_limit if shared else model.limit) or 0, float)
    if limit and name != "silu" and (model.limit_after_silu or name != "swigluoai"):
        raise no_kernel(f"the activation has a limit of {limit}", f"a clamp after {name}")
    if limit and model.limit_after_silu:
        return Activation.capped_swiglu(limit)
    if name == "situ":
        return _situ(config)
    if name == "swigluoai":
        alpha = config.get("swiglu_alpha", float)
        return Activation.swiglu(alpha=alpha, beta=1.0, limit=limit or math.inf)
    return _PLAIN.get(name) or Activation.swiglu(limit=limit or math.inf)


def _situ(config: Config) -> Activation:
    gate, up = "activation_situ_beta", "activation_situ_linear_beta"
    alpha, beta = config.get(gate, float), config.get(up, float) if config.has(up) else math.inf
    if not (alpha > 0 and beta > 0):
        raise CheckpointError(f"{gate} and {up} must be above 0, not {alpha} and {beta}")
    return Activation.situ(alpha=alpha, beta=beta)
