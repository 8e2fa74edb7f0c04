"""The folders that pip has installed as sources: this package's own, and each pack's wheel."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from cubin_loader.settings import warn_once
from cubin_loader.store.sources.folder import Folder

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

EMBEDDED = Path(__file__).parents[2] / "artifacts"
ENTRY_POINT_GROUP = "cubin_loader.packs"


class Installed(Folder):
    """Its cubins came with their manifest, so they serve when no configured source does."""


def installed_folders() -> Iterator[Installed]:
    """Lazy, because looking through entry points is slow."""
    yield Installed(EMBEDDED)
    seen = {EMBEDDED}
    for project, entry in entry_points(ENTRY_POINT_GROUP):
        if not (folders := _folders_of(entry.value)):
            warn_once(
                f"the pack {entry.name} is left out: its entry point, {entry.value}, names no "
                f"installed folder. Reinstall or remove {project}"
            )
        yield from (Installed(folder) for folder in folders if folder not in seen)
        seen.update(folders)


def entry_points(group: str) -> Iterator[tuple[str, "EntryPoint"]]:
    """Each with its project. importlib's fails as a whole on any package's malformed file."""
    from importlib.metadata import distributions

    for distribution in distributions():
        try:
            if group in (distribution.read_text("entry_points.txt") or ""):
                entries = distribution.entry_points.select(group=group)
                yield from ((distribution.name, entry) for entry in entries)
        except (OSError, TypeError, ValueError):
            warn_once(f"the entry points of {distribution.name} cannot be read; reinstall it")


def _folders_of(value: str) -> list[Path]:
    """Only the outermost package is looked up, since looking up an inner one would run it."""
    outer, *inner = value.partition(":")[0].strip().split(".")
    try:
        package = importlib.util.find_spec(outer)
        roots = (package and package.submodule_search_locations) or ()
        return [folder for root in roots if (folder := Path(root, *inner)).is_dir()]
    except (ImportError, OSError, ValueError):
        return []
