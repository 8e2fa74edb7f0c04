"""The relative error of each row of a random layer, in each format, against the references."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from cubin_loader import moe
from cubin_loader.moe.execution import takes_fp8
from cubin_loader.moe.testing.check import row_error, row_errors
from cubin_loader.moe.testing.samples import random_experts

TOKENS, EXPERTS, HIDDEN, TOP_K = 2500, 8, 2048, 2
# Arguments of `random_experts`.
LAYERS: dict[str, dict[str, Any]] = {
    "BF16": {"intermediate": 768},
    "INT4": {"intermediate": 768, "scheme": "int4"},
    "NVFP4": {"intermediate": 768, "scheme": "nvfp4"},
    "Block FP8": {"intermediate": 768, "scheme": "fp8_block"},
    "Block FP8, thin": {"intermediate": 176, "scheme": "fp8_block"},
    "FP8 with static scales, thin": {"intermediate": 176, "scheme": "fp8_tensor", "static": True},
    "W4A8": {"intermediate": 768, "scheme": "int4_128", "fp8_activations": True},
}


def forced(experts: moe.Experts) -> tuple[str, ...]:
    """W4A8's own GEMMs, which the cost model takes only where they are faster."""
    if not experts.fp8_activations:
        return ()
    tactics = moe.tactics(experts, TOKENS, TOP_K)
    return next(pair for pair in tactics if all("w4a8" in name for name in pair))


def errors(options: dict[str, Any], device: str) -> Iterator[float]:
    torch.manual_seed(0)
    experts = random_experts(EXPERTS, HIDDEN, device=device, **options)
    x = torch.randn(TOKENS, HIDDEN, device=device, dtype=torch.bfloat16)
    given = x, torch.randn(TOKENS, EXPERTS, device=device), experts, moe.Routing.renormalize(TOP_K)
    out = moe.fused_moe(*given, force=forced(experts))
    plain = row_errors(out, moe.reference(*given))
    yield float(plain.median())
    yield float(plain.max())
    if experts.fp8_activations or takes_fp8(experts):
        rounding = partial(moe.reference, *given, fp8_activations=True)
        yield row_error(out, rounding())
        yield row_error(out, rounding(fp32_sums=True))


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}: {TOKENS} rows of {HIDDEN}, top {TOP_K} of {EXPERTS}")
    print("| Layer | Intermediate | Median | Worst | Worst, rounding alike | With fp32 sums |")
    for name, options in LAYERS.items():
        cells = " | ".join(f"{error:.4f}" for error in errors(options, "cuda"))
        print(f"| {name} | {options['intermediate']} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
