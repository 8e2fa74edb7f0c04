"""How each scheme stores a small model's experts, and what it puts in the config."""

from dataclasses import dataclass

import torch

E4M3 = torch.float8_e4m3fn
EXPERTS = 16


@dataclass(frozen=True)
class Matrix:
    """One projection of all experts: `integers * 2 ** powers * factor`."""

    integers: torch.Tensor  # [experts, n, k], from -3 to 3
    powers: torch.Tensor  # [experts, n, k], the same along each 128 of k
    factor: torch.Tensor  # [experts, 1, 1]

    @property
    def values(self):
        return self.integers * self.powers.exp2() * self.factor

    def in_groups(self, size):
        """Codes of up to 6, and a scale for each group that leaves out the factor.

        A size of -1 is a whole row.
        """
        experts, n, k = self.integers.shape
        if size == -1:
            least = self.powers.amin(2, keepdim=True)
            return self.integers * (self.powers - least).exp2(), least.exp2()
        doubled = torch.randint(2, (experts, n, k // size))
        codes = self.integers * doubled.exp2().repeat_interleave(size, 2)
        return codes, (self.powers[..., ::size] - doubled).exp2()


def modelopt_fused(matrices, scheme, join):
    """All experts in one tensor, transposed, and with scalars that serve them all."""
    gate, up, down = matrices
    both = Matrix(join((gate.integers, up.integers)), join((gate.powers, up.powers)), gate.factor)
    named = {}
    for name, matrix, reach in (("gate_up_proj", both, 8), ("down_proj", down, 64)):
        named[f"{name}_input_scale"] = torch.tensor(reach / 448)
        if scheme == "modelopt_fp8":
            named[name] = (matrix.values * 512).to(E4M3).mT
            named[f"{name}_weight_scale"] = torch.tensor(1 / 512)
            continue
        codes, scale = matrix.in_groups(16)
        named[name] = _e2m1(codes).mT
        named[f"{name}_weight_scale"] = (scale * matrix.factor * 4096).to(E4M3).mT
        named[f"{name}_weight_scale_2"] = torch.tensor(1 / 4096)
    return named


def gpt_oss_experts(matrices, scheme):
    def interleaved(pair):
        return torch.stack(pair, 2).flatten(1, 2)

    def joined(gate, up, down):
        return {"gate_up_proj": interleaved((gate, up)), "down_proj": down}

    if scheme.startswith("modelopt"):
        return modelopt_fused(matrices, scheme, interleaved)
    if scheme == "bf16":
        return {name: t.mT for name, t in joined(*(m.values.bfloat16() for m in matrices)).items()}
    codes, scales = zip(*(matrix.in_groups(32) for matrix in matrices), strict=True)
    blocks = joined(*(_e2m1(each).unflatten(2, (-1, 16)) for each in codes))
    powers = joined(*map(_e8m0, scales))
    named = {"blocks": blocks, "scales": powers}
    return {f"{name}_{kind}": t for kind, both in named.items() for name, t in both.items()}


def _nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _words(codes, bits=4, order=None):
    """Along the last axis, with the first of `order` lowest."""
    order = order or range(32 // bits)
    fields = codes.long().unflatten(-1, (-1, len(order)))[..., list(order)]
    return (fields << bits * torch.arange(len(order))).sum(-1).to(torch.int32)


def _e8m0(powers):
    return (powers.log2() + 127).to(torch.uint8)


def _e2m1(values):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return _nibbles(torch.bucketize(values.abs(), sizes) + 8 * (values < 0))


def _fp8(scale_name, rows, columns, static=False, scale_type=torch.float32):
    """With a scale for each `rows` by `columns`; None is all of them."""

    def encode(matrix, projection):
        _, n, k = matrix.integers.shape
        down, across = rows or n, columns or k
        scale = torch.randint(-11, -7, (EXPERTS, n // down, k // across)).exp2()
        scale = scale * matrix.factor if scale_type.itemsize > 1 else scale
        spread = scale.repeat_interleave(down, 1).repeat_interleave(across, 2)
        named = {"weight": (matrix.values / spread).to(E4M3)}
        scale = _e8m0(scale).view(scale_type) if scale_type.itemsize == 1 else scale
        named[scale_name] = scale if rows else scale.flatten()
        reach = 64 if projection == "down_proj" else 8
        return named | ({"input_scale": torch.full((EXPERTS,), reach / 448)} if static else {})

    return encode


def _integers(matrix, group, bits, symmetric):
    """Unsigned codes, and each group's scale and zero point."""
    codes, scale = matrix.in_groups(group)
    spread = codes.shape[2] // scale.shape[2]
    if bits == 8:
        more = torch.randint(5, scale.shape).exp2()
        codes, scale = codes * more.repeat_interleave(spread, 2), scale / more
    middle = 1 << bits - 1
    zeros = torch.full(scale.shape, middle) if symmetric else torch.randint(6, 10, scale.shape)
    return codes + zeros.repeat_interleave(spread, 2), scale * matrix.factor, zeros


def _compressed_integers(group, bits=4, symmetric=True, inputs=None):
    def encode(matrix, projection):
        codes, scale, zeros = _integers(matrix, group, bits, symmetric)
        named = {"weight_scale": scale.bfloat16()}
        if unpacked:
            return named | {"weight": (codes - 128).to(torch.int8)}
        named["weight_packed"] = _words(codes, bits)
        named["weight_shape"] = torch.tensor(codes.shape[1:]).expand(EXPERTS, 2)
        return named | ({} if symmetric else {"weight_zero_point": _words(zeros.mT).mT})

    weights = INT4 | {"num_bits": bits, "symmetric": symmetric, "group_size": group}
    weights |= {"strategy": "channel", "group_size": None} if group == -1 else {}
    unpacked = bits == 8 and inputs
    return encode, compressed("int-quantized" if unpacked else "pack-quantized", weights, inputs)


def _gptq(group, bits=4, symmetric=True, **settings):
    def encode(matrix, projection):
        codes, scale, zeros = _integers(matrix, group, bits, symmetric)
        k = codes.shape[2]
        return {
            "qweight": _words(codes, bits).mT,
            "scales": scale.half().mT,
            "qzeros": _words(zeros.mT - 1, bits),
            "g_idx": (torch.arange(k) // (group % (k + 1))).int().expand(EXPERTS, k),
        }

    common = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": False}
    return encode, {"quant_method": "gptq"} | common | settings


def _awq(group, **settings):
    def encode(matrix, projection):
        codes, scale, zeros = _integers(matrix, group, 4, symmetric=False)
        named = {"qweight": codes.mT, "qzeros": zeros.mT}
        packed = {name: _words(t, order=(0, 2, 4, 6, 1, 3, 5, 7)) for name, t in named.items()}
        return packed | {"scales": scale.half().mT}

    common = {"bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return encode, {"quant_method": "awq"} | common | settings


def _mxfp4(codes_name):
    """Its scales are powers of two, so it holds only models that have no other factors."""

    def encode(matrix, projection):
        codes, scale = matrix.in_groups(32)
        return {codes_name: _e2m1(codes), "weight_scale": _e8m0(scale * matrix.factor)}

    return encode


def _nvfp4(compressed, up_apart=False, inputs=True):
    def encode(matrix, projection):
        codes, scale = matrix.in_groups(16)
        shift = 2.0 ** (10 if up_apart and projection == "up_proj" else 12)
        scale, overall = (scale * shift).to(E4M3), matrix.factor.flatten() / shift
        if compressed:
            named = {"weight_packed": _e2m1(codes), "weight_global_scale": 1 / overall[:, None]}
            return named | {"weight_scale": scale, "input_global_scale": torch.ones(EXPERTS, 1)}
        named = {"weight": _e2m1(codes), "weight_scale_2": overall, "weight_scale": scale}
        return named | ({"input_scale": torch.ones(EXPERTS)} if inputs else {})

    return encode


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group},
    }


def _compressed_fp8(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    return compressed("float-quantized", fp8 | weights, fp8 | inputs)


INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
_FP4 = INT4 | {"type": "float", "strategy": "tensor_group", "group_size": 16}
_NVFP4 = compressed("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"})
_MX = {"type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
_MX |= {"scale_dtype": "torch.uint8"}
_MXFP4, _MXFP8 = (_MX | {"num_bits": bits} for bits in (4, 8))
_BY_TOKEN = {"num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
_AUTO_ROUND = {"quant_method": "auto-round", "data_type": "int"}
_AS_GPTQ = _AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}
_AS_MX = _AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"}
_AS_MX |= {"group_size": 32, "sym": True}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}

# For each: what it stores of a projection, and its `quantization_config`.
SCHEMES = {
    "bf16": (lambda matrix, projection: {"weight": matrix.values.bfloat16()}, None),
    "fp8_block": (_fp8("weight_scale_inv", 128, 128), _FP8 | {"weight_block_size": [128, 128]}),
    "fp8_tensor": (_fp8("weight_scale", None, None), _FP8),
    "fp8_static": (_fp8("weight_scale", None, None, True), _FP8 | {"activation_scheme": "static"}),
    "compressed_fp8_block": (
        _fp8("weight_scale", 128, 128),
        _compressed_fp8(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
    ),
    "compressed_fp8_channel": (
        _fp8("weight_scale", 1, None),
        _compressed_fp8({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    ),
    "compressed_fp8_tensor": (
        _fp8("weight_scale", None, None, True),
        _compressed_fp8({"strategy": "tensor"}, {"strategy": "tensor"}),
    ),
    "fp8_block_64": (_fp8("weight_scale_inv", 64, 64), _FP8 | {"weight_block_size": [64, 64]}),
    "fp8_ue8m0": (
        _fp8("weight_scale_inv", 128, 128, scale_type=torch.float8_e8m0fnu),
        _FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    ),
    "compressed_fp8_32x256": (
        _fp8("weight_scale", 32, 256),
        _compressed_fp8(
            {"strategy": "block", "block_structure": [32, 256]},
            {"strategy": "group", "group_size": 256, "dynamic": True},
        ),
    ),
    "compressed_mxfp8": (
        _fp8("weight_scale", 1, 32, scale_type=torch.uint8),
        compressed("mxfp8-quantized", _MXFP8, _MXFP8 | {"dynamic": True}),
    ),
    "modelopt_mxfp8": (
        _fp8("weight_scale", 1, 32, scale_type=torch.uint8),
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    ),
    "auto_round_mxfp8": (
        _fp8("weight_scale", 1, 32, scale_type=torch.uint8),
        _AS_MX | {"bits": 8, "act_bits": 8, "act_group_size": 32, "act_data_type": "mx_fp"},
    ),
    "compressed_int4": _compressed_integers(128),
    "compressed_int4_32": _compressed_integers(32),
    "compressed_int4_64": _compressed_integers(64),
    "compressed_int4_channel": _compressed_integers(-1),
    "compressed_int4_zp": _compressed_integers(32, symmetric=False),
    "compressed_int4_zp_channel": _compressed_integers(-1, symmetric=False),
    "compressed_int8": _compressed_integers(128, 8),
    "compressed_w8a8": _compressed_integers(-1, 8, inputs=_BY_TOKEN | {"type": "int"}),
    "compressed_w4a8": _compressed_integers(128, inputs=_BY_TOKEN | {"type": "float"}),
    "awq": _awq(128),
    "gptq": _gptq(128),
    "gptq_channel": _gptq(-1),
    "gptq_int8": _gptq(32, 8),
    "auto_round": _gptq(128, **_AS_GPTQ),
    "auto_round_zp": _gptq(64, symmetric=False, **_AS_GPTQ),
    "auto_round_awq": _awq(64, **_AUTO_ROUND, sym=False, packing_format="auto_round:auto_awq"),
    "compressed_mxfp4": (_mxfp4("weight_packed"), compressed("mxfp4-pack-quantized", _MXFP4)),
    "compressed_mxfp4_w4a8": (
        _mxfp4("weight_packed"),
        compressed("mxfp4-pack-quantized", _MXFP4, _BY_TOKEN | {"type": "float"}),
    ),
    "auto_round_mxfp4": (_mxfp4("weight_packed"), _AS_MX | {"bits": 4}),
    "fp8_stored_as_mxfp4": (
        _mxfp4("weight"),
        _FP8 | {"weight_block_size": [128, 128], "store_dtype": "mxfp4"},
    ),
    "compressed_nvfp4": (_nvfp4(True), _NVFP4),
    "compressed_nvfp4_up_apart": (_nvfp4(True, up_apart=True), _NVFP4),
    "modelopt_fp8": (
        _fp8("weight_scale", None, None, True),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "modelopt_nvfp4": (
        _nvfp4(False),
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    ),
    "modelopt_w4a16_nvfp4": (
        _nvfp4(False, inputs=False),
        {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16},
    ),
    "mxfp4": (None, {"quant_method": "mxfp4"}),
}
