"""Whole processes on machines that lack something. Each needs a driver of its own, or none."""

import json
import subprocess
import sys

import pytest
from support.packs import ROOT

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
        (
            "d = RecordingDriver(folder, version=12080)",
            ["OldDriverError", "CUDA 12.8", "release 580"],
        ),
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
