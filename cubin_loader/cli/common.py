"""Options and output that the commands share."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec
import typer

from cubin_loader.catalog import Catalog
from cubin_loader.errors import SettingsError
from cubin_loader.runtime.devices import gpu_of
from cubin_loader.store.sidecars import qualified_record
from kernel_manifest import documents
from kernel_manifest.errors import printable
from kernel_manifest.schema import QualifiedRecord
from kernel_manifest.source_layout import qualified_file
from kernel_manifest.targets import Gpu, parse_target

PackArgument = Annotated[
    str, typer.Argument(metavar="PACK", help="A name, a manifest's path or URL, or a bundle.")
]
GpuOption = Annotated[
    str | None, typer.Option("--gpu", metavar="CC", help="Stand in for a GPU: 9.0, 90 or sm_90.")
]
GpusOption = Annotated[
    list[str] | None,
    typer.Option("--gpu", metavar="CC", help="A GPU such as 9.0; repeat it, or use commas."),
]
DriverOption = Annotated[
    str | None,
    typer.Option("--driver", metavar="VERSION", help="Stand in for a driver: 13.0 or 580."),
]
AllOption = Annotated[bool, typer.Option("--all", help="Every cubin of the pack.")]
AllowUnsignedOption = Annotated[
    bool,
    typer.Option(
        "--allow-unsigned",
        help="Go on if no source can tell whether the pack has a signature or revocations.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def machine(capability: str | None, driver: str | None) -> Gpu:
    """The stand-in, with this machine's GPU for whatever was not given."""
    if capability is None and driver is None:
        return gpu_of()
    try:
        return Gpu(str(gpu_of().capability) if capability is None else capability, driver)
    except ValueError as error:
        raise SettingsError(str(error)) from None


def say(*lines: str) -> None:
    print(printable("\n".join(lines)))


def report(as_json: bool, data: object, *lines: str) -> None:
    if as_json:
        sys.stdout.write(json.dumps(msgspec.to_builtins(data), indent=1) + "\n")
    else:
        say(*lines)


def table(rows: Iterable[Sequence[object]], indent: str = "  ") -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def size_text(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


@contextmanager
def progress(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and otherwise a line for each tenth. Both go to stderr."""
    if not sys.stderr.isatty():

        def line(done: int, total: int) -> None:
            if done and done * 10 // total > (done - 1) * 10 // total:
                print(f"{what} {done}/{total}", file=sys.stderr, flush=True)

        yield line
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def hardware_runs(pack: Catalog) -> dict[str, list[str]]:
    """By cubin hash, the GPUs on which it has passed its check."""
    file = qualified_file(pack.manifest.label)
    data = qualified_record(pack.opened, pack.settings)
    record = documents.decode_json(data, QualifiedRecord, file).cubins if data else {}
    return {sha256: sorted({run.gpu for run in runs}) for sha256, runs in record.items()}


def target_status(pack: Catalog, runs: dict[str, list[str]]) -> dict[str, str]:
    """For each target, whether its cubins have run on real hardware."""
    status = {}
    for target in sorted({k.target for k in pack.manifest.kernels}, key=parse_target):
        hashes = {k.sha256 for k in pack.manifest.kernels if k.target == target}
        passed = hashes & runs.keys()
        gpus = ", ".join(sorted({gpu for sha256 in passed for gpu in runs[sha256]}))
        status[target] = (
            f"{len(passed)} of {len(hashes)} cubins qualified on {gpus}"
            if passed
            else f"{len(hashes)} cubins, only built: none has run on a GPU"
        )
    return status
