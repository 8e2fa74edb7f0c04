"""`cutlass_fused_moe`, on `cubin_loader.moe`. Its weights are not shuffled."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubin_loader import Pack, moe, open_pack
from cubin_loader.integrations.flashinfer.adapter import quantized_states, usable_workspace
from cubin_loader.integrations.flashinfer.arguments import Arguments
from cubin_loader.integrations.flashinfer.tllm_enums import ActivationType
from cubin_loader.integrations.flashinfer.weights import Stored, detached
from cubin_loader.moe.arguments import aligned
from cubin_loader.moe.experts import Weights
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.states import States
from cubin_loader.moe.kernels import PACK
from cubin_loader.moe.molds import Named, molded
from cubin_loader.moe.projections import lies_readably

_CONSTANTS = ("alpha", "beta", "limit")


@cache
def _pack_with_atomics() -> Pack:
    return open_pack(PACK, allow_quirks=["unordered-sum"])


def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: list[Tensor],
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: object = None,
    workspace_buffer: Tensor | None = None,
    *,
    clamped_relu2_limit: Tensor | None = None,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
    backend: str = "cutlass",
    nvfp4_4over6: object = None,
) -> list[Tensor]:
    return _run(Arguments(cutlass_fused_moe, locals()))


class _Layer(NamedTuple):
    """All of a call's weights but the tensors."""

    function: Any
    gated: bool
    dtype: torch.dtype
    ep_rank: int
    ep_size: int
    hidden: int
    blocks: bool  # of FP8 scales
    mxfp4: bool
    quantized: bool  # whether the input is


def _run(arguments: Arguments) -> list[Tensor]:
    take, (x, experts) = arguments.take, operands(arguments)
    ids, weights = take("token_selected_experts"), take("token_final_scales")
    take("enable_alltoall")  # it only excuses us from zeroing tokens that have no expert here
    options = {"out": take("output"), "pdl": take("enable_pdl") is not False}
    workspace = take("workspace_buffer")
    transposed = isinstance(experts.down, Tensor) and experts.down.stride(2) != 1
    if take("use_fused_finalize") and not transposed:  # for which no kernel does that
        options |= {"fuse_finalize": True, "pack": _pack_with_atomics()}
    arguments.finish()
    options["workspace"] = usable_workspace(workspace, x.shape[0], ids.shape[-1], experts)
    weights = torch.ones_like(ids, dtype=torch.float32) if weights is None else weights
    out = moe.fused_experts(x, ids, weights, experts, **options)
    # The other three belong to FlashInfer's minimum-latency mode.
    return [out, ids.new_empty(0), weights.new_empty(0), ids.new_empty(0)]


def operands(arguments: Arguments) -> tuple[States, moe.Experts]:
    take, (function, gated) = arguments.take, arguments.activation()
    x, first, swizzled = take("input"), take("fc1_expert_weights"), take("swizzled_input_sf")
    ready, quantized = isinstance(first, moe.Experts), x.dtype in (E4M3, torch.uint8)
    fp4 = getattr(first.down, "format", "") == "mxfp4" if ready else first.dtype == torch.int64
    mxfp4 = x.dtype == E4M3 and fp4 and take("use_mxfp8_act_scaling")
    x = quantized_states(x, take("input_sf") if mxfp4 or x.dtype == torch.uint8 else None, swizzled)
    given = {key: take(f"swiglu_{key}") for key in _CONSTANTS}
    if (function, gated) != ("silu", True):  # FlashInfer reads them for SwiGLU alone
        given = {}
    given |= {"gate_up_bias": take("fc1_expert_biases"), "down_bias": take("fc2_expert_biases")}
    take("tp_size")  # a rank's slices are its whole weights here
    if take("tp_rank"):  # the ranks' sum must have this bias once
        del given["down_bias"]
    given |= {"first": first, "second": take("fc2_expert_weights")}
    given |= {f"scale{i}": scale for i, scale in enumerate(take("quant_scales") or ())}
    ranks, blocks = (take("ep_rank"), take("ep_size")), take("use_deepseek_fp8_block_scale")
    dtype, hidden = take("output_dtype"), x.shape[1]
    layer = _Layer(function, gated, dtype, *ranks, hidden, blocks, mxfp4, quantized)
    return x, first if ready else molded(_make, layer, detached(given))


def _make(layer: _Layer, given: Named) -> moe.Experts:
    constants, local = {key: given[key] for key in _CONSTANTS if key in given}, len(given["first"])
    return moe.Experts(
        *_weights(layer, given),
        dtype=layer.dtype,
        activation=moe.Activation(layer.function, gated=layer.gated, **constants),
        layout="up_first" if layer.gated else "gate_first",
        gate_up_bias=given.get("gate_up_bias"),
        down_bias=given.get("down_bias"),
        expert_offset=local * layer.ep_rank,
        total_experts=local * layer.ep_size,
    )


def _weights(layer: _Layer, given: Named) -> tuple[Weights, Weights]:
    """A dequantizing scale includes that of its input, which must go if we get no codes."""
    first, second = given["first"], given.get("second")
    scales = [tensor for name, tensor in given.items() if name.startswith("scale")]
    fp4, fp8, blocks = first.dtype == torch.int64, first.dtype == E4M3, layer.blocks
    count = 4 if layer.mxfp4 else 6 if fp4 else 2 if blocks else 4 if fp8 else 0
    if len(scales) != count:
        raise ValueError(
            f"with {first.dtype} weights, quant_scales needs {count} tensors, not {len(scales)}"
        )
    if not count:
        return _readable(first), _readable(second)
    name = "mxfp4" if layer.mxfp4 else "nvfp4" if fp4 else "fp8"
    up = Stored("fc1_expert_weights", name, len(first), layer.hidden).of
    down = Stored("fc2_expert_weights", name, len(first), first.shape[1] >> layer.gated).of
    if layer.mxfp4:
        return (
            up(first, scales[0], global_scale=scales[1]),
            down(second, scales[2], global_scale=scales[3]),
        )
    if fp4:
        of_input = None if layer.quantized else scales[0]
        return (
            up(first, scales[1], global_scale=scales[2], multiplier=of_input),
            down(second, scales[4], global_scale=scales[5], multiplier=scales[3]),
        )
    if blocks:
        return up(first, scales[0]), down(second, scales[1])
    return (
        up(first, scales[0], divisor=None if layer.quantized else scales[3]),
        down(second, scales[2], multiplier=scales[1]),
    )


def _readable(weights: Any) -> Any:
    """Weights whose strides the kernels cannot follow are copied, for this call alone."""
    fits = not isinstance(weights, Tensor) or weights.ndim != 3 or lies_readably(weights)
    return weights if fits else aligned(weights)
