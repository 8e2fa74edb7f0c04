"""The files that a build reads, under names that are the same on every machine."""

import importlib.util
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cubin_loader.errors import BuildError
from kernel_manifest.source_layout import digest


class Files:
    """A name is a path from the pack's folder, or starts with an include such as `package:path`."""

    def __init__(self, folder: Path, include: Sequence[str]) -> None:
        self.folder = folder
        self.include = {name: _locate(folder, name) for name in include}
        self._hashes: dict[str, str | None] = {}

    def path(self, name: str) -> Path:
        for prefix, folder in self.include.items():
            if name.startswith(f"{prefix}/"):
                return folder / name.removeprefix(f"{prefix}/")
        return self.folder / name

    def hashes(self, names: Iterable[str]) -> dict[str, str | None]:
        """None for a file that is gone."""
        return {name: self._hash(name) for name in names}

    def _hash(self, name: str) -> str | None:
        if name not in self._hashes:
            path = self.path(name)
            self._hashes[name] = digest(_as_compiled(path)) if path.is_file() else None
        return self._hashes[name]


def _as_compiled(path: Path) -> bytes:
    if path.suffix == ".cubin":
        return path.read_bytes()
    # A checkout with Windows line endings builds the same cubins.
    return path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _locate(folder: Path, name: str) -> Path:
    if not (found := re.fullmatch(r"([A-Za-z_]\w*):(.*)", name)):
        return folder / name
    package = importlib.util.find_spec(found[1])  # finds it, and runs none of its code
    if not (package and package.submodule_search_locations):
        raise BuildError(
            f"include {name!r} needs the Python package {found[1]}, which is not installed. "
            "Install it beside cubin-loader; `pip install --no-deps` is enough for its headers"
        )
    places = [Path(root, found[2]) for root in package.submodule_search_locations]
    if not (place := next(filter(Path.is_dir, places), None)):
        raise BuildError(f"include {name!r} is no folder: there is no {places[0]}")
    return place
