"""Turns compiled Triton kernels into a pack, which then runs with no Triton and no compiling."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from cubin_loader import CubinLoaderError
from kernel_manifest.cubin import read_cubin
from kernel_manifest.parameters import ELEMENTS, INTEGERS
from kernel_manifest.reading import RESERVED_KEYS
from kernel_manifest.schema import Attribute
from kernel_manifest.source_layout import digest

__all__ = ["export"]

_TYPES = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "i1": "bool", "u1": "bool"}
_TYPES |= {"fp8e4nv": "e4m3", "fp8e5": "e5m2"}
_SWIZZLE_BYTES = (0, 32, 64, 128)  # by CUtensorMapSwizzle
_OPTIONS = ("maxnreg", "enable_fp_fusion", "launch_pdl", "launch_cooperative_grid", "debug")
_WARP = 32


def export(kernels: Any, folder: str | os.PathLike[str], *, name: str, version: str) -> None:
    """Writes a new pack's `pack.toml` and cubins, for `cubin-loader build`.

    `kernels` holds what a Triton launch, `warmup` or `triton.compile` returns, or a `@triton.jit`
    or `@triton.autotune` function, which stands for all that it has compiled so far. A function's
    name is the op, and what a kernel was compiled for are its attributes.
    """
    recipe = Path(folder, "pack.toml")
    if recipe.exists():
        raise CubinLoaderError(f"{recipe} exists, and may have been edited; name a new folder")
    variants = [_Variant(kernel) for kernel in _compiled(kernels)]
    if not variants:
        raise CubinLoaderError("there is no kernel to export; launch or compile one first")
    signatures, entries = {}, {}
    seen: dict[str, dict[str, set[Attribute]]] = defaultdict(lambda: defaultdict(set))
    for variant in variants:
        for key, value in (variant.details | variant.integers).items():
            seen[variant.op][key].add(value)
    for variant in variants:
        entry = variant.entry(seen[variant.op])
        stem = f"{variant.op}_{digest(repr([entry, variant.parameters]).encode())[:8]}"
        signatures[stem], entries[stem] = variant.parameters, {"name": stem, "signature": stem}
        entries[stem] |= entry
    pack = {"name": name, "version": version, "kernels": list(entries.values())}
    text = tomli_w.dumps(pack | {"signatures": signatures})
    recipe.parent.mkdir(parents=True, exist_ok=True)
    for variant in variants:
        recipe.with_name(variant.file).write_bytes(variant.cubin)
    recipe.write_text(text, encoding="utf-8")


def _compiled(given: Any) -> Iterator[Any]:
    if hasattr(given, "asm"):
        yield given
    elif hasattr(given, "device_caches"):  # @triton.jit
        if not (found := [k for cache, *_ in given.device_caches.values() for k in cache.values()]):
            raise CubinLoaderError(
                f"{given.__name__} has compiled nothing; launch it or warm it up"
            )
        yield from found
    elif hasattr(given, "fn"):  # @triton.autotune or @triton.heuristics
        yield from _compiled(given.fn)
    elif isinstance(given, Iterable) and not isinstance(given, str):
        for item in given:
            yield from _compiled(item)
    else:
        raise TypeError(f"expected Triton's compiled kernels or functions, not {given!r:.80}")


class _Variant:
    """One compiled kernel, with all that Triton assumed of its arguments."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, metadata, source = kernel, kernel.metadata, kernel.src
        self.op, self.cubin = kernel.name.strip("_"), kernel.asm["cubin"]
        self.file, self.facts = f"{self.op}_{digest(self.cubin)[:8]}.cubin", read_cubin(self.cubin)
        if metadata.num_ctas != 1:
            raise self._refusal(f"has num_ctas={metadata.num_ctas}; compile it with 1")
        if getattr(metadata, "profile_scratch_size", 0) or getattr(
            metadata, "instrumentation_mode", ""
        ):
            raise self._refusal("is instrumented for a tool of Triton's; compile it without")
        self.parameters: list[dict[str, Any]] = []
        self.requires: dict[str, dict[str, int]] = {}
        self.attributes: dict[str, Attribute] = {}
        # These become attributes only where they tell two kernels apart.
        self.details = {key: _attribute(getattr(metadata, key, None)) for key in _OPTIONS}
        self.integers: dict[str, Attribute] = {}  # the type of each
        self._maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        for index, argument in enumerate(source.fn.params):
            name = argument.name + "_" * (argument.name in RESERVED_KEYS)
            kind = source.signature.get(argument.name, "constexpr")
            self._add(name, kind, (index,), argument.is_constexpr)
        self.attributes |= {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
        if size := getattr(metadata, "global_scratch_size", 0):
            self.attributes["scratch_bytes"] = size
            align = metadata.global_scratch_align
            self.parameters.append({"name": "triton_scratch", "type": "void*", "align": align})
        taken = sum(not parameter.get("folded") for parameter in self.parameters)
        for index in range(len(self.facts.kernels[kernel.name].parameter_sizes) - taken):
            spare = {"type": "void*", "optional": True, "unused": True}
            self.parameters.append({"name": f"triton_scratch_{index}", **spare})

    def entry(self, seen: Mapping[str, set[Attribute]]) -> dict[str, Any]:
        """`seen` has each detail's and each integer's values among the op's variants."""
        metadata, requires = self.kernel.metadata, dict(self.requires)
        for name, kind in self.integers.items():
            if kind == "i32" and seen[name] & {"i64", "u64"}:  # which a large number must select
                requires[name] = {"min": -(1 << 31), "max": (1 << 31) - 1} | requires.get(name, {})
        telling = {key: value for key, value in self.details.items() if len(seen[key]) > 1}
        assumed = len(self.requires) + sum(p.get("align", 1) > 1 for p in self.parameters)
        return {
            "op": self.op,
            "source": self.file,
            "symbol": self.kernel.name,
            "targets": [self.facts.target],
            "toolkit": self.facts.toolkit or _toolkit(self.kernel.asm["ptx"]),
            "attributes": self.attributes | telling,
            "requires": requires,
            "priority": 2 * assumed + (requires != self.requires),  # what assumes more is faster
            "launch": {
                "block": [metadata.num_warps * _WARP, 1, 1],
                "exact_block": True,
                "shared_bytes": metadata.shared,
                "pdl": bool(getattr(metadata, "launch_pdl", False)),
                "cooperative": bool(getattr(metadata, "launch_cooperative_grid", False)),
            },
        }

    def _add(self, name: str, kind: Any, path: tuple[int, ...], constexpr: bool) -> None:
        source = self.kernel.src
        multiple = dict(source.attrs.get(path, ())).get("tt.divisibility", 1)
        if path in source.constants:
            value = _attribute(source.constants[path])
            if constexpr or type(value) is not int:
                self.attributes[name] = value
            else:  # an ordinary argument, which Triton compiled in because it was 1
                self.parameters.append({"name": name, "type": "i64", "folded": True})
                self.requires[name] = {"min": value, "max": value}
        elif isinstance(kind, tuple):
            for index, item in enumerate(kind):
                self._add(f"{name}_{index}", item, (*path, index), constexpr)
        elif described := re.match(r"tensordesc<(\w+)\[([^]]*)\]", kind):
            self._add_descriptor(name, _TYPES.get(described[1], described[1]), described[2])
        elif not re.fullmatch(r"\*?\w+", kind):
            raise self._refusal(f"takes {name} as {kind}; pass a pointer, number or descriptor")
        elif kind.startswith("*"):
            element = kind[1:].removeprefix("k")  # which marks a pointer to constants
            self.attributes[name] = element = _TYPES.get(element, element)
            self.details[f"{name}_align"] = multiple
            pointer = f"{element if element in ELEMENTS else 'void'}*"
            options = {"align": multiple, "strided": True, "const": kind.startswith("*k")}
            self.parameters.append({"name": name, "type": pointer, **options})
        else:
            self.parameters.append({"name": name, "type": (kind := _TYPES.get(kind, kind))})
            if kind not in INTEGERS:
                self.details[f"{name}_type"] = kind
                return
            self.integers[name] = kind
            if multiple > 1:
                self.requires[name] = {"multiple_of": multiple}

    def _add_descriptor(self, name: str, element: str, block: str) -> None:
        """The kernel takes a tensor map, and then the tensor's extents and strides."""
        found = next(self._maps, None)
        if not found or found.get("fp4_padded") or found["swizzle"] >= len(_SWIZZLE_BYTES):
            raise self._refusal(
                f"takes {name} as a descriptor that is no plain tensor map; "
                "compile it for Hopper or later, without FP4 padding, or pass a pointer"
            )
        box, swizzle = list(found["block_size"]), _SWIZZLE_BYTES[found["swizzle"]]
        self.attributes[name] = element
        self.details[f"{name}_block"] = "x".join(re.findall(r"\d+", block))
        layout = {"element": element, "box": box, "swizzle": swizzle}
        self.parameters.append({"name": name, "type": "tensor_map", "format": layout})
        for what, kind in (("shape", "i32"), ("stride", "i64")):
            for axis in range(len(box)):
                origin = {"parameter": name, "property": what, "axis": axis}
                derived = {"name": f"{name}__{what}_{axis}", "type": kind, "derived": origin}
                self.parameters.append(derived)

    def _refusal(self, reason: str) -> CubinLoaderError:
        return CubinLoaderError(f"{self.kernel.name} {reason}")


def _attribute(constant: Any) -> Attribute:
    value = getattr(constant, "value", constant)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return re.sub(r"[^A-Za-z0-9_.+-]", "_", getattr(value, "__name__", str(value))) or "_"


def _toolkit(ptx: str) -> str:
    """The major version decides which drivers load it. PTX 8 is that of CUDA 12."""
    return f"{int(re.findall(r'[.]version ([0-9]+)', ptx)[0]) + 4}.0"
