"""Sums runs of a vector with CUB's kernel: python launch.py built/cub_segmented_sum-1.0.json"""

import sys

import torch

import cubin_loader


def segmented_sum(kernel: cubin_loader.Kernel, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`ends` starts with 0, and then has the int32 index at which each segment ends."""
    out = x.new_empty(len(ends) - 1)
    kernel.launch(x, out, ends[:-1], ends[1:], (), 0, grid=len(out))  # () is the empty plus<>
    return out


if __name__ == "__main__":
    kernel = cubin_loader.open_pack(sys.argv[1]).select("segmented_sum", T=torch.float32)
    ends = torch.tensor([0, 3, 3, 1000], dtype=torch.int32, device="cuda")
    print(segmented_sum(kernel, torch.ones(1000, device="cuda"), ends))
