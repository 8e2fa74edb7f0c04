"""The experts on rows that a dispatch has already grouped by expert.

All but `execute` must stay traceable by torch.compile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cubin_loader import Pack, ops
from cubin_loader.moe import arguments, dispatch, execution
from cubin_loader.moe.arguments import MAX_SLOTS, ceil_div
from cubin_loader.moe.call import Call, check_experts
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.states import QuantizedStates
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.pipelines.presorted import Groups, Presorted

_PACKED = 4  # E8M0 scales in an int32
_MOST_ALIGNMENT = 1 << 16
_USUAL_ROWS = 64  # for each expert of a masked layout, whose capacity says little


class Layout(NamedTuple):
    """What such a call has besides its rows and its experts."""

    counts: Tensor
    scale: Tensor | None
    weights: Tensor | None
    capacity: int  # 0 if it is contiguous
    alignment: int
    expected_rows: int  # 0 if it is not known


def dispatched_experts(
    hidden_states: Tensor,
    counts: Tensor,
    experts: Experts,
    *,
    scale: Tensor | None = None,
    weights: Tensor | None = None,
    alignment: int = 1,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    pdl: bool = True,
    batch_invariant: bool = False,
    pack: Pack | None = None,
    force: tuple[str, ...] = (),
) -> Tensor:
    """Runs each local expert on its own rows, and gives the results in the same places.

    Masked `hidden_states` are [local experts, capacity, hidden]. Contiguous ones are
    [rows, hidden], and each expert starts at the first multiple of `alignment` after the one before
    it. `counts` is int32 [local experts]. Rows past a count have no effect, and none is written.

    E4M3 rows take a `scale` for each 128 channels: fp32, or E8M0 with four in an int32. `weights`,
    one fp32 for each row, multiply the results. `expected_rows` is a typical count, which chooses
    the tiles. A workspace has `workspace_bytes(rows, 1, experts)`. The rest are as in `fused_moe`.
    """
    _check_rows(hidden_states, counts, experts, scale, weights)
    shape, masked = (*hidden_states.shape[:-1], experts.sizes.hidden), hidden_states.ndim == 3
    arguments.check_count("alignment", alignment, 1, _MOST_ALIGNMENT)
    if masked and alignment != 1:
        raise ValueError("alignment is for contiguous rows, and hidden_states are masked")
    if expected_rows is not None and not isinstance(expected_rows, torch.SymInt):
        arguments.check_count("expected_rows", expected_rows, 1, MAX_SLOTS)
    if isinstance(force, str):
        raise TypeError(f"force takes a tuple of kernel names; write ({force!r},)")
    device = hidden_states.device
    if workspace is not None:
        arguments.check_tensor("workspace", workspace, [torch.uint8], ["bytes"], device)
    if out is None:
        out = hidden_states.new_empty(shape, dtype=experts.sizes.dtype)
    arguments.check_tensor("out", out, [experts.sizes.dtype], shape, device)
    x = hidden_states.flatten(0, -2)
    states = QuantizedStates("fp8", x, None) if x.dtype == E4M3 else x
    call = Call(states, experts, finalize=False, pdl=pdl, batch_invariant=batch_invariant)
    call.out, call.workspace, call.pack, call.force = out, workspace, pack, force
    if torch.is_grad_enabled():
        arguments.check_no_gradient(*call.differentiable(), ("weights", weights))
    numbers = [shape[1] if masked else 0, alignment, expected_rows or 0]
    if dispatch.is_traced(hidden_states):
        text, reads, writes = dispatch.operands(call)
        given = [tensor for tensor in (scale, weights) if tensor is not None]
        present = [int(scale is not None), int(weights is not None)]
        _operator(text, [counts, *given, *reads], writes, [*present, *numbers], [])
    else:
        execute(call, Layout(counts, scale, weights, *numbers))
    return out


def execute(call: Call, layout: Layout) -> None:
    device, out = arguments.device_index("hidden_states", call.data), call.out
    rows, sizes, pack = len(call.data), call.experts.sizes, moe_pack(call.pack)
    assert out is not None
    if not rows:
        return
    if rows > MAX_SLOTS:
        raise ValueError(f"{rows} rows are over the limit of {MAX_SLOTS}; split the batch")
    call = execution.staged_call(call)
    if call.out is not out:
        raise ValueError("out is written in place, so it must be contiguous and 16-byte aligned")
    spec, tensors = call.flat()
    planner = execution.plans_for(pack, spec).planner(call, tensors, pack, device)
    even = ceil_div(rows, sizes.local)
    expected = layout.expected_rows or (_USUAL_ROWS if layout.capacity else even)
    # A batch of this many tokens, with one slot each, would give an expert as many rows.
    tokens = min(min(expected, even) * sizes.total, MAX_SLOTS)
    plan, workspace = planner.plan(tokens, Presorted), planner.request.workspace(rows)
    assert isinstance(plan, Presorted)
    if (scratch := call.workspace) is None:
        scratch = out.new_empty(workspace.size, dtype=torch.uint8)
    execution.check_workspace(scratch, workspace.size)
    inputs = plan.inputs(tokens, workspace, _groups(layout))
    plan.sequences[0].launch_untraced(out, scratch, *tensors, *inputs)


def _groups(layout: Layout) -> Groups:
    counts, scale, weights, capacity, alignment, _ = layout
    steps = (0, 0, 0)
    if scale is not None:
        scale = scale.resolve_neg()
        steps = (0, *scale.stride()[:-1], scale.stride(-1) * (scale.shape[-1] > 1))[-3:]  # type: ignore[assignment]
    packed = scale is not None and scale.dtype == torch.int32
    tensors = (arguments.dense(counts), scale, arguments.dense(weights))
    return Groups(*tensors, weights is not None, capacity, alignment, packed, *steps)


def check_dispatchable(experts: Experts) -> None:
    check_experts(experts)
    if experts.shared_experts or experts.identity_experts:
        raise ValueError("a dispatch has no rows for shared or identity experts; run them apart")


def _check_rows(
    x: Tensor, counts: Tensor, experts: Experts, scale: Tensor | None, weights: Tensor | None
) -> None:
    check_dispatchable(experts)
    sizes, device = experts.sizes, experts.gate_up.device
    arguments.check_tensor("hidden_states", x, (sizes.dtype, E4M3), None, device)
    padded = experts.gate_up.shape[2]
    width = padded if x.ndim and x.shape[-1] == padded else sizes.hidden
    outer: tuple[int | str, ...] = (sizes.local, "capacity") if x.ndim > 2 else ("rows",)
    arguments.check_shape("hidden_states", x.shape, (*outer, width))
    arguments.check_tensor("counts", counts, [torch.int32], [sizes.local], device)
    if x.dtype == E4M3:
        arguments.check_tensor("scale", scale, (torch.float32, torch.int32), None, device)
        assert scale is not None
        columns = ceil_div(width, FP8_GROUP * (_PACKED if scale.dtype == torch.int32 else 1))
        if scale.dtype == torch.float32 and scale.shape[-1:] == (1,):
            columns = 1
        arguments.check_shape("scale", scale.shape, (*x.shape[:-1], columns))
    elif scale is not None:
        raise ValueError(f"scale is for E4M3 rows, and hidden_states are {x.dtype}")
    if weights is not None:
        arguments.check_tensor("weights", weights, [torch.float32], x.shape[:-1], device)
        if sizes.dtype != torch.bfloat16:
            raise ValueError("only BF16 experts can apply weights; multiply the results instead")


def _dispatched(
    text: str, reads: list[Tensor], writes: list[Tensor], integers: list[int], _: object
) -> None:
    spec, pack, _, in_order = dispatch.parse(text)
    rest = iter(reads[1:])
    scale, weights = (next(rest) if present else None for present in integers[:2])
    call = Call.of(spec, in_order([*writes, *rest, None]), pack)
    execute(call, Layout(reads[0], scale, weights, *integers[2:]))


_operator = ops.define("dispatched", _dispatched)
