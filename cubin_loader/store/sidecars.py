"""The files beside a manifest: its signature, its qualified record and its revocations.

A pack may lack each of them, so only a definite "not there" is taken to mean that it does.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cubin_loader.errors import FetchError
from cubin_loader.settings import Settings, warn_once
from cubin_loader.store import references, revocations, signing
from cubin_loader.store.cache import Cache
from cubin_loader.store.download import Deadline, UnservedError, download
from cubin_loader.store.manifests import Opened, is_cached, not_a_page
from cubin_loader.store.sources import configured_sources
from cubin_loader.store.sources.archive import Archive
from cubin_loader.store.sources.base import DeniedError, MissingError, Source, distinct
from cubin_loader.store.sources.imported import Imported
from cubin_loader.store.sources.wheels import Installed
from kernel_manifest import limits
from kernel_manifest import source_layout as layout

_SECOND_OPINION_SECONDS = 5.0  # a home behind a firewall must not hold up a mirror's users


class Sidecars(NamedTuple):
    signature: bytes | None
    qualified: bytes | None
    revocations: bytes | None

    def files(self, label: str) -> dict[str, bytes]:
        signature = layout.signature_file(layout.manifest_file(label))
        names = (signature, layout.qualified_file(label), layout.revocations_file(label))
        return {name: data for name, data in zip(names, self, strict=True) if data}


@dataclass
class _Answers:
    file: str
    copies: list[bytes] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # from places that said neither yes nor no
    failed: bool = False  # one of those broke, rather than refused or was not asked
    settled: bool = False  # a place that its publisher can write to said yes or no

    @property
    def known(self) -> bytes | None:
        """As a `Reference` has it."""
        return self.copies[0] if self.copies else None if self.doubts else b""

    def weigh(self, fatal: bool, remedy: str) -> None:
        if self.doubts:
            doubt = "\n".join([f"cannot tell whether there is a {self.file}:", *self.doubts])
            if fatal:
                raise FetchError(f"{doubt}\n{remedy}")
            warn_once(doubt)


def gather(opened: Opened, settings: Settings, *, allow_unsigned: bool = False) -> Sidecars:
    """All that must travel with the pack. Raises rather than leave out what may exist."""
    cache = Cache(settings.cache)
    try:
        kept = _kept(opened, cache)
        kept_revocations = revocations.cached(opened, cache)
    except OSError as error:
        if cache.can_enter():  # if not, it has never had anything for this user
            raise FetchError(cache.unreadable(error)) from None
        kept, kept_revocations = Sidecars(None, None, None), None
    remedy = "Mend that, or go on without the file with --allow-unsigned"
    if isinstance(opened.home, Archive):
        remedy = "Copy or export the bundle again"
    signed = _signatures(opened, settings)
    signature = signing.merge([*signed.copies, opened.signature, kept.signature])
    if not (signed.copies or (settings.offline and kept.signature is not None)):
        signed.weigh(not (signature or allow_unsigned), remedy)
    qualified, revoked = _qualified(opened, settings), _revocations(opened, settings)
    if not qualified.copies and not (settings.offline and kept.qualified is not None):
        qualified.weigh(qualified.failed and not (qualified.settled or allow_unsigned), remedy)
    revoked.weigh(revoked.failed and not (revoked.settled or allow_unsigned), remedy)
    return Sidecars(
        signature,
        qualified.known or kept.qualified or None,
        revocations.prevailing([*revoked.copies, kept_revocations], opened, settings),
    )


def update_revocations(opened: Opened, settings: Settings) -> None:
    """Asks every source for the pack's revocations, and puts the latest in the cache."""
    answers = _revocations(opened, settings)
    latest = revocations.prevailing(answers.copies, opened, settings)
    try:
        revocations.keep(revocations.adopt(latest, opened, settings), opened, settings)
    except OSError as error:
        raise FetchError(Cache(settings.cache).unwritable(error)) from None
    can_apply = bool(settings.keys) or settings.trust == "any"
    if answers.failed or (can_apply and not settings.offline):
        answers.weigh(
            answers.failed and can_apply and not answers.settled,
            "Mend that, or set CUBIN_LOADER_OFFLINE=1 to go on with what the cache has",
        )


def cache_manifest(opened: Opened, settings: Settings) -> None:
    """Keeps a remote manifest, with what a later `bundle export` needs to know while offline."""
    cache = Cache(settings.cache)
    signed, qualified = _signatures(opened, settings), _qualified(opened, settings)
    signature = signing.merge([opened.signature, *signed.copies]) or signed.known
    try:
        references.remember(cache, opened.request.address, opened.data, signature, qualified.known)
    except OSError as error:
        if not is_cached(opened, settings):
            raise FetchError(cache.unwritable(error)) from None


def qualified_record(opened: Opened, settings: Settings) -> bytes | None:
    """For a report, which can do without."""
    with suppress(OSError):
        return _qualified(opened, settings).known or _kept(opened, Cache(settings.cache)).qualified
    return None


def _kept(opened: Opened, cache: Cache) -> Sidecars:
    """What the cache knows of a remote manifest, from its address or from a bundle."""
    keys = (opened.request.address, opened.request.file) if opened.home.remote else ()
    found = (references.recall(cache, key) for key in keys)
    own = [r for r in found if r and r.sha256 == layout.digest(opened.data)]
    signature = references.most_known(*(r.signature for r in own))
    return Sidecars(signature, references.most_known(*(r.qualified for r in own)), None)


def _signatures(opened: Opened, settings: Settings) -> _Answers:
    file = layout.signature_file(layout.manifest_file(opened.manifest.label))
    return _ask(file, _origins(opened, settings), settings, signing.read_signatures)


def _qualified(opened: Opened, settings: Settings) -> _Answers:
    file = layout.qualified_file(opened.manifest.label)
    return _ask(file, _origins(opened, settings), settings, lambda data, origin: None)


def _revocations(opened: Opened, settings: Settings) -> _Answers:
    places = distinct([*configured_sources(settings), *opened.request.places])
    return _ask(layout.revocations_file(opened.manifest.label), places, settings, revocations.parse)


def _origins(opened: Opened, settings: Settings) -> list[Source]:
    """Where the manifest can have come from."""
    mirrors = configured_sources(settings) if opened.home.remote and opened.request.sha256 else []
    return distinct([*mirrors, *opened.request.places])


def _ask(
    file: str, places: Sequence[Source], settings: Settings, check: Callable[[bytes, str], object]
) -> _Answers:
    def accept(data: bytes) -> bytes:
        check(not_a_page(data), "it")
        return data

    answers = _Answers(file)
    for place in places:
        seconds = min(settings.timeout, _SECOND_OPINION_SECONDS if answers.settled else math.inf)
        try:
            answers.copies.append(
                download(
                    file,
                    limits.DOCUMENT_BYTES,
                    accept,
                    [place],
                    Deadline(seconds),
                    settings.offline,
                )
            )
        except UnservedError as unserved:
            [error] = unserved.errors
            if not isinstance(error, MissingError):
                excused = isinstance(error, DeniedError) or (place.remote and settings.offline)
                answers.doubts.append(str(unserved))
                answers.failed |= not excused
                continue
        answers.settled |= not isinstance(place, Installed | Imported)
    return answers
