"""Long waits that Ctrl-C always ends.

Python acts on a signal only when its main thread runs. One that reaches another thread, or comes
just as a wait begins, does not wake it. So each wait here is made of short ones.
"""

import math
import queue
import threading
import time
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_STEP_SECONDS = 0.1


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while step := _step(end):
        time.sleep(step)


def receive(source: queue.SimpleQueue[T], seconds: float = math.inf) -> T:
    """Raises queue.Empty if nothing comes in time."""
    end = time.monotonic() + seconds
    while step := _step(end):
        with suppress(queue.Empty):
            return source.get(timeout=step)
    return source.get_nowait()


def join(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(_STEP_SECONDS)


def _step(end: float) -> float:
    return min(_STEP_SECONDS, max(0.0, end - time.monotonic()))
