"""A repository on the Hugging Face Hub as a source: hf://[datasets/]OWNER/NAME[@REVISION]/FOLDER."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any
from urllib.parse import SplitResult, urlsplit

from cubin_loader.store.sources.base import (
    DeniedError,
    MissingError,
    SourceError,
    TransientError,
    token_for,
)
from cubin_loader.store.sources.bucket import Bucket

_LOGIN = "check the address, and set HF_TOKEN or run `hf auth login`"


class Hub(Bucket):
    denies_missing_files = False

    def __init__(self, url: SplitResult, tokens: Mapping[str, str]) -> None:
        super().__init__(url)
        self._tokens = tokens
        self._staged: dict[str, bytes] | None = None

    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        if self._staged is None:
            super().write(name, data, replace=replace)
        else:
            self._staged[name] = data

    @contextmanager
    def transaction(self, message: str, seconds: float) -> Iterator[None]:
        """One commit, where the file system would make one a file and meet the Hub's rate limit.

        It names its parent, so the Hub refuses it if the branch has moved since we began to read.
        """
        with self._store() as (system, root):
            from huggingface_hub import CommitOperationAdd, HfApi

            place = system.resolve_path(root)
            if is_repository := hasattr(place, "repo_id"):  # the Hub's buckets have no commits
                api = HfApi(system.endpoint, system.token)
                branch = {"repo_type": place.repo_type, "revision": place.revision}
                parent = api.repo_info(place.repo_id, timeout=seconds, **branch).sha
        staged: dict[str, bytes] = {}
        self._staged = staged if is_repository else None
        try:
            yield
        finally:
            self._staged = None
        if staged:
            with self._store():
                files = [
                    CommitOperationAdd(f"{place.path_in_repo}/{name}".lstrip("/"), data)
                    for name, data in staged.items()
                ]
                # Or the repository's own .gitignore could drop files from the commit, unannounced.
                api.preupload_lfs_files(place.repo_id, files, gitignore_content="#", **branch)
                api.create_commit(
                    place.repo_id, files, commit_message=message, parent_commit=parent, **branch
                )

    def _connect(self) -> tuple[Any, str]:
        try:
            from huggingface_hub import HfFileSystem, constants
        except ImportError:
            raise SourceError("hf:// needs cubin-loader's `hf` extra; install it") from None
        token = token_for(urlsplit(constants.ENDPOINT), self._tokens)
        # A shared instance would remember for good that a repository was not there.
        system: Any = HfFileSystem(token=token, skip_instance_cache=True)
        # It asks this before each read, by listing the whole folder. We only ever name files.
        system.isdir = lambda path: False
        return system, self.url.netloc + self.url.path

    def _first_bytes(self, system: Any, path: str, count: int) -> bytes:
        system.resolve_path(path)  # in 1.x, opening a stream swallows this one's error
        with system.open(path, "rb", block_size=0) as stream:
            return bytes(stream.read(count))

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):  # which is also what a private one looks like
            return DeniedError(f"no such repository or revision; {_LOGIN}")
        if (response := getattr(error, "response", None)) is None:
            if isinstance(error, JSONDecodeError):
                return TransientError("the answer is not the Hub's; check HF_ENDPOINT and proxies")
            if isinstance(error, ValueError | NotImplementedError):
                return SourceError("not an address such as hf://OWNER/NAME/FOLDER")
            return super()._explain(error)
        answer = f"HTTP {response.status_code}"
        if response.headers.get("X-Error-Code") == "EntryNotFound":
            return MissingError(f"{answer}, no such file")
        if response.status_code in (401, 403):
            return DeniedError(f"{answer}; {_LOGIN}")
        if response.status_code in (409, 412):
            return SourceError(f"{answer}: the branch has changed meanwhile; run the command again")
        is_transient = response.status_code == 429 or response.status_code >= 500
        return (TransientError if is_transient else SourceError)(answer)
