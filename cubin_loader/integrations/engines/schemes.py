"""The schemes that vLLM's and SGLang's quantization methods load alike."""

from typing import Any

from cubin_loader.moe.checkpoint.schemes import base
from cubin_loader.moe.checkpoint.schemes.base import Scheme

SUBJECT = "it"  # of the reason that a layer is left to the engine

GPTQ = {"data": "qweight", "scale": "scales"}
MXFP4 = Scheme("mxfp4", "weight_packed|weight", block=base.MXFP4)
MODELOPT_FP8 = Scheme("fp8", input_scale="input_scale")
MODELOPT_NVFP4 = Scheme("nvfp4", block=base.NVFP4, global_scale="weight_scale_2")
COMPRESSED_NVFP4 = MODELOPT_NVFP4._replace(
    data="weight_packed", global_scale="weight_global_scale", global_divides=True
)


def integers(bits: int, group: int, zero_point: str | None, **names: Any) -> Scheme:
    """AutoRound gives scales a sign, and also writes under the other writers' names."""
    return base.integers(SUBJECT, bits, group, zero_point)._replace(signed_scales=True, **names)


def awq(stock: Any) -> Scheme:
    group = stock.quant_config.group_size
    return integers(4, group, "qzeros", **GPTQ, transposed=True, row_places=base.AWQ_PLACES)


def compressed_fp8(stock: Any) -> Scheme:
    whole = base.CHANNELS if stock.weight_quant.strategy == "channel" else base.WHOLE
    static = "input_scale" if stock.static_input_scales else None
    return base.fp8(SUBJECT, stock.weight_block_size or whole, static)
