"""Prepared weights with 16-bit scales decode to what `dequantize` gives, rounded once.

units.cpp runs the kernels' own code for that on the CPU, and the GPU tests run the kernels.
"""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.packs import ROOT

from cubin_loader import moe
from cubin_loader.moe.arguments import TYPE_NAMES
from cubin_loader.moe.formats.groups import PlainScales
from cubin_loader.moe.formats.table import FORMATS

HERE = Path(__file__).parent
NAMES = [name for name, kind in FORMATS.items() if isinstance(kind, PlainScales)]
DTYPES = [torch.bfloat16, torch.float16]


def every_code(name, dtype, n, k, group, experts=2, powers=(-26, 7), device="cpu"):
    """Random codes and zero points, with scales of either sign between these powers of two."""
    kind, shape = FORMATS[name], (experts, n, k // group)
    data = torch.randint(256, (experts, n, k * kind.bits // 8), dtype=torch.uint8)
    data = data.masked_fill(data.view(kind.code_type).float().isnan(), 0).view(kind.code_type)
    scale = torch.empty(shape).uniform_(*powers).exp2() * (torch.randint(2, shape) * 2 - 1)
    zeros = torch.randint(16, shape).to(device, torch.uint8) if kind.extras else None
    return moe.Quantized(name, data.to(device), scale.to(device, dtype), zero_point=zeros)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    built = tmp_path_factory.mktemp("units") / "program"
    types = [
        f"FORMAT({n},{t},{group})" for n in NAMES for t in ("bf16", "f16") for group in (32, 64)
    ]
    options = [f"-I{HERE / 'on_host'}", f"-I{ROOT / 'packs/moe'}", f"-DFORMATS={' '.join(types)}"]
    options += [f"-includeformats/{name}.cuh" for name in NAMES]
    subprocess.run(["c++", "-std=c++20", *options, HERE / "units.cpp", "-o", built], check=True)
    return built


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("k", "group"), [(352, 32), (320, 64), (384, 128), (96, 96)])
def test_tiles_and_strips_on_the_cpu(program, name, dtype, k, group):
    weight = every_code(name, dtype, n := 200, k, group)
    prepared = moe.prepare(weight, None)
    command = [program, f"{name} {TYPE_NAMES[dtype]} {prepared.tiling[3]}", str(n), str(k)]
    done = subprocess.run(command, input=prepared.data.numpy().tobytes(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    decoded = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(2, 256, -1)
    expected = torch.zeros_like(decoded)
    expected[:, :n, :k] = weight.dequantize(1).to(dtype)
    assert torch.equal(decoded, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("k", "group"), [(384, 128), (256, 256)])
def test_w4a8_decodes_every_weight_exactly_on_the_cpu(program, dtype, k, group):
    weight = every_code("int4", dtype, n := 200, k, group)
    command = [program, f"int4 {TYPE_NAMES[dtype]} 64", str(n), str(k), "w4a8"]
    units = moe.prepare(weight, None).data.numpy().tobytes()
    done = subprocess.run(command, input=units, capture_output=True, check=True)
    decoded = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(3, 256, -1)
    assert torch.equal(decoded[2, :n, :k], weight.dequantize(1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("k", "group"), [(352, 32), (320, 64)])
def test_each_kernel_gives_back_every_weight(name, dtype, k, group):
    """All k experts have one `down`. Expert t has a bias that picks its column t for token t."""
    down = every_code(name, dtype, 352, k, group, 1, (-8, 4), "cuda")
    x = torch.zeros(k, 352, dtype=dtype, device="cuda")
    sides = [moe.prepare(side, None) for side in (moe.quantize(x[None], name), down)]
    experts = moe.Experts.quantized(
        *(replace(side, data=side.data.repeat(k, 1, 1, 1)) for side in sides),
        dtype=dtype,
        activation=moe.Activation.ungated("relu"),
        gate_up_bias=torch.eye(k, device="cuda"),
    )
    ids, expected = torch.arange(k, device="cuda")[:, None], down.dequantize(0).T.to(dtype)
    for some in (slice(None), slice(None, None, 11)):  # few enough for the direct kernels
        given = (x[some], ids[some], torch.ones_like(ids[some]).float(), experts)
        for pair in {pair[1]: pair for pair in moe.tactics(experts, len(given[0]), 1)}.values():
            assert torch.equal(moe.fused_experts(*given, force=pair), expected[some]), pair
