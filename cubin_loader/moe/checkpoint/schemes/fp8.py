"""FP8 as DeepSeek, transformers and vLLM write it.

DeepSeek-V4 says `fp8` of everything but its routed experts, which have 4 bits.
"""

from cubin_loader.moe.checkpoint.schemes.base import (
    BLOCKS,
    MXFP4,
    MXFP8,
    WHOLE,
    Scheme,
    Settings,
    Writer,
    fp8,
    integers,
    with_8_bit_inputs,
)
from cubin_loader.moe.checkpoint.schemes.modelopt import ModelOpt

_BLOCK_SCALES = "weight_scale_inv|weight_scale|scale"


class Fp8(Writer):
    methods = ("fp8", "mxfp8")
    loads = (
        "FP8 by tensor or block, static or dynamic; MXFP8; DeepSeek-V4's MXFP4 experts, and "
        "ModelOpt's NVFP4 in their place"
    )
    refuses = ""

    def __init__(self, settings: Settings) -> None:
        self._later: Writer | None = None
        if settings.get("moe_quant_algo"):  # `ignore` is then what ModelOpt left in FP8
            self._later = ModelOpt({"quant_algo": settings["moe_quant_algo"], **settings})
            settings = {**settings, "ignore": ()}
        super().__init__(settings)

    def scheme(self, module: str) -> Scheme:
        settings = self.settings
        if ".experts." in module:
            later = self._later
            if later and not later.leaves_out(module) and (scheme := later.scheme(module)).format:
                return scheme
            if settings.get("expert_dtype") == "fp4":
                return Scheme("mxfp4", scale=_BLOCK_SCALES, block=MXFP4, per_element=2)
        block = MXFP8 if settings["quant_method"] == "mxfp8" else settings.get("weight_block_size")
        static = settings.get("activation_scheme") == "static"
        stored = fp8(module, block or WHOLE, "input_scale|activation_scale" if static else None)
        return stored._replace(scale=_BLOCK_SCALES if block else "weight_scale|weight_scale_inv")


class W4aFp8(Writer):
    methods = ("w4afp8",)
    loads = "INT4 routed experts, as W4A8 with dynamic activation scales; the rest in block FP8"
    refuses = ""

    def scheme(self, module: str) -> Scheme:
        if ".experts." not in module:
            return fp8(module, BLOCKS)._replace(scale=_BLOCK_SCALES)
        stored = integers(module, 4, self.settings.get("group_size", 128), None)
        return with_8_bit_inputs(stored._replace(scale=_BLOCK_SCALES, per_element=2))
