import ctypes
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
from support.recording_driver import PosingTensors, RecordingDriver
from support.server import Mirror

import cubin_loader
from cubin_loader import cli
from cubin_loader.build import builder, nvcc
from cubin_loader.runtime import loading
from cubin_loader.store import cubins, download
from kernel_manifest.source_layout import blob_file

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# The tensors here are small, and torch's threads spin for long when another process has a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def _has_real_driver():
    try:
        return ctypes.CDLL("libcuda.so.1") is not None
    except OSError:
        return False


REAL_DRIVER = _has_real_driver()


def _works(attempt):
    try:
        return attempt()
    except cubin_loader.CubinLoaderError:
        return None


def pytest_collection_modifyitems(items):
    gpu = REAL_DRIVER and _works(cubin_loader.gpu_of)
    reasons = {
        "gpu": not gpu and "needs an NVIDIA GPU",
        "hopper": not (gpu and gpu.capability == (9, 0)) and "needs a Hopper GPU",
        "nvcc": not _works(nvcc.Nvcc.find) and "needs nvcc: install the `build` extra",
        "recorded": REAL_DRIVER and "the test driver cannot be loaded beside a real one",
        "no_gpu": REAL_DRIVER and "needs a machine with no NVIDIA driver",
    }
    for item in items:
        for marker, reason in reasons.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test starts with no settings, no proxy, an empty cache and no memory of mirrors."""
    for name in list(os.environ):
        if name.startswith("CUBIN_LOADER_") or name.lower().endswith(
            ("_proxy", "_ca_bundle", "ssl_cert_file")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUBIN_LOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "FIRST_DELAY", 0.01)
    download._failing.clear()
    download._resting_until.clear()
    cubins.warn_once.cache_clear()
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def _recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    return RecordingDriver(folder, gpus=("9.0", "9.0", "8.6")), PosingTensors()


@pytest.fixture
def driver(_recording):
    """Two Hopper GPUs and an 8.6."""
    driver, _ = _recording
    driver.launches.clear()
    driver.fail_launch_with = 0
    driver.stream_contexts.clear()
    driver.pinned.clear()
    return driver


@pytest.fixture
def tensors(_recording):
    _, tensors = _recording
    tensors.places.clear()
    tensors.streams.clear()
    return tensors


@pytest.fixture
def posing(driver, tensors, monkeypatch):
    """Lets the layer launch CPU tensors on the recording driver, which it returns."""
    monkeypatch.setattr("cubin_loader.moe.arguments.device_index", lambda name, tensor: 0)
    return driver


@pytest.fixture
def unloaded(monkeypatch):
    """Forgets the kernels that earlier tests have loaded."""
    monkeypatch.setattr(loading, "_libraries", {})
    monkeypatch.setattr(loading, "_kernels", {})


@pytest.fixture(scope="session")
def probe_manifest(tmp_path_factory):
    return builder.build(
        Path(__file__).with_name("probe_pack"), tmp_path_factory.mktemp("probe")
    ).path


@pytest.fixture
def probe(probe_manifest):
    return cubin_loader.open_pack(probe_manifest)


@pytest.fixture
def example_copy(tmp_path):
    """The built example pack, in a folder that a test may damage."""
    manifest = cubin_loader.open_pack("example")._catalog.opened
    home, folder = manifest.home.path, tmp_path / "example"
    (folder / "blobs").mkdir(parents=True)
    for path in home.glob("example-*"):
        shutil.copy(path, folder)
        for kernel in json.loads(path.read_bytes()).get("kernels", ()):
            shutil.copy(home / blob_file(kernel["sha256"]), folder / "blobs")
    return folder / manifest.request.file


@pytest.fixture
def serve():
    mirrors = []

    def start(folder, **options):
        mirrors.append(Mirror(folder, **options))
        return mirrors[-1]

    yield start
    for mirror in mirrors:
        mirror.stop()


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys):
    """Runs a command in this process. A traceback would fail the test."""

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main([str(argument) for argument in arguments])
        return Result(stop.value.code, *capsys.readouterr())

    return command
