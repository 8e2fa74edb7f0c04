"""`build --check` of a version 1 manifest, which lists no files and has its own fingerprint."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from cubin_loader.build import products
from cubin_loader.build.files import Files
from cubin_loader.build.output import Output
from cubin_loader.build.plan import Job, Product, Unit
from cubin_loader.build.recipe import Recipe
from kernel_manifest.schema import KernelEntry, Manifest, Parameter
from kernel_manifest.source_layout import digest

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def compare(
    recipe: Recipe, header: Manifest, units: Sequence[Unit], files: Files, output: Output
) -> tuple[list[str], bool]:
    """The cubins that are older than their sources, and whether all else is as pack.toml says."""
    previous = output.previous
    assert previous is not None
    entries, stale = {kernel.name: kernel for kernel in previous.kernels}, []
    same = replace(previous, schema_version=2, signatures={}, kernels=()) == header
    for unit in units:
        source = unit.setting.source
        names = [] if unit.prebuilt else _reachable(files.folder, recipe, source)
        for job in unit.jobs:
            kernel = entries.pop(job.name, None)
            inputs = (
                _fingerprint(job, recipe, files, names) if names else files.hashes([source])[source]
            )
            if not (kernel and kernel.inputs == inputs and (cubin := output.cubin(kernel))):
                stale.append(job.name)
                continue
            signature = previous.signatures[kernel.signature]
            product = Product(cubin, kernel.symbol, signature, kernel.launch)
            same &= kernel == products.entry(job, unit.setting, product, kernel.signature, inputs)
            same &= _describes(job, kernel, signature)
    return stale, same and not entries


def _reachable(folder: Path, recipe: Recipe, source: str) -> list[str]:
    """The source and what it includes, also under an #if that is false."""
    search = [folder / name for name in (".", *recipe.include)]
    names = [os.path.normpath(source)]
    for name in names:
        path = folder / name
        text = path.read_bytes() if path.is_file() else b""
        for header in _INCLUDE.findall(text.removeprefix(b"\xef\xbb\xbf")):
            places = (place / os.fsdecode(header) for place in (path.parent, *search))
            found = next(filter(Path.is_file, places), None)
            if found and os.path.relpath(found, folder) not in names:
                names.append(os.path.relpath(found, folder))
    return names


def _fingerprint(job: Job, recipe: Recipe, files: Files, names: list[str]) -> str:
    variant, source = job.variant, job.variant.kernel.source
    options = [
        "-cubin",
        f"-gencode=arch={variant.target.replace('sm', 'compute')},code={variant.target}",
        *([] if any("std=" in flag for flag in recipe.flags) else ["-std=c++20"]),
        "-Xptxas=-v",
        f"-Xcicc=--orig_src_path_name,{source}",
        *(f"-I{folder}" for folder in (".", *recipe.include)),
        *recipe.flags,
        *variant.kernel.flags,
        *(f"-D{name}={value}" for name, value in variant.macros),
        source,
    ]
    return digest(json.dumps([options, files.hashes(names)], sort_keys=True).encode())


def _describes(job: Job, entry: KernelEntry, signature: tuple[Parameter, ...]) -> bool:
    """Whether the entry has what pack.toml says, in the parts that its fingerprint leaves out."""
    variant, wanted, launch = job.variant, job.variant.launch, entry.launch
    return (
        (entry.symbol, signature, {}) == (variant.symbol, variant.declared, variant.additions)
        and wanted.block in (None, launch.block)
        and wanted.cluster in (None, launch.cluster)
        and (isinstance(wanted.shared_bytes, str) or wanted.shared_bytes == launch.shared_bytes)
        and wanted.pdl == launch.pdl
        and not (wanted.cooperative or wanted.prefer_shared or wanted.exact_block)
    )
