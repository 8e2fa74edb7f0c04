"""Gets one file from the first source that has it intact, within one deadline."""

import queue
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cubin_loader.errors import FetchError
from cubin_loader.settings import log
from cubin_loader.store.sources.base import Source, SourceError, TransientError, UnreachableError
from cubin_loader.store.waiting import receive, sleep
from kernel_manifest.errors import CubinLoaderError, printable

T = TypeVar("T")

ATTEMPTS = 4  # for each source
FIRST_DELAY = 0.25  # seconds, doubled after each attempt
RESTING_SECONDS = 60.0

# What this process has learned, by address. A source that has failed is tried after the others
# until it works again. One that could not be reached at all is left alone for a while.
_failing: set[str] = set()
_resting_until: dict[str, float] = {}
_jitter = random.SystemRandom()  # ranks that share a seed would retry in step


class UnservedError(FetchError):
    """No source gave a file. The text has a line for each, and `errors` what each one raised."""

    errors: Sequence[Exception | None] = ()  # None for a source that was not asked


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


@dataclass
class _Try:
    source: Source
    answer: str = "not tried: the deadline had passed"
    attempts: int = 0
    not_before: float = 0.0
    open: bool = True
    error: Exception | None = None


def download(
    name: str,
    limit: int,
    accept: Callable[[bytes], T],
    sources: Sequence[Source],
    deadline: Deadline,
    offline: bool,
) -> T:
    """`accept` turns the bytes into the result, or raises a CubinLoaderError to reject them."""
    tries = [_begin(source, offline) for source in sources]
    while waiting := [t for t in tries if t.open]:
        turn = min(waiting, key=lambda t: (t.not_before, str(t.source) in _failing))
        wait = max(0.0, turn.not_before - time.monotonic())
        if turn.source.remote and wait >= deadline.left():
            turn.open = False
            turn.answer += f"; the deadline of {deadline.seconds:g} s left no time to retry" * (
                turn.attempts > 0
            )
            continue
        sleep(wait)
        # A source that stalls must leave time for those that have not had their turn.
        rivals = sum(t.source.remote and not t.attempts for t in waiting if t is not turn)
        try:
            result = accept(_read(turn.source, name, limit, deadline.left() / (1 + rivals)))
        except (SourceError, CubinLoaderError) as error:
            _note_failure(turn, error)
            log.info("%s", printable(f"{turn.source.address(name)}: {turn.answer}"))
        else:
            _failing.discard(str(turn.source))
            log.info("%s", printable(f"fetched {turn.source.address(name)}"))
            return result
    for turn in tries:
        if isinstance(turn.error, UnreachableError):
            _resting_until[str(turn.source)] = time.monotonic() + RESTING_SECONDS
    unserved = UnservedError("\n".join(_report(t, name) for t in tries) or "  there is no source")
    unserved.errors = [turn.error for turn in tries]
    raise unserved


def _begin(source: Source, offline: bool) -> _Try:
    if source.remote and offline:
        return _Try(source, "not tried: offline mode is on", open=False)
    if (rest := _resting_until.get(str(source), 0) - time.monotonic()) > 0:
        answer = f"not tried: it was unreachable just now, and is left alone for {rest:.0f} s more"
        return _Try(source, answer, open=False)
    return _Try(source)


def _note_failure(turn: _Try, error: Exception) -> None:
    turn.answer, turn.attempts = str(error), turn.attempts + 1
    turn.error = error
    wrong_bytes = isinstance(error, CubinLoaderError)
    transient = turn.source.remote and (wrong_bytes or isinstance(error, TransientError))
    turn.open = transient and turn.attempts < ATTEMPTS
    if transient:
        _failing.add(str(turn.source))
        backoff = FIRST_DELAY * 2 ** (turn.attempts - 1) * _jitter.uniform(0.5, 1.5)
        asked = error.retry_after if isinstance(error, TransientError) else 0
        turn.answer += f", retry after {asked:.0f} s" * (asked > 0)
        turn.not_before = time.monotonic() + asked + backoff


def _report(turn: _Try, name: str) -> str:
    attempts = f" ({turn.attempts} attempts)" if turn.attempts > 1 else ""
    return f"  {turn.source.address(name)}: {turn.answer}{attempts}"


def _read(source: Source, name: str, limit: int, seconds: float) -> bytes:
    """No socket timeout bounds a name lookup or a trickle of headers, so a thread does the read."""
    if not source.remote:
        return source.read(name, limit, seconds)
    outcome: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcome.put(source.read(name, limit, seconds))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=work, name="cubin-loader download", daemon=True).start()
    try:
        result = receive(outcome, seconds)
    except queue.Empty:
        raise UnreachableError("no complete answer in time; see CUBIN_LOADER_TIMEOUT") from None
    if isinstance(result, Exception):
        raise result
    return result
