"""Layers stored as FlashInfer's users store them, each beside the same layer in our terms."""

import inspect

import torch

from cubin_loader import moe
from cubin_loader.integrations import flashinfer as fi
from cubin_loader.moe import Activation, Experts, Quantized, QuantizedStates, Routing
from cubin_loader.moe.testing.samples import random_states

T, H, WIDE, LOCAL, TOTAL, K = 21, 512, 1024, 8, 16, 8
FP8_TOLERANCE = 0.06
SHARD = {"layout": "up_first", "expert_offset": 8, "total_experts": TOTAL}
CORE = {"num_experts": TOTAL, "top_k": K, "intermediate_size": WIDE}
CORE |= {"local_expert_offset": 8, "local_num_experts": LOCAL}


def dense(device, rows=2 * WIDE):
    shapes = ((LOCAL, rows, H), (LOCAL, H, WIDE))
    return [(torch.randn(shape, device=device) * shape[2] ** -0.5).bfloat16() for shape in shapes]


def shuffled(stack, gated, tile=128, blocked=False, scales=False):
    def one(matrix):
        matrix = matrix if matrix.dtype == torch.bfloat16 and scales else matrix.view(torch.uint8)
        matrix = fi.reorder_rows_for_gated_act_gemm(matrix) if gated else matrix
        matrix = (fi.shuffle_matrix_sf_a if scales else fi.shuffle_matrix_a)(matrix, tile)
        return fi.convert_to_block_layout(matrix, 128) if blocked else matrix

    return torch.stack([one(matrix) for matrix in stack]).view(stack.dtype)


def stored(pair, ending="weights", **how):
    return {f"gemm{i + 1}_{ending}": shuffled(w, i == 0, **how) for i, w in enumerate(pair)}


def states(device):
    return torch.randn(T, H, device=device).bfloat16()


def bf16(device):
    weights, x, alpha = dense(device), states(device), torch.rand(LOCAL, device=device) + 1
    experts = Experts.bf16(*weights, activation=Activation.swiglu(alpha=alpha), **SHARD)
    return x, experts, stored(weights, blocked=True) | {"hidden_states": x, "gemm1_alpha": alpha}


def fp8_per_tensor_scale(device):
    first, second = (moe.quantize(w, "fp8_tensor") for w in dense(device))
    gate, down, of_x, of_rows = first.scale.flatten(), second.scale.flatten(), 0.02, 0.03
    codes, up = (states(device) / of_x).to(torch.float8_e4m3fn), gate * 1.5
    experts = Experts.quantized(
        Quantized.fp8(first.data, torch.stack([up, gate], 1)), second, **SHARD
    )
    return (
        codes.float() * of_x,
        experts,
        stored([first.data, second.data])
        | {
            "hidden_states": codes,
            "output1_scales_scalar": of_x * up / of_rows,
            "output1_scales_gate_scalar": of_x * gate,
            "output2_scales_scalar": of_rows * down,
            "use_routing_scales_on_input": False,
        },
    )


def fp8_per_channel_scale(device):
    def encoded(values):
        scale = values.float().abs().amax(-1, keepdim=True) / 448
        return (values / scale).to(torch.float8_e4m3fn), scale

    # Rows of unlike sizes, so that a scale in the wrong place shows.
    pair = [encoded(w * (torch.rand_like(w[..., :1]) + 0.25)) for w in dense(device)]
    x = QuantizedStates.fp8(*encoded(states(device)))
    gate, up, down = torch.rand(3, LOCAL, device=device) + 0.5
    halves = torch.stack([up, gate], 1).repeat_interleave(WIDE, 1)
    weights = (
        Quantized.fp8(codes, scale[..., 0] * scalar)
        for (codes, scale), scalar in zip(pair, (halves, down[:, None]), strict=True)
    )
    scales = stored([scale for _, scale in pair], "per_channel_weight_scale")
    given = stored([codes for codes, _ in pair]) | {n: s[..., 0] for n, s in scales.items()}
    given |= {"hidden_states": x.data, "hidden_states_scale": x.scale}
    given |= {"output1_scale_scalar": up, "output1_scale_gate_scalar": gate}
    given |= {"output2_scale_scalar": down, "use_routing_scales_on_input": False}
    return x, Experts.quantized(*weights, **SHARD), given


def fp8_block_scale(device, shuffle=False):
    x, pair = (
        random_states("fp8", T, H, device),
        [moe.quantize(w, "fp8_block") for w in dense(device)],
    )
    given = {"hidden_states": x.data, "hidden_states_scale": x.scale.T.contiguous()}
    for which, weight in enumerate(pair, 1):
        data = shuffled(weight.data, False, 64, blocked=True) if shuffle else weight.data
        given |= {f"gemm{which}_weights": data, f"gemm{which}_weights_scale": weight.scale}
    given |= {"use_shuffled_weight": True, "weight_layout": 2} if shuffle else {}
    return x, Experts.quantized(*pair, **SHARD), given


def fp4_block_scale(device, scheme="nvfp4"):
    pair = [moe.quantize(w, scheme) for w in dense(device)]
    biases = [torch.randn(LOCAL, rows, device=device) / 2 for rows in (2 * WIDE, H)]
    one = torch.ones(LOCAL, device=device)
    activation = Activation.swiglu(alpha=1.702, beta=1.0, limit=2.0)
    options = {"activation": activation, "gate_up_bias": biases[0], "down_bias": biases[1]}
    x = random_states("nvfp4" if scheme == "nvfp4" else "mxfp8", T, H, device)
    given = stored([w.data for w in pair]) | stored(
        [w.scale for w in pair], "weights_scale", scales=True
    )
    gate = down = one
    if scheme == "nvfp4":
        gate, down = x.global_scale * pair[0].global_scale[:, 0], 0.01 * pair[1].global_scale[:, 0]
        given |= {"output1_scale_scalar": gate / 0.01, "output1_scale_gate_scalar": gate}
        given["output2_scale_scalar"] = down
    raw = [
        (bias / scalar[:, None])[..., None]
        for bias, scalar in zip(biases, (gate, down), strict=True)
    ]
    given |= {name: bias[..., 0] for name, bias in stored(raw, "bias").items()}
    given |= {"gemm1_alpha": one * 1.702, "gemm1_beta": 1 / gate, "gemm1_clamp_limit": 2 / gate}
    given |= {"hidden_states": x.data, "hidden_states_scale": x.scale.view(torch.float8_e4m3fn)}
    return x, Experts.quantized(*pair, **options, **SHARD), given


def mxint4_block_scale(device):
    x, pair = states(device), [moe.quantize(w, "int4") for w in dense(device)]
    given = stored([w.data ^ 0x88 for w in pair], blocked=True) | {"hidden_states": x}
    given |= stored([w.scale for w in pair], "weights_scale", scales=True)
    return x, Experts.quantized(*pair, **SHARD), given


CASES = [
    (bf16, ()),
    (fp8_per_tensor_scale, ()),
    (fp8_per_channel_scale, ()),
    (fp8_block_scale, ()),
    (fp8_block_scale, (True,)),
    (fp4_block_scale, ()),
    (fp4_block_scale, ("mxfp4",)),
    (mxint4_block_scale, ()),
]


def call(function, by_position=False, **given):
    """Gives None for each required parameter that the case has no use for."""
    parameters = inspect.signature(function).parameters
    values = {n: None if p.default is p.empty else p.default for n, p in parameters.items()} | given
    first = [n for n, p in parameters.items() if by_position and p.kind != p.KEYWORD_ONLY]
    return function(*[values.pop(name) for name in first], **values)


def deepseek(device):
    logits, bias = torch.randn(T, TOTAL, device=device), torch.randn(TOTAL, device=device) / 10
    given = {"routing_logits": logits, "routing_bias": bias, "n_group": 4, "topk_group": 3}
    given |= {"routed_scaling_factor": 2.5, "routing_method_type": fi.RoutingMethodType.DeepSeekV3}
    return logits, Routing.deepseek_v3(K, groups=4, top_groups=3, bias=bias, scale=2.5), given
