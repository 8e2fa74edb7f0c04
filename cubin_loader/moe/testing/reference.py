"""The layer in PyTorch, on any device. It is slow, and the kernels never call it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from cubin_loader.moe.activation import Activation, Function
from cubin_loader.moe.call import Call
from cubin_loader.moe.conversion import converted, real_terms
from cubin_loader.moe.experts import Experts, Weights
from cubin_loader.moe.formats.base import E4M3
from cubin_loader.moe.formats.fp8 import FP8_GROUP, quantize_groups, quantize_rows
from cubin_loader.moe.formats.int4 import Int4
from cubin_loader.moe.formats.packing import Prepared
from cubin_loader.moe.formats.states import QuantizedStates, States
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.routing.product import in_fp32
from cubin_loader.moe.routing.rule import Routing, Score

_ADA, _HOPPER = (8, 9), (9, 0)
_SCORES: dict[Score, Callable[[Tensor], Tensor]] = {
    "logit": lambda z: z,
    "softmax": lambda z: _softmax(z),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: functional.softplus(z).sqrt(),
}
_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def reference(
    hidden_states: States,
    logits: Tensor,
    experts: Experts,
    routing: Routing,
    *,
    token_ids: Tensor | None = None,
    shared_gate: Tensor | None = None,
    fp8_activations: bool = False,
    fp32_sums: bool = False,
) -> Tensor:
    """What `fused_moe` computes, in fp32.

    With `fp8_activations`, it rounds each GEMM's input to FP8 as the kernels do. On 8.9 and 9.0
    it then also takes GEMM1's sums from the tensor cores, which decide how the next input rounds.
    On 9.0 the direct and the portable kernels sum in fp32; compare those with `fp32_sums`.
    """
    Call(hidden_states, experts, logits, routing, token_ids=token_ids).check_inputs(any_float=True)
    ids, weights = reference_route(logits, routing, token_ids=token_ids)
    return reference_experts(
        hidden_states,
        ids,
        weights,
        experts,
        scale_input=routing.scale_input,
        shared_gate=shared_gate,
        fp8_activations=fp8_activations,
        fp32_sums=fp32_sums,
    )


def reference_route(
    logits: Tensor, routing: Routing, *, token_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """What `route` computes: int32 ids, best first or as in the table, and fp32 weights."""
    routing.check_logits(logits)
    routing.check_token_ids(token_ids, logits)
    logits = logits.float()
    if cap := routing.logit_cap:
        logits = (logits / cap).tanh() * cap
    scores = _SCORES[routing.score](logits)
    if routing.table is None or token_ids is None:
        ids = _ranked(logits, scores, routing)[:, : routing.top_k]
    else:
        ids = _listed(routing.table, token_ids, logits.shape[1])
    places, lost = ids.clamp(min=0), ids < 0
    if routing.normalize and routing.score == "softmax":
        weights = _softmax(logits.gather(1, places).masked_fill(lost, -torch.inf))
    else:
        weights = scores.gather(1, places).masked_fill(lost, 0)
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + routing.epsilon)
    weights = weights * routing.scale
    if routing.expert_scale is not None:
        weights = weights * routing.expert_scale[places]
    return ids.int(), weights.masked_fill(lost, 0)


def _ranked(logits: Tensor, scores: Tensor, routing: Routing) -> Tensor:
    keys = scores if routing.ranks_by_score else logits
    if routing.bias is not None:
        keys = keys + routing.bias.float()
    ranked = _best_first(keys)
    if routing.groups == 1:
        return ranked
    grouped = torch.unflatten(_without_nan(keys), 1, (routing.groups, -1))
    worth = grouped.topk(1 if routing.group_score == "maximum" else 2).values.sum(2)
    kept = _best_first(worth)[:, : routing.top_groups]
    dropped = (ranked[..., None] // grouped.shape[2] != kept[:, None]).all(2)
    return ranked.gather(1, dropped.int().argsort(stable=True))


def _listed(table: Tensor, token_ids: Tensor, experts: int) -> Tensor:
    """-1 where the token or the expert is out of range."""
    rows = token_ids.clamp(0, len(table) - 1)
    ids = table[rows].long()
    return torch.where((rows == token_ids)[:, None] & (ids >= 0) & (ids < experts), ids, -1)


def reference_experts(
    hidden_states: States,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    scale_input: bool = False,
    shared_gate: Tensor | None = None,
    fp8_activations: bool = False,
    fp32_sums: bool = False,
) -> Tensor:
    """What `fused_experts` computes, in fp32."""
    call = Call(hidden_states, experts, topk_ids=topk_ids, topk_weights=topk_weights)
    call.scale_input, call.shared_gate = scale_input, shared_gate
    call.check_inputs(any_float=True)
    kept = identity_weights(topk_ids, topk_weights, experts)
    local_ids, topk_weights = local_slots(topk_ids, topk_weights, experts, shared_gate)
    hidden, intermediate = experts.sizes.hidden, experts.sizes.intermediate
    experts = converted(experts) if fp8_activations else experts
    activation, gate_up_bias, down_bias = real_terms(experts).values()
    if fp8_activations and not (isinstance(experts.gate_up, Quantized) or experts.fp8_activations):
        raise ValueError(
            "fp8_activations needs FP8 weights, or experts with that option; the others take "
            "16-bit activations"
        )
    given = hidden_states if isinstance(hidden_states, Tensor) else hidden_states.dequantize()
    x = given[:, :hidden].float()
    fp8_states = None
    if fp8_activations:
        if experts.fp8_activations:  # quantized states pass through 16 bits
            fp8_states = _to_fp8(x.to(experts.sizes.dtype), experts.gate_up, slice(None))
        elif isinstance(hidden_states, QuantizedStates) and hidden_states.format == "fp8":
            fp8_states = hidden_states
        else:
            fp8_states = _to_fp8(x, experts.gate_up, slice(None))
        x = fp8_states.dequantize()[:, :hidden]
    gpu = torch.cuda.get_device_capability(x.device) if x.is_cuda else None
    short_sums = gpu == _ADA or (gpu == _HOPPER and not fp32_sums)
    out = torch.where(kept == 0, 0, given[:, :hidden].float() * kept)
    for expert in range(experts.sizes.local):
        token, slot = torch.where(local_ids == expert)
        if not len(token):
            continue
        weight = topk_weights[token, slot, None].float()
        if fp8_states and short_sums:
            halves = _on_tensor_cores(fp8_states, token, experts, expert)
        else:
            gate_up = experts.by_half(_dense(experts.gate_up, expert)[None])[0, ..., :hidden]
            halves = in_fp32(x[token], gate_up)
        halves = halves * weight if scale_input else halves
        if gate_up_bias is not None:
            halves = halves + experts.by_half(gate_up_bias)[expert, :, None]
        if experts.layout == "up_first":
            halves = halves.flip(0)
        rows = _activate(halves, activation, expert)
        if fp8_activations:
            rows = _to_fp8(rows.to(experts.sizes.dtype), experts.down, expert).dequantize()
        rows = in_fp32(rows, _dense(experts.down, expert)[:hidden, :intermediate])
        if down_bias is not None:
            rows = rows + down_bias[expert, :hidden]
        out.index_add_(0, token, rows if scale_input else rows * weight)
    return out


def identity_weights(ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """[tokens, 1]: how much of each token this rank's identity experts give back."""
    back = experts.sizes.total - ids.long()
    return torch.where((back > 0) & (back <= experts.identity_experts), weights.float(), 0).sum(
        1, True
    )


def local_slots(
    ids: Tensor, weights: Tensor, experts: Experts, shared_gate: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each slot's local expert or -1, and its weight, with those of the shared experts last."""
    ids, (_, local, total, _, _, shared) = ids.long(), experts.sizes
    places = ids - experts.expert_offset
    if experts.expert_map is not None:
        table = experts.expert_map.view(total, -1)
        column = torch.arange(len(ids), device=ids.device)[:, None] % table.shape[1]
        places = torch.where((ids >= 0) & (ids < total), table[ids.clamp(0, total - 1), column], -1)
    weighty = ids < total - experts.identity_experts
    places = torch.where(weighty & (places >= 0) & (places < local - shared), places, -1)
    last = torch.arange(local - shared, local, device=ids.device).expand(len(ids), shared)
    gate = weights.new_ones(()) if shared_gate is None else shared_gate.float().sigmoid()
    gates = gate.reshape(-1, 1).expand(last.shape)
    return torch.cat([places, last], 1), torch.cat([weights.float(), gates.float()], 1)


def _dense(weights: Weights, expert: int) -> Tensor:
    return weights[expert].float() if isinstance(weights, Tensor) else weights.dequantize(expert)


def _to_fp8(rows: Tensor, weights: Weights, experts: int | slice) -> QuantizedStates:
    """Experts that share an input share the largest of their static scales."""
    if isinstance(weights, Prepared):
        return QuantizedStates("fp8", *quantize_rows(rows))
    static = weights.input_scale if isinstance(weights, Quantized) else None
    codes, scale = quantize_groups(rows, None if static is None else static[experts].max())
    return QuantizedStates("fp8", codes, scale)


def _on_tensor_cores(x: QuantizedStates, token: Tensor, experts: Experts, expert: int) -> Tensor:
    """GEMM1, with cuBLAS summing each 128 products.

    Those sums differ from fp32's by one part in 10,000. That is enough to round one in a thousand
    of GEMM2's inputs to another FP8 code, which can move a row by 2%.
    """
    data, scales = _as_e4m3(experts.gate_up, expert)
    rows, hidden, one = len(data), experts.sizes.hidden, torch.ones((), device=token.device)
    of_x = one.expand(len(token), 1) if x.scale is None else x.scale[token]
    # W4A8 applies a token's scale to the whole sum.
    early, late = (one.expand_as(of_x), of_x) if experts.fp8_activations else (of_x, one)
    scales = scales if len(scales) in (1, rows) else scales.repeat_interleave(FP8_GROUP, 0)[:rows]

    def groups(codes: Tensor) -> tuple[Tensor, ...]:
        padding = (0, -hidden % FP8_GROUP, 0, -len(codes) % FP8_GROUP)
        padded = functional.pad(codes[:, :hidden], padding)
        return tuple(part.contiguous().view(E4M3) for part in torch.split(padded, FP8_GROUP, 1))

    total = one.new_zeros(len(token), rows)
    operands = (x.data.view(torch.uint8)[token], data.view(torch.uint8))
    for group, (a, b) in enumerate(zip(*map(groups, operands), strict=True)):
        sums = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
        scale = early[:, group % of_x.shape[1], None] * scales[:, group % scales.shape[1]]
        total.addcmul_(sums[: len(token), :rows], scale)
    return experts.by_half((total * late).T[None])[0].mT


def _as_e4m3(weights: Weights, expert: int) -> tuple[Tensor, Tensor]:
    """The codes that the tensor cores get, and their scales in fp32."""
    if isinstance(weights, Prepared):
        one = replace(weights, data=weights.data[expert, None]).restore()
        return Int4().as_e4m3(one.data[0], one.scale[0])
    assert isinstance(weights, Quantized)
    scale = (weights.by_rows() if weights.by_halves else weights).scale
    return weights.data[expert], scale[expert].float()


def _activate(halves: Tensor, activation: Activation, expert: int) -> Tensor:
    alpha, beta, limit = (
        float(value[expert] if isinstance(value, Tensor) else value)
        for value in activation.constants().values()
    )
    if activation.function == "situ":
        gate, up = (
            half if cap == torch.inf else cap * (half / cap).tanh()
            for half, cap in zip(halves, (alpha, beta), strict=True)
        )
        return torch.mul(gate * halves[0].sigmoid(), up)
    gate = halves[0].clamp(max=limit)
    if activation.function == "capped_silu":
        value = functional.silu(halves[0]).clamp(max=limit)
    elif activation.function == "silu":
        value = gate * (alpha * gate).sigmoid()
    else:  # an alpha of 0 leaves GELU's factor at a half
        value = _FUNCTIONS[activation.function](alpha * gate) / alpha if alpha else gate / 2
    return value * (halves[1].clamp(-limit, limit) + beta) if activation.gated else value


def _without_nan(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)


def _softmax(logits: Tensor) -> Tensor:
    """Infinite logits share the weight, where torch's softmax would give NaN."""
    top = _without_nan(logits).amax(1, keepdim=True)
    return torch.where(logits == top, 0, logits - top).softmax(1)


def _best_first(keys: Tensor) -> Tensor:
    order = (_without_nan(keys) + 0.0).argsort(descending=True, stable=True)
    return order.gather(1, keys.isnan().gather(1, order).int().argsort(stable=True))
