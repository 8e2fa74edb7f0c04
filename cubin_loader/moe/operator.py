"""The torch operator behind the public functions, which torch.compile and torch.export see.

It takes a call in flattened form and only writes to outputs made beforehand. So no argument is
listed twice, and its fake has no shapes that could drift from the real ones.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.call import Call, Outputs, RouteCall
from cubin_loader.moe.execution import execute
from cubin_loader.moe.experts import DTYPE_NAMES, Experts
from cubin_loader.moe.packing import Prepared
from cubin_loader.moe.quantized import Quantized, QuantizedStates
from cubin_loader.moe.routing import Routing
from cubin_loader.pack import Pack

_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        Activation,
        Call,
        Experts,
        Prepared,
        Quantized,
        QuantizedStates,
        RouteCall,
        Routing,
    )
}
_kept: dict[object, Experts] = {}
_CONSTANTS = {str(value): value for value in (None, True, False, *DTYPE_NAMES)}
_FIELDS = {name: [f.name for f in dataclasses.fields(record)] for name, record in _RECORDS.items()}


class Flat(NamedTuple):
    """A call's values by type. The words say, depth first, where each one belongs."""

    tensors: list[Tensor]
    integers: list[int]
    floats: list[float]
    words: list[str]


def is_traced(first_input: Tensor) -> bool:
    """An eager call on plain tensors skips torch's dispatcher, which would double its host time."""
    return (
        torch.compiler.is_compiling()
        or type(first_input) is not Tensor
        or first_input.is_meta
        or is_in_torch_dispatch_mode()
    )


def call_operator(call: Call | RouteCall, outputs: Outputs) -> None:
    torch.ops.cubin_loader.moe(*operator_arguments(call, outputs))


def operator_arguments(call: Call | RouteCall, outputs: Outputs) -> tuple[Any, ...]:
    flat = Flat([], [], [], [])
    _flatten(call, flat)
    return flat.tensors, flat.integers, flat.floats, " ".join(flat.words), *outputs


def _flatten(value: Any, flat: Flat) -> None:
    if value is None or isinstance(value, bool | torch.dtype):
        flat.words.append(str(value))
    elif isinstance(value, str):
        flat.words.append("=" + value)
    elif isinstance(value, Tensor):
        flat.words.append("tensor")
        flat.tensors.append(value)
    elif isinstance(value, int | torch.SymInt):
        flat.words.append("integer")
        flat.integers.append(value)  # type: ignore[arg-type]
    elif isinstance(value, float):
        flat.words.append("float")
        flat.floats.append(value)
    elif isinstance(value, Pack):
        flat.words.append("pack:" + value.identity.encode().hex())
    elif isinstance(value, tuple | list):
        flat.words.append("tuple")
        for item in (len(value), *value):
            _flatten(item, flat)
    else:
        kind = next(name for name, record in _RECORDS.items() if isinstance(value, record))
        flat.words.append(kind)
        for name in _FIELDS[kind]:
            _flatten(getattr(value, name), flat)


class _Parts(tuple[Any, ...]):
    """A record that is not yet made: its class, and then its fields' values."""


def _parse(words: Iterator[str], values: dict[str, Iterator[Any]]) -> Any:
    word = next(words)
    if word in values:
        return next(values[word])
    if word in _RECORDS:
        return _Parts([_RECORDS[word], *[_parse(words, values) for _ in _FIELDS[word]]])
    if word == "tuple":
        return tuple(_parse(words, values) for _ in range(_parse(words, values)))
    if word.startswith("pack:"):
        return Pack.from_identity(bytes.fromhex(word[5:]).decode())
    return word[1:] if word[0] == "=" else _CONSTANTS[word]


def _with_tensors(value: Any, change: Callable[[Tensor], object]) -> Any:
    if type(value) is _Parts:
        return _Parts([_with_tensors(part, change) for part in value])
    return change(value) if isinstance(value, Tensor) else value


def _make(parts: _Parts) -> Any:
    record, *values = parts
    fields = dict(zip(_FIELDS[record.__name__], values, strict=True))
    for name, value in fields.items():
        if type(value) is _Parts:
            fields[name] = _experts(value) if value[0] is Experts else _make(value)
    return record(**fields)


def _experts(parts: _Parts) -> Experts:
    """Checking and viewing the weights costs several calls' time, so it is kept while they live."""
    key = _with_tensors(parts, lambda tensor: (id(tensor), tensor.data_ptr()))
    if key not in _kept:
        # It holds aliases, or it would keep its own tensors alive.
        _kept[key] = _make(_with_tensors(parts, lambda tensor: tensor.data))
        _with_tensors(parts, lambda tensor: weakref.finalize(tensor, _kept.pop, key, None))
    return _kept[key]


def rebuild(
    tensors: Sequence[Tensor], integers: Sequence[int], floats: Sequence[float], words: str
) -> Call | RouteCall:
    values: dict[str, Iterator[Any]] = {
        "tensor": iter(tensors),
        "integer": iter(integers),
        "float": iter(floats),
    }
    call: Call | RouteCall = _make(_parse(iter(words.split()), values))
    return call


def _implementation(*arguments: Any) -> None:
    inputs = len(Flat._fields)
    execute(rebuild(*arguments[:inputs]), Outputs(*arguments[inputs:]))


_WRITTEN = ", ".join(f"Tensor({chr(97 + i)}!)? {name}" for i, name in enumerate(Outputs._fields))
torch.library.define(
    "cubin_loader::moe",
    f"(Tensor[] tensors, SymInt[] integers, float[] floats, str words, {_WRITTEN}) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("cubin_loader::moe", "default", _implementation)
torch.library.register_fake("cubin_loader::moe", lambda *arguments: None)
