"""`fetch`, `bundle`, `lock`, `verify` and `cache`: getting and keeping cubins."""

import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from cubin_loader.catalog import Catalog
from cubin_loader.cli import common
from cubin_loader.cli.common import (
    AllOption,
    AllowUnsignedOption,
    DriverOption,
    GpusOption,
    JsonOption,
    PackArgument,
)
from cubin_loader.errors import FetchError, SettingsError
from cubin_loader.files import write_through
from cubin_loader.settings import resolve
from cubin_loader.store import (
    bundles,
    installed,
    lockfile,
    references,
    revocations,
    sidecars,
    upkeep,
)
from cubin_loader.store.cache import Cache
from cubin_loader.store.manifests import open_manifest
from cubin_loader.store.sources.imported import Imported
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
    opened, settings = catalog.opened, catalog.settings
    cache, label = catalog.cubins.cache, catalog.manifest.label
    with common.progress("Fetching") as advance:
        catalog.cubins.fetch(kernels, advance)
    sidecars.update_revocations(opened, settings)
    if opened.home.remote:
        sidecars.cache_manifest(opened, settings)
    revoked = revocations.in_force(opened, settings)
    sizes = {kernel.sha256: kernel.size for kernel in kernels}
    common.report(
        as_json,
        {
            "pack": label,
            "cubins": len(sizes),
            "bytes": sum(sizes.values()),
            "cache": str(cache.folder),
            "revocations": [rule.id for rule in revoked],
        },
        f"{label}: {len(sizes)} cubins ({common.size_text(sum(sizes.values()))}) "
        f"are verified and in {cache.folder}",
        *(f"  revoked by {rule.id}: {rule.reason}" for rule in revoked),
    )


def export_bundle(
    pack: PackArgument,
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write.")],
    gpus: GpusOption = None,
    driver: DriverOption = None,
    everything: AllOption = False,
    allow_unsigned: AllowUnsignedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write one file with the manifest and all that these GPUs can ever select."""
    if output.suffix.lower() == ".json":
        raise SettingsError(f"{output} would be taken for a manifest; name it NAME.bundle")
    catalog, machines, kernels = _chosen(pack, gpus, driver, everything)
    with common.progress("Packing") as advance:
        index, data = bundles.make_bundle(
            catalog.opened,
            kernels,
            machines,
            catalog.settings,
            advance,
            allow_unsigned=allow_unsigned,
        )
    if piped := _is_standard_output(output):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        write_through(output, data)
    summary = f"{index.manifest} and {len(index.cubins)} cubins, {common.size_text(len(data))}"
    with redirect_stdout(sys.stderr) if piped else nullcontext():
        common.report(as_json, index, f"{output}: {summary}")


def _is_standard_output(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False


def import_bundle(
    file: Annotated[Path, typer.Argument(help="A file from `bundle export`.")],
    overwrite: Annotated[
        bool, typer.Option("--replace", help="Replace other contents under this NAME-VERSION.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Verify a bundle and put it in the cache. Its pack then opens by name."""
    settings = resolve()
    with common.progress("Importing") as advance:
        index = bundles.import_bundle(file, settings, advance, overwrite=overwrite)
    label, gpus = index.manifest.removesuffix(".json"), ", ".join(index.gpus) or "every GPU"
    common.report(
        as_json,
        index,
        f"Imported {label}: {len(index.cubins)} cubins, for {gpus}",
        *(
            f"  {hidden}"
            for hidden in installed.hidden(settings)
            if hidden.pack.label == label and isinstance(hidden.pack.source, Imported)
        ),
    )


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
    """Check every file in the cache. Fails if any is left corrupt or unreadable."""
    settings = resolve()
    cache = Cache(settings.cache)
    count, damaged = upkeep.examine(cache)
    advice = dict.fromkeys((d.path for d in damaged), "run `cubin-loader verify --repair`")
    left, removed = upkeep.repair(damaged, settings) if repair and damaged else (advice, [])
    repaired = [str(damage.path) for damage in damaged if damage.path not in left]
    common.report(
        as_json,
        {
            "checked": count,
            "corrupt": {str(path): remedy for path, remedy in left.items()},
            "repaired": repaired,
            "removed": list(map(str, removed)),
        },
        *(f"{fault}: {path}: {left[path]}" for _, path, fault in damaged if path in left),
        *(
            f"removed: {path}: no known pack has it; fetch or import its pack again"
            for path in removed
        ),
        f"Checked {count} files in {cache.folder}: {len(left)} corrupt or unreadable, "
        f"{len(repaired) - len(removed)} repaired, {len(removed)} removed",
    )
    raise typer.Exit(int(bool(left)))


def usage(cache: Cache) -> dict[str, Any]:
    try:
        found = {kind: upkeep.entries(cache.entries(kind)) for kind in upkeep.HASHED}
        packs = sorted(reference.key for reference in references.references(cache))
    except OSError as error:
        raise FetchError(cache.unreadable(error)) from None
    return {
        "folder": str(cache.folder),
        **{kind: len(entries) for kind, entries in found.items()},
        "bytes": sum(entry.size for entries in found.values() for entry in entries),
        "packs": packs,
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
