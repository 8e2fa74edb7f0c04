"""Estimates a GEMM variant's time from its attributes and the problem's shape.

The host never sees the routing, so it assumes a mildly uneven one. The rates are fitted to an H100
with benchmarks/yardstick/variants.py. Only the order of the estimates matters.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

from cubin_loader.moe.operands import Projection, tile_sides
from cubin_loader.moe.workspace import FP8_GROUP


class Rates(NamedTuple):
    memory: float = 23.5  # bytes per ns from memory, for each SM of the GPU
    l2: float = 50.0  # bytes per ns into one SM
    multiply: float = 3600.0  # multiply-adds per ns in one SM
    multiply_fp8: float = 6300.0  # the same, with the scaling of each 128 of K
    multiply_fp8_transposed: float = 3100.0  # where each value needs a scale of its own
    decode: float = 34.0  # 4-bit weights per ns in one warpgroup
    decode_most: float = 55.0  # and in one SM
    requantize: float = 1.21  # for a GEMM1 whose blocks must share a group of FP8 results
    store: float = 28.0  # bytes per ns out of one SM
    tile: float = 650.0  # ns to start a tile
    step: float = 33.0  # ns for a step along K
    short_rows: float = 5.0  # bytes' worth of time that memory loses on each piece of a row
    tail: float = 50.0  # a tile's time over this, at the end, overlaps nothing
    cluster: float = 1.04  # for two blocks that must keep in step
    overlap: float = 4.2  # the norm that joins times which overlap, though never perfectly
    direct: float = 1.09  # for kernels whose warps find their own way through memory
    sort_and_combine: float = 6000.0  # ns that those kernels save


H100 = Rates()

_SKEW = 0.15  # the spread of the experts' popularity
_REPEATS = 2  # tokens are taken to share an expert this much more often than even routing has it
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 8) for i in range(8)]


class Load(NamedTuple):
    slots: float  # that go to this rank's experts
    experts: float  # that get any rows
    rows: list[float]  # equally likely row counts for one of those


def expected_load(tokens: int, share: float, local_experts: int) -> Load:
    """`share` is the chance that a token chooses a given expert."""
    chosen = 1 - (1 - share) ** tokens
    mean = tokens * share / chosen
    spread = math.sqrt((mean - 1) * (1 - share) + (_SKEW * mean) ** 2)
    rows = [min(tokens, max(1.0, mean + spread * z)) for z in _QUANTILES]
    return Load(max(1.0, tokens * share * local_experts), max(1.0, local_experts * chosen), rows)


def estimate(
    attributes: Any, projection: Projection, load: Load, sms: int, rates: Rates = H100
) -> float:
    """In nanoseconds."""
    weight_rows = projection.channels << projection.gated
    expert_bytes = weight_rows * projection.depth * projection.weight_bytes
    if not attributes["sorted"]:  # it reads an expert once for each of its rows
        reads = load.experts + (load.slots - load.experts) * _REPEATS
        return reads * expert_bytes / (rates.memory * sms) * rates.direct

    block_rows = tile_sides(attributes)[1]
    columns = load.experts * math.ceil(weight_rows / block_rows) / len(load.rows)
    tiles = [_tile_count(attributes, rows) for rows in load.rows]
    blocks = columns * sum(tiles)
    sharing = min(attributes["blocks_per_sm"], math.ceil(blocks / sms))
    busy = columns * sum(
        count * _tile_time(attributes, projection, rows, sharing, rates)
        for count, rows in zip(tiles, load.rows, strict=True)
    )
    # With few blocks some SMs idle, and with more the last wave is on average half empty.
    on_chip = busy / blocks * max(1.0, blocks / sms + sharing / 2)
    written = sum(load.rows) / len(load.rows) * projection.channels * 2
    piece = math.inf if "packing" in attributes else attributes["tile_k"] * projection.weight_bytes
    moved = expert_bytes * (1 + rates.short_rows / piece) + written
    memory = load.experts * moved / (rates.memory * sms)
    narrow = attributes["gemm"] == 1 and block_rows >> projection.gated < FP8_GROUP
    return (
        (_join(rates, memory, on_chip) + busy / blocks / rates.tail)
        * (rates.cluster if attributes["cluster_blocks"] > 1 else 1)
        * (rates.requantize if narrow and attributes["fp8_tokens"] else 1)
    )


def _tile_count(attributes: Any, rows: float) -> int:
    return math.ceil(rows / int(tile_sides(attributes)[0]))


def _tile_time(
    attributes: Any, projection: Projection, rows: float, sharing: int, rates: Rates
) -> float:
    """For one tile of an expert with these rows, on an SM that holds `sharing` blocks."""
    block_tokens, block_rows = tile_sides(attributes)
    count, step = _tile_count(attributes, rows), attributes["token_step"]
    depth = math.ceil(projection.depth / attributes["tile_k"]) * attributes["tile_k"]
    fp8, transposed = attributes["fp8_tokens"], attributes["transpose_mma_output"]
    # One warpgroup's tokens take nearly as long as both's, unless the tile is transposed.
    tokens = math.ceil(rows / step) * step / count if transposed else block_tokens
    # Of an expert's tiles, all but one in `count` have a partner that loads half of their weights.
    own = 1 - (1 - 1 / count) / 2 if attributes["cluster_blocks"] > 1 else 1
    loaded = block_rows * own * projection.weight_bytes + rows / count * (1 if fp8 else 2)
    fp8_rate = rates.multiply_fp8_transposed if transposed else rates.multiply_fp8
    multiplying = block_rows * tokens / (fp8_rate if fp8 else rates.multiply)
    decoders = attributes["warpgroups"] * sharing
    decode_rate = min(decoders * rates.decode, rates.decode_most)
    decoding = block_rows / decode_rate if "packing" in attributes else 0
    storing = rates.tile + (block_rows >> projection.gated) * tokens * 2 / rates.store
    stepping = rates.step * depth / attributes["tile_k"]
    working = depth * _join(rates, loaded / rates.l2, multiplying, decoding)
    return float(working + (stepping + storing) / sharing)


def _join(rates: Rates, *times: float) -> float:
    return float(sum(time**rates.overlap for time in times) ** (1 / rates.overlap))
