"""Merges a record from `cubin-loader survey` into the checkout.

Its checks go to the pack's qualified record. The cost model's rates are fitted to its times, for
each family of kernels, and are kept where they choose better than the present ones.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import msgspec
import numpy
from numpy.typing import NDArray

from cubin_loader import Gpu, open_pack, qualify
from cubin_loader.moe.pipelines import choice, cost, rates
from cubin_loader.moe.pipelines.rates import Fit, Rates
from cubin_loader.moe.projections import Projection, projection
from cubin_loader.moe.survey import Case, Shape, Survey
from cubin_loader.moe.testing.samples import random_experts
from kernel_manifest import documents
from kernel_manifest.source_layout import qualified_file

Vector = NDArray[numpy.float64]

ARTIFACTS = Path(__file__).parents[1] / "artifacts"
PULL = 0.1  # towards the present rates, which holds those that the times say nothing of
CLOSE = 1.5  # a pair that is this much slower than the best counts for little
# Of an error that all a case's pairs share. It changes no choice, but keeps the rates physical.
FORGIVEN = 0.5
WORTHWHILE = 0.995  # of the time that the present rates' choices take
ROUTING_US = 8.0
STEPS = 12


@cache
def sides(shape: Shape, scheme: str | None) -> list[Projection]:
    experts = random_experts(1, shape.hidden, shape.intermediate, device="meta", scheme=scheme)
    return [projection(experts, name) for name in ("gate_up", "down")]


@cache
def load_of(shape: Shape, tokens: int) -> cost.Load:
    load, at = cost.expected_load(shape.top_k / shape.experts, shape.experts), cost.range_of(tokens)
    return cost.Load(*(part[..., at : at + 1] for part in load))


def estimates(survey: Survey, case: Case, guess: Rates) -> Vector:
    """In microseconds, for each of the case's pairs."""

    @cache
    def gemm(name: str, side: Projection) -> float:
        attributes, load = survey.kernels[name], load_of(case.shape, case.tokens)
        estimate = choice.pipeline_with(attributes).estimate
        return estimate(attributes, side, load, survey.card.sms, guess)[0]

    pairs = [pair.split() for pair in case.times]
    gemms = numpy.array([sum(map(gemm, pair, sides(case.shape, case.scheme))) for pair in pairs])
    others = numpy.array(
        [choice.pipeline_with(survey.kernels[a]).overhead(guess) for a, _ in pairs]
    )
    return (gemms + others - others.min()) / 1e3  # only what sets the pipelines apart is fitted


def outside_gemms(survey: Survey, case: Case) -> float:
    """The microseconds to route, to read the experts' rows, and to write their sums."""
    moved = case.tokens * (case.shape.top_k + 1) * case.shape.hidden * 2
    return ROUTING_US + moved / survey.card.bandwidth / 1e3


def measured(case: Case) -> Vector:
    return numpy.array(list(case.times.values()))


def cases_of(survey: Survey, family: str) -> list[Case]:
    """With only the pairs that the family's rates decide among."""

    def belongs(name: str) -> bool:
        return rates.fit_family(str(survey.kernels[name]["family"]), survey.card) == family

    kept = []
    for case in survey.cases:
        times = {pair: us for pair, us in case.times.items() if all(map(belongs, pair.split()))}
        kept += [msgspec.structs.replace(case, times=times)] * (len(times) > 1)
    return kept


def loss(survey: Survey, cases: list[Case], guess: Rates) -> float:
    """The time of the pairs that these rates choose, over that of the fastest."""
    chosen = (measured(c)[estimates(survey, c, guess).argmin()] / measured(c).min() for c in cases)
    return geometric_mean(chosen)


def fit(survey: Survey, cases: list[Case], start: Rates) -> Rates:
    def scaled(logs: Vector) -> Rates:
        return Rates(*(numpy.array(msgspec.structs.astuple(start)) * numpy.exp(logs)).tolist())

    def errors(logs: Vector) -> Vector:
        parts, guess = [PULL * logs], scaled(logs)
        for case in cases:
            times = measured(case)
            gaps = times - estimates(survey, case, guess) - outside_gemms(survey, case)
            weights = numpy.minimum(1, CLOSE * times.min() / times) ** 2 / times
            parts.append((gaps - FORGIVEN * numpy.average(gaps, weights=weights**2)) * weights)
        return numpy.concatenate(parts)

    found = scaled(least_squares(errors, len(Rates.__struct_fields__)))
    return Rates(*(float(f"{value:.4g}") for value in msgspec.structs.astuple(found)))


def least_squares(errors: Callable[[Vector], Vector], size: int) -> Vector:
    """Gauss-Newton from zero, with steps short enough to keep the estimates finite."""
    point, nudge = numpy.zeros(size), 1e-3
    for _ in range(STEPS):
        here = errors(point)
        slopes = numpy.array([errors(point + axis) - here for axis in numpy.eye(size) * nudge])
        step = numpy.linalg.lstsq(slopes.T / nudge, -here, rcond=None)[0]
        step /= max(1, 2 * abs(step).max())
        tried = [point + step * share for share in (1, 0.5, 0.2, 0)]
        point = min(tried, key=lambda each: numpy.linalg.norm(errors(each)))
    return point


def merge_rates(survey: Survey, file: Path) -> None:
    fits = {(each.family, each.card.name): each for each in rates.fits()}
    for family in ("hopper", "portable"):
        if not (cases := cases_of(survey, family)):
            continue
        present = rates.rates_of(family, survey.card)
        fitted = fit(survey, cases, present)
        before, after = loss(survey, cases, present), loss(survey, cases, fitted)
        if better := after < WORTHWHILE * before:
            fits[family, survey.card.name] = Fit(family, survey.card, fitted)
        verdict = "kept" if better else "dropped"
        print(f"{family}: {before:.3f}x the fastest's time, and {after:.3f}x by the fit; {verdict}")
    file.write_bytes(msgspec.json.format(msgspec.json.encode(list(fits.values()))) + b"\n")


def merge_checks(survey: Survey, folder: Path) -> None:
    faults = dict.fromkeys(survey.passed) | survey.failed
    kernels = open_pack(folder / f"{survey.pack}.json").manifest.kernels
    results = [(kernel, faults[kernel.sha256]) for kernel in kernels if kernel.sha256 in faults]
    gpu = Gpu(survey.card.capability, survey.driver, name=survey.card.name)
    if results:
        qualify.update_record(folder / qualified_file(survey.pack), gpu, results)
    print(f"{len(results)} of the {len(faults)} cubins that it checked are in {survey.pack} now")
    for fault in survey.failed.values():
        print(f"failed: {fault!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    path = parser.parse_args().record
    try:
        survey = msgspec.json.decode(documents.read_file(path, "record"), type=Survey)
    except msgspec.DecodeError as error:
        parser.error(f"{path} is not from `cubin-loader survey`: {error}")
    merge_checks(survey, ARTIFACTS)
    merge_rates(survey, rates.FILE)


if __name__ == "__main__":
    main()
