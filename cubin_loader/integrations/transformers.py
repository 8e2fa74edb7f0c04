"""Importing this lets transformers take `experts_implementation="cubin_loader"`."""

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from cubin_loader import moe
from cubin_loader.moe.activation import Function
from cubin_loader.moe.arguments import DTYPES
from cubin_loader.moe.formats.foreign import Foreign
from cubin_loader.moe.formats.states import swizzled
from cubin_loader.moe.molds import Named, molded
from cubin_loader.settings import warn_once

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


class _Form(NamedTuple):
    """All of a module's experts but the tensors and their type."""

    gate: _Gate
    gated: bool = True
    interleaved: bool = False
    identities: int = 0


def prepare(model: nn.Module) -> None:
    """Refuses now a module whose gate its first call would refuse. It changes nothing."""
    for module in model.modules():
        if _is_hooked(module):
            _gate(module)


def _is_hooked(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "down_proj")


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The module's tensors are read afresh at each call, since an adapter may put others there."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    tensors = _scales(module, first, gate_up, down) if down.itemsize == 1 else {}
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    tensors |= {"gate_up": gate_up, "down": down}
    if module.has_bias:
        tensors |= {"gate_up_bias": getattr(module, f"{first}_bias")}
        tensors |= {"down_bias": module.down_proj_bias}
    interleaved = module.has_gate and not module.is_concatenated
    form = _Form(_gate(module), module.has_gate, interleaved)
    return _run(module, form, tensors, hidden_states, top_k_index, top_k_weights)


def _run(
    module: nn.Module,
    form: _Form,
    tensors: dict[str, Tensor],
    hidden_states: Tensor,
    ids: Tensor,
    weights: Tensor,
    scale_input: bool = False,
) -> Tensor:
    down, dtype = tensors["down"], hidden_states.dtype
    if "down_scale" in tensors:
        dtype = dtype if dtype in DTYPES else _autocast_type(hidden_states) or torch.bfloat16
    elif down.dtype in DTYPES:
        dtype = down.dtype
    elif cast_to := _autocast_type(hidden_states):  # as a linear layer's are, for this call alone
        tensors |= {side: tensors[side].to(cast_to) for side in ("gate_up", "down")}
        dtype = cast_to
    else:
        raise _refusal(module, f"its weights are {down.dtype}; load it with dtype=torch.bfloat16")
    experts = molded(_experts, (form, dtype), tensors)
    out = moe.fused_experts(hidden_states, ids, weights, experts, scale_input=scale_input)
    return out if dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _autocast_type(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _scales(module: Any, first: str, *weights: Tensor) -> dict[str, Tensor]:
    if all(weight.dtype == torch.int8 for weight in weights) and _has_mxfp4_scales(module):
        # The kernels read the codes in place, but want the scales in tiles.
        stored = {
            "gate_up": getattr(module, f"{first}_scale_inv"),
            "down": module.down_proj_scale_inv,
        }
        return {
            f"{side}_scale": swizzled(s.detach().view(torch.uint8)) for side, s in stored.items()
        }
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


def _has_mxfp4_scales(module: Any) -> bool:
    scale = getattr(module, "down_proj_scale_inv", None)
    return scale is not None and scale.itemsize == 1


def _experts(settings: tuple[_Form, torch.dtype], given: Named) -> moe.Experts:
    def weights(side: str) -> Any:
        data, scale = given[side], given.get(f"{side}_scale")
        if scale is None:
            return data
        if data.dtype == torch.int8:
            return Foreign("mxfp4", data, scale, n=data.shape[1], k=2 * data.shape[2])
        return moe.Quantized.fp8(data, scale, input_scale=given.get(f"{side}_input_scale"))

    ((function, alpha, beta, limit), gated, interleaved, identities), dtype = settings
    return moe.Experts(
        weights("gate_up"),
        weights("down"),
        dtype=dtype,
        activation=moe.Activation(function, gated=gated, alpha=alpha, beta=beta, limit=limit),
        layout="interleaved" if interleaved else "gate_first",
        gate_up_bias=given.get("gate_up_bias"),
        down_bias=given.get("down_bias"),
        identity_experts=identities,
    )


def _gate(module: Any) -> _Gate:
    """A gate is code, so it is one that we know, or it is refused."""
    name = _gate_name(type(module))
    if not torch.compiler.is_compiling() and "_apply_gate" in vars(module):
        name = _gate_name(module)
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "it normalizes each expert's output")
    if not module.has_gate:
        return _plain(module)
    if name not in _GATES or module.is_concatenated == (name == "GptOssExperts"):
        raise _refusal(module, f"its gate is {name}")
    return _GATES[name](module)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gate_name(owner: Any) -> str:
    """As in `_GATES` if transformers defines it, and otherwise its own name and its module's."""
    gate = owner._apply_gate
    name, source = getattr(gate, "__qualname__", str(gate)), getattr(gate, "__module__", "")
    return name.split(".")[0] if str(source).startswith("transformers.") else f"{name} of {source}"


def _function(module: nn.Module, act_fn: object) -> Function:
    name = "SiLU" if act_fn is functional.silu else type(act_fn).__name__
    if name not in _FUNCTIONS:
        raise _refusal(module, f"its activation is {name}")
    return _FUNCTIONS[name]


def _plain(module: Any) -> _Gate:
    return _Gate(_function(module, module.act_fn))


def _limited(module: Any) -> _Gate:
    gate = _plain(module)
    if module.limit and gate.function != "silu":
        raise _refusal(module, f"it has a limit on {gate.function}")
    return _Gate(gate.function, limit=module.limit or math.inf)


def _limited_after(module: Any) -> _Gate:
    gate = _limited(module)
    return _Gate("capped_silu", limit=gate.limit) if module.limit else gate


def _limited_silu(module: Any) -> _Gate:
    return _Gate("silu", limit=module.swiglu_limit)


def _oss(module: Any) -> _Gate:
    return _Gate("silu", module.alpha, 1.0, module.limit)


def _fp8(module: Any) -> _Gate:
    if getattr(module, "gate_softcap", None):
        return _Gate("situ", module.gate_softcap, module.up_softcap)
    if module.swiglu_alpha is not None:
        return _Gate("silu", module.swiglu_alpha, 1.0, module.limit or math.inf)
    return _limited_after(module) if getattr(module, "limit_after_act", False) else _limited(module)


# By the class or function of transformers that defines `_apply_gate`.
_GATES: dict[str, Callable[[Any], _Gate]] = {
    "_default_apply_gate": _plain,
    "BailingHybridExperts": _limited_after,
    "BeamExperts": _plain,
    "DeepseekV4Experts": _limited,
    "FP8Experts": _fp8,
    "Glm5NextTextExperts": _limited_silu,
    "GptOssExperts": _oss,
    "HYV4Experts": _limited_silu,
    "HYV4VLExperts": _limited_silu,
    "MiniMaxM3VLExperts": lambda m: _Gate("silu", m.swiglu_alpha, 1.0, m.swiglu_limit),
    "OpenAIPrivacyFilterExperts": _oss,
    "Step3p7Experts": _limited_after,
}


def _refusal(module: nn.Module, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"{_NAME} cannot compute {type(module).__name__} exactly: {why}. "
        "Choose another experts_implementation"
    )


def _llama4(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    experts, x = block.experts, hidden_states.reshape(-1, block.hidden_dim)
    if type(experts).__name__ != "Llama4TextExperts":
        raise _refusal(block, f"a quantizer has made its experts a {type(experts).__name__}")
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.top_k)
    tensors = {"gate_up": experts.gate_up_proj.mT, "down": experts.down_proj.mT}
    out = _run(experts, _Form(_plain(experts)), tensors, x, ids, weights, scale_input=True)
    return block.shared_expert(x) + out, logits


def _jetmoe(block: Any, layer_input: Tensor) -> Tensor:
    x = layer_input.reshape(-1, block.input_size)
    best, ids = block.router(x)[-1].topk(block.router.top_k)
    tensors = {"gate_up": block.input_linear.weight, "down": block.output_linear.weight}
    form = _Form(_Gate(_function(block, block.activation)))
    out: Tensor = _run(block, form, tensors, x, ids, best.softmax(1)) + block.bias
    return out.view(layer_input.shape)


def _longcat(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    gate_up = module.gate_up_proj[: module.num_routed_experts]  # the rest is never read
    form = _Form(_plain(module), identities=module.zero_expert_num)
    tensors = {"gate_up": gate_up, "down": module.down_proj}
    return _run(module, form, tensors, hidden_states, top_k_index, top_k_weights)


def _aria(module: Any, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
    tensors = {"gate_up": module.fc1.weight.mT, "down": module.fc2.weight.mT}
    routed = module.route_tokens_to_experts(router_logits)
    return _run(module, _Form(_Gate("silu")), tensors, hidden_states, *routed)


# Blocks that accept `experts_implementation`, and never ask what it is. Newer versions of
# transformers have given the last two a hook.
_BLOCKS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": _llama4,
    "JetMoeMoE": _jetmoe,
    "LongcatFlashExperts": _longcat,
    "AriaExperts": _aria,
}


@cache
def _divert(kind: Any) -> None:
    """Gives a class of blocks the choice that transformers gives its classes of experts."""
    ours, theirs = _BLOCKS[kind.__name__], kind.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = hasattr(self, "config") and self.config._experts_implementation == _NAME
        return (ours if chosen else theirs)(self, *args, **kwargs)

    kind.forward = wraps(theirs)(forward)


def _adopt(model: Any) -> None:
    """Serves the blocks that have no hook, and says so of a model that stays as it was."""
    served = False
    for block in (modules := list(model.modules())):
        kind: Any = type(block)
        if _is_hooked(block):
            served = True
        elif kind.__name__ in _BLOCKS and kind.__module__.startswith("transformers."):
            _divert(kind)
            block.config, served = getattr(block, "config", model.config), True
    if not served and any(hasattr(module, "experts") for module in modules):
        warn_once(
            f"{model.config.model_type} has no hook for experts_implementation={_NAME!r}, so its "
            "experts run on its own code"
        )


def _with_adoption(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(post_init)
    def adopting(model: Any) -> None:
        post_init(model)
        if model.config._experts_implementation == _NAME:
            _adopt(model)

    return adopting


PreTrainedModel.post_init = _with_adoption(PreTrainedModel.post_init)
ExpertsInterface.register(_NAME, _forward)
FP8ExpertsInterface.register(_NAME, _forward)
