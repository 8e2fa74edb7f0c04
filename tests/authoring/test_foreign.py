"""The examples that ship kernels from CUB, FlashInfer and CUTLASS.

They take minutes to build, from large packages, so `.ci/authors` builds them and names the folder.
"""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from support.packs import ROOT

from cubin_loader import open_pack
from cubin_loader.build.signatures import leaves

BUILT = os.environ.get("FOREIGN_PACKS")
pytestmark = pytest.mark.skipif(not BUILT, reason="needs FOREIGN_PACKS: see .ci/authors")
MODES = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def example(name, function, compiled=False):
    launch = runpy.run_path(ROOT / "examples" / name / "launch.py")[function]
    pack = open_pack(Path(BUILT, f"{name}-1.0.json"))
    return pack, torch.compile(launch, fullgraph=True) if compiled else launch


@pytest.mark.parametrize("name", ["cub_segmented_sum", "flashinfer_softmax", "cutlass_gemm"])
def test_each_is_valid(name, run):
    assert run("validate", Path(BUILT, f"{name}-1.0.json")).code == 0


@pytest.mark.recorded
def test_cub_and_flashinfer_reach_the_driver(driver, tensors):
    pack, segmented_sum = example("cub_segmented_sum", "segmented_sum")
    ends = torch.tensor([0, 3, 9], dtype=torch.int32)
    segmented_sum(pack.select("segmented_sum", T=torch.float32), torch.ones(9), ends)
    pack, softmax = example("flashinfer_softmax", "softmax")
    softmax(pack.select("softmax", threads=1024, d=8), torch.ones(5, 8), 0.5)
    shapes = [(launch.grid[0], launch.block[0], launch.shared > 0) for launch in driver.launches]
    assert shapes == [(2, 256, False), (5, 1024, True)]


def facts_of(tensor_map):
    """CUTLASS loads bf16 as u16, and the stride of a batch of one is never used."""
    _, base, extents, strides, box, swizzle, *_ = tensor_map
    return base, extents, strides[0], box, swizzle


@pytest.mark.recorded
@pytest.mark.parametrize(("m", "n", "k"), [(200, 264, 136), (128, 4096, 64)])
def test_python_fills_the_params_that_cutlass_would(driver, tensors, m, n, k):
    pack, gemm = example("cutlass_gemm", "gemm")
    kernel, (a, b) = pack.select("gemm"), (torch.ones(r, k).bfloat16() for r in (m, n))
    out = gemm(kernel, a, b, 0.5)
    given = [m, n, k, a.data_ptr(), b.data_ptr(), out.data_ptr(), 0.5]
    theirs = json.loads(subprocess.check_output([Path(BUILT, "cutlass_params"), *map(str, given)]))
    [launch] = driver.launches
    assert [list(launch.grid), list(launch.block)] == [theirs["grid"], theirs["block"]]
    [params] = pack.manifest.signatures[kernel.entry.signature]
    for leaf in leaves(params, "params", 0, kernel.entry.toolkit):
        ours, wanted = (
            int.from_bytes(data[leaf.offset : leaf.offset + leaf.size], "little")
            for data in (launch.arguments[0], bytes.fromhex(theirs["params"]))
        )
        if leaf.parameter.format:  # both drivers write a map's number
            assert facts_of(driver.maps[ours - 1]) == facts_of(theirs["maps"][wanted - 1])
        elif leaf.path != "params.epilogue.tma_transaction_bytes":  # only for loading C
            assert ours == wanted, leaf.path


@pytest.mark.hopper
@MODES
@pytest.mark.parametrize("target", ["sm_90", "compute_80"])
def test_cub_matches_torch(compiled, target):
    pack, segmented_sum = example("cub_segmented_sum", "segmented_sum", compiled)
    lengths = [3, 0, 1, 70_001, 256]
    x = torch.randint(-99, 99, (sum(lengths),), device="cuda").float()  # so the sums are exact
    ends = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    out = segmented_sum(pack.select("segmented_sum", T=x.dtype, target=target), x, ends)
    assert torch.equal(out, torch.stack([part.sum() for part in x.split(lengths)]))


@pytest.mark.hopper
@MODES
@pytest.mark.parametrize("threads", [256, 1024])
def test_flashinfer_matches_torch(compiled, threads):
    pack, softmax = example("flashinfer_softmax", "softmax", compiled)
    logits = torch.randn(7, 32004, device="cuda")
    out = softmax(pack.select("softmax", threads=threads, d=32004), logits, 0.5)
    torch.testing.assert_close(out, (logits / 0.5).softmax(1), rtol=1e-5, atol=0)


@pytest.mark.hopper
@MODES
def test_cutlass_matches_torch(compiled):
    pack, gemm = example("cutlass_gemm", "gemm", compiled)
    for m, n, k in (200, 264, 136), (1024, 512, 2048):
        a, b = (torch.randint(-4, 5, (r, k), device="cuda").bfloat16() for r in (m, n))
        exact = 0.5 * a.double() @ b.double().T  # small integers, which FP32 sums exactly too
        assert torch.equal(gemm(pack.select("gemm"), a, b, 0.5), exact.bfloat16())
