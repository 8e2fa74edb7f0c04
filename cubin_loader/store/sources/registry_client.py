"""The oras client, with this package's deadlines, size limits and errors."""

import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import oras.auth
import oras.container
import oras.provider
import requests

from cubin_loader.store.sources import http
from cubin_loader.store.sources.base import SourceError, origin, token_for
from kernel_manifest import limits
from kernel_manifest.schema import SHA256

_LOGIN = "if it needs a login, run `docker login`, or set CUBIN_LOADER_TOKENS=HOST=TOKEN"
_MANIFEST_BYTES = 32 * limits.MIB
_REPOSITORY = re.compile(r"(/[a-z0-9]+([._-]+[a-z0-9]+)*)+")
# A registry answers "not found" for a tag whose type was not asked for, which would invite us to
# overwrite someone's image.
_ACCEPT = (
    "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)


class Client(oras.provider.Registry):  # type: ignore[misc]
    def __init__(self, url: SplitResult, tokens: Mapping[str, str]) -> None:
        if not _REPOSITORY.fullmatch(url.path):
            raise SourceError("not an address such as oci://HOST/REPOSITORY, in lower case")
        host = url.netloc.rpartition("@")[2]
        super().__init__(host, insecure=url.scheme == "oci+http")
        self._root = urlsplit(f"{self.prefix}://{host}")
        self._repository = url.path[1:]
        self._login = http.basic_login(url.geturl())
        self._token = token_for(self._root, tokens)
        self._authorization = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        self._thread = threading.local()

    def pull_manifest(self, tag: str, seconds: float) -> bytes:
        end, url = time.monotonic() + seconds, f"{self.prefix}://{self._at(tag).manifest_url()}"
        with (
            self._within(seconds),
            self.do_request(url, headers={"Accept": _ACCEPT}, stream=True) as response,
        ):
            http.check_status(response, _LOGIN)
            return http.body_of(response, _MANIFEST_BYTES, end)

    def pull_blob(self, digest: str, limit: int, end: float) -> bytes:
        if not re.fullmatch(f"sha256:{SHA256}", digest):
            raise SourceError("the layer's digest is not a SHA-256 hash")
        with (
            self._within(max(end - time.monotonic(), 0.001)),
            self.get_blob(self._at(), digest, stream=True) as response,
        ):
            http.check_status(response, _LOGIN)
            return http.body_of(response, limit, end)

    def push_blob(self, digest: str, data: bytes, seconds: float) -> None:
        with tempfile.NamedTemporaryFile() as file:  # oras uploads only files
            Path(file.name).write_bytes(data)
            with self._within(seconds):
                self.upload_blob(file.name, self._at(), {"digest": digest, "size": len(data)})

    def push_manifest(self, tag: str, manifest: dict[str, Any], seconds: float) -> None:
        with self._within(seconds):
            self.upload_manifest(manifest, self._at(tag))

    def do_request(
        self, url: str, method: str = "GET", headers: dict[str, str] | None = None, **options: Any
    ) -> requests.Response:
        """oras's own has no timeout, sleeps for minutes on a failure, and keeps a stale token."""
        session: http.Session = self._thread.session
        is_registry = origin(urlsplit(url)) == origin(self._root)  # an upload may go elsewhere

        def send() -> requests.Response:
            given = (headers or {}) | (self._authorization if is_registry else {})
            return session.request(method, url, headers=given, **options)

        response = send()
        if response.status_code == 401 and is_registry and not self._token:
            response.close()
            self._authorization = self._answer(response, session)
            response = send()
        if method in ("POST", "PUT"):
            http.check_status(response, _LOGIN)
        return response

    def _answer(self, challenge: requests.Response, session: http.Session) -> dict[str, str]:
        """The header that a registry asks for: the login itself, or a token got with it."""
        is_basic = challenge.headers.get("WWW-Authenticate", "").lower().startswith("basic")
        backend = oras.auth.get_auth_backend(
            "basic" if is_basic else "token", session, insecure=self.prefix == "http"
        )
        try:
            if self._login:
                backend.set_basic_auth(*self._login)
            else:
                backend.load_configs(self._at(), _docker_configs())
            return dict(backend.authenticate_request(challenge, {})[0])
        except (AttributeError, KeyError):  # how oras says that it has no login, or no realm
            return {}

    def _at(self, tag: str = "latest") -> Any:
        # Parsing the whole address would misread a host with no dot, or a repository with one.
        container = oras.container.Container("name", self.hostname)
        container.repository, container.tag = self._repository, tag
        return container

    @contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        with http.session(seconds) as self._thread.session:
            yield


def _docker_configs() -> list[str]:
    """oras looks only in HOME."""
    path = Path(os.environ.get("DOCKER_CONFIG") or os.devnull, "config.json")
    return [str(path)] if os.access(path, os.R_OK) else []
