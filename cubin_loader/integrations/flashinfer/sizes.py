"""The size of a `workspace_buffer`. Only the layer's sizes and whether it is FP8 decide it."""

import torch
from torch import Tensor

from cubin_loader import moe
from cubin_loader.integrations.flashinfer.tllm_enums import ActivationType

_FP8_MODES = ("fp8_per_tensor", "fp8_per_channel", "fp8_block_scale", "mxfp8")
_MODES = ("bf16", *_FP8_MODES, "nvfp4", "mxfp4_mxfp8", "mxfp4_bf16", "mxint4")


def trtllm_fused_moe_workspace_size(
    max_num_tokens: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    top_k: int,
    *,
    quant_mode: str,
    local_num_experts: int | None = None,
    num_fused_shared_experts: int = 0,
    activation_type: int = 3,
    use_shuffled_weight: bool = True,
    weight_layout: int | None = None,
    use_routing_scales_on_input: bool = False,
    use_per_token_scale: bool = False,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    gemm1_weights: Tensor | None = None,
    gemm1_weights_scale: Tensor | None = None,
    gemm2_weights: Tensor | None = None,
    gemm2_weights_scale: Tensor | None = None,
    device: torch.device | None = None,
    tactic: tuple[int, int] | None = None,
) -> int:
    if quant_mode not in _MODES:
        raise ValueError(f"quant_mode must be one of {', '.join(_MODES)}, not {quant_mode!r}")
    local = num_experts if local_num_experts is None else local_num_experts
    fp8 = quant_mode in _FP8_MODES
    return _size(max_num_tokens, top_k, local, hidden_size, intermediate_size, fp8)


def cutlass_fused_moe_workspace_size(
    max_num_tokens: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts_total: int,
    top_k: int,
    *,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    output_dtype: torch.dtype = torch.bfloat16,
    activation_type: int = ActivationType.Swiglu,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    min_latency_mode: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    use_fused_finalize: bool | None = None,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    device: torch.device | None = None,
    backend: str = "cutlass",
) -> int:
    if ep_size < 1 or num_experts_total % ep_size:
        raise ValueError(f"ep_size={ep_size} must divide num_experts_total={num_experts_total}")
    local, fp8 = num_experts_total // ep_size, weight_dtype == torch.float8_e4m3fn
    return _size(max_num_tokens, top_k, local, hidden_size, intermediate_size, fp8)


def _size(tokens: int, top_k: int, local: int, hidden: int, intermediate: int, fp8: bool) -> int:
    return moe.workspace_bytes(
        tokens,
        top_k,
        hidden_size=hidden,
        intermediate_size=intermediate,
        local_experts=local,
        fp8=fp8,
    )
