"""How fast a GPU does each part of a GEMM.

rates.json holds fits, each of one family of kernels on one card. benchmarks/cards.py makes them.
Another card takes the nearest, scaled by its own clock, bandwidth and SMs.
"""

from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cubin_loader import Gpu

FILE = Path(__file__).with_name("rates.json")

# The multiply-adds of 16-bit numbers, with FP32 sums, that one SM can do in a cycle. FP8 has twice
# as many, and a GeForce half. Only the cards that are narrower than the fits are here.
_TENSOR_WIDTHS = {"8.0": 1024, "8.6": 512, "8.7": 1024, "8.9": 512, "12.0": 512, "12.1": 512}


class Card(msgspec.Struct, frozen=True):
    name: str
    capability: str
    sms: int
    clock: float  # GHz
    bandwidth: float  # bytes per ns
    l2_bytes: int


class Rates(msgspec.Struct, frozen=True):
    memory: float  # bytes per ns from memory, for each SM of the GPU
    l2: float  # bytes per ns into one SM
    multiply: float  # multiply-adds per ns in one SM
    multiply_fp8: float  # the same, with the scaling of each 128 of K
    multiply_fp8_transposed: float  # where each value needs a scale of its own
    decode: float  # 4-bit weights per ns in one warpgroup
    decode_most: float  # and in one SM
    requantize: float  # for a GEMM1 whose blocks must share a group of FP8 results
    store: float  # bytes per ns out of one SM
    tile: float  # ns to start a tile
    step: float  # ns for a step along K
    short_rows: float  # bytes' worth of time that memory loses on each piece of a row
    tail: float  # a tile's time over this, at the end, overlaps nothing
    cluster: float  # for two blocks that must keep in step
    overlap: float  # the norm that joins times which overlap, though never perfectly
    direct: float  # for kernels whose warps find their own way through memory
    sort_and_combine: float  # ns that those kernels save


_BY_CLOCK = ("l2", "decode", "decode_most", "store")
_DURATIONS = ("tile", "step", "sort_and_combine")
_ON_TENSOR_CORES = {"multiply": 1, "multiply_fp8": 2, "multiply_fp8_transposed": 2}


class Fit(msgspec.Struct, frozen=True):
    family: str
    card: Card
    rates: Rates


@cache
def fits() -> list[Fit]:
    return msgspec.json.decode(FILE.read_bytes(), type=list[Fit])


def card_of(gpu: Gpu) -> Card:
    """What a stand-in or a driver leaves unsaid is as in the first fit."""
    usual = fits()[0].card
    sms = gpu.multiprocessors or usual.sms
    clock = gpu.clock / 1e9 if gpu.clock else usual.clock
    bandwidth = gpu.bandwidth / 1e9 if gpu.bandwidth else usual.bandwidth * (sms / usual.sms)
    l2_bytes = gpu.l2_bytes or usual.l2_bytes
    return Card(gpu.name, str(gpu.capability), sms, clock, bandwidth, l2_bytes)


def fit_family(family: str, card: Card) -> str:
    """The direct kernels have no fit of their own, but share that of their rivals."""
    return "hopper" if card.capability == "9.0" and family != "portable" else "portable"


@cache
def rates_of(family: str, card: Card) -> Rates:
    def nearness(fit: Fit) -> tuple[bool, ...]:
        same_kind = fit.card.capability == card.capability
        return fit.family == fit_family(family, card), fit.card.name == card.name, same_kind

    fit = max(fits(), key=nearness)
    known, speed = msgspec.structs.asdict(fit.rates), card.clock / fit.card.clock
    changes = {name: known[name] * speed for name in (*_BY_CLOCK, *_ON_TENSOR_CORES)}
    changes |= {name: known[name] / speed for name in _DURATIONS}
    if card.name != fit.card.name and (width := _TENSOR_WIDTHS.get(card.capability)):
        peak = width * card.clock / (2 if "GeForce" in card.name else 1)
        changes |= {name: min(changes[name], peak * n) for name, n in _ON_TENSOR_CORES.items()}
    share = card.bandwidth / fit.card.bandwidth * (fit.card.sms / card.sms)
    return replace(fit.rates, memory=fit.rates.memory * share, **changes)
