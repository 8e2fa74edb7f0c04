"""Reads a pack.toml, and spells out its variants."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from cubin_loader.build.recipe import (
    RECIPE_FILE,
    Addition,
    Attributes,
    Extents,
    KernelRecipe,
    LaunchRecipe,
    Recipe,
)
from kernel_manifest import documents, limits
from kernel_manifest.errors import ManifestError, Problem
from kernel_manifest.parameters import signature_problems
from kernel_manifest.schema import Attribute, Parameter
from kernel_manifest.targets import parse_target

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")


@dataclass(frozen=True)
class Variant:
    """One kernel to build for one target, with each {attribute} filled in."""

    name: str
    op: str
    kernel: KernelRecipe
    target: str
    attributes: Mapping[str, Attribute]
    symbol: str
    macros: tuple[tuple[str, str], ...]
    launch: LaunchRecipe  # its block and cluster have three items, if they are given
    signature_name: str
    declared: tuple[Parameter, ...] | None
    additions: Mapping[str, Sequence[Addition]]  # the pack's, then the kernel's own

    @property
    def is_instance(self) -> bool:
        return "<" in self.symbol


def read_recipe(folder: Path) -> tuple[Recipe, list[Variant]]:
    path = folder / RECIPE_FILE
    recipe = documents.decode_toml(documents.read_file(path, "pack recipe"), Recipe, str(path))
    variants: dict[str, Variant] = {}
    for index, kernel in enumerate(recipe.kernels):
        try:
            _check_source(folder, kernel)
            for variant in _expand(recipe, kernel):
                if variants.setdefault(variant.name, variant) is not variant:
                    raise ValueError(
                        f"duplicate name {variant.name!r}; put each attribute that varies in `name`"
                    )
        except ValueError as error:
            problem = Problem(f"$.kernels[{index}]", str(error))
            raise ManifestError.listing(str(path), [problem]) from None
    for name, declared in {v.signature_name: v.declared for v in variants.values()}.items():
        if problems := signature_problems(declared or (), f"$.signatures.{name}"):
            raise ManifestError.listing(str(path), problems)
    return recipe, list(variants.values())


def _check_source(folder: Path, kernel: KernelRecipe) -> None:
    if not kernel.source.startswith("<") and not (folder / kernel.source).is_file():
        raise ValueError(
            f"its source, {kernel.source}, is not a file in {folder}. "
            f"For a header in an include folder, write <{kernel.source}>"
        )
    if kernel.source.endswith(".cubin") != bool(kernel.toolkit):
        raise ValueError('a .cubin source, and no other, needs a `toolkit` such as "12.8"')
    if kernel.toolkit and any(parse_target(target).is_ptx for target in kernel.targets):
        raise ValueError("a .cubin source gives no PTX; name its own target, such as sm_90")


def _expand(recipe: Recipe, kernel: KernelRecipe) -> Iterator[Variant]:
    count = len(kernel.targets) * max(1, len(kernel.variants))
    for values in kernel.matrix.values():
        count *= len(values)
    if count > limits.KERNELS:
        raise ValueError(f"it spells out {count} cubins, over the limit of {limits.KERNELS}")
    additions = {
        path: [table[path] for table in (recipe.parameters, kernel.parameters) if path in table]
        for path in recipe.parameters | kernel.parameters
    }
    for values in itertools.product(*kernel.matrix.values()):
        chosen: Attributes = {}
        for key, value in zip(kernel.matrix, values, strict=True):
            chosen |= value if isinstance(value, dict) else {key: value}
        for extra in kernel.variants or [{}]:
            varying = chosen | extra
            attributes = kernel.attributes | varying
            stem = kernel.name or "_".join([kernel.op, *(f"{{{key}}}" for key in varying)])
            op = fill(kernel.op, attributes)
            in_code = dict(attributes)
            for alias, code in kernel.aliases.items():
                if alias in attributes:
                    raise ValueError(f"{alias} is both an alias and an attribute; rename the alias")
                in_code[alias] = _code(code, in_code)
            symbol = _code(kernel.symbol, in_code).strip() if kernel.symbol else op
            signature_name, declared = _declared(recipe, kernel, attributes)
            for target in kernel.targets:
                name = f"{fill(stem, attributes)}_{target.replace('_', '')}"
                yield Variant(
                    name=re.sub("__+", "_", name),  # a false attribute leaves a gap
                    op=op,
                    kernel=kernel,
                    target=target,
                    attributes=attributes,
                    symbol=symbol,
                    macros=_macros(kernel, attributes, "<" in symbol),
                    launch=_launch(kernel.launch, in_code),
                    signature_name=signature_name,
                    declared=declared,
                    additions=additions,
                )


def _macros(
    kernel: KernelRecipe, attributes: Attributes, is_instance: bool
) -> tuple[tuple[str, str], ...]:
    """Instances share a compilation only if their macros agree, so by default they have none."""
    keys = kernel.macros if kernel.macros is not None else () if is_instance else attributes
    values = ((key, _value(key, attributes, "`macros`")) for key in keys)
    return tuple((macro(key), str(int(v) if isinstance(v, bool) else v)) for key, v in values)


def macro(attribute: str) -> str:
    return f"VARIANT_{attribute.upper()}"


def _launch(launch: LaunchRecipe, attributes: Attributes) -> LaunchRecipe:
    def one(value: int | str) -> int | str:
        return _code(value, attributes) if isinstance(value, str) else value

    def three(extents: Extents | None) -> Extents | None:
        if extents is None:
            return None
        x, y, z = extents if isinstance(extents, tuple) else (extents, 1, 1)
        return one(x), one(y), one(z)

    return structs.replace(
        launch,
        block=three(launch.block),
        cluster=three(launch.cluster),
        shared_bytes=one(launch.shared_bytes),
    )


def _declared(
    recipe: Recipe, kernel: KernelRecipe, attributes: Attributes
) -> tuple[str, tuple[Parameter, ...] | None]:
    name = fill(kernel.signature or kernel.op, attributes)
    if name not in recipe.signatures:
        if kernel.signature or kernel.toolkit:  # a cubin states only the sizes of its parameters
            raise ValueError(f"[signatures] has no {name!r}; declare its parameters there")
        return name, None
    used: dict[str, None] = {}

    def resolve(fields: Sequence[Parameter], depth: int) -> Iterator[Parameter]:
        if depth > limits.STRUCT_DEPTH:
            raise ValueError(f"its structs nest deeper than the limit of {limits.STRUCT_DEPTH}")
        for parameter in fields:
            used.update(dict.fromkeys(_PLACEHOLDER.findall(parameter.type)))
            kind, inner = fill(parameter.type, attributes), parameter.fields
            if kind in recipe.structs:
                kind, inner = "struct", recipe.structs[kind]
            inner = tuple(resolve(inner, depth + 1)) if inner else ()
            yield structs.replace(parameter, type=kind, fields=inner)

    signature = tuple(resolve(recipe.signatures[name], 0))
    return "_".join([name, *(fill(f"{{{key}}}", attributes) for key in used)]), signature


def fill(template: str, attributes: Mapping[str, Attribute]) -> str:
    """For names, in which a true attribute reads as its key and a false one as nothing."""

    def spell(found: re.Match[str]) -> str:
        value = _value(found[1], attributes, repr(template))
        if isinstance(value, bool):
            return found[1] * value
        return re.sub(r"[^A-Za-z0-9_.+-]+", "_", str(value))

    return _PLACEHOLDER.sub(spell, template)


def _code(template: str, attributes: Attributes) -> str:
    def spell(found: re.Match[str]) -> str:
        value = _value(found[1], attributes, repr(template))
        return str(value).lower() if isinstance(value, bool) else str(value)

    return _PLACEHOLDER.sub(spell, template)


def _value(key: str, attributes: Mapping[str, Attribute], where: str) -> Attribute:
    if key not in attributes:
        raise ValueError(f"{where} names {key!r}, which is not one of its attributes")
    return attributes[key]
