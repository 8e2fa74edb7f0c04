"""`open_pack`: joins selection, the store and the launcher."""

import importlib
import json
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack, cast
from weakref import WeakValueDictionary

from cubin_loader import identity, tuning
from cubin_loader.catalog import Catalog, open_catalog
from cubin_loader.query import Value, translate
from cubin_loader.runtime import binding, driver
from cubin_loader.runtime.devices import Device, gpu_of, index_of
from cubin_loader.runtime.kernel import Kernel
from cubin_loader.runtime.signature import Signature, Writes, flatten, given, writes
from cubin_loader.runtime.tracing import TracedKernel
from cubin_loader.settings import Options, PathLike, log, resolve
from kernel_manifest.errors import CubinLoaderError
from kernel_manifest.schema import Attribute, Bounds, KernelEntry, Manifest, Parameter
from kernel_manifest.selection import Explanation
from kernel_manifest.targets import Gpu

_SELECTIONS_KEPT = 4096
_TUNING_REPEATS = 8  # so that a graph's own launch counts for little

_open_packs: "WeakValueDictionary[str, Pack]" = WeakValueDictionary()  # by identity


def open_pack(
    location: PathLike, /, *, allow_quirks: Collection[str] = (), **settings: Unpack[Options]
) -> "Pack":
    """Opens a pack by its name, the path of its manifest or bundle, or its URL.

    No cubin is fetched and no GPU is touched until a kernel is used. `allow_quirks` lists the ids
    of quirks to accept. Each other argument overrides its variable: `sources` stands for
    CUBIN_LOADER_SOURCES, and so do `cache`, `offline`, `timeout`, `quirks`, `log`, `tokens`,
    `trust`, `keys`, `lock` and `tuning`.
    """
    names = [name for name, value in settings.items() if value is not None]
    return Pack(open_catalog(location, resolve(**settings), allow_quirks), names)


class Pack:
    """A manifest, with the quirk rules in force and the places that its cubins come from.

    In a query, a key is `name`, `target`, one of the op's attributes, or else a dimension of the
    problem. A `torch.dtype` stands for the pack's name for that type. `device` is a GPU's index, a
    `torch.device` or a stand-in `Gpu`; by default it is the current GPU.
    """

    def __init__(self, catalog: Catalog, given_settings: Iterable[str] = ()) -> None:
        self.manifest: Manifest = catalog.manifest
        self._catalog, self._given = catalog, tuple(given_settings)
        self.identity = identity.identify(catalog, self._given)
        self._selected: dict[object, Kernel] = {}
        self._flattened: dict[object, tuple[Signature, tuple[Writes, ...]]] = {}
        self._choices: dict[Gpu, tuning.Choices] = {}
        _open_packs[self.identity] = self
        register_operators()

    @staticmethod
    def from_identity(text: str) -> "Pack":
        """The pack whose `identity` this is, in any process. It is opened if it is not open."""
        if pack := _open_packs.get(text):
            return pack
        wanted = identity.parse(text)
        try:
            return Pack(identity.reopen(wanted), wanted["settings"])
        except CubinLoaderError:
            for other, pack in _open_packs.items():  # the same manifest, opened from elsewhere
                if json.loads(other)["sha256"] == wanted["sha256"]:
                    return pack
            raise

    def sibling(self, location: PathLike) -> "Pack":
        """Opens another pack with this one's settings and allowed quirks."""
        catalog = self._catalog
        return Pack(open_catalog(location, catalog.settings, catalog.allowed), self._given)

    def select(self, op: str, /, *, device: Device = None, **query: Value) -> Kernel:
        """The best kernel, or the one that tuning chose. A repeated query gives the same object."""
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            # A size that varies is fixed here, so another one compiles again.
            query = {k: operator.index(v) if type(v) is int else v for k, v in query.items()}
            return cast(Kernel, TracedKernel(*_describe(self.identity, op, device, **query)))
        place = driver.current_device() if device is None else device
        if not isinstance(place, int | Gpu):
            place = index_of(place)
        # The types are there because True equals 1.
        key = (op, place, device is None, *query.items(), *map(type, query.values()))
        if kernel := self._selected.get(key):
            return kernel
        explanation = self.explain(op, device=place, **query)
        log.debug("chose %s for %s %s", explanation.require()[0].name, op, query)
        if len(self._selected) >= _SELECTIONS_KEPT:
            self._selected.clear()
        kernel = self._selected[key] = self._kernel(
            explanation.eligible[0], device, explanation.query
        )
        return kernel

    def candidates(self, op: str, /, *, device: Device = None, **query: Value) -> list[Kernel]:
        """Every kernel that `select` could return, best first, for a caller with a cost model."""
        explanation = self.explain(op, device=device, **query)
        return [self._kernel(entry, device, explanation.query) for entry in explanation.require()]

    def explain(self, op: str, /, *, device: Device = None, **query: Value) -> Explanation:
        """Every kernel of the op, and why it lost. Print it."""
        explanation = self._untuned(op, device, query)
        tuned = self.choices(explanation.gpu).get(_tuning_key(explanation)).get(1, ())
        ranked = sorted(explanation.eligible, key=lambda entry: entry.name not in tuned)
        return replace(explanation, eligible=ranked, tuned=bool(ranked) and ranked[0].name in tuned)

    def bounds(self, dimension: str) -> list[Bounds]:
        """All that kernels and quirk rules ask of a dimension.

        Two values that meet the same ones select the same kernels, so they can share a plan.
        """
        shapes = [kernel.requires for kernel in self.manifest.kernels]
        shapes += [rule.when.shape for rule in self._catalog.selector.rules]
        return list(dict.fromkeys(shape[dimension] for shape in shapes if dimension in shape))

    def tune(
        self, op: str, run: Callable[[Kernel], object], /, *, device: Device = None, **query: Value
    ) -> tuning.Timing:
        """Times `run(kernel)` for each candidate, and saves the fastest for this very query.

        `run` launches on torch's current stream, and is called many times.
        """
        index = index_of(device)
        explanation, choices = self._untuned(op, index, query), self.choices(index)
        kernels = {
            (e.name,): self._kernel(e, index, explanation.query) for e in explanation.require()
        }
        choices.check_writable()

        def time(names: Sequence[Any]) -> list[float]:
            return tuning.measure([partial(run, kernels[n]) for n in names], index, _TUNING_REPEATS)

        timing = tuning.fastest(next(iter(kernels)), list(kernels), time)
        choices.save(_tuning_key(explanation), {1: timing.kernels})
        self._selected.clear()
        return timing

    def choices(self, device: Device = None) -> tuning.Choices:
        """What tuning has saved for this GPU, for a caller that chooses by keys of its own."""
        if (gpu := gpu_of(device)) not in self._choices:
            self._choices[gpu] = tuning.Choices(self._catalog, gpu)
        return self._choices[gpu]

    def preload(self, *, device: Device = None) -> list[str]:
        """Fetches and loads all that this GPU can select, ahead of serving. Returns their names.

        With a stand-in `Gpu` it only fetches.
        """
        entries = self._catalog.selectable(gpu_of(device))
        self._catalog.cubins.fetch(entries, must_cache=isinstance(device, Gpu))
        for entry in () if isinstance(device, Gpu) else entries:
            self._kernel(entry, device, None).load()
        return [entry.name for entry in entries]

    def __repr__(self) -> str:
        return f"<Pack {self.manifest.label}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Pack.from_identity, (self.identity,)

    def _untuned(self, op: str, device: Device, query: dict[str, Value]) -> Explanation:
        selector = self._catalog.selector
        return selector.explain(op, gpu_of(device), translate(selector, op, query))

    def _kernel(self, entry: KernelEntry, device: Device, query: Any) -> Kernel:
        index = None if device is None or isinstance(device, Gpu) else index_of(device)
        parameters = self.manifest.signatures[entry.signature]
        if (
            key := (entry.signature, entry.toolkit, *entry.requires.items())
        ) not in self._flattened:
            self._flattened[key] = (
                flatten(parameters, entry.toolkit, entry.requires),
                tuple(map(writes, given(parameters))),
            )
        name = f"[{self.identity}, {json.dumps([entry.name, index, query])[1:]}"
        flattened = self._flattened[key]
        return Kernel(_Origin(entry, parameters, *flattened, index, name, self._catalog, query))


@dataclass
class _Origin:
    """It does not hold the Pack, which holds its kernels."""

    entry: KernelEntry
    parameters: Sequence[Parameter]
    signature: Signature
    writes: tuple[Writes, ...]
    device: int | None
    identity: str
    catalog: Catalog
    query: dict[str, Attribute] | None

    def fetch(self) -> bytes:
        return self.catalog.cubins.get(self.entry)

    def admit(self, gpu: Gpu) -> None:
        if self.query is not None:
            query = self.query | {"name": self.entry.name}
            self.catalog.selector.explain(self.entry.op, gpu, query).require()

    def recipe(self) -> tuple[Any, ...]:
        return _find_kernel, (json.loads(self.identity),)


def _find_kernel(parts: list[Any]) -> Kernel:
    """It needs no GPU. This process's quirk rules are held against it when it is loaded."""
    pack_identity, name, device, query = parts
    pack = Pack.from_identity(json.dumps(pack_identity))
    [entry] = [entry for entry in pack.manifest.kernels if entry.name == name]
    return pack._kernel(entry, device, query)


def _describe(pack: str, op: str, device: Device, /, **query: Value) -> tuple[Any, ...]:
    kernel = Pack.from_identity(pack).select(op, device=device, **query)
    bound = kernel.bind()
    return kernel.name, bound.identity, bound.writes, dict(kernel.attributes)


# As torch.compiler.assume_constant_result does, which would import torch.
_describe._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _tuning_key(explanation: Explanation) -> str:
    return f"{explanation.op} {json.dumps(explanation.query, sort_keys=True)}"


def register_operators() -> None:
    """So that a program that uses torch can load a graph of launches with no further import."""
    if sys.modules.get("torch"):
        importlib.import_module("cubin_loader.runtime.operator")


binding.find_kernel = _find_kernel
register_operators()
