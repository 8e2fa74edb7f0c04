"""The choices that tuning has saved: one file for each GPU, driver and pack."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from cubin_loader.catalog import Catalog
from cubin_loader.errors import SettingsError
from cubin_loader.files import locked, write_atomically
from cubin_loader.settings import log
from kernel_manifest import documents
from kernel_manifest.errors import ManifestError, printable
from kernel_manifest.schema import Line, Name, PackName, Record, Sha256
from kernel_manifest.source_layout import digest
from kernel_manifest.targets import Gpu

Saved = dict[str, dict[int, tuple[str, ...]]]  # by key, and then by size


class Choice(Record, frozen=True):
    size: Annotated[int, Meta(ge=1)] = field(name="tokens")
    kernels: tuple[Name, ...]  # none if the usual choice was as fast


class TuningFile(Record, frozen=True):
    """Its words for a key and a size are the MoE layer's, which was the only user of version 1."""

    schema_version: Literal[1, 2]
    gpu: Line
    driver: Line
    pack: Sha256
    keys: dict[Line, tuple[Choice, ...]] = field(name="layers")
    name: PackName | None = None  # from version 2 on


class Choices:
    """A pack's saved choices on one kind of GPU. `Pack.choices` gives these.

    A key is any line of text. It has a choice, which is some kernels' names, for each size.
    """

    def __init__(self, catalog: Catalog, gpu: Gpu) -> None:
        self._name, self._seconds = catalog.manifest.name, catalog.settings.timeout
        self._here = (gpu.name, str(gpu.driver), digest(catalog.opened.data))
        self._prefix = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower())
        self._cache = catalog.cubins.cache
        self._saved: Saved | None = None
        self.path = catalog.settings.tuning / (
            f"{self._prefix}_cuda{gpu.driver}_{self._here[2][:16]}.json"
        )
        self.predecessors: tuple[str, ...] = ()  # hashes of manifests whose choices still hold

    def get(self, key: str) -> Mapping[int, tuple[str, ...]]:
        """By size. The file is read once."""
        if self._saved is None:
            self._saved = self._read()
        return self._saved.get(key, {})

    def check_writable(self) -> None:
        """Call it before the timing, which would otherwise be lost."""
        with self._writing():
            tempfile.TemporaryFile(dir=self.path.parent).close()

    def save(self, key: str, choices: Mapping[int, tuple[str, ...]]) -> None:
        """Other keys' choices stay, and so do this one's for other sizes."""
        with self._writing(), locked(self.path.with_suffix(".lock"), self._seconds) as held:
            if not held:
                log.warning("%s is saved with no lock, so tune in one process at a time", self.path)
            saved = self._read(saving=True)  # another process may have added to it
            saved[key] = saved.get(key, {}) | dict(choices)
            keys = {k: tuple(Choice(*c) for c in sorted(v.items())) for k, v in saved.items()}
            data = documents.encode(TuningFile(2, *self._here, keys, self._name))
            documents.decode_json(data, TuningFile, "the choice")  # or it would spoil the others
            write_atomically(self.path, data, mode=self.path.parent.stat().st_mode & 0o666)
        self._saved = saved

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            if self.path.parent.parent == self._cache.folder:
                self._cache.make(self.path.parent)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise SettingsError(
                f"cannot save tuning in {self.path.parent}: {error.strerror}. Set "
                "CUBIN_LOADER_TUNING (or tuning=) to a folder that you can write"
            ) from None

    def _read(self, saving: bool = False) -> Saved:
        """Before `saving`, a file that cannot be read is set aside: it may be a newer release's."""
        gpu, driver, own = self._here
        for sha256 in (own, *self.predecessors):
            path = self.path.with_name(self.path.name.replace(own[:16], sha256[:16]))
            if not os.path.exists(path):  # noqa: PTH110, since pathlib's raises in a closed folder
                continue
            try:
                file = _open(path)
                if (file.gpu, file.driver, file.pack) != (gpu, driver, sha256):
                    raise ManifestError(f"{path} is for another GPU, driver or pack")
                return {key: {c.size: c.kernels for c in cs} for key, cs in file.keys.items()}
            except ManifestError as error:
                if saving and path == self.path:
                    path.replace(path.with_suffix(".unread"))
                _ignore(str(error))
                return {}
        if not saving and (stale := self._stale()):
            _ignore(f"{stale} is for another driver or pack")
        return {}

    def _stale(self) -> Path | None:
        """A file of this pack's for this GPU, which its owner may believe to be in use."""
        try:
            others = sorted(self.path.parent.glob(f"{self._prefix}_*.json"))
            return next(
                (path for path in others if (_open(path).name or "moe") == self._name), None
            )
        except (OSError, ManifestError):
            return None


def _open(path: Path) -> TuningFile:
    return documents.decode_json(documents.read_file(path, "tuning file"), TuningFile, str(path))


def _ignore(cause: str) -> None:
    log.warning(
        "%s", printable(f"tuning is ignored: {cause}. Tune again, as by `cubin-loader tune`")
    )
