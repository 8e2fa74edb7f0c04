"""Finds the kernels that a layer's calls can launch, before any call is made."""

from collections.abc import Iterator

import torch

from cubin_loader import Kernel, Pack
from cubin_loader.moe import arguments, execution
from cubin_loader.moe.arguments import MAX_SLOTS
from cubin_loader.moe.call import Call
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.pipelines.adapted import Adapted
from cubin_loader.moe.pipelines.base import Pipeline
from cubin_loader.moe.pipelines.grouped import Grouped
from cubin_loader.moe.pipelines.presorted import Presorted
from cubin_loader.moe.presorted import check_dispatchable
from cubin_loader.moe.routing.rule import Routing

# A call of one token, the pipeline that it asks for if any, and the most tokens.
Use = tuple[Call, type[Pipeline] | None, int]


def usual(experts: Experts, routing: Routing | None, top_k: int, most: int) -> Iterator[Use]:
    calls = [_with_ids(experts, routing, top_k)]
    if routing:
        x, ids = calls[0].data, calls[0].topk_ids
        assert ids is not None
        logits = x.new_empty(1, experts.sizes.total, dtype=torch.float32)
        calls.append(Call(x, experts, logits, routing, scale_input=routing.scale_input))
        calls[-1].token_ids = None if routing.table is None else ids[:, 0]
    for call in calls:
        yield call, None, most
        yield call, Grouped, most  # which quantized hidden states take, however few they are


def adapted(experts: Experts, routing: Routing | None, top_k: int, most: int) -> Use:
    return _with_ids(experts, routing, top_k), Adapted, most


def dispatched(experts: Experts, most: int) -> Use:
    """Its plans are for tokens with one slot each, and all of a batch may go to each expert."""
    check_dispatchable(experts)
    tokens = min(most * experts.sizes.total, MAX_SLOTS)
    return Call(_one_token(experts), experts, finalize=False), Presorted, tokens


def kernels_of(use: Use, pack: Pack, batch_invariant: bool) -> Iterator[Kernel]:
    call, pipeline, most = use
    call.batch_invariant = batch_invariant
    (spec, tensors), device = call.flat(), arguments.device_index("experts", call.data)
    planner = execution.plans_for(pack, spec).planner(call, tensors, pack, device)
    for plan in {planner.plan(tokens, pipeline) for tokens in planner.turning_points(most)}:
        yield from plan.kernels


def _with_ids(experts: Experts, routing: Routing | None, top_k: int) -> Call:
    x = _one_token(experts)
    ids, weights = (x.new_empty(1, top_k, dtype=t) for t in (torch.int32, torch.float32))
    return Call(x, experts, None, None, ids, weights, bool(routing and routing.scale_input))


def _one_token(experts: Experts) -> torch.Tensor:
    return experts.flat.tensors[0].new_empty(1, experts.sizes.hidden, dtype=experts.sizes.dtype)
