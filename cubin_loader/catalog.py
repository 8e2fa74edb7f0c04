"""A manifest with the quirk rules in force and the places that its cubins come from.

This is all of a pack that needs no GPU. `Pack` adds launching, and the commands use it directly.
"""

import os
from collections.abc import Collection, Sequence

from cubin_loader.settings import PathLike, Settings, resolve, warn_once
from cubin_loader.store import revocations
from cubin_loader.store.cubins import Cubins
from cubin_loader.store.manifests import Opened, open_manifest
from kernel_manifest import quirks
from kernel_manifest.reading import read_quirks
from kernel_manifest.schema import KernelEntry
from kernel_manifest.selection import Selector, loadable, require_any
from kernel_manifest.targets import Gpu


def open_catalog(
    location: PathLike, settings: Settings | None = None, allow: Collection[str] = ()
) -> "Catalog":
    settings = settings or resolve()
    text = location if isinstance(location, str) else os.path.abspath(location)  # noqa: PTH100
    return Catalog(open_manifest(text, settings), settings, allow)


class Catalog:
    def __init__(self, opened: Opened, settings: Settings, allow: Collection[str] = ()) -> None:
        self.opened, self.settings, self.manifest = opened, settings, opened.manifest
        self.allowed = frozenset([allow] if isinstance(allow, str) else allow)
        self.cubins = Cubins(opened, settings)
        self.index = quirks.KernelIndex(self.manifest.kernels)
        rules = read_quirks(settings.quirks) if settings.quirks else ()
        for rule in rules:
            if mistake := quirks.likely_mistake(rule, self.manifest, self.index):
                warn_once(
                    f"quirk {rule.id} in {settings.quirks} hits nothing in {self.manifest.label}: "
                    f"{mistake}. If it is for another pack, name that pack in when.pack"
                )
        self.revoked = revocations.in_force(opened, settings)
        self.selector = Selector(self.manifest, (*self.revoked, *rules), self.allowed)

    def for_gpus(self, gpus: Sequence[Gpu]) -> list[KernelEntry]:
        """All that these GPUs can load. Raises if one of them can load nothing."""
        for gpu in gpus:
            require_any(self.manifest, gpu)
        return loadable(self.manifest, gpus)

    def selectable(self, gpu: Gpu) -> list[KernelEntry]:
        """All that this GPU can load, less what a quirk rule blocks on it at every shape."""
        blocked = set[str]()
        for rule in self.selector.rules:
            if not rule.when.shape and quirks.applies(rule.when, self.manifest.name, gpu, {}):
                blocked |= self.index.named_by(rule)
        return [kernel for kernel in self.for_gpus([gpu]) if kernel.name not in blocked]
