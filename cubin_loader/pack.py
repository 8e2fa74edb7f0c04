"""`open_pack`: joins selection, the store and the launcher."""

import itertools
from collections.abc import Collection
from functools import partial
from typing import ClassVar, Unpack
from weakref import WeakValueDictionary

from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.runtime import driver
from cubin_loader.runtime.kernel import Kernel
from cubin_loader.settings import Options, PathLike, log, resolve
from kernel_manifest.schema import Attribute, KernelEntry, Manifest
from kernel_manifest.selection import Explanation
from kernel_manifest.targets import Gpu

Device = int | Gpu | None


def open_pack(
    location: PathLike, /, *, allow_quirks: Collection[str] = (), **settings: Unpack[Options]
) -> "Pack":
    """Opens a pack by its name, the path of its manifest or bundle, or its URL.

    No cubin is fetched and no GPU is touched until a kernel is used. `allow_quirks` lists the ids
    of quirks to accept. Each other argument overrides its variable: `sources` stands for
    CUBIN_LOADER_SOURCES, and so do `cache`, `offline`, `timeout`, `quirks`, `log`, `tokens`,
    `trust`, `keys`, `lock` and `tuning`.
    """
    return Pack(open_catalog(location, resolve(**settings), allow_quirks))


def gpu_of(device: Device = None) -> Gpu:
    """Describes the GPU with this index, by default the current one."""
    if isinstance(device, Gpu):
        return device
    if device is not None and not isinstance(device, int):
        raise TypeError(f"device takes a GPU's index or a Gpu such as Gpu('9.0'), not {device!r}")
    return driver.describe(driver.current_device() if device is None else device)


class Pack:
    """A manifest, with the quirk rules in force and the places that its cubins come from.

    In a query, a key is `name`, `target`, one of the op's attributes, or else a dimension of the
    problem. `device` is a GPU's index or a stand-in `Gpu`; by default it is the current GPU.
    """

    # A traced graph can hold only plain values, so it names a pack by a number.
    _by_number: ClassVar[WeakValueDictionary[int, "Pack"]] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, catalog: Catalog) -> None:
        self._number = next(Pack._numbers)
        Pack._by_number[self._number] = self
        self.manifest: Manifest = catalog.manifest
        self._catalog = catalog

    def select(self, op: str, /, *, device: Device = None, **query: Attribute) -> Kernel:
        """The best kernel. Keep it: selecting costs far more than launching."""
        entry = self.explain(op, device=device, **query).require()[0]
        log.debug("chose %s for %s %s", entry.name, op, query)
        return self._kernel(entry, device, query)

    def candidates(self, op: str, /, *, device: Device = None, **query: Attribute) -> list[Kernel]:
        """Every kernel that `select` could return, best first, for a caller with a cost model."""
        entries = self.explain(op, device=device, **query).require()
        return [self._kernel(entry, device, query) for entry in entries]

    def explain(self, op: str, /, *, device: Device = None, **query: Attribute) -> Explanation:
        """Every kernel of the op, and why it lost. Print it."""
        return self._catalog.selector.explain(op, gpu_of(device), query)

    def preload(self, *, device: Device = None) -> list[str]:
        """Fetches and loads all that this GPU can select, ahead of serving. Returns their names.

        With a stand-in `Gpu` it only fetches.
        """
        entries = self._catalog.selectable(gpu_of(device))
        self._catalog.cubins.fetch(entries, must_cache=isinstance(device, Gpu))
        for entry in () if isinstance(device, Gpu) else entries:
            self._kernel(entry, device, None).load()
        return [entry.name for entry in entries]

    def __repr__(self) -> str:
        return f"<Pack {self.manifest.label}>"

    def _kernel(
        self, entry: KernelEntry, device: Device, query: dict[str, Attribute] | None
    ) -> Kernel:
        def admit(gpu: Gpu) -> None:
            if query is not None:
                self._catalog.selector.explain(
                    entry.op, gpu, query | {"name": entry.name}
                ).require()

        return Kernel(
            entry,
            self.manifest.signatures[entry.signature],
            partial(self._catalog.cubins.get, entry),
            admit,
            device if isinstance(device, int) else None,
        )
