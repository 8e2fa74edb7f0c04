"""Runs each kernel that this GPU can load through its pack's check.

The checks run in a worker process, so that a kernel that hangs or faults costs only that process.
"""

import multiprocessing
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.files import write_through
from cubin_loader.pack import Pack, open_pack
from cubin_loader.store.sources.wheels import entry_points
from kernel_manifest import documents
from kernel_manifest.errors import CubinLoaderError
from kernel_manifest.reading import read_qualified
from kernel_manifest.schema import (
    Condition,
    DriverRange,
    KernelEntry,
    Qualification,
    QualifiedRecord,
    QuirkFile,
    QuirkRule,
)
from kernel_manifest.targets import Gpu

CHECK_GROUP = "cubin_loader.checks"
Check = Callable[[Pack, KernelEntry], None]

_START_SECONDS = 300.0  # for the worker's imports


def find_check(pack: Catalog, given: str | None) -> str:
    """The check is code, so it comes from the caller or an installed package, never a manifest."""
    if given:
        return given
    for _, entry in entry_points(CHECK_GROUP):
        if entry.name == pack.manifest.name:
            return entry.value
    raise CubinLoaderError(
        f"no installed package has a check for {pack.manifest.name}. Pass --check MODULE:FUNCTION, "
        "a function of (pack, kernel entry) that raises if the kernel is wrong"
    )


def run_checks(
    location: str, kernels: Sequence[KernelEntry], check: str, seconds: float
) -> Iterator[tuple[KernelEntry, str | None]]:
    """Yields each kernel with what went wrong, or None. After a failure the worker is replaced."""
    context = multiprocessing.get_context("spawn")
    waiting = list(kernels)
    while waiting:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(theirs, location, waiting, check), daemon=True)
        worker.start()
        theirs.close()
        try:
            if fault := _receive(ours, _START_SECONDS):
                raise CubinLoaderError(f"the check {check} did not start: {fault}")
            while waiting and not fault:
                fault = _receive(ours, seconds)
                yield waiting.pop(0), fault
        finally:
            worker.kill()
            worker.join()
            ours.close()


def _receive(pipe: Connection, seconds: float) -> str | None:
    try:
        return pipe.recv() if pipe.poll(seconds) else f"hung for {seconds:g} s"
    except EOFError:
        return "crashed its process"


def _work(pipe: Connection, location: str, kernels: Sequence[KernelEntry], check_name: str) -> None:
    try:
        check: Check = pkgutil.resolve_name(check_name)
        rules = open_catalog(location).selector.rules
        pack = open_pack(location, allow_quirks=[rule.id for rule in rules])
        pipe.send(None)
        for kernel in kernels:
            check(pack, kernel)
            pipe.send(None)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0])


def update_record(path: Path, gpu: Gpu, results: Sequence[tuple[KernelEntry, str | None]]) -> None:
    """Adds this machine for the cubins that passed, and takes it off those that failed."""
    runs = read_qualified(path) if path.exists() else {}
    here = Qualification(gpu.name, str(gpu.capability), str(gpu.driver))
    failed = {kernel.sha256 for kernel, fault in results if fault}
    for kernel, _ in results:
        others = tuple(run for run in runs.get(kernel.sha256, ()) if run != here)
        runs[kernel.sha256] = others if kernel.sha256 in failed else (*others, here)
    kept = {sha256: machines for sha256, machines in sorted(runs.items()) if machines}
    write_through(path, documents.encode(QualifiedRecord(1, kept)))


def quirks_for(
    pack: Catalog, gpu: Gpu, results: Sequence[tuple[KernelEntry, str | None]]
) -> QuirkFile:
    """An operator's file that blocks the failures on this GPU and driver."""
    driver = DriverRange(str(gpu.driver), str(gpu.driver))
    when = Condition(pack=pack.manifest.name, gpu=(str(gpu.capability),), driver=driver)
    return QuirkFile(
        tuple(
            QuirkRule(f"failed-{k.name}"[:500], repr(fault)[1:-1][:500], {"name": k.name}, when)
            for k, fault in results
            if fault
        )
    )
