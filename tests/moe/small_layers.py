"""Runs each MoE kernel that this GPU can load on small ragged cases, for compute-sanitizer.

Given I and N, it runs every Nth kernel from the Ith.
"""

import os

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that each tensor has bounds of its own

import sys
from functools import cache

import torch

from cubin_loader import moe, open_pack
from cubin_loader.moe.projections import is_w4a8
from cubin_loader.moe.testing.check import _dispatches, check, check_dispatch, scheme_for
from cubin_loader.moe.testing.samples import as_foreign, random_experts, random_states, transposed

OWN_CASES = ("logits", "spread", "quantize_rows", "adapt", "activate")  # not in these layers

made = cache(random_experts)
pack, count = open_pack("moe", allow_quirks=["unordered-sum"]), 0
entries = {entry.name: entry for entry in pack.manifest.kernels}
first, shares = map(int, sys.argv[1:] or (0, 1))
for name in list(pack.preload())[first::shares]:
    entry = entries[name]
    count += 1
    if entry.op == "tabulate":
        for experts, given in _dispatches():
            if experts.sizes.local <= 32:  # the reference takes minutes on the most experts
                check_dispatch(experts, given, pack=pack, force=(name,))
        continue
    if entry.op in OWN_CASES:
        check(pack, entry)
        continue
    dtype = torch.float16 if entry.attributes.get("dtype") == "f16" else torch.bfloat16
    scheme, step = scheme_for(entry)
    hidden, intermediate = (size + -size % step for size in (208, 72))
    if "scale_run" in entry.requires:
        intermediate = 192
    weights = entry.attributes.get("weights", "")
    if weights.endswith("_rows"):
        hidden, intermediate = 224, 96
    shard = {"expert_offset": 1, "total_experts": 5}
    extended = entry.op.endswith(("_extended", "_identity"))
    if extended:
        shard |= {"identity_experts": 1, "shared_experts": 1}
    shard |= {"fp8_activations": is_w4a8(entry.attributes)}
    experts = made(3, hidden, intermediate, dtype, bias=True, scheme=scheme, **shard)
    if weights.endswith(("_rows", "_transposed")):
        experts = as_foreign(experts, 32) if weights.endswith("_rows") else transposed(experts)
    fused = bool(entry.attributes.get("fused_finalize"))
    options = {"pack": pack, "force": (name,), "fuse_finalize": fused}
    fewest = entry.requires["tokens"].min if "tokens" in entry.requires else 1
    most = 10 if "slots" in entry.requires else 411
    for tokens in (17 if entry.op == "scatter" else fewest, most):
        x, logits = torch.randn(tokens, hidden).to("cuda", dtype), torch.randn(tokens, 5).cuda()
        routing = moe.Routing.renormalize(3)
        if extended:
            counts = torch.zeros(5, dtype=torch.int32, device="cuda")
            options |= {"padding": logits[:, 0] > 1, "shared_gate": x[:, 0], "counts_out": counts}
        if entry.op.startswith("assign"):
            x = x if extended else random_states("nvfp4", tokens, hidden, swizzled=True)
            moe.fused_experts(x, *moe.route(logits, routing), experts, **options)
        else:
            moe.fused_moe(x, logits, experts, routing, **options)
torch.cuda.synchronize()
print(f"ran {count} kernels")
