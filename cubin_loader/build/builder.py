"""Builds a pack: plans its units, reuses or compiles each, and describes them in a manifest."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.version import Version

from cubin_loader.build import nvcc, products, signatures, version1
from cubin_loader.build.files import Files
from cubin_loader.build.output import Output
from cubin_loader.build.plan import Product, Unit, plan
from cubin_loader.build.recipe import Recipe
from cubin_loader.build.unit import compile_unit, read_prebuilt
from cubin_loader.build.variants import Variant, read_recipe
from cubin_loader.errors import BuildError
from kernel_manifest import documents, validation
from kernel_manifest.errors import ManifestError
from kernel_manifest.reading import read_manifest
from kernel_manifest.schema import KernelEntry, Manifest, Parameter
from kernel_manifest.source_layout import digest


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    path: Path
    compiled: int
    skipped: list[str]  # variants that need a newer toolkit than any at hand
    warnings: list[str]


class Outcome(NamedTuple):
    """A unit that has been built, in this run or an earlier one."""

    unit: Unit
    products: list[Product]
    files: tuple[str, ...]
    inputs: str


def build(
    folder: Path,
    out: Path,
    compilers: Sequence[nvcc.Nvcc] = (),
    jobs: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Built:
    """Changes nothing in `out` unless the whole pack builds."""
    recipe, variants = read_recipe(folder)
    if not compilers and not all(variant.kernel.toolkit for variant in variants):
        compilers = [nvcc.Nvcc.find()]
    by_version = {compiler.version: compiler for compiler in compilers}
    versions = sorted(by_version, key=Version, reverse=True)
    header = _header(folder, recipe, versions)
    output, files = Output(out, header.label), Files(folder, recipe.include)
    outcomes, missing = _reuse(plan(recipe, variants, versions), files, output)
    warnings: set[str] = set()

    cores = jobs or len(os.sched_getaffinity(0))
    free_cores = threading.Semaphore(cores)  # a unit's cubins use those that other units leave

    def run_nvcc(version: str, name: str, options: Sequence[str | Path], place: Path) -> str:
        with free_cores:
            return by_version[version].run(name, options, place)

    def make(unit: Unit) -> Outcome:
        if unit.prebuilt:
            compiled, names = read_prebuilt(unit, files)
        else:
            compiled, names = compile_unit(unit, partial(run_nvcc, unit.setting.compiler), files)
        made = [
            products.describe(job, unit.setting, result, partial(warn, job.variant.op))
            for job, result in zip(unit.jobs, compiled, strict=True)
        ]
        return Outcome(unit, made, tuple(names), unit.fingerprint(files, names))

    def warn(op: str, text: str) -> None:
        warnings.add(f"{op}: {text}")

    new: list[Product] = []
    progress(0, total := sum(len(unit.jobs) for unit in missing))
    missing.sort(key=lambda unit: -len(unit.jobs))  # so that no long one is left for last
    pool = ThreadPoolExecutor(cores)
    try:
        for future in as_completed([pool.submit(make, unit) for unit in missing]):
            outcomes.append(future.result())
            new += outcomes[-1].products
            progress(len(new), total)
    finally:
        pool.shutdown(cancel_futures=True)
    manifest = _manifest(header, recipe, variants, outcomes)
    output.write(manifest, {digest(product.blob): product.blob for product in new})
    planned = {job.variant.name for outcome in outcomes for job in outcome.unit.jobs}
    skipped = [variant.name for variant in variants if variant.name not in planned]
    return Built(manifest, output.manifest_path, total, skipped, sorted(warnings))


def check(folder: Path, out: Path) -> Manifest:
    """Raises unless `out` holds what the sources would build. Needs no compiler."""
    recipe, variants = read_recipe(folder)
    output, files = Output(out, f"{recipe.name}-{recipe.version}"), Files(folder, recipe.include)
    if (previous := output.previous) is None:
        fault = "is missing or unreadable"
    else:
        header = _header(folder, recipe, previous.compilers)
        units = plan(recipe, variants, previous.compilers)
        if previous.schema_version == 1:
            stale, same = version1.compare(recipe, header, units, files, output)
        else:
            outcomes, missing = _reuse(units, files, output)
            stale = [job.name for unit in missing for job in unit.jobs]
            same = not stale and _manifest(header, recipe, variants, outcomes) == previous
        if stale:
            fault = f"is older than the sources of {len(stale)} cubins, such as {stale[0]}"
        elif not same:
            fault = "does not match pack.toml"
        else:
            return previous
    raise BuildError(f"{output.manifest_path} {fault}. Run the same command without --check")


def _reuse(units: list[Unit], files: Files, output: Output) -> tuple[list[Outcome], list[Unit]]:
    """The units that the previous build has as they should be, and the others."""
    if (previous := output.previous) is None:
        return [], units
    built: dict[str | None, list[KernelEntry]] = {}
    for kernel in previous.kernels:
        built.setdefault(kernel.inputs, []).append(kernel)
    holding: dict[str, list[tuple[str, ...]]] = {}
    for names in previous.built_from:
        for name in names:
            holding.setdefault(name, []).append(names)

    def find(unit: Unit) -> Iterator[Outcome]:
        # If none of the files that the compiler read has changed, it would read the same again.
        for names in holding.get(unit.setting.source, previous.built_from):
            entries = built.get(inputs := unit.fingerprint(files, names), [])
            made = [
                Product(blob, k.symbol, previous.signatures[k.signature], k.launch)
                for k in entries[: len(unit.jobs)]
                if (blob := output.cubin(k))
            ]
            if len(made) == len(unit.jobs):
                yield Outcome(unit, made, names, inputs)

    found = [next(find(unit), None) for unit in units]
    missing = [unit for unit, outcome in zip(units, found, strict=True) if not outcome]
    return list(filter(None, found)), missing


def _header(folder: Path, recipe: Recipe, compilers: Sequence[str]) -> Manifest:
    """The manifest without its kernels."""
    try:
        license = recipe.license and canonicalize_license_expression(recipe.license)
    except InvalidLicenseExpression as error:
        raise BuildError(
            f'`license` is not an SPDX expression such as "MIT" or "LicenseRef-Acme": {error}'
        ) from None
    texts = {}
    for path in (folder / name for name in recipe.license_files):
        if path.name in texts:
            raise BuildError(f"`license_files` has two files named {path.name}; rename one")
        text = documents.as_text(documents.read_file(path, "licence"), str(path))
        texts[path.name] = text.replace("\r\n", "\n")
    return Manifest(
        schema_version=2,
        name=recipe.name,
        version=recipe.version,
        description=recipe.description,
        license=license,
        license_files=texts,
        gpus=recipe.gpus,
        compilers=tuple(compilers),
        signatures={},
        kernels=(),
        quirks=recipe.quirks,
    )


def _manifest(
    header: Manifest, recipe: Recipe, variants: Sequence[Variant], outcomes: Sequence[Outcome]
) -> Manifest:
    order = {variant.name: index for index, variant in enumerate(variants)}
    made = [(o, *pair) for o in outcomes for pair in zip(o.unit.jobs, o.products, strict=True)]
    made.sort(key=lambda item: (order[item[1].variant.name], len(item[1].name), item[1].name))
    names: dict[bytes, str] = {}
    stored: dict[str, tuple[Parameter, ...]] = {}
    kernels = []
    for outcome, job, product in made:
        if (key := msgspec.json.encode(product.signature)) not in names:
            stem = job.variant.signature_name
            names[key] = stem if stem not in stored else f"{stem}.{len(stored)}"
            stored[names[key]] = product.signature
        setting = outcome.unit.setting
        kernels.append(products.entry(job, setting, product, names[key], outcome.inputs))
    known = {path for signature in stored.values() for path in signatures.paths(signature)}
    if unknown := [path for path in recipe.parameters if path not in known]:
        raise BuildError(
            f"[parameters] names {', '.join(unknown)}, which no kernel has; correct or drop each"
        )
    draft = msgspec.structs.replace(
        header,
        signatures=stored,
        kernels=tuple(kernels),
        built_from=tuple(sorted({outcome.files for outcome in outcomes})),
    )
    origin = f"the manifest of {draft.label}"
    manifest = read_manifest(documents.encode(draft), origin)
    if problems := list(validation.pack_problems(manifest)):
        raise ManifestError.listing(origin, problems)
    return manifest
