"""An architecture's routing and activation, as the kernels take them."""

import math

from torch import Tensor

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.checkpoint.architectures.base import Config
from cubin_loader.moe.checkpoint.files import CheckpointError, no_kernel
from cubin_loader.moe.routing.rule import Routing, Score

_SCORES: dict[str, Score] = {"softmax": "softmax", "sigmoid": "sigmoid", "logit": "logit"}
_PLAIN = {
    "gelu": Activation.geglu(),
    "gelu_pytorch_tanh": Activation.geglu(tanh=True),
    "relu2": Activation.ungated("relu2"),
}
ACTIVATIONS = ("silu", "swigluoai", *_PLAIN)


def routing_of(config: Config, bias: Tensor | None) -> Routing:
    model, top_k = config.architecture, config.size("top_k")
    score = config.get("score", str) if config.has("score") else model.score
    if score not in _SCORES:
        raise no_kernel(f"the router's scores are {score!r}", f"any but {', '.join(_SCORES)}")
    if score != model.score:
        raise CheckpointError(
            f"{config.key('score')} is {score!r}, and only {model.score} is known for this type"
        )
    groups = top_groups = 1
    if model.groups == "top_two":
        groups, top_groups = config.size("groups"), config.size("top_groups")
    elif model.groups == "maximum":
        _check_maximum(config, top_k)
    return Routing(
        top_k,
        _SCORES[score],
        normalize=config.get(model.normalize, bool),
        scale=config.get(model.scale, float),
        bias=bias,
        groups=groups,
        top_groups=top_groups,
        scale_input=config.get(model.scale_input, bool),
    )


def _check_maximum(config: Config, top_k: int) -> None:
    """Passes where DeepSeek-V2's groups cannot change the choice."""
    if config.get(config.architecture.normalize, bool):
        raise CheckpointError(
            "norm_topk_prob is true, which transformers ignores for this type. Say what is meant "
            "with a moe.Architecture"
        )
    if config.has("topk_method") and config.get("topk_method", str) == "greedy":
        return
    # The k best experts always lie in the k groups with the highest maximum.
    if config.size("top_groups") < min(top_k, config.size("groups")):
        raise no_kernel("the router limits its groups", "ranking groups by their maximum")


def activation_of(config: Config, *, shared: bool = False) -> Activation:
    model = config.architecture
    name = model.activation or config.get("activation", str)
    if name not in ACTIVATIONS:
        key = "the activation" if model.activation else config.key("activation")
        raise no_kernel(f"{key} is {name!r}", f"any but {', '.join(ACTIVATIONS)}")
    limit = config.get((model.shared_limit if shared else model.limit) or 0, float)
    if limit and (model.limit_after_silu or name in _PLAIN):
        raise no_kernel(f"the activation has a limit of {limit}", f"a clamp after {name}")
    if name == "swigluoai":
        alpha = config.get("swiglu_alpha", float)
        return Activation.swiglu(alpha=alpha, beta=1.0, limit=limit or math.inf)
    return _PLAIN.get(name) or Activation.swiglu(limit=limit or math.inf)
