"""A pack's cubins: from the cache, or else fetched, verified and cached."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

from cubin_loader.errors import FetchError
from cubin_loader.settings import Settings, warn_once
from cubin_loader.store.cache import Cache, CorruptError
from cubin_loader.store.download import Deadline, UnservedError, download
from cubin_loader.store.manifests import Opened
from cubin_loader.store.parallel import Progress, for_each_cubin
from cubin_loader.store.sources import configured_sources
from cubin_loader.store.sources.base import TooLargeError, distinct
from cubin_loader.store.sources.wheels import Installed
from kernel_manifest import limits
from kernel_manifest import source_layout as layout
from kernel_manifest.errors import OversizeError
from kernel_manifest.schema import KernelEntry

_QUICK_TO_HASH = 256 * limits.MIB


class WrongSizeError(FetchError, OversizeError):
    """The sources hold more for a kernel than its entry's `size` allows."""


class Cubins:
    """Its sources are those of the settings, or else the manifest's home.

    A pack that pip has installed has its own folder as a last source, whatever the settings are.
    """

    def __init__(self, opened: Opened, settings: Settings) -> None:
        sources = configured_sources(settings)
        if not sources or isinstance(opened.home, Installed):
            sources = distinct([*sources, opened.home])
        self.sources = [source.about(opened.manifest.label) for source in sources]
        self.cache = Cache(settings.cache)
        self._location = opened.request.location
        self._settings = settings
        self._downloads = not settings.offline and any(source.remote for source in sources)

    def get(self, kernel: KernelEntry, *, must_cache: bool = False) -> bytes:
        """Lock, check again, download, verify, rename."""
        cubin, _ = self._cached(kernel)
        if cubin is not None:
            return cubin
        deadline = Deadline(self._settings.timeout)
        lock = self.cache.lock(kernel.sha256, deadline.left() / 2)
        with lock if self._downloads else nullcontext():  # a lock only saves downloads
            cubin, fault = self._cached(kernel)
            if cubin is not None:
                return cubin
            cubin = self._download(kernel, partial(layout.unpack, kernel=kernel), deadline, fault)
            if isinstance(fault, CorruptError):
                warn_once(f"{fault}, so it was fetched again")
            try:
                self.cache.write("cubins", kernel.sha256, cubin)
            except OSError as error:
                if must_cache:
                    raise FetchError(self.cache.unwritable(error)) from None
                warn_once(f"{self.cache.unwritable(error)}. Until then, each start fetches anew")
        return cubin

    def blob(self, kernel: KernelEntry) -> bytes:
        """What the sources hold for this kernel, unchecked, and with the cache left out."""
        return self._download(kernel, bytes, Deadline(self._settings.timeout), None)

    def fetch(
        self,
        kernels: Iterable[KernelEntry],
        progress: Progress | None = None,
        *,
        must_cache: bool = True,
    ) -> None:
        """Raises unless it got every one."""

        def store(kernel: KernelEntry) -> None:
            self.get(kernel, must_cache=must_cache)

        for_each_cubin(kernels, store, progress)

    def out_of_reach(self, kernels: Sequence[KernelEntry]) -> list[KernelEntry]:
        """Those that are not at hand, if no remote source could be asked. Makes no request."""
        hashing = sum(kernel.size for kernel in kernels) <= _QUICK_TO_HASH

        def at_hand(kernel: KernelEntry) -> bool:
            return any(source.has(layout.blob_file(kernel.sha256)) for source in self.sources) or (
                self.cache.has("cubins", kernel.sha256)
                and (not hashing or self._cached(kernel)[0] is not None)
            )

        return [] if self._downloads else [kernel for kernel in kernels if not at_hand(kernel)]

    def _cached(self, kernel: KernelEntry) -> tuple[bytes | None, Exception | None]:
        try:
            return self.cache.read("cubins", kernel.sha256), None
        except CorruptError as error:
            return None, error
        except OSError as error:
            return None, FetchError(self.cache.unreadable(error))

    def _download(
        self,
        kernel: KernelEntry,
        accept: Callable[[bytes], bytes],
        deadline: Deadline,
        fault: Exception | None,
    ) -> bytes:
        name, limit = layout.blob_file(kernel.sha256), layout.largest_blob(kernel)
        try:
            return download(name, limit, accept, self.sources, deadline, self._settings.offline)
        except UnservedError as answers:
            cause = f"{f'{fault}, and ' if fault else ''}no source gave {kernel.name}:\n{answers}"
            if any(isinstance(error, OversizeError | TooLargeError) for error in answers.errors):
                raise WrongSizeError(
                    f"{cause}\nIts `size` in the manifest is {kernel.size} bytes, and the cubin is "
                    "larger. Either that `size` is wrong, and the pack must be built again, or the "
                    "source holds another file under this name"
                ) from None
            remedy = "Mend one of these, or name a mirror or bundle in CUBIN_LOADER_SOURCES"
            if self._settings.offline:
                remedy = (
                    "With a network and this cache, run: cubin-loader fetch "
                    f"{shlex.quote(self._location)} --gpu {_gpu_for(kernel)}\n"
                    "Or carry it over with `cubin-loader bundle export` and `bundle import`"
                )
            raise FetchError(f"{cause}\n{remedy}") from None


def _gpu_for(kernel: KernelEntry) -> str:
    return kernel.target.replace("compute_", "sm_")
