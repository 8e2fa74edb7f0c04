"""`fetch`, `bundle`, `lock`, `verify` and `cache`: getting and keeping cubins."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from cubin_loader.catalog import Catalog
from cubin_loader.cli import common
from cubin_loader.cli.common import AllOption, DriverOption, GpusOption, JsonOption, PackArgument
from cubin_loader.errors import FetchError, SettingsError
from cubin_loader.settings import resolve
from cubin_loader.store import bundles, lockfile, references, upkeep
from cubin_loader.store.cache import Cache
from cubin_loader.store.manifests import open_manifest
from kernel_manifest.schema import KernelEntry
from kernel_manifest.source_layout import digest
from kernel_manifest.targets import Gpu

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def _chosen(
    location: str, capabilities: list[str] | None, driver: str | None, everything: bool
) -> tuple[Catalog, Sequence[Gpu], Sequence[KernelEntry]]:
    if everything and (capabilities or driver):
        raise SettingsError("--all takes every cubin; leave out --gpu and --driver, or --all")
    named: list[str | None] = [part for text in capabilities or () for part in text.split(",")]
    gpus = [] if everything else [common.machine(c, driver) for c in named or [None]]
    settings = resolve()
    pack = Catalog(open_manifest(location, settings, refresh=True), settings)
    return pack, gpus, pack.manifest.kernels if everything else pack.for_gpus(gpus)


def fetch(
    pack: PackArgument,
    gpus: GpusOption = None,
    driver: DriverOption = None,
    everything: AllOption = False,
    as_json: JsonOption = False,
) -> None:
    """Put all that these GPUs can ever select in the cache. Fails unless the set is complete."""
    catalog, _, kernels = _chosen(pack, gpus, driver, everything)
    cache, label = catalog.cubins.cache, catalog.manifest.label
    with common.progress("Fetching") as advance:
        catalog.cubins.fetch(kernels, advance)
    if (
        catalog.opened.home.remote
        and not cache.path("manifests", digest(catalog.opened.data)).exists()
    ):
        raise FetchError(f"the manifest of {label} could not be stored in {cache.folder}")
    sizes = {kernel.sha256: kernel.size for kernel in kernels}
    common.report(
        as_json,
        {
            "pack": label,
            "cubins": len(sizes),
            "bytes": sum(sizes.values()),
            "cache": str(cache.folder),
        },
        f"{label}: {len(sizes)} cubins ({common.size_text(sum(sizes.values()))}) "
        f"are verified and in {cache.folder}",
    )


def export_bundle(
    pack: PackArgument,
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write.")],
    gpus: GpusOption = None,
    driver: DriverOption = None,
    everything: AllOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write one file with the manifest and all that these GPUs can ever select."""
    if output.suffix.lower() == ".json":
        raise SettingsError(f"{output} would be taken for a manifest; name it NAME.bundle")
    catalog, machines, kernels = _chosen(pack, gpus, driver, everything)
    with common.progress("Packing") as advance:
        index = bundles.export_bundle(
            catalog.opened, kernels, machines, output, catalog.settings, advance
        )
    size = common.size_text(output.stat().st_size)
    common.report(
        as_json, index, f"{output}: {index.manifest} and {len(index.cubins)} cubins, {size}"
    )


def import_bundle(
    file: Annotated[Path, typer.Argument(help="A file from `bundle export`.")],
    as_json: JsonOption = False,
) -> None:
    """Verify a bundle and put it in the cache. Its pack then opens by name."""
    with common.progress("Importing") as advance:
        index = bundles.import_bundle(file, resolve(), advance)
    label, gpus = index.manifest.removesuffix(".json"), ", ".join(index.gpus) or "every GPU"
    common.report(as_json, index, f"Imported {label}: {len(index.cubins)} cubins, for {gpus}")


def lock(
    packs: Annotated[list[str], typer.Argument(metavar="PACK...", help="The packs to pin.")],
    file: Annotated[
        Path | None,
        typer.Option(help=f"By default CUBIN_LOADER_LOCK, or else {lockfile.DEFAULT_NAME}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Pin packs by hash in a lock file. Set CUBIN_LOADER_LOCK to that file to enforce it."""
    settings, pins = resolve(), {}
    for location in packs:
        opened = open_manifest(location, replace(settings, lock=None), refresh=True)
        url = opened.request.address if opened.home.remote else None
        pins[opened.manifest.name] = lockfile.Pin(opened.manifest.version, digest(opened.data), url)
    path = file or settings.lock or Path(lockfile.DEFAULT_NAME)
    lockfile.add_pins(path, pins)
    common.report(
        as_json, pins, *(f"Pinned {name}-{p.version} in {path}" for name, p in pins.items())
    )


def verify(
    repair: Annotated[bool, typer.Option("--repair", help="Fetch corrupt files again.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Hash every file in the cache. Fails if any is left corrupt."""
    settings = resolve()
    cache = Cache(settings.cache)
    count = sum(len(cache.entries(kind)) for kind in upkeep.HASHED)
    corrupt = upkeep.corrupt_files(cache)
    advice = dict.fromkeys(corrupt, "run `cubin-loader verify --repair`")
    faults = upkeep.repair(corrupt, settings) if repair and corrupt else advice
    left = {str(path): fault for path, fault in faults.items() if fault}
    repaired = [str(path) for path, fault in faults.items() if not fault]
    common.report(
        as_json,
        {"checked": count, "corrupt": left, "repaired": repaired},
        *(f"corrupt: {path}: {fault}" for path, fault in left.items()),
        f"Checked {count} files in {cache.folder}: {len(left)} corrupt, {len(repaired)} repaired",
    )
    raise typer.Exit(int(bool(left)))


def usage(cache: Cache) -> dict[str, Any]:
    found = {kind: upkeep.entries(cache.entries(kind)) for kind in upkeep.HASHED}
    return {
        "folder": str(cache.folder),
        **{kind: len(entries) for kind, entries in found.items()},
        "bytes": sum(entry.size for entries in found.values() for entry in entries),
        "packs": sorted(reference.key for reference in references.references(cache)),
    }


def cache_usage(context: typer.Context, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        used = usage(Cache(resolve().cache))
        summary = f"{used['cubins']} cubins and {used['manifests']} manifests"
        heading = f"{used['folder']}: {summary}, {common.size_text(used['bytes'])}"
        common.report(as_json, used, heading, *(f"  {key}" for key in used["packs"]))


def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Unused for this long: 12h, 30d or 8w.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep at most this much: 500M, 2G or 0.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Remove what was used longest ago."""
    if older_than is None and max_size is None:
        raise SettingsError("say what to prune: --older-than 30d, --max-size 1G, or both")
    removed = upkeep.prune(
        Cache(resolve().cache),
        _quantity("--older-than", older_than, _SECONDS, "12h, 30d or 8w"),
        _quantity("--max-size", max_size, _BYTES, "500M or 2G"),
    )
    freed = sum(entry.size for entry in removed)
    summary = f"Removed {len(removed)} files, {common.size_text(freed)}"
    common.report(as_json, {"removed": len(removed), "bytes": freed}, summary)


def _quantity(option: str, text: str | None, units: dict[str, int], example: str) -> float:
    if text is None:
        return math.inf
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in units:
        raise SettingsError(f"{option} is {text!r}; write a number and its unit, such as {example}")
    return float(found[1]) * units[found[2]]
