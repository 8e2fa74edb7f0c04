"""`flashinfer.fused_moe.core`. It lists every public name, for the packages above it too."""

from cubin_loader.integrations.flashinfer.calls import (
    trtllm_bf16_moe,
    trtllm_bf16_routed_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_block_scale_routed_moe,
    trtllm_fp8_per_channel_scale_moe,
    trtllm_fp8_per_channel_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from cubin_loader.integrations.flashinfer.calls_4bit import (
    trtllm_fp4_block_scale_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_mxint4_block_scale_moe,
    trtllm_mxint4_block_scale_routed_moe,
)
from cubin_loader.integrations.flashinfer.conversion import convert_weights
from cubin_loader.integrations.flashinfer.cutlass import cutlass_fused_moe
from cubin_loader.integrations.flashinfer.shuffling import (
    _maybe_get_cached_w3_w1_permute_indices,
    block_scale_interleave,
    convert_to_block_layout,
    get_reorder_rows_for_gated_act_gemm_row_indices,
    get_shuffle_matrix_a_row_indices,
    get_shuffle_matrix_sf_a_row_indices,
    get_w2_permute_indices_with_cache,
    nvfp4_block_scale_interleave,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from cubin_loader.integrations.flashinfer.sizes import (
    cutlass_fused_moe_workspace_size,
    trtllm_fused_moe_workspace_size,
)
from cubin_loader.integrations.flashinfer.tllm_enums import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    SfLayout,
    WeightLayout,
    is_gated_activation,
)
from cubin_loader.integrations.flashinfer.topk import fused_topk_deepseek

__all__ = [
    "ActivationType",
    "Fp8QuantizationType",
    "RoutingMethodType",
    "SfLayout",
    "WeightLayout",
    "_maybe_get_cached_w3_w1_permute_indices",
    "block_scale_interleave",
    "convert_to_block_layout",
    "convert_weights",
    "cutlass_fused_moe",
    "cutlass_fused_moe_workspace_size",
    "fused_topk_deepseek",
    "get_reorder_rows_for_gated_act_gemm_row_indices",
    "get_shuffle_matrix_a_row_indices",
    "get_shuffle_matrix_sf_a_row_indices",
    "get_w2_permute_indices_with_cache",
    "is_gated_activation",
    "nvfp4_block_scale_interleave",
    "reorder_rows_for_gated_act_gemm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_channel_scale_moe",
    "trtllm_fp8_per_channel_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
    "trtllm_fused_moe_workspace_size",
    "trtllm_mxint4_block_scale_moe",
    "trtllm_mxint4_block_scale_routed_moe",
]
