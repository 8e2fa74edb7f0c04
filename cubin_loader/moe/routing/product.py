"""The router's linear layer, which gives the logits. packs/moe/routing/logits.cu is its kernel."""

import torch
from torch import Tensor

from cubin_loader import Kernel, Pack
from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import TYPE_NAMES, ceil_div
from cubin_loader.moe.kernels import moe_pack

FEW_TOKENS = 8  # the kernel reads the weight once for each block's tokens, so it loses on more
_BLOCK_TOKENS = 2


def check_weights(
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    shape: tuple[int | str, int],
    device: torch.device,
) -> None:
    """`dtype` is that of the hidden states."""
    arguments.check_tensor("the router's weight", weight, (dtype, torch.float32), shape, device)
    assert weight is not None
    arguments.check_count("the router's experts", weight.shape[0], 1, arguments.MAX_EXPERTS)
    if shape[1] % 8:
        raise ValueError(f"the router's hidden size must be a multiple of 8, and is {shape[1]}")
    if bias is not None:
        arguments.check_tensor(
            "the router's bias", bias, arguments.FLOATS, weight.shape[:1], device
        )


def check(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    arguments.check_tensor("hidden_states", x, arguments.DTYPES, ("tokens", "hidden"))
    check_weights(weight, bias, x.dtype, ("experts", x.shape[1]), x.device)
    arguments.check_choice("dtype", dtype, (x.dtype, torch.float32))
    if torch.is_grad_enabled():
        arguments.check_no_gradient(("hidden_states", x), ("weight", weight), ("bias", bias))


def kernel_for(pack: Pack | None, x: Tensor, weight: Tensor) -> Kernel:
    device = arguments.device_index("hidden_states", x)
    types = {"dtype": TYPE_NAMES[x.dtype], "weight_dtype": TYPE_NAMES[weight.dtype]}
    return moe_pack(pack).select("logits", device=device, **types)


def run(
    pack: Pack | None,
    invariant: bool,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> None:
    if (tokens := x.shape[0]) > FEW_TOKENS and not invariant:
        in_torch(out, x, weight, bias)
    elif tokens:
        x, weight = (
            t if arguments.readable_in_place(t) else arguments.aligned(t) for t in (x, weight)
        )
        problem = {
            "tokens": tokens,
            "hidden": x.shape[1],
            "token_stride": x.stride(0),
            "weight_stride": weight.stride(0),
            "bias_type": "f32" if bias is None else TYPE_NAMES[bias.dtype],
            "out_type": TYPE_NAMES[out.dtype],
        }
        grid = (ceil_div(tokens, _BLOCK_TOKENS), weight.shape[0])
        kernel = kernel_for(pack, x, weight)
        kernel.launch_untraced(out, x, weight, arguments.dense(bias), problem, grid=grid)


def in_torch(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None and out.dtype == weight.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
        return
    if weight.dtype == x.dtype and x.is_cuda:
        with torch.autocast("cuda", enabled=False):
            sums = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        sums = in_fp32(x, weight)
    torch.add(sums, 0 if bias is None else bias, out=out)


def in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.mT`, also where autocast would round it."""
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ weight.float().mT
