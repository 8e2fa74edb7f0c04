"""For `doctor`: which kernels and which GPUs each quirk rule hits."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import structs

from cubin_loader.catalog import Catalog
from kernel_manifest import quirks
from kernel_manifest.schema import Condition
from kernel_manifest.targets import Gpu

_KERNELS_SHOWN = 3

# Common models, as their drivers name them, to show how far a rule reaches beyond this machine.
_MODELS = {
    "8.0": "A100-SXM4-40GB, A100-SXM4-80GB, A100-PCIE-40GB, A100 80GB PCIe, A800-SXM4-80GB, A30",
    "8.6": "A10, A10G, A40, RTX A6000, GeForce RTX 3090",
    "8.9": "L4, L20, L40, L40S, GeForce RTX 4090",
    "9.0": "H100 80GB HBM3, H100 PCIe, H100 NVL, H800, H20, H20-3e, H200, H200 NVL, GH200 480GB",
    "10.0": "B200, GB200",
    "12.0": "GeForce RTX 5090",
}
_KNOWN = [
    Gpu(capability, name=f"NVIDIA {model}")
    for capability, models in _MODELS.items()
    for model in models.split(", ")
]


def hits(pack: Catalog, gpus: Sequence[Gpu], in_full: Collection[str]) -> Iterator[dict[str, Any]]:
    """Each rule that names a kernel of the pack. With no GPU, all count as applying here."""
    name, revoked = pack.manifest.name, {rule.id for rule in pack.revoked}
    for rule in pack.selector.rules:
        when = rule.when
        if when.pack not in (None, name) or not (kernels := pack.index.named_by(rule)):
            continue
        anywhere = structs.replace(when, driver=None)
        models = [gpu.name for gpu in (*gpus, *_KNOWN) if quirks.applies(anywhere, name, gpu, {})]
        is_narrow = when.gpu or when.gpu_name or when.gpu_model
        yield {
            "id": rule.id,
            "reason": rule.reason,
            "revocation": rule.id in revoked,
            "kernels": len(kernels),
            "names": heapq.nsmallest(
                len(kernels) if rule.id in in_full else _KERNELS_SHOWN, kernels
            ),
            "gpus": list(dict.fromkeys(filter(None, models))) if is_narrow else None,
            "only_if": _other_conditions(when),
            "here": not gpus or any(quirks.applies(when, name, gpu, {}) for gpu in gpus),
        }


def lines(rules: Sequence[dict[str, Any]]) -> Iterator[str]:
    for rule in rules:
        kind = "revocation" if rule["revocation"] else "quirk"
        where = "" if rule["here"] else " on other machines"
        yield f"  {kind} {rule['id']} blocks {rule['kernels']} kernels{where}: {rule['reason']}"
        more = rule["kernels"] - len(rule["names"])
        rest = f" and {more} more (see --quirk {rule['id']})" * bool(more)
        yield f"    kernels: {', '.join(rule['names'])}{rest}"
        models = "all" if rule["gpus"] is None else ", ".join(rule["gpus"])
        yield f"    GPUs: {models or 'none here, and no common model; check its `when`'}"
        if rule["only_if"]:
            yield f"    only if: {', '.join(rule['only_if'])}"


def _other_conditions(when: Condition) -> list[str]:
    ends = (("least", when.driver.min), ("most", when.driver.max)) if when.driver else ()
    return [
        *(f"the driver's CUDA is at {end} {version}" for end, version in ends if version),
        *(f"{key} is {bounds}" for key, bounds in when.shape.items()),
    ]
