"""`demo`: the main job, end to end."""

import time
from typing import Any

import typer

from cubin_loader.cli import common
from cubin_loader.cli.common import DriverOption, GpuOption, JsonOption
from cubin_loader.errors import NoDriverError, NoGpuError
from cubin_loader.runtime.devices import gpu_of
from kernel_manifest.targets import Gpu

TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 512, 1024, 512, 32, 8
_REPEATS = 50


def demo(gpu: GpuOption = None, driver: DriverOption = None, as_json: JsonOption = False) -> None:
    """Run one MoE layer and check it. With no GPU, do all but the launch."""
    stand_in, why = None, "--gpu or --driver names a stand-in"
    try:
        stand_in = common.machine(gpu, driver) if gpu or driver else None
        machine = stand_in or gpu_of()
    except (NoDriverError, NoGpuError):
        machine = stand_in = common.machine("9.0", driver)
        why = "this machine has no NVIDIA GPU, so the kernels are those for an H100"
    found = _run(stand_in)
    lines = [
        f"A BF16 MoE layer of {EXPERTS} experts (top {TOP_K}, hidden {HIDDEN}, intermediate "
        f"{INTERMEDIATE}) and {TOKENS} tokens, on {machine}",
        "Chosen, fetched and verified:",
        *common.table(
            (k["name"], common.size_text(k["size"]), f"sha256 {k['sha256'][:12]}")
            for k in found["kernels"]
        ),
    ]
    if stand_in:
        lines.append(f"Nothing was launched: {why}.")
    else:
        verdict = "agrees with" if found["correct"] else "DOES NOT agree with"
        lines += [
            f"The result {verdict} the fp32 reference: its worst row errs by {found['error']:.4f}",
            f"First call {found['first_call_ms']:.0f} ms, then {found['layer_us']:.1f} us a layer",
        ]
    common.report(as_json, {"gpu": str(machine), "launched": not stand_in} | found, *lines)
    raise typer.Exit(int(not found.get("correct", True)))


def _run(stand_in: Gpu | None) -> dict[str, Any]:
    import torch

    from cubin_loader import moe
    from cubin_loader.moe.call import Call
    from cubin_loader.moe.execution import plan_for
    from cubin_loader.moe.testing.check import TOLERANCE, row_error
    from cubin_loader.moe.testing.samples import random_experts

    device = "meta" if stand_in else "cuda"
    torch.manual_seed(0)
    experts = random_experts(EXPERTS, HIDDEN, INTERMEDIATE, device=device)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
    logits, routing = torch.randn(TOKENS, EXPERTS, device=device), moe.Routing.renormalize(TOP_K)
    found: dict[str, Any] = {}
    if not stand_in:
        torch.cuda.synchronize()
        start = time.perf_counter()
        out = moe.fused_moe(x, logits, experts, routing)
        torch.cuda.synchronize()
        found["first_call_ms"] = (time.perf_counter() - start) * 1e3
        start = time.perf_counter()
        for _ in range(_REPEATS):
            moe.fused_moe(x, logits, experts, routing)
        torch.cuda.synchronize()
        found["layer_us"] = (time.perf_counter() - start) * 1e6 / _REPEATS
        found["error"] = row_error(out, moe.reference(x, logits, experts, routing))
        found["correct"] = found["error"] < TOLERANCE
    plan = plan_for(Call(x, experts, logits, routing), stand_in or x.get_device())
    found["kernels"] = [
        {"name": k.name, "size": len(k.fetch()), "sha256": k.entry.sha256} for k in plan.kernels
    ]
    return found
