"""Launches a checked call. This is the hot path of an eager call."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import Tensor

from cubin_loader import Gpu, Pack, TensorMap
from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import FLOATS
from cubin_loader.moe.call import Call, Outputs, RouteCall
from cubin_loader.moe.choice import Request
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.operands import SWIZZLE, Operands, forget_checked_calls, operands_of
from cubin_loader.moe.plan import Plan, plan_layer, plan_route, rule_of
from cubin_loader.moe.quantized import QuantizedStates
from cubin_loader.moe.routing import Routing
from cubin_loader.moe.source import States, is_readable, readable, source_of
from cubin_loader.moe.structs import Conversion
from cubin_loader.moe.workspace import ceil_div

Tensors = tuple[Tensor | None, ...]
Seen = tuple[Experts, int, Pack | None]  # with the call's top_k and pack

_CALLS_KEPT = 4096
_NOTHING, _NO_CONSTANTS, _NO_CONVERSION = (None,) * 4, (None,) * 3, Conversion()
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
        _route(call, outputs)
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
        _launch(call, operands, plan, call.hidden_states, outputs)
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
    _launch(call, operands_of(call.experts), plan, x, outputs)
    return plan


def _launch(call: Call, operands: Operands, plan: Plan, states: States, outputs: Outputs) -> None:
    assert outputs.out is not None
    out = _writable("out", outputs.out)
    ids = None if outputs.ids is None else _writable("ids_out", outputs.ids)
    scratch, rows = _scratch(plan, out, operands.shape.gemm2.depth, outputs.workspace)
    given: Tensors
    if isinstance(states, QuantizedStates):
        given = (states.data, states.scale, _dense(states.global_scale))
    else:
        given = (states, None, None)
    if plan.slots:
        _multiply_directly(call, operands, plan, given[0], scratch, ids, out)
    elif plan.conversion.hidden:
        _sort(call, plan, scratch, ids, (*given, operands.gemm1.input_scale))
        _multiply(call, operands, plan, (scratch, scratch), scratch, rows, out)
    else:
        _sort(call, plan, scratch, ids, _NOTHING)
        _multiply(call, operands, plan, given, scratch, rows, out)
    if outputs.weights is not None and outputs.positions is not None:
        _copy_out(scratch, plan.workspace.slot_rows, outputs.positions)
        _copy_out(scratch, plan.workspace.slot_weights, outputs.weights)
        if call.scale_input:
            outputs.weights.fill_(1)
    if out is not outputs.out:
        outputs.out.copy_(out)
    if ids is not outputs.ids and ids is not None and outputs.ids is not None:
        outputs.ids.copy_(ids)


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


def _route(call: RouteCall, outputs: Outputs) -> None:
    logits, routing = call.logits, call.routing
    device = arguments.device_index("logits", logits)
    tokens, experts = logits.shape
    if tokens and outputs.ids is not None:
        rule = rule_of(routing, experts, FLOATS.index(logits.dtype), outputs.ids.element_size())
        kernel, grid, sort = plan_route(call.pack, device, rule, tokens, routing.top_k)
        inputs = (_dense(logits), _dense(routing.bias))
        kernel.launch(
            *inputs,
            outputs.ids,
            outputs.weights,
            None,
            rule,
            sort,
            _NOTHING,
            _NO_CONVERSION,
            grid=grid,
        )


def _sort(call: Call, plan: Plan, scratch: Tensor, ids: Tensor | None, states: Tensors) -> None:
    assert plan.first
    kernel, grid, sort = plan.first
    last = (sort, states, plan.conversion)
    if call.routing is not None:
        inputs = (_dense(call.logits), _dense(call.routing.bias))
        kernel.launch(*inputs, ids, None, scratch, plan.rule, *last, grid=grid, pdl=call.pdl)
    else:
        assert call.topk_ids is not None and call.topk_weights is not None
        given = (_dense(call.topk_ids), call.topk_ids.element_size(), _dense(call.topk_weights))
        weights_type = FLOATS.index(call.topk_weights.dtype)
        kernel.launch(*given, weights_type, scratch, *last, grid=grid, pdl=call.pdl)
    if plan.scatter:
        plan.scatter.kernel.launch(scratch, sort, grid=plan.scatter.grid, pdl=call.pdl)


def _multiply(
    call: Call,
    operands: Operands,
    plan: Plan,
    x: Tensors,
    scratch: Tensor,
    rows: Tensor,
    out: Tensor,
) -> None:
    """`x` holds the tokens and their scales. `rows` is the start of `scratch`, as GEMM2's input."""
    first, second, pdl = operands.gemm1, operands.gemm2, call.pdl
    kernel, grid, problem = plan.gemm1
    per_expert = (*_constants(operands), _dense(second.input_scale))
    tensors = (scratch, scratch, first.bias, *per_expert, first.scales, x[1])
    kernel.launch(first.weights_for(kernel), x[0], tensors, problem, grid=grid, pdl=pdl)
    if call.fuse_finalize:
        out.zero_()  # only now, since it may be hidden_states

    kernel, grid, problem = plan.gemm2
    tokens = TensorMap(rows, plan.token_box, SWIZZLE) if plan.token_box else rows
    to = scratch if plan.combine else out
    tensors = (scratch, to, second.bias, *_NOTHING, second.scales, scratch)
    kernel.launch(second.weights_for(kernel), tokens, tensors, problem, grid=grid, pdl=pdl)
    if plan.combine:
        kernel, grid, constants = plan.combine
        kernel.launch(scratch, out, constants, grid=grid, pdl=pdl)


def _multiply_directly(
    call: Call,
    operands: Operands,
    plan: Plan,
    x: Tensor | None,
    scratch: Tensor,
    ids_out: Tensor | None,
    out: Tensor,
) -> None:
    ids: Tensor | None
    weights: Tensor | None
    if plan.first:
        _sort(call, plan, scratch, ids_out, _NOTHING)
        ids, weights, slots = scratch, scratch, plan.slots
    else:
        assert plan.slots and call.topk_ids is not None and call.topk_weights is not None
        ids, weights = _dense(call.topk_ids), _dense(call.topk_weights)
        slots = plan.slots._replace(
            id_bytes=call.topk_ids.element_size(),
            weights_type=FLOATS.index(call.topk_weights.dtype),
        )
    first, second = operands.gemm1, operands.gemm2
    for (kernel, grid, problem), side, tokens, to, constants, fixed_scale in (
        (plan.gemm1, first, x, scratch, _constants(operands), first.input_scale),
        (plan.gemm2, second, scratch, out, _NO_CONSTANTS, _dense(second.input_scale)),
    ):
        tensors = (scratch, to, side.bias, *constants, fixed_scale, side.scales, None)
        inputs = (side.weights_for(kernel), tokens, ids, weights)
        kernel.launch(*inputs, tensors, slots, problem, grid=grid, pdl=call.pdl)


def _constants(operands: Operands) -> Tensors:
    return tuple(map(_dense, operands.per_expert)) if operands.per_expert else _NO_CONSTANTS


def _scratch(plan: Plan, out: Tensor, width: int, given: Tensor | None) -> tuple[Tensor, Tensor]:
    """The workspace, and its start as rows of `width`. Views are slow, so one may be both."""
    size, row_bytes = plan.workspace.size, width * plan.row_type.itemsize
    if given is None:
        scratch = arguments.empty(out, ceil_div(size, row_bytes), width, plan.row_type)
        return scratch, scratch
    if given.numel() < size:
        raise ValueError(
            f"workspace has {given.numel()} bytes, and this call needs {size}; "
            "size it with moe.workspace_bytes"
        )
    if not given.is_contiguous() or given.data_ptr() % 16:
        raise ValueError(
            "workspace must be contiguous and 16-byte aligned, as torch.empty makes it"
        )
    return given, given[: size - size % row_bytes].view(plan.row_type).view(-1, width)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous().resolve_neg()


def _writable(name: str, tensor: Tensor) -> Tensor:
    """The tensor, or a stand-in to copy from if the kernels cannot write to it."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg():
        return tensor
    if any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ValueError(f"{name} is an expanded tensor, so its elements share memory")
    return tensor.new_empty(tensor.shape)


def _copy_out(scratch: Tensor, offset: int, to: Tensor) -> None:
    region = scratch.view(-1).view(torch.uint8)[offset : offset + to.nbytes]
    to.copy_(region.view(to.dtype).view(to.shape))
