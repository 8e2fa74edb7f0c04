"""A chosen kernel: fetched and loaded on first use, and launched from C."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

from cubin_loader._launcher import Launcher
from cubin_loader.errors import DriverError
from cubin_loader.runtime import driver, signature
from kernel_manifest.parameters import struct_layout
from kernel_manifest.schema import KernelEntry, Parameter
from kernel_manifest.targets import Gpu

_PORTABLE_CLUSTER = 8
_HOPPER = (9, 0)

# By hash. A library is never unloaded, since a CUDA graph may still hold its kernels.
_libraries: dict[str, Any] = {}


class TensorMap(NamedTuple):
    """The argument for a `tensor_map` parameter: TMA's view of a tensor.

    `box` has one side for each axis, in the tensor's own order. `swizzle` is 0, 32, 64 or 128
    bytes. Reads outside the tensor give zeros.
    """

    tensor: object
    box: tuple[int, ...]
    swizzle: int = 0


class Kernel(Launcher):
    """One cubin of a pack. `Pack.select` makes these."""

    def __init__(
        self,
        entry: KernelEntry,
        parameters: Sequence[Parameter],
        cubin: Callable[[], bytes],
        admit: Callable[[Gpu], object],
        device: int | None,
    ) -> None:
        launch = entry.launch
        super().__init__(
            entry.name,
            tuple(signature.fields(parameters, entry.toolkit)),
            len(parameters),
            max((index + 1 for index, p in enumerate(parameters) if not p.optional), default=0),
            struct_layout(parameters, entry.toolkit).size,
            launch.block,
            launch.cluster,
            launch.shared_bytes,
            launch.pdl,
        )
        self.entry = entry
        self._parameters = parameters
        self._cubin = cubin
        self._admit = admit
        self._device = device

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def attributes(self) -> Mapping[str, Any]:
        return MappingProxyType(self.entry.attributes)

    def fetch(self) -> bytes:
        """The verified cubin, from the cache or else from a source. Needs no GPU."""
        return self._cubin()

    def load(self, device: int | None = None) -> None:
        """Does now what the first launch on this device would do."""
        self._load(self._default_device() if device is None else device)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    # The launcher calls the methods below.

    def _load(self, device: int) -> tuple[int, int, bool, bytes]:
        gpu = driver.describe(device)
        self._admit(gpu)  # a tensor may be on another GPU than the one that this was chosen for
        entry, attribute = self.entry, driver.api().CUfunction_attribute
        cubin = None if entry.sha256 in _libraries else self.fetch()
        try:
            with driver.on_device(device):
                if cubin is not None:
                    library = driver.call("cuLibraryLoadData", cubin, [], [], 0, [], [], 0)
                    _libraries.setdefault(entry.sha256, library)
                library = _libraries[entry.sha256]
                kernel = driver.call("cuLibraryGetKernel", library, entry.symbol.encode())
                function = driver.call("cuKernelGetFunction", kernel)
                # The default limit of 48 KiB counts static memory too, so always opt in. Entries
                # that share a cubin share this function, so opt in to all that there is.
                if entry.launch.shared_bytes and gpu.shared_bytes:
                    most = gpu.shared_bytes - entry.launch.static_shared_bytes
                    key = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    driver.call("cuFuncSetAttribute", function, key, most)
                if math.prod(entry.launch.cluster) > _PORTABLE_CLUSTER:
                    key = attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                    driver.call("cuFuncSetAttribute", function, key, 1)
        except DriverError as error:
            raise DriverError(
                f"{self.name} did not load on {gpu}: {error}. "
                "`cubin-loader validate` holds a manifest against its cubins"
            ) from None
        context = driver.primary_context(device)
        return int(function), int(context), gpu.capability >= _HOPPER, driver.launcher_calls()

    def _describe(self, array: object) -> tuple[int, object] | None:
        from cubin_loader.runtime import arrays  # with ctypes, which most launches never need

        return arrays.describe(array)

    def _default_device(self) -> int:
        return driver.current_device() if self._device is None else self._device

    def _stream(self, stream: Any, device: int) -> int:
        if stream is None:
            if not ((torch := sys.modules.get("torch")) and torch.cuda.is_initialized()):
                return 0
            stream = torch.cuda.current_stream(device)
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(
                f"{self.name}: stream takes a CUDA stream or its handle as an integer, "
                f"not {type(stream).__name__}"
            )
        return int(stream.__cuda_stream__()[1])

    def _wrong_count(self, given: int) -> NoReturn:
        wanted = ", ".join(f"{p.name}: {p.type}" for p in self._parameters)
        raise TypeError(
            f"{self.name} takes {len(self._parameters)} arguments ({wanted}), and got {given}"
        )

    def _fail(self, function: str, code: int) -> NoReturn:
        raise DriverError(f"{self.name}: {driver.failure(function, code)}")
