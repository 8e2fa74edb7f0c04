"""The packs that `bundle import` has put in the cache, as a source."""

from cubin_loader.errors import FetchError
from cubin_loader.store import references
from cubin_loader.store.cache import Cache, CorruptError
from cubin_loader.store.sources.base import MissingError, Source, SourceError
from kernel_manifest import source_layout as layout


class Imported(Source):
    """It serves no blobs, since the cubins are in the cache already."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def read(self, name: str, limit: int, seconds: float) -> bytes:
        try:
            data = self._read(name)
        except CorruptError as error:
            raise SourceError(f"{error}; import its bundle again") from None
        except OSError as error:
            raise SourceError(self._cache.unreadable(error)) from None
        if not data:
            raise MissingError("not in any bundle that was imported")
        return data

    def _read(self, name: str) -> bytes | None:
        label = layout.label_of(name)
        reference = references.recall(self._cache, layout.manifest_file(label)) if label else None
        if not (label and reference):
            return None
        if name == reference.key:
            return self._cache.read("manifests", reference.sha256)
        return {
            layout.signature_file(reference.key): reference.signature,
            layout.qualified_file(label): reference.qualified,
        }.get(name)

    def names(self) -> list[str]:
        try:
            return [reference.key for reference in references.references(self._cache)]
        except OSError as error:
            raise FetchError(self._cache.unreadable(error)) from None

    def __str__(self) -> str:
        return f"{self._cache.folder} (imported)"
