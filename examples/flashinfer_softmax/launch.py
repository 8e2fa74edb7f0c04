"""A softmax with FlashInfer's kernel: python launch.py built/flashinfer_softmax-1.0.json"""

import sys

import torch

import cubin_loader


def softmax(kernel: cubin_loader.Kernel, logits: torch.Tensor, temperature: float) -> torch.Tensor:
    out, (rows, width) = torch.empty_like(logits), logits.shape
    kernel.launch(logits, out, None, temperature, width, grid=rows)
    return out


if __name__ == "__main__":
    kernel = cubin_loader.open_pack(sys.argv[1]).select("softmax", threads=1024, d=32000)
    print(softmax(kernel, torch.randn(4, 32000, device="cuda"), 0.7).sum(1))
