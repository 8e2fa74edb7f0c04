"""Chooses among a manifest's kernels, and says why each of the others lost."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, filterfalse
from typing import Literal, NamedTuple

from kernel_manifest import quirks
from kernel_manifest.errors import NoCubinError, NoKernelError, OldDriverError
from kernel_manifest.schema import Attribute, KernelEntry, Manifest, QuirkRule
from kernel_manifest.targets import (
    Gpu,
    Version,
    describe_driver,
    oldest_driver,
    parse_cuda_version,
    parse_target,
)

Cause = Literal["attribute", "target", "shared_memory", "driver", "shape", "quirk", "last_resort"]
_REASONS_SHOWN = 8
_PTX_CHOSEN = "PTX, as the last resort: no cubin fits, so the driver compiles it when it is loaded"


class Rejection(NamedTuple):
    kernel: KernelEntry
    cause: Cause
    reason: str


@dataclass(frozen=True)
class Explanation:
    """Every kernel of one op: those that fit, best first, and those that do not."""

    pack: str
    op: str
    gpu: Gpu
    query: Mapping[str, Attribute]
    eligible: Sequence[KernelEntry]
    _rejections: Iterable[Rejection]
    tuned: bool = False  # whether tuning put the first one there

    @cached_property
    def rejected(self) -> list[Rejection]:
        """Worked out when first asked for, since a choice does not need the reasons."""
        return list(self._rejections)

    @property
    def heading(self) -> str:
        query = ", ".join(f"{key}={value}" for key, value in self.query.items())
        return f"{self.pack}{f' {self.op}({query})' if self.op else ''} on {self.gpu}"

    def verdicts(self) -> list[tuple[KernelEntry, str, str]]:
        """For each kernel: chosen, outranked or the cause of its rejection, and the reason."""
        rows: list[tuple[KernelEntry, str, str]] = [
            (
                k,
                "chosen",
                _PTX_CHOSEN if parse_target(k.target).is_ptx else "by tuning" * self.tuned,
            )
            for k in self.eligible[:1]
        ]
        tuned = self.tuned and "slower when tuned"
        rows += [(k, "outranked", tuned or _outranked(k, rows[0][0])) for k in self.eligible[1:]]
        return [*rows, *self.rejected]

    def __str__(self) -> str:
        rows = (f"  {verdict:13} {k.name}  {why}".rstrip() for k, verdict, why in self.verdicts())
        return "\n".join([self.heading, *rows])

    def require(self) -> Sequence[KernelEntry]:
        """The kernels that fit. If there are none, raises the error that says why."""
        if self.eligible:
            return self.eligible
        wanted = [r for r in self.rejected if r.cause != "attribute"]
        native = [r for r in wanted if r.cause != "target"]
        if wanted and not native:
            targets = ", ".join(sorted({r.kernel.target for r in wanted}))
            raise NoCubinError(
                f"no cubin for this GPU: {self.heading} is built only for {targets}. "
                "Use a newer pack, or add this GPU's target to its pack.toml and build it"
            )
        old = [_driver_for(r.kernel) for r in native if r.cause == "driver"]
        if old and all(r.cause in ("driver", "shared_memory") for r in native):
            raise OldDriverError(
                f"the driver is too old: {self.heading} needs a driver for "
                f"{describe_driver(min(old))} or newer. Upgrade the NVIDIA "
                "driver, or build the pack with an older toolkit"
            )
        closest = native or self.rejected
        lines = [f"  {r.kernel.name}: {r.reason}" for r in closest[:_REASONS_SHOWN]]
        if len(closest) > _REASONS_SHOWN:
            lines.append(f"  and {len(closest) - _REASONS_SHOWN} more; `explain` lists them all")
        if any(r.cause == "quirk" for r in closest):
            lines.append("To accept a quirk, open the pack with allow_quirks=[its id].")
        raise NoKernelError("\n".join([f"no kernel fits {self.heading}:", *lines]))


class Selector:
    """A manifest with the quirk rules that are in force."""

    def __init__(
        self, manifest: Manifest, rules: Iterable[QuirkRule] = (), allow: Collection[str] = ()
    ) -> None:
        self.manifest = manifest
        self.rules = [rule for rule in (*manifest.quirks, *rules) if rule.id not in allow]
        self.ops: dict[str, list[KernelEntry]] = defaultdict(list)
        for kernel in manifest.kernels:
            self.ops[kernel.op].append(kernel)

    def explain(self, op: str, gpu: Gpu, query: Mapping[str, Attribute]) -> Explanation:
        """A key of `query` is an attribute if the op has one of that name, or else a dimension."""
        if op not in self.ops:
            ops = ", ".join(sorted(self.ops))
            raise NoKernelError(f"{self.manifest.label} has no op {op!r}; it has: {ops}")
        kernels = self.ops[op]
        shape = {key: value for key, value in query.items() if type(value) is int}
        attributes, wanted = set[str]().union(*(kernel.attributes for kernel in kernels)), {}
        for key, value in query.items():
            if key in attributes or key in quirks.ENTRY_KEYS:
                wanted[key] = value
            elif key not in shape:
                known = ", ".join(sorted(attributes))
                raise NoKernelError(
                    f"{key}={value!r} is neither an integer dimension nor an attribute of {op}, "
                    f"whose attributes are: {known or 'none'}"
                )
        rules = [r for r in self.rules if quirks.applies(r.when, self.manifest.name, gpu, shape)]

        def reject(kernel: KernelEntry) -> Rejection | None:
            return (
                _by_attribute(kernel, wanted)
                or by_machine(kernel, gpu)
                or _by_shape(kernel, shape)
                or _by_quirk(kernel, rules)
            )

        likely = kernels
        for key in attributes.intersection(wanted):
            likely = [kernel for kernel in likely if kernel.attributes.get(key) == wanted[key]]
        eligible = sorted(filterfalse(reject, likely), key=_rank, reverse=True)
        rejected: Iterable[Rejection] = filter(None, map(reject, kernels))
        if cubins := [k for k in eligible if not parse_target(k.target).is_ptx]:
            ptx = (k for k in eligible if parse_target(k.target).is_ptx)
            spare = (Rejection(k, "last_resort", "is PTX, and a cubin fits") for k in ptx)
            eligible, rejected = cubins, chain(spare, rejected)
        return Explanation(self.manifest.label, op, gpu, dict(query), eligible, rejected)


def require_any(manifest: Manifest, gpu: Gpu) -> None:
    """Raises the error that says why, if this GPU can load nothing in the pack."""
    if all(by_machine(kernel, gpu) for kernel in manifest.kernels):
        rejected = filter(None, (by_machine(kernel, gpu) for kernel in manifest.kernels))
        Explanation(manifest.label, "", gpu, {}, [], rejected).require()


def loadable(manifest: Manifest, gpus: Iterable[Gpu]) -> list[KernelEntry]:
    """Everything that these GPUs can ever select, at any shape and with any quirk allowed."""
    machines = list(gpus)
    return [k for k in manifest.kernels if any(not by_machine(k, gpu) for gpu in machines)]


def missing_ops(manifest: Manifest, gpu: Gpu) -> list[str]:
    """The ops with no kernel that this GPU can load."""
    covered = {kernel.op for kernel in loadable(manifest, [gpu])}
    return sorted({kernel.op for kernel in manifest.kernels} - covered)


def by_machine(kernel: KernelEntry, gpu: Gpu) -> Rejection | None:
    if not parse_target(kernel.target).runs_on(gpu.capability):
        return Rejection(kernel, "target", f"{kernel.target} does not run on {gpu.capability}")
    shared = kernel.launch.shared_bytes + kernel.launch.static_shared_bytes
    if gpu.shared_bytes is not None and shared > gpu.shared_bytes:
        reason = f"needs {shared} bytes of shared memory, and the GPU has {gpu.shared_bytes}"
        return Rejection(kernel, "shared_memory", reason)
    if gpu.driver is not None and gpu.driver < (oldest := _driver_for(kernel)):
        return Rejection(kernel, "driver", f"needs a driver for {describe_driver(oldest)}")
    return None


def _driver_for(kernel: KernelEntry) -> Version:
    return oldest_driver(kernel.toolkit, parse_target(kernel.target).is_ptx)


def _by_attribute(kernel: KernelEntry, wanted: Mapping[str, Attribute]) -> Rejection | None:
    for key, value in wanted.items():
        if not quirks.same(actual := quirks.value_of(kernel, key), value):
            return Rejection(kernel, "attribute", f"{key} is {actual!r}, not {value!r}")
    return None


def _by_shape(kernel: KernelEntry, shape: Mapping[str, int]) -> Rejection | None:
    for key, bounds in kernel.requires.items():
        if key not in shape:
            return Rejection(kernel, "shape", f"{key} must be {bounds}; pass {key}= to select it")
        if not bounds.holds(shape[key]):
            return Rejection(kernel, "shape", f"{key} must be {bounds}, and is {shape[key]}")
    return None


def _by_quirk(kernel: KernelEntry, rules: Sequence[QuirkRule]) -> Rejection | None:
    for rule in rules:
        if quirks.names(rule, kernel):
            return Rejection(kernel, "quirk", f"quirk {rule.id}: {rule.reason}")
    return None


def _rank(kernel: KernelEntry) -> tuple[int, tuple[object, ...], tuple[int, int]]:
    return kernel.priority, parse_target(kernel.target), parse_cuda_version(kernel.toolkit)


def _outranked(kernel: KernelEntry, winner: KernelEntry) -> str:
    reasons = ("lower priority", "a less specific target", "an older toolkit")
    ranks = zip(reasons, _rank(kernel), _rank(winner), strict=True)
    return next((why for why, own, best in ranks if own != best), "later in the manifest")
