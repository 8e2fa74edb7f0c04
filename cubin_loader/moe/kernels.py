"""Asks the pack for the layer's kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from weakref import WeakKeyDictionary

from cubin_loader import Gpu, Kernel, NoKernelError, Pack, open_pack
from cubin_loader.settings import log
from kernel_manifest import KernelEntry

# The host code and the kernels share struct layouts, so they are of one version.
PACK = "moe-0.1.0"

# By pack, then by name and device. A Kernel that has been launched is already loaded.
_kernels: WeakKeyDictionary[Pack, dict[tuple[str, int | Gpu], Kernel]] = WeakKeyDictionary()


@cache
def default_pack() -> Pack:
    return open_pack(PACK)


def moe_pack(given: Pack | None) -> Pack:
    pack = default_pack() if given is None else given
    if not isinstance(pack, Pack) or pack.manifest.label != PACK:
        raise ValueError(f"pack must be {PACK}, from open_pack, and is {given!r}")
    return pack


class Chooser:
    """`shape` holds the dimensions that quirk rules can name."""

    def __init__(
        self, pack: Pack | None, device: int | Gpu, force: Sequence[str] = (), **shape: int
    ) -> None:
        self._pack = moe_pack(pack)
        if isinstance(force, str):
            raise TypeError(f"force takes a tuple of kernel names; write ({force!r},)")
        self._device, self._shape = device, shape
        self._unused = set(force)
        self.forced = [k for k in self._pack.manifest.kernels if k.name in self._unused]

    def fitting(self, op: str, **attributes: bool | int | str) -> Sequence[KernelEntry]:
        return self._pack.explain(op, device=self._device, **self._shape, **attributes).eligible

    def choose(
        self,
        op: str,
        cost: Callable[[KernelEntry], float] = lambda entry: 0,
        preferred: Sequence[str] = (),
        /,
        **attributes: bool | int | str,
    ) -> Kernel:
        """A preferred kernel if one fits, or else the cheapest of the highest priority."""
        query = self._shape | attributes
        if op in (forced := {entry.op: entry.name for entry in self.forced}):
            query["name"] = forced[op]
        explanation = self._pack.explain(op, device=self._device, **query)
        if op in forced and not explanation.eligible:
            for kernel, cause, reason in explanation.rejected:
                if kernel.name == forced[op] and cause == "attribute":
                    raise NoKernelError(
                        f"force names {kernel.name}, which does not fit this call: {reason}. "
                        "`moe.tactics` lists the pairs that do"
                    )
        entries = explanation.require()
        best = [e for e in entries if e.name in preferred]
        name = min(best or (e for e in entries if e.priority == entries[0].priority), key=cost).name
        log.debug("chose %s for %s %s", name, op, query)
        self._unused.discard(name)
        known = _kernels.setdefault(self._pack, {})
        if (name, self._device) not in known:
            query["name"] = name
            known[name, self._device] = self._pack.select(op, device=self._device, **query)
        return known[name, self._device]

    def finish(self) -> None:
        if self._unused:
            raise NoKernelError(
                f"force names {min(self._unused)!r}, which this call does not launch; "
                "`cubin-loader list moe` shows the names"
            )
