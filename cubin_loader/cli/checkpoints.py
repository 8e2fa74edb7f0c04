"""`inspect`: whether a checkpoint's MoE layers can run."""

from pathlib import Path
from typing import Annotated

import typer

from cubin_loader.cli import common
from cubin_loader.cli.common import DriverOption, GpuOption, JsonOption
from cubin_loader.cli.tuning import Ranks
from cubin_loader.errors import SettingsError
from kernel_manifest.errors import CubinLoaderError, runs


def inspect(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A downloaded checkpoint.")],
    ep_size: Ranks = 1,
    tp_size: Ranks = 1,
    fp16: Annotated[bool, typer.Option("--fp16", help="In place of BF16.")] = False,
    architecture: Annotated[
        str | None, typer.Option(help="The model_type that it is like, or a .json description.")
    ] = None,
    gpu: GpuOption = None,
    driver: DriverOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether a model's MoE layers can run, with which kernels and in how much memory."""
    import torch

    from cubin_loader.moe.checkpoint import block, files, inspection
    from cubin_loader.moe.checkpoint.architectures.table import described

    try:
        machine = common.machine(gpu, driver)
    except SettingsError:
        raise
    except CubinLoaderError:  # people ask before they rent a GPU
        machine = common.machine("9.0", driver)
    is_file = architecture is not None and architecture.endswith(".json")
    model = described(files.read_json(Path(str(architecture)))) if is_file else architecture
    dtype = torch.float16 if fp16 else torch.bfloat16
    found = inspection.inspect(folder, machine, ep_size, tp_size, dtype, model)
    verdict = "runs" if found.runs else "cannot run"
    lines = [f"{found.model_type or folder} {verdict} on a GPU of capability {machine.capability}"]
    for kind in found.kinds:
        rows = [("experts", kind.experts + ", latent" * kind.latent)]
        rows += [("shared", kind.shared)] if kind.shared else []
        rows.append(("memory", f"{common.size_text(kind.bytes_each)} a layer"))
        rows += [(f"{n} token{'s' * (n > 1)}", " ".join(k)) for n, k in kind.kernels.items()]
        lines += [f"layers {runs(kind.layers)}", *common.table(rows)]
    for problem, layers in found.problems.items():
        lines.append(f"layers {runs(layers)}: {problem}" if layers else problem)
    if found.unread:
        lines.append(f"warning: {block.unread_warning(found.unread)}")
    if found.runs:
        lines.append(f"{found.bytes_per_rank / 2**30:.2f} GiB a rank, for the MoE blocks' weights")
    common.report(as_json, found, *lines)
    if not found.runs:
        raise typer.Exit(1)
