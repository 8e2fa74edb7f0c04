"""Joins what pack.toml says of a kernel's parameters with what the compiler says."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from cubin_loader.build.recipe import Addition
from cubin_loader.build.variants import Variant, fill
from kernel_manifest.parameters import POINTERS, SCALARS, layout, passed, signature_problems
from kernel_manifest.schema import Parameter

Signature = tuple[Parameter, ...]
Warn = Callable[[str], None]
_MAP_ALIGN = 16  # of the tensor behind a map


class Leaf(NamedTuple):
    """A number, a pointer or a run of bytes within a parameter."""

    path: str
    offset: int
    size: int
    parameter: Parameter

    @property
    def opaque(self) -> bool:
        return bool(self.parameter.bits) or self.parameter.type not in (*SCALARS, *POINTERS)

    def overlaps(self, other: "Leaf") -> bool:
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


def settle(variant: Variant, compiled: Signature | None, toolkit: str, warn: Warn) -> Signature:
    """The signature for the manifest. Raises ValueError where pack.toml is untrue."""
    signature = variant.declared if variant.declared is not None else compiled
    assert signature is not None
    if compiled is not None and variant.declared is not None:
        signature = _held_against(signature, compiled, toolkit, warn)
    known = list(paths(signature))
    for path in sorted(variant.kernel.parameters.keys() - known):
        parent = path.rpartition(".")[0]
        near = [p for p in known if p.rpartition(".")[0] == parent] or [p.name for p in signature]
        raise ValueError(f"`parameters` names {path}, and the kernel has only: {', '.join(near)}")

    def amend(parameter: Parameter, path: str) -> Parameter:
        inner = tuple(amend(field, f"{path}.{field.name}") for field in parameter.fields)
        parameter = replace(parameter, fields=inner)
        for addition in variant.additions.get(path, ()):
            if addition.type:
                addition = replace(addition, type=fill(addition.type, variant.attributes))
            parameter = _added(parameter, path, addition, toolkit, warn)
        return parameter

    return tuple(amend(parameter, parameter.name) for parameter in signature)


def paths(fields: Sequence[Parameter], prefix: str = "") -> Iterator[str]:
    for field in fields:
        yield prefix + field.name
        yield from paths(field.fields, f"{prefix}{field.name}.")


def _added(old: Parameter, path: str, addition: Addition, toolkit: str, warn: Warn) -> Parameter:
    new = replace(old, **{k: v for k, v in asdict(addition).items() if v is not None})
    # A template's parameter may be a pointer in one instance and a map, which has both, in another.
    if new.type == "tensor_map" and new.align <= _MAP_ALIGN:
        new = replace(new, strided=False, align=1)
    if new.type != old.type:
        size = layout(replace(old, shape=()), toolkit).size if new.type == "bytes" else None
        new = replace(new, fields=(), values={}, size=size)
    for problem in signature_problems([replace(new, offset=None, bits=None)], ""):
        raise ValueError(f"parameter {path} ({old.type}): {problem.message}")
    if new.type != old.type:
        _compare(replace(new, name=path), replace(old, name=path), toolkit, warn)
    return new


def _held_against(declared: Signature, compiled: Signature, toolkit: str, warn: Warn) -> Signature:
    """The declared signature, with the compiler's word on which pointers are to const."""
    if len(given := passed(declared)) != len(compiled):
        raise ValueError(
            f"its signature has {len(given)} parameters, and the kernel has {len(compiled)}: "
            + ", ".join(parameter.name for parameter in compiled)
        )
    places = {parameter.name: index for index, parameter in enumerate(compiled)}
    const: set[str] = set()
    for index, (ours, theirs) in enumerate(zip(given, compiled, strict=True)):
        # A name alone proves nothing, since an author may choose others than those in C++.
        place = places.get(ours.name, index)
        if place != index and theirs.name in (parameter.name for parameter in given):
            raise ValueError(
                f"parameter {ours.name} is number {index + 1}, and the kernel's is {place + 1}"
            )
        const |= _compare(ours, replace(theirs, name=ours.name), toolkit, warn)

    def mark(parameter: Parameter, path: str) -> Parameter:
        inner = tuple(mark(field, f"{path}.{field.name}") for field in parameter.fields)
        return replace(parameter, fields=inner, const=parameter.const or path in const)

    return tuple(mark(parameter, parameter.name) for parameter in declared)


def _compare(declared: Parameter, compiled: Parameter, toolkit: str, warn: Warn) -> set[str]:
    """Compares leaf by leaf, so structs may be grouped otherwise. Returns the paths to const."""
    size, true_size = layout(declared, toolkit).size, layout(compiled, toolkit).size
    ours, theirs = (list(leaves(p, p.name, 0, toolkit)) for p in (declared, compiled))
    wrong_size = ValueError(
        f"parameter {declared.name} ({declared.type}) takes {size} bytes, "
        f"and the kernel's ({compiled.type}) takes {true_size}"
    )
    if size != true_size and not (declared.fields and compiled.fields):
        raise wrong_size
    by_path, by_offset = {t.path: t for t in theirs}, {t.offset: t for t in theirs}
    const = set()
    for leaf in ours:
        if (named := by_path.get(leaf.path)) and named.offset != leaf.offset:
            raise ValueError(
                f"{leaf.path} is at byte {leaf.offset}, and the kernel's is at {named.offset}"
            )
    for leaf in ours:
        same = by_offset.get(leaf.offset)
        met = [same] if same and same.size >= leaf.size else filter(leaf.overlaps, theirs)
        for other in met:
            _compare_leaves(leaf, other, warn)
            if other.parameter.const and leaf.parameter.type in POINTERS:
                const.add(leaf.path)
    starts = {leaf.offset for leaf in ours}
    for other in theirs:
        if other.offset not in starts and not any(map(other.overlaps, ours)):
            raise ValueError(f"the kernel's {other.path}, at byte {other.offset}, is not declared")
    if size != true_size:
        raise wrong_size
    return const


def _compare_leaves(ours: Leaf, theirs: Leaf, warn: Warn) -> None:
    a, b = ours.parameter.type, theirs.parameter.type
    if ours.opaque or theirs.opaque:
        return
    name = "" if theirs.path == ours.path else f" {theirs.path}"
    difference = f"{ours.path} is declared as {a}, and the kernel's{name} is {b}"
    if ours.offset != theirs.offset:
        raise ValueError(f"{difference}, at byte {theirs.offset} rather than {ours.offset}")
    if a in POINTERS and b in POINTERS:
        # Kernels often move numbers of any type as bytes or as words.
        if a != b and "void*" not in (a, b) and b not in ("i8*", "u8*"):
            if not _is_integer(b[:-1]):
                raise ValueError(difference)
            warn(difference)
    elif a != b:
        if ours.size != theirs.size or not (_is_integer(a) and _is_integer(b)):
            raise ValueError(difference)
        if not theirs.parameter.values:  # the sign of an enum is not known
            warn(difference)


def _is_integer(kind: str) -> bool:
    """An address is one too, and may be passed as one."""
    return kind.startswith(("i", "u", "bool")) or kind in POINTERS


def leaves(parameter: Parameter, path: str, start: int, toolkit: str) -> Iterator[Leaf]:
    item = layout(replace(parameter, shape=()), toolkit)
    for index in range(math.prod(parameter.shape)):
        here, offset = f"{path}[{index}]" if parameter.shape else path, start + index * item.size
        if parameter.type != "struct":
            yield Leaf(here, offset, item.size, parameter)
            continue
        for field, place in zip(parameter.fields, item.field_offsets, strict=True):
            yield from leaves(field, f"{here}.{field.name}", offset + place, toolkit)
