"""How each of SGLang's quantization methods leaves its weights, and the layer's activation."""

import math
from collections.abc import Callable
from typing import Any

from cubin_loader import moe
from cubin_loader.integrations.engines import schemes as common
from cubin_loader.integrations.engines.schemes import GPTQ, SUBJECT, integers
from cubin_loader.integrations.sglang.releases import newer
from cubin_loader.moe.checkpoint.schemes import base
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.formats.packing import Layout

_PLAIN = {
    ("silu", True): moe.Activation.swiglu(),
    ("gelu", True): moe.Activation.geglu(),
    ("gelu_tanh", True): moe.Activation.geglu(tanh=True),
    ("silu", False): moe.Activation.ungated("silu"),
    ("gelu", False): moe.Activation.ungated("gelu"),
    ("relu2", False): moe.Activation.ungated("relu2"),
}
_SITU_ALPHA = 4.0


def activation_of(config: Any) -> tuple[moe.Activation, Layout]:
    """As SGLang's Triton runner has it, which takes no `gemm1_beta`."""
    kind, alpha = (config.activation, config.is_gated), config.gemm1_alpha
    limit, before = config.gemm1_clamp_limit, config.swiglu_limit
    if kind == ("situ", True):
        return moe.Activation.situ(alpha=alpha or _SITU_ALPHA, beta=limit or math.inf), "gate_first"
    if kind in _PLAIN and (alpha, limit, before) == (None, None, None):
        return _PLAIN[kind], "gate_first"
    if kind == ("silu", True):
        if alpha is None and limit is None:
            return moe.Activation.swiglu(limit=before), "gate_first"
        if alpha is None:
            return moe.Activation.capped_swiglu(limit), "gate_first"
        if limit is not None and newer(config, "gemm1_beta") in (None, 1):
            layout: Layout = "interleaved" if config.gate_up_interleaved else "gate_first"
            return moe.Activation.swiglu(alpha=alpha, beta=1.0, limit=limit), layout
    raise ValueError(f"its activation is {config.activation}, with alpha {alpha} and limit {limit}")


def schemes_of(layer: Any) -> tuple[Scheme, Scheme]:
    """Of gate_up and down. It goes by the exact class, since a subclass may do otherwise."""
    stock = newer(layer, "scheme") or layer.quant_method
    name, module = type(stock).__name__, type(stock).__module__
    if name not in _SCHEMES or not module.startswith("sglang.srt.layers.quantization."):
        raise ValueError(f"we do not read the weights of {name}")
    found = _SCHEMES[name]
    first = found if isinstance(found, Scheme) else found(stock, layer)
    if not (finer := newer(stock, "w2_weight_block_size")):
        return first, first
    # A shard cuts the blocks, so SGLang has made gate_up's lower and down's narrower.
    second = base.fp8(SUBJECT, finer)._replace(scale=first.scale)
    return first._replace(format=second.format), second


def _fp8(stock: Any, layer: Any) -> Scheme:
    stated, block = stock.quant_config, stock.weight_block_size
    if not stated.is_checkpoint_fp8_serialized:
        raise ValueError("its weights are quantized while loading")
    if stock.is_fp4_expert:
        raise ValueError("we do not read the FP4 experts of an FP8 checkpoint")
    if block and layer.intermediate_size_per_partition % block[0]:
        raise ValueError("its last block of scales is shared between gate and up")
    static = "input_scale" if stated.activation_scheme == "static" else None
    scheme = base.fp8(SUBJECT, block or base.WHOLE, static)
    return scheme._replace(scale="weight_scale_inv|weight_scale")


def _compressed_integers(stock: Any, layer: Any) -> Scheme:
    if stock.actorder == "group":
        raise base.reordered("actorder is 'group'")
    if layer.w2_weight_scale.load_full_w2 and layer.moe_tp_size > 1:
        raise ValueError("each rank holds the scales of all ranks")
    if not stock.sym:
        raise ValueError("SGLang's loader does not lay out its zero points")
    return integers(stock.num_bits, stock.group_size, None, data="weight_packed", transposed=True)


def _gptq(stock: Any, layer: Any) -> Scheme:
    """This class takes only symmetric ones."""
    if (stated := stock.quant_config).desc_act:
        raise base.reordered("desc_act is true")
    return integers(stated.weight_bits, stated.group_size, None, **GPTQ, transposed=True)


def _unpacked_gptq_or_awq(stock: Any, layer: Any) -> Scheme:
    zeros = "qzeros" if (stated := stock.quant_config).has_zp else None
    return integers(stated.weight_bits, layer.group_size, zeros, **GPTQ)


def _w4a8(stock: Any, layer: Any) -> Scheme:
    return base.with_8_bit_inputs(integers(4, stock.group_size, None, data="weight_packed"))


_SCHEMES: dict[str, Scheme | Callable[[Any, Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": Scheme(),
    "Fp8MoEMethod": _fp8,
    "Mxfp4MoEMethod": common.MXFP4,
    "ModelOptFp8MoEMethod": common.MODELOPT_FP8,
    "ModelOptNvFp4FusedMoEMethod": common.MODELOPT_NVFP4,
    "AWQMoEScheme": lambda stock, layer: common.awq(stock),
    "GPTQMarlinMoEScheme": _gptq,
    "MoeWNA16Method": _unpacked_gptq_or_awq,
    "CompressedTensorsW8A8Fp8MoE": lambda stock, layer: common.compressed_fp8(stock),
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "CompressedTensorsW4AFP8MoE": _w4a8,
    "CompressedTensorsW4A16Mxfp4MoE": common.MXFP4,
    "CompressedTensorsW4A16Nvfp4MoE": common.COMPRESSED_NVFP4,
}
