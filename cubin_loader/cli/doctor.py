"""`doctor`: what this machine has, and whether each pack can run on it."""

import os
from typing import Annotated, Any

import typer
from packaging.version import Version

from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.cli import common, quirk_report
from cubin_loader.cli.common import DriverOption, GpuOption, JsonOption
from cubin_loader.cli.fetching import usage
from cubin_loader.errors import DriverError, FetchError, NoDriverError, NoGpuError
from cubin_loader.runtime.devices import gpu_of
from cubin_loader.runtime.driver import device_count
from cubin_loader.settings import NO_CACHE, Settings, resolve, warn_once
from cubin_loader.store import installed, lockfile
from cubin_loader.store.cache import Cache
from cubin_loader.store.sources import configured_sources
from kernel_manifest.errors import CubinLoaderError, OldDriverError
from kernel_manifest.targets import Gpu


def doctor(
    gpu: GpuOption = None,
    driver: DriverOption = None,
    check: Annotated[bool, typer.Option("--check", help="Fail unless every pack can run.")] = False,
    quirk: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Name every kernel that this rule hits.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the GPU, driver, sources, cache and quirks, and whether each pack can run here."""
    settings, gpus, fault = resolve(), [], None
    try:
        stand_in = [common.machine(gpu, driver)] if gpu or driver else []
        gpus = stand_in or [gpu_of(index) for index in range(device_count())]
    except (NoDriverError, NoGpuError, OldDriverError, DriverError) as error:
        fault = str(error)
    cache, cache_line = _cache(settings)
    sources = list(map(str, configured_sources(settings)))
    listed, hidden = installed.everything(settings), installed.hidden(settings)
    packs = [
        _examine(label, list(dict.fromkeys(gpus)), quirk or [])
        for label in dict.fromkeys(pack.label for pack in listed)
    ]
    shown = {rule["id"] for pack in packs for rule in pack["quirks"] + pack["quirks_elsewhere"]}
    for unknown in sorted(set(quirk or ()) - shown):
        warn_once(f"--quirk {unknown}: no rule with this id hits a kernel of these packs")
    rows = [
        *((f"GPU {index}", each) for index, each in enumerate(gpus)),
        *([("GPU", fault)] if fault else []),
        ("Sources", ", ".join(sources) or "beside each manifest"),
        ("Offline", "yes" if settings.offline else "no"),
        ("Cache", cache_line),
        ("Quirk file", settings.quirks or "none"),
        ("Lock file", settings.lock or "none"),
        ("Trust", f"{settings.trust}, {len(settings.keys)} keys"),
        *(("Hidden", each) for each in hidden),
    ]
    lines = common.table(rows, "")
    for pack in packs:
        lines += ["", f"{pack['pack']}: {'can run' if pack['can_run'] else 'cannot run'} here"]
        lines += [f"  {line}" for problem in pack["problems"] for line in problem.splitlines()]
        lines += quirk_report.lines(pack["quirks"] + pack["quirks_elsewhere"])
        lines += common.table(pack["targets"].items())
    superseded = _superseded(listed, settings)
    healthy = all(pack["can_run"] or pack["pack"] in superseded for pack in packs)
    summary = {
        "ok": healthy,
        "gpus": [
            {"name": g.name, "capability": str(g.capability), "driver": g.driver and str(g.driver)}
            for g in gpus
        ],
        "gpu_problem": fault,
        "sources": sources,
        "offline": settings.offline,
        "cache": cache,
        "hidden": [
            {"name": name, "opens": _place(winner), "hides": _place(pack)}
            for name, winner, pack in hidden
        ],
        "packs": packs,
    }
    common.report(as_json, summary, *lines)
    raise typer.Exit(int(check and not healthy))


def _place(pack: installed.Listed) -> dict[str, str]:
    return {"pack": pack.label, "source": str(pack.source)}


def _cache(settings: Settings) -> tuple[dict[str, Any], str]:
    folder = settings.cache
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    try:
        used = usage(Cache(folder))
    except FetchError as error:
        return {"folder": str(folder), "writable": False, "problem": str(error)}, str(error)
    line = f"{folder}, {common.size_text(used['bytes'])}{', read-only' * (not writable)}"
    if folder == NO_CACHE:
        line = "none, since HOME is not set; set CUBIN_LOADER_CACHE"
    return used | {"writable": writable}, line


def _superseded(listed: list[installed.Listed], settings: Settings) -> set[str]:
    """Versions older than the lock file's, which it is meant to refuse."""
    pins = lockfile.read_pins(settings.lock)
    return {
        pack.label
        for pack in listed
        if pack.name in pins and Version(pack.version) < Version(pins[pack.name].version)
    }


def _examine(label: str, gpus: list[Gpu], in_full: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"pack": label, "quirks": [], "quirks_elsewhere": [], "targets": {}}
    problems = [] if gpus else ["it needs a GPU and its driver; see above"]
    try:
        pack = open_catalog(label)
        found["targets"] = common.target_status(pack, common.hardware_runs(pack))
        for hits in quirk_report.hits(pack, gpus, in_full):
            found["quirks" if hits["here"] else "quirks_elsewhere"].append(hits)
        for gpu in gpus:
            problems += _problems(pack, gpu)
    except CubinLoaderError as error:
        problems.append(str(error))
    return found | {"can_run": not problems, "problems": problems}


def _problems(pack: Catalog, gpu: Gpu) -> list[str]:
    """Asks no remote source, so it trusts that one will answer."""
    usable = pack.selectable(gpu)
    lost = pack.selector.ops.keys() - {kernel.op for kernel in usable}
    blocked = lost and lost & {kernel.op for kernel in pack.for_gpus([gpu])}
    problems = [
        f"quirks block every kernel of {op} on {gpu}. To accept one, open the pack with "
        "allow_quirks=[its id]"
        for op in sorted(blocked)
    ]
    for op in sorted(lost - blocked):
        try:
            pack.selector.explain(op, gpu, {}).require()
        except CubinLoaderError as error:
            problems.append(str(error))
    if missing := pack.cubins.out_of_reach(usable):
        problems.append(
            f"{len(missing)} of its {len(usable)} kernels for this GPU are in neither the cache "
            f"nor a source that can be asked. Import a bundle, or with a network run: "
            f"cubin-loader fetch {pack.manifest.label} --gpu {gpu.capability}"
        )
    return problems
