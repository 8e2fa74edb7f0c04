"""Parameter types, and how C lays them out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kernel_manifest import limits
from kernel_manifest.errors import Problem
from kernel_manifest.schema import Parameter
from kernel_manifest.targets import parse_cuda_version


class Element(NamedTuple):
    """A number type, as DLPack describes it."""

    code: int
    bits: int


ELEMENTS = {
    **{f"i{bits}": Element(0, bits) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": Element(1, bits) for bits in (8, 16, 32, 64)},
    **{f"f{bits}": Element(2, bits) for bits in (16, 32, 64)},
    "bf16": Element(4, 16),
    "bool": Element(6, 8),
    "e4m3": Element(10, 8),
    "e5m2": Element(12, 8),
    "e8m0": Element(14, 8),
}
SCALARS = tuple(name for name in ELEMENTS if not name.startswith("e"))
INTEGERS = tuple(name for name in ELEMENTS if name[0] in "iu")
POINTERS = tuple(f"{name}*" for name in (*ELEMENTS, "void"))
RECORDS = ("struct", "union")
TENSOR_MAP_BYTES = 128
_MAP_AXES = 5
_MOST_BYTES = limits.PARAMETER_BYTES


class Layout(NamedTuple):
    size: int  # of an array, that of all its items
    align: int
    field_offsets: tuple[int, ...] = ()


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def layout(parameter: Parameter, toolkit: str) -> Layout:
    """A layout belongs to a toolkit, since CUDA 13 raised the alignment of CUtensorMap."""
    if parameter.type == "tensor_map":
        item = Layout(TENSOR_MAP_BYTES, 128 if parse_cuda_version(toolkit).major >= 13 else 64)
    elif parameter.type in POINTERS:
        item = Layout(8, 8)
    elif parameter.type in SCALARS:
        width = ELEMENTS[parameter.type].bits // 8
        item = Layout(width, width)
    else:
        item = struct_layout(parameter.fields, toolkit, parameter.align, parameter.type == "union")
    size = item.size if parameter.size is None else parameter.size
    return item._replace(size=size * math.prod(parameter.shape))


def struct_layout(
    fields: Sequence[Parameter], toolkit: str, align: int = 1, union: bool = False
) -> Layout:
    end, offsets = 0, []
    for field in fields:
        part = layout(field, toolkit)
        natural = 0 if union else round_up(end, part.align)
        offsets.append(natural if field.offset is None else field.offset)
        end, align = max(end, offsets[-1] + part.size), max(align, part.align)
    return Layout(round_up(end, align), align, tuple(offsets))


def passed(signature: Sequence[Parameter]) -> list[Parameter]:
    """The parameters that reach the kernel."""
    return [parameter for parameter in signature if not parameter.folded]


def signature_problems(
    signature: Sequence[Parameter], path: str, toolkit: str = "12.0"
) -> list[Problem]:
    """By default for the toolkit that pads least, so that nothing true of another is refused."""
    problems = list(_field_problems(signature, path, 0))
    problems = problems or list(_place_problems(signature, path, toolkit))
    if not problems and (size := struct_layout(passed(signature), toolkit).size) > _MOST_BYTES:
        return [Problem(path, f"takes {size} bytes and CUDA allows {_MOST_BYTES}; pass a pointer")]
    return problems


def _field_problems(fields: Sequence[Parameter], path: str, depth: int) -> Iterator[Problem]:
    if depth > limits.STRUCT_DEPTH:
        yield Problem(path, f"structs nest deeper than the limit of {limits.STRUCT_DEPTH}")
        return
    earlier: dict[str, Parameter] = {}
    for index, parameter in enumerate(fields):
        here = f"{path}[{index}]"
        if parameter.name in earlier:
            yield Problem(f"{here}.name", f"duplicate parameter name {parameter.name!r}")
        if parameter.type not in (*SCALARS, *POINTERS, *RECORDS, "tensor_map", "bytes"):
            yield Problem(
                f"{here}.type",
                f"unknown type {parameter.type!r}; use tensor_map, struct, union, bytes, "
                f"{', '.join(SCALARS)}, or a pointer such as bf16*, e4m3* or void*",
            )
        elif fault := _option_fault(parameter) or _role_fault(parameter, earlier, depth):
            yield Problem(here, fault)
        if parameter.fields:
            yield from _field_problems(parameter.fields, f"{here}.fields", depth + 1)
        earlier[parameter.name] = parameter


def _option_fault(p: Parameter) -> str | None:
    pointer, record, integer = p.type in POINTERS, p.type in RECORDS, p.type in INTEGERS
    empty = p.type == "struct" and p.size is not None
    if record != bool(p.fields) and not empty:
        return "a struct needs `fields`, as does a union, and no other type has them"
    if (p.optional or p.strided) and not pointer:
        return "only a pointer can be `optional` or `strided`"
    if p.align > 1 and not (pointer or record or p.type == "bytes"):
        return "only a pointer or a struct takes `align`, or a union or bytes"
    if p.const and not (pointer or p.type == "tensor_map"):
        return "only a pointer or a tensor_map can be `const`"
    if p.size == 0 or (p.type == "bytes" and p.size is None):
        return "`size` must be given for bytes, and be at least 1"
    if p.size is not None and not (record or p.type == "bytes"):
        return "only a struct, a union or bytes takes `size`"
    if (p.values and not integer) or (p.bits and not (integer or p.type == "bool")):
        return "only an integer takes `values` or `bits`"
    if p.bits and (p.shape or not p.bits[1] or sum(p.bits) > ELEMENTS[p.type].bits):
        return f"`bits` must be a first bit and a width that lie within one {p.type}"
    if p.format and p.type != "tensor_map":
        return "only a tensor_map takes `format`"
    if p.format and not (p.format.element in ELEMENTS and 1 <= len(p.format.box) <= _MAP_AXES):
        return f"`format` needs an element such as f16, and a box of 1 to {_MAP_AXES} extents"
    return None


def _role_fault(p: Parameter, earlier: Mapping[str, Parameter], depth: int) -> str | None:
    if not depth and (p.offset is not None or p.bits):
        return "only a field takes `offset` or `bits`"
    if (p.derived or p.folded) and (depth or p.shape or p.type not in INTEGERS):
        return "only an integer parameter, and no field, can be `derived` or `folded`"
    if p.unused and (depth or p.shape or p.type not in POINTERS):
        return "only a pointer parameter, and no field, can be `unused`"
    if p.derived:
        source = earlier.get(p.derived.parameter)
        takes_tensor = source and source.type in (*POINTERS, "tensor_map")
        if p.folded or not (source and takes_tensor) or source.shape or source.unused:
            return "`derived` must name an earlier parameter that is a pointer or a tensor_map"
    return None


def _place_problems(fields: Sequence[Parameter], path: str, toolkit: str) -> Iterator[Problem]:
    """Fields that lie outside their struct or on each other, which the launcher trusts none do."""
    for index, record in enumerate(fields):
        here = f"{path}[{index}].fields"
        if inner := list(_place_problems(record.fields, here, toolkit)):
            yield from inner
            continue
        whole, reached = layout(replace(record, shape=()), toolkit), 0
        spans = []
        for field, offset in zip(record.fields, whole.field_offsets, strict=True):
            size = layout(field, toolkit).size
            first, width = field.bits or (0, 8 * size)
            spans.append((8 * offset + first, width, field.name))
            if offset + size > whole.size:
                yield Problem(here, f"{field.name} ends past the {whole.size} bytes of its struct")
        for start, width, name in sorted(spans) if record.type == "struct" else ():
            if start < reached:
                yield Problem(here, f"{name} overlaps another field; use a union")
            reached = max(reached, start + width)
