"""Flattens a signature into the records that the C launcher reads."""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from kernel_manifest.parameters import (
    ELEMENTS,
    POINTERS,
    RECORDS,
    SCALARS,
    Element,
    layout,
    round_up,
)
from kernel_manifest.schema import Bounds, Parameter

_INT64 = range(-(1 << 63), 1 << 63)
_SLOT = 16  # each parameter starts at a multiple of this in the launcher's buffer

# Whether a value's tensors are written: one answer for all, one for each field of a struct, or
# in a tuple of one, that for each item of an array.
Writes = bool | dict[str, Any] | tuple[Any]


class Kind(IntEnum):
    SCALAR, POINTER, TENSOR_MAP, STRUCT, UNION, BYTES, ARRAY, EXTENT, STRIDE = range(9)


class Field(NamedTuple):
    """A parameter or a part of one. Its members follow it, depth first; an array has one."""

    name: str
    path: str
    type: str
    kind: Kind
    offset: int  # in what holds it
    size: int
    members: int  # or an array's items
    span: int  # the records of it and all its members
    code: int  # DLPack's
    bits: int  # 0 for void*
    first_bit: int
    width: int  # less than `bits` in a bit-field
    align: int
    optional: bool
    strided: bool
    written: bool
    argument: int = 0  # which of the caller's it is made from
    passed: bool = True
    axis: int = 0
    values: dict[str, int] | None = None
    format: tuple[object, ...] | None = None
    bounds: str | None = None
    least: int = _INT64[0]
    most: int = _INT64[-1]
    multiple: int = 1


class Signature(NamedTuple):
    fields: tuple[Field, ...]
    arguments: int
    required: int  # the rest are optional pointers
    size: int


def given(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Those that a caller gives."""
    return [parameter for parameter in parameters if not (parameter.derived or parameter.unused)]


def flatten(
    parameters: Sequence[Parameter], toolkit: str, requires: Mapping[str, Bounds]
) -> Signature:
    arguments = given(parameters)
    positions = {parameter.name: index for index, parameter in enumerate(arguments)}
    fields: list[Field] = []
    end = 0
    for parameter in parameters:
        head, *members = _fields(parameter, parameter.name, end, toolkit)
        source = parameter.derived.parameter if parameter.derived else parameter.name
        position = positions.get(source, len(arguments))  # past the last, which gives None
        head = head._replace(
            argument=position,
            optional=head.optional or parameter.unused,
            passed=not parameter.folded,
        )
        if derived := parameter.derived:
            kind = Kind.EXTENT if derived.property == "shape" else Kind.STRIDE
            head = head._replace(kind=kind, axis=derived.axis)
        if bounds := requires.get(parameter.name):
            head = head._replace(
                bounds=str(bounds),
                least=head.least if bounds.min is None else _clamped(bounds.min),
                most=head.most if bounds.max is None else _clamped(bounds.max),
                multiple=_clamped(bounds.multiple_of),
            )
        fields += head, *members
        end = round_up(end + head.size, _SLOT)
    required = max((i + 1 for i, p in enumerate(arguments) if not p.optional), default=0)
    return Signature(tuple(fields), len(arguments), required, end)


def writes(parameter: Parameter) -> Writes:
    """In plain containers, which torch.compile can follow."""
    answer: Writes = _is_written(parameter)
    if parameter.fields:
        members = {field.name: writes(field) for field in parameter.fields}
        answer = members if any(members.values()) else False
    for _ in parameter.shape if isinstance(answer, dict) else ():
        answer = (answer,)
    return answer


def _is_written(parameter: Parameter) -> bool:
    return parameter.type in (*POINTERS, "tensor_map") and not parameter.const


def _clamped(value: int) -> int:
    return min(max(value, _INT64[0]), _INT64[-1])


def _fields(p: Parameter, path: str, offset: int, toolkit: str) -> Iterator[Field]:
    placed, members = layout(p, toolkit), list[Field]()
    if p.shape:
        kind, count = Kind.ARRAY, p.shape[0]
        members += _fields(replace(p, shape=p.shape[1:]), f"{path}[]", 0, toolkit)
    elif p.type in RECORDS:
        kind, count = Kind[p.type.upper()], len(p.fields)
        for field, start in zip(p.fields, placed.field_offsets, strict=True):
            members += _fields(field, f"{path}.{field.name}", start, toolkit)
    else:
        plain = Kind.POINTER if p.type in POINTERS else Kind.SCALAR
        kind, count = plain if p.type in (*POINTERS, *SCALARS) else Kind[p.type.upper()], 0
    element, fixed = ELEMENTS.get(p.type.removesuffix("*"), Element(0, 0)), p.format
    first_bit, width = p.bits or (0, element.bits)
    yield Field(
        p.name,
        path,
        p.type + "".join(f"[{extent}]" for extent in p.shape),
        kind,
        offset,
        placed.size,
        count,
        1 + len(members),
        *element,
        first_bit,
        width,
        p.align,
        p.optional,
        p.strided,
        _is_written(p),
        values=p.values or None,
        format=(*ELEMENTS[fixed.element], *astuple(fixed)[1:]) if fixed else None,
    )
    yield from members
