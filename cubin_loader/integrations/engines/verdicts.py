"""Finds whether we can serve a layer, and says which layers are ours."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from cubin_loader import CubinLoaderError, Gpu, gpu_of, moe
from cubin_loader.integrations.engines.setting import Setting, variable_of
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import plan_for
from cubin_loader.moe.records import rebuild
from kernel_manifest.errors import printable, runs

REFUSALS = (ValueError, TypeError, CubinLoaderError)

_HOPPER = (9, 0)


def hopper() -> Gpu:
    if (gpu := gpu_of()).capability != _HOPPER:
        raise ValueError("the GPU is not a Hopper")
    return gpu


def plan(stand_in: moe.Experts, top_k: int, routing: moe.Routing | None = None) -> None:
    """Raises unless the pack has kernels for such a call, on this GPU and its driver."""
    sizes, slots = stand_in.sizes, (1, top_k)
    x = torch.empty(1, sizes.hidden, dtype=sizes.dtype, device="meta")
    if routing is None:
        call = Call(x, stand_in, None, None, x.new_empty(slots).int(), x.new_empty(slots))
    else:
        rule = rebuild(routing.flat.text, (t.detach().to("meta") for t in routing.flat.tensors))
        call = Call(x, stand_in, x.new_empty(1, sizes.total), rule)
        call.token_ids = None if routing.table is None else x.new_empty(1).int()
    call.check_inputs()
    plan_for(call, hopper())


def leave(layer: Any, reason: str, setting: Setting) -> None:
    if setting.strict:
        raise CubinLoaderError(
            f"cubin-loader cannot serve {layer.layer_name}: {reason}. "
            f"With {variable_of(setting.engine)}=1, such a layer stays on "
            f"{setting.engine}'s own back end"
        )
    layer.cubin_loader_verdict = f"{setting.engine}'s, because {' '.join(reason.split())}"


def summary(layers: Sequence[Any], setting: Setting) -> str:
    """One line, from each layer's `cubin_loader_verdict`."""
    by_verdict = defaultdict(list)
    for layer in layers:
        if not hasattr(layer, "cubin_loader_verdict"):
            leave(layer, f"{type(layer).__name__} chooses its own kernels", setting)
        by_verdict[layer.cubin_loader_verdict].append(layer.layer_name)
    parts = [f"{_listed(names)}: {verdict}" for verdict, names in by_verdict.items()]
    line = "; ".join(parts) or f"this model has none of {setting.engine}'s MoE layers"
    return f"cubin-loader: {printable(line)}"


def _listed(names: Sequence[str]) -> str:
    """Such as `model.layers.{0-2,5}.mlp.experts`."""
    numbers = defaultdict[tuple[str, ...], list[int]](list)
    for name in names:
        before, *rest = re.split(r"(?<=\.)([0-9]+)(?=\.)", name, maxsplit=1)
        numbers[before, *rest[1:]] += map(int, rest[:1])
    return ", ".join(f"{{{runs(found, ',')}}}".join(ends) for ends, found in numbers.items())
