"""Holds a manifest against its cubins."""

import math
from collections.abc import Callable, Iterator, Sequence

from kernel_manifest import quirks
from kernel_manifest.cubin import CubinFacts, KernelFacts, read_image
from kernel_manifest.errors import CubinError, CubinLoaderError, OversizeError, Problem
from kernel_manifest.parameters import layout, passed
from kernel_manifest.schema import KernelEntry, Manifest, Parameter
from kernel_manifest.selection import missing_ops
from kernel_manifest.source_layout import decompress, digest
from kernel_manifest.targets import Gpu, parse_target

Finding = tuple[str, str]  # a key of the entry, and what is wrong with it


def validate(manifest: Manifest, blob_of: Callable[[KernelEntry], bytes]) -> list[Problem]:
    """Every way in which a well-formed manifest is untrue."""
    problems = list(pack_problems(manifest))
    for index, kernel in enumerate(manifest.kernels):
        try:
            cubin = decompress(blob_of(kernel), kernel.size)
            findings = list(_entry_findings(kernel, manifest.signatures[kernel.signature], cubin))
        except OversizeError as error:
            findings = [("size", str(error))]
        except CubinLoaderError as error:
            findings = [("sha256", str(error))]
        problems += [Problem(f"$.kernels[{index}].{key}", text) for key, text in findings]
    return problems


def pack_problems(manifest: Manifest) -> Iterator[Problem]:
    for index, capability in enumerate(manifest.gpus):
        try:
            missing = missing_ops(manifest, Gpu(capability))
        except ValueError as error:
            yield Problem(f"$.gpus[{index}]", str(error))
            continue
        for op in missing:
            yield Problem(
                f"$.gpus[{index}]",
                f"op {op} has no kernel that runs on {capability} within its shared memory; "
                "add a target for it, or take the GPU off this list",
            )
    kernels = quirks.KernelIndex(manifest.kernels)
    for index, rule in enumerate(manifest.quirks):
        if mistake := quirks.likely_mistake(rule, manifest, kernels):
            yield Problem(f"$.quirks[{index}]", f"hits nothing: {mistake}")


def _entry_findings(
    kernel: KernelEntry, signature: Sequence[Parameter], cubin: bytes
) -> Iterator[Finding]:
    if len(cubin) != kernel.size:
        yield "size", f"is {kernel.size}, and the cubin has {len(cubin)} bytes"
    if (actual := digest(cubin)) != kernel.sha256:
        yield "sha256", f"does not match the cubin, whose hash is {actual}"
        return
    try:
        yield from fact_findings(kernel, signature, read_image(cubin))
    except CubinError as error:
        yield "sha256", str(error)


def fact_findings(
    kernel: KernelEntry, signature: Sequence[Parameter], facts: CubinFacts
) -> Iterator[Finding]:
    yield from _origin_findings(kernel, facts)
    if kernel.symbol not in facts.kernels:
        yield "symbol", missing_symbol(kernel.symbol, facts)
        return
    yield from _parameter_findings(signature, kernel.toolkit, facts.kernels[kernel.symbol])
    yield from _launch_findings(kernel, facts.kernels[kernel.symbol])


def missing_symbol(symbol: str, facts: CubinFacts) -> str:
    return (
        f"the cubin has no kernel {symbol!r}, only: {', '.join(facts.kernels) or 'none'}. "
        'A kernel keeps its plain name if it is declared extern "C"'
    )


def _origin_findings(kernel: KernelEntry, facts: CubinFacts) -> Iterator[Finding]:
    wrong_number = facts.capability != parse_target(kernel.target).capability
    if wrong_number or facts.target not in (None, kernel.target):
        built_for = facts.target or facts.capability
        yield "target", f"is {kernel.target}, and the cubin is built for {built_for}"
    if facts.toolkit not in (None, kernel.toolkit):
        yield "toolkit", f"is {kernel.toolkit}, and the cubin is built by {facts.toolkit}"


def _parameter_findings(
    signature: Sequence[Parameter], toolkit: str, facts: KernelFacts
) -> Iterator[Finding]:
    signature, sizes = passed(signature), facts.parameter_sizes
    if len(signature) != len(sizes):
        yield "signature", f"has {len(signature)} parameters, and the kernel has {len(sizes)}"
        return
    for parameter, size in zip(signature, sizes, strict=True):
        if (declared := layout(parameter, toolkit).size) != size:
            yield (
                "signature",
                f"parameter {parameter.name} ({parameter.type}) takes {declared} bytes, "
                f"and the kernel's takes {size}",
            )


def _launch_findings(kernel: KernelEntry, facts: KernelFacts) -> Iterator[Finding]:
    launch = kernel.launch
    if facts.exact_block and launch.block != facts.max_block:
        yield "launch.block", f"is {launch.block}, and the kernel demands {facts.max_block}"
    elif facts.max_block and math.prod(launch.block or ()) > math.prod(facts.max_block):
        yield "launch.block", f"exceeds the kernel's bound of {math.prod(facts.max_block)} threads"
    if facts.cluster not in (None, launch.cluster):
        yield "launch.cluster", f"is {launch.cluster}, and the kernel demands {facts.cluster}"
    is_known = not parse_target(kernel.target).is_ptx
    if is_known and launch.static_shared_bytes != facts.static_shared_bytes:
        yield (
            "launch.static_shared_bytes",
            f"is {launch.static_shared_bytes}, and the kernel has {facts.static_shared_bytes}",
        )
