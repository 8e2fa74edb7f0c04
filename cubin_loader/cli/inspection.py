"""`list` and `explain`: what there is, and what is chosen."""

import re
from typing import Annotated

import typer

from cubin_loader.catalog import open_catalog
from cubin_loader.cli import common
from cubin_loader.cli.common import DriverOption, GpuOption, JsonOption, PackArgument
from cubin_loader.errors import SettingsError
from cubin_loader.pack import open_pack
from cubin_loader.settings import resolve
from cubin_loader.store import installed
from kernel_manifest.schema import Attribute


def list_packs(
    pack: Annotated[str | None, typer.Argument(help="The pack whose kernels to list.")] = None,
    gpu: GpuOption = None,
    driver: DriverOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the installed packs, or one pack's kernels."""
    if pack is None:
        if gpu or driver:
            raise SettingsError("--gpu and --driver filter one pack's kernels; name the pack")
        found = [
            {"name": p.name, "version": p.version, "source": str(p.source)}
            for p in installed.everything(resolve())
        ]
        common.report(as_json, found, *common.table((list(p.values()) for p in found), ""))
        return
    catalog = open_catalog(pack)
    manifest, runs = catalog.manifest, common.hardware_runs(catalog)
    entries = catalog.for_gpus([common.machine(gpu, driver)]) if gpu or driver else manifest.kernels
    cache, targets = catalog.cubins.cache, common.target_status(catalog, runs)
    kernels = [
        {
            "name": k.name,
            "op": k.op,
            "target": k.target,
            "toolkit": k.toolkit,
            "sha256": k.sha256,
            "size": k.size,
            "attributes": k.attributes,
            "quirks": k.quirks,
            "cached": cache.path("cubins", k.sha256).exists(),
            "qualified_on": runs.get(k.sha256, []),
        }
        for k in entries
    ]
    rows = [
        (
            k.name,
            k.op,
            common.size_text(k.size),
            "cached" if facts["cached"] else "-",
            "qualified" if facts["qualified_on"] else "only built",
            " ".join(k.quirks),
        )
        for k, facts in zip(entries, kernels, strict=True)
    ]
    common.report(
        as_json,
        {
            "name": manifest.name,
            "version": manifest.version,
            "targets": targets,
            "kernels": kernels,
        },
        f"{manifest.label}: {manifest.description}".rstrip(": "),
        *common.table(rows),
        "Targets",
        *common.table(targets.items()),
    )


def explain(
    pack: PackArgument,
    op: Annotated[str, typer.Option("--op", help="The operation to choose a kernel for.")],
    query: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Attributes and dimensions."),
    ] = None,
    gpu: GpuOption = None,
    driver: DriverOption = None,
    allow: Annotated[
        list[str] | None, typer.Option("--allow-quirk", metavar="ID", help="Accept this quirk.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show which kernel is chosen, and why each of the others lost."""
    opened = open_pack(pack, allow_quirks=allow or ())
    kernels = [kernel for kernel in opened.manifest.kernels if kernel.op == op]
    texts = {key for k in kernels for key, value in k.attributes.items() if isinstance(value, str)}
    values = dict(_pair(item, texts) for item in query or ())
    explanation = opened.explain(op, device=common.machine(gpu, driver), **values)
    verdicts = explanation.verdicts()
    common.report(
        as_json,
        {
            "chosen": next((k.name for k in explanation.eligible), None),
            "candidates": [{"name": k.name, "verdict": v, "reason": why} for k, v, why in verdicts],
        },
        explanation.heading,
        *common.table((verdict, k.name, why) for k, verdict, why in verdicts),
    )
    explanation.require()


def _pair(item: str, text_keys: set[str]) -> tuple[str, Attribute]:
    key, equals, text = (part.strip() for part in item.partition("="))
    if not (key and equals and text):
        raise SettingsError(f"{item!r} is not KEY=VALUE; write it like n=1024, with no spaces")
    if key == "device":
        raise SettingsError("device is no attribute; name the GPU with --gpu, such as --gpu 9.0")
    if key not in text_keys and text.lower() in ("true", "false"):
        return key, text.lower() == "true"
    if key not in text_keys and re.fullmatch(r"-?[0-9]{1,18}", text):
        return key, int(text)
    is_float = key not in text_keys and re.fullmatch(r"-?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?", text)
    return key, float(text) if is_float else text
