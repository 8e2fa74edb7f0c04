"""The CUDA driver, through cuda-python."""

import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cubin_loader.errors import DriverError, NoDriverError, NoGpuError
from kernel_manifest.errors import OldDriverError
from kernel_manifest.targets import Gpu, driver_needed

_API_VERSION = 12000  # the first with cuLibraryLoadData and tensor maps
_STAND_IN = "To choose or fetch kernels for another machine, name its GPU: --gpu 9.0 or Gpu('9.0')"

# By cuInit's status.
_START_FAULTS = {
    3: "A process that was forked after CUDA started cannot use it; start workers with spawn",
    802: "The system is not ready. On a machine with NVSwitches, start nvidia-fabricmanager",
    803: "libcuda.so.1 does not match the kernel module. Reboot after a driver upgrade; in a "
    "container, take an older libcuda, such as cuda/compat's, off the library path",
    804: "libcuda.so.1 is from the forward compatibility package, which this GPU cannot use. "
    "Take cuda/compat off the library path, or upgrade the driver",
}

# In the order of the Driver struct in csrc_launcher/abi.h.
_LAUNCHER_CALLS = (
    b"cuLaunchKernelEx",
    b"cuCtxGetCurrent",
    b"cuCtxGetDevice",
    b"cuStreamGetCtx",
    b"cuCtxPushCurrent",
    b"cuCtxPopCurrent",
    b"cuTensorMapEncodeTiled",
)


@cache
def api() -> Any:
    """cuda-python's driver module, with the driver initialized."""
    from cuda.bindings import driver

    try:
        _, version = driver.cuDriverGetVersion()
    except (RuntimeError, OSError) as error:
        if "cuGetProcAddress_v2" in str(error):  # libcuda is there, and predates CUDA 12
            raise _too_old("older than CUDA 12") from None
        raise NoDriverError(
            "no NVIDIA driver: libcuda.so.1 cannot be loaded. Install the driver, or start the "
            f"container with GPU access. {_STAND_IN}"
        ) from None
    if version is not None and version < _API_VERSION:
        raise _too_old(f"for CUDA {_spell(version)}")
    (status,) = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_STUB_LIBRARY:
        raise NoDriverError(
            "no NVIDIA driver: the libcuda.so.1 that was found is the toolkit's stub. "
            "Take the stubs folder off LD_LIBRARY_PATH"
        )
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise NoGpuError(
            "no GPU: the NVIDIA driver is installed, but sees none. Check nvidia-smi and "
            f"CUDA_VISIBLE_DEVICES. {_STAND_IN}"
        )
    if status:
        remedy = _START_FAULTS.get(int(status), "Check nvidia-smi and the kernel's log")
        raise DriverError(f"the NVIDIA driver did not start: {status.name}. {remedy}")
    return driver


def _too_old(installed: str) -> OldDriverError:
    return OldDriverError(
        f"the driver is too old: it is {installed}, and cubin-loader needs one for "
        f"{driver_needed(_spell(_API_VERSION))} or newer. Upgrade the NVIDIA driver"
    )


def _spell(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def failure(function: str, code: int) -> DriverError:
    try:
        status = api().CUresult(code)  # before 13.2, cuda-bindings takes no plain integer
    except ValueError:  # the driver is newer than cuda-bindings
        return DriverError(f"{function} failed with error {code}")
    name, text = (get(status)[1] for get in (api().cuGetErrorName, api().cuGetErrorString))
    return DriverError(
        f"{function} failed with {(name or b'%d' % code).decode()}: "
        f"{(text or b'unknown error').decode()}"
    )


def call(function: str, *arguments: object) -> Any:
    """Calls the driver, and returns its result, if any, or the list of several."""
    status, *results = getattr(api(), function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if len(results) == 1 else results or None


@cache
def launcher_calls() -> bytes:
    addresses = [
        int(call("cuGetProcAddress", name, _API_VERSION, 0)[0]) for name in _LAUNCHER_CALLS
    ]
    return struct.pack(f"{len(addresses)}P", *addresses)


@cache
def device_count() -> int:
    return int(call("cuDeviceGetCount"))


def current_device() -> int:
    """torch's current device if torch is in use, or else that of the current context, or 0."""
    if device_count() == 1:
        return 0
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return _device_of_context() or 0


def _device_of_context() -> int | None:
    # With no context cuCtxGetDevice fails, and compute-sanitizer reports every call that fails.
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else None


def mapped_address(host: int, device: int) -> int:
    """Where the GPU sees pinned host memory, or 0 if it is not pinned."""
    key = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
    with on_device(device):  # unlike its singular, this call does not fail on plain memory
        return int(call("cuPointerGetAttributes", 1, [key], host)[0])


@cache
def describe(device: int) -> Gpu:
    if not 0 <= device < device_count():
        raise NoGpuError(
            f"no GPU cuda:{device}: the driver sees {device_count()}. Check CUDA_VISIBLE_DEVICES"
        )

    def attribute(name: str) -> int:
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, device))

    transfers = 2 * 1000 * attribute("MEMORY_CLOCK_RATE")  # clocks are given in kHz
    return Gpu(
        f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}",
        _spell(call("cuDriverGetVersion")),
        name=call("cuDeviceGetName", 256, device).split(b"\0")[0].decode().strip(),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        clock=1000 * attribute("CLOCK_RATE") or None,
        bandwidth=transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8 or None,
        l2_bytes=attribute("L2_CACHE_SIZE") or None,
    )


@cache
def primary_context(device: int) -> Any:
    """The context that torch and the CUDA runtime use. It is kept for the process's life."""
    return call("cuDevicePrimaryCtxRetain", device)


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """A context of this device stays current if it is, and else the primary one is made so."""
    if _device_of_context() == device:
        yield
        return
    call("cuCtxPushCurrent", primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
