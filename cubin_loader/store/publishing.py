"""Adds a pack, or rules that revoke its kernels, to a folder, bucket, Hub or registry."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cubin_loader.errors import FetchError
from cubin_loader.settings import Settings
from cubin_loader.store import revocations, sidecars, signing
from cubin_loader.store.cubins import Cubins
from cubin_loader.store.manifests import Opened
from cubin_loader.store.parallel import Progress, for_each_cubin
from cubin_loader.store.sources.base import DeniedError, MissingError, Source, SourceError, Target
from cubin_loader.store.sources.wheels import Installed
from kernel_manifest import limits
from kernel_manifest import source_layout as layout
from kernel_manifest.errors import ManifestError
from kernel_manifest.schema import KernelEntry, QuirkRule
from kernel_manifest.validation import validate


@dataclass(frozen=True)
class Release:
    """A pack that has been held against its cubins, with all its files."""

    opened: Opened
    blobs: Mapping[str, bytes]  # by the cubin's hash
    beside: sidecars.Sidecars


def checked_blobs(opened: Opened, settings: Settings) -> dict[str, bytes]:
    """Reads only what lies beside the manifest, so that a cache cannot hide a missing blob."""
    cubins = Cubins(opened, replace(settings, sources=()))
    blobs: dict[str, bytes] = {}

    def blob_of(kernel: KernelEntry) -> bytes:
        if kernel.sha256 not in blobs:
            blobs[kernel.sha256] = cubins.blob(kernel)
        return blobs[kernel.sha256]

    if problems := validate(opened.manifest, blob_of):
        raise ManifestError.listing(opened.request.address, problems)
    return blobs


def prepare(
    opened: Opened,
    private_keys: Sequence[Path],
    settings: Settings,
    *,
    allow_unsigned: bool = False,
) -> Release:
    blobs = checked_blobs(opened, settings)
    beside = sidecars.gather(opened, replace(settings, sources=()), allow_unsigned=allow_unsigned)
    if private_keys:
        signatures = [beside.signature, signing.sign(opened.data, private_keys)]
        beside = beside._replace(signature=signing.merge(signatures))
    return Release(opened, blobs, beside)


def publish(
    release: Release, to: Source, settings: Settings, progress: Progress | None = None
) -> str:
    """Writes the manifest last, so whoever finds it finds the rest. Returns its address."""
    opened, beside = release.opened, release.beside
    label = opened.manifest.label
    file = layout.manifest_file(label)

    def unchanged(old: bytes | None) -> bytes:
        if old not in (None, opened.data):
            raise conflict(to.address(file))
        return opened.data

    def with_signatures(old: bytes | None) -> bytes | None:
        return signing.merge([old, beside.signature], to.address(layout.signature_file(file)))

    def newer_revocations(old: bytes | None) -> bytes | None:
        latest = revocations.newest([old, beside.revocations], opened, settings)
        if lost := ", ".join(revocations.overlooked([old, beside.revocations], latest)):
            raise SourceError(
                f"{label} was revoked in two places, and the later file lacks {lost}. Add that "
                f"with `cubin-loader revoke` in {to if latest == old else opened.home}, and "
                "publish again"
            )
        return latest

    with _changing(to, label, "Publish", settings) as place:
        unchanged(place.read(file))
        for_each_cubin(
            opened.manifest.kernels,
            lambda k: place.target.write(layout.blob_file(k.sha256), release.blobs[k.sha256]),
            progress,
        )
        unchanged(place.read(file))  # a rival may have come while the blobs went up
        if beside.revocations:
            place.update(layout.revocations_file(label), newer_revocations)
        if beside.signature:
            place.update(layout.signature_file(file), with_signatures)
        if beside.qualified:
            place.target.write(layout.qualified_file(label), beside.qualified)
        place.update(file, unchanged)
    return to.address(file)


def revoke(
    opened: Opened,
    rules: Sequence[QuirkRule],
    lifted: Sequence[str],
    private_keys: Sequence[Path],
    settings: Settings,
) -> tuple[QuirkRule, ...]:
    """Changes the revocations beside a published manifest. Returns all that are then in force."""
    label = opened.manifest.label

    def amended(old: bytes | None) -> bytes:
        return revocations.amend(old, opened, rules, lifted, private_keys, settings)

    if isinstance(opened.home, Installed):
        raise FetchError(
            f"this {label} is an installed copy; give the address where it is published"
        )
    with _changing(opened.home, label, "Revoke kernels of", settings) as place:
        if place.read(layout.manifest_file(label)) != opened.data:
            raise FetchError(f"{opened.home} does not hold this {label}; publish it there first")
        data = place.update(layout.revocations_file(label), amended)
    return revocations.parse(data or b"").quirks


def conflict(address: str) -> FetchError:
    return FetchError(
        f"{address} is already published with other contents, and a published version never "
        "changes. Raise the version in pack.toml and build again"
    )


@dataclass(frozen=True)
class _Place:
    target: Target
    seconds: float

    def read(self, name: str) -> bytes | None:
        """Where a refusal may mean no file, taking it so is safe: `update` then only creates."""
        try:
            return self.target.read(name, limits.DOCUMENT_BYTES, self.seconds)
        except MissingError:
            return None
        except DeniedError:
            if self.target.denies_missing_files:
                return None
            raise

    def update(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        for _ in range(2):
            old = self.read(name)
            try:
                if (new := change(old)) and new != old:
                    self.target.write(name, new, replace=old is not None)
            except FileExistsError:  # another publisher came first
                continue
            return new
        raise SourceError(f"{name} is there, and cannot be read; get the right to read it")


@contextmanager
def _changing(to: Source, label: str, verb: str, settings: Settings) -> Iterator[_Place]:
    try:
        if not isinstance(to, Target):
            raise SourceError("give a folder, or an address with s3://, hf:// or oci://")
        if to.remote and settings.offline:
            raise SourceError("offline mode is on; unset CUBIN_LOADER_OFFLINE")
        target = to.about(label)
        with target.transaction(f"{verb} {label}", settings.timeout):
            yield _Place(target, settings.timeout)
    except SourceError as error:
        raise FetchError(f"cannot publish to {to}: {error}") from None
