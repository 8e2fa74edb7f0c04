"""An OCI registry as a source: oci://HOST/REPOSITORY, or oci+http:// for one with no TLS.

A pack is one artifact with the tag NAME-VERSION. Each of its files is a layer, titled as in a
source folder, so that `oras pull` gives that folder and `oras cp` mirrors it.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import SplitResult

import msgspec

from cubin_loader.store.sources.base import (
    MissingError,
    PerProcess,
    Remote,
    SourceError,
    Target,
    TooLargeError,
    TransientError,
)
from kernel_manifest import source_layout as layout

if TYPE_CHECKING:
    from cubin_loader.store.sources.registry_client import Client

_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_CONFIG_TYPE = "application/vnd.cubin-loader.pack.config.v1+json"
_FILE_TYPE = "application/vnd.cubin-loader.pack.file.v1"
_TITLE = "org.opencontainers.image.title"


class _Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str
    digest: str
    size: int
    annotations: dict[str, str] = {}


class _Artifact(msgspec.Struct):
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


Layers = dict[str, _Descriptor]  # by file name


class Registry(Remote, Target):
    def __init__(self, url: SplitResult, tokens: Mapping[str, str], label: str = "") -> None:
        super().__init__(url)
        self._tokens, self._label = tokens, label
        self._client = PerProcess(self._connect)
        self._known: dict[str, Layers] = {}
        self._seconds = 0.0  # for each request of a transaction

    def about(self, label: str) -> Self:
        return type(self)(self.url, self._tokens, label)

    def read(self, name: str, limit: int, seconds: float) -> bytes:
        end, label = time.monotonic() + seconds, layout.label_of(name) or self._label
        if not label:
            raise SourceError("a registry holds only manifests named NAME-VERSION.json")
        if label not in self._known:
            self._known[label] = self._layers(label, seconds)
        if not (layer := self._known[label].get(name)):
            raise MissingError(f"not in the artifact {_tag(label)}")
        if layer.size > limit:
            raise TooLargeError(limit)
        try:
            data = self._client().pull_blob(layer.digest, limit, end)
        except MissingError:  # the artifact lists it, so this does not mean that there is none
            raise SourceError("the registry has lost this layer; publish the pack again") from None
        if layer.digest != _digest(data):
            raise TransientError("the layer does not match its digest")
        return data

    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        self._known[self._label][name] = self._push(_FILE_TYPE, data, {_TITLE: name})

    @contextmanager
    def transaction(self, message: str, seconds: float) -> Iterator[None]:
        """The files show together, when the tag moves."""
        self._seconds = seconds
        # First, because a registry may refuse to read a repository that nothing was pushed to.
        config = self._push(_CONFIG_TYPE, b"{}", {})
        before = self._layers_or_none(seconds)
        self._known[self._label] = layers = dict(before)
        yield
        if layers == before:
            return
        artifact: dict[str, Any] = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": config,
            "layers": [layers[name] for name in sorted(layers)],
        }
        # A registry has no conditional write, so a last look is all that can be done.
        if self._layers_or_none(seconds) != before:
            raise SourceError("the tag has changed meanwhile; run the command again")
        self._client().push_manifest(_tag(self._label), msgspec.to_builtins(artifact), seconds)

    def _connect(self) -> "Client":
        try:
            from cubin_loader.store.sources.registry_client import Client
        except ImportError:
            raise SourceError("oci:// needs cubin-loader's `oci` extra; install it") from None
        return Client(self.url, self._tokens)

    def _push(self, media_type: str, data: bytes, annotations: dict[str, str]) -> _Descriptor:
        self._client().push_blob(_digest(data), data, self._seconds)
        return _Descriptor(media_type, _digest(data), len(data), annotations)

    def _layers(self, label: str, seconds: float) -> Layers:
        data = self._client().pull_manifest(_tag(label), seconds)
        try:
            artifact = msgspec.json.decode(data, type=_Artifact)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise SourceError("the answer is not an OCI manifest; check the address") from None
        if not artifact.config or artifact.config.media_type != _CONFIG_TYPE:
            raise SourceError(f"the tag {_tag(label)} holds something that is not a pack")
        return {layer.annotations.get(_TITLE, ""): layer for layer in artifact.layers}

    def _layers_or_none(self, seconds: float) -> Layers:
        try:
            return self._layers(self._label, seconds)
        except MissingError:
            return {}


def _tag(label: str) -> str:
    """A tag cannot hold a +, and no version holds a _."""
    return label.replace("+", "_")


def _digest(data: bytes) -> str:
    return f"sha256:{layout.digest(data)}"
