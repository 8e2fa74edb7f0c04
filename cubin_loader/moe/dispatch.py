"""Sends a call to its plans or, while torch traces, through the operator `cubin_loader::moe`.

An eager call skips torch's dispatcher, which would double its host time. `run` must stay traceable
by torch.compile.
"""

from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from cubin_loader import Pack, ops
from cubin_loader.moe import arguments, execution
from cubin_loader.moe.call import WRITTEN, Call, Spec, check_experts, check_routing
from cubin_loader.moe.execution import Result, plans_for, router_for
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.records import rebuild
from cubin_loader.moe.routing import product
from cubin_loader.moe.routing.rule import Routing


def run(call: Call) -> Result:
    if not torch.compiler.is_compiling():
        try:
            spec, tensors = call.flat()
            out = plans_for(moe_pack(call.pack), spec).repeat(tensors)
        except AttributeError:  # an odd argument, which the checks will name
            out = None
        if out is not None:
            return out
    check_experts(call.experts)
    call.hidden_states = autocast(call.hidden_states, call.experts.sizes.dtype)
    call.check_inputs()
    call.check_outputs()
    if not is_traced(call.data):
        return execute(call)
    call = call.with_outputs()
    _operator(*operands(call), [], [])
    return call.result()


def operands(call: Call) -> tuple[str, list[Tensor], list[Tensor]]:
    """An operator's text, reads and writes."""
    spec, tensors = call.flat()
    text = operator_text(spec, [tensor is not None for tensor in tensors])
    reads, writes = (
        [t for t in part if t is not None] for part in (tensors[WRITTEN:], tensors[:WRITTEN])
    )
    return text + _identity(call.pack), reads, writes


def execute(call: Call) -> Result:
    pack = moe_pack(call.pack)
    return execution.plans_for(pack, call.flat()[0]).run(call, pack)


def route(
    logits: Tensor, routing: Routing, token_ids: Tensor | None, pack: Pack | None
) -> tuple[Tensor, Tensor]:
    check_routing(routing)
    routing.check_logits(logits)
    routing.check_token_ids(token_ids, logits)
    if torch.is_grad_enabled():
        arguments.check_no_gradient(("logits", logits))
    shape = (logits.shape[0], routing.top_k)
    ids, weights = (logits.new_empty(shape, dtype=t) for t in (torch.int32, torch.float32))
    if is_traced(logits):
        text = f"{routing.flat.text}|{_identity(pack)}"
        given = [] if token_ids is None else [token_ids]
        _route_operator(text, [logits, *routing.flat.tensors, *given], [ids, weights], [], [])
    else:
        execute_route(logits, routing, token_ids, pack, ids, weights)
    return ids, weights


def execute_route(
    logits: Tensor,
    routing: Routing,
    token_ids: Tensor | None,
    pack: Pack | None,
    ids: Tensor,
    weights: Tensor,
) -> None:
    pack = moe_pack(pack)
    router_for(pack).run(pack, logits, routing, token_ids, ids, weights)


def logits(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    invariant: bool,
    pack: Pack | None,
) -> Tensor:
    product.check(x, weight, bias, dtype)
    out = x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)
    reads = [x, weight] if bias is None else [x, weight, bias]
    if is_traced(x):
        _logits_operator(_identity(pack), reads, [out], [int(invariant)], [])
    else:
        product.run(pack, invariant, out, *reads)
    return out


def operator_text(spec: Spec, given: list[bool]) -> str:
    """`given` says which of a flat call's tensors are not None."""
    switches = "".join(["1" if switch else "0" for switch in spec[3:-1]])
    present = "".join(["1" if each else "0" for each in given])
    force = " ".join(" ".join(spec.force).split())  # Inductor copies the text into a comment
    return "|".join([*spec[:3], switches, present, force, ""])


def call_operator(text: str, reads: list[Tensor], writes: list[Tensor], pack: Pack | None) -> None:
    _operator(text + _identity(pack), reads, writes, [], [])


def is_traced(first_input: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(first_input) is not Tensor
        or first_input.is_meta
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    )


def autocast(x: Any, dtype: torch.dtype) -> Any:
    """Under autocast the hidden states take the weights' type, as in a linear layer."""
    if not isinstance(x, Tensor) or x.dtype == dtype or x.dtype not in arguments.FLOATS:
        return x
    return x.to(dtype) if not x.is_meta and torch.is_autocast_enabled(x.device.type) else x


def _identity(pack: Pack | None) -> str:
    """A graph that was traced with no pack takes that of the process that runs it."""
    return "" if pack is None else pack.identity


@lru_cache(1024)
def _pack_of(identity: str) -> Pack | None:
    return Pack.from_identity(identity) if identity else None


@lru_cache(1024)
def parse(text: str) -> tuple[Spec, Pack, execution.Plans, Any]:
    """The last puts the operator's writes, its reads and a None in the order of a flat call."""
    experts, routing, states, switches, present, force, identity = text.split("|", 6)
    options = (*(bit == "1" for bit in switches), tuple(force.split()))
    spec = Spec._make((experts, routing, states, *options))
    places = (present.count("1", 0, i) if bit == "1" else -1 for i, bit in enumerate(present))
    pack = moe_pack(_pack_of(identity))
    return spec, pack, plans_for(pack, spec), itemgetter(*places)


def _layer(text: str, reads: list[Tensor], writes: list[Tensor], *_: object) -> None:
    spec, pack, plans, in_order = parse(text)
    if plans.repeat(tensors := in_order([*writes, *reads, None])) is None:
        (call := Call.of(spec, tensors, pack)).check_inputs()
        with torch.no_grad():  # a graph's inputs are whatever its caller gives
            call.check_outputs()
            execute(call)


def _route(text: str, reads: list[Tensor], writes: list[Tensor], *_: object) -> None:
    routing, identity = text.split("|", 1)
    rule = rebuild(routing, rest := iter(reads[1:]))
    execute_route(reads[0], rule, next(rest, None), _pack_of(identity), *writes)


def _logits(
    text: str, reads: list[Tensor], writes: list[Tensor], invariant: list[int], *_: object
) -> None:
    product.run(_pack_of(text), bool(*invariant), *writes, *reads)


_logits_operator = ops.define("logits", _logits)
_operator, _route_operator = ops.define("moe", _layer), ops.define("route", _route)
