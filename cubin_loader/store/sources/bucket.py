"""Object stores such as s3://, through fsspec. Credentials come from the store's usual places."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult

from cubin_loader.store.sources.base import (
    DeniedError,
    MissingError,
    PerProcess,
    Remote,
    SourceError,
    Target,
    TooLargeError,
    UnreachableError,
)


class Bucket(Remote, Target):
    denies_missing_files = True  # to whoever may not list it

    def __init__(self, url: SplitResult) -> None:
        super().__init__(url)
        self._located = PerProcess(self._connect)

    def read(self, name: str, limit: int, seconds: float) -> bytes:
        with self._store() as (system, root):
            data = self._first_bytes(system, f"{root}/{name}", limit + 1)
        if len(data) > limit:
            raise TooLargeError(limit)
        return data

    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        with self._store() as (system, root):
            system.pipe_file(f"{root}/{name}", data, mode="overwrite" if replace else "create")

    def _connect(self) -> tuple[Any, str]:
        try:
            import fsspec

            return tuple(fsspec.url_to_fs(self.url.geturl()))
        except (ImportError, ValueError) as error:
            raise SourceError(
                f"{self.url.scheme}:// needs its fsspec back end ({error}). Install cubin-loader "
                "with the `s3` extra, or with the `fsspec` extra and that store's package"
            ) from None

    def _first_bytes(self, system: Any, path: str, count: int) -> bytes:
        return bytes(system.cat_file(path, start=0, end=count))

    @contextmanager
    def _store(self) -> Iterator[tuple[Any, str]]:
        try:
            yield self._located()
        except (SourceError, FileExistsError):
            raise
        except Exception as error:  # each back end has errors of its own
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> Exception:
        """Names the kind of error only, since its text may quote a signed address."""
        if isinstance(error, FileNotFoundError):
            return MissingError("no such object or bucket")
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return DeniedError("access was denied; check the store's credentials")
        if "PreconditionFailed" in type(error.__cause__).__name__ + str(error.__cause__):
            return FileExistsError()  # s3fs tells this only by a field that not all stores send
        return UnreachableError(f"the store failed with {type(error).__name__}")
