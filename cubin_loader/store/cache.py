"""The content-addressed cache.

It is correct with no locks: a file is renamed into place whole, and is hashed on every read. Locks
only save duplicate downloads.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from cubin_loader.files import PARTIAL_SUFFIX, locked, set_mode, write_atomically
from cubin_loader.settings import NO_CACHE
from kernel_manifest import limits
from kernel_manifest.schema import SHA256
from kernel_manifest.source_layout import digest

Kind = Literal["cubins", "manifests", "references", "revocations"]

FORMAT = "v1"
_LARGEST = max(limits.CUBIN_BYTES, limits.DOCUMENT_BYTES)
_TOUCH_SECONDS = 3600  # a file's mtime says when it was last used, to this precision
_MOVES = 3
_UPDATE_SECONDS = 10.0


class CorruptError(Exception):
    """A cached file is not what its name says."""


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._root = folder / FORMAT

    def path(self, kind: Kind, key: str) -> Path:
        return self._root / f"{kind}/{key}{_suffix(kind)}"

    def has(self, kind: Kind, key: str) -> bool:
        return os.access(f"{self._root}/{kind}/{key}{_suffix(kind)}", os.R_OK)

    def can_enter(self) -> bool:
        return os.access(self._root, os.X_OK)

    def load(self, kind: Kind, key: str, *, touch: bool = False) -> bytes | None:
        """A file's bytes, or None if there is no such file. Raises if that cannot be told."""
        path = self.path(kind, key)
        try:
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                data = file.read() if status.st_size <= _LARGEST else b""
        except (FileNotFoundError, NotADirectoryError):
            return None
        if touch and time.time() - status.st_mtime > _TOUCH_SECONDS:
            with suppress(OSError):
                os.utime(path)
        return data

    def read(self, kind: Kind, sha256: str, *, touch: bool = True) -> bytes | None:
        """Like `load`, for a file that is named by its hash."""
        data = self.load(kind, sha256, touch=touch)
        if data is not None and digest(data) != sha256:
            raise CorruptError(f"{self.path(kind, sha256)} is corrupt")
        return data

    def write(self, kind: Kind, key: str, data: bytes) -> None:
        path = self.path(kind, key)
        mode = self.make(path.parent) & 0o666
        self.make(scratch := self._root / "partial")
        for moves_left in reversed(range(_MOVES)):
            try:
                write_atomically(path, data, scratch=scratch, mode=mode)
                break
            except FileNotFoundError:  # a rival took our partial file for an orphan, or no rename
                if self.load(kind, key) == data:
                    break
                if not moves_left:
                    raise
        # What killed processes left. A live writer that loses its file finds ours in place.
        with suppress(OSError):
            for orphan in scratch.glob(f"{path.name}.*.part"):
                orphan.unlink(missing_ok=True)

    @contextmanager
    def lock(self, sha256: str, seconds: float) -> Iterator[None]:
        """For one download. Hashes share 4096 lock files, so that they stay few."""
        with self._lock(sha256[:3], seconds):
            yield

    @contextmanager
    def updating(self) -> Iterator[None]:
        """For reading, changing and writing a file that is not named by its hash."""
        with self._lock("update", _UPDATE_SECONDS):
            yield

    def make(self, folder: Path) -> int:
        """What is inside takes the mode of the cache's own folder, so that users can share it."""
        if not folder.is_dir():
            self.folder.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(self.folder.stat().st_mode)
        for inner in (self._root, folder):
            with suppress(FileExistsError):
                inner.mkdir()
                set_mode(inner, mode & ~stat.S_ISVTX)
        return mode

    def entries(self, kind: Kind) -> list[Path]:
        """Only the files that the cache itself wrote."""
        return self._own(kind, SHA256 + re.escape(_suffix(kind)))

    def partial_files(self) -> list[Path]:
        return self._own("partial", rf"{SHA256}\.(cubin|json){PARTIAL_SUFFIX}")

    def unreadable(self, error: OSError) -> str:
        return (
            f"cannot read the cache at {self.folder} ({error.strerror}); "
            "mend its rights, or set CUBIN_LOADER_CACHE to another folder"
        )

    def unwritable(self, error: OSError) -> str:
        cause = f"cannot write to the cache at {self.folder} ({error.strerror})"
        if self.folder == NO_CACHE:
            cause = "there is no cache, since HOME is not set"
        return f"{cause}; set CUBIN_LOADER_CACHE to a writable folder with free space"

    @contextmanager
    def _lock(self, name: str, seconds: float) -> Iterator[None]:
        """Waits up to `seconds` for the lock. Where it cannot be had, goes on without it."""
        path = self._root / "locks" / f"{name}.lock"
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(locked(path, seconds, self.make(path.parent) & 0o666))
            yield

    def _own(self, folder: str, pattern: str) -> list[Path]:
        try:
            with os.scandir(self._root / folder) as found:
                own = [
                    e.path for e in found if re.fullmatch(pattern, e.name) and not e.is_symlink()
                ]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return list(map(Path, sorted(own)))


def _suffix(kind: Kind) -> str:
    return ".cubin" if kind == "cubins" else ".json"
