"""Estimates a GEMM variant's time from its attributes and the problem's shape.

The host never sees the routing, so it weighs a mildly uneven one against a skewed one. Only the
order of the estimates matters. Each is worked out for all ranges of token counts at once, so that a
new count costs only a look-up.
"""

import math
from bisect import bisect_left
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from cubin_loader.moe.arguments import MAX_SLOTS
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.pipelines.rates import Rates
from cubin_loader.moe.projections import Attributes, Projection, is_on_rows, is_w4a8, tile_sides

Times = NDArray[numpy.float64]  # in nanoseconds, one for each range

# Each range's last count, which stands for it: every count up to 32, and then 16 to each doubling.
RANGES = sorted(
    {
        *range(1, 33),
        *(n << shift for shift in range(MAX_SLOTS.bit_length() - 5) for n in range(17, 33)),
    }
)

_DECODING_TO_FP8 = 0.2  # what it adds to the multiplying, against decoding to 16 bits
_ON_ROWS = 0.9  # of the time to multiply, with no gathering beside it
_SPREADING = 3000  # ns that the launch of `spread` adds
_QUANTIZING = 6000  # ns that the launch of `quantize_rows` adds
# With two stages, memory idles between one step's copies and the next's. It is by a weight's bytes.
_TWO_STAGES = {1: 1.1, 2: 1.5}
_FP8_SUM = 0.12  # ns for each sum that a tile has room for: Hopper's last epilogue overlaps nothing
_SKEW = 0.15  # the spread of the experts' popularity
_QUANTILES = numpy.array([[NormalDist().inv_cdf((i + 0.5) / 8)] for i in range(8)])

# A skewed router shifts each expert's logits by a normal amount. It has these odds, once an expert
# can have more rows than the narrow tiles hold.
_SHIFT, _DEVIATIONS = 1.3, numpy.linspace(-2, 3, 11)
_ODDS_OF_SKEW = 0.25 * (numpy.array(RANGES) > 32)


class Load(NamedTuple):
    slots: Times  # that go to this rank's experts
    experts: Times  # that get any rows
    rows: Times  # [kinds, ranges]: row counts for one of those
    odds: Times  # of each of those counts


def range_of(tokens: int) -> int:
    return bisect_left(RANGES, tokens)


def expected_load(share: float, local_experts: int) -> Load:
    """`share` is the chance that a token chooses a given expert."""
    tokens = numpy.array(RANGES, float)
    chosen = 1 - (1 - share) ** tokens
    mean = tokens * share / chosen
    spread = numpy.sqrt((mean - 1) * (1 - share) + (_SKEW * mean) ** 2)
    slots, experts = numpy.maximum(1, [tokens * share * local_experts, local_experts * chosen])
    rows = numpy.clip(mean + spread * _QUANTILES, 1, tokens)
    return Load(slots, experts, rows, numpy.full_like(rows, 1 / len(rows)))


def skewed_load(share: float, local_experts: int) -> Load:
    """The same slots, with a few experts that get most of them, and many that get none."""
    tokens, normal = numpy.array(RANGES, float), NormalDist()
    kinds = numpy.exp(-(_DEVIATIONS**2) / 2)
    kinds /= kinds.sum()
    middle = normal.inv_cdf(min(share, 0.999)) * math.hypot(1, _SHIFT)
    shares = numpy.array([normal.cdf(middle + _SHIFT * z) for z in _DEVIATIONS])
    shares = numpy.clip(shares * share / (shares @ kinds), 1e-9, 1)[:, None]
    chosen = 1 - (1 - shares) ** tokens
    mean = tokens * shares / chosen
    spread = numpy.sqrt(numpy.maximum(mean - 1, 0) * (1 - shares))
    rows = numpy.clip(numpy.concatenate([mean - spread, mean + spread]), 1, tokens)
    odds = numpy.tile(kinds[:, None] * chosen / 2, (2, 1))
    slots, experts = numpy.maximum(1, [tokens * share * local_experts, local_experts * odds.sum(0)])
    return Load(slots, experts, rows, odds / odds.sum(0))


def likely_loads(share: float, local_experts: int, side: Projection) -> list[tuple[Any, Load]]:
    """Each with its odds.

    A wide tile costs little where rows are few, and a narrow one much where they are many. That
    does not hold for weights that are decoded, whose wide tiles have fewer warps to do it.
    """
    even = expected_load(share, local_experts)
    if side.decoding:
        return [(1, even)]
    return [(1 - _ODDS_OF_SKEW, even), (_ODDS_OF_SKEW, skewed_load(share, local_experts))]


def expert_bytes(side: Projection) -> float:
    return (side.channels << side.gated) * side.depth * side.weight_bytes


def tiled(attributes: Attributes, side: Projection, load: Load, sms: int, rates: Rates) -> Times:
    """For a GEMM that walks a table of tiles."""
    block_tokens, block_rows = tile_sides(attributes)
    columns = load.experts * math.ceil((side.channels << side.gated) / block_rows)
    tiles = numpy.ceil(load.rows / block_tokens)
    blocks = columns * (load.odds * tiles).sum(0)
    sharing = numpy.minimum(attributes["blocks_per_sm"], numpy.ceil(blocks / sms))
    each = _tile_time(attributes, side, load.rows, tiles, sharing, rates)
    busy = columns * (load.odds * tiles * each).sum(0)
    # With few blocks some SMs idle, and with more the last wave is on average half empty.
    on_chip = busy / blocks * numpy.maximum(1, blocks / sms + sharing / 2)
    written = (load.odds * load.rows).sum(0) * side.channels * 2
    piece = attributes["tile_k"] * side.weight_bytes if side.in_pieces else math.inf
    moved = expert_bytes(side) * (1 + rates.short_rows / piece) + written
    memory = load.experts * moved / (rates.memory * sms)
    memory *= _TWO_STAGES[math.ceil(side.weight_bytes)] if attributes["stages"] == 2 else 1
    w4a8 = is_w4a8(attributes)
    narrow = attributes["gemm"] == 1 and block_rows >> side.gated < FP8_GROUP and not w4a8
    times: Times = (
        (_join(rates, memory, on_chip) + busy / blocks / rates.tail)
        * (rates.cluster if attributes["cluster_blocks"] > 1 else 1)
        * (rates.requantize if narrow and attributes["fp8_tokens"] else 1)
    )
    if w4a8:  # a kernel before it reads two bytes of each input, and writes one
        rows = numpy.array(RANGES) if attributes["gemm"] == 1 else load.slots
        times += rows * side.depth * 3 / (rates.memory * sms) + _QUANTIZING
    elif attributes["fp8_tokens"] and attributes["family"] == "hopper":
        times += block_tokens * block_rows * _FP8_SUM
    return times


def routed(attributes: Attributes, side: Projection, load: Load, sms: int, rates: Rates) -> Times:
    """The same, for tokens that do not lie in the order of their rows."""
    times = tiled(attributes, side, load, sms, rates)
    if is_on_rows(attributes):  # each is written once for each slot, and not just once
        copies = numpy.maximum(load.slots - RANGES, 0)
        times += copies * side.depth / (rates.memory * sms) + _SPREADING
    return times


def _tile_time(
    attributes: Attributes,
    side: Projection,
    rows: Times,
    count: Times,
    sharing: Times,
    rates: Rates,
) -> Any:
    """For one of the `count` tiles of an expert with these rows, on an SM with `sharing` blocks."""
    (block_tokens, block_rows), step = tile_sides(attributes), attributes["token_step"]
    depth = math.ceil(side.depth / attributes["tile_k"]) * attributes["tile_k"]
    fp8, transposed = attributes["fp8_tokens"], attributes["transpose_mma_output"]
    # One warpgroup's tokens take nearly as long as both's, unless the tile is transposed.
    tokens = numpy.ceil(rows / step) * step / count if transposed else block_tokens
    # Of an expert's tiles, all but one in `count` have a partner that loads half of their weights.
    own = 1 - (1 - 1 / count) / 2 if attributes["cluster_blocks"] > 1 else 1
    loaded = block_rows * own * side.weight_bytes + rows / count * (1 if fp8 else 2)
    fp8_rate = rates.multiply_fp8_transposed if transposed else rates.multiply_fp8
    multiplying = block_rows * tokens / (fp8_rate if fp8 else rates.multiply)
    multiplying *= _ON_ROWS if is_on_rows(attributes) else 1
    decode_rate = numpy.minimum(
        attributes["warpgroups"] * sharing * rates.decode, rates.decode_most
    )
    decoding = block_rows * side.decoding / decode_rate
    if is_w4a8(attributes):  # decoding takes turns with the scaling, and is not hidden
        multiplying = block_rows * tokens / rates.multiply_fp8 + decoding * _DECODING_TO_FP8
    storing = rates.tile + (block_rows >> side.gated) * tokens * 2 / rates.store
    stepping = rates.step * depth / attributes["tile_k"]
    working = depth * _join(rates, loaded / rates.l2, multiplying, decoding)
    return working + (stepping + storing) / sharing


def _join(rates: Rates, *times: Any) -> Any:
    return sum(time**rates.overlap for time in times) ** (1 / rates.overlap)
