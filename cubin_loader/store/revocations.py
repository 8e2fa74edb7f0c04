"""Quirk rules that a publisher adds to a released pack: `NAME-VERSION.quirks.json`.

The file holds its own signatures, so that it is replaced in one step. It is checked on its way into
the cache, where it lies under its manifest's hash and so binds the pack however that is opened.
"""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from cubin_loader.errors import SettingsError, TrustError
from cubin_loader.settings import Settings, warn_once
from cubin_loader.store import signing
from cubin_loader.store.cache import Cache
from cubin_loader.store.manifests import Opened
from cubin_loader.store.sources import configured_sources
from cubin_loader.store.sources.base import MissingError, SourceError, distinct
from kernel_manifest import documents, limits, quirks
from kernel_manifest import source_layout as layout
from kernel_manifest.errors import ManifestError, Problem
from kernel_manifest.schema import Line, Name, QuirkRule, Record, Sha256

_PURPOSE = b"cubin-loader revocations 1\0"


class Revocations(Record, frozen=True):
    schema_version: Literal[1]
    manifest: Sha256
    serial: int  # rises with each change, so that a stale mirror cannot lift a rule
    quirks: tuple[QuirkRule, ...]
    lifted: tuple[Name, ...] = ()  # tells a rule that was taken back from one that is lost
    ed25519: tuple[Line, ...] = ()


class _Cached(Record, frozen=True):
    """With its hash, so that damage shows without the publisher's key."""

    schema_version: Literal[1]
    sha256: Sha256
    file: bytes


def parse(data: bytes, origin: str = "the file of revocations") -> Revocations:
    file = documents.decode_json(data, Revocations, origin)
    paths = (f"$.quirks[{index}]" for index in range(len(file.quirks)))
    if problems := [p for found in map(quirks.rule_problems, file.quirks, paths) for p in found]:
        raise ManifestError.listing(origin, problems)
    return file


def in_force(opened: Opened, settings: Settings) -> tuple[QuirkRule, ...]:
    """From the cache, and from folders and bundles that are used in place. Makes no request."""
    cache, label = Cache(settings.cache), opened.manifest.label
    copies, kept = [], None
    try:
        kept = cached(opened, cache)
    except OSError as error:
        if cache.can_enter():  # if not, writing the first cubin will warn
            warn_once(f"kernels of {label} may be revoked, but {cache.unreadable(error)}")
    for source in distinct([opened.home, *configured_sources(settings)]):
        try:
            if not source.remote:
                copies.append(source.read(layout.revocations_file(label), limits.DOCUMENT_BYTES, 0))
        except MissingError:
            continue
        except SourceError as error:
            warn_once(f"kernels of {label} may be revoked, but {source} cannot be read: {error}")
    new = [adopt(data, opened, settings, strict=False) for data in copies if data != kept]
    files = [parse(data) for data in (kept, *new) if data]
    return max(files, key=lambda file: file.serial).quirks if files else ()


def cached(opened: Opened, cache: Cache) -> bytes | None:
    key = layout.digest(opened.data)
    stored = cache.load("revocations", key)
    if stored is None:
        return None
    if data := unwrap(stored, key):
        return data
    warn_once(
        f"the revocations of {opened.manifest.label} are corrupt in the cache, and not in force; "
        "run `cubin-loader verify --repair`"
    )
    return None


def unwrap(stored: bytes, manifest: str) -> bytes | None:
    """The publisher's file in one of the cache's, if that is sound."""
    with suppress(ManifestError):
        kept = documents.decode_generated(stored, _Cached, "")
        if kept.sha256 == layout.digest(kept.file) and parse(kept.file).manifest == manifest:
            return kept.file
    return None


def newest(copies: Iterable[bytes | None], opened: Opened, settings: Settings) -> bytes | None:
    """The latest that can be trusted, or else the latest, for whoever has the key."""

    def rank(data: bytes) -> tuple[bool, bool, int]:
        file = parse(data)
        is_own = file.manifest == layout.digest(opened.data)
        return is_own, _is_signed(data, settings.keys), file.serial

    return max(filter(None, copies), key=rank, default=None)


def overlooked(copies: Iterable[bytes | None], latest: bytes | None) -> list[str]:
    """The ids in the other copies that the latest neither has nor lifts: it was made elsewhere."""
    if not latest:
        return []
    file = parse(latest)
    others = [
        other for other in map(parse, filter(None, copies)) if other.manifest == file.manifest
    ]
    ids = {rule.id for other in others for rule in other.quirks}
    return sorted(ids.difference(file.lifted, (rule.id for rule in file.quirks)))


def prevailing(copies: Sequence[bytes | None], opened: Opened, settings: Settings) -> bytes | None:
    """The newest, with a warning if that costs a rule."""
    if lost := overlooked(copies, latest := newest(copies, opened, settings)):
        warn_once(
            f"the latest revocations of {opened.manifest.label} lack {', '.join(lost)}, which "
            "nobody lifted. Tell the publisher; until then, put it in CUBIN_LOADER_QUIRKS"
        )
    return latest


def adopt(
    data: bytes | None, opened: Opened, settings: Settings, *, strict: bool = True
) -> bytes | None:
    """The file, if it can be trusted. If not, it warns, or raises where the publisher is known."""
    if not data or not (fault := _fault(data, opened, settings)):
        return data
    message = f"the revocations of {opened.manifest.label} are not in force: {fault}"
    if strict and opened.signature:
        raise TrustError(message)
    warn_once(message)
    return None


def keep(data: bytes | None, opened: Opened, settings: Settings) -> None:
    """Puts an adopted file in the cache, unless a later one is there."""
    cache = Cache(settings.cache)
    if data:
        with cache.updating():
            if prevailing([before := cached(opened, cache), data], opened, settings) != before:
                stored = documents.encode(_Cached(1, layout.digest(data), data))
                cache.write("revocations", layout.digest(opened.data), stored)


def amend(
    old: bytes | None,
    opened: Opened,
    rules: Sequence[QuirkRule],
    lifted: Sequence[str],
    private_keys: Sequence[Path],
    settings: Settings,
) -> bytes:
    """`old` with these rules added or replaced by id, and those lifted taken out, signed anew."""
    manifest, sha256 = opened.manifest, layout.digest(opened.data)
    if problems := list(_misses(rules, opened)):
        raise ManifestError.listing(f"the quirk file, for {manifest.label},", problems)
    before = parse(old) if old else Revocations(1, sha256, 0, ())
    if old and not (before.manifest == sha256 and _is_signed(old, settings.keys, private_keys)):
        raise TrustError(
            f"none of these keys signed the revocations that {manifest.label} has, so they are not "
            "signed anew. Name their signer's public key in CUBIN_LOADER_KEYS, or remove the file"
        )
    if unknown := set(lifted) - {rule.id for rule in before.quirks}:
        known = ", ".join(rule.id for rule in before.quirks) or "none"
        raise SettingsError(f"there is no revocation {min(unknown)!r} to lift; there are: {known}")
    replaced = {*lifted, *(rule.id for rule in rules)}
    kept = [rule for rule in before.quirks if rule.id not in replaced]
    # The time keeps the serial rising even if the file before this one was lost.
    serial = max(before.serial + 1, int(time.time()))
    gone = {*before.lifted, *lifted}.difference(rule.id for rule in rules)
    file = Revocations(1, sha256, serial, (*kept, *rules), tuple(sorted(gone)))
    signatures = signing.signatures_of(_message(documents.encode(file)), private_keys)
    return documents.encode(msgspec.structs.replace(file, ed25519=signatures))


def _misses(rules: Sequence[QuirkRule], opened: Opened) -> Iterable[Problem]:
    manifest, index = opened.manifest, quirks.KernelIndex(opened.manifest.kernels)
    for number, rule in enumerate(rules):
        if rule.when.pack not in (None, manifest.name):
            yield Problem(f"$.quirks[{number}]", f"is for another pack, {rule.when.pack}")
        elif not index.named_by(rule):
            mistake = quirks.likely_mistake(rule, manifest, index) or "no kernel fits all its keys"
            yield Problem(f"$.quirks[{number}]", f"hits nothing: {mistake}")


def _fault(data: bytes, opened: Opened, settings: Settings) -> str | None:
    try:
        if parse(data).manifest != layout.digest(opened.data):
            return "they are for another manifest of that name. Check the sources"
        if settings.trust == "any" or _is_signed(data, settings.keys):
            return None
    except (ManifestError, SettingsError) as error:
        return str(error)
    return (
        "no trusted key signed them. Set CUBIN_LOADER_KEYS to the publisher's public key, and "
        "fetch or import the pack again"
    )


def _is_signed(data: bytes, public_keys: Sequence[Path], private_keys: Sequence[Path] = ()) -> bool:
    return signing.is_signed(_message(data), parse(data).ed25519, public_keys, private_keys)


def _message(data: bytes) -> bytes:
    """What is signed: the document less its signatures, in one spelling."""
    document = {key: value for key, value in json.loads(data).items() if key != "ed25519"}
    return _PURPOSE + json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
