"""Lets SGLang's Python side load models on the CPU, with the choices that it makes on a Hopper."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from unittest.mock import MagicMock

import torch

OLD = version("sglang").startswith("0.")


class _Kernels(MetaPathFinder, Loader):
    """SGLang's compiled kernels are imported, and never called."""

    def find_spec(self, name, path=None, target=None):
        wanted = name.partition(".")[0] == "sgl_kernel"
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return MagicMock(__path__=[])

    def exec_module(self, module):
        pass


def install():
    """Before anything imports SGLang."""
    sys.meta_path.append(_Kernels())
    for name in ("nms", "qnms"):  # torchvision's library needs a CUDA build of torch
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

    from sglang.srt import runtime_context, utils

    for module in (utils, utils.common if OLD else utils.device, torch.cuda):
        module.get_device_capability = lambda *_, **__: (9, 0)

    from sglang.srt.layers import quantization
    from sglang.srt.layers.quantization import marlin_utils, modelopt_quant
    from sglang.srt.layers.quantization.awq import awq
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
    from sglang.srt.layers.rotary_embedding import base, factory

    quantization.QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
    base._is_cpu = True  # or it imports vLLM
    if OLD:
        from sglang.srt.hardware_backend.gpu.quantization import awq_kernels, gptq_kernels

        modelopt_quant.swizzle_blockscale = torch.clone  # it moves them to the GPU
        # It takes the attention's layers for quantized ones, and would repack them.
        for kernel in (awq_kernels.AWQMarlinLinearKernel, gptq_kernels.GPTQMarlinLinearKernel):
            kernel.process_weights_after_loading = lambda *_: None
    else:
        runtime_context.get_platform()._install(is_sm90=True)
    awq._is_cuda = marlin_utils._is_cuda = True
