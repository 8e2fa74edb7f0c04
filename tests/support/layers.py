"""Routing methods and model shapes that the MoE tests share."""

import dataclasses
import re
from typing import NamedTuple

import torch

from cubin_loader import Gpu, open_pack
from cubin_loader.moe import Activation, Routing
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import plan_for
from kernel_manifest.parameters import layout

# Each takes top_k and a bias. They stand in the order of FlashInfer's RoutingMethodType.
METHODS = {
    "default": lambda k, bias: Routing.softmax(k),
    "renormalize": lambda k, bias: Routing.renormalize(k),
    "deepseek_v3": lambda k, bias: Routing.deepseek_v3(
        k, groups=8, top_groups=4, bias=bias, scale=2.5
    ),
    "llama4": lambda k, bias: Routing.llama4(),
    "renormalize_naive": lambda k, bias: Routing(k, "softmax", normalize=True),
    "top_k": lambda k, bias: Routing.top_logits(k),
    "sigmoid_renorm": lambda k, bias: Routing.sigmoid(k, normalize=True),
    "minimax2": lambda k, bias: Routing.sigmoid(k, normalize=True, bias=bias, scale=2.827),
    "sigmoid": lambda k, bias: Routing.sigmoid(k, normalize=False),
    "top_k_sigmoid": lambda k, bias: Routing(k, "sigmoid", normalize=False),
    "logit_bias_renorm": lambda k, bias: Routing.logit_bias_sigmoid(
        k, normalize=True, bias=bias, scale=2.5
    ),
    "logit_bias": lambda k, bias: Routing.logit_bias_sigmoid(
        k, normalize=False, bias=bias, scale=2.5
    ),
}


class Model(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    method: str
    local: int | None = None  # where the whole layer would take tens of gigabytes
    options: dict | None = None


_GPT_OSS = {
    "activation": Activation.swiglu(alpha=1.702, beta=1.0, limit=7.0),
    "layout": "interleaved",
    "bias": True,
}
MODELS = {
    "deepseek-v3": Model(7168, 2048, 256, 8, "deepseek_v3", 32),
    "kimi-k2": Model(7168, 2048, 384, 8, "minimax2", 24),
    "qwen3-30b": Model(2048, 768, 128, 8, "renormalize"),
    "qwen3-235b": Model(4096, 1536, 128, 8, "renormalize", 64),
    "qwen3-next": Model(2048, 512, 512, 10, "renormalize"),
    "mixtral": Model(4096, 14336, 8, 2, "renormalize"),
    "llama4-scout": Model(5120, 8192, 16, 1, "llama4"),
    "llama4-maverick": Model(5120, 8192, 128, 1, "llama4", 16),
    "gpt-oss-20b": Model(2880, 2880, 32, 4, "renormalize", None, _GPT_OSS),
    "gpt-oss-120b": Model(2880, 2880, 128, 4, "renormalize", 64, _GPT_OSS),
    "olmoe": Model(2048, 1024, 64, 8, "default"),
    "glm-4.5": Model(5120, 1536, 160, 8, "minimax2", 40),
    "glm-4.5-air": Model(4096, 1408, 128, 8, "minimax2", 64),
    "granite": Model(1024, 512, 32, 8, "renormalize"),
}


def inputs(tokens, experts, dtype=None):
    """Hidden states and logits for these experts."""
    device = experts.gate_up.device
    x = torch.randn(tokens, experts.sizes.hidden, dtype=dtype or experts.sizes.dtype, device=device)
    return x, torch.randn(tokens, experts.sizes.total, device=device)


def planned(experts, tokens, top_k, gpu="9.0", **options):
    """The plan of a call on that GPU, which need not be present."""
    x, logits = inputs(tokens, experts)
    return plan_for(Call(x, experts, logits, Routing.renormalize(top_k), **options), Gpu(gpu))


def function_of(symbol):
    """A kernel's C++ name, without its namespace and its template's arguments."""
    return re.search(
        "route|assign|scatter|spread|tabulate|quantize_rows|adapt|activate|combine|gemm|gemv",
        symbol,
    )[0]


def _members(field, data):
    """A struct's fields, each with its bytes."""
    return [(f, data[f.offset : f.offset + layout(f, "13.0").size]) for f in field.fields]


def fields_of(launch):
    """A launch's arguments by name, as nested tables of unsigned numbers."""
    manifest = open_pack("moe").manifest
    kernel = next(entry for entry in manifest.kernels if entry.symbol == launch.symbol)

    def read(field, data):
        members = {f.name: read(f, part) for f, part in _members(field, data)}
        return members or int.from_bytes(data, "little")

    pairs = zip(manifest.signatures[kernel.signature], launch.arguments, strict=True)
    return {field.name: read(field, data) for field, data in pairs}


def seen_by(driver, known):
    """All that the driver was given. Tensors made on the way are told apart by when they appear."""
    names = {tensor.data_ptr(): index for index, tensor in enumerate(known)}
    kernels = {entry.symbol: entry for entry in open_pack("moe").manifest.kernels}
    signatures = open_pack("moe").manifest.signatures

    def read(field, data):
        if field.fields:
            return [read(f, part) for f, part in _members(field, data)]
        number = int.from_bytes(data, "little")
        if field.type == "tensor_map":
            kind, address, *rest = driver.maps[number - 1]
            return kind, names.setdefault(address, len(names)), rest
        return names.setdefault(number, len(names)) if field.type[-1] == "*" and number else data

    return [
        dataclasses.replace(
            each,
            arguments=list(map(read, signatures[kernels[each.symbol].signature], each.arguments)),
        )
        for each in driver.launches
    ]
