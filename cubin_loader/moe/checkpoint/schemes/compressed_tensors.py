"""compressed-tensors, which llm-compressor writes."""

from typing import Any

from cubin_loader.moe.checkpoint.files import no_kernel
from cubin_loader.moe.checkpoint.schemes.base import (
    CHANNELS,
    WHOLE,
    Modules,
    Scheme,
    Settings,
    Writer,
    by_auto_round,
    fp8,
    integers,
    packed_fp4,
    reordered,
    with_8_bit_inputs,
)

_IN_THE_WEIGHTS = ("weight_input", "weight_output")
_UNPACKED = ("int-quantized", "naive-quantized")


class CompressedTensors(Writer):
    methods = ("compressed-tensors",)
    loads = (
        "FP8 by tensor, channel or block; MXFP8; NVFP4; MXFP4; INT4, with zero points or "
        "without; W4A8 and W4AFP8; INT8, with W8A8 run as W8A16; transforms that are folded into "
        "the weights"
    )
    refuses = "INT8 with zero points, `actorder: group`, sparsity, other transforms"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._ignored = Modules(settings.get("ignore") or (), whole_names=True)
        self._groups = [
            (Modules(group.get("targets", ()), whole_names=True), group)
            for group in (settings.get("config_groups") or {}).values()
        ]
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise no_kernel("the checkpoint has a sparsity_config", "sparse weights")
        transforms = (settings.get("transform_config") or {}).get("config_groups", {})
        for step in (step for group in transforms.values() for step in group["apply"]):
            if (where := step["location"]) not in _IN_THE_WEIGHTS:
                raise no_kernel(f"transform_config has one at {where!r}", "transforms at run time")

    def leaves_out(self, module: str) -> bool:
        return module in self._ignored

    def singles_out(self, module: str) -> bool:
        return any(module in names for names, _ in self._groups)

    def scheme(self, module: str) -> Scheme:
        groups = (g for name in (module, "Linear") for names, g in self._groups if name in names)
        group: Settings = next(groups, {})
        if not (weights := group.get("weights")):
            return Scheme()
        if weights.get("actorder") in ("group", "dynamic", True):
            raise reordered(f"actorder is {weights['actorder']!r}")
        bits, inputs = weights.get("num_bits"), group.get("input_activations") or {}
        strategy, size = weights.get("strategy"), weights.get("group_size")
        block: Any = {"tensor": WHOLE, "channel": CHANNELS}.get(strategy)
        block = block or tuple(weights.get("block_structure") or (1, size))
        symmetric = weights.get("symmetric", True)
        if weights.get("type") == "int":
            zeros = None if symmetric else "weight_zero_point"
            stored = integers(module, bits, -1 if block in (WHOLE, CHANNELS) else size, zeros)
            signed = by_auto_round(self.settings)
            stored = stored._replace(block=block, group_index="weight_g_idx", signed_scales=signed)
            if (group.get("format") or self.settings.get("format")) not in _UNPACKED:
                stored = stored._replace(data="weight_packed")
            elif symmetric:
                stored = stored._replace(per_element=1)
            else:
                raise no_kernel(f"{module} has asymmetric zero points", "those that are not packed")
            return with_8_bit_inputs(stored) if inputs.get("num_bits") == 8 else stored
        if not symmetric:
            raise no_kernel(f"{module} has asymmetric zero points", "floats that have them")
        if bits == 8:
            static = "input_scale" if inputs.get("dynamic") is False else None
            return fp8(module, block, static)
        if bits != 4:
            raise no_kernel(f"{module} has floats of {bits} bits", f"FP{bits} weights")
        return packed_fp4(module, block)
