"""Reads kernels' signatures from the debug information of a cubin that was built with -G."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from elftools.dwarf.die import DIE
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.elf.elffile import ELFFile
from msgspec.structs import replace

from kernel_manifest.parameters import ELEMENTS, RECORDS, SCALARS
from kernel_manifest.schema import Parameter

# The classes in which CUDA, CUTLASS and torch keep a number. DWARF leaves their namespaces out.
_NUMBER_CLASSES = {
    **dict.fromkeys(("__half", "half_t", "Half"), "f16"),
    **dict.fromkeys(("__nv_bfloat16", "bfloat16_t", "BFloat16"), "bf16"),
    **dict.fromkeys(("__nv_fp8_e4m3", "float_e4m3_t", "Float8_e4m3fn"), "e4m3"),
    **dict.fromkeys(("__nv_fp8_e5m2", "float_e5m2_t", "Float8_e5m2"), "e5m2"),
    **dict.fromkeys(("__nv_fp8_e8m0", "float_ue8m0_t", "Float8_e8m0fnu"), "e8m0"),
}
_BOOLEAN, _ENCODINGS = 2, {4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # DW_ATE_*
_QUALIFIERS = {f"DW_TAG_{t}" for t in ("typedef", "const_type", "volatile_type", "restrict_type")}
_POINTERS = {f"DW_TAG_{t}_type" for t in ("pointer", "reference", "rvalue_reference")}
_RECORDS = {f"DW_TAG_{t}_type" for t in ("structure", "class", "union")}
# nvcc writes a base class as a member with a name of its own making.
_BASE_CLASS = re.compile(r"__b_\w+")


def read_signatures(cubin: bytes, symbols: Collection[str]) -> dict[str, tuple[Parameter, ...]]:
    info = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False)
    found = {}
    for unit in info.iter_CUs():
        for die in unit.get_top_DIE().iter_children():
            symbol = _text(die, "MIPS_linkage_name") or _text(die, "linkage_name")
            if die.tag == "DW_TAG_subprogram" and symbol in symbols:
                given = enumerate(_children(die, "formal_parameter"))
                named = [_describe(_text(p, "name") or f"arg{i}", _type(p)) for i, p in given]
                found[symbol] = _distinct(named)
    return found


def _describe(name: str, kind: DIE | None) -> Parameter:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    die, _ = _unqualified(kind)
    if die is None or die.tag in _POINTERS or die.tag == "DW_TAG_unspecified_type":  # nullptr_t
        pointee, const = _unqualified(die and _type(die))
        # Plain char is how C spells raw memory.
        element = pointee and _text(pointee, "name") != "char" and _element(pointee)
        return Parameter(name, f"{element or 'void'}*", const=const)
    if die.tag == "DW_TAG_array_type":
        item = _describe(name, _type(die))
        extents = tuple(_value(axis, "count", 0) for axis in _children(die, "subrange_type"))
        if not all(extents):
            return Parameter(name, "struct", size=1)  # takes no room, and is dropped as empty
        return replace(item, shape=extents + item.shape)
    size = _value(die, "byte_size", 8)
    if die.tag == "DW_TAG_enumeration_type":
        return _enum(name, die, size)
    if element := _element(die):
        return Parameter(name, element if element in SCALARS else "u8")
    if _text(die, "name") == "CUtensorMap_st":
        return Parameter(name, "tensor_map")
    if die.tag not in _RECORDS:  # such as __int128
        return Parameter(name, "bytes", size=size)
    fields = _distinct(list(_fields(die, 0)))
    is_union = die.tag == "DW_TAG_union_type" and fields
    return Parameter(name, "union" if is_union else "struct", fields, size=size)


def _fields(record: DIE, start: int) -> Iterator[Parameter]:
    """Base classes and anonymous structs are flattened, and members with no data are dropped."""
    for member in _children(record, "member", "inheritance"):
        name, (kind, _) = _text(member, "name"), _unqualified(_type(member))
        if _value(member, "declaration", False) or kind is None:  # static
            continue
        offset = start + _offset(member)
        merged = not name or _BASE_CLASS.fullmatch(name) or _is_rest_of_tuple(record, name)
        if merged and "DW_TAG_union_type" not in (record.tag, kind.tag):
            if kind.tag in _RECORDS and _text(kind, "name") == "CUtensorMap_st":
                yield Parameter("map", "tensor_map", offset=offset)
            else:  # or a bit-field with no name, which is padding and has no members
                yield from _fields(kind, offset)
            continue
        field = replace(_describe(name or "anonymous", kind), offset=offset)
        if width := _value(member, "bit_size", 0):
            # DWARF 2 counts from the top of the storage unit.
            first = 8 * _value(member, "byte_size") - _value(member, "bit_offset") - width
            field = replace(field, bits=(first, width))
        if field.fields or field.type not in RECORDS:
            yield field


def _is_rest_of_tuple(record: DIE, member: str) -> bool:
    """CuTe keeps a tuple as a head and a tail. Flat, it can be filled from a Python tuple."""
    return member == "rest_" and _text(record, "name").startswith("ESO<")


def _enum(name: str, die: DIE, size: int) -> Parameter:
    """nvcc leaves the underlying type out, so the values decide the sign."""
    values = {
        _enumerator(_text(item, "name"), _text(die, "name")): _value(item, "const_value")
        for item in _children(die, "enumerator")
    }
    unsigned = max(values.values(), default=0) >= 1 << (8 * size - 1) or (size == 1 and not values)
    return Parameter(name, f"{'u' if unsigned else 'i'}{8 * size}", values=values)


def _enumerator(mangled: str, enum: str) -> str:
    """The last name in one such as _ZN3ops4Mode4fastE, which follows the scope of its enum."""
    endings = re.finditer(r"(?=([1-9]\d*)([A-Za-z_]\w*)E$)", mangled)
    fitting = [e for e in endings if mangled.startswith("_ZN") and int(e[1]) == len(e[2])]
    in_scope = [e for e in fitting if enum.startswith(mangled[: e.start()])]
    return next((e[2] for e in (*in_scope[-1:], *fitting)), mangled)


def _element(die: DIE) -> str | None:
    bits, name = 8 * _value(die, "byte_size", 0), None
    if die.tag in _RECORDS:
        name = _NUMBER_CLASSES.get(_text(die, "name"))
    elif die.tag == "DW_TAG_base_type":
        encoding = _value(die, "encoding")
        name = "bool" if encoding == _BOOLEAN else f"{_ENCODINGS.get(encoding)}{bits}"
    return name if name in ELEMENTS and ELEMENTS[name].bits == bits else None


def _distinct(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
    """Numbers those that share a name: a pack's items, or the members of several bases."""
    counts, taken, renamed = Counter(p.name for p in parameters), set(), []
    for parameter in parameters:
        name = parameter.name
        if counts[name] > 1:
            numbered = (f"{name.rstrip('_')}_{n}" for n in range(len(parameters)))
            name = next(n for n in numbered if n not in counts and n not in taken)
            taken.add(name)
        renamed.append(replace(parameter, name=name))
    return tuple(renamed)


def _unqualified(die: DIE | None) -> tuple[DIE | None, bool]:
    """The type behind typedefs and qualifiers, and whether const is among them."""
    const = False
    while die is not None and die.tag in _QUALIFIERS:
        const, die = const or die.tag == "DW_TAG_const_type", _type(die)
    return die, const


def _offset(member: DIE) -> int:
    location = _value(member, "data_member_location", 0)
    if isinstance(location, int):
        return location
    [add] = DWARFExprParser(member.cu.structs).parse_expr(location)  # DW_OP_plus_uconst
    return int(add.args[0])


def _children(die: DIE, *tags: str) -> list[DIE]:
    return [child for child in die.iter_children() if str(child.tag)[7:] in tags]


def _type(die: DIE) -> DIE | None:
    return die.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in die.attributes else None


def _value(die: DIE, key: str, default: Any = None) -> Any:
    attribute = die.attributes.get(f"DW_AT_{key}")
    return default if attribute is None else attribute.value


def _text(die: DIE, key: str) -> str:
    return str(_value(die, key, b"").decode(errors="replace"))
