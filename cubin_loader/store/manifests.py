"""From what a user typed (a name, path, bundle or URL) to a manifest that can be trusted."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cubin_loader.errors import FetchError, TrustError
from cubin_loader.settings import Settings, warn_once
from cubin_loader.store import installed, lockfile, references, signing
from cubin_loader.store.cache import Cache, CorruptError
from cubin_loader.store.download import Deadline, download
from cubin_loader.store.sources import configured_sources, open_source, split_location
from cubin_loader.store.sources.archive import Archive
from cubin_loader.store.sources.base import Source, distinct
from cubin_loader.store.sources.folder import Folder
from cubin_loader.store.sources.wheels import EMBEDDED
from kernel_manifest import limits
from kernel_manifest import source_layout as layout
from kernel_manifest.errors import ManifestError
from kernel_manifest.reading import read_manifest
from kernel_manifest.schema import PACK_NAME, PACK_VERSION, SHA256, Manifest

_NAME = re.compile(rf"({PACK_NAME})(?:(?:-|==)({PACK_VERSION}))?")


@dataclass(frozen=True)
class Request:
    """The places to ask for a manifest, the first of which is its home."""

    places: Sequence[Source]
    file: str
    sha256: str | None
    name: str | None = None  # if it was asked for by name

    @property
    def address(self) -> str:
        return self.places[0].address(self.file)

    @property
    def location(self) -> str:
        """What opens it again. It holds no credentials."""
        home = self.places[0]
        place = self.name or (str(home) if isinstance(home, Archive) else self.address)
        return place + (f"#sha256={self.sha256}" if self.sha256 else "")


@dataclass(frozen=True)
class Opened:
    manifest: Manifest
    data: bytes
    signature: bytes | None  # only if it was checked
    request: Request

    @property
    def home(self) -> Source:
        return self.request.places[0]


def open_manifest(location: str, settings: Settings, *, refresh: bool = False) -> Opened:
    """A remote manifest is read from the cache if it is there, unless `refresh` is set."""
    pins = lockfile.read_pins(settings.lock)
    return _open(_request(location, pins, settings), pins, settings, refresh)


def open_bundled(archive: Archive, sha256: str, settings: Settings) -> Opened:
    pins = lockfile.read_pins(settings.lock)
    return _open(Request([archive], _only_pack_in(archive)[1], sha256), pins, settings, False)


def _open(
    request: Request, pins: dict[str, lockfile.Pin], settings: Settings, refresh: bool
) -> Opened:
    reader = _Reader(request, settings)
    opened = reader.remote(refresh) if request.places[0].remote else reader.fetch()
    pin = pins.get(opened.manifest.name)
    if settings.lock and not (pin and pin.sha256 == layout.digest(opened.data)):
        raise _unpinned(opened, pin, settings.lock)
    return opened


def is_cached(opened: Opened, settings: Settings) -> bool:
    """Whether this remote manifest would open again with no request."""
    again = _Reader(opened.request, settings).recall()
    return again is not None and again.data == opened.data


def _unpinned(opened: Opened, pin: lockfile.Pin | None, lock: Path) -> TrustError:
    manifest, request = opened.manifest, opened.request
    pinned = f"no {manifest.name} pack"
    if pin:
        same_version = pin.version == manifest.version
        pinned = f"{manifest.name}-{pin.version}{' with other contents' * same_version}"
    return TrustError(
        f"{request.address} is refused: {lock} pins {pinned}. To pin this one, "
        f"run: cubin-loader lock {shlex.quote(request.location)} --file {shlex.quote(str(lock))}"
    )


def _request(location: str, pins: dict[str, lockfile.Pin], settings: Settings) -> Request:
    text, marked, sha256 = location.strip().partition("#sha256=")
    if marked and not re.fullmatch(SHA256, sha256 := sha256.lower()):
        raise TrustError(f"#sha256= needs 64 hex digits, and has {len(sha256)} characters")
    if named := _NAME.fullmatch(text):
        name, version = named.groups()
        pin = pins.get(name)
        fits = pin and version in (None, pin.version)
        return _by_name(name, version, sha256 or None, pin if fits else None, settings)
    source, file = split_location(text, settings)
    if isinstance(source, Folder) and not file.lower().endswith(".json"):
        source, file = _only_pack_in(open_source(str(source.path / file), settings))
    if not sha256 and (match := layout.MANIFEST_FILE.fullmatch(file)) and match["name"] in pins:
        pin = pins[match["name"]]
        sha256 = pin.sha256 if source.remote and pin.version == match["version"] else ""
    return Request([source], file, sha256 or None)


def _by_name(
    name: str, version: str | None, sha256: str | None, pin: lockfile.Pin | None, settings: Settings
) -> Request:
    version = pin.version if pin else version
    if found := installed.find(name, version, settings):
        return Request([found.source], found.file, sha256, found.label)
    if pin and pin.url:
        source, file = split_location(pin.url, settings)
        return Request([source], file, sha256 or pin.sha256)
    mirrors = [source for source in configured_sources(settings) if source.remote]
    if version and mirrors:
        label, pinned = f"{name}-{version}", pin.sha256 if pin else None
        return Request(mirrors, layout.manifest_file(label), sha256 or pinned, label)
    known = {pack.label for pack in installed.everything(settings)}
    raise FetchError(
        f"no pack named {name}{f'-{version}' if version else ''} is installed; there are: "
        f"{', '.join(sorted(known))}. Give a manifest's URL or path (such as ./{name}), "
        "install the pack's wheel, or import its bundle"
    )


def _only_pack_in(source: Source) -> tuple[Source, str]:
    files = [pack.file for pack in installed.listed_in(source)]
    if len(files) > 1:
        raise FetchError(f"{source} holds several packs; give the path of one: {', '.join(files)}")
    if not files:
        raise FetchError(
            f"{source} is not a bundle, or a folder with a NAME-VERSION.json in it. Check the path"
        )
    return source, files[0]


class _Reader:
    def __init__(self, request: Request, settings: Settings) -> None:
        self._request, self._settings = request, settings
        self._cache = Cache(settings.cache)
        self._deadline = Deadline(settings.timeout)
        home = request.places[0]
        unvouched = home.remote and not request.sha256 and settings.trust != "any"
        embedded = isinstance(home, Folder) and home.path == EMBEDDED
        self._needs_signature = unvouched or (settings.trust == "signed" and not embedded)
        if self._needs_signature and not settings.keys:
            raise TrustError(
                f"{request.address} has no trusted signature, and a cubin is code. Set "
                "CUBIN_LOADER_KEYS to its publisher's public key"
                + ", or add #sha256=HASH (`publish` prints it) to the URL, or opt out with "
                "CUBIN_LOADER_TRUST=any" * (settings.trust != "signed")
            )

    def remote(self, refresh: bool) -> Opened:
        refresh = refresh and not self._settings.offline and not self._request.sha256
        if not refresh and (opened := self.recall()):
            return opened
        key = self._request.address
        with self._cache.lock(layout.digest(key.encode()), self._deadline.left() / 2):
            if not refresh and (opened := self.recall()):
                return opened
            opened = self.fetch()
            try:
                # A read that no signature vouched for must not displace one that has a signature.
                displace = opened.signature is not None
                references.remember(
                    self._cache, key, opened.data, opened.signature, displace_signed=displace
                )
            except OSError as error:
                warn_once(f"{self._cache.unwritable(error)}. Until then, each start fetches anew")
        return opened

    def recall(self) -> Opened | None:
        request, cache = self._request, self._cache
        # A signature vouches for an imported copy too.
        for key in (request.address, request.file)[: 1 + self._needs_signature]:
            with suppress(CorruptError, OSError, TrustError, ManifestError):
                pinned = request.sha256 and not self._needs_signature
                reference = None if pinned else references.recall(cache, key)
                sha256 = request.sha256 or (reference.sha256 if reference else None)
                if sha256 and (data := cache.read("manifests", sha256)):
                    if not self._needs_signature:
                        return Opened(self._parse(data), data, None, request)
                    if reference and reference.signature:
                        return self._signed(self._parse(data), data, reference.signature)
        return None

    def fetch(self) -> Opened:
        request, settings = self._request, self._settings
        places = list(request.places)
        if request.sha256 and places[0].remote:  # any mirror will do, since the hash vouches for it
            places = distinct((*configured_sources(settings), *places))
        data = self._download(request.file, limits.DOCUMENT_BYTES, places)
        manifest = self._parse(data)
        if not self._needs_signature:
            return Opened(manifest, data, None, request)
        try:
            file = layout.signature_file(request.file)
            signature = self._download(file, signing.SIGNATURE_BYTES, places)
        except FetchError as error:
            raise TrustError(f"{request.address} needs a signature, and {error}") from None
        return self._signed(manifest, data, signature)

    def _download(self, file: str, limit: int, places: Sequence[Source]) -> bytes:
        expected = self._request.sha256 if file == self._request.file else None
        mismatches = []

        def accept(data: bytes) -> bytes:
            not_a_page(data)
            if expected and expected != (actual := layout.digest(data)):
                mismatches.append(actual)
                raise TrustError(f"its hash is {actual}, and {expected} was asked for")
            return data

        try:
            return download(file, limit, accept, places, self._deadline, self._settings.offline)
        except FetchError as answers:
            if mismatches:
                raise TrustError(f"{file} is not the one that was pinned:\n{answers}") from None
            remedy = "Check the address"
            if self._settings.offline and places[0].remote:
                remedy = (
                    "It is not in the cache, or is corrupt there. With a network and this cache, "
                    f"run: cubin-loader fetch {shlex.quote(self._request.location)} --all"
                )
            raise FetchError(f"no source gave {file}:\n{answers}\n{remedy}") from None

    def _parse(self, data: bytes) -> Manifest:
        return read_manifest(data, self._request.address)

    def _signed(self, manifest: Manifest, data: bytes, signature: bytes) -> Opened:
        request = self._request
        signing.verify(data, signature, self._settings.keys, request.address)
        claimed = layout.MANIFEST_FILE.fullmatch(request.file)
        if claimed and request.file != layout.manifest_file(manifest.label):
            raise TrustError(f"{request.address} is refused: it is {manifest.label}, renamed")
        return Opened(manifest, data, signature, request)


def not_a_page(data: bytes) -> bytes:
    if data.lstrip().startswith(b"<"):
        raise FetchError(layout.WEB_PAGE)
    return data
