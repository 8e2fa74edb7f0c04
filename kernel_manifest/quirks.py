"""Quirk rules: data that takes kernels out of selection."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from kernel_manifest.errors import Problem
from kernel_manifest.schema import Attribute, Condition, KernelEntry, Manifest, QuirkRule
from kernel_manifest.targets import Gpu, parse_capability, parse_cuda_version

ENTRY_KEYS = ("name", "op", "target", "cluster")

Value = Attribute | tuple[Attribute, ...]
Exact = tuple[Value, bool]  # a dictionary key that is equal where `same` says so


def value_of(kernel: KernelEntry, key: str) -> Value | None:
    """What `key` means in a rule's `match` or in a query."""
    if key not in ENTRY_KEYS:
        return kernel.attributes.get(key)
    return kernel.launch.cluster if key == "cluster" else str(getattr(kernel, key))


def same(left: object, right: object) -> bool:
    """Equality under which true is not 1."""
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def _options(key: str, wanted: Value) -> tuple[Value, ...]:
    return wanted if isinstance(wanted, tuple) and key != "cluster" else (wanted,)


def names(rule: QuirkRule, kernel: KernelEntry) -> bool:
    """Whether the rule is about this kernel, wherever it runs."""
    return rule.id in kernel.quirks or (
        rule.match is not None
        and all(
            any(same(value_of(kernel, key), option) for option in _options(key, wanted))
            for key, wanted in rule.match.items()
        )
    )


class KernelIndex:
    """Answers `names` for all of a pack's kernels at once, with one pass over them for each key."""

    def __init__(self, kernels: Sequence[KernelEntry]) -> None:
        self._kernels = kernels
        self._by_key: dict[str, dict[Exact, list[str]]] = {}
        self._having: dict[tuple[str, tuple[Exact, ...]], set[str]] = {}

    def named_by(self, rule: QuirkRule) -> set[str]:
        """The names of the kernels that the rule is about."""
        fitting = [self.having(key, wanted) for key, wanted in (rule.match or {}).items()]
        return self.listing(rule.id) | (set.intersection(*fitting) if fitting else set())

    def listing(self, quirk: str) -> set[str]:
        return self._by_quirk.get(quirk, set())

    def having(self, key: str, wanted: Value) -> set[str]:
        options = tuple((value, isinstance(value, bool)) for value in _options(key, wanted))
        if (key, options) not in self._having:
            groups = self._groups(key)
            self._having[key, options] = set[str]().union(*(groups.get(o, ()) for o in options))
        return self._having[key, options]

    def values(self, key: str) -> list[Value]:
        return [value for value, _ in self._groups(key)]

    @cached_property
    def _by_quirk(self) -> dict[str, set[str]]:
        groups = defaultdict(set)
        for kernel in self._kernels:
            for quirk in kernel.quirks:
                groups[quirk].add(kernel.name)
        return groups

    def _groups(self, key: str) -> dict[Exact, list[str]]:
        if key not in self._by_key:
            groups: dict[Exact, list[str]] = defaultdict(list)
            for kernel in self._kernels:
                if (value := value_of(kernel, key)) is not None:
                    groups[value, isinstance(value, bool)].append(kernel.name)
            self._by_key[key] = groups
        return self._by_key[key]


def model_of(name: str) -> str:
    """A GPU's name less its case, spacing, maker and MIG profile, which do not change the model."""
    return " ".join(name.lower().split()).removeprefix("nvidia ").partition(" mig ")[0]


def applies(when: Condition, pack: str, gpu: Gpu, shape: Mapping[str, int]) -> bool:
    """A dimension that the caller did not give may have any value, so it does not lift a rule."""
    if when.pack not in (None, pack):
        return False
    if when.gpu and gpu.capability not in map(parse_capability, when.gpu):
        return False
    if when.gpu_name and not any(part.lower() in gpu.name.lower() for part in when.gpu_name):
        return False
    if when.gpu_model and model_of(gpu.name) not in map(model_of, when.gpu_model):
        return False
    if when.driver:
        oldest, newest = when.driver.min, when.driver.max
        if newest and (gpu.driver is None or gpu.driver > parse_cuda_version(newest)):
            return False
        if oldest and gpu.driver is not None and gpu.driver < parse_cuda_version(oldest):
            return False
    return all(key not in shape or bounds.holds(shape[key]) for key, bounds in when.shape.items())


def rule_problems(rule: QuirkRule, path: str) -> Iterator[Problem]:
    if rule.match is not None and not rule.match:
        yield Problem(f"{path}.match", "is empty, which would hit every kernel; name a key")
    for key, wanted in (rule.match or {}).items():
        if key == "cluster" and not (isinstance(wanted, tuple) and len(wanted) == 3):
            yield Problem(f"{path}.match.cluster", "expected three extents, such as [2, 1, 1]")
        elif wanted == ():
            yield Problem(f"{path}.match.{key}", "is an empty list, which no kernel fits")
    for index, text in enumerate(rule.when.gpu or ()):
        try:
            parse_capability(text)
        except ValueError as error:
            yield Problem(f"{path}.when.gpu[{index}]", f"{error}, or use gpu_model for a model")
    for index, text in enumerate(rule.when.gpu_model or ()):
        if not model_of(text):
            yield Problem(f"{path}.when.gpu_model[{index}]", 'is empty; write a name such as "H20"')


def likely_mistake(
    rule: QuirkRule, manifest: Manifest, index: KernelIndex | None = None
) -> str | None:
    """Says why a rule that seems meant for this pack can hit none of its kernels."""
    if rule.when.pack not in (None, manifest.name):
        return None
    index = index or KernelIndex(manifest.kernels)
    if rule.match is None:
        return None if index.listing(rule.id) else "it has no `match`, and no kernel lists its id"
    for key, wanted in rule.match.items():
        if not index.having(key, wanted):
            if not (values := index.values(key)):
                return f"no kernel has an attribute {key!r}"
            return f"no kernel has {key} = {wanted!r} (one has {min(values, key=str)!r})"
    return None
