"""How each of vLLM's quantization methods leaves its weights, once a checkpoint is loaded."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import (
    auto_awq,
    auto_gptq,
    fp8,
    modelopt,
    moe_wna16,
    mxfp4,
)
from vllm.model_executor.layers.quantization.inc.schemes import inc_mxfp4_moe, inc_mxfp8_moe

from cubin_loader.integrations.engines import schemes as common
from cubin_loader.integrations.engines.schemes import GPTQ, SUBJECT, integers
from cubin_loader.moe.checkpoint.schemes import base
from cubin_loader.moe.checkpoint.schemes.base import Scheme


def scheme_of(stock: Any) -> Scheme:
    """By the exact class, since a model's subclass may load or compute otherwise."""
    if (found := _SCHEMES.get(type(stock))) is None:
        raise ValueError(f"we do not read the weights of {type(stock).__name__}")
    return found if isinstance(found, Scheme) else found(stock)


def _fp8(stock: Any) -> Scheme:
    """vLLM makes the blocks finer where a rank's shard would cut them."""
    static = "input_scale" if stock.quant_config.activation_scheme == "static" else None
    scheme = base.fp8(SUBJECT, stock.moe_block_shape or base.WHOLE, static)
    return scheme._replace(scale=stock.weight_scale_name)


def _compressed_integers(stock: Any) -> Scheme:
    stated = stock.weight_quant
    if stated.actorder == "group":
        raise base.reordered("actorder is 'group'")
    if stated.type != "int":
        raise ValueError(f"its weights are floats of {stated.num_bits} bits")
    zeros = None if stated.symmetric else "weight_zero_point"
    return integers(stated.num_bits, stock.group_size, zeros, data="weight_packed")


def _w4a8(stock: Any) -> Scheme:
    return base.with_8_bit_inputs(_compressed_integers(stock))


def _gptq(stock: Any) -> Scheme:
    """This class takes only symmetric ones."""
    stated = stock.quant_config
    return integers(stated.weight_bits, stated.group_size, None, **GPTQ, transposed=True)


def _unpacked_gptq_or_awq(stock: Any) -> Scheme:
    """Its loader makes bytes of either packing, and halves the groups until no shard cuts one."""
    stated, group = stock.quant_config, stock.quant_config.group_size
    sizes = stock.moe.hidden_dim, stock.moe.intermediate_size_per_partition
    if group < 0:
        raise ValueError("vLLM's MoeWNA16Method cannot load scales by channel")
    while any(size % group for size in sizes):
        group //= 2
    return integers(stated.weight_bits, group, "qzeros" if stated.has_zp else None, **GPTQ)


def _compressed(file: str, name: str) -> type:
    package = f"{fp8.__package__}.compressed_tensors.compressed_tensors_moe"
    module = import_module(f"{package}.compressed_tensors_moe_{file}")
    found: type = getattr(module, f"CompressedTensors{name}MoEMethod")
    return found


_MXFP8 = Scheme("fp8_groups", block=base.MXFP8)

_SCHEMES: dict[type, Scheme | Callable[[Any], Scheme]] = {
    UnquantizedFusedMoEMethod: Scheme(),
    fp8.Fp8MoEMethod: _fp8,
    mxfp4.Mxfp4MoEMethod: common.MXFP4,
    mxfp4.GptOssMxfp4MoEMethod: common.MXFP4,
    modelopt.ModelOptFp8MoEMethod: common.MODELOPT_FP8,
    modelopt.ModelOptMxFp8FusedMoE: _MXFP8,
    modelopt.ModelOptNvFp4FusedMoE: common.MODELOPT_NVFP4,
    auto_awq.AutoAWQMoEMethod: common.awq,
    auto_gptq.AutoGPTQMoEMethod: _gptq,
    moe_wna16.MoeWNA16Method: _unpacked_gptq_or_awq,
    inc_mxfp4_moe.INCMxfp4MoEMethod: common.MXFP4,
    inc_mxfp8_moe.INCMxfp8MoEMethod: _MXFP8,
    _compressed("w8a8_fp8", "W8A8Fp8"): common.compressed_fp8,
    _compressed("w8a8_int8", "W8A8Int8"): Scheme("int8", block=base.CHANNELS),
    _compressed("w8a8_mxfp8", "W8A8Mxfp8"): _MXFP8,
    _compressed("wna16", "WNA16"): _compressed_integers,
    _compressed("w4a8_fp8", "W4A8Fp8"): _w4a8,
    _compressed("w4a4_mxfp4", "W4A4Mxfp4"): common.MXFP4,
    _compressed("w4a8_mxfp4", "W4A8Mxfp4"): common.MXFP4,
    _compressed("w4a4_nvfp4", "W4A4Nvfp4"): common.COMPRESSED_NVFP4,
}
