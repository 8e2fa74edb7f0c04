"""The explicit way from FlashInfer's stored weights to our own layout."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from cubin_loader import moe
from cubin_loader.integrations.flashinfer import adapter, cutlass
from cubin_loader.integrations.flashinfer.arguments import Arguments
from cubin_loader.moe.conversion import converted


@torch.no_grad()
def convert_weights(call: Callable[..., object], /, *given: Any, **named: Any) -> moe.Experts:
    """A copy of the weights of `call(*given, **named)`, in the layout that our kernels like best.

    It has their scales, scalars and biases, and the activation. Pass it as `gemm1_weights` or
    `fc1_expert_weights` in place of all those, or make a `moe.Layer` of it.
    """
    is_cutlass = call is cutlass.cutlass_fused_moe
    if not is_cutlass and adapter.kind_of(call) is None:
        raise TypeError(f"call must be one of the MoE calls, such as trtllm_bf16_moe, not {call!r}")
    bound = inspect.signature(call).bind(*given, **named)
    bound.apply_defaults()
    arguments = Arguments(call, dict(bound.arguments))
    return converted((cutlass if is_cutlass else adapter).operands(arguments)[1])
