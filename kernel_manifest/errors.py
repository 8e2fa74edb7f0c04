"""The errors that callers can catch. Every message gives a cause and a remedy."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

_PROBLEMS_SHOWN = 20


def printable(text: str) -> str:
    """Spells out control codes, so that text from a file or a server cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class CubinLoaderError(Exception):
    """The base of every error about packs, sources, caches and GPUs."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Problem(NamedTuple):
    """One fault in a document, with the JSON path at which it lies."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class ManifestError(CubinLoaderError):
    """A manifest, quirk file or other document is malformed."""

    problems: tuple[Problem, ...] = ()

    @classmethod
    def listing(cls, origin: str, problems: Iterable[Problem]) -> "ManifestError":
        found = tuple(problems)
        lines = [f"  {problem}" for problem in found[:_PROBLEMS_SHOWN]]
        if len(found) > _PROBLEMS_SHOWN:
            lines.append(f"  and {len(found) - _PROBLEMS_SHOWN} more")
        error = cls("\n".join([f"{origin} is not valid:", *lines]))
        error.problems = found
        return error


class CubinError(CubinLoaderError):
    """Bytes that should be a cubin are not one."""


class OversizeError(CubinError):
    """A blob expands past the size that its manifest declares."""


class NoKernelError(CubinLoaderError):
    """No kernel of the pack fits the request."""


class NoCubinError(NoKernelError):
    """The pack has the kernel, but not for this GPU's architecture."""


class OldDriverError(NoKernelError):
    """The pack has the kernel for this GPU, but it needs a newer driver."""


def runs(numbers: Iterable[int], separator: str = ", ") -> str:
    """Such as `0-2, 5`."""
    steps = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    found = ([number for _, number in run] for _, run in steps)
    return separator.join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in found)
