"""The facts that a cubin, which is an ELF file, or PTX states about itself."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from kernel_manifest.errors import CubinError
from kernel_manifest.targets import Version

# Attributes in a kernel's `.nv.info.SYMBOL` section.
_MAX_THREADS, _REQUIRED_THREADS, _PARAMETER, _CLUSTER, _LARGE_PARAMETER = 5, 0x10, 0x17, 0x3D, 0x45
_SIZED_RECORD = 4
_RESERVED_SHARED = 1024  # from sm_90 on, a kernel's shared section includes the system's part

_PTX_ENTRY = re.compile(r"\.entry ([\w$]+)\(([^()]*)\)([^{};()]*)\{")
_PTX_PARAMETER = re.compile(r"\.[busf](8|16|32|64)\b[^,[]*(?:\[(\d{1,9})\])?")

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class KernelFacts:
    parameter_sizes: tuple[int, ...]
    static_shared_bytes: int
    max_block: Dim3 | None  # from __launch_bounds__
    cluster: Dim3 | None  # from __cluster_dims__
    exact_block: bool = False  # from .reqntid, which makes `max_block` the only block


@dataclass(frozen=True)
class CubinFacts:
    capability: Version
    target: str | None  # None where the file does not tell sm_100 from sm_100a or sm_100f
    toolkit: str | None
    kernels: dict[str, KernelFacts]
    constants: dict[str, int]  # the 32-bit __device__ variables


def read_cubin(data: bytes) -> CubinFacts:
    if not data.startswith(b"\x7fELF"):
        raise CubinError("not a cubin: it has no ELF header. Build it with `nvcc -cubin`")
    try:
        return _read(data)
    except CubinError:
        raise
    except Exception as error:  # on damaged input, pyelftools raises errors of many types
        raise CubinError(f"the cubin is truncated or damaged ({error!r:.200})") from None


def read_image(data: bytes) -> CubinFacts:
    """Of a cubin, or of PTX, whose static shared memory is not known until it is compiled."""
    machine = re.search(rb"^\.target (sm_(\d+)(\d)\w*)", data, re.MULTILINE)
    if data.startswith(b"\x7fELF") or not machine:
        return read_cubin(data)
    text = data.decode(errors="replace")
    toolkit = re.search(r"release (\d+\.\d)", text)
    return CubinFacts(
        Version(int(machine[2]), int(machine[3])),
        f"compute_{machine[1][3:].decode()}",
        toolkit[1] if toolkit else None,
        {entry[1]: _ptx_kernel(entry[2], entry[3]) for entry in _PTX_ENTRY.finditer(text)},
        {},
    )


def _ptx_kernel(parameters: str, directives: str) -> KernelFacts:
    def extents(name: str) -> Dim3 | None:
        if not (found := re.search(rf"\.{name} (\d{{1,9}}(?:, *\d{{1,9}})*)", directives)):
            return None
        x, y, z, *_ = [*map(int, found[1].split(",")), 1, 1]
        return x, y, z

    sizes = [int(bits) // 8 * int(count or 1) for bits, count in _PTX_PARAMETER.findall(parameters)]
    exact = extents("reqntid")
    bound, cluster = exact or extents("maxntid"), extents("reqnctapercluster")
    return KernelFacts(tuple(sizes), 0, bound, cluster, bool(exact))


def _read(data: bytes) -> CubinFacts:
    elf = ELFFile(io.BytesIO(data))
    if elf["e_machine"] != "EM_CUDA":
        raise CubinError(f"not a cubin: this ELF file is for {elf['e_machine']}")
    if elf["e_type"] == "ET_REL":
        raise CubinError(
            "the cubin is relocatable, and the driver loads only linked ones. "
            "Build it without -rdc, or link it with `nvcc -dlink -cubin`"
        )
    sections = list(elf.iter_sections())
    by_name = {section.name: section for section in sections}

    def contents(name: str) -> bytes:
        if name not in by_name or by_name[name]["sh_type"] == "SHT_NOBITS":
            return b""
        start, size = by_name[name]["sh_offset"], by_name[name]["sh_size"]
        if start + size > len(data):
            raise CubinError(f"the cubin is truncated: section {name} ends past the file")
        return data[start : start + size]

    capability, target, toolkit = _origin(elf, contents(".note.nv.tkinfo"))
    kernels, constants = {}, {}
    table = by_name[".symtab"]
    assert isinstance(table, SymbolTableSection)
    for symbol in table.iter_symbols():
        kind = symbol["st_info"]["type"]
        if kind == "STT_FUNC" and f".nv.info.{symbol.name}" in by_name:
            shared = by_name.get(f".nv.shared.{symbol.name}")
            reserved = _RESERVED_SHARED if capability.major >= 9 else 0
            static = max(0, shared["sh_size"] - reserved) if shared else 0
            kernels[symbol.name] = _kernel(contents(f".nv.info.{symbol.name}"), static)
        elif kind == "STT_OBJECT" and symbol["st_size"] == 4 and type(symbol["st_shndx"]) is int:
            start = symbol["st_value"]
            value = contents(sections[symbol["st_shndx"]].name)[start : start + 4]
            constants[symbol.name] = int.from_bytes(value, "little")
    return CubinFacts(capability, target, toolkit, kernels, constants)


def _origin(elf: ELFFile, note: bytes) -> tuple[Version, str | None, str | None]:
    flags = elf["e_flags"]
    if elf["e_ident"]["EI_ABIVERSION"] < 8:  # CUDA 12, before Blackwell
        number = flags & 0xFF
        return Version(*divmod(number, 10)), f"sm_{number}{'a' if flags & 0x800 else ''}", None
    # The newer header leaves the target's suffix out. The assembler's own note has it.
    target = re.search(rb"-arch (sm_[0-9]+[af]?)", note)
    toolkit = re.search(rb"release ([0-9]+\.[0-9])", note)
    return (
        Version(*divmod(flags >> 8 & 0xFF, 10)),
        target[1].decode() if target else None,
        toolkit[1].decode() if toolkit else None,
    )


def _records(info: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, offset)
        offset += 4
        if form == _SIZED_RECORD:
            yield attribute, info[offset : offset + length]
            offset += length


def _kernel(info: bytes, static_shared_bytes: int) -> KernelFacts:
    sizes: dict[int, int] = {}
    extents: dict[int, Dim3] = {}
    for attribute, payload in _records(info):
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            _, ordinal, _, word = struct.unpack("<IHHI", payload)
            sizes[ordinal] = word >> 18 if attribute == _PARAMETER else word & 0xFFFF
        elif attribute in (_MAX_THREADS, _REQUIRED_THREADS, _CLUSTER):
            extents[attribute] = struct.unpack("<III", payload)
    return KernelFacts(
        tuple(sizes[ordinal] for ordinal in range(len(sizes))),
        static_shared_bytes,
        extents.get(_REQUIRED_THREADS) or extents.get(_MAX_THREADS),
        extents.get(_CLUSTER),
        _REQUIRED_THREADS in extents,
    )
