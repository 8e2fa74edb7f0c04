"""Does the same work for many cubins at once."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from cubin_loader.errors import FetchError
from cubin_loader.store.waiting import join, receive
from kernel_manifest.schema import KernelEntry

T = TypeVar("T")
Progress = Callable[[int, int], None]

PARALLEL = 16
_FAILURES_SHOWN = 3


def for_each_cubin(
    kernels: Iterable[KernelEntry], work: Callable[[KernelEntry], T], progress: Progress | None
) -> dict[str, T]:
    """Works once for each hash. A FetchError does not stop the others, and any other error does.

    The threads are daemons. An executor's are joined at exit, so Ctrl-C would wait for them.
    """
    waiting = {kernel.sha256: kernel for kernel in kernels}
    total = len(waiting)
    results: dict[str, T] = {}
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def attempt(sha256: str, kernel: KernelEntry) -> BaseException | None:
        try:
            results[sha256] = work(kernel)
        except BaseException as error:
            return error
        return None

    def drain() -> None:
        with suppress(KeyError):  # none is left
            while True:
                outcomes.put(attempt(*waiting.popitem()))

    workers = [threading.Thread(target=drain, daemon=True) for _ in range(min(PARALLEL, total))]
    failures = []
    try:
        for worker in workers:
            worker.start()
        for done in range(1, total + 1):
            if isinstance(error := receive(outcomes), FetchError):
                failures.append(str(error))
            elif error:
                waiting.clear()
                for worker in workers:
                    join(worker)
                raise error
            if progress:
                progress(done, total)
    finally:
        waiting.clear()
    if failures:
        shown = list(dict.fromkeys(failures))[:_FAILURES_SHOWN]
        raise FetchError("\n".join([f"{len(failures)} of {total} cubins failed.", *shown]))
    return results
