"""The MoE helpers of `flashinfer.quantization.fp4_quantization`."""

from cubin_loader.integrations.flashinfer.shuffling import (
    block_scale_interleave,
    nvfp4_block_scale_interleave,
)

__all__ = ["block_scale_interleave", "nvfp4_block_scale_interleave"]
