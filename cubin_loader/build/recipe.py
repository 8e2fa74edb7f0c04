"""The pack.toml format."""

from typing import Annotated, Literal

from msgspec import Meta, field

from kernel_manifest import schema
from kernel_manifest.schema import Identifier, Line, Name, Parameter, Record

RECIPE_FILE = "pack.toml"


def _word(pattern: str, description: str) -> Meta:
    return Meta(pattern=rf"^(?:{pattern})$(?!\n)", description=description)


# nvcc hands its arguments to a shell, so only these characters may reach it.
PLAIN_PATH = r"[A-Za-z0-9_.][A-Za-z0-9_./+-]*"
Source = Annotated[
    str,
    _word(
        f"{PLAIN_PATH}|<{PLAIN_PATH}>",
        "a relative path of letters, digits and . _ + - /, or a header such as <cub/cub.cuh>",
    ),
]
Flag = Annotated[str, _word(r"-[A-Za-z0-9_.,=+-]+", "one nvcc option, such as --use_fast_math")]
Text = Annotated[
    str,
    _word(
        r"[A-Za-z0-9_.:+-][A-Za-z0-9_.:<>(),*& +-]*",
        "a word of letters, digits and . _ + -, or a C++ type",
    ),
]
Value = bool | int | float | Text
Attributes = dict[Identifier, Value]
ParameterPath = Annotated[
    str, _word(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", "a parameter's name, or a path such as args.out")
]
Code = Annotated[str, _word(r"[^\x00-\x1f\x7f-\x9f;#]+", "a C++ name or expression, on one line")]
Extent = schema.Extent | Code
# Not a tuple of three types: beside a bounded integer in a union, that crashes msgspec 0.23.
Extents = Extent | Annotated[tuple[Extent, ...], Meta(min_length=3, max_length=3)]


class LaunchRecipe(Record, frozen=True):
    """Text is a constant expression of C++, or for `shared_bytes` a __device__ constant's name."""

    block: Extents | None = None  # by default, the kernel's __launch_bounds__
    cluster: Extents | None = None  # by default, its __cluster_dims__
    shared_bytes: schema.Count | Code = 0
    pdl: bool = False
    cooperative: bool = False
    prefer_shared: bool = False
    exact_block: bool = False


class Addition(Record, frozen=True):
    """What C++ cannot say of a parameter or a field."""

    type: Line | None = None
    optional: bool | None = None
    strided: bool | None = None
    align: schema.Alignment | None = None
    const: bool | None = None
    format: schema.MapFormat | None = None


class KernelRecipe(Record, frozen=True):
    """One source, built for each of: `targets` x `variants` x every combination in `matrix`."""

    op: Line  # this, `name`, `symbol`, `signature`, `launch` and a type may hold {attribute}
    source: Source
    targets: Annotated[tuple[schema.TargetName, ...], Meta(min_length=1)]
    name: Line | None = None
    symbol: Code | None = None
    aliases: dict[Identifier, Code] = field(default_factory=dict)  # for `symbol` and `launch`
    signature: Line | None = None
    parameters: dict[ParameterPath, Addition] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)
    matrix: dict[Identifier, Annotated[tuple[Value | Attributes, ...], Meta(min_length=1)]] = field(
        default_factory=dict
    )
    variants: tuple[Attributes, ...] = ()
    macros: tuple[Identifier, ...] | None = None  # by default all attributes; for a template, none
    flags: tuple[Flag, ...] = ()
    allow_spills: bool = False
    min_toolkit: schema.VersionText = "12.0"
    toolkit: schema.VersionText | None = None  # that built `source`, if it is a cubin already
    launch: LaunchRecipe = field(default_factory=LaunchRecipe)
    requires: dict[Identifier, schema.Bounds] = field(default_factory=dict)
    quirks: tuple[Name, ...] = ()
    priority: int = 0


class Recipe(Record, frozen=True, kw_only=True):
    schema_version: Literal[1, 2] = 2
    name: schema.PackName
    version: schema.PackVersion
    description: Line = ""
    license: Line = ""
    license_files: tuple[Line, ...] = ()
    gpus: tuple[schema.VersionText, ...] = ()
    flags: tuple[Flag, ...] = ()
    include: tuple[Line, ...] = ()
    structs: dict[Identifier, tuple[Parameter, ...]] = field(default_factory=dict)
    signatures: dict[Name, tuple[Parameter, ...]] = field(default_factory=dict)
    parameters: dict[ParameterPath, Addition] = field(default_factory=dict)
    kernels: Annotated[tuple[KernelRecipe, ...], Meta(min_length=1)]
    quirks: tuple[schema.QuirkRule, ...] = ()
