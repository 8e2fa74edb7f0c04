"""Puts a caller's query in the manifest's words."""

import difflib
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from cubin_loader.settings import warn_once
from kernel_manifest.quirks import ENTRY_KEYS
from kernel_manifest.schema import Attribute
from kernel_manifest.selection import Selector

if TYPE_CHECKING:
    import torch

Value: TypeAlias = "Attribute | torch.dtype"

_ALIKE = 0.8  # two swapped letters in five

# What authors call each of torch's types, besides torch's own name. A namespace is left out.
_SPELLINGS = {
    "bfloat16": "bf16, __nv_bfloat16, nv_bfloat16, bfloat16_t, BFloat16",
    "float16": "f16, fp16, __half, half, nv_half, half_t, Half",
    "float32": "f32, fp32, float",
    "float64": "f64, fp64, double",
    "float8_e4m3fn": "e4m3, fp8e4nv, __nv_fp8_e4m3, float_e4m3_t",
    "float8_e5m2": "e5m2, fp8e5, __nv_fp8_e5m2, float_e5m2_t",
    "float8_e8m0fnu": "e8m0, __nv_fp8_e8m0, float_ue8m0_t",
    "int8": "i8, int8_t, signed char, char",
    "int16": "i16, int16_t, short",
    "int32": "i32, int32_t, int",
    "int64": "i64, int64_t, long, long long",
    "uint8": "u8, uint8_t, unsigned char",
    "uint16": "u16, uint16_t, unsigned short",
    "uint32": "u32, uint32_t, unsigned, unsigned int",
    "uint64": "u64, uint64_t, size_t, unsigned long, unsigned long long",
}


def translate(selector: Selector, op: str, query: Mapping[str, Value]) -> dict[str, Attribute]:
    kernels = selector.ops.get(op, ())
    attributes = frozenset[str]().union(*(kernel.attributes for kernel in kernels))
    translated = {}
    for key, value in query.items():
        if not isinstance(value, int | str) and str(value).startswith("torch."):
            value = _spelling(str(value), [kernel.attributes.get(key) for kernel in kernels])
        elif key not in attributes and key not in ENTRY_KEYS:
            _warn_if_misspelt(selector, op, key, attributes)
        translated[key] = value
    return translated  # type: ignore[return-value]


def _spelling(dtype: str, values: list[Attribute | None]) -> str:
    name = dtype.removeprefix("torch.")
    known = {name, *_SPELLINGS.get(name, name).split(", ")}
    return next((v for v in values if isinstance(v, str) and v.split("::")[-1] in known), dtype)


def _warn_if_misspelt(selector: Selector, op: str, key: str, attributes: frozenset[str]) -> None:
    """Any other key is a dimension, which no kernel need mention. So a slip would go unseen."""
    if not (alike := _closest(key, attributes)):
        return
    manifest, kernels = selector.manifest, selector.ops[op]
    parameters = (p.name for kernel in kernels for p in manifest.signatures[kernel.signature])
    bounded = [*(k.requires for k in kernels), *(rule.when.shape for rule in selector.rules)]
    if key not in parameters and not any(key in bounds for bounds in bounded):
        warn_once(
            f"{manifest.label} {op}: {key} is no attribute, so it chooses nothing. "
            f"Did you mean {alike}?"
        )


@lru_cache(1024)
def _closest(key: str, attributes: frozenset[str]) -> str | None:
    by_lower = {name.lower(): name for name in attributes}
    return next(
        map(by_lower.get, difflib.get_close_matches(key.lower(), by_lower, 1, _ALIKE)), None
    )
