"""Random weights whose activations have a model's size, and whose routing spreads.

The engines' `dummy` weights are all the same tiny numbers, and leave INT4 codes unset.
"""

import zlib

import torch

GROUP = 128  # the columns that share a scale
FP8_SIZE, INT4_SIZE = 64.0, 4.3  # the codes' deviations
POPULARITY = 0.25  # the deviation of the logarithm of a router row's length
OUTPUT_GAIN = 0.1  # of each block, or the tokens of a prompt would grow alike over 48 layers


def fill(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))
        _fill(name, parameter.data)


def _fill(name: str, tensor: torch.Tensor) -> None:
    gain = OUTPUT_GAIN if "o_proj" in name or "w2_" in name else 1.0
    if "weight" not in name or "weight_shape" in name:
        return
    if "norm" in name:
        tensor.fill_(1)
    elif "scale" in name:
        codes = FP8_SIZE if name.endswith("_inv") else INT4_SIZE
        tensor.fill_(gain / codes / (tensor.shape[-1] * GROUP) ** 0.5)
    elif tensor.dtype == torch.int32:  # -7 to 7, so that their mean is zero
        packed = tensor.view(torch.uint8).random_(1, 16)
        packed |= torch.empty_like(packed).random_(1, 16) << 4
    elif tensor.itemsize == 1:
        for part in tensor.chunk(8):
            part.copy_(torch.randn_like(part, dtype=torch.bfloat16).mul_(FP8_SIZE))
    else:
        tensor.normal_(std=1 if "embed" in name else gain / tensor.shape[-1] ** 0.5)
        if name.endswith("mlp.gate.weight"):
            tensor *= torch.randn_like(tensor[:, :1]).mul(POPULARITY).exp()
