"""Places that hold a pack's files. Each kind has a file here, and a line in `open_source`."""

import posixpath
from urllib.parse import unquote, urlunsplit

from cubin_loader.settings import Settings, absolute
from cubin_loader.store.sources.archive import Archive
from cubin_loader.store.sources.base import Source, distinct, parse_url
from cubin_loader.store.sources.folder import Folder
from cubin_loader.store.sources.wheels import EMBEDDED, Installed, installed_folders

__all__ = ["Folder", "Source", "configured_sources", "open_source", "split_location"]

_EMBEDDED = "embedded"


def open_source(text: str, settings: Settings) -> Source:
    """A remote kind is imported only when it is used, since its client is slow to import."""
    if text == _EMBEDDED:
        return Installed(EMBEDDED)
    url = parse_url(text)
    if url is None or url.scheme == "file":
        path = absolute(unquote(url.path) if url else text)
        return Archive(path) if Archive.lies_at(path) else Folder(path)
    if url.scheme in ("http", "https"):
        from cubin_loader.store.sources.web import Web

        return Web(url, settings.tokens)
    if url.scheme in ("oci", "oci+http"):
        from cubin_loader.store.sources.registry import Registry

        return Registry(url, settings.tokens)
    if url.scheme == "hf":
        from cubin_loader.store.sources.hub import Hub

        return Hub(url, settings.tokens)
    from cubin_loader.store.sources.bucket import Bucket

    return Bucket(url)


def configured_sources(settings: Settings) -> list[Source]:
    """CUBIN_LOADER_SOURCES, in which `embedded` stands for the folder of each installed pack."""
    sources: list[Source] = []
    for text in settings.sources:
        sources += installed_folders() if text == _EMBEDDED else [open_source(text, settings)]
    return distinct(sources)


def split_location(text: str, settings: Settings) -> tuple[Source, str]:
    """The source in which a file lies, and its name there."""
    url = parse_url(text)
    if url is None:
        path = absolute(text)
        return Folder(path.parent), path.name
    folder, name = posixpath.split(url.path)
    return open_source(urlunsplit(url._replace(path=folder)), settings), unquote(name)
