"""Which kernels each compiler builds, and which of them share a compilation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from cubin_loader.build.files import Files
from cubin_loader.build.recipe import Recipe
from cubin_loader.build.variants import Variant
from cubin_loader.errors import BuildError
from kernel_manifest.schema import Launch, Parameter
from kernel_manifest.source_layout import digest
from kernel_manifest.targets import Version, parse_cuda_version, parse_target

# More would save little of the front end's time, and leave cores idle. The count cannot follow the
# machine, since what the compiler makes of a kernel can depend on its neighbours.
_INSTANCES_IN_A_UNIT = 16


class Job(NamedTuple):
    """One entry of the manifest."""

    name: str
    variant: Variant


class Product(NamedTuple):
    """What building a job gives."""

    blob: bytes
    symbol: str
    signature: tuple[Parameter, ...]
    launch: Launch


class Setting(NamedTuple):
    """What the jobs of one compilation have in common."""

    compiler: str
    source: str
    target: str
    flags: tuple[str, ...]
    macros: tuple[tuple[str, str], ...]
    instances: bool  # each gets a cubin of its own; other kernels share their source's

    @property
    def toolkit(self) -> str:
        return str(parse_cuda_version(self.compiler))


@dataclass(frozen=True)
class Unit:
    """One run of the compiler's front end, or one prebuilt cubin."""

    setting: Setting
    jobs: Sequence[Job]

    @property
    def prebuilt(self) -> bool:
        return self.setting.source.endswith(".cubin")

    def fingerprint(self, files: Files, names: Sequence[str]) -> str:
        """A hash of all that the products depend on, given the files that the compiler read."""
        asked = [
            (v.symbol, v.attributes, v.launch, v.declared, v.additions, v.kernel.allow_spills)
            for _, v in self.jobs
        ]
        inputs = [self.setting, list(files.include), asked, files.hashes(names)]
        return digest(msgspec.json.encode(inputs, order="deterministic"))


def plan(recipe: Recipe, variants: Sequence[Variant], compilers: Sequence[str]) -> list[Unit]:
    """`compilers` come newest first. The cubins of older ones get a suffix such as _cu12.8."""
    groups: dict[Setting, list[Job]] = defaultdict(list)
    for variant in variants:
        kernel = variant.kernel
        flags = (*recipe.flags, *kernel.flags)
        for index, compiler in enumerate([kernel.toolkit] if kernel.toolkit else compilers):
            toolkit = parse_cuda_version(compiler)
            if kernel.toolkit or toolkit >= _toolkit_needed(variant):
                setting = Setting(
                    compiler,
                    kernel.source,
                    variant.target,
                    flags,
                    variant.macros,
                    variant.is_instance,
                )
                name = variant.name + (f"_cu{toolkit}" if index else "")
                groups[setting].append(Job(name, variant))
    planned = {job.variant.op for jobs in groups.values() for job in jobs}
    for variant in variants:
        if variant.op not in planned:
            raise BuildError(
                f"op {variant.op} needs CUDA {_toolkit_needed(variant)} or newer, and nvcc is "
                f"{', '.join(compilers)}. Pass a newer one with --nvcc"
            )
    units = []
    for setting, jobs in groups.items():
        size = len(jobs)
        if setting.instances:  # the driver compiles all of a PTX file, so one holds one instance
            size = 1 if parse_target(setting.target).is_ptx else _INSTANCES_IN_A_UNIT
        units += [Unit(setting, jobs[start : start + size]) for start in range(0, len(jobs), size)]
    return units


def _toolkit_needed(variant: Variant) -> Version:
    stated = parse_cuda_version(variant.kernel.min_toolkit)
    return max(stated, parse_target(variant.target).first_toolkit)
