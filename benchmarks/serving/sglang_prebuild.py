"""Compiles for a Hopper, with no GPU, what a Qwen3-MoE engine would give nvcc as it starts.

pack_sglang.py runs it, with the arguments `flashinfer FILE` and then `sglang CACHE`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TOOLKIT = "/usr/local/cuda"
HEAD_SIZES = (64, 128)  # of the tests' models, and of the one that is timed


def flashinfer(target: Path, scratch: Path) -> None:
    # A toolkit from PyPI has no cuBLAS headers, and no driver to link to. The norms call neither.
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", scratch / "libcuda.so"], check=True)
    headers = Path(torch.__file__).parents[1] / "nvidia/cu13/include"
    os.environ.update(CPATH=str(headers), LIBRARY_PATH=str(scratch))
    os.environ.update(FLASHINFER_CUDA_ARCH_LIST="9.0a", FLASHINFER_WORKSPACE_BASE=str(scratch))
    from flashinfer.jit.norm import gen_norm_module

    (module := gen_norm_module()).build(verbose=False)
    target.parent.mkdir(parents=True)
    shutil.copy(module.jit_library_path, target)


def sglang(target: Path, scratch: Path) -> None:
    os.environ.update(TVM_FFI_CACHE_DIR=str(scratch), FLASHINFER_WORKSPACE_BASE=str(scratch))
    from sglang.kernels.jit.utils.arch import override_jit_cuda_arch

    with override_jit_cuda_arch(9, 0):
        from sglang.kernels.ops.activation.activation import activation_module
        from sglang.kernels.ops.attention.clamp_position import _jit_clamp_position_module
        from sglang.kernels.ops.attention.rope import _jit_fused_rope_module
        from sglang.kernels.ops.layernorm.norm import _jit_qknorm_module
        from sglang.kernels.ops.quantization.per_token_group_quant import _jit_module

        for size in HEAD_SIZES:
            _jit_qknorm_module(size, torch.bfloat16)
            _jit_fused_rope_module(True, size, torch.bfloat16, torch.bfloat16)
        activation_module(torch.bfloat16)
        _jit_clamp_position_module(torch.int64)
        layout = {"scale_ue8m0": False, "row_major": True, "aligned": True, "masked_layout": False}
        types = torch.bfloat16, torch.float8_e4m3fn
        _jit_module(*types, 128, fuse_silu_and_mul=False, use_pdl=True, **layout)
    for library in scratch.glob("*/*.so"):
        (folder := target / library.parent.name).mkdir(parents=True)
        shutil.copy(library, folder)


if __name__ == "__main__":
    if Path(TOOLKIT).exists():  # they would look beside nvcc, which may be a link or a script
        os.environ.setdefault("CUDA_HOME", TOOLKIT)
    with tempfile.TemporaryDirectory() as temporary:
        {"flashinfer": flashinfer, "sglang": sglang}[sys.argv[1]](
            Path(sys.argv[2]), Path(temporary)
        )
