"""The routing kernel's arguments, within a layer or alone."""

import math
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
_PLAIN = {"plain": True, ...: 0}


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


def router(chooser: Chooser, rule: dict[str, Any]) -> Kernel:
    in_group = rule["experts"] // rule["groups"]

    def spare(entry: KernelEntry) -> float:
        room = int(entry.attributes["experts_per_lane"]) - ceil_div(in_group, rule["group_lanes"])
        return room if room >= 0 else math.inf

    entry = chooser.choose("route", spare)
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
        self, pack: Pack, logits: Tensor, routing: Routing, ids: Tensor, weights: Tensor
    ) -> None:
        device, (tokens, experts) = arguments.device_index("logits", logits), logits.shape
        if not tokens:
            return
        check_slots(tokens, top_k := routing.top_k)
        rule, (each, chunks) = rule_of(routing, logits, ids), chunks_of(tokens)
        key = (device, top_k, experts, routing.groups, *[b.holds(tokens) for b in self._bounds])
        if key not in self._kernels:
            chooser = Chooser(pack, device, tokens=tokens, top_k=top_k, experts=experts)
            self._kernels[key] = router(chooser, rule)
        sort = {"tokens": tokens, "top_k": top_k, "chunk_tokens": each, "chunks": chunks, ...: 0}
        inputs = (arguments.dense(logits), arguments.dense(routing.bias))
        self._kernels[key].launch_untraced(
            *inputs, ids, weights, None, rule, sort, _PLAIN, NOTHING, NOTHING, NOTHING, grid=chunks
        )
