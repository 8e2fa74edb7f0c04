"""Gives a few tokens their logits from our kernel, with which the layer's own then overlap.

The weight stays the parameter of vLLM's gate. Only a gate that the MoE runner holds is taken: that
is called inside vLLM's operator, so torch.compile never sees the choice by the number of tokens.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from cubin_loader import moe
from cubin_loader.moe.routing.product import FEW_TOKENS


def take_over(gate: Any, dtype: torch.dtype) -> None:
    """Once its weight is loaded, and if it is a plain product. `dtype` is the hidden states'."""
    plain = type(gate) is GateLinear and type(gate.quant_method) is UnquantizedLinearMethod
    if not plain or gate.bias is not None or envs.VLLM_BATCH_INVARIANT:
        return
    if (gate.weight.dtype, gate.out_dtype or dtype) not in (
        (dtype, dtype),
        (dtype, torch.float32),
        (torch.float32, torch.float32),
    ):
        return
    gate.forward = partial(_forward, gate, dtype)
    gate.forward(gate.weight.new_zeros(1, gate.input_size, dtype=dtype))  # which loads the kernel


def _forward(gate: Any, dtype: torch.dtype, x: Tensor) -> Any:
    if torch.compiler.is_compiling() or x.dtype != dtype or x.ndim != 2 or len(x) > FEW_TOKENS:
        return GateLinear.forward(gate, x)
    logits = moe.router_logits(x, gate.weight, dtype=gate.out_dtype or dtype)
    return (logits, None) if gate.return_bias else logits
