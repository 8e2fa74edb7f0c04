"""Makes a Hopper GPU run the kernels that another GPU would choose from.

Each of those has a twin, built for sm_90 from the same source and attributes. This prints quirk
rules that block all but the twins:

    python -m cubin_loader.moe.testing.twins 8.9 > rules.json
    CUBIN_LOADER_QUIRKS=rules.json python any_program.py
"""

import argparse
import json

from cubin_loader import Gpu
from cubin_loader.moe.kernels import default_pack
from kernel_manifest import KernelEntry, Manifest
from kernel_manifest.selection import loadable


def variant_of(kernel: KernelEntry) -> object:
    """What a kernel has in common with its twin."""
    return kernel.op, frozenset(kernel.attributes.items())


def rules_like(manifest: Manifest, capability: str) -> str:
    """The text of a quirk file."""
    kept = set(map(variant_of, loadable(manifest, [Gpu(capability)])))
    if not kept:
        raise ValueError(f"{manifest.label} has no kernels for {capability}; use one of its gpus")
    names = [k.name for k in loadable(manifest, [Gpu("9.0")]) if variant_of(k) not in kept]
    reason = f"A GPU of capability {capability} has no such kernel."
    rule = {"id": "no-twin", "reason": reason, "match": {"name": names}}
    return json.dumps({"quirks": [rule] if names else []})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("capability", choices=default_pack().manifest.gpus)
    print(rules_like(default_pack().manifest, parser.parse_args().capability))
