"""Bundles: a pack in one reproducible file, for machines with no network."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cubin_loader.errors import FetchError
from cubin_loader.settings import Settings
from cubin_loader.store import references, revocations, sidecars
from cubin_loader.store.cubins import Cubins
from cubin_loader.store.manifests import Opened, open_bundled
from cubin_loader.store.parallel import Progress, for_each_cubin
from cubin_loader.store.sources.archive import BUNDLE_INDEX, Archive, BundleIndex
from kernel_manifest import documents
from kernel_manifest import source_layout as layout
from kernel_manifest.errors import CubinError
from kernel_manifest.schema import KernelEntry
from kernel_manifest.targets import Gpu


def zip_of(files: Mapping[str, bytes]) -> bytes:
    """The same files always give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            info = zipfile.ZipInfo(name)  # dated 1980
            info.external_attr = 0o100644 << 16
            archive.writestr(info, data)
    return buffer.getvalue()


def make_bundle(
    opened: Opened,
    kernels: Sequence[KernelEntry],
    gpus: Sequence[Gpu],
    settings: Settings,
    progress: Progress | None = None,
    *,
    allow_unsigned: bool = False,
) -> tuple[BundleIndex, bytes]:
    beside = sidecars.gather(opened, settings, allow_unsigned=allow_unsigned)
    cubins = Cubins(opened, settings)
    blobs = for_each_cubin(kernels, lambda kernel: layout.compress(cubins.get(kernel)), progress)
    index = BundleIndex(
        1,
        layout.manifest_file(opened.manifest.label),
        layout.digest(opened.data),
        tuple(map(str, sorted({gpu.capability for gpu in gpus}))),
        tuple(sorted(blobs)),
    )
    files = {BUNDLE_INDEX: documents.encode(index), index.manifest: opened.data}
    files |= beside.files(opened.manifest.label)
    files |= {layout.blob_file(sha256): blobs[sha256] for sha256 in index.cubins}
    return index, zip_of(files)


def import_bundle(
    path: Path, settings: Settings, progress: Progress | None = None, *, overwrite: bool = False
) -> BundleIndex:
    """Checks all of the bundle before any of it enters the cache."""
    archive = Archive(path.absolute())
    index = archive.index()
    archive.check_names()
    settings = replace(settings, sources=(), offline=False)
    opened = open_bundled(archive, index.sha256, settings)
    known = {kernel.sha256: kernel for kernel in opened.manifest.kernels}
    if strangers := set(index.cubins) - known.keys():
        raise FetchError(f"{path} lists a cubin that its manifest lacks, {min(strangers)}")
    kernels = [known[sha256] for sha256 in index.cubins]
    cubins = Cubins(opened, settings)
    cache, label = cubins.cache, opened.manifest.label
    file = layout.manifest_file(label)

    def admit(before: references.Reference | None) -> None:
        if before and before.sha256 != index.sha256 and not overwrite:
            raise FetchError(
                f"{label} is already imported with other contents: its hash is {before.sha256}, "
                f"and that in {path} is {index.sha256}. To replace it, import with --replace"
            )

    def check(kernel: KernelEntry) -> None:
        try:
            layout.unpack(cubins.blob(kernel), kernel)
        except CubinError as error:
            raise FetchError(f"{kernel.name} in {path}: {error}. Export the bundle again") from None

    for_each_cubin(kernels, check, None)
    beside = sidecars.gather(opened, settings)
    revoked = revocations.adopt(beside.revocations, opened, settings)
    try:
        admit(references.recall(cache, file))
        cubins.fetch(kernels, progress)
        revocations.keep(revoked, opened, settings)
        # Last, so that whoever finds the pack by its name finds all of it.
        references.remember(
            cache, file, opened.data, beside.signature, beside.qualified, admit=admit
        )
    except OSError as error:
        raise FetchError(cache.unwritable(error)) from None
    return index
