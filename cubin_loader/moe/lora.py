"""The experts with LoRA adapters, of which each token has one or none.

All but `execute` must stay traceable by torch.compile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubin_loader import Pack, ops
from cubin_loader.moe import arguments, dispatch, execution
from cubin_loader.moe.call import Call, check_experts
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.pipelines.adapted import FACTOR_INPUTS, Adapted, Given
from cubin_loader.moe.pipelines.workspace import lora_bytes

MAX_RANK, RANK_STEP = 64, 8


class Lora(NamedTuple):
    """Each projection has a pair (A, B) or None, and its weights gain B @ A. Fold any scale into B.

    A is [adapters, local experts, rank, inputs], and B is [adapters, local experts, outputs, rank],
    in the hidden states' type. The rank is a multiple of 8, up to 64. They are read where they lie,
    so they may be expanded or sliced views, and a captured graph sees an update in place.
    """

    gate: tuple[Tensor, Tensor] | None = None
    up: tuple[Tensor, Tensor] | None = None  # also the first projection of experts with no gate
    down: tuple[Tensor, Tensor] | None = None


class Additions(NamedTuple):
    """What such a call has besides its own tensors. Each may be None."""

    activations: Any = None  # written: GEMM2's input, [slots, intermediate] in the rows' order
    deltas: Any = None  # for each slot's first sums: [tokens, top_k, rows of gate_up]
    adapter_ids: Any = None
    gate_a: Any = None
    gate_b: Any = None
    up_a: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None


def lora_experts(
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    lora: Lora,
    adapter_ids: Tensor,
    *,
    scale_input: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    pdl: bool = True,
    batch_invariant: bool = False,
    pack: Pack | None = None,
    force: tuple[str, ...] = (),
) -> Tensor:
    """`fused_experts`, with the adapter `adapter_ids[t]` for token t. Any other id means none.

    A workspace has `workspace_bytes(..., lora=True)`.
    """
    check_experts(experts)
    hidden_states = dispatch.autocast(hidden_states, experts.sizes.dtype)
    arguments.check_tensor("hidden_states", hidden_states, arguments.DTYPES, None)
    if topk_ids is None:
        raise TypeError("topk_ids must be a tensor, not None")
    call = Call(hidden_states, experts, None, None, topk_ids, topk_weights, scale_input)
    call.pdl, call.batch_invariant, call.pack, call.force = pdl, batch_invariant, pack, force
    call.out, call.workspace = out, workspace
    call.check_inputs()
    tokens, device = hidden_states.shape[:1], hidden_states.device
    arguments.check_tensor("adapter_ids", adapter_ids, (torch.int32, torch.int64), tokens, device)
    return run(call, Additions(None, None, adapter_ids, *_factors_of(lora, experts)))


def run(call: Call, additions: Additions) -> Tensor:
    """After `check_inputs`. It also fills the call's `positions_out`, if it has that."""
    call.check_outputs()
    if call.out is None:
        call.out = call.data.new_empty(call.out_shape, dtype=call.experts.sizes.dtype)
    if dispatch.is_traced(call.data):
        text, reads, writes = dispatch.operands(call)
        reads += [tensor for tensor in additions[1:] if tensor is not None]
        writes += [tensor for tensor in additions[:1] if tensor is not None]
        _operator(text, reads, writes, [int(tensor is not None) for tensor in additions], [])
    else:
        execute(call, additions)
    return call.out


def execute(call: Call, additions: Additions) -> None:
    device, pack = arguments.device_index("hidden_states", call.data), moe_pack(call.pack)
    if not (tokens := len(call.data)):
        return
    staged = execution.staged_call(call)
    spec, tensors = staged.flat()
    planner = execution.plans_for(pack, spec).planner(staged, tensors, pack, device)
    plan, request = planner.plan(tokens, Adapted), planner.request
    assert isinstance(plan, Adapted) and call.out is not None and staged.out is not None
    workspace, scratch = request.workspace(tokens), call.workspace
    sums, activations = lora_bytes(workspace.rows, request.sizes)
    size = workspace.size + sums + activations
    if scratch is not None:
        least = request.workspace(tokens, merging=True)
        execution.check_workspace(scratch, least.size + sum(lora_bytes(least.rows, request.sizes)))
    if scratch is None or len(scratch) < size:  # as `workspace_bytes` counts on merged slots
        scratch = call.out.new_empty(size, dtype=torch.uint8)
    kept, deltas, ids, *factors = additions
    given = Given(
        arguments.dense(ids),
        0 if ids is None else ids.itemsize,
        max([len(factor) for factor in factors if factor is not None], default=0),
        arguments.dense(deltas),
        0 if deltas is None else deltas.shape[2],
        scratch if kept is None else kept,
        workspace.size + sums if kept is None else 0,
        workspace.size,
    )
    inputs = [*plan.inputs(tokens, workspace, given)]
    for name, a, b in zip(Lora._fields, factors[::2], factors[1::2], strict=True):
        inputs += _inputs_of(name, a, b)
    plan.sequences[0].launch_untraced(staged.out, scratch, *tensors, *inputs)
    if (to := call.positions_out) is not None:
        to.copy_(scratch[workspace.slot_rows :][: to.nbytes].view(to.dtype).view(to.shape))
    if staged.out is not call.out:
        call.out.copy_(staged.out)


def _inputs_of(name: str, a: Tensor | None, b: Tensor | None) -> list[Any]:
    if a is None or b is None:
        return [None, 0, 0, 0] * 2 + [0]
    if not (arguments.readable_in_place(a) and arguments.readable_in_place(b)):
        raise ValueError(
            f"lora.{name} is read in place, so its rows must be contiguous and 16-byte aligned"
        )
    inputs = [a, *a.stride()[:3], b, *b.stride()[:3], a.shape[2]]
    assert len(inputs) == FACTOR_INPUTS
    return inputs


def _factors_of(lora: Lora, experts: Experts) -> list[Tensor | None]:
    if not isinstance(lora, Lora):
        raise TypeError("lora must be a moe.Lora, such as Lora(up=(a, b))")
    if lora.gate is not None and not experts.activation.gated:
        raise ValueError("these experts have no gate; give their first projection as lora.up")
    sizes, device = experts.sizes, experts.gate_up.device
    adapters: int | str = "adapters"
    factors: list[Tensor | None] = []
    for name, pair in zip(Lora._fields, lora, strict=True):
        if pair is None:
            factors += [None, None]
            continue
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"lora.{name} must be a pair of tensors, (A, B)")
        inputs, outputs = (sizes.hidden, sizes.intermediate)[:: -1 if name == "down" else 1]
        (a, b), label = pair, f"lora.{name}'s"
        shape = (adapters, sizes.local, "rank", inputs)
        arguments.check_tensor(f"{label} A", a, [sizes.dtype], shape, device)
        adapters, rank = a.shape[0], a.shape[2]
        shape = (adapters, sizes.local, outputs, rank)  # type: ignore[assignment]
        arguments.check_tensor(f"{label} B", b, [sizes.dtype], shape, device)
        if rank % RANK_STEP or rank > MAX_RANK:
            raise ValueError(
                f"{label} rank must be a multiple of {RANK_STEP} up to {MAX_RANK}, not {rank}; "
                "pad a small one with zeros, and merge a large one into the weights"
            )
        if torch.is_grad_enabled():
            arguments.check_no_gradient((f"{label} A", a), (f"{label} B", b))
        factors += [a, b]
    return factors


def _adapted(
    text: str, reads: list[Tensor], writes: list[Tensor], present: list[int], _: object
) -> None:
    spec, pack, _, in_order = dispatch.parse(text)
    own_writes, own_reads = len(writes) - present[0], len(reads) - sum(present[1:])
    rest = iter([*writes[own_writes:], *reads[own_reads:]])
    call = Call.of(spec, in_order([*writes[:own_writes], *reads[:own_reads], None]), pack)
    execute(call, Additions(*[next(rest) if each else None for each in present]))


_operator = ops.define("lora", _adapted)
