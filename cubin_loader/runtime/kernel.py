"""A chosen kernel: fetched and loaded on first use, and launched from C."""

import math
import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Protocol

from cubin_loader._launcher import Launcher
from cubin_loader.errors import DriverError
from cubin_loader.runtime import driver, loading
from cubin_loader.runtime.binding import Binding
from cubin_loader.runtime.devices import Device, index_of
from cubin_loader.runtime.loading import Loaded, Occupancy, Variable
from cubin_loader.runtime.signature import Signature, Writes, given
from cubin_loader.runtime.tracing import TracedLaunch, record
from kernel_manifest.schema import Dim3, KernelEntry, Parameter
from kernel_manifest.targets import Gpu

Extents = int | Sequence[int]


class Origin(Protocol):
    """What a kernel needs of the pack that chose it."""

    entry: KernelEntry
    parameters: Sequence[Parameter]
    signature: Signature
    writes: tuple[Writes, ...]
    device: int | None
    identity: str

    def fetch(self) -> bytes: ...
    def admit(self, gpu: Gpu) -> None:
        """Raises unless the kernel could have been chosen for this GPU."""

    def recipe(self) -> tuple[Any, ...]:
        """The kernel's `__reduce__`."""


class Kernel(Launcher):
    """One cubin of a pack. `Pack.select` makes these."""

    def __init__(self, origin: Origin) -> None:
        entry, launch = origin.entry, origin.entry.launch
        super().__init__(
            entry.name,
            origin.signature,
            launch.block or (0, 0, 0),
            launch.cluster,
            launch.shared_bytes,
            launch.pdl,
            launch.cooperative,
            launch.exact_block,
            launch.exact_cluster,
        )
        self.entry, self._origin = entry, origin
        self._attributes = dict(entry.attributes)

    launch = TracedLaunch(lambda self: self._trace)

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def attributes(self) -> Mapping[str, Any]:
        return MappingProxyType(self._attributes)

    def bind(self, *arguments: object, **options: object) -> Binding:
        """A launch for a `BoundSequence`. Any argument, part of one or option may be an `Input`."""
        return Binding(self, self._origin.identity, self._origin.writes, arguments, options)

    def fetch(self) -> bytes:
        """The verified cubin, from the cache or else from a source. Needs no GPU."""
        return self._origin.fetch()

    def load(self, device: Device = None) -> None:
        """Does now what the first launch on this device would do."""
        self._loaded(device)

    def handle(self, device: Device = None) -> int:
        """The `CUkernel`, which the driver takes wherever it takes a `CUfunction` to launch."""
        return int(self._loaded(device).handle)

    def occupancy(
        self,
        *,
        block: Extents | None = None,
        shared_bytes: int | None = None,
        cluster: Extents | None = None,
        device: Device = None,
    ) -> Occupancy:
        """How many blocks of such a launch run at once."""
        usual, loaded = self.entry.launch, self._loaded(device)
        if block is None and usual.block is None:
            raise TypeError(f"{self.name}: occupancy needs block=, since the kernel declares none")
        shape = (
            _three("block", usual.block or () if block is None else block),
            _three("cluster", usual.cluster if cluster is None else cluster),
            usual.shared_bytes if shared_bytes is None else shared_bytes,
        )
        return Occupancy(0, 0) if loaded.obstacle(*shape) else loaded.occupancy(*shape)

    def variable(self, name: str, device: Device = None) -> Variable:
        """A `__device__` or `__constant__` variable of this kernel's cubin, by its C++ name."""
        loaded = self._loaded(device)
        try:
            return loaded.variable(name)
        except DriverError as error:
            raise DriverError(
                f"{self.name} has no variable {name!r} ({error}). Give its namespaces too; one "
                "that is static has no name in the cubin"
            ) from None

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._origin.recipe()

    def _loaded(self, device: Device) -> Loaded:
        index = self._default_device() if device is None else index_of(device)
        gpu = driver.describe(index)
        self._origin.admit(gpu)  # a tensor may be on another GPU than the one that this is for
        try:
            return loading.load(self.entry, self.fetch, index)
        except DriverError as error:
            raise DriverError(
                f"{self.name} did not load on {gpu}: {error}. "
                "`cubin-loader validate` holds a manifest against its cubins"
            ) from None

    # The launcher calls the methods below.

    def _trace(self, *arguments: object, stream: object = None, **options: object) -> None:
        record([self.bind(*arguments, **options)], (), stream)

    def _prepare(self, device: int) -> tuple[int, int, bool, bytes]:
        handle, has_pdl = self.handle(device), loading.has_pdl(driver.describe(device))
        return handle, int(driver.primary_context(device)), has_pdl, driver.launcher_calls()

    def _describe(self, array: object, stream: int) -> tuple[int, object] | None:
        from cubin_loader.runtime import arrays  # with ctypes, which most launches never need

        return arrays.describe(array, stream)

    def _mapped(self, host: int) -> int:
        return driver.mapped_address(host, self._default_device())

    def _default_device(self) -> int:
        return driver.current_device() if self._origin.device is None else self._origin.device

    def _stream(self, stream: Any, device: int) -> int:
        torch = sys.modules.get("torch")
        if stream is None:
            in_use = torch and torch.cuda.is_initialized()
            return int(torch.cuda.current_stream(device).cuda_stream) if torch and in_use else 0
        if hasattr(stream, "__cuda_stream__"):
            return int(stream.__cuda_stream__()[1])
        if torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
            parts = {
                key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")
            }
            return int(torch.cuda.Stream(**parts).cuda_stream)
        raise TypeError(
            f"{self.name}: stream takes a CUDA stream or its handle as an integer, "
            f"not {type(stream).__name__}"
        )

    def _wrong_count(self, count: int) -> NoReturn:
        wanted = [f"{p.name}: {p.type}" for p in given(self._origin.parameters)]
        raise TypeError(
            f"{self.name} takes {len(wanted)} arguments ({', '.join(wanted)}), and got {count}"
        )

    def _fail(self, function: str, code: int) -> NoReturn:
        raise DriverError(f"{self.name}: {driver.failure(function, code)}")

    def _refused(
        self,
        code: int,
        device: int,
        grid: Dim3,
        block: Dim3,
        cluster: Dim3,
        shared: int,
        joint: int,
    ) -> NoReturn:
        why = self._loaded(device).obstacle(block, cluster, shared, joint and math.prod(grid))
        error = driver.failure("cuLaunchKernelEx", code)
        raise DriverError(f"{self.name}: {why} ({error})" if why else f"{self.name}: {error}")


def _three(name: str, extents: Extents) -> Dim3:
    sides = [extents] if isinstance(extents, int) else list(extents)
    if not 1 <= len(sides) <= 3 or min(sides) < 1:
        raise ValueError(f"{name} takes one to three positive integers, not {extents!r}")
    x, y, z = [*sides, 1, 1][:3]
    return x, y, z
