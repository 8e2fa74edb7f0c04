"""A folder as a source."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubin_loader.errors import FetchError
from cubin_loader.files import locked, write_atomically
from cubin_loader.store.sources.base import MissingError, SourceError, Target, TooLargeError
from kernel_manifest import documents

_LOCK_FILE = ".publish.lock"


class Folder(Target):
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, name: str, limit: int, seconds: float) -> bytes:
        try:
            data = documents.read_past(self.path / name, limit)
        except FileNotFoundError:
            raise MissingError(f"no such {'file' if self.has('') else 'folder'}") from None
        except OSError as error:
            raise SourceError(error.strerror) from None
        if len(data) > limit:
            raise TooLargeError(limit)
        return data

    def has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.R_OK)

    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        write_atomically(self.path / name, data, replace=replace)

    @contextmanager
    def transaction(self, message: str, seconds: float) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / _LOCK_FILE, seconds):
            yield

    def names(self) -> list[str]:
        try:
            return [path.name for path in self.path.iterdir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise FetchError(f"cannot list {self}: {error.strerror}. Check its rights") from None

    def __str__(self) -> str:
        return str(self.path)
