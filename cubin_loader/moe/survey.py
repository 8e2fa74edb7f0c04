"""Times the GEMMs on a fixed set of layers, for a record of this card."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Literal, NamedTuple

import msgspec

from cubin_loader import Pack
from cubin_loader.moe.autotune import Tactic, Tactics, measure
from cubin_loader.moe.pipelines.rates import Card
from cubin_loader.moe.testing.samples import random_experts
from kernel_manifest.schema import Attribute


class Shape(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    top_k: int


# Qwen3-30B, half of DeepSeek-V3's experts on one of 8 ranks, and half of Mixtral's. Each has under
# 1.5 GB of weights, so that a small card holds it.
SHAPES = (Shape(128, 2048, 768, 8), Shape(128, 7168, 256, 8), Shape(4, 4096, 14336, 2))
SCHEMES = (None, "fp8_block", "int4", "nvfp4")
TOKENS = (1, 4, 16, 128, 1024, 4096)

Attributes = dict[str, Attribute]


class Case(msgspec.Struct, frozen=True):
    shape: Shape
    scheme: str | None
    tokens: int
    chosen: str  # the layer's own choice of `times`
    times: dict[str, float]  # microseconds of the whole layer, by the names of its two GEMMs


class Survey(msgspec.Struct):
    schema_version: Literal[1]
    pack: str
    card: Card
    driver: str
    passed: list[str]  # the cubins' hashes
    failed: dict[str, str]  # by hash, the kernel's name and its fault
    kernels: dict[str, Attributes] = {}  # so that the times can be fitted without this pack
    cases: list[Case] = []


def add_timings(survey: Survey, pack: Pack) -> Iterator[Case]:
    """Yields each case as it is added."""
    entries = {entry.name: entry for entry in pack.manifest.kernels}
    families = {name: entry.attributes.get("family") for name, entry in entries.items()}
    for shape, scheme in product(SHAPES, SCHEMES):
        experts = random_experts(*shape[:3], scheme=scheme)
        known = Tactics(experts, max(TOKENS), shape.top_k, pack)
        for tokens in TOKENS:
            usual = known.planned(tokens)
            rivals = [t for group in known.groups(tokens) for t in _varied(group, usual, families)]
            times = measure(experts, tokens, shape.top_k, pack, rivals := [*{usual, *rivals}])
            for name in {name for tactic in rivals for name in tactic}:
                survey.kernels[name] = known.planner().request.attributes_here(entries[name])
            named = {" ".join(t): round(us, 1) for t, us in sorted(zip(rivals, times, strict=True))}
            survey.cases.append(Case(shape, scheme, tokens, " ".join(usual), named))
            yield survey.cases[-1]


def _varied(group: list[Tactic], usual: Tactic, families: Mapping[str, object]) -> Iterator[Tactic]:
    """In each family, every kernel with one partner. The two GEMMs hardly affect each other."""
    pairs = [pair for pair in group if len({families[name] for name in pair}) == 1]
    seen: set[str] = set()
    for shared in (2, 1, 0):  # the usual pair, then those that share a kernel with it, and the rest
        for pair in pairs:
            if len({*pair} & {*usual}) == shared and not seen.issuperset(pair):
                seen.update(pair)
                yield pair
