"""NVIDIA's ModelOpt. Its tensors go by `quant_algo`, even where it writes `config_groups` too."""

from cubin_loader.moe.checkpoint.files import no_kernel
from cubin_loader.moe.checkpoint.schemes.base import (
    BLOCKS,
    CHANNELS,
    MXFP4,
    MXFP8,
    NVFP4,
    Scheme,
    Writer,
)

_NVFP4 = Scheme("nvfp4", block=NVFP4, global_scale="weight_scale_2", per_element=2)
_MXFP4 = Scheme("mxfp4", block=MXFP4, per_element=2)
_INT8 = Scheme("int8", block=CHANNELS)
_ALGORITHMS = {
    "FP8": Scheme("fp8", input_scale="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", block=CHANNELS),
    "FP8_PB_WO": Scheme("fp8", block=BLOCKS),
    "MXFP8": Scheme("fp8_groups", block=MXFP8),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _MXFP4,
    "W8A16": _INT8,
    "W8A8_SQ_PER_CHANNEL": _INT8,
}


class ModelOpt(Writer):
    methods = ("modelopt", "modelopt_fp4", "modelopt_mixed")
    loads = f"{', '.join(_ALGORITHMS)}, and MIXED_PRECISION of those"
    refuses = "AWQ, SVDQuant, W4A8_NVFP4_FP8, smoothing scales (`pre_quant_scale`)"

    def scheme(self, module: str) -> Scheme:
        algorithm = self.settings.get("quant_algo")
        if algorithm == "MIXED_PRECISION":
            listed, name = self.settings["quantized_layers"], module
            while name and name not in listed:
                name = name.rpartition(".")[0]
            algorithm = listed[name]["quant_algo"] if name else None
        if algorithm is None:
            return Scheme()
        if algorithm not in _ALGORITHMS:
            raise no_kernel(f"quant_algo is {algorithm!r}", f"any but {', '.join(_ALGORITHMS)}")
        return _ALGORITHMS[algorithm]
