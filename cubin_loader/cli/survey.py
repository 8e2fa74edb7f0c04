"""`survey`: qualifies and times the MoE pack on this card, for a record that can be sent in."""

import re
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer

from cubin_loader.catalog import open_catalog
from cubin_loader.cli import authoring, common
from cubin_loader.cli.common import JsonOption
from cubin_loader.errors import SettingsError
from cubin_loader.files import write_through
from cubin_loader.runtime.devices import gpu_of
from kernel_manifest import documents


def survey(
    out: Annotated[
        Path | None, typer.Option(help="The record. By default, it is named after the card.")
    ] = None,
    only: authoring.OnlyOption = "*",
    timeout: authoring.TimeoutOption = 60,
    as_json: JsonOption = False,
) -> None:
    """Qualify and time the MoE kernels on this GPU, and write a record to send in."""
    gpu = gpu_of()
    import torch

    from cubin_loader.moe import kernels
    from cubin_loader.moe import survey as surveying
    from cubin_loader.moe.pipelines.rates import card_of

    out = out or Path(re.sub(r"\W+", "-", gpu.name.lower()) + ".json")
    record = surveying.Survey(1, kernels.PACK, card_of(gpu), str(gpu.driver), [], {})
    write_through(out, documents.encode(record))  # so that a bad path shows before the long part
    results = authoring.checked(kernels.PACK, open_catalog(kernels.PACK), gpu, None, only, timeout)
    record.passed = [kernel.sha256 for kernel, fault in results if not fault]
    record.failed = {kernel.sha256: f"{kernel.name}: {fault}" for kernel, fault in results if fault}
    lines = [f"{len(record.passed)} of {len(results)} kernels passed on {gpu}"]
    try:
        if record.failed:
            lines += [*record.failed.values(), "Nothing was timed, since a kernel could hang."]
        else:
            total = len(surveying.SHAPES) * len(surveying.SCHEMES) * len(surveying.TOKENS)
            with common.progress("Timing") as advance:
                for _ in surveying.add_timings(record, kernels.default_pack()):
                    advance(len(record.cases), total)
            lost = geometric_mean(c.times[c.chosen] / min(c.times.values()) for c in record.cases)
            lines.append(f"In {total} cases, the untuned kernels take {lost:.3f}x the best's time")
    except torch.OutOfMemoryError:
        raise SettingsError(f"the GPU ran out of memory. {out} has what was done") from None
    finally:
        write_through(out, documents.encode(record))
    found = {"passed": len(record.passed), "failed": record.failed, "cases": len(record.cases)}
    common.report(as_json, found | {"record": str(out)}, *lines, f"The record to send in is {out}")
    raise typer.Exit(int(bool(record.failed)))
