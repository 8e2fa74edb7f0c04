"""Versioned JSON and TOML documents in and out of typed records, with errors by path."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import inspect

from kernel_manifest import limits
from kernel_manifest.errors import ManifestError, Problem

T = TypeVar("T")

_MOST_PROBLEMS = 100


def read_past(path: Path, limit: int) -> bytes:
    """The file, or enough of it to show that it is over the limit."""
    with path.open("rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size or limit, limit) + 1)


def read_file(path: Path, what: str) -> bytes:
    try:
        return read_past(path, limits.DOCUMENT_BYTES)
    except OSError as error:
        raise ManifestError(f"cannot read the {what} {path}: {error.strerror}") from None


def encode(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def decode_generated(data: bytes, kind: type[T], origin: str) -> T:
    """Like `decode_json`, but quick for large files: it does not look for repeated keys."""
    if len(data) <= limits.DOCUMENT_BYTES:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(data, type=kind)
    return decode_json(data, kind, origin)  # slower, and it can say what is wrong


def decode_json(data: bytes, kind: type[T], origin: str) -> T:
    text = as_text(data, origin)
    if text.lstrip().startswith("<"):
        raise ManifestError(f"{origin} is a web page, not JSON; check the address and your login")
    try:
        return _convert(json.loads(text, object_pairs_hook=_without_repeats), kind, origin)
    except ValueError as error:
        raise ManifestError(
            f"{origin} is not valid JSON: {error}. JSON has no comments and no trailing commas, "
            "and puts text in straight double quotes"
        ) from None
    except RecursionError:
        raise ManifestError(f"{origin} nests far deeper than its format allows") from None


def decode_toml(data: bytes, kind: type[T], origin: str) -> T:
    try:
        return _convert(tomllib.loads(as_text(data, origin)), kind, origin)
    except ValueError as error:
        raise ManifestError(f"{origin} is not valid TOML: {error}") from None
    except RecursionError:
        raise ManifestError(f"{origin} nests far deeper than its format allows") from None


def as_text(data: bytes, origin: str) -> str:
    if len(data) > limits.DOCUMENT_BYTES:
        limit = limits.DOCUMENT_BYTES // limits.MIB
        raise ManifestError(f"{origin} is larger than the limit of {limit} MiB; split the pack")
    if not data.strip():
        raise ManifestError(f"{origin} is empty")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ManifestError(
            f"{origin} is not UTF-8 text (see byte {error.start}); save it as UTF-8"
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return found


def _newest_version(kind: type) -> int:
    """Each format lists the versions that it reads in the type of its `schema_version`."""
    return int(max(get_args(kind.__annotations__["schema_version"])))


def _convert(value: Any, kind: type[T], origin: str) -> T:
    version = value.get("schema_version") if isinstance(value, dict) else None
    if isinstance(version, int) and version > (newest := _newest_version(kind)):
        raise ManifestError(
            f"{origin} has schema version {version}, and this cubin-loader reads up to "
            f"{newest}; upgrade cubin-loader"
        )
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        found = problems(value, kind) or [Problem("$", str(error))]
        raise ManifestError.listing(origin, found) from None


def problems(value: Any, kind: type) -> list[Problem]:
    """Where a parsed JSON value breaks its type's rules."""
    return list(islice(_problems(value, inspect.type_info(kind), "$"), _MOST_PROBLEMS))


def _problems(value: Any, info: inspect.Type, path: str) -> Iterator[Problem]:
    """msgspec stops at the first fault and hides dictionary keys. This walk names them all."""
    wanted = None
    if isinstance(info, inspect.Metadata):
        schema = info.extra_json_schema or {}
        wanted, info = schema.get("description"), info.type
        if "pattern" in schema:
            info = inspect.StrType(max_length=schema["maxLength"], pattern=schema["pattern"])
    if isinstance(info, inspect.UnionType):
        attempts = [list(_problems(value, option, path)) for option in info.types]
        if all(attempts):
            fitting = [
                found
                for found, option in zip(attempts, info.types, strict=True)
                if _has_type(value, option)
            ]
            yield from fitting[0] if fitting else [_mismatch(value, info, path)]
    elif not _has_type(value, info):
        yield _mismatch(value, info, path, wanted)
    elif isinstance(info, inspect.StructType):
        yield from _key_problems(value, info, path)
    elif isinstance(info, inspect.DictType):
        for key, item in value.items():
            yield from _problems(key, info.key_type, f"{path} (a key)")
            yield from _problems(item, info.value_type, f"{path}.{key:.80}")
    elif isinstance(info, inspect.TupleType | inspect.VarTupleType):
        yield from _item_problems(value, info, path)
    elif not _within_bounds(value, info):
        yield _mismatch(value, info, path, wanted)


def _key_problems(value: dict[str, Any], info: inspect.StructType, path: str) -> Iterator[Problem]:
    fields = {field.encode_name: field for field in info.fields}
    for key, item in value.items():
        if key in fields:
            yield from _problems(item, fields[key].type, f"{path}.{key}")
        else:
            yield Problem(path, f"unknown key {key!r:.80}; the keys here are {', '.join(fields)}")
    for key, field in fields.items():
        if field.required and key not in value:
            yield Problem(path, f"the key {key!r} is missing")


def _item_problems(
    value: list[Any], info: inspect.TupleType | inspect.VarTupleType, path: str
) -> Iterator[Problem]:
    if isinstance(info, inspect.TupleType):
        items, least, most = info.item_types, len(info.item_types), len(info.item_types)
    else:
        items = (info.item_type,) * len(value)
        least, most = info.min_length or 0, info.max_length or len(value)
    if len(value) < least:
        yield Problem(path, f"has {len(value)} items and needs {least}")
    elif len(value) > most:
        yield Problem(path, f"has {len(value)} items, over the limit of {most}")
    else:
        for index, (item, kind) in enumerate(zip(value, items, strict=True)):
            yield from _problems(item, kind, f"{path}[{index}]")


_JSON_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    inspect.StructType: ((dict,), "an object"),
    inspect.DictType: ((dict,), "an object"),
    inspect.TupleType: ((list,), "a list"),
    inspect.VarTupleType: ((list,), "a list"),
    inspect.StrType: ((str,), "text"),
    inspect.IntType: ((int,), "an integer"),
    inspect.FloatType: ((int, float), "a number"),
    inspect.BoolType: ((bool,), "true or false"),
    inspect.NoneType: ((type(None),), "null"),
    inspect.LiteralType: ((int, str), ""),
}


def _has_type(value: Any, info: inspect.Type) -> bool:
    inner = info.type if isinstance(info, inspect.Metadata) else info
    return type(value) in _JSON_TYPES[type(inner)][0]


def _within_bounds(value: Any, info: inspect.Type) -> bool:
    if isinstance(info, inspect.LiteralType):
        return value in info.values
    if isinstance(info, inspect.StrType):
        short = len(value) <= (info.max_length or len(value))
        return short and re.search(info.pattern or "", value) is not None
    if isinstance(info, inspect.IntType):
        return (info.ge is None or value >= info.ge) and (info.le is None or value <= info.le)
    return True


def _describe(info: inspect.Type) -> str:
    if isinstance(info, inspect.Metadata):
        return str((info.extra_json_schema or {}).get("description") or _describe(info.type))
    if isinstance(info, inspect.UnionType):
        return ", or ".join(map(_describe, info.types))
    if isinstance(info, inspect.LiteralType):
        return " or ".join(map(repr, info.values))
    if isinstance(info, inspect.IntType) and info.ge is not None:
        return f"an integer from {info.ge}" + (f" to {info.le}" if info.le is not None else "")
    return _JSON_TYPES[type(info)][1]


def _mismatch(value: Any, info: inspect.Type, path: str, wanted: str | None = None) -> Problem:
    return Problem(path, f"expected {wanted or _describe(info)}, found {value!r:.80}")
