"""How each of vLLM's quantization methods leaves its weights, once a checkpoint is loaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import fp8, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as compressed_nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as compressed_int,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_activation_quant

from cubin_loader import moe
from cubin_loader.moe.formats.fp8 import FP8_GROUP

Side = dict[str, Tensor]  # one projection's parameters, by their names without `w13_` or `w2_`


@dataclass(frozen=True)
class Scheme:
    name: str
    read: Callable[[Side, bool], Tensor | moe.Quantized]  # and whether its rows are interleaved
    objections: Callable[[Any], Iterator[str]] = lambda stock: iter(())
    settle: Callable[[Any], None] = lambda layer: None  # what the loaded values need first
    step: int = 1  # that a rank's intermediate size is rounded up to


def _fp8(side: Side, _: bool) -> moe.Quantized:
    """A scale for each half stays so. vLLM would round the halves again, to one scale."""
    scale = side.get("weight_scale_inv", side.get("weight_scale"))
    assert scale is not None
    return moe.Quantized.fp8(side["weight"], scale, input_scale=side.get("input_scale"))


def _fp8_objections(stock: Any) -> Iterator[str]:
    block = getattr(stock, "weight_block_size", None)
    if block and tuple(block) != (FP8_GROUP, FP8_GROUP):
        yield f"its scales are for blocks of {block[0]} x {block[1]}, and not 128 x 128"
    if block and (width := stock.moe.intermediate_size_per_partition) % FP8_GROUP:
        yield f"a rank's {width} channels cut a block of scales; try --enable-expert-parallel"


def _share_input_scales(layer: Any) -> None:
    """As vLLM does. Rebalancing does not move them, so all experts must have the same."""
    for scale in (layer.w13_input_scale, layer.w2_input_scale):
        if scale is not None:
            balanced = layer.moe_config.moe_parallel_config.enable_eplb
            scale.data.fill_(amax_for_moe_activation_quant(scale.data, balanced))


def _int4(side: Side, _: bool) -> moe.Quantized:
    return moe.Quantized.int4(side["weight_packed"], side["weight_scale"])


def _int4_objections(stock: Any) -> Iterator[str]:
    stated = stock.weight_quant
    if (stated.num_bits, stated.type) != (4, "int"):
        yield f"its weights have {stated.num_bits} bits"
    if not stated.symmetric:
        yield "its weights have zero points"
    if stated.actorder == "group":
        yield "its columns are reordered"


def _nvfp4(codes: Tensor, scale: Tensor, overall: Tensor, interleaved: bool) -> moe.Quantized:
    """Gate and up keep their own global scales, unless they were stored as one matrix."""
    return moe.Quantized.nvfp4(codes, scale, overall[:, 0] if interleaved else overall)


def _compressed_nvfp4(side: Side, interleaved: bool) -> moe.Quantized:
    overall = side["weight_global_scale"].reciprocal()
    return _nvfp4(side["weight_packed"], side["weight_scale"], overall, interleaved)


def _modelopt_nvfp4(side: Side, interleaved: bool) -> moe.Quantized:
    return _nvfp4(side["weight"], side["weight_scale"], side["weight_scale_2"], interleaved)


def _mxfp4(side: Side, _: bool) -> moe.Quantized:
    return moe.Quantized.mxfp4(side["weight"], side["weight_scale"])


def _clear_mxfp4_padding(layer: Any) -> None:
    """The last rank may get fewer channels than it has room for. A reload leaves the rest unset."""
    config = layer.moe_config
    real = config.intermediate_size - config.tp_rank * config.intermediate_size_per_partition
    real = max(real, 0)
    for name, tensor in layer.named_parameters(recurse=False):
        if name.startswith("w13_"):
            tensor.data[:, 2 * real :] = 0
    layer.w2_weight.data[..., real // 2 :] = 0
    layer.w2_weight_scale.data[..., real // _MX_GROUP :] = 0


_MX_GROUP = 32
_FP8 = Scheme("FP8", _fp8, _fp8_objections, _share_input_scales)

# By the exact class, since a model's subclass may load or compute otherwise.
SCHEMES: dict[type, Scheme] = {
    UnquantizedFusedMoEMethod: Scheme("16-bit", lambda side, _: side["weight"]),
    fp8.Fp8MoEMethod: _FP8,
    modelopt.ModelOptFp8MoEMethod: _FP8,
    compressed_fp8.CompressedTensorsW8A8Fp8MoEMethod: _FP8,
    compressed_int.CompressedTensorsWNA16MoEMethod: Scheme("INT4", _int4, _int4_objections),
    compressed_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: Scheme("NVFP4", _compressed_nvfp4),
    modelopt.ModelOptNvFp4FusedMoE: Scheme("NVFP4", _modelopt_nvfp4),
    mxfp4.GptOssMxfp4MoEMethod: Scheme(
        "MXFP4", _mxfp4, settle=_clear_mxfp4_padding, step=_MX_GROUP
    ),
}
