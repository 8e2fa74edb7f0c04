"""Reads manifests and quirk files, and checks what their types alone cannot."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

import msgspec

from kernel_manifest import documents
from kernel_manifest.errors import ManifestError, Problem
from kernel_manifest.parameters import signature_problems
from kernel_manifest.quirks import ENTRY_KEYS, rule_problems
from kernel_manifest.schema import (
    Attribute,
    Identifier,
    KernelEntry,
    Manifest,
    Name,
    Qualification,
    QualifiedRecord,
    QuirkFile,
    QuirkRule,
    Symbol,
    TargetName,
    VersionText,
)
from kernel_manifest.targets import parse_cuda_version

RESERVED_KEYS = frozenset((*ENTRY_KEYS, "device"))  # `device` is an argument of `select`
_BLOCK_THREADS = 1024
_TEXT_KEYS = ("op", "symbol", "signature", "target", "toolkit")
_TEXT, _KIND = attrgetter(*_TEXT_KEYS), attrgetter(*_TEXT_KEYS, "launch.block", "quirks")
_TEXT_RULES = tuple[
    list[tuple[Name, Symbol, Name, TargetName, VersionText]], list[Identifier], list[Attribute]
]


def read_manifest(data: bytes, origin: str = "the manifest") -> Manifest:
    """Parses a manifest, or raises a `ManifestError` that lists its problems by JSON path."""
    manifest = documents.decode_generated(data, Manifest, origin)
    if problems := list(manifest_problems(manifest)):
        raise ManifestError.listing(origin, problems)
    return manifest


def read_quirks(path: Path) -> tuple[QuirkRule, ...]:
    """Parses an operator's quirk file."""
    data = documents.read_file(path, "quirk file")
    rules = documents.decode_json(data, QuirkFile, str(path)).quirks
    if problems := list(_rules_problems(rules)):
        raise ManifestError.listing(str(path), problems)
    return rules


def read_qualified(path: Path) -> dict[str, tuple[Qualification, ...]]:
    """By cubin hash, the machines on which it passed its check."""
    data = documents.read_file(path, "qualified record")
    return documents.decode_json(data, QualifiedRecord, str(path)).cubins


def manifest_problems(manifest: Manifest) -> Iterator[Problem]:
    """Entries repeat most of their values, so each distinct one is checked once.

    Only if that finds a fault is every entry looked at, to say where the fault is.
    """
    kernels = manifest.kernels
    kinds = dict(zip(map(_KIND, kernels), kernels, strict=True)).values()
    attributes = [kernel.attributes for kernel in kernels]
    keys, values = set[str]().union(*attributes), set[object]().union(*map(dict.values, attributes))
    try:
        msgspec.convert((list(map(_TEXT, kinds)), keys, values), _TEXT_RULES)
    except msgspec.ValidationError:
        yield from documents.problems(json.loads(msgspec.json.encode(manifest)), Manifest)
        return
    used = sorted({(parse_cuda_version(k.toolkit), k.signature) for k in kinds})
    newest = {name: str(toolkit) for toolkit, name in used}  # which pads most
    for name, signature in manifest.signatures.items():
        yield from signature_problems(signature, f"$.signatures.{name}", newest.get(name, "12.0"))
    yield from _rules_problems(manifest.quirks)
    sizes = {kernel.sha256: kernel.size for kernel in kernels}
    if (
        keys & RESERVED_KEYS
        or len({kernel.name for kernel in kernels}) < len(kernels)
        or (len(sizes) < len(kernels) and any(sizes[k.sha256] != k.size for k in kernels))
        or any(_kernels_problems(kinds, manifest))
    ):
        yield from _kernels_problems(kernels, manifest)


def _kernels_problems(kernels: Iterable[KernelEntry], manifest: Manifest) -> Iterator[Problem]:
    quirk_ids = {rule.id for rule in manifest.quirks}
    names: dict[str, int] = {}
    sizes: dict[str, int] = {}
    for index, kernel in enumerate(kernels):
        if (first := names.setdefault(kernel.name, index)) != index:
            message = f"duplicate name {kernel.name!r}; $.kernels[{first}] has it too"
            yield Problem(f"$.kernels[{index}].name", message)
        if sizes.setdefault(kernel.sha256, kernel.size) != kernel.size:
            yield Problem(f"$.kernels[{index}].size", "differs from another entry with its hash")
        for key, message in _entry_problems(kernel, manifest, quirk_ids):
            yield Problem(f"$.kernels[{index}].{key}", message)


def _entry_problems(
    kernel: KernelEntry, manifest: Manifest, quirk_ids: set[str]
) -> Iterator[tuple[str, str]]:
    if kernel.signature not in manifest.signatures:
        yield "signature", f"{kernel.signature!r} is not in $.signatures"
    if math.prod(kernel.launch.block or ()) > _BLOCK_THREADS:
        yield "launch.block", f"a block has at most {_BLOCK_THREADS} threads"
    if not kernel.attributes.keys().isdisjoint(RESERVED_KEYS):
        yield "attributes", f"these names are reserved: {', '.join(sorted(RESERVED_KEYS))}"
    for quirk in kernel.quirks:
        if quirk not in quirk_ids:
            yield "quirks", f"{quirk!r} has no rule in $.quirks; add one that gives the reason"


def _rules_problems(rules: Sequence[QuirkRule]) -> Iterator[Problem]:
    for index, rule in enumerate(rules):
        yield from rule_problems(rule, f"$.quirks[{index}]")
