"""Multiplies with CUTLASS's kernel: python launch.py built/cutlass_gemm-1.0.json"""

import sys

import torch

import cubin_loader

TILE, TILE_BYTES = 128, 128 * 64 * 2  # the rows of A or B in gemm.cu's Tile, and their bytes


def gemm(
    kernel: cubin_loader.Kernel, a: torch.Tensor, b: torch.Tensor, alpha: float = 1.0
) -> torch.Tensor:
    """alpha * a @ b.T in bfloat16. The widths of `a` and of the result are multiples of 8."""
    (m, k), n = a.shape, len(b)
    out = a.new_empty(m, n)
    # The names are CUTLASS's own. `...: 0` makes the fields that are not named zero.
    params = {
        "problem_shape": (m, n, k, 1),
        "mainloop": {
            "tma_load_a": {"tma_desc_": a[None]},  # a batch of one
            "tma_load_b": {"tma_desc_": b[None]},
            "tma_transaction_bytes": 2 * TILE_BYTES,
            "tma_transaction_bytes_mk": TILE_BYTES,
            "tma_transaction_bytes_nk": TILE_BYTES,
        },
        "epilogue": {
            "thread": {"op_2": {"op_0": {"scalars": [alpha], ...: 0}}, ...: 0},
            "tma_store_d": {"tma_desc_": out[None]},
            ...: 0,  # there is no C to add
        },
    }
    kernel.launch(params, grid=(-(-m // TILE), -(-n // TILE), 1))
    return out


if __name__ == "__main__":
    kernel = cubin_loader.open_pack(sys.argv[1]).select("gemm")
    a, b = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    print("largest difference from torch:", (gemm(kernel, a, b) - a @ b.T).abs().max().item())
