"""Stores weights as a config's settings say, with the code of the library that writes that form.

Each function takes the settings, and the weights by their names on disk. For each weight that it
quantizes, it yields that name, the tensors to store, and the weight as the library restores it.
Which modules it leaves out is decided here or by the library, never by the loader.
"""

import copy
import re
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import compressed_tensors
import modelopt.torch.quantization as mtq
import torch
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from decoders import modelopt_weight
from granite_quantized import _add_linear, _calibrate
from modelopt.torch.export.unified_export_hf import _export_quantized_weight
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor
from torch import nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizers_utils import should_convert_module

_PRESETS = {
    "FP8": mtq.FP8_DEFAULT_CFG,
    "FP8_PER_CHANNEL_PER_TOKEN": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "FP8_PB_WO": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "MXFP8": mtq.MXFP8_DEFAULT_CFG,
    "NVFP4": mtq.NVFP4_DEFAULT_CFG,
    "W4A16_NVFP4": mtq.W4A16_NVFP4_CFG,
}
_NAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _module(name):
    return name.removesuffix(".weight")


def _listed(settings, weights):
    """Those that transformers would convert."""
    kept = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
    return {n: w for n, w in weights.items() if should_convert_module(_module(n), kept)}


def _linears(weights):
    holder = nn.Module()
    for name, weight in weights.items():
        _add_linear(holder, _module(name), weight)
    return holder


def _stored(name, module):
    return {f"{_module(name)}.{end}": tensor.clone() for end, tensor in module.state_dict().items()}


def fp8(settings, weights, block):
    """By transformers, with the names and the types that each publisher gives the scales."""
    kind, sides = settings["model_type"], settings.get("weight_block_size")
    own = SimpleNamespace(weight_block_size=sides, scale_fmt=settings.get("scale_fmt"))
    quantizer = SimpleNamespace(quantization_config=own)
    later = {}
    if settings.get("moe_quant_algo"):
        later = {each[0]: each for each in modelopt(settings, weights, block)}
    for name, weight in _listed(settings, weights).items():
        if name in later:
            yield later[name]
            continue
        end = "weight_scale_inv" if sides else "weight_scale"
        if settings.get("expert_dtype") == "fp4" and ".experts." in name:
            codes, scale = MXFP4QTensor.quantize(weight, 32)
            codes, scale = codes._quantized_data.view(torch.int8), scale.view(len(weight), -1)
            scale = scale.view(torch.float8_e8m0fnu)
        elif settings["quant_method"] == "mxfp8":
            codes, scale = MXFP8QTensor.quantize(weight)
            codes = codes._quantized_data
        else:
            codes, scale = Fp8Quantize(quantizer).convert({name: weight}).values()
            if kind != "deepseek_v4":
                scale = scale.bfloat16() if kind.startswith("qwen3_5") else scale.float()
        stem = f"{_module(name)}." if name.endswith(".weight") else f"{name}_"
        parts = {"scale" if kind == "deepseek_v4" else end: scale if sides else scale.squeeze()}
        if settings.get("activation_scheme") == "static":
            parts["input_scale"] = torch.rand(weight.shape[:-2]) + 0.1
        restored = Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)
        yield name, {name: codes} | {stem + end: part for end, part in parts.items()}, restored


def mxfp4(settings, weights, block):
    """gpt-oss's, quantized by ModelOpt and restored by transformers."""
    for name, weight in _listed(settings, weights).items():
        codes, scale = MXFP4QTensor.quantize(weight.mT.contiguous(), 32)
        codes = codes._quantized_data.unflatten(2, (-1, 16))
        scale = scale.view(codes.shape[:3])
        restored = convert_moe_packed_tensors(codes, scale)
        yield name, {f"{name}_blocks": codes, f"{name}_scales": scale}, restored


def modelopt(settings, weights, block):
    kept = settings.get("exclude_modules") or settings.get("ignore") or ()
    for name, weight in weights.items():
        module, algorithm = _module(name), settings["quant_algo"]
        if algorithm == "MIXED_PRECISION":
            listed = settings["quantized_layers"]
            entry = listed.get(module) or listed.get(re.sub(r"(?<=\.experts)\..*", "", module))
            algorithm = entry and entry["quant_algo"]
        if not algorithm or any(fnmatchcase(module, pattern) for pattern in kept):
            continue
        if weight.ndim == 2:
            own, key, x = _linears({"one": weight}).one, "weight", [torch.randn(4, weight.shape[1])]
        else:
            own, key = copy.deepcopy(block.module.experts), name.rpartition(".")[2]
            x = _for_every_expert(own)
        holder, x = nn.Sequential(own).bfloat16(), [x[0].bfloat16(), *x[1:]]
        with redirect_stdout(None):
            mtq.quantize(holder, _PRESETS[algorithm], lambda _, own=own, x=x: own(*x))
        _export_quantized_weight(own, torch.bfloat16, key)
        stem = name.removesuffix(key)
        ours = r"(weight|input)(_scale.*)?" if key == "weight" else rf"{key}(_.*scale.*)?"
        parts = {stem + end: t for end, t in own.state_dict().items() if re.fullmatch(ours, end)}
        yield name, parts, modelopt_weight(parts, name, weight.shape)


def _for_every_expert(experts):
    """The arguments of Llama 4's experts, or of gpt-oss's."""
    count = len(experts.down_proj)
    x, ids = torch.randn(count, experts.hidden_size), torch.arange(count)[:, None]
    return [x, ids, torch.ones(count, 1).bfloat16()] if hasattr(experts, "alpha") else [x]


def compressed(settings, weights, block):
    """Transforms and `actorder` change the values alone, or else the loader must refuse them."""
    groups = copy.deepcopy(settings["config_groups"])
    for group in groups.values():
        group["weights"]["actorder"] = None
    names = {name: name for name in weights}
    if settings["model_type"] == "deepseek_v4":  # whose targets are as its experts are in memory
        names = {n: re.sub(r"w\d(?=\.weight)", lambda m: _NAMED[m[0]], n) for n in weights}
    holder = _linears({names[name]: weight for name, weight in weights.items()})
    quantization = compressed_tensors.quantization
    config = quantization.QuantizationConfig(config_groups=groups, ignore=settings.get("ignore"))
    quantization.apply_quantization_config(holder, config)
    modules = {name: holder.get_submodule(_module(names[name])) for name in weights}
    modules = {name: each for name, each in modules.items() if hasattr(each, "weight_scale")}
    for module in modules.values():
        _calibrate(module)
    form = None if settings["format"] == "mixed-precision" else settings["format"]
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(holder, form)
    compressor.compress_model(holder)
    parts = {name: _stored(name, module) for name, module in modules.items()}
    # It restores weights in the type of their scales, or of unpacked FP4. BF16 would round them.
    for module in modules.values():
        if module.weight_scale.dtype == torch.bfloat16:
            module.weight_scale.data = module.weight_scale.data.float()
    unpack = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    with patch.object(nvfp4, "unpack_fp4_from_uint8", unpack):
        compressor.decompress_model(holder)
    for name, module in modules.items():
        yield name, parts[name], module.weight.data


def integers(settings, weights, block):
    """GPTQ, AWQ and AutoRound's own form, all by AutoRound."""
    method, rules = settings["quant_method"], settings.get("dynamic") or ()
    packing = settings.get("packing_format") or settings.get("checkpoint_format") or method
    for name, weight in _listed(settings, weights).items():
        module = _module(name)
        if any(rule.startswith("-:") and re.match(rule[2:], module) for rule in rules):
            continue
        own = settings | (settings.get("extra_config") or {}).get(module, {})
        bits, group, sym = own["bits"], own["group_size"], own.get("sym", method != "awq")
        if bits >= 16:
            continue
        rounded, scale, zero = (quant_tensor_sym if sym else quant_tensor_asym)(
            weight.float(), bits, group
        )
        (n, k), linear = weight.shape, _linears({"one": rounded}).one
        scale, zero = scale.view(n, -1), zero if sym else zero.view(n, -1)
        if "awq" in packing:
            across = {"scales": scale.T, "zeros": zero if sym else zero.T}
            packed = WQLinear_GEMM.from_linear(linear, bits, group, **across, device="cpu")
        else:
            source = qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch
            packed = source.QuantLinear(bits, group, k, n, False, g_idx=method == "gptq")
            packed.pack(linear, scale, zero, device="cpu")
        yield name, _stored(name, packed), rounded


BY_METHOD = {
    "fp8": fp8,
    "mxfp8": fp8,
    "mxfp4": mxfp4,
    "modelopt": modelopt,
    "compressed-tensors": compressed,
    "gptq": integers,
    "awq": integers,
    "auto-round": integers,
}
