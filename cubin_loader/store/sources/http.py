"""HTTP for the sources that speak it. No message quotes requests, whose own can hold secrets."""

import email.utils
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from cubin_loader.store.sources.base import (
    DeniedError,
    MissingError,
    SourceError,
    TooLargeError,
    TransientError,
    UnreachableError,
)

_CONNECT_SECONDS = 5.0
_CHUNK = 1 << 18
_ACCEPTED = (201, 202)
_TRANSIENT = (408, 425, 429)


class Session(requests.Session):
    """Bounds every request by `seconds`, and puts credentials that were given before .netrc's."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = _CONNECT_SECONDS
        self.headers.update({"User-Agent": "cubin-loader", "Accept-Encoding": "identity"})
        self.hooks["response"].append(_skip_redirect_body)

    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        # requests reads only the first of these variables by itself.
        trusted = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
        options |= {"timeout": (min(_CONNECT_SECONDS, self.seconds), self.seconds)}
        options |= {"verify": trusted}
        if "Authorization" in (options.get("headers") or {}):
            options["auth"] = lambda request: request  # with none, requests would read .netrc
        return super().request(*arguments, **options)

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """After a redirect, requests drops the header if the host changes, and reads .netrc."""
        usual: Any = super()  # its stubs have no types
        leaves = usual.should_strip_auth(response.request.url, prepared_request.url)
        if leaves or "Authorization" not in prepared_request.headers:
            usual.rebuild_auth(prepared_request, response)


# Idle sessions, each with its kept-alive connections. A forked child must not share the sockets.
_sessions: list[Session] = []
os.register_at_fork(after_in_child=_sessions.clear)


@contextmanager
def session(seconds: float) -> Iterator[Session]:
    """A session for this thread alone. Its failures come out as a `SourceError`."""
    try:
        borrowed = _sessions.pop()
    except IndexError:
        borrowed = Session()
    borrowed.seconds = seconds
    try:
        yield borrowed
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise _explain(error) from None
    finally:
        borrowed.cookies.clear()
        _sessions.append(borrowed)


def basic_login(url: str) -> tuple[str, str] | None:
    """The user and password in an address."""
    login = requests.utils.get_auth_from_url(url)
    return login if any(login) else None


def _skip_redirect_body(response: requests.Response, **_: object) -> None:
    """requests would read it whole, with no limit."""
    if response.is_redirect and response.headers.get("Content-Length") != "0":
        response.raw.close()


def check_status(response: requests.Response, login: str) -> None:
    """`login` says how to give this kind of source its credentials."""
    status = response.status_code
    if status == HTTPStatus.OK or (response.request.method != "GET" and status in _ACCEPTED):
        return
    answer = f"HTTP {status} {next((s.phrase for s in HTTPStatus if s == status), '')}".strip()
    if response.history:
        answer += f", after a redirect to {urlsplit(response.url).hostname}"
    if status in (404, 410):
        raise MissingError(answer)
    if status in (401, 403):
        raise DeniedError(f"{answer}; {login}")
    if status in _TRANSIENT or status >= 500:
        raise TransientError(answer, _retry_after(response.headers.get("Retry-After", "")))
    raise SourceError(answer)


def _retry_after(header: str) -> float:
    if header.strip().isdecimal():
        return float(header)
    try:
        when = email.utils.parsedate_to_datetime(header)
        # The asctime form names no zone, and means UTC as the others do.
        return max(0, when.replace(tzinfo=when.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def body_of(response: requests.Response, limit: int, end: float) -> bytes:
    body = bytearray()
    while chunk := response.raw.read1(_CHUNK, decode_content=True):
        body += chunk
        if len(body) > limit:
            if body.lstrip().startswith(b"<"):
                break  # whoever parses it will say that it is a web page
            raise TooLargeError(limit)
        if time.monotonic() > end:
            raise UnreachableError("too slow")
    return bytes(body)


def _explain(error: BaseException) -> SourceError:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    root = chain[-1]
    detail = getattr(root, "strerror", None) or type(root).__name__
    if isinstance(root, ssl.SSLCertVerificationError):
        return SourceError(
            f"its certificate is not trusted ({root.verify_message}); "
            "for a private CA, set REQUESTS_CA_BUNDLE to its PEM file"
        )
    if isinstance(error, requests.exceptions.ProxyError):
        return UnreachableError(f"the proxy failed ({detail}); check HTTPS_PROXY and HTTP_PROXY")
    if isinstance(error, requests.Timeout | urllib3.exceptions.TimeoutError):
        return UnreachableError("no answer in time")
    if isinstance(error, requests.ConnectionError):
        return UnreachableError(f"the connection failed ({detail})")
    if isinstance(error, urllib3.exceptions.HTTPError):
        return TransientError("the body was cut short")
    if type(error) is OSError:  # requests' own, for a CA file that is not there
        return SourceError(str(error))
    return SourceError(f"the request could not be made ({detail})")
