"""The manifest format. `json_schema` publishes these types as a JSON Schema."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from kernel_manifest import limits


def _text(pattern: str, max_length: int, description: str) -> Meta:
    # In Python, `$` also matches before a final newline.
    return Meta(pattern=rf"^{pattern}$(?!\n)", max_length=max_length, description=description)


PACK_NAME = r"[a-z][a-z0-9_]*(?:-[a-z][a-z0-9_]*)*"
# The normal form of PEP 440, so that a pack can be a wheel.
PACK_VERSION = r"[0-9]+(?:\.[0-9]+)*(?:(?:a|b|rc)[0-9]+)?(?:\.dev[0-9]+)?(?:\+[a-z0-9]+)?"
SHA256 = r"[0-9a-f]{64}"

Name = Annotated[str, _text(r"[A-Za-z0-9][A-Za-z0-9_.+-]*", 512, "letters, digits and . _ + -")]
PackName = Annotated[str, _text(PACK_NAME, 64, "lower-case words joined by - or _")]
PackVersion = Annotated[str, _text(PACK_VERSION, 64, 'a version such as "1.2.0" or "1.3rc1"')]
Identifier = Annotated[str, _text(r"[A-Za-z_][A-Za-z0-9_]*", 128, "a C identifier")]
Symbol = Annotated[str, _text(r"[A-Za-z_$][A-Za-z0-9_$.]*", 16384, "a symbol's name")]
Sha256 = Annotated[str, _text(SHA256, 64, "a SHA-256 hash: 64 lower-case hex digits")]
TargetName = Annotated[
    str,
    _text(
        r"(?:sm_[1-9][0-9]{1,2}[af]?|compute_[1-9][0-9]{1,2})",
        11,
        "a target such as sm_80, sm_90a, or compute_90 for PTX",
    ),
]
VersionText = Annotated[str, _text(r"[0-9]{1,2}\.[0-9]", 4, 'a version such as "9.0" or "13.0"')]
Line = Annotated[str, _text(r"[^\x00-\x1f\x7f-\x9f]*", 4096, "one line with no control codes")]

Count = Annotated[int, Meta(ge=0, le=(1 << 31) - 1)]
Extent = Annotated[int, Meta(ge=1, le=1024)]
Dim3 = tuple[Extent, Extent, Extent]
Alignment = Literal[1, 2, 4, 8, 16, 32, 64, 128, 256]
Attribute = bool | int | float | Line


def _unchecked(text: Any) -> Meta:
    """The same rule, which decoding leaves to `reading`: it checks each distinct value once."""
    rule = text.__metadata__[0]
    schema = {"pattern": rule.pattern, "maxLength": rule.max_length}
    return Meta(description=rule.description, extra_json_schema=schema)


# For text that thousands of kernel entries repeat.
_Name = Annotated[str, _unchecked(Name)]
_Symbol = Annotated[str, _unchecked(Symbol)]
_TargetName = Annotated[str, _unchecked(TargetName)]
_VersionText = Annotated[str, _unchecked(VersionText)]
_Identifier = Annotated[str, _unchecked(Identifier)]
_Line = Annotated[str, _unchecked(Line)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """An immutable JSON object with a closed set of keys."""


class Derived(Record, frozen=True):
    """An extent or a stride, in elements, of the tensor that an earlier parameter takes."""

    parameter: Identifier
    property: Literal["shape", "stride"]
    axis: Count


class MapFormat(Record, frozen=True):
    """The one kind of tensor map that a kernel was compiled for."""

    element: Line
    box: tuple[Annotated[int, Meta(ge=1, le=256)], ...]  # in the tensor's own order of axes
    swizzle: Literal[0, 32, 64, 128] = 0
    nan_fill: bool = False  # reads outside the tensor give NaN, not zero


class Parameter(Record, frozen=True):
    """A kernel parameter, or a field of one that is a struct or a union."""

    name: Identifier
    type: Line
    fields: "tuple[Parameter, ...]" = ()
    optional: bool = False  # a pointer that may be None
    strided: bool = False  # a pointer whose tensor need not be contiguous
    align: Alignment = 1  # of a pointer's address, or of a struct
    # The rest are from version 2 on.
    const: bool = False  # a pointer or tensor map that the kernel does not write through
    offset: Count | None = None  # in its struct; by default, where C puts it after the one before
    size: Count | None = None  # of one struct, union or run of bytes; by default, as C has it
    shape: tuple[Annotated[int, Meta(ge=1)], ...] = ()  # the extents, if it is an array
    values: dict[Identifier, int] = field(default_factory=dict)  # the names, if it is an enum
    bits: tuple[Count, Count] | None = None  # a bit-field's first bit from `offset`, and its width
    format: MapFormat | None = None
    derived: Derived | None = None  # the launcher works it out, so a caller leaves it out
    folded: bool = False  # compiled in: it is given and checked, and not passed
    unused: bool = False  # a pointer that the kernel never reads: it gets zero, and is not given


class Launch(Record, frozen=True):
    """How a kernel is launched, unless a launch says otherwise. The caller gives the grid."""

    block: Dim3 | None = None  # None if every launch must give its own
    cluster: Dim3 = (1, 1, 1)
    shared_bytes: Count = 0  # dynamic
    static_shared_bytes: Count = 0
    pdl: bool = False  # it waits for its predecessor itself, so it may be launched early
    cooperative: bool = False  # all of its blocks must be resident at once
    prefer_shared: bool = False  # its SMs keep all their shared memory, for kernels beside it
    exact_block: bool = False  # the code is right for `block` alone
    exact_cluster: bool = False  # and for `cluster` alone


class Bounds(Record, frozen=True):
    """The values that one dimension of a problem may take."""

    min: int | None = None
    max: int | None = None
    multiple_of: Annotated[int, Meta(ge=1)] = 1

    def holds(self, value: int) -> bool:
        return (
            (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and value % self.multiple_of == 0
        )

    def __str__(self) -> str:
        if self.min is not None and self.min == self.max and self.multiple_of == 1:
            return f"exactly {self.min}"
        parts = [
            f"at least {self.min}" if self.min is not None else "",
            f"at most {self.max}" if self.max is not None else "",
            f"a multiple of {self.multiple_of}" if self.multiple_of > 1 else "",
        ]
        return " and ".join(filter(None, parts)) or "given"


class KernelEntry(Record, frozen=True):
    """One cubin: what it computes, where it runs and how it is launched."""

    name: Name
    op: _Name
    symbol: _Symbol
    signature: _Name
    target: _TargetName
    toolkit: _VersionText
    sha256: Sha256
    size: Annotated[int, Meta(ge=1, le=limits.CUBIN_BYTES)]
    launch: Launch
    attributes: dict[_Identifier, bool | int | float | _Line] = field(default_factory=dict)
    requires: dict[Identifier, Bounds] = field(default_factory=dict)
    quirks: tuple[Name, ...] = ()
    priority: int = 0  # among kernels that fit, the highest wins
    inputs: Sha256 | None = None  # a fingerprint of the sources and flags that it was built from


class DriverRange(Record, frozen=True):
    """Drivers, by the CUDA version that they report. Both ends are included."""

    min: VersionText | None = None
    max: VersionText | None = None


class Condition(Record, frozen=True):
    """Where a quirk rule applies. Every part that is given must hold."""

    pack: PackName | None = None
    gpu: Annotated[tuple[Line, ...], Meta(min_length=1)] | None = None
    gpu_name: Annotated[tuple[Line, ...], Meta(min_length=1)] | None = None
    gpu_model: Annotated[tuple[Line, ...], Meta(min_length=1)] | None = None  # from version 2 on
    driver: DriverRange | None = None
    shape: dict[Identifier, Bounds] = field(default_factory=dict)


class QuirkRule(Record, frozen=True):
    """A reason not to use the kernels that list its id or fit its `match`."""

    id: Name
    reason: Line
    match: dict[Identifier, Attribute | tuple[Attribute, ...]] | None = None
    when: Condition = field(default_factory=Condition)


class QuirkFile(Record, frozen=True):
    """An operator's own rules."""

    quirks: tuple[QuirkRule, ...]
    schema_version: Literal[1, 2] = 1


class Manifest(Record, frozen=True, kw_only=True):
    """One version of a pack of kernels."""

    schema_version: Literal[1, 2]
    name: PackName
    version: PackVersion
    description: Line = ""
    license: Line = ""  # an SPDX expression
    license_files: dict[Name, str] = field(default_factory=dict)  # the text of each
    gpus: tuple[VersionText, ...] = ()  # every op has a kernel for each of these
    compilers: tuple[Line, ...] = ()  # the nvcc versions that built it
    signatures: dict[Name, tuple[Parameter, ...]]
    kernels: Annotated[tuple[KernelEntry, ...], Meta(max_length=limits.KERNELS)]
    quirks: tuple[QuirkRule, ...] = ()
    built_from: tuple[tuple[Line, ...], ...] = ()  # each set of files that a compilation read

    @property
    def label(self) -> str:
        return f"{self.name}-{self.version}"


class Qualification(Record, frozen=True):
    """A machine on which a cubin passed its pack's check."""

    gpu: Line
    capability: VersionText
    driver: VersionText


class QualifiedRecord(Record, frozen=True):
    """`NAME-VERSION.qualified.json`: which cubins have run on real hardware."""

    schema_version: Literal[1]
    cubins: dict[Sha256, tuple[Qualification, ...]]


def json_schema() -> dict[str, Any]:
    """The manifest's JSON Schema."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | msgspec.json.schema(Manifest)
