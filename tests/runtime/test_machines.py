"""Whole processes on machines that lack something. Each needs a driver of its own, or none."""

import json
import subprocess
import sys

import pytest
from support.packs import ROOT

from cubin_loader import Gpu, open_pack

PRELUDE = f"""
import pathlib, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.recording_driver import RecordingDriver
folder = pathlib.Path(sys.argv[1])
"""
SELECT = """
import cubin_loader
try:
    cubin_loader.open_pack("example").select("add")
except cubin_loader.CubinLoaderError as error:
    print(type(error).__name__, error)
"""


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("machine", "parts"),
    [
        ("", ["NoDriverError", "libcuda.so.1"]),
        ("d = RecordingDriver(folder, gpus=())", ["NoGpuError", "CUDA_VISIBLE_DEVICES"]),
        ("d = RecordingDriver(folder, version=11080)", ["OldDriverError", "CUDA 11.8", "Upgrade"]),
        ("d = RecordingDriver(folder, gpus=['7.5'])", ["NoCubinError", "7.5", "sm_80"]),
    ],
)
def test_each_lack_has_its_own_error(tmp_path, machine, parts):
    said = python(PRELUDE + machine + SELECT, tmp_path)
    assert [part for part in parts if part not in said] == []


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("status", "cause"),
    [(3, "forked"), (802, "fabric"), (803, "kernel module"), (804, "compat"), (999, "nvidia-smi")],
)
def test_a_driver_that_does_not_start_is_blamed_on_its_own_cause(tmp_path, status, cause):
    machine = f"d = RecordingDriver(folder); d.fail_init_with = {status}"
    said = python(PRELUDE + machine + SELECT, tmp_path)
    assert cause in said and ("fork" in said) == (status == 3)


@pytest.mark.recorded
def test_a_pack_from_cuda_13_names_the_driver_that_it_needs(tmp_path):
    code = "d = RecordingDriver(folder, version=12080)" + SELECT.replace("example", "example-1.0")
    said = python(PRELUDE + code, tmp_path)
    assert all(part in said for part in ("OldDriverError", "CUDA 12.8", "release 580"))


LAYERS = """
import torch, cubin_loader
from cubin_loader import moe
from cubin_loader.moe.testing.samples import random_experts
from support.recording_driver import PosingTensors
tensors, x = PosingTensors(), torch.zeros(1024, 256, dtype=torch.bfloat16)
moe.arguments.device_index = lambda name, tensor: 0
cubin_loader.open_pack("example").select("add").load()
for scheme in (None, "fp8_block", "int4"):
    experts = random_experts(4, 256, 256, device="cpu", scheme=scheme)
    for rows in (x[:1], x):
        moe.fused_moe(rows, rows[:, :4], experts, moe.Routing.renormalize(2))
print(len(d.launches) > 12, bool(d.maps), any(launch.pdl for launch in d.launches))
"""


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("gpu", "version", "maps_and_pdl"),
    [
        ("9.0", 12000, "True False"),
        ("8.0", 12020, "False False"),
        ("9.0", 12080, "True True"),
        ("12.0", 13000, "False True"),
    ],
)
def test_the_shipped_packs_launch_on_each_driver(tmp_path, gpu, version, maps_and_pdl):
    machine = f"d = RecordingDriver(folder, [{gpu!r}], {version})"
    assert python(PRELUDE + machine + LAYERS, tmp_path) == f"True {maps_and_pdl}\n"


@pytest.mark.parametrize(("gpu", "driver"), [("8.0", "12.2"), ("9.0", "12.0")])
def test_the_demo_for_an_old_driver(run, gpu, driver):
    assert run("demo", "--gpu", gpu, "--driver", driver).code == 0


@pytest.mark.parametrize("name", ["example", "moe"])
def test_every_shipped_cubin_loads_on_release_525(name):
    """If not, the pack was built without `--nvcc`: see docs/architecture.md."""
    assert all(Gpu("9.0", "525").loads(k.toolkit) for k in open_pack(name).manifest.kernels)


def test_importing_and_opening_touch_neither_torch_nor_the_network_nor_the_driver():
    code = "import cubin_loader, sys; cubin_loader.open_pack('example'); print(*sys.modules)"
    assert not {"torch", "requests", "cuda.bindings.driver"} & set(python(code).split())


@pytest.mark.no_gpu
def test_the_demo_does_all_but_the_launch(cache):
    said = python("from cubin_loader.cli import main; main(['demo'])")
    assert "Nothing was launched: this machine has no NVIDIA GPU" in said
    assert "_t_sm90a" in said
    assert len(list(cache.rglob("*.cubin"))) == 5


@pytest.mark.no_gpu
def test_the_doctor_says_what_is_missing():
    found = json.loads(python("from cubin_loader.cli import main; main(['doctor', '--json'])"))
    assert "no NVIDIA driver" in found["gpu_problem"]
    assert [pack["can_run"] for pack in found["packs"]] == [False] * len(found["packs"]) != []
