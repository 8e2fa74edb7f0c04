"""An H100 can stand in for every other GPU, since each of their kernels has a twin for sm_90."""

import pytest
import torch
from support.layers import planned

from cubin_loader import Gpu, open_pack
from cubin_loader.moe.kernels import default_pack
from cubin_loader.moe.testing.samples import random_experts
from cubin_loader.moe.testing.twins import rules_like, variant_of
from kernel_manifest.selection import loadable


def kernels_for(scheme, tokens, gpu, pack=None):
    experts = random_experts(4, 256, 128, torch.bfloat16, "cpu", scheme=scheme)
    return planned(experts, tokens, 2, gpu, pack=pack).kernels


def test_every_kernel_has_a_twin():
    manifest = default_pack().manifest
    twins = set(map(variant_of, loadable(manifest, [Gpu("9.0")])))
    assert [kernel.name for kernel in manifest.kernels if variant_of(kernel) not in twins] == []


@pytest.mark.parametrize(("like", "fp8_tokens"), [("8.0", False), ("8.6", False), ("8.9", True)])
def test_the_rules_leave_what_the_other_gpu_can_run(like, fp8_tokens, tmp_path):
    (path := tmp_path / "rules.json").write_text(rules_like(default_pack().manifest, like))
    pack = open_pack("moe", quirks=path)
    for op in ("gemm1", "gemm2"):
        here, there = (
            pack.explain(op, device=Gpu(gpu), sorted=True).eligible for gpu in ("9.0", like)
        )
        assert set(map(variant_of, here)) == set(map(variant_of, there))
        assert {kernel.attributes["family"] for kernel in here} == {"portable"}
        most = max(kernel.launch.shared_bytes for kernel in here)
        assert (most > 99 * 1024) == (like == "8.0")
    assert kernels_for("fp8_block", 100, "9.0", pack)[2].attributes["fp8_tokens"] == fp8_tokens


def test_a_gpu_with_no_kernels_has_no_rules():
    with pytest.raises(ValueError, match=r"no kernels for 7\.5"):
        rules_like(default_pack().manifest, "7.5")


@pytest.mark.parametrize("tokens", [1, 100])
def test_ada_quantizes_with_cubins_of_its_own(tokens):
    """It could also load those for sm_80, which have no conversion to FP8."""
    kernels = kernels_for("fp8_block", tokens, "8.9")
    quantizing = [k for k in kernels if k.entry.op.startswith("gemm") or k.attributes.get("sorted")]
    assert {kernel.entry.target for kernel in quantizing} == {"sm_89"}
