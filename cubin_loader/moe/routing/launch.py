"""The routing kernel's arguments, within a layer or alone."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from cubin_loader import Kernel, Pack
from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import TYPE_NAMES, ceil_div
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.routing.rule import Routing
from kernel_manifest import KernelEntry

SORT_WARPS = 16  # in a block of the routing kernels; each takes one token at a time
MAX_CHUNKS = 128  # every block of the scatter reads every chunk's counts
NOTHING = {...: 0}

_WARP = 32
PLAIN = {"plain": True, ...: 0}


def chunks_of(tokens: int) -> tuple[int, int]:
    """How many tokens each block of the sort takes, and how many blocks that makes."""
    each = SORT_WARPS * ceil_div(tokens, SORT_WARPS * MAX_CHUNKS)
    return each, ceil_div(tokens, each)


def check_slots(tokens: int, top_k: int) -> None:
    if tokens * top_k > arguments.MAX_SLOTS:
        raise ValueError(
            f"{tokens} tokens x top_k {top_k} is over the limit of {arguments.MAX_SLOTS}; "
            "split the batch"
        )


def rule_of(routing: Routing, logits: Tensor, ids_out: Tensor | None) -> dict[str, Any]:
    return {
        "experts": logits.shape[1],
        "groups": routing.groups,
        "top_groups": routing.top_groups,
        "group_lanes": 1 << (_WARP // routing.groups).bit_length() - 1,
        "score": routing.score,
        "rank_by_score": routing.ranks_by_score,
        "normalize": routing.normalize,
        "scale": routing.scale,
        "logits_type": TYPE_NAMES[logits.dtype],
        "bias_type": "f32" if routing.bias is None else TYPE_NAMES[routing.bias.dtype],
        "id_bytes": 0 if ids_out is None else ids_out.itemsize,
    }


def extras_of(
    routing: Routing, token_ids: Tensor | None, identities: int = 0
) -> tuple[dict[str, Any], ...]:
    """The further arguments of `route_extended`, or none for `route`."""
    if not (routing.is_extended or identities):
        return ()
    cap, scales, table = routing.logit_cap, routing.expert_scale, routing.table
    numbers = {
        "epsilon": routing.epsilon,
        "cap": cap,
        "inverse_cap": cap and 1 / cap,
        "group_maximum": routing.group_score == "maximum",
        "scale_type": "f32" if scales is None else TYPE_NAMES[scales.dtype],
        "vocabulary": 0 if table is None else len(table),
        "table_bytes": 0 if table is None else table.itemsize,
        "token_bytes": 0 if token_ids is None else token_ids.itemsize,
        "identities": identities,
    }
    return numbers, {"expert_scale": scales, "table": table, "token_ids": token_ids}


def experts_per_lane(rule: dict[str, Any]) -> int:
    return ceil_div(rule["experts"] // rule["groups"], rule["group_lanes"])


def router(chooser: Chooser, rule: dict[str, Any], extended: bool, sorts: bool = True) -> Kernel:
    in_group = rule["experts"] // rule["groups"]

    def spare(entry: KernelEntry) -> float:
        room = int(entry.attributes["experts_per_lane"]) - experts_per_lane(rule)
        return room + bool(entry.attributes["sorted"]) / 2 if room >= 0 else math.inf

    needs = {"sorted": True} if sorts else {}
    entry = chooser.choose("route_extended" if extended else "route", spare, **needs)
    if spare(entry) == math.inf:
        most = entry.attributes["experts_per_lane"] * rule["group_lanes"]
        raise ValueError(
            f"with groups={rule['groups']}, {entry.name} takes {most} experts to a group, and no "
            f"routing kernel takes {in_group}; use a power of two for groups"
        )
    return chooser.kernel(entry)


class Router:
    """Routes with no layer. It does not keep the pack alive."""

    def __init__(self, pack: Pack) -> None:
        self._bounds = pack.bounds("tokens")
        self._kernels: dict[object, Kernel] = {}

    def run(
        self,
        pack: Pack,
        logits: Tensor,
        routing: Routing,
        token_ids: Tensor | None,
        ids: Tensor,
        weights: Tensor,
    ) -> None:
        device, (tokens, experts) = arguments.device_index("logits", logits), logits.shape
        if not tokens:
            return
        check_slots(tokens, top_k := routing.top_k)
        rule, (each, chunks) = rule_of(routing, logits, ids), chunks_of(tokens)
        if routing.expert_scale is not None:
            routing = replace(routing, expert_scale=arguments.dense(routing.expert_scale))
        extras = extras_of(routing, arguments.dense(token_ids))
        held = [bounds.holds(tokens) for bounds in self._bounds]
        key = (device, top_k, experts, routing.groups, bool(extras), *held)
        if key not in self._kernels:
            chooser = Chooser(pack, device, tokens=tokens, top_k=top_k, experts=experts)
            self._kernels[key] = router(chooser, rule, bool(extras))
        sort = {"tokens": tokens, "top_k": top_k, "chunk_tokens": each, "chunks": chunks, ...: 0}
        inputs = (arguments.dense(logits), arguments.dense(routing.bias))
        self._kernels[key].launch_untraced(
            *inputs, ids, weights, None, rule, sort, PLAIN, *[NOTHING] * 3, *extras, grid=chunks
        )
