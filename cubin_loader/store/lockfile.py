"""A project's lock file, which pins each of its packs by the manifest's hash."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from cubin_loader.files import write_through
from kernel_manifest import documents
from kernel_manifest.schema import Line, PackName, PackVersion, Record, Sha256

DEFAULT_NAME = "cubin-loader.lock"


class Pin(Record, frozen=True):
    version: PackVersion
    sha256: Sha256
    url: Line | None = None  # of a remote manifest


class LockFile(Record, frozen=True):
    schema_version: Literal[1]
    packs: dict[PackName, Pin]


def read_pins(path: Path | None) -> dict[str, Pin]:
    if path is None:
        return {}
    return documents.decode_json(documents.read_file(path, "lock file"), LockFile, str(path)).packs


def add_pins(path: Path, pins: Mapping[str, Pin]) -> None:
    packs = (read_pins(path) if path.exists() else {}) | dict(pins)
    write_through(path, documents.encode(LockFile(1, dict(sorted(packs.items())))))
