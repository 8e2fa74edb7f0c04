"""The example pack's check for `qualify`, as a model for a pack's own."""

import torch

from cubin_loader import Pack
from kernel_manifest import KernelEntry


def check(pack: Pack, entry: KernelEntry) -> None:
    """Raises if this kernel gives a wrong result."""
    n = 4 * 1001
    kernel = pack.select(entry.op, name=entry.name, n=n)
    dtype = torch.bfloat16 if kernel.attributes.get("dtype") == "bf16" else torch.float32
    x, y = torch.randn(2, 4096, dtype=dtype, device="cuda")
    threads, _, _ = entry.launch.block or (1, 1, 1)
    grid = -(-n // (threads * int(kernel.attributes.get("width", 1))))
    expected = y.clone()  # past n, nothing may change
    if entry.op == "saxpy":
        expected[:n] += 2 * x[:n]
        kernel.launch(x, y, 2.0, n, grid=grid)
    else:
        expected[:n] += x[:n]
        kernel.launch(x, y, y, n, grid=grid)
    torch.testing.assert_close(y, expected, rtol=0, atol=0)
