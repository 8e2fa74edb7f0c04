"""Names a pack so that another process can open it: in a pickle, or in a traced graph."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.errors import FetchError
from cubin_loader.settings import resolve
from cubin_loader.store.sources.base import parse_url, redact
from kernel_manifest.errors import CubinLoaderError, ManifestError
from kernel_manifest.source_layout import digest

_VERSION = 1  # also of the pickle or the text of a graph that holds an identity
_NOT_CARRIED = ("tokens", "log")  # a secret, and a matter of the process


def identify(catalog: Catalog, given: Iterable[str]) -> str:
    """`given` are the settings that were arguments. Another process has its own variables."""
    names = sorted(set(given).difference(_NOT_CARRIED))
    settings = {name: getattr(catalog.settings, name) for name in names}
    if "sources" in settings:
        settings["sources"] = [
            redact(url) if (url := parse_url(s)) else s for s in settings["sources"]
        ]
    return json.dumps(
        {
            "schema_version": _VERSION,
            "pack": catalog.manifest.label,
            "sha256": digest(catalog.opened.data),
            "location": catalog.opened.request.location,
            "allow_quirks": sorted(catalog.allowed),
            "settings": settings,
        },
        default=str,
    )


def parse(text: str) -> dict[str, Any]:
    identity: dict[str, Any] = json.loads(text)
    if identity["schema_version"] > _VERSION:
        raise ManifestError("this graph or pickle is from a newer cubin-loader; upgrade it")
    return identity


def reopen(identity: dict[str, Any]) -> Catalog:
    """From where it was, or else by its name. Only the same manifest will do."""
    settings = resolve(**identity["settings"])
    for location in (identity["location"], identity["pack"]):
        with suppress(CubinLoaderError):
            catalog = open_catalog(location, settings, identity["allow_quirks"])
            if digest(catalog.opened.data) == identity["sha256"]:
                return catalog
    open_catalog(identity["location"], settings)  # for its own error, if it has one
    raise FetchError(
        f"{identity['location']} is not the {identity['pack']} that was traced or pickled, whose "
        f"manifest has the hash {identity['sha256']}. Open that pack first, or trace again"
    )
