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
    """vLLM's loader can cut in either way. gpt-oss's own goes by the width, if quantized."""
    config, group = layer.moe_config, math.lcm(*(side or 1 for side in scheme.block))
    even, step = config.intermediate_size_per_partition, math.lcm(group, size_step(scheme))
    width = ceil_div(even, step) * step
    usual = type(layer).weight_loader is RoutedExperts.weight_loader
    if width == even or (usual and (config.tp_size == 1 or even % group == 0)):
        return Shard(width, even)
    if config.intermediate_size % group or (config.has_bias if usual else scheme.format is None):
        raise ValueError(f"vLLM's loader cannot pad a rank's {even} channels to {width}")
    return Shard(width, min(max(config.intermediate_size - config.tp_rank * width, 0), width), True)
