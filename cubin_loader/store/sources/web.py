"""A static web server as a source."""

import time
from collections.abc import Mapping
from urllib.parse import SplitResult, quote, urlunsplit

from cubin_loader.store.sources import http
from cubin_loader.store.sources.base import Remote, token_for


class Web(Remote):
    def __init__(self, url: SplitResult, tokens: Mapping[str, str]) -> None:
        super().__init__(url)
        token = token_for(url, tokens)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def read(self, name: str, limit: int, seconds: float) -> bytes:
        end = time.monotonic() + seconds
        url = urlunsplit(self.url._replace(path=f"{self.url.path}/{quote(name)}"))
        with (
            http.session(seconds) as session,
            session.get(
                url, headers=self._headers, auth=http.basic_login(url), stream=True
            ) as response,
        ):
            http.check_status(response, "if it needs a token, set CUBIN_LOADER_TOKENS=HOST=TOKEN")
            return http.body_of(response, limit, end)
