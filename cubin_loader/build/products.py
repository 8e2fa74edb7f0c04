"""Describes what the compiler made for a job, and holds pack.toml's claims against it."""

from cubin_loader.build import signatures
from cubin_loader.build.plan import Job, Product, Setting
from cubin_loader.build.recipe import Extents
from cubin_loader.build.unit import Compiled
from cubin_loader.errors import BuildError
from kernel_manifest import validation
from kernel_manifest.schema import Dim3, KernelEntry, Launch
from kernel_manifest.source_layout import digest


def describe(job: Job, setting: Setting, compiled: Compiled, warn: signatures.Warn) -> Product:
    symbol, facts = compiled.symbol, compiled.facts
    if symbol not in facts.kernels:
        raise BuildError(f"{job.name}: {validation.missing_symbol(symbol, facts)}")
    stated = compiled.signature  # a probe can misread a declaration, which the cubin then shows
    if stated is not None and len(stated) != len(facts.kernels[symbol].parameter_sizes):
        warn("nvcc's debug information lacks a parameter, so only sizes were checked")
        stated = None
    if stated is None and job.variant.declared is None:
        raise BuildError(
            f"{job.name}: nvcc's debug information lacks a parameter. Spell its type through "
            f"an alias, or declare the parameters under [signatures] as {job.variant.op}"
        )
    try:
        signature = signatures.settle(job.variant, stated, setting.toolkit, warn)
        product = Product(compiled.blob, symbol, signature, _launch(job, compiled))
        draft = entry(job, setting, product, "", None)
        for key, message in validation.fact_findings(draft, signature, facts):
            raise ValueError(f"{key} {message}")
    except ValueError as error:
        raise BuildError(f"{job.name} is not what pack.toml declares: {error}") from None
    return product


def entry(
    job: Job, setting: Setting, product: Product, signature: str, inputs: str | None
) -> KernelEntry:
    variant, recipe = job.variant, job.variant.kernel
    return KernelEntry(
        name=job.name,
        op=variant.op,
        symbol=product.symbol,
        signature=signature,
        target=variant.target,
        toolkit=setting.toolkit,
        sha256=digest(product.blob),
        size=len(product.blob),
        launch=product.launch,
        attributes=dict(variant.attributes),
        requires=recipe.requires,
        quirks=recipe.quirks,
        priority=recipe.priority,
        inputs=inputs,
    )


def _launch(job: Job, compiled: Compiled) -> Launch:
    wanted, facts = job.variant.launch, compiled.facts.kernels[compiled.symbol]

    def number(key: str, given: int | str, least: int, most: int) -> int:
        if isinstance(given, int):
            return given
        value = compiled.values.get(given, compiled.facts.constants.get(given))
        if value is None:
            raise ValueError(
                f"launch.{key} names {given}, which the cubin lacks. Give a number, or define "
                f'it as: extern "C" __device__ const unsigned {given} = ...;'
            )
        if not least <= value <= most:
            raise ValueError(f"launch.{key}: {given} is {value}, and must be {least} to {most}")
        return value

    def extents(key: str, given: Extents | None) -> Dim3 | None:
        if not isinstance(given, tuple):
            return None
        x, y, z = (number(key, extent, 1, 1024) for extent in given)
        return x, y, z

    block = extents("block", wanted.block) or facts.max_block
    if wanted.exact_block and not block:
        raise ValueError("launch.exact_block needs launch.block, or __launch_bounds__")
    return Launch(
        block=block,
        cluster=extents("cluster", wanted.cluster) or facts.cluster or (1, 1, 1),
        shared_bytes=number("shared_bytes", wanted.shared_bytes, 0, (1 << 31) - 1),
        static_shared_bytes=facts.static_shared_bytes,
        pdl=wanted.pdl,
        cooperative=wanted.cooperative,
        prefer_shared=wanted.prefer_shared,
        exact_block=wanted.exact_block or facts.exact_block,
        exact_cluster=facts.cluster is not None,
    )
