"""Asks the pack for the layer's kernels."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from weakref import WeakKeyDictionary, WeakSet, proxy

from cubin_loader import Gpu, Kernel, NoKernelError, Pack, open_pack
from cubin_loader.settings import log, warn_once
from kernel_manifest import KernelEntry
from kernel_manifest.schema import Attribute, Parameter
from kernel_manifest.selection import Explanation

PACK = "moe-0.2.0"
# The names and types in its kernels' signatures, as `fingerprint` gives them. The host leaves a
# field that it does not name at zero, so it must not launch a kernel with one that it never saw.
SIGNATURES = "a8196e8f1c5d"
# Earlier versions, with their manifests' hashes. Their kernels' names still hold.
EARLIER = {"moe-0.1.0": "eab757cd7d10d45244436850a73ac0eb25626da0a1e38f04565ae0b9001bf2c2"}

_checked: WeakSet[Pack] = WeakSet()
_successors: WeakKeyDictionary[Pack, Pack] = WeakKeyDictionary()


@cache
def default_pack() -> Pack:
    return open_pack(PACK)


def moe_pack(given: Pack | None) -> Pack:
    pack = default_pack() if given is None else given
    if pack in _checked:
        return pack
    if not isinstance(pack, Pack) or pack.manifest.label not in (PACK, *EARLIER):
        raise ValueError(f"pack must be {PACK}, from open_pack, and is {given!r}")
    if pack.manifest.label != PACK:
        if pack not in _successors:
            warn_once(
                f"the layer runs on {PACK}, with the settings of the {pack} that it was given"
            )
            _successors[pack] = pack.sibling(PACK)
        pack = _successors[pack]
    if pack not in _checked and (found := fingerprint(pack)) != SIGNATURES:
        raise ValueError(
            f"{pack} was built from other sources: its kernels' structs ({found}) are not those "
            f"that this cubin-loader fills ({SIGNATURES}). Use the pack that came with it"
        )
    _checked.add(pack)
    return pack


def fingerprint(pack: Pack) -> str:
    def described(fields: Iterable[Parameter], path: str) -> Iterator[str]:
        for field in fields:
            yield f"{path}.{field.name} {field.type} {field.shape} {sorted(field.values)}"
            yield from described(field.fields, f"{path}.{field.name}")

    lines = {line for each in pack.manifest.signatures.values() for line in described(each, "")}
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:12]


class Chooser:
    """Serves all the problems whose dimensions meet the same bounds as `dimensions` do.

    It does not keep the pack alive.
    """

    def __init__(
        self, pack: Pack, device: int | Gpu, force: Sequence[str] = (), **dimensions: int
    ) -> None:
        self._pack: Pack = proxy(pack)
        self._device, self._dimensions = device, dimensions
        self._force = force
        self._explained: dict[object, Sequence[KernelEntry]] = {}
        self.forced = [k for k in pack.manifest.kernels if k.name in force] if force else []

    def fitting(self, op: str, **attributes: Attribute) -> Sequence[KernelEntry]:
        if (key := (op, *attributes.items())) not in self._explained:
            self._explained[key] = self._explain(op, attributes).eligible
        return self._explained[key]

    def choose(
        self,
        op: str,
        cost: Callable[[KernelEntry], float] = lambda entry: 0,
        preferred: Sequence[str] = (),
        /,
        **attributes: Attribute,
    ) -> KernelEntry:
        """A preferred kernel of finite cost, or else the cheapest of the highest priority."""
        for entry in self.forced:
            attributes |= {"name": entry.name} if entry.op == op else {}
        if not (entries := self.fitting(op, **attributes)):
            explanation = self._explain(op, attributes)
            for kernel, cause, reason in explanation.rejected:
                if kernel.name == attributes.get("name") and cause == "attribute":
                    raise NoKernelError(
                        f"force names {kernel.name}, which does not fit this call: {reason}. "
                        "`moe.tactics` lists the pairs that do"
                    )
            explanation.require()
        best = [e for e in entries if e.name in preferred and cost(e) < math.inf]
        return min(best or (e for e in entries if e.priority == entries[0].priority), key=cost)

    def kernel(self, entry: KernelEntry) -> Kernel:
        log.debug("chose %s for %s %s", entry.name, entry.op, self._dimensions)
        return self._pack.select(entry.op, device=self._device, name=entry.name, **self._dimensions)

    def check_forced(self, launched: Iterable[Kernel]) -> None:
        if unused := set(self._force).difference(kernel.name for kernel in launched):
            raise NoKernelError(
                f"force names {min(unused)!r}, which this call does not launch; "
                "`cubin-loader list moe` shows the names"
            )

    def _explain(self, op: str, attributes: dict[str, Attribute]) -> Explanation:
        return self._pack.explain(op, device=self._device, **self._dimensions, **attributes)
