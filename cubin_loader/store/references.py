"""Manifests kept in the cache, under the URL that they came from or as imported packs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from cubin_loader.store import signing
from cubin_loader.store.cache import Cache
from kernel_manifest import documents
from kernel_manifest import source_layout as layout
from kernel_manifest.errors import ManifestError
from kernel_manifest.schema import Line, Record, Sha256


class Reference(Record, frozen=True):
    """A file beside the manifest is None if nothing is known of it, and empty if there is none."""

    schema_version: Literal[1]
    key: Line  # a URL, or an imported manifest's file name
    sha256: Sha256
    signature: bytes | None = None
    qualified: bytes | None = None


def remember(
    cache: Cache,
    key: str,
    manifest: bytes,
    signature: bytes | None,
    qualified: bytes | None = None,
    *,
    displace_signed: bool = True,
    admit: Callable[[Reference | None], None] = lambda before: None,
) -> None:
    """Adds to what is known of this manifest. `admit` sees what the key holds, and may raise."""
    sha256 = layout.digest(manifest)
    if cache.load("manifests", sha256, touch=True) != manifest:
        cache.write("manifests", sha256, manifest)
    with cache.updating():
        admit(before := recall(cache, key))
        if before and before.sha256 == sha256:
            with suppress(ManifestError):  # a malformed signature is not worth keeping
                signature = signing.merge([before.signature, signature]) or signature
            signature = most_known(signature, before.signature)
            qualified = most_known(qualified, before.qualified)
        elif before and before.signature and not displace_signed:
            return
        if (reference := Reference(1, key, sha256, signature, qualified)) != before:
            cache.write("references", _slot(key), documents.encode(reference))


def most_known(*files: bytes | None) -> bytes | None:
    """The first file, or else "there is none", or else "not known"."""
    return next(filter(None, files), b"" if b"" in files else None)


def recall(cache: Cache, key: str) -> Reference | None:
    """None if there is none, or a corrupt one. Raises OSError if that cannot be told."""
    return read_slot(cache, _slot(key))


def read_slot(cache: Cache, slot: str) -> Reference | None:
    with suppress(ManifestError):
        if data := cache.load("references", slot):
            return documents.decode_generated(data, Reference, "")
    return None


def references(cache: Cache) -> list[Reference]:
    return [found for path in cache.entries("references") if (found := read_slot(cache, path.stem))]


def _slot(key: str) -> str:
    return layout.digest(key.encode())
