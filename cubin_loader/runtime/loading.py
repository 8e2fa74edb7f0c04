"""Cubins in the driver, and what it can say of their kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cubin_loader.errors import DriverError
from cubin_loader.runtime import driver
from kernel_manifest.schema import Dim3, KernelEntry
from kernel_manifest.targets import Gpu

HOPPER = (9, 0)  # the first with clusters and programmatic dependent launch
_PDL_IN_GRAPHS = (12, 3)  # the first driver whose graphs have edges for such a launch

# A library is never unloaded, since a CUDA graph may still hold its kernels.
_libraries: dict[str, Any] = {}  # by hash
_kernels: dict[tuple[str, str, int], "Loaded"] = {}  # by hash, symbol and device


class Occupancy(NamedTuple):
    blocks_per_sm: int
    blocks: int  # that the whole GPU holds at once, in whole clusters


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable. `torch.as_tensor` views its bytes in place."""

    address: int
    size: int

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }


class Loaded:
    """A kernel that is ready on one device. It belongs to no context, and runs in its stream's."""

    def __init__(self, library: Any, entry: KernelEntry, device: int) -> None:
        self._library, self._device, self._gpu = library, device, driver.describe(device)
        self.handle = driver.call("cuLibraryGetKernel", library, entry.symbol.encode())
        self._function = driver.call("cuKernelGetFunction", self.handle)  # which ends lazy loading
        self._most_threads = self._get("MAX_THREADS_PER_BLOCK")
        # The default limit of 48 KiB counts static memory too, and a launch may ask for any amount.
        self._most_shared = (self._gpu.shared_bytes or 0) - self._get("SHARED_SIZE_BYTES")
        self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", self._most_shared)
        if entry.launch.prefer_shared:
            self._set("PREFERRED_SHARED_MEMORY_CARVEOUT", 100)
        if self._gpu.capability >= HOPPER:
            try:
                self._set(large_clusters := "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            except DriverError:  # CUDA 12.0 promises it only for one context's function
                driver.call("cuFuncSetAttribute", self._function, _key(large_clusters), 1)

    def occupancy(self, block: Dim3, cluster: Dim3, shared_bytes: int) -> Occupancy:
        with driver.on_device(self._device):
            function = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            per_sm = int(driver.call(function, self._function, math.prod(block), shared_bytes))
            if math.prod(cluster) == 1:
                return Occupancy(per_sm, per_sm * (self._gpu.multiprocessors or 0))
            config = _configuration(block, cluster, shared_bytes)
            clusters = driver.call("cuOccupancyMaxActiveClusters", self._function, config)
        return Occupancy(per_sm, int(clusters) * math.prod(cluster))

    def variable(self, name: str) -> Variable:
        *scopes, _ = parts = name.removeprefix("::").split("::")
        mangled = f"_ZN{''.join(f'{len(part)}{part}' for part in parts)}E" if scopes else parts[0]
        with driver.on_device(self._device):
            return Variable(
                *map(int, driver.call("cuLibraryGetGlobal", self._library, mangled.encode()))
            )

    def obstacle(self, block: Dim3, cluster: Dim3, shared_bytes: int, resident: int = 0) -> str:
        """Why the driver would refuse this, which its own errors leave to guesswork, or ""."""
        if math.prod(block) > self._most_threads:
            return (
                f"it takes blocks of at most {self._most_threads} threads, not {math.prod(block)}"
            )
        if shared_bytes > self._most_shared:
            return f"it can have {self._most_shared} bytes of shared_bytes here, not {shared_bytes}"
        if math.prod(cluster) > 1 and self._gpu.capability < HOPPER:
            return f"clusters need capability 9.0, and this is {self._gpu}"
        if resident and resident > (most := self.occupancy(block, cluster, shared_bytes).blocks):
            return f"a cooperative launch of it can have {most} blocks here, not {resident}"
        return ""

    def _get(self, name: str) -> int:
        return int(driver.call("cuKernelGetAttribute", _key(name), self.handle, self._device))

    def _set(self, name: str, value: int) -> None:
        driver.call("cuKernelSetAttribute", _key(name), value, self.handle, self._device)


def has_pdl(gpu: Gpu) -> bool:
    """Any launch may be captured. Without this, a kernel starts when the one before it ends."""
    return gpu.capability >= HOPPER and (gpu.driver or _PDL_IN_GRAPHS) >= _PDL_IN_GRAPHS


def load(entry: KernelEntry, fetch: Callable[[], bytes], device: int) -> Loaded:
    key = (entry.sha256, entry.symbol, device)
    if key not in _kernels:
        with driver.on_device(device):
            if entry.sha256 not in _libraries:
                library = driver.call("cuLibraryLoadData", fetch(), [], [], 0, [], [], 0)
                _libraries.setdefault(entry.sha256, library)
            _kernels[key] = Loaded(_libraries[entry.sha256], entry, device)
    return _kernels[key]


def _key(name: str) -> Any:
    return getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _configuration(block: Dim3, cluster: Dim3, shared_bytes: int) -> Any:
    api = driver.api()
    attribute, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = attribute.value.clusterDim
    sides.x, sides.y, sides.z = config.gridDimX, config.gridDimY, config.gridDimZ = cluster
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [attribute], 1
    return config
