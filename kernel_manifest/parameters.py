"""Parameter types, and how C lays them out."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
POINTERS = tuple(f"{name}*" for name in (*ELEMENTS, "void"))
RECORDS = ("struct", "union")
TENSOR_MAP_BYTES = 128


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
        item = Layout(*[ELEMENTS[parameter.type].bits // 8] * 2)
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


def signature_problems(signature: Sequence[Parameter], path: str) -> list[Problem]:
    problems = list(_field_problems(signature, path, 0))
    if not problems and (size := struct_layout(signature, "12.0").size) > limits.PARAMETER_BYTES:
        limit = limits.PARAMETER_BYTES
        return [Problem(path, f"takes {size} bytes and CUDA allows {limit}; pass a pointer")]
    return problems


def _field_problems(fields: Sequence[Parameter], path: str, depth: int) -> Iterator[Problem]:
    if depth > limits.STRUCT_DEPTH:
        yield Problem(path, f"structs nest deeper than the limit of {limits.STRUCT_DEPTH}")
        return
    seen = set()
    for index, parameter in enumerate(fields):
        here = f"{path}[{index}]"
        if parameter.name in seen:
            yield Problem(f"{here}.name", f"duplicate parameter name {parameter.name!r}")
        seen.add(parameter.name)
        if parameter.type not in (*SCALARS, *POINTERS, "tensor_map", "struct"):
            yield Problem(
                f"{here}.type",
                f"unknown type {parameter.type!r}; use tensor_map, struct, "
                f"{', '.join(SCALARS)}, or a pointer such as bf16*, e4m3* or void*",
            )
        elif (parameter.type == "struct") != bool(parameter.fields):
            yield Problem(here, "a struct needs `fields`, and no other type has them")
        elif (parameter.optional or parameter.strided) and parameter.type not in POINTERS:
            yield Problem(here, "only a pointer can be `optional` or `strided`")
        elif parameter.align > 1 and parameter.type not in (*POINTERS, "struct"):
            yield Problem(here, "only a pointer or a struct takes `align`")
        if parameter.fields:
            yield from _field_problems(parameter.fields, f"{here}.fields", depth + 1)
