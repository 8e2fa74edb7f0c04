"""Makes a record cheaply at each call, for adapters that are handed bare tensors every time.

A record's checks depend only on its settings and its tensors' layouts. So the first one of a kind
leaves a mold, which holds no tensor and no address, and later ones are cast from that.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from cubin_loader import layouts
from cubin_loader.moe.records import Flat, flatten

T = TypeVar("T")
S = TypeVar("S", bound=Hashable)

Named = Mapping[str, Any]
_Cast = Callable[[list[Any]], Any]

_KEPT = 1024  # it starts afresh when it is full
_molds: dict[object, _Cast] = {}


def molded(make: Callable[[S, Named], T], settings: S, tensors: Named) -> T:
    """`make(settings, tensors)`, which must not read their values. Any of them may be None.

    It runs at every call if its result has a tensor that was not given, such as a copy or a view.
    """
    given = list(tensors.values())
    if torch.compiler.is_compiling() or (shapes := layouts(*given)) is None:
        return make(settings, tensors)
    key = (make, settings, shapes, *tensors)
    if cast := _molds.get(key):
        return cast(given)  # type: ignore[no-any-return]
    # Each gets an object of its own, since a caller may give one tensor in two places.
    aliases = [None if tensor is None else tensor.detach() for tensor in given]
    made = make(settings, dict(zip(tensors, aliases, strict=True)))
    try:
        cast = _mold(made, {id(alias): place for place, alias in enumerate(aliases)})
    except KeyError:
        return make(settings, tensors) if any(map(_needs_gradient, given)) else made
    if len(_molds) >= _KEPT:
        _molds.clear()
    _molds[key] = cast
    return cast(given)  # type: ignore[no-any-return]


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _mold(value: Any, places: Mapping[int, int]) -> _Cast:
    if isinstance(value, Tensor):
        place = places[id(value)]
        return lambda given: given[place]
    if isinstance(value, Flat):
        text, order, names = value.text, [places[id(each)] for each in value.tensors], value.names
        return lambda given: Flat(text, tuple([given[place] for place in order]), names)
    cls, fixed = type(value), dict(vars(value))
    parts = [
        (name, _mold(fixed.pop(name), places))
        for name, part in vars(value).items()
        if isinstance(part, Tensor | Flat) or is_dataclass(part)
    ]
    if not flatten(value).tensors:
        return lambda given: value

    def cast(given: list[Any]) -> Any:
        record = object.__new__(cls)
        fields = vars(record)
        fields.update(fixed)
        for name, part in parts:
            fields[name] = part(given)
        return record

    return cast
