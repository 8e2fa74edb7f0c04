"""`doctor`: what this machine has, and whether each pack can run on it."""

import os
from typing import Annotated, Any

import typer

from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.cli import common
from cubin_loader.cli.common import DriverOption, GpuOption, JsonOption
from cubin_loader.cli.fetching import usage
from cubin_loader.errors import DriverError, NoDriverError, NoGpuError
from cubin_loader.pack import gpu_of
from cubin_loader.runtime.driver import device_count
from cubin_loader.settings import resolve
from cubin_loader.store import installed
from cubin_loader.store.cache import Cache
from cubin_loader.store.sources import open_source
from kernel_manifest import quirks
from kernel_manifest.errors import CubinLoaderError, OldDriverError
from kernel_manifest.targets import Gpu


def doctor(
    gpu: GpuOption = None,
    driver: DriverOption = None,
    check: Annotated[bool, typer.Option("--check", help="Fail unless every pack can run.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the GPU, driver, sources, cache and quirks, and whether each pack can run here."""
    settings, gpus, fault = resolve(), [], None
    try:
        stand_in = [common.machine(gpu, driver)] if gpu or driver else []
        gpus = stand_in or [gpu_of(index) for index in range(device_count())]
    except (NoDriverError, NoGpuError, OldDriverError, DriverError) as error:
        fault = str(error)
    folder = settings.cache
    writable = os.access(next(p for p in (folder, *folder.parents) if p.exists()), os.W_OK)
    cache = usage(Cache(folder)) | {"writable": writable}
    sources = [str(open_source(text, settings)) for text in settings.sources]
    labels = dict.fromkeys(f"{p.name}-{p.version}" for p in installed.everything(settings))
    packs = [_examine(label, list(dict.fromkeys(gpus))) for label in labels]
    rows = [
        *((f"GPU {index}", each) for index, each in enumerate(gpus)),
        *([("GPU", fault)] if fault else []),
        ("Sources", ", ".join(sources) or "beside each manifest"),
        ("Offline", "yes" if settings.offline else "no"),
        ("Cache", f"{folder}, {common.size_text(cache['bytes'])}{', read-only' * (not writable)}"),
        ("Quirk file", settings.quirks or "none"),
        ("Lock file", settings.lock or "none"),
        ("Trust", f"{settings.trust}, {len(settings.keys)} keys"),
    ]
    lines = common.table(rows, "")
    for pack in packs:
        lines += ["", f"{pack['pack']}: {'can run' if pack['can_run'] else 'cannot run'} here"]
        lines += [f"  {line}" for problem in pack["problems"] for line in problem.splitlines()]
        lines += [
            f"  quirk {q['id']} blocks {q['kernels']} kernels: {q['reason']}"
            for q in pack["quirks"]
        ]
        lines += common.table(pack["targets"].items())
    healthy = all(pack["can_run"] for pack in packs)
    machines = [
        {"name": g.name, "capability": str(g.capability), "driver": g.driver and str(g.driver)}
        for g in gpus
    ]
    summary = {"ok": healthy, "gpus": machines, "gpu_problem": fault, "sources": sources}
    common.report(
        as_json, summary | {"offline": settings.offline, "cache": cache, "packs": packs}, *lines
    )
    raise typer.Exit(int(check and not healthy))


def _examine(label: str, gpus: list[Gpu]) -> dict[str, Any]:
    found: dict[str, Any] = {"pack": label, "quirks": [], "targets": {}}
    problems = [] if gpus else ["it needs a GPU and its driver; see above"]
    try:
        pack = open_catalog(label)
        found["targets"] = common.target_status(pack, common.hardware_runs(pack))
        found["quirks"] = _active_quirks(pack, gpus)
        for gpu in gpus:
            problems += _problems(pack, gpu)
    except CubinLoaderError as error:
        problems.append(str(error))
    return found | {"can_run": not problems, "problems": problems}


def _active_quirks(pack: Catalog, gpus: list[Gpu]) -> list[dict[str, Any]]:
    active = []
    for rule in pack.selector.rules:
        here = not gpus or any(quirks.applies(rule.when, pack.manifest.name, g, {}) for g in gpus)
        if here and (hits := sum(quirks.names(rule, k) for k in pack.manifest.kernels)):
            active.append({"id": rule.id, "kernels": hits, "reason": rule.reason})
    return active


def _problems(pack: Catalog, gpu: Gpu) -> list[str]:
    """Asks no remote source, so it trusts that one will answer."""
    usable = pack.selectable(gpu)
    problems = []
    for op in sorted(pack.selector.ops.keys() - {k.op for k in usable}):
        try:
            pack.selector.explain(op, gpu, {}).require()
        except CubinLoaderError as error:
            problems.append(str(error))
    if missing := [k for k in usable if not pack.cubins.within_reach(k)]:
        problems.append(
            f"{len(missing)} of its {len(usable)} kernels for this GPU are in neither the cache "
            f"nor a source that can be asked. Import a bundle, or with a network run: "
            f"cubin-loader fetch {pack.manifest.label} --gpu {gpu.capability}"
        )
    return problems
