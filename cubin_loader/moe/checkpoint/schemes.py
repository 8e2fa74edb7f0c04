"""From a checkpoint's quantization settings to the tensors that hold each weight."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from cubin_loader.moe.checkpoint.files import CheckpointError
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.mxfp4 import Mxfp4
from cubin_loader.moe.formats.nvfp4 import Nvfp4

Settings = Mapping[str, Any]


class Scheme(NamedTuple):
    """The tensors' names are endings. A scale serves `block` rows and columns; None is all."""

    format: str | None = None
    data: str = "weight"
    scale: str = "weight_scale"
    block: tuple[int | None, int | None] = (None, None)
    global_scale: str | None = None
    global_divides: bool = False
    input_scale: str | None = None
    per_element: int = 1  # weights in one element of the data


_BLOCKS, _CHANNELS = (FP8_GROUP, FP8_GROUP), (1, None)
_NVFP4, _MXFP4 = (1, Nvfp4.group), (1, Mxfp4.group)
_MODELOPT = {
    "FP8": Scheme("fp8", input_scale="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", block=_CHANNELS),
    "FP8_PB_WO": Scheme("fp8", block=_BLOCKS),
    "NVFP4": Scheme("nvfp4", block=_NVFP4, global_scale="weight_scale_2", per_element=2),
}


def scheme_of(settings: Settings | None, module: str) -> Scheme:
    """`module` is the name of one of the layer's projections."""
    if not settings:
        return Scheme()
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if method == "compressed-tensors":
        return _compressed_tensors(settings, module)
    for key in ("exclude_modules", "ignore", "modules_to_not_convert"):
        if any(fnmatchcase(f"{module}.", f"{name}.*") for name in settings.get(key) or ()):
            return Scheme()
    if method == "mxfp4":
        return Scheme("mxfp4", "blocks", "scales", _MXFP4, per_element=2)
    if method == "modelopt" and settings.get("quant_algo") in _MODELOPT:
        return _MODELOPT[settings["quant_algo"]]
    if method != "fp8":
        key = "quant_algo" if method == "modelopt" else "quant_method"
        raise _unknown(f"{key} is {settings.get(key)!r}")
    static = "input_scale" if settings.get("activation_scheme") == "static" else None
    if (block := settings.get("weight_block_size")) is None:
        return Scheme("fp8", input_scale=static)
    if tuple(block) != _BLOCKS:
        raise _unknown(f"weight_block_size is {block}")
    return Scheme("fp8", scale="weight_scale_inv", block=_BLOCKS, input_scale=static)


def _compressed_tensors(settings: Settings, module: str) -> Scheme:
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            raise _unknown(f"it has a {key}")
    groups = list((settings.get("config_groups") or {}).values())
    named = [group for group in groups if _names(group.get("targets", ()), module)]
    by_class = [group for group in groups if "Linear" in group.get("targets", ())]
    group: Settings = next(iter(named or by_class), {})
    if _names(settings.get("ignore") or (), module) or not (weights := group.get("weights")):
        return Scheme()
    if not weights.get("symmetric", True):
        raise CheckpointError(f"{module} has asymmetric zero points; quantize it as symmetric")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _unknown(f"actorder is {weights['actorder']!r}, which reorders the columns")
    kind = f"{weights.get('type')}{weights.get('num_bits')}"
    strategy, size = weights.get("strategy"), weights.get("group_size")
    blocks = {"tensor": (None, None), "channel": _CHANNELS, "group": (1, size)}
    block: Any = blocks.get(strategy) or tuple(weights.get("block_structure") or (1, size))
    if kind == "float8" and block in ((None, None), _CHANNELS, _BLOCKS):
        static = (group.get("input_activations") or {}).get("dynamic") is False
        return Scheme("fp8", block=block, input_scale="input_scale" if static else None)
    packed = Scheme("mxfp4", "weight_packed", block=block, per_element=2)
    if kind == "float4" and block == _NVFP4:
        return packed._replace(
            format="nvfp4", global_scale="weight_global_scale", global_divides=True
        )
    if kind == "float4" and block == _MXFP4:
        return packed
    if kind == "int4" and strategy == "group" and isinstance(size, int) and size % 32 == 0:
        return packed._replace(format="int4", per_element=8)
    raise _unknown(f"{module} is {kind} by {strategy}, in blocks of {block}")


def _names(targets: Iterable[str], module: str) -> bool:
    return any(
        re.match(target[3:], module) if target.startswith("re:") else target == module
        for target in targets
    )


def _unknown(what: str) -> CheckpointError:
    return CheckpointError(
        f"unknown quantization scheme: {what}. Known are FP8 by tensor, channel or 128 x 128 "
        "block, NVFP4, MXFP4, and symmetric INT4 in groups, from DeepSeek, compressed-tensors, "
        "ModelOpt and gpt-oss"
    )
