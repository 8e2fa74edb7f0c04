"""A layer's tensors by name, as a checkpoint lays them out: saved, loaded in place, and moved."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.experts import Experts, format_of
from cubin_loader.moe.formats.packing import (
    Prepared,
    check_values,
    pack_into,
    packed_parts,
    prepare,
)
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.records import flatten, rebuild
from cubin_loader.moe.routing.rule import Routing

Named = Mapping[str, Tensor]
Records = tuple[Experts, Routing | None]

_SIDES = ("gate_up", "down")


def parameter_names(experts: Experts) -> list[str]:
    packed = _packed(experts)
    return [f"{name}_packed" if name in packed else name for name in experts.flat.names]


def export(experts: Experts, routing: Routing | None) -> dict[str, Tensor]:
    """The tensors themselves, but for prepared weights, which are restored into copies."""
    named = _named(routing, "routing") | _named(experts)
    for side, weights in _packed(experts).items():
        named |= _named(weights.outline() if weights.data.is_meta else weights.restore(), side)
    return named


def template(experts: Experts, routing: Routing | None) -> dict[str, Tensor]:
    """Has the names, shapes and types of `export`, at no cost."""
    named = _named(routing, "routing") | _named(experts)
    for side, weights in _packed(experts).items():
        named |= _named(weights.outline(), side)
    return named


def fitted(name: str, tensor: Tensor, wanted: Tensor) -> Tensor:
    """Floats may differ in type, as in any module. Codes may not, since no cast is right."""
    floats = wanted.dtype in arguments.FLOATS
    arguments.check_tensor(name, tensor, arguments.FLOATS if floats else [wanted.dtype], None)
    if tensor.squeeze().shape != wanted.squeeze().shape:
        arguments.check_shape(name, tensor.shape, wanted.shape)
    return tensor.reshape(wanted.shape)


def write(experts: Experts, routing: Routing | None, given: Named) -> None:
    """In place, so that captured graphs see it. All is checked before anything is written."""
    packed = _packed(experts)
    fresh = {
        side: _merged(side, weights, given)
        for side, weights in packed.items()
        if given.keys() & _inside(side, weights)
    }
    for side, weights in fresh.items():
        try:
            check_values(weights)
        except ValueError as error:
            raise ValueError(f"{side}_{error}".replace("_data ", " ", 1)) from None
    for name, own in (_named(routing, "routing") | _named(experts)).items():
        with torch.inference_mode(own.is_inference()), torch.no_grad():
            if name in fresh:
                pack_into(packed[name], fresh[name])
            elif name in given:
                own.copy_(given[name])


def replaced(experts: Experts, routing: Routing | None, given: Named) -> Records:
    """With the given tensors in the places of their own."""
    named = _named(routing, "routing") | _named(experts) | dict(given)
    for side, weights in _packed(experts).items():
        if given.keys() & _inside(side, weights):
            named[side] = prepare(_merged(side, weights, given), weights.layout).data
    return _with(experts, "", named), _with(routing, "routing", named)


def converted(experts: Experts, routing: Routing | None, fn: Callable[[Tensor], Tensor]) -> Records:
    """What `Module.to` makes of them. Codes, scales and the routing's bias keep their types."""
    old, device = experts.sizes.dtype, experts.gate_up.device
    dtype = fn(torch.empty(0, dtype=old, device=device)).dtype
    arguments.check_choice("a Layer's dtype", dtype, arguments.DTYPES)
    dense = [side for side in _SIDES if isinstance(getattr(experts, side), Tensor)]
    named = _named(routing, "routing") | _named(experts)
    for name, tensor in named.items():
        probe = fn(tensor.new_empty(0))
        casts = name in (*dense, "gate_up_bias", "down_bias") or probe.dtype == tensor.dtype
        named[name] = fn(tensor) if casts else tensor.to(probe.device)
    changes: dict[str, Any] = {"dtype": None if dense else dtype}
    for side, weights in _packed(experts).items():
        if dtype != old and (scale_type := format_of(weights).scale_type_for(dtype)):
            plain = _with(weights, side, named).restore()
            changes[side] = prepare(
                replace(plain, scale=plain.scale.to(scale_type)), weights.layout
            )
    for field in (*_SIDES, "activation", "gate_up_bias", "down_bias", "expert_map"):
        changes.setdefault(field, _with(getattr(experts, field), field, named))
    return replace(experts, **changes), _with(routing, "routing", named)


def _named(record: object, name: str = "") -> dict[str, Tensor]:
    flat = flatten(record, name)
    return dict(zip(flat.names, flat.tensors, strict=True))


def _with(record: Any, name: str, named: Named) -> Any:
    flat = flatten(record, name)
    return rebuild(flat.text, (named[each] for each in flat.names))


def _packed(experts: Experts) -> dict[str, Prepared]:
    return {side: w for side in _SIDES if isinstance(w := getattr(experts, side), Prepared)}


def _inside(side: str, weights: Prepared) -> list[str]:
    """The names of what is packed together."""
    return [f"{side}_{part}".removesuffix("_data") for part in packed_parts(weights.format)]


def _merged(side: str, weights: Prepared, given: Named) -> Quantized:
    """What is not given is restored."""
    whole = given.keys() >= set(_inside(side, weights))
    own = weights.outline() if whole else weights.restore()
    named = _named(weights if whole else own, side) | dict(given)
    types = {name: tensor.dtype for name, tensor in _named(own, side).items()}
    device = named[side].device
    merged: Quantized = _with(own, side, {n: named[n].to(device, t) for n, t in types.items()})
    return merged
