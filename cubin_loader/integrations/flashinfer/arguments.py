"""One call's arguments, by name. What no adapter takes must have been left at its default."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cubin_loader import moe
from cubin_loader.integrations.flashinfer.tllm_enums import ActivationType, RoutingMethodType
from cubin_loader.moe.molds import Named, molded

_FUNCTIONS: dict[int, Any] = {
    ActivationType.Gelu: "gelu",
    ActivationType.Relu: "relu",
    ActivationType.Silu: "silu",
    ActivationType.Relu2: "relu2",
    ActivationType.Swiglu: "silu",
    ActivationType.SwigluBias: "silu",
    ActivationType.Geglu: "gelu",
    ActivationType.GegluTanh: "gelu_tanh",
}

# The score, whether it is normalized, and what a bias is added to. Only those with a bias scale.
_METHODS: dict[int, tuple[Any, bool, Any]] = {
    RoutingMethodType.Default: ("softmax", False, None),
    RoutingMethodType.Renormalize: ("softmax", True, None),
    RoutingMethodType.DeepSeekV3: ("sigmoid", True, "score"),
    RoutingMethodType.Llama4: ("sigmoid", False, None),
    RoutingMethodType.RenormalizeNaive: ("softmax", True, None),
    RoutingMethodType.TopK: ("logit", False, None),
    RoutingMethodType.SigmoidRenorm: ("sigmoid", True, None),
    RoutingMethodType.MiniMax2: ("sigmoid", True, "score"),
    RoutingMethodType.Sigmoid: ("sigmoid", False, None),
    RoutingMethodType.TopKSigmoid: ("sigmoid", False, None),
    RoutingMethodType.LogitBiasSigmoidRenorm: ("sigmoid", True, "logit"),
    RoutingMethodType.LogitBiasSigmoid: ("sigmoid", False, "logit"),
}
# Values that ask for nothing, besides None and the default.
_IDLE = {
    "n_group": (0, 1),
    "topk_group": (0, 1),
    "routed_scaling_factor": (1,),
    "num_fused_shared_experts": (0,),
}


class Arguments:
    def __init__(self, function: Callable[..., object], given: dict[str, Any]) -> None:
        self.function, self._left = function, given

    def take(self, name: str, absent: Any = None) -> Any:
        """`absent` is for a function that has no such parameter."""
        return self._left.pop(name, absent)

    def refusal(self, name: str, value: object) -> NotImplementedError:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        return NotImplementedError(
            f"{self.function.__name__} does not support {name}={shown} here, "
            "or it has no meaning beside the other arguments"
        )

    def finish(self) -> None:
        self.take("tune_max_num_tokens")  # it only bounds FlashInfer's tuning
        defaults = _defaults(self.function)
        for name, value in self._left.items():
            if value is None:
                continue
            idle = (defaults[name], *_IDLE.get(name, ()))
            if isinstance(value, Tensor) or value not in idle:
                raise self.refusal(name, value)

    def activation(self) -> tuple[Any, bool]:
        """The function, and whether it is gated."""
        kind = self.take("activation_type", ActivationType.Swiglu)
        if kind not in _FUNCTIONS:
            raise self.refusal("activation_type", kind)
        return _FUNCTIONS[kind], ActivationType(kind).is_gated

    def routing(self, top_k: int, scale_input: bool) -> moe.Routing:
        if (method := self.take("routing_method_type")) not in _METHODS:
            raise self.refusal("routing_method_type", method)
        score, normalize, bias_on = _METHODS[method]
        choices: dict[str, Any] = {"normalize": normalize, "scale_input": scale_input}
        if method == RoutingMethodType.SigmoidRenorm:
            choices["normalize"] = self.take("norm_topk_prob", True)
        bias = None
        if bias_on:
            scale = self.take("routed_scaling_factor")
            bias, choices["bias_on"] = self.take("routing_bias"), bias_on
            choices["scale"] = 1.0 if scale is None else scale
        if method == RoutingMethodType.DeepSeekV3:
            choices |= {
                "groups": self.take("n_group") or 1,
                "top_groups": self.take("topk_group") or 1,
            }
        return molded(_routing, (top_k, score, *choices.items()), {"bias": bias})

    def given_routing(self, top_k: int) -> tuple[Tensor, Tensor]:
        for name in ("routing_method_type", "routing_bias", "n_group", "topk_group"):
            self.take(name)  # they say how the caller chose
        self.take("routed_scaling_factor")  # the given weights have it already
        given = self.take("topk_ids")
        if not isinstance(given, tuple):
            if given.dtype != torch.int32:
                raise TypeError("topk_ids must be packed int32, or a tuple of ids and weights")
            halves = given.contiguous().view(torch.int16)
            given = halves[:, 1::2].int(), halves[:, ::2].contiguous().view(torch.bfloat16)
        if given[0].shape[-1] != top_k:
            raise ValueError(f"topk_ids has {given[0].shape[-1]} columns, and top_k is {top_k}")
        return given[0], given[1]


def _routing(settings: tuple[Any, ...], given: Named) -> moe.Routing:
    top_k, score, *choices = settings
    return moe.Routing(top_k, score, bias=given["bias"], **dict(choices))


@cache
def _defaults(function: Callable[..., object]) -> dict[str, object]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}
