"""Takes a call through its checks and its plan. This is the hot path of an eager call."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from torch import Tensor

from cubin_loader import Gpu, Pack
from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import FLOATS
from cubin_loader.moe.call import Call, Outputs, RouteCall
from cubin_loader.moe.choice import Request
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.launches import Tensors, launch_layer, launch_route
from cubin_loader.moe.operands import forget_checked_calls, operands_of
from cubin_loader.moe.plan import Plan, plan_layer, rule_of
from cubin_loader.moe.quantized import QuantizedStates
from cubin_loader.moe.routing import Routing
from cubin_loader.moe.source import States, is_readable, readable, source_of

Seen = tuple[Experts, int, Pack | None]  # with the call's top_k and pack

_CALLS_KEPT = 4096
_call_options = attrgetter("scale_input", "finalize", "fuse_finalize", "pack", "force")
_routing_choices = attrgetter(*(f.name for f in dataclasses.fields(Routing) if f.name != "bias"))


_watchers: list[list[Seen]] = []


@contextmanager
def watching() -> Iterator[list[Seen]]:
    """Lists the layers that are called meanwhile."""
    forget_checked_calls()  # so that each shape passes through the planning again
    seen: list[Seen] = []
    _watchers.append(seen)
    try:
        yield seen
    finally:
        _watchers.pop()


def forget_plans() -> None:
    plan_layer.cache_clear()
    forget_checked_calls()


def execute(call: Call | RouteCall, outputs: Outputs) -> None:
    if isinstance(call, RouteCall):
        launch_route(call, outputs)
    else:
        _plan_and_launch(call, outputs)


def run_eagerly(
    call: Call, out: Tensor | None, workspace: Tensor | None, ids: Tensor | None
) -> Outputs:
    """Checks and plans cost more than launches, so a call like an earlier one skips them."""
    try:
        operands, key = operands_of(call.experts), _signature(call, ids)
        plan = operands.checked_calls.get(key)
    except (AttributeError, TypeError, RuntimeError):  # an odd argument, which the checks will name
        key, plan = (), None
    if plan:
        outputs = call.outputs(out, workspace, ids)
        launch_layer(call, operands, plan, call.hidden_states, outputs)
        return outputs
    call.check_inputs()
    plan = _plan_and_launch(call, outputs := call.outputs(out, workspace, ids))
    if key and is_readable(call.hidden_states):
        if len(operands.checked_calls) >= _CALLS_KEPT:
            operands.checked_calls.clear()
        operands.checked_calls[key] = plan
    return outputs


def _signature(call: Call, ids_out: Tensor | None) -> tuple[object, ...]:
    """All that `check_inputs` and the plan depend on, apart from the experts."""
    states, x, routing = call.hidden_states, call.data, call.routing
    facts: list[object] = [x.stride(), x.data_ptr() % 16, x.is_neg(), _call_options(call)]
    if isinstance(states, QuantizedStates):
        facts += source_of(states), states.scale.stride(), states.scale.is_neg()
    tensors: Tensors
    if routing is None:
        tensors = (x, call.topk_ids, call.topk_weights, None)
    else:
        tensors = (x, call.logits, routing.bias, ids_out)
        facts += type(routing), _routing_choices(routing)
    for t in tensors:
        facts.append(None if t is None else (t.shape, t.dtype, t.device, t.layout))
    return tuple(facts)


def _plan_and_launch(call: Call, outputs: Outputs) -> Plan | None:
    device = arguments.device_index("hidden_states", call.data)
    if call.data.shape[0] == 0:
        return None
    for seen in _watchers:
        seen.append((call.experts, call.top_k, call.pack))
    x = readable(call.hidden_states)
    id_bytes = 0 if outputs.ids is None else outputs.ids.element_size()
    plan = plan_for(call, device, x, id_bytes)
    launch_layer(call, operands_of(call.experts), plan, x, outputs)
    return plan


def plan_for(
    call: Call, device: int | Gpu, states: States, id_bytes: int = 0, tuned: bool = True
) -> Plan:
    """`states` are the call's own, or their readable copy."""
    shape, rule = operands_of(call.experts).shape, None
    if call.routing is not None and call.logits is not None:
        rule = rule_of(call.routing, shape.total_experts, FLOATS.index(call.logits.dtype), id_bytes)
    force = call.force if isinstance(call.force, str) else tuple(call.force)
    return plan_layer(
        Request(
            call.pack,
            force,
            device,
            shape,
            call.hidden_states.shape[0],
            call.top_k,
            rule,
            source_of(states),
            call.scale_input,
            call.finalize,
            call.fuse_finalize,
            tuned,
        )
    )
