"""Takes the layer's records apart, into a text and their tensors, and puts them together again.

The text says all that a plan depends on but the tensors' layouts. So it is a key for plans, and it
is what a traced graph holds. `flatten` must stay traceable by torch.compile.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=type)

_RECORDS: dict[str, tuple[Any, tuple[str, ...]]] = {}  # each class, with its fields
_CONSTANTS = {str(value): value for value in (None, True, False, torch.bfloat16, torch.float16)}


class Flat(NamedTuple):
    text: str
    tensors: tuple[Tensor, ...]
    names: tuple[str, ...]  # such as gate_up and gate_up_scale; `data` adds nothing to a name


def record(cls: T) -> T:
    """Marks a dataclass whose fields are tensors, numbers, words, tuples and other records."""
    _RECORDS[cls.__name__] = cls, tuple(field.name for field in dataclasses.fields(cls))
    return cls


def flatten(value: object, name: str = "") -> Flat:
    words: list[str] = []
    named: dict[str, Tensor] = {}
    _flatten(value, name, words, named)
    return Flat(" ".join(words), tuple(named.values()), tuple(named))


def _flatten(value: Any, name: str, words: list[str], named: dict[str, Tensor]) -> None:
    if value is None or isinstance(value, bool | torch.dtype):
        words.append(str(value))
    elif isinstance(value, str):
        words.append("=" + value)
    elif isinstance(value, Tensor):
        words.append("tensor")
        named[name] = value
    elif isinstance(value, int | float | torch.SymInt):
        words.append(f"{'.' if isinstance(value, float) else '#'}{_fixed(value)}")
    elif isinstance(value, tuple | list):
        words.append(f"({len(value)}")
        for item in value:
            _flatten(item, name, words, named)
    else:
        kind = next(kind for kind, (cls, _) in _RECORDS.items() if isinstance(value, cls))
        words.append(kind)
        for field in _RECORDS[kind][1]:
            inner = name if field == "data" else f"{name}_{field}" if name else field
            _flatten(getattr(value, field), inner, words, named)


def _fixed(number: Any) -> Any:
    """A tracer may have made a symbol of it."""
    if not torch.compiler.is_compiling() and not isinstance(number, torch.SymInt):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def rebuild(text: str, tensors: Iterator[Tensor]) -> Any:
    """Takes from `tensors` as many as the text names."""
    return _parse(iter(text.split()), tensors)


def _parse(words: Iterator[str], tensors: Iterator[Tensor]) -> Any:
    word = next(words)
    if word in _RECORDS:
        cls, fields = _RECORDS[word]
        return cls(**{field: _parse(words, tensors) for field in fields})
    if word[0] == "(":
        return tuple([_parse(words, tensors) for _ in range(int(word[1:]))])
    if word[0] in "=#.":
        return word[1:] if word[0] == "=" else int(word[1:]) if word[0] == "#" else float(word[1:])
    return next(tensors) if word == "tensor" else _CONSTANTS[word]
