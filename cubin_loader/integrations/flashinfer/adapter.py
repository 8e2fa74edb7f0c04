"""Runs one of the `trtllm_*` calls on `cubin_loader.moe`."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubin_loader import moe
from cubin_loader.integrations.flashinfer.arguments import Arguments
from cubin_loader.integrations.flashinfer.tllm_enums import SfLayout, WeightLayout
from cubin_loader.integrations.flashinfer.weights import Stored, detached
from cubin_loader.moe import lora
from cubin_loader.moe.arguments import check_tensor
from cubin_loader.moe.call import Call
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.states import States
from cubin_loader.moe.molds import Named, molded


class Kind(NamedTuple):
    """What the name of a call says of its weights."""

    format: str
    scale: str | None = "weights_scale"  # how the names of their scales end
    scalar: str | None = None  # the word in the names of their scalars


_BF16, _FP4, _INT4 = Kind("dense", None), Kind("fp4", scalar="scale"), Kind("int4")
_FP8_TENSOR, _FP8_BLOCK = Kind("fp8", None, "scales"), Kind("fp8")
_FP8_CHANNEL = Kind("fp8", "per_channel_weight_scale", "scale")
_KINDS = {
    f"trtllm_{name}{form}_moe": kind
    for name, kind in {
        "bf16": _BF16,
        "fp8_per_tensor_scale": _FP8_TENSOR,
        "fp8_per_channel_scale": _FP8_CHANNEL,
        "fp8_block_scale": _FP8_BLOCK,
        "fp4_block_scale": _FP4,
        "mxint4_block_scale": _INT4,
    }.items()
    for form in ("", "_routed")
}
_CONSTANTS = {"alpha": "gemm1_alpha", "beta": "gemm1_beta", "limit": "gemm1_clamp_limit"}


class _Layer(NamedTuple):
    """All of a call's weights but the tensors."""

    kind: Kind
    function: Any
    gated: bool
    shuffled: bool
    blocked: bool
    local: int
    offset: int
    total: int
    hidden: int
    intermediate: int
    valid_hidden: int | None
    valid_intermediate: int | None


def kind_of(function: object) -> Kind | None:
    return _KINDS.get(getattr(function, "__name__", ""))


def run(function: Callable[..., object], given: dict[str, Any]) -> Tensor | list[Tensor]:
    routed, arguments = "topk_ids" in given, Arguments(function, given)
    (x, experts), top_k = operands(arguments), arguments.take("top_k")
    scale_input = arguments.take("use_routing_scales_on_input", False)
    finalize, replay = arguments.take("do_finalize"), arguments.take("routing_replay_out")
    replay = None if replay is None else replay[: x.shape[0]]
    output, workspace = arguments.take("output"), arguments.take("workspace_buffer")
    # FlashInfer cuts the result to a narrower output, and ignores an output without finalize.
    may_cut = finalize and output is not None and experts.hidden_size is None
    narrow = may_cut and output.ndim == 2 and output.shape[1] < x.shape[1]
    if narrow and (len(output) != x.shape[0] or output.dtype != torch.bfloat16):
        raise ValueError(
            f"output must be bfloat16 with {x.shape[0]} rows, not {output.dtype} with {len(output)}"
        )
    options: dict[str, Any] = {
        "out": output if finalize and not narrow else None,
        "workspace": usable_workspace(workspace, x.shape[0], top_k, experts),
        "finalize": bool(finalize),
        "pdl": arguments.take("enable_pdl") is not False,
    }
    chosen: tuple[Tensor, Tensor] | None
    if routed:
        chosen, deltas = arguments.given_routing(top_k), arguments.take("gemm1_lora_delta", None)
        arguments.finish()
        if deltas is not None:
            call = Call(x, experts, None, None, *chosen, **options)
            if replay is not None:
                replay.copy_(chosen[0])
            return _with_deltas(call, deltas, output if narrow else None)
    else:
        logits, routing = arguments.take("routing_logits"), arguments.routing(top_k, scale_input)
        arguments.finish()
        # FlashInfer returns the weights even if the rows have them, where the layer returns ones.
        chosen = moe.route(logits, routing) if scale_input and not finalize else None
    if chosen is None:
        result = moe.fused_moe(x, logits, experts, routing, ids_out=replay, **options)
    else:
        result = moe.fused_experts(x, *chosen, experts, scale_input=scale_input, **options)
        if replay is not None:
            replay.copy_(chosen[0])
    if not finalize:
        weights = result.weights if chosen is None else chosen[1]
        weights = weights.contiguous() if routed else weights.bfloat16()
        return [result.rows, weights, result.positions.flatten()]
    if narrow:
        result = output.copy_(result[:, : output.shape[1]])
    return [result] if kind_of(function) in (_FP4, _INT4) else result


def _with_deltas(call: Call, deltas: Tensor, narrower: Tensor | None) -> list[Tensor]:
    """The result ends with each slot's row, and the rows that GEMM2 took, for the down's LoRA."""
    call.check_inputs()
    experts, slots = call.experts, (call.data.shape[0], call.top_k)
    if getattr(experts.gate_up, "unit", None) is not None or experts.intermediate_size is not None:
        raise NotImplementedError(
            "gemm1_lora_delta is not supported with output scalars or valid_intermediate_size"
        )
    shape, dtype = (*slots, experts.gate_up.shape[1]), experts.sizes.dtype
    check_tensor("gemm1_lora_delta", deltas, [dtype], shape, call.data.device)
    call.positions_out = deltas.new_empty(slots, dtype=torch.int32)
    call.workspace = None  # FlashInfer's callers do not size it for this
    activations = deltas.new_empty(slots[0] * slots[1], experts.sizes.intermediate)
    out = lora.run(call, lora.Additions(activations, deltas))
    out = out if narrower is None else narrower.copy_(out[:, : narrower.shape[1]])
    assert call.topk_weights is not None
    weights = [] if call.finalize else [call.topk_weights.contiguous()]
    return [out, *weights, call.positions_out.flatten(), activations]


def operands(arguments: Arguments) -> tuple[States, moe.Experts]:
    kind = _KINDS[arguments.function.__name__]
    x = _states(arguments, kind)
    return x, _experts(arguments, kind, x.shape[1])


def usable_workspace(
    buffer: Tensor | None, tokens: int, top_k: int, experts: moe.Experts
) -> Tensor | None:
    """None for a small one: FlashInfer too allocates what does not fit."""
    if buffer is None or buffer.dtype not in (torch.int8, torch.uint8):
        return buffer
    fits = buffer.numel() >= moe.workspace_bytes(tokens, top_k, experts)
    return buffer.view(torch.uint8) if fits else None


def quantized_states(x: Tensor, scale: Tensor | None, swizzled: bool = False) -> States:
    """Any overall scale of these is in the weights' scalars."""
    if x.dtype not in (E4M3, torch.uint8):
        return x
    if scale is None:
        return moe.QuantizedStates.fp8(x, None)
    scale = scale.view(torch.uint8)
    if not swizzled:
        scale = scale.reshape(len(x), x.shape[1] // (32 if x.dtype == E4M3 else 8))
    if x.dtype == E4M3:
        return moe.QuantizedStates.mxfp8(x, scale, swizzled=swizzled)
    return moe.QuantizedStates.nvfp4(x, scale, None, swizzled=swizzled)


def _states(arguments: Arguments, kind: Kind) -> States:
    x: Tensor = arguments.take("hidden_states")
    if x.dtype not in (E4M3, torch.uint8) or kind in (_BF16, _INT4):
        return x
    scale = arguments.take("hidden_states_scale")
    if kind in (_FP8_BLOCK, _FP8_CHANNEL):
        if not isinstance(scale, Tensor):
            raise TypeError("FP8 hidden_states need a tensor as hidden_states_scale")
        return moe.QuantizedStates.fp8(x, scale.T if kind is _FP8_BLOCK else scale)
    layout = arguments.take("hidden_states_scale_layout")
    if layout not in (None, SfLayout.layout_linear, SfLayout.layout_128x4):
        raise arguments.refusal("hidden_states_scale_layout", layout)
    return quantized_states(x, scale, layout == SfLayout.layout_128x4)


def _experts(arguments: Arguments, kind: Kind, hidden: int) -> moe.Experts:
    take, (function, gated) = arguments.take, arguments.activation()
    layout = take(
        "weight_layout", WeightLayout.BlockMajorK if kind is _INT4 else WeightLayout.MajorK
    )
    if layout not in (WeightLayout.MajorK, WeightLayout.BlockMajorK):
        raise arguments.refusal("weight_layout", layout)
    layer = _Layer(
        kind,
        function,
        gated,
        take("use_shuffled_weight", True),
        layout == WeightLayout.BlockMajorK,
        take("local_num_experts"),
        take("local_expert_offset"),
        take("num_experts"),
        hidden,
        take("intermediate_size"),
        take("valid_hidden_size"),
        take("valid_intermediate_size"),
    )
    given = {key: take(name) for key, name in _names(kind, function if gated else None).items()}
    if isinstance(ready := given["gemm1_weights"], moe.Experts):
        return ready
    return molded(_make, layer, detached(given))


@cache
def _names(kind: Kind, gate: str | None) -> dict[str, str]:
    """The parameters that hold the layer's tensors, by the keys that `_make` knows them by."""
    names = {f"gemm{i}_{part}": f"gemm{i}_{part}" for i in (1, 2) for part in ("weights", "bias")}
    if kind.scale:
        names |= {f"gemm{i}_scale": f"gemm{i}_{kind.scale}" for i in (1, 2)}
    if word := kind.scalar:
        names["gate"] = f"output1_{word}_gate_scalar"
        names |= {"up": f"output1_{word}_scalar", "down": f"output2_{word}_scalar"}
    if gate and kind is not _FP8_TENSOR:  # there, a limit is SwigluStep's
        names |= _CONSTANTS if gate == "silu" else {"alpha": _CONSTANTS["alpha"]}
    return names


def _make(layer: _Layer, given: Named) -> moe.Experts:
    """FlashInfer's biases, beta and limit are in units of the sums, before the scalars."""
    kind, gated, get = layer.kind, layer.gated, given.get
    for name in ("gemm1", "gemm2") if kind.scale else ():
        if f"{name}_scale" not in given:
            raise TypeError(f"{name}_{kind.scale} must be a tensor, not None")
    shuffle = (16 if kind is _FP8_BLOCK else 32) if layer.shuffled else 0
    first, second = (
        Stored(name, kind.format, layer.local, k, shuffle, interleaved, layer.blocked)
        for name, k, interleaved in (
            ("gemm1_weights", layer.hidden, gated and shuffle == 32),
            ("gemm2_weights", layer.intermediate, False),
        )
    )
    # Both halves take the gate's scalar, and the rest of the up half's goes to the second weight.
    rest = {"multiplier": get("up"), "divisor": get("gate") if gated else None}
    valid = layer.valid_intermediate
    if (
        valid and gated and shuffle
    ):  # the kernels take 16 channels at a time, and the rest are zeros
        valid += -valid % 16
    constants = {key: given[key].float() for key in _CONSTANTS if key in given}
    return moe.Experts(
        first.of(get("gemm1_weights"), get("gemm1_scale"), unit=get("gate")),
        second.of(get("gemm2_weights"), get("gemm2_scale"), unit=get("down"), **rest),
        activation=moe.Activation(layer.function, gated=gated, **constants),
        layout="up_first" if gated else "gate_first",
        gate_up_bias=get("gemm1_bias"),
        down_bias=get("gemm2_bias"),
        expert_offset=layer.offset,
        total_experts=layer.total,
        hidden_size=layer.valid_hidden,
        intermediate_size=valid,
    )
