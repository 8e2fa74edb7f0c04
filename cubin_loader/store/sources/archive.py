"""A bundle as a source."""

import os
import zipfile
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from cubin_loader.errors import FetchError
from cubin_loader.store.sources.base import MissingError, Source, SourceError, TooLargeError
from kernel_manifest import documents, limits
from kernel_manifest.schema import Line, Record, Sha256, VersionText

BUNDLE_INDEX = "bundle.json"
_NAME_LENGTHS = 26  # in a zip member's header, where the lengths of its last two parts lie


class BundleIndex(Record, frozen=True):
    """A bundle is an uncompressed zip of a source folder, with this as `bundle.json`."""

    schema_version: Literal[1]
    manifest: Line
    sha256: Sha256
    gpus: tuple[VersionText, ...]  # none means all
    cubins: tuple[Sha256, ...]


class Archive(Source):
    """A bundle, read in place. Members are looked up by name and never extracted."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @staticmethod
    def lies_at(path: Path) -> bool:
        return os.path.isfile(path)  # noqa: PTH113 - `is_file` raises under a closed folder

    @cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                return {info.filename: info for info in archive.infolist()}
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise SourceError(f"not a bundle, or one that was cut short ({error})") from None

    def read(self, name: str, limit: int, seconds: float) -> bytes:
        if not (info := self._members.get(name)):
            raise MissingError("not in this bundle")
        if info.compress_type != zipfile.ZIP_STORED:
            raise SourceError("the bundle was repacked; use it as `bundle export` wrote it")
        if info.file_size > limit:
            raise TooLargeError(limit)
        # Each read has a file of its own, so threads and forked processes share no position.
        try:
            with self.path.open("rb") as file:
                file.seek(info.header_offset + _NAME_LENGTHS)
                lengths = file.read(4)
                file.seek(sum(int.from_bytes(lengths[i : i + 2], "little") for i in (0, 2)), 1)
                data = file.read(info.file_size)
        except (OSError, ValueError) as error:
            raise SourceError(f"the bundle cannot be read ({error})") from None
        if zlib.crc32(data) != info.CRC:
            raise SourceError("the bundle is damaged; copy it again")
        return data

    def has(self, name: str) -> bool:
        with suppress(SourceError):
            return name in self._members
        return False

    def check_names(self) -> None:
        """A zip has each name twice. A damaged one would hide its file, such as a signature."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                for info in archive.infolist():
                    archive.open(info).close()
        except (zipfile.BadZipFile, OSError, ValueError, RuntimeError) as error:
            raise FetchError(f"{self} is damaged ({error}); copy it again") from None

    def index(self) -> BundleIndex:
        try:
            data = self.read(BUNDLE_INDEX, limits.DOCUMENT_BYTES, 0)
        except SourceError as error:
            raise FetchError(
                f"cannot open {self}: {BUNDLE_INDEX}: {error}. Give a manifest (.json), "
                "a pack's name, or a file from `cubin-loader bundle export`"
            ) from None
        return documents.decode_json(data, BundleIndex, self.address(BUNDLE_INDEX))

    def names(self) -> list[str]:
        return [self.index().manifest]

    def __str__(self) -> str:
        return str(self.path)
