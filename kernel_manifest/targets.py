"""Which cubins run on which GPUs and drivers."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple


class Version(NamedTuple):
    """A compute capability or a CUDA version."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


# The first driver release of each CUDA version. Any driver of a major version runs all its cubins.
_RELEASES = {
    Version(11, 0): 450,
    Version(12, 0): 525,
    Version(12, 1): 530,
    Version(12, 2): 535,
    Version(12, 3): 545,
    Version(12, 4): 550,
    Version(12, 5): 555,
    Version(12, 6): 560,
    Version(12, 8): 570,
    Version(12, 9): 575,
    Version(13, 0): 580,
    Version(13, 1): 590,
}

# The capabilities that an `f` target spans, from its own onwards.
_FAMILIES = (
    (Version(10, 0), Version(10, 3), Version(10, 7)),
    (Version(12, 0), Version(12, 1)),
)

_FIRST_TOOLKITS = {
    Version(10, 0): Version(12, 8),
    Version(10, 3): Version(12, 9),
    Version(11, 0): Version(13, 0),
    Version(12, 0): Version(12, 8),
    Version(12, 1): Version(12, 9),
}

# The most shared memory that one block can opt in to. A real GPU reports its own.
_SHARED_KIB = {
    "7.5": 64,
    "8.0": 163,
    "8.6": 99,
    "8.7": 163,
    "8.9": 99,
    "9.0": 227,
    "10.0": 227,
    "10.3": 227,
    "11.0": 227,
    "12.0": 99,
    "12.1": 99,
}


def parse_capability(text: str) -> Version:
    """Reads `9.0`, `90`, `sm_90` or `sm_90a`."""
    found = re.fullmatch(
        r"(?:sm_?|compute_)?([3-9]|[12][0-9])\.?([0-9])[af]?", text.strip().lower()
    )
    if not found:
        raise ValueError(f"{text!r} is not a compute capability; write it as 9.0, 90 or sm_90")
    return Version(int(found[1]), int(found[2]))


@cache
def parse_cuda_version(text: str) -> Version:
    """Reads a CUDA version (`13.0`) or a driver release (`580`, `580.65.06`)."""
    found = re.fullmatch(r"([0-9]{1,4})(?:\.([0-9]{1,3}))?(?:\.[0-9]{1,3})?", text.strip())
    if found and int(found[1]) < 100:
        return Version(int(found[1]), int(found[2] or 0))
    if found and (reached := [v for v, first in _RELEASES.items() if first <= int(found[1])]):
        return max(reached)
    raise ValueError(
        f"{text!r} is not a driver version; give its CUDA version (13.0) or its release (580)"
    )


@cache
def oldest_driver(toolkit: str, ptx: bool = False) -> Version:
    """A driver cannot compile PTX that is newer than itself, even by a minor version."""
    version = parse_cuda_version(toolkit)
    return version if ptx else Version(version.major, 0)


def driver_needed(toolkit: str) -> str:
    """Names the oldest driver that loads this toolkit's cubins."""
    return describe_driver(oldest_driver(toolkit))


def describe_driver(first: Version) -> str:
    return f"CUDA {first}" + (f" (release {_RELEASES[first]})" if first in _RELEASES else "")


@dataclass(frozen=True, init=False)
class Gpu:
    """The machine that kernels are chosen for: a real one, or a stand-in such as `Gpu("9.0")`.

    With no `driver`, the driver is taken to be as new as any.
    """

    capability: Version
    driver: Version | None
    name: str
    shared_bytes: int | None
    multiprocessors: int | None
    clock: int | None  # the SMs' highest, in Hz
    bandwidth: int | None  # the memory's peak, in bytes a second
    l2_bytes: int | None

    def __init__(
        self,
        capability: str,
        driver: str | None = None,
        *,
        name: str = "",
        shared_bytes: int | None = None,
        multiprocessors: int | None = None,
        clock: int | None = None,
        bandwidth: int | None = None,
        l2_bytes: int | None = None,
    ) -> None:
        parsed = parse_capability(str(capability))
        if shared_bytes is None and str(parsed) in _SHARED_KIB:
            shared_bytes = _SHARED_KIB[str(parsed)] * 1024
        vars(self).update(
            capability=parsed,
            driver=None if driver is None else parse_cuda_version(str(driver)),
            name=name,
            shared_bytes=shared_bytes,
            multiprocessors=multiprocessors,
            clock=clock,
            bandwidth=bandwidth,
            l2_bytes=l2_bytes,
        )

    def loads(self, toolkit: str) -> bool:
        """Whether the driver is new enough for this toolkit's cubins."""
        return self.driver is None or self.driver >= oldest_driver(toolkit)

    def __str__(self) -> str:
        driver = f", driver for CUDA {self.driver}" if self.driver else ""
        return f"{self.name or 'a GPU'} (capability {self.capability}{driver})"


class Target(NamedTuple):
    """An architecture that a cubin is compiled for. Of two that fit, the greater is the closer."""

    capability: Version
    narrowness: int  # -1 for PTX, 0 plain, 1 for a family (`f`), 2 for one capability (`a`)

    @property
    def is_ptx(self) -> bool:
        return self.narrowness < 0

    @property
    def first_toolkit(self) -> Version:
        """The oldest nvcc that knows it, of those from 12.0 on."""
        if self.narrowness == 1:
            return Version(12, 9)
        return _FIRST_TOOLKITS.get(self.capability, Version(12, 0))

    def runs_on(self, gpu: Version) -> bool:
        if self.is_ptx:
            return gpu >= self.capability
        if self.narrowness == 0:
            return gpu.major == self.capability.major and gpu >= self.capability
        if self.narrowness == 1 and gpu > self.capability:
            return any(gpu in family and self.capability in family for family in _FAMILIES)
        return gpu == self.capability


@cache
def parse_target(name: str) -> Target:
    """Reads a name that the schema has accepted, such as `sm_90a`."""
    kind, _, number = name.rstrip("af").partition("_")
    narrowness = -1 if kind == "compute" else {"f": 1, "a": 2}.get(name[-1], 0)
    return Target(Version(*divmod(int(number), 10)), narrowness)
