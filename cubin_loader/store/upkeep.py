"""Looks after the cache: usage, pruning and repair. Only the cache's own files are ever removed."""

import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cubin_loader.errors import FetchError
from cubin_loader.settings import Settings
from cubin_loader.store import installed, references, revocations, sidecars
from cubin_loader.store.cache import Cache, CorruptError, Kind
from cubin_loader.store.cubins import Cubins
from cubin_loader.store.manifests import Opened, open_manifest
from kernel_manifest.errors import CubinLoaderError
from kernel_manifest.schema import KernelEntry
from kernel_manifest.source_layout import digest

HASHED: tuple[Kind, ...] = ("cubins", "manifests")
CORRUPT = "corrupt"
_KINDS: tuple[Kind, ...] = (*HASHED, "references", "revocations")
_ABANDONED_SECONDS = 3600  # no writer holds a partial file this long


class Entry(NamedTuple):
    used: float
    size: int
    path: Path


def entries(paths: list[Path]) -> list[Entry]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):  # another process has pruned it
            status = path.stat()
            found.append(Entry(status.st_mtime, status.st_size, path))
    return found


def prune(cache: Cache, older_than: float = math.inf, max_bytes: float = math.inf) -> list[Entry]:
    """Removes what was used longest ago, until both limits hold. Cubins go before manifests."""
    now = time.time()
    kept = [entry for kind in HASHED for entry in sorted(entries(cache.entries(kind)))]
    total = sum(entry.size for entry in kept)
    removed = [entry for entry in kept if now - entry.used > older_than]
    total -= sum(entry.size for entry in removed)
    for entry in kept:
        if total > max_bytes and now - entry.used <= older_than:
            removed.append(entry)
            total -= entry.size
    removed += [e for e in entries(cache.partial_files()) if now - e.used > _ABANDONED_SECONDS]
    for entry in removed:
        entry.path.unlink(missing_ok=True)
    for path in cache.entries("references"):
        reference = references.read_slot(cache, path.stem)
        if reference and not cache.path("manifests", reference.sha256).exists():
            path.unlink(missing_ok=True)
    return removed


class Damage(NamedTuple):
    kind: Kind
    path: Path
    fault: str  # CORRUPT, or why it cannot be read


def examine(cache: Cache) -> tuple[int, list[Damage]]:
    """How many files there are, and those that are not known to be sound."""
    try:
        files = [(kind, path) for kind in _KINDS for path in cache.entries(kind)]
    except OSError as error:
        raise FetchError(cache.unreadable(error)) from None
    faults = ((kind, path, _fault(cache, kind, path.stem)) for kind, path in files)
    return len(files), [Damage(kind, path, fault) for kind, path, fault in faults if fault]


def _fault(cache: Cache, kind: Kind, key: str) -> str | None:
    try:
        if kind in HASHED:
            cache.read(kind, key, touch=False)
        elif (data := cache.load(kind, key)) is not None:
            if kind == "references" and not references.read_slot(cache, key):
                return CORRUPT
            if kind == "revocations" and not revocations.unwrap(data, key):
                return CORRUPT
    except CorruptError:
        return CORRUPT
    except OSError as error:
        return f"unreadable ({error.strerror})"
    return None


class Repair(NamedTuple):
    left: dict[Path, str]  # with what to do about each
    removed: list[Path]


def repair(damaged: Collection[Damage], settings: Settings) -> Repair:
    """Fetches each file again. A corrupt one that surely no known pack has is removed."""
    cache, outcome = Cache(settings.cache), Repair({}, [])
    packs, closed = _known_packs(settings)  # opening a pack mends its manifest
    by_manifest = {digest(opened.data): opened for opened in packs}
    wanted = {damage.path.stem for damage in damaged}
    owners: dict[str, list[tuple[Opened, KernelEntry]]] = {}
    for opened in packs:
        for sha256, kernel in {k.sha256: k for k in opened.manifest.kernels}.items():
            if sha256 in wanted:
                owners.setdefault(sha256, []).append((opened, kernel))
    for kind, path, _ in damaged:
        key, causes = path.stem, []
        for opened, kernel in owners.get(key, ()) if kind == "cubins" else ():
            try:
                Cubins(opened, settings).get(kernel, must_cache=True)
            except FetchError as error:
                causes.append(str(error))
        try:
            if kind == "manifests" and key in by_manifest and _fault(cache, kind, key):
                cache.write(kind, key, by_manifest[key].data)
            elif kind == "revocations" and key in by_manifest:
                causes.append("fetch or import its pack again, with its publisher's key")
                sidecars.update_revocations(by_manifest[key], settings)
            if not (fault := _fault(cache, kind, key)):
                continue
            if fault != CORRUPT:
                causes.insert(0, f"{fault}; mend its rights, or remove it")
            if causes := causes or (closed if kind != "references" else []):
                outcome.left[path] = causes[0]
            else:
                path.unlink(missing_ok=True)
                outcome.removed.append(path)
        except (CubinLoaderError, OSError) as error:
            outcome.left[path] = str(error)
    return outcome


def _known_packs(settings: Settings) -> tuple[list[Opened], list[str]]:
    """Those that open, and why each of the others does not."""
    settings = replace(settings, lock=None)  # it limits what may run, and nothing is run
    packs, closed = [], []
    locations = [pack.label for pack in installed.everything(settings)]
    try:
        known = references.references(Cache(settings.cache))
        locations += [f"{r.key}#sha256={r.sha256}" for r in known if "://" in r.key]
    except OSError as error:
        closed.append(Cache(settings.cache).unreadable(error))
    for location in dict.fromkeys(locations):
        try:
            packs.append(open_manifest(location, replace(settings, trust="any")))
        except CubinLoaderError as error:
            closed.append(f"it may be of {location}, which does not open: {error}")
    return packs, closed
