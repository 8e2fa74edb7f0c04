"""`build`, `validate`, `qualify` and `schema`: the commands for a pack's author."""

import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from cubin_loader import qualify as qualifying
from cubin_loader.build import builder
from cubin_loader.build.nvcc import Nvcc
from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.cli import common, releasing
from cubin_loader.cli.common import JsonOption, PackArgument
from cubin_loader.errors import SettingsError
from cubin_loader.runtime.devices import gpu_of
from cubin_loader.store import publishing
from cubin_loader.store.sources import Folder
from kernel_manifest import KernelEntry, Manifest, documents, json_schema
from kernel_manifest.errors import ManifestError, Problem
from kernel_manifest.source_layout import qualified_file
from kernel_manifest.targets import Gpu

ManifestArgument = Annotated[str, typer.Argument(help="A manifest, with its blobs beside it.")]
OnlyOption = Annotated[str, typer.Option(metavar="PATTERN", help="Kernel names, with * and ?.")]
TimeoutOption = Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds for one kernel.")]


def build(
    folder: Annotated[Path, typer.Argument(help="The folder with pack.toml.")],
    out: Annotated[Path, typer.Option(help="The source folder to write or update.")],
    nvcc: Annotated[
        list[Path] | None, typer.Option(help="A compiler; repeat it to build with several.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Default: all cores.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only fail if OUT is stale. Needs no compiler.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compile a pack into cubins and a manifest. Needs no GPU."""
    if check:
        label = builder.check(folder, out).label
        common.report(as_json, {"pack": label, "up_to_date": True}, f"{label} is up to date")
        return
    with common.progress("Compiling") as advance:
        built = builder.build(folder, out, [Nvcc.at(path) for path in nvcc or ()], jobs, advance)
    count = len(built.manifest.kernels)
    common.report(
        as_json,
        {
            "manifest": str(built.path),
            "kernels": count,
            "compiled": built.compiled,
            "skipped": built.skipped,
            "warnings": built.warnings,
        },
        *(f"Warning: {text}" for text in built.warnings),
        *(f"Skipped {name}: it needs a newer toolkit" for name in built.skipped),
        f"{built.path}: {count} kernels, {built.compiled} compiled",
    )


def validate(manifest: ManifestArgument, as_json: JsonOption = False) -> None:
    """Check a manifest, and hold each entry against its cubin."""
    try:
        opened, settings = releasing.open_as_author(manifest)
        documents.decode_json(opened.data, Manifest, opened.request.address)  # finds repeated keys
        publishing.checked_blobs(opened, settings)
    except ManifestError as error:
        problems = error.problems or (Problem("$", str(error)),)
        found = {"valid": False, "problems": [problem._asdict() for problem in problems]}
        common.report(as_json, found, *map(str, problems), f"{len(problems)} problems")
        raise typer.Exit(1) from None
    summary = f"{opened.manifest.label} is valid: {len(opened.manifest.kernels)} kernels"
    common.report(as_json, {"valid": True, "problems": []}, summary)


def qualify(
    pack: PackArgument = "moe",
    check: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="By default, the pack's own.")
    ] = None,
    only: OnlyOption = "*",
    timeout: TimeoutOption = 60,
    record: Annotated[
        Path | None, typer.Option(help="The record to update. By default, beside the manifest.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check each kernel that this GPU can load, and print quirk rules for those that fail."""
    catalog, gpu = open_catalog(pack), gpu_of()
    home = catalog.opened.home
    folder = home.path if isinstance(home, Folder) and os.access(home.path, os.W_OK) else Path()
    path = record or folder / qualified_file(catalog.manifest.label)
    sys.path.append(str(Path.cwd()))  # for a --check in this folder
    results = checked(pack, catalog, gpu, check, only, timeout)
    qualifying.update_record(path, gpu, results)
    failed = {kernel.name: fault for kernel, fault in results if fault}
    rules = qualifying.quirks_for(catalog, gpu, results)
    lines = [f"{len(results) - len(failed)} of {len(results)} kernels passed on {gpu}; see {path}"]
    if failed:
        lines += [
            *common.table(failed.items()),
            "To block them, set CUBIN_LOADER_QUIRKS to a file with:",
        ]
        lines.append(documents.encode(rules).decode())
    found = {"passed": len(results) - len(failed), "failed": failed, "record": str(path)}
    common.report(as_json, found | {"quirks": rules.quirks}, *lines)
    raise typer.Exit(int(bool(failed)))


def checked(
    pack: str, catalog: Catalog, gpu: Gpu, check: str | None, only: str, timeout: float
) -> list[tuple[KernelEntry, str | None]]:
    """Each kernel, with its fault or None."""
    kernels, results = [k for k in catalog.for_gpus([gpu]) if fnmatchcase(k.name, only)], []
    if not kernels:
        raise SettingsError(f"--only {only!r} fits no kernel for this GPU; see `cubin-loader list`")
    catalog.cubins.fetch(kernels, must_cache=False)  # a failed download is not the kernel's fault
    with common.progress("Checking") as advance:
        for result in qualifying.run_checks(
            pack, kernels, qualifying.find_check(catalog, check), timeout
        ):
            results.append(result)
            advance(len(results), len(kernels))
    return results


def schema() -> None:
    """Print the manifest's JSON Schema."""
    common.report(True, json_schema())
