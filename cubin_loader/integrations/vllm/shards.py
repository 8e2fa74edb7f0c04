"""Which of an expert's channels a tensor-parallel rank gets, and how they are padded."""

import math
from typing import Any, NamedTuple

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.checkpoint.shares import size_step


class Shard(NamedTuple):
    width: int  # the same on every rank
    real: int  # of those channels; the rest are padding
    by_width: bool = False  # the ranks are filled one after the other, and not evenly


def shard_of(layer: Any, scheme: Scheme) -> Shard:
    """vLLM's loader can cut in either way. gpt-oss's own goes by the width."""
    config, group = layer.moe_config, math.lcm(*(side or 1 for side in scheme.block))
    even, step = config.intermediate_size_per_partition, math.lcm(group, size_step(scheme))
    width, usual = ceil_div(even, step) * step, _has_the_usual_loader(layer)
    if config.tp_size == 1 or even % group == 0:
        return Shard(width if usual else even, even)
    if config.intermediate_size % group or (usual and config.has_bias):
        raise ValueError(f"vLLM cannot cut its {scheme} for {config.tp_size} ranks")
    return Shard(width, min(max(config.intermediate_size - config.tp_rank * width, 0), width), True)


def _has_the_usual_loader(layer: Any) -> bool:
    return type(layer).weight_loader is RoutedExperts.weight_loader
