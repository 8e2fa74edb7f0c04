"""Runs one of the `trtllm_*` calls on `cubin_loader.moe`."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cubin_loader import moe
from cubin_loader.integrations.flashinfer import memory
from cubin_loader.integrations.flashinfer.arguments import Arguments
from cubin_loader.integrations.flashinfer.tllm_enums import SfLayout, WeightLayout
from cubin_loader.integrations.flashinfer.weights import Stored
from cubin_loader.moe.experts import ExpertOptions
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.states import States

Kind = Literal["bf16", "fp8_tensor", "fp8_channel", "fp8_block", "fp4", "int4"]

_TENSORS = ("weights_scale", "per_channel_weight_scale", "bias")
_CONSTANTS = {"alpha": "gemm1_alpha", "beta": "gemm1_beta", "limit": "gemm1_clamp_limit"}
_SCALARS = ("output1_{}_gate_scalar", "output1_{}_scalar", "output2_{}_scalar")


class Layer(NamedTuple):
    """All of a call's weights but the tensors."""

    kind: Kind
    first: Stored
    second: Stored
    function: Any
    offset: int
    total: int
    hidden: int | None
    intermediate: int | None


def run(
    function: Callable[..., object], kind: Kind, given: dict[str, Any]
) -> Tensor | list[Tensor]:
    routed, arguments = "topk_ids" in given, Arguments(function, given)
    x, top_k = _states(arguments, kind), arguments.take("top_k")
    experts = _experts(arguments, kind, x.shape[1])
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
        chosen = arguments.given_routing(top_k)
        arguments.finish()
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
    return [result] if kind in ("fp4", "int4") else result


def usable_workspace(
    buffer: Tensor | None, tokens: int, top_k: int, experts: moe.Experts
) -> Tensor | None:
    """None for a small one: FlashInfer too allocates what does not fit."""
    if buffer is None or buffer.dtype not in (torch.int8, torch.uint8):
        return buffer
    fits = buffer.numel() >= moe.workspace_bytes(tokens, top_k, experts)
    return buffer.view(torch.uint8) if fits else None


def experts_of(
    label: Hashable,
    pair: Sequence[Tensor],
    others: Sequence[Tensor],
    in_place: bool,
    make: Callable[[Sequence[Tensor]], moe.Experts],
) -> moe.Experts:
    """Weights whose strides the layer cannot follow are copied, for this call alone."""
    if in_place and not all(map(_has_aligned_rows, pair)):
        whole = torch.contiguous_format
        return make([w if _has_aligned_rows(w) else w.clone(memory_format=whole) for w in pair])
    return memory.viewed(label, [*pair, *others], lambda: make(pair))


def _has_aligned_rows(weights: Tensor) -> bool:
    *outer, inner = weights.stride()
    steps = (stride * weights.element_size() for stride in outer)
    return inner == 1 and math.gcd(weights.data_ptr(), *steps) % 16 == 0


def require_ones(factors: dict[str, Tensor]) -> None:
    """For factors that the weights have no global scale to take."""
    tensors = list(factors.values())
    if tensors and not memory.converted(
        "ones", tensors, lambda: all((t == 1).all() for t in tensors)
    ):
        raise NotImplementedError(
            f"these weights have no global scale, so {' and '.join(factors)} must be all ones"
        )


def quantized_states(x: Tensor, scale: Tensor | None, swizzled: bool = False) -> States:
    """Any overall scale of these is in the weights' scalars."""
    if x.dtype not in (E4M3, torch.uint8):
        return x
    one = torch.ones(1, device=x.device)
    if scale is None:
        return moe.QuantizedStates.fp8(x, one)
    scale = scale.view(torch.uint8)
    if not swizzled:
        scale = scale.reshape(len(x), x.shape[1] // (32 if x.dtype == E4M3 else 8))
    if x.dtype == E4M3:
        return moe.QuantizedStates.mxfp8(x, scale, swizzled=swizzled)
    return moe.QuantizedStates.nvfp4(x, scale, one, swizzled=swizzled)


def _states(arguments: Arguments, kind: Kind) -> States:
    x: Tensor = arguments.take("hidden_states")
    if x.dtype not in (E4M3, torch.uint8) or kind in ("bf16", "int4"):
        return x
    scale = arguments.take("hidden_states_scale")
    if kind == "fp8_block":
        return moe.QuantizedStates.fp8(x, scale.T if isinstance(scale, Tensor) else scale)
    if kind == "fp8_channel":
        return moe.QuantizedStates.fp8(x, scale)
    layout = arguments.take("hidden_states_scale_layout")
    if layout not in (None, SfLayout.layout_linear, SfLayout.layout_128x4):
        raise arguments.refusal("hidden_states_scale_layout", layout)
    return quantized_states(x, scale, layout == SfLayout.layout_128x4)


def _experts(arguments: Arguments, kind: Kind, hidden: int) -> moe.Experts:
    take, (function, gated) = arguments.take, arguments.activation()
    layout = take(
        "weight_layout", WeightLayout.BlockMajorK if kind == "int4" else WeightLayout.MajorK
    )
    if layout not in (WeightLayout.MajorK, WeightLayout.BlockMajorK):
        raise arguments.refusal("weight_layout", layout)
    shuffled, deepseek = take("use_shuffled_weight", True), kind == "fp8_block"
    order = ((64 if deepseek else 128) if shuffled else None, layout == WeightLayout.BlockMajorK)
    local, interleaved = take("local_num_experts"), gated and shuffled and not deepseek
    layer = Layer(
        kind,
        Stored("gemm1_weights", local, hidden, gated, interleaved, *order),
        Stored("gemm2_weights", local, take("intermediate_size"), False, False, *order),
        function,
        take("local_expert_offset"),
        take("num_experts"),
        take("valid_hidden_size"),
        take("valid_intermediate_size"),
    )
    names = [f"gemm{which}_{name}" for which in (1, 2) for name in _TENSORS]
    names += [name.format(word) for word in ("scale", "scales") for name in _SCALARS]
    if gated and kind != "fp8_tensor":  # there, a limit is SwigluStep's
        names += _CONSTANTS.values() if function == "silu" else ["gemm1_alpha"]
    given = {
        name.replace("scales_", "scale_"): t for name in names if (t := take(name)) is not None
    }
    return experts_of(
        (layer, *given),
        [take("gemm1_weights"), take("gemm2_weights")],
        list(given.values()),
        not shuffled and layout == WeightLayout.MajorK,
        lambda pair: _make(layer, pair, given),
    )


def _make(layer: Layer, pair: Sequence[Tensor], given: dict[str, Tensor]) -> moe.Experts:
    """FlashInfer's biases, beta and limit are in units of the sums, before the scalars."""
    one = torch.ones(layer.first.experts, device=pair[0].device)
    gate, up, down = (given.get(name.format("scale"), one).detach().float() for name in _SCALARS)
    # Both halves take the gate's scalar, and the rest of the up half's goes to the second weight.
    rest = down * up / gate if layer.first.gated else down * up
    factors = {name: t for name, t in given.items() if name.endswith("_scalar")}
    if layer.function != "silu" and "gemm1_alpha" in given:
        # GeGLU is g * Phi(alpha * g) * up, which is gelu(alpha * g) * (alpha * up) / alpha ** 2.
        alpha = factors["gemm1_alpha"] = given["gemm1_alpha"].detach()
        gate, rest = gate * alpha, rest / alpha**2
    constants = {
        key: given[name].detach() * (1 if key == "alpha" else gate)
        for key, name in _CONSTANTS.items()
        if name in given and layer.function == "silu"
    }
    options = ExpertOptions(
        activation=moe.Activation(layer.function, gated=layer.first.gated, **constants),
        layout="up_first" if layer.first.gated else "gate_first",
        expert_offset=layer.offset,
        total_experts=layer.total,
        hidden_size=layer.hidden,
        intermediate_size=layer.intermediate,
    )
    if "gemm1_bias" in given:
        options["gate_up_bias"] = layer.first.in_order(given["gemm1_bias"].detach()) * gate[:, None]
    if "gemm2_bias" in given:
        options["down_bias"] = layer.second.in_order(given["gemm2_bias"].detach()) * down[:, None]
    first = _weight(layer.kind, layer.first, pair[0], given, gate)
    second = _weight(layer.kind, layer.second, pair[1], given, rest)
    if layer.kind in ("bf16", "fp8_block") or getattr(first, "format", None) == "mxfp4":
        require_ones(factors)
    return moe.Experts(first, second, **options)


def _weight(
    kind: Kind, stored: Stored, data: Tensor, given: dict[str, Tensor], scalar: Tensor
) -> Tensor | moe.Quantized | moe.Prepared:
    if kind == "bf16":
        return stored.plain(data, torch.bfloat16)
    if kind == "fp8_tensor":
        return moe.Quantized.fp8(stored.plain(data, E4M3), scalar.data)
    if kind == "fp8_channel":
        by_row = given[stored.name.replace("weights", "per_channel_weight_scale")].detach()
        return moe.Quantized.fp8(
            stored.plain(data, E4M3), stored.in_order(by_row) * scalar[:, None]
        )
    scales = given[f"{stored.name}_scale"]
    if kind == "fp8_block":
        return moe.Quantized.fp8(stored.plain(data, E4M3), scales.data)
    prepared = stored.four_bit(data, scales, kind == "int4")
    if prepared.format == "nvfp4":
        return dataclasses.replace(prepared, global_scale=scalar.data[:, None])
    return prepared
