"""Lets vLLM's Python side take the CPU for a Hopper, so that it makes the choices of a real one.

The few compiled operators that its layers then need are written here in torch.
"""

import os
import sys
from functools import partial
from math import prod
from types import ModuleType

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

_ATTENTION = "vllm.vllm_flash_attn._vllm_fa3_C"


class Hopper(Platform):
    _enum = PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100 80GB HBM3"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *_, **__):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"


def install():
    """Before anything asks vLLM for its platform."""
    vllm.platforms.current_platform = Hopper()
    sys.modules[_ATTENTION] = ModuleType(_ATTENTION)  # compiled for CUDA, and never called here
    for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{name}", lambda capability: True)
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda capability: False
    os.environ.update(VLLM_USE_FUSED_MOE_GROUPED_TOPK="0", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")
    torch.accelerator.max_memory_allocated = lambda *_: 0
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.memory.get_allocator_backend = lambda: "native"
    torch.ops._C.silu_and_mul = _silu_and_mul
    torch.ops._moe_C.topk_softmax = partial(_topk, lambda logits: logits.softmax(1))
    torch.ops._moe_C.topk_sigmoid = partial(_topk, torch.sigmoid)
    torch.ops._moe_C.topk_softplus_sqrt = _topk_softplus_sqrt
    torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))


def _silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _topk(score, weights, ids, scratch, logits, renormalize, bias, *scale_and_padding):
    (*scale, padding), scores = scale_and_padding, score(logits.float())
    keys = logits if bias is None else scores + bias
    order = keys.argsort(dim=1, descending=True, stable=True)[:, : ids.shape[1]]
    chosen = scores.gather(1, order)
    weights.copy_((chosen / chosen.sum(1, keepdim=True) if renormalize else chosen) * prod(scale))
    ids.copy_(order if padding is None else order.masked_fill(padding[:, None], -1))


def _topk_softplus_sqrt(weights, ids, scratch, logits, renormalize, scale, bias, tokens, table, *_):
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    ids.copy_((scores + bias).topk(ids.shape[1])[1] if table is None else table[tokens])
    chosen = scores.gather(1, ids.long())
    weights.copy_((chosen / chosen.sum(1, keepdim=True) if renormalize else chosen) * scale)
