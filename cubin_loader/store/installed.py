"""Finds packs by name: in the configured sources, then in wheels, then among the imports."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from packaging.version import Version

from cubin_loader.settings import Settings, warn_once
from cubin_loader.store.cache import Cache
from cubin_loader.store.sources import configured_sources
from cubin_loader.store.sources.base import Source
from cubin_loader.store.sources.imported import Imported
from cubin_loader.store.sources.wheels import installed_folders
from kernel_manifest.errors import CubinLoaderError
from kernel_manifest.source_layout import MANIFEST_FILE


class Listed(NamedTuple):
    name: str
    version: str
    file: str
    source: Source

    @property
    def label(self) -> str:
        return f"{self.name}-{self.version}"


def listed_in(source: Source) -> list[Listed]:
    found = filter(None, map(MANIFEST_FILE.fullmatch, sorted(source.names())))
    return [Listed(match["name"], match["version"], match[0], source) for match in found]


def everything(settings: Settings) -> list[Listed]:
    """In the order of the search, and each once."""
    return _once(_ranks(settings))


def find(name: str, version: str | None, settings: Settings) -> Listed | None:
    """The first rank that has the pack wins. Within it, the newest version does."""
    return _find(name, version, _ranks(settings))


class Hidden(NamedTuple):
    """A pack that `asked` would open, if `winner` did not come first."""

    asked: str
    winner: Listed
    pack: Listed

    def __str__(self) -> str:
        return (
            f"the name {self.asked} opens {self.winner.label} in {self.winner.source}, "
            f"which hides {self.pack.label} in {self.pack.source}"
        )


def hidden(settings: Settings) -> list[Hidden]:
    """Each pack that loses its NAME-VERSION, or else its bare name, to one in another place."""
    ranks, found = [list(packs) for packs in _ranks(settings)], []
    for pack in _once(ranks):
        for asked, version in ((pack.label, pack.version), (pack.name, None)):
            winner = _find(pack.name, version, ranks)
            if winner and str(winner.source) != str(pack.source):
                found.append(Hidden(asked, winner, pack))
                break
    return found


def _find(name: str, version: str | None, ranks: Iterable[Iterable[Listed]]) -> Listed | None:
    for packs in ranks:
        fitting = (pack for pack in packs if pack.name == name and version in (None, pack.version))
        if found := next(fitting, None) if version else max(fitting, key=_age, default=None):
            return found
    return None


def _once(ranks: Iterable[Iterable[Listed]]) -> list[Listed]:
    return list({(p.label, str(p.source)): p for p in chain.from_iterable(ranks)}.values())


def _ranks(settings: Settings) -> Iterator[Iterator[Listed]]:
    """Imports come last, because whoever shares the cache can add one."""
    yield _packs_in(configured_sources(settings))
    yield _packs_in(installed_folders())
    yield _packs_in([Imported(Cache(settings.cache))])


def _packs_in(sources: Iterable[Source]) -> Iterator[Listed]:
    for source in sources:
        try:
            yield from listed_in(source)
        except CubinLoaderError as error:  # a damaged bundle must not hide the sources after it
            warn_once(f"the packs in {source} are left out: {error}")


def _age(pack: Listed) -> Version:
    return Version(pack.version)
