"""Times the masked layout beside DeepGEMM's masked GEMMs, at DeepSeek-V3's size in block FP8.

Both take FP8 rows with DeepEP's scales, and are told the mean count. Between DeepGEMM's GEMMs goes
the faster of vLLM's activation kernel, if its library is there, and the one below.
"""

import argparse
import itertools
import json
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from ours import quantized
from peers import keep_compiled_in
from peers.vllm_kernels import vllm
from reference import Weight
from timing import in_turns
from torch import Tensor

from cubin_loader import moe
from cubin_loader.moe.testing.dispatched import Dispatch

HIDDEN, INTERMEDIATE, CAPACITY = 7168, 2048, 1024  # 8 ranks of 128 tokens
EXPERTS, ROWS = (32, 8), (4, 8, 16, 32, 64, 128, 256)
SPREAD = 0.3  # of a count, around the mean
TOLERANCE = 0.06  # against fp32 activations

Activate = Callable[[Tensor, Tensor, Tensor, Tensor], object]


def experts_of(count: int) -> moe.Experts:
    shapes = ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))
    return moe.Experts.quantized(
        *(quantized(Weight.random("fp8_block", count, *s)) for s in shapes)
    )


def dispatch_of(experts: moe.Experts, rows: int) -> Dispatch:
    draw, local = random.Random(rows), experts.sizes.local
    counts = [round(rows * draw.uniform(1 - SPREAD, 1 + SPREAD)) for _ in range(local)]
    return Dispatch.random(experts, counts, (local, CAPACITY), "fp8")


@triton.jit
def _swiglu(src, counts, codes, scales, WIDTH: tl.constexpr, CAPACITY: tl.constexpr):
    """SwiGLU and FP8 on each expert's real rows, in tiles of 8 x 128."""
    group, expert = tl.program_id(0), tl.program_id(2)
    count, column = tl.load(counts + expert), group * 128 + tl.arange(0, 128)[None, :]
    for first in range(tl.program_id(1) * 8, count, tl.num_programs(1) * 8):
        own = first + tl.arange(0, 8)[:, None]
        row = expert * CAPACITY + own
        gate = tl.load(src + row * 2 * WIDTH + column, own < count).to(tl.float32)
        up = tl.load(src + row * 2 * WIDTH + WIDTH + column, own < count).to(tl.float32)
        x = gate * tl.sigmoid(gate) * up
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-10) / 448
        tl.store(codes + row * WIDTH + column, (x / scale).to(codes.dtype.element_ty), own < count)
        tl.store(scales + (expert * (WIDTH // 128) + group) * CAPACITY + own, scale, own < count)


def own_activation(rows: int, x: Tensor, counts: Tensor, codes: Tensor, scales: Tensor) -> None:
    grid = (INTERMEDIATE // 128, min(triton.cdiv(rows, 8), 256 // len(counts)), len(counts))
    _swiglu[grid](x, counts, codes, scales, INTERMEDIATE, CAPACITY)


class DeepGemm:
    def __init__(self) -> None:
        self.library = vllm().deep_gemm()
        self.library.set_pdl(True)
        self.has_activation = (kernels := vllm().root / "_C_stable_libtorch.abi3.so").exists()
        if self.has_activation:
            torch.ops.load_library(str(kernels))

    def layers(
        self, experts: moe.Experts, given: Dispatch, rows: int
    ) -> dict[str, Callable[[], Tensor]]:
        activations: dict[str, Activate] = {"own": partial(own_activation, rows)}
        if self.has_activation:
            theirs = torch.ops._C.persistent_masked_m_silu_mul_quant
            activations["vllm"] = lambda *tensors: theirs(*tensors, False)
        return {
            name: partial(self._run, experts, given, rows, f) for name, f in activations.items()
        }

    def _run(self, experts: moe.Experts, given: Dispatch, rows: int, activate: Activate) -> Tensor:
        x, counts, local = given.rows, given.counts, experts.sizes.local
        halves, out = (
            x.new_empty(local, CAPACITY, width, dtype=torch.bfloat16)
            for width in (2 * INTERMEDIATE, HIDDEN)
        )
        codes = x.new_empty(local, CAPACITY, INTERMEDIATE)
        scales = x.new_empty(local, INTERMEDIATE // 128, CAPACITY, dtype=torch.float32).mT
        gemm = partial(self.library.m_grouped_fp8_gemm_nt_masked, disable_ue8m0_cast=True)
        gemm((x, given.scale), (experts.gate_up.data, experts.gate_up.scale), halves, counts, rows)
        activate(halves, counts, codes, scales)
        gemm((codes, scales), (experts.down.data, experts.down.scale), out, counts, rows)
        return out


def compile_case(index: int, cases: list[tuple[int, int]]) -> None:
    """DeepGEMM compiles a kernel for each case, and keeps it on disk."""
    experts, rows = experts_of(cases[index][0]), cases[index][1]
    DeepGemm().layers(experts, dispatch_of(experts, rows), rows)["own"]()
    torch.cuda.synchronize()


def measure(experts: moe.Experts, rows: int, peer: DeepGemm | None) -> dict[str, float]:
    given = dispatch_of(experts, rows)
    layers = peer.layers(experts, given, rows) if peer else {}
    layers["ours"] = partial(given.run, experts, expected_rows=rows)
    real = given.ids >= 0
    truth = given.expected(experts)[real]
    for name, layer in layers.items():
        if not (error := float((layer()[real] - truth).norm() / truth.norm())) < TOLERANCE:
            raise SystemExit(f"{name}, {rows} rows: wrong by {error:.3g}")
    times = in_turns([[layer] * 2 for layer in layers.values()], 40)
    return {name: round(time, 1) for name, time in zip(layers, times, strict=True)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="time only our layer")
    parser.add_argument("--compile", action="store_true", help="only fill the cache, on many cores")
    parser.add_argument("--cache", type=Path, default=Path(__file__).with_name(".cache"))
    options, ratios = parser.parse_args(), []
    keep_compiled_in(options.cache)
    if options.compile:
        cases = list(itertools.product(EXPERTS, ROWS))
        torch.multiprocessing.spawn(compile_case, (cases,), len(cases))
        return
    peer = None if options.alone else DeepGemm()
    for count in EXPERTS:
        experts = experts_of(count)
        for rows in ROWS:
            times = measure(experts, rows, peer)
            row = {"experts": count, "rows": rows, "ours": times.pop("ours")}
            if times:
                ratios.append(min(times.values()) / row["ours"])
                row |= {"deepgemm": times, "ratio": round(ratios[-1], 3)}
            print(json.dumps(row), flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(json.dumps({"least": round(min(ratios), 3), "mean": round(mean, 3)}))


if __name__ == "__main__":
    main()
