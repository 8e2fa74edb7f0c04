"""What every kind of source has in common."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, Self, TypeVar
from urllib.parse import SplitResult, urlsplit, urlunsplit

from cubin_loader.errors import SettingsError

T = TypeVar("T")


class SourceError(Exception):
    """What a source answered in place of a file. Asking again would not help."""


class MissingError(SourceError):
    """The source works, and has no such file."""


class DeniedError(SourceError):
    """The source refuses. A bucket that may not be listed says the same of a file that it lacks."""


class TooLargeError(SourceError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the file is larger than the limit of {limit} bytes")


class TransientError(SourceError):
    """Asking again may help, though not before `retry_after` seconds."""

    def __init__(self, answer: str, retry_after: float = 0) -> None:
        super().__init__(answer)
        self.retry_after = retry_after


class UnreachableError(TransientError):
    """The source as a whole is down or too slow, so other files would fare no better."""


class Source(ABC):
    remote = False

    @abstractmethod
    def read(self, name: str, limit: int, seconds: float) -> bytes:
        """The file's bytes, if there are at most `limit`."""

    def names(self) -> list[str]:
        """The files at the top level, where they can be listed at no cost."""
        return []

    def has(self, name: str) -> bool:
        """Whether the file is known to be there, at no cost."""
        return False

    def about(self, label: str) -> Self:
        """The source of this pack's blobs, for a kind that keeps each pack's files apart."""
        return self

    @abstractmethod
    def __str__(self) -> str:
        """The address, with no credentials."""

    def address(self, name: str) -> str:
        return f"{self}/{name}"


class Target(Source):
    """A source that can be published to."""

    denies_missing_files = False

    @abstractmethod
    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        """Without `replace`, a rival's file makes this or the transaction fail."""

    def transaction(self, message: str, seconds: float) -> AbstractContextManager[object]:
        """Holds the reads and writes of one change, and keeps out rivals as well as it can."""
        return nullcontext()


class Remote(Source):
    remote = True

    def __init__(self, url: SplitResult) -> None:
        self.url = url._replace(path=url.path.rstrip("/"), fragment="")

    def __str__(self) -> str:
        return redact(self.url)


class PerProcess(Generic[T]):
    """A client that is made when first needed. A forked child cannot use its parent's sockets."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> T:
        with self._locks.setdefault(process := os.getpid(), threading.Lock()):
            if process not in self._made:
                self._made[process] = self._make()
            return self._made[process]


def distinct(sources: Iterable[Source]) -> list[Source]:
    first: dict[str, Source] = {}
    for source in sources:
        first.setdefault(str(source), source)
    return list(first.values())


def origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def token_for(url: SplitResult, tokens: Mapping[str, str]) -> str | None:
    hosts = {parse_url(host) or parse_url(f"https://{host}"): t for host, t in tokens.items()}
    return next((t for host, t in hosts.items() if host and origin(host) == origin(url)), None)


def redact(url: SplitResult) -> str:
    """A login or a query may hold a secret."""
    return urlunsplit((url.scheme, url.netloc.rpartition("@")[2], url.path, "", ""))


def parse_url(text: str) -> SplitResult | None:
    if "://" not in text:
        return None
    try:
        url = urlsplit(text)
        url.port  # noqa: B018 - reading it is what checks it
    except ValueError:
        raise SettingsError(  # without the URL, whose password cannot be told from the rest
            "a URL has a bad host or port. In a password, write / ? # @ as %2F %3F %23 %40"
        ) from None
    return url
