"""Hands a planned call's tensors to its kernels."""

import torch
from torch import Tensor

from cubin_loader import TensorMap
from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import FLOATS
from cubin_loader.moe.call import Call, Outputs, RouteCall
from cubin_loader.moe.operands import SWIZZLE, Operands
from cubin_loader.moe.plan import Plan, plan_route, rule_of
from cubin_loader.moe.quantized import QuantizedStates
from cubin_loader.moe.source import States
from cubin_loader.moe.structs import Conversion
from cubin_loader.moe.workspace import ceil_div

Tensors = tuple[Tensor | None, ...]

_NOTHING, _NO_CONSTANTS, _NO_CONVERSION = (None,) * 4, (None,) * 3, Conversion()


def launch_layer(
    call: Call, operands: Operands, plan: Plan, states: States, outputs: Outputs
) -> None:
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


def launch_route(call: RouteCall, outputs: Outputs) -> None:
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
