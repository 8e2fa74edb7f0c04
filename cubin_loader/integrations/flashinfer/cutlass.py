"""`cutlass_fused_moe`, on `cubin_loader.moe`. Its weights are not shuffled."""

import dataclasses
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from cubin_loader import Pack, moe, open_pack
from cubin_loader.integrations.flashinfer.adapter import (
    experts_of,
    quantized_states,
    require_ones,
    usable_workspace,
)
from cubin_loader.integrations.flashinfer.arguments import Arguments
from cubin_loader.integrations.flashinfer.tllm_enums import ActivationType
from cubin_loader.integrations.flashinfer.weights import Stored
from cubin_loader.moe.experts import Weights
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.kernels import PACK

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


def _run(arguments: Arguments) -> list[Tensor]:
    take, (activation, gated) = arguments.take, arguments.activation()
    x, ids, weights = take("input"), take("token_selected_experts"), take("token_final_scales")
    swizzled, quantized = take("swizzled_input_sf"), x.dtype in (E4M3, torch.uint8)
    stored = [take("fc1_expert_weights"), take("fc2_expert_weights"), *(take("quant_scales") or ())]
    mxfp4 = x.dtype == E4M3 and stored[0].dtype == torch.int64 and take("use_mxfp8_act_scaling")
    x = quantized_states(x, take("input_sf") if mxfp4 or x.dtype == torch.uint8 else None, swizzled)
    extras = {key: take(f"swiglu_{key}") for key in _CONSTANTS}
    if (activation, gated) != ("silu", True):  # FlashInfer reads them for SwiGLU alone
        extras = {}
    extras |= {"gate_up_bias": take("fc1_expert_biases"), "down_bias": take("fc2_expert_biases")}
    take("enable_alltoall")  # it only excuses us from zeroing tokens that have no expert here
    take("tp_size")  # a rank's slices are its whole weights here
    if take("tp_rank"):  # the ranks' sum must have this bias once
        del extras["down_bias"]
    extras = {name: tensor for name, tensor in extras.items() if tensor is not None}
    local, blocks = len(stored[0]), take("use_deepseek_fp8_block_scale")
    fields = {
        "dtype": take("output_dtype"),
        "layout": "up_first" if gated else "gate_first",
        "expert_offset": local * take("ep_rank"),
        "total_experts": local * take("ep_size"),
    }
    options = {"out": take("output"), "pdl": take("enable_pdl") is not False}
    workspace = take("workspace_buffer")
    if take("use_fused_finalize"):
        options |= {"fuse_finalize": True, "pack": _pack_with_atomics()}
    arguments.finish()

    def make(pair: Sequence[Tensor]) -> moe.Experts:
        aliases = {name: tensor.data for name, tensor in extras.items()}
        constants = {key: aliases.pop(key) for key in _CONSTANTS if key in aliases}
        chosen = moe.Activation(activation, gated=gated, **constants)
        ours = _weights(pair, stored[2:], x.shape[1], gated, blocks, quantized, mxfp4)
        return moe.Experts(*ours, activation=chosen, **fields | aliases)

    label = (activation, gated, blocks, quantized, mxfp4, *fields.values(), *extras)
    in_place = stored[0].dtype != torch.int64
    experts = experts_of(label, stored[:2], [*stored[2:], *extras.values()], in_place, make)
    options["workspace"] = usable_workspace(workspace, x.shape[0], ids.shape[-1], experts)
    weights = torch.ones_like(ids, dtype=torch.float32) if weights is None else weights
    out = moe.fused_experts(x, ids, weights, experts, **options)
    # The other three belong to FlashInfer's minimum-latency mode.
    return [out, ids.new_empty(0), weights.new_empty(0), ids.new_empty(0)]


def _weights(
    pair: Sequence[Tensor],
    scales: Sequence[Tensor],
    hidden: int,
    gated: bool,
    blocks: bool,
    quantized: bool,
    mxfp4: bool,
) -> tuple[Weights, Weights]:
    """A dequantizing scale includes that of its input, which must go if we get no codes."""
    first, second = (tensor.data for tensor in pair)
    fp4, fp8 = first.dtype == torch.int64, first.dtype == E4M3
    if len(scales) != (count := 4 if mxfp4 else 6 if fp4 else 2 if blocks else 4 if fp8 else 0):
        raise ValueError(
            f"with {first.dtype} weights, quant_scales needs {count} tensors, not {len(scales)}"
        )
    if blocks:
        return moe.Quantized.fp8(first, scales[0].data), moe.Quantized.fp8(second, scales[1].data)
    if fp8:
        own = scales[0].data if quantized else scales[0].data / scales[3].data
        return moe.Quantized.fp8(first, own), moe.Quantized.fp8(
            second, scales[2].data * scales[1].data
        )
    if not fp4:
        return first, second
    local, intermediate = len(first), first.shape[1] >> gated
    of_first, of_second = scales[::2] if mxfp4 else scales[1::3]
    up = Stored("fc1_expert_weights", local, hidden, gated).four_bit(pair[0], of_first)
    down = Stored("fc2_expert_weights", local, intermediate).four_bit(pair[1], of_second)
    if mxfp4:
        require_ones({"quant_scales[1]": scales[1], "quant_scales[3]": scales[3]})
        return up, down
    own = scales[2].data if quantized else scales[2].data * scales[0].data
    return (
        dataclasses.replace(up, global_scale=own[:, None]),
        dataclasses.replace(down, global_scale=(scales[5].data * scales[3].data)[:, None]),
    )
