"""Flattens a signature into the field records that the C launcher reads."""

from collections.abc import Iterator, Sequence

from kernel_manifest.parameters import ELEMENTS, POINTERS, Element, struct_layout
from kernel_manifest.schema import Parameter

_SCALAR, _POINTER, _TENSOR_MAP, _STRUCT = range(4)  # Kind in csrc_launcher/launcher.h


def fields(
    parameters: Sequence[Parameter], toolkit: str, start: int = 0, prefix: str = ""
) -> Iterator[tuple[object, ...]]:
    for p, offset in zip(parameters, struct_layout(parameters, toolkit).field_offsets, strict=True):
        plain = _POINTER if p.type in POINTERS else _SCALAR
        kind = {"tensor_map": _TENSOR_MAP, "struct": _STRUCT}.get(p.type, plain)
        element = ELEMENTS.get(p.type.removesuffix("*"), Element(0, 0))
        names = (p.name, prefix + p.name, p.type)
        yield (
            *names,
            kind,
            start + offset,
            len(p.fields),
            *element,
            p.align,
            p.optional,
            p.strided,
        )
        if p.fields:
            yield from fields(p.fields, toolkit, start + offset, f"{prefix}{p.name}.")
