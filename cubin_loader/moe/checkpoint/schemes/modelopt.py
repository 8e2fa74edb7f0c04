"""NVIDIA's ModelOpt. Its tensors go by `quant_algo`, even where it writes `config_groups` too."""

from cubin_loader.moe.checkpoint.files import no_kernel
from cubin_loader.moe.checkpoint.schemes.base import BLOCKS, CHANNELS, MXFP8, NVFP4, Scheme, Writer

_NVFP4 = Scheme("nvfp4", block=NVFP4, global_scale="weight_scale_2", per_element=2)
_ALGORITHMS = {
    "FP8": Scheme("fp8", input_scale="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", block=CHANNELS),
    "FP8_PB_WO": Scheme("fp8", block=BLOCKS),
    "MXFP8": Scheme("fp8_groups", block=MXFP8),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


class ModelOpt(Writer):
    methods = ("modelopt", "modelopt_fp4", "modelopt_mixed")
    loads = f"{', '.join(_ALGORITHMS)}, and MIXED_PRECISION of those"
    refuses = "AWQ, W4A8, INT8"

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
