"""A manifest with the quirk rules in force and the places that its cubins come from.

This is all of a pack that needs no GPU. `Pack` adds launching, and the commands use it directly.
"""

import os
from collections.abc import Collection, Sequence

from cubin_loader.settings import PathLike, Settings, resolve
from cubin_loader.store.cubins import Cubins, warn_once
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
        self.cubins = Cubins(opened.request.location, opened.home, settings)
        rules = read_quirks(settings.quirks) if settings.quirks else ()
        for rule in rules:
            if mistake := quirks.likely_mistake(rule, self.manifest):
                warn_once(
                    f"quirk {rule.id} in {settings.quirks} hits nothing in {self.manifest.label}: "
                    f"{mistake}. If it is for another pack, name that pack in when.pack"
                )
        self.selector = Selector(self.manifest, rules, self.allowed)

    def for_gpus(self, gpus: Sequence[Gpu]) -> list[KernelEntry]:
        """All that these GPUs can load. Raises if one of them can load nothing."""
        for gpu in gpus:
            require_any(self.manifest, gpu)
        return loadable(self.manifest, gpus)

    def selectable(self, gpu: Gpu) -> list[KernelEntry]:
        return [k for k in self.for_gpus([gpu]) if not self.selector.always_blocks(k, gpu)]
