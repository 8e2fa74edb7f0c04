"""The layer's public functions."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from cubin_loader import Pack
from cubin_loader.moe import arguments, dispatch
from cubin_loader.moe.call import Call, ExpertRows, check_experts
from cubin_loader.moe.experts import Experts, Sizes
from cubin_loader.moe.formats.states import States
from cubin_loader.moe.pipelines.workspace import Workspace, has_fp8_rows, lora_bytes
from cubin_loader.moe.routing.rule import Routing


class Options(TypedDict, total=False):
    """What `fused_moe` and `fused_experts` both take."""

    out: Tensor | None  # receives the result, and may be hidden_states itself
    workspace: Tensor | None  # uint8 scratch of `workspace_bytes`, for one call at a time
    fuse_finalize: bool  # sum in GEMM2, in no fixed order; needs the quirk `unordered-sum` allowed
    pdl: bool  # let each kernel start while the one before it ends; on by default
    batch_invariant: bool  # a token's bits depend neither on its batch nor on its place in it
    padding: Tensor | None  # bool [tokens]: those rows touch no expert, and give zeros
    token_count: Tensor | None  # an int32 on the GPU: the rows from it on are padding
    shared_gate: Tensor | None  # [tokens] logits, whose sigmoid weighs the shared experts
    counts_out: Tensor | None  # int32 [experts]: has added to it how many real tokens chose each
    pack: Pack | None  # the MoE pack, opened with settings of your own
    force: tuple[str, ...]  # names of kernels to use in place of the cost model's choice


@overload
def fused_moe(
    hidden_states: States,
    logits: Tensor,
    experts: Experts,
    routing: Routing,
    *,
    finalize: Literal[True] = True,
    ids_out: Tensor | None = None,
    token_ids: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def fused_moe(
    hidden_states: States,
    logits: Tensor,
    experts: Experts,
    routing: Routing,
    *,
    finalize: Literal[False],
    ids_out: Tensor | None = None,
    token_ids: Tensor | None = None,
    **options: Unpack[Options],
) -> ExpertRows: ...
def fused_moe(
    hidden_states: States,
    logits: Tensor,
    experts: Experts,
    routing: Routing,
    *,
    finalize: bool = True,
    ids_out: Tensor | None = None,
    token_ids: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor | ExpertRows:
    """Routes [tokens, hidden] states by their [tokens, experts] logits, and runs the experts.

    It runs on the current stream, and never waits for the GPU. Experts that this rank does not
    hold add nothing. `ids_out`, [tokens, top_k], records the chosen experts for a replay.
    `token_ids`, [tokens], are for a routing that has a table. See `Options` for the rest.
    """
    scale_input = isinstance(routing, Routing) and routing.scale_input
    call = Call(hidden_states, experts, logits, routing, scale_input=scale_input, finalize=finalize)
    call.token_ids = token_ids
    return _run(call, ids_out, options)


@overload
def fused_experts(
    hidden_states: States,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    finalize: Literal[True] = True,
    scale_input: bool = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def fused_experts(
    hidden_states: States,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    finalize: Literal[False],
    scale_input: bool = False,
    **options: Unpack[Options],
) -> ExpertRows: ...
def fused_experts(
    hidden_states: States,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    finalize: bool = True,
    scale_input: bool = False,
    **options: Unpack[Options],
) -> Tensor | ExpertRows:
    """Like `fused_moe`, with the routing given. Ids are global; other ranks' are skipped."""
    if topk_ids is None:
        raise TypeError("topk_ids must be a tensor, not None")
    call = Call(hidden_states, experts, None, None, topk_ids, topk_weights, scale_input, finalize)
    return _run(call, None, options)


def route(
    logits: Tensor, routing: Routing, *, token_ids: Tensor | None = None, pack: Pack | None = None
) -> tuple[Tensor, Tensor]:
    """The routing alone: int32 ids, best first, and fp32 weights, both [tokens, top_k]."""
    return dispatch.route(logits, routing, token_ids, pack)


def router_logits(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    batch_invariant: bool = False,
    pack: Pack | None = None,
) -> Tensor:
    """The router's linear layer, summed in fp32: [tokens, experts], from [experts, hidden].

    `weight` and `dtype` are each fp32 or the hidden states' type. A few tokens take a kernel that
    the layer's own overlap with, and more take torch's.
    """
    return dispatch.logits(hidden_states, weight, bias, dtype, batch_invariant, pack)


@overload
def workspace_bytes(tokens: int, top_k: int, experts: Experts, *, lora: bool = False) -> int: ...
@overload
def workspace_bytes(
    tokens: int,
    top_k: int,
    *,
    hidden_size: int,
    intermediate_size: int,
    local_experts: int,
    fp8: bool = False,
    shared_experts: int = 0,
    lora: bool = False,
) -> int: ...
def workspace_bytes(
    tokens: int, top_k: int, experts: Experts | None = None, *, lora: bool = False, **shape: Any
) -> int:
    """The size of a workspace that serves any call with up to this many tokens.

    Before the weights exist, give their shape. `local_experts` counts the shared ones too. `lora`
    adds what `lora_experts` needs.
    """
    if experts is None:
        sizes, fp8 = _shape_of(**shape)
    elif shape:
        raise TypeError("give the experts or their shape, and not both")
    else:
        check_experts(experts)
        sizes, fp8 = experts.sizes, has_fp8_rows(experts)
    arguments.check_count("top_k", top_k, 1, arguments.MAX_TOP_K - sizes.shared)
    arguments.check_count("tokens", tokens, 0, arguments.MAX_SLOTS // (top_k + sizes.shared))
    workspace = Workspace.of(tokens, top_k, sizes, fp8)
    size: int = workspace.size + (sum(lora_bytes(workspace.rows, sizes)) if lora else 0)
    return size


def _shape_of(
    *,
    hidden_size: int,
    intermediate_size: int,
    local_experts: int,
    fp8: bool = False,
    shared_experts: int = 0,
) -> tuple[Sizes, bool]:
    arguments.check_count("hidden_size", hidden_size, 1, arguments.MAX_WIDTH)
    arguments.check_count("intermediate_size", intermediate_size, 1, arguments.MAX_WIDTH)
    arguments.check_count("local_experts", local_experts, 1, arguments.MAX_EXPERTS)
    arguments.check_count("shared_experts", shared_experts, 0, local_experts - 1)
    widths = (hidden_size, intermediate_size)
    return Sizes(torch.bfloat16, local_experts, local_experts, *widths, shared_experts), bool(fp8)


def _run(call: Call, ids_out: Tensor | None, options: Options) -> Tensor | ExpertRows:
    call.ids_out = ids_out
    for name, value in options.items():
        if name not in _OPTION_NAMES:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(_OPTION_NAMES)}")
        setattr(call, name, value)
    return dispatch.run(call)


_OPTION_NAMES = tuple(Options.__annotations__)
