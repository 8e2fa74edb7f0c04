"""Importing this lets transformers take `experts_implementation="cubin_loader"`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from cubin_loader import moe
from cubin_loader.moe.activation import Function
from cubin_loader.moe.arguments import DTYPES
from cubin_loader.moe.molds import Named, molded

__all__ = ["prepare"]

_NAME = "cubin_loader"

# By the exact class of a module's `act_fn`.
_FUNCTIONS: dict[str, Function] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


class _Gate(NamedTuple):
    function: Function
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf


class _Settings(NamedTuple):
    """All of a module's experts but the tensors."""

    gate: _Gate
    gated: bool
    interleaved: bool
    dtype: torch.dtype


def prepare(model: nn.Module) -> None:
    """Refuses now a module whose gate its first call would refuse. It changes nothing."""
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "down_proj"):
            _gate(module)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The module's tensors are read afresh at each call, since an adapter may put others there."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down, dtype = getattr(module, first), module.down_proj, hidden_states.dtype
    tensors = {}
    if down.itemsize == 1:
        tensors = _fp8_scales(module, first, gate_up, down)
        dtype = dtype if dtype in DTYPES else _autocast_type(hidden_states) or torch.bfloat16
    elif down.dtype in DTYPES:
        dtype = down.dtype
    elif cast_to := _autocast_type(hidden_states):  # as a linear layer's are, for this call alone
        gate_up, down, dtype = gate_up.to(cast_to), down.to(cast_to), cast_to
    else:
        raise _refusal(module, f"its weights are {down.dtype}; load it with dtype=torch.bfloat16")
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    tensors |= {"gate_up": gate_up, "down": down}
    if module.has_bias:
        tensors |= {"gate_up_bias": getattr(module, f"{first}_bias")}
        tensors |= {"down_bias": module.down_proj_bias}
    interleaved = module.has_gate and not module.is_concatenated
    settings = _Settings(_gate(module), module.has_gate, interleaved, dtype)
    experts = molded(_experts, settings, tensors)
    out = moe.fused_experts(hidden_states, top_k_index, top_k_weights, experts)
    return out if dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _autocast_type(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _fp8_scales(module: Any, first: str, *weights: Tensor) -> dict[str, Tensor]:
    block = getattr(module, "block_size", None)
    for weight in weights:
        if weight.dtype != torch.float8_e4m3fn or tuple(block or (128, 128)) != (128, 128):
            raise _refusal(module, f"its weights are {weight.dtype} in blocks of {block}")
    scale = getattr(module, f"{first}_scale_inv")
    halves = not block and scale.shape[1] == 2  # in three dimensions, they could be two blocks
    scales = {"gate_up_scale": scale[..., 0] if halves else scale}
    scales["down_scale"] = module.down_proj_scale_inv
    if module.activation_scheme == "static":
        scales["gate_up_input_scale"] = module.gate_up_proj_activation_scale
        scales["down_input_scale"] = module.down_proj_activation_scale
    return scales


def _experts(settings: _Settings, given: Named) -> moe.Experts:
    def weights(side: str) -> Any:
        if f"{side}_scale" not in given:
            return given[side]
        static = given.get(f"{side}_input_scale")
        return moe.Quantized.fp8(given[side], given[f"{side}_scale"], input_scale=static)

    function, alpha, beta, limit = settings.gate
    return moe.Experts(
        weights("gate_up"),
        weights("down"),
        dtype=settings.dtype,
        activation=moe.Activation(
            function, gated=settings.gated, alpha=alpha, beta=beta, limit=limit
        ),
        layout="interleaved" if settings.interleaved else "gate_first",
        gate_up_bias=given.get("gate_up_bias"),
        down_bias=given.get("down_bias"),
    )


def _gate(module: Any) -> _Gate:
    """A gate is code, so it is one that we know, or it is refused."""
    gate = type(module)._apply_gate
    if not torch.compiler.is_compiling():
        gate = vars(module).get("_apply_gate", gate)
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "it normalizes each expert's output")
    if gate is GptOssExperts._apply_gate:
        return _Gate("silu", module.alpha, 1.0, module.limit)
    plain = gate is _default_apply_gate or gate is FP8Experts._apply_gate
    if module.has_gate and not (plain and module.is_concatenated):
        raise _refusal(module, f"its gate is {getattr(gate, '__qualname__', gate)}")
    if (name := type(module.act_fn).__name__) not in _FUNCTIONS:
        raise _refusal(module, f"its activation is {name}")
    function = _FUNCTIONS[name]
    if module.has_gate and gate is FP8Experts._apply_gate:
        limit = module.limit
        if getattr(module, "gate_softcap", None) or (
            limit and getattr(module, "limit_after_act", False)
        ):
            raise _refusal(module, "its gate has a soft cap, or a limit after the activation")
        if module.swiglu_alpha is not None:
            return _Gate("silu", module.swiglu_alpha, 1.0, limit or math.inf)
        return _Gate(function, limit=limit or math.inf)
    return _Gate(function)


def _refusal(module: nn.Module, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"{_NAME} cannot compute {type(module).__name__} exactly: {why}. "
        "Choose another experts_implementation"
    )


ExpertsInterface.register(_NAME, _forward)
FP8ExpertsInterface.register(_NAME, _forward)
