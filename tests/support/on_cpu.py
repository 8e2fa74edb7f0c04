"""Stands the reference in for the kernels, so that what is built on them is tested with no GPU."""

from dataclasses import replace

import torch

from cubin_loader import moe
from cubin_loader.moe import dispatch, lora, presorted
from cubin_loader.moe.routing import product
from cubin_loader.moe.testing.dispatched import owners, reference_rows, states_of
from cubin_loader.moe.testing.merged import reference_lora
from cubin_loader.moe.testing.reference import identity_weights, local_slots


def install(monkeypatch):
    monkeypatch.setattr(dispatch, "execute", _execute)
    monkeypatch.setattr(dispatch, "execute_route", _route)
    monkeypatch.setattr(presorted, "execute", _dispatched)
    monkeypatch.setattr(lora, "execute", _adapted)
    monkeypatch.setattr(product, "run", _logits)


def _logits(pack, invariant, out, x, weight, bias=None):
    product.in_torch(out, x, weight, bias)


def _route(logits, routing, token_ids, pack, *outputs):
    values = moe.reference_route(logits, routing, token_ids=token_ids)
    for output, value in zip(outputs, values, strict=True):
        output.copy_(value)


def _dispatched(call, layout):
    ids = owners(layout.counts, call.out.shape[:-1], layout.alignment)
    rows = reference_rows(states_of(call.data, layout.scale), ids, layout.weights, call.experts)
    call.out[ids >= 0] = rows[ids >= 0].to(call.out)


def _adapted(call, additions):
    _, deltas, ids, *factors = additions
    assert deltas is None
    pairs = [
        None if a is None else (a, b) for a, b in zip(factors[::2], factors[1::2], strict=True)
    ]
    given = (call.data, call.topk_ids, call.topk_weights, call.experts, moe.Lora(*pairs), ids)
    call.out.copy_(reference_lora(*given, scale_input=call.scale_input))


def _execute(call):
    call, x, scaled = call.with_outputs(), call.hidden_states, call.scale_input
    ids, weights = call.topk_ids, call.topk_weights
    if call.routing:
        ids, weights = moe.reference_route(call.logits, call.routing, token_ids=call.token_ids)
    real = torch.arange(len(ids)) < (len(ids) if call.token_count is None else call.token_count)
    real = real if call.padding is None else real & ~call.padding
    ids, total = torch.where(real[:, None], ids.long(), -1), call.experts.sizes.total
    if call.ids_out is not None:
        call.ids_out.copy_(ids)
    if call.counts_out is not None:
        call.counts_out += ids[(ids >= 0) & (ids < total)].bincount(minlength=total)
    kept = identity_weights(ids, weights, call.experts)
    ids, weights = local_slots(ids, weights, call.experts, call.shared_gate)
    ids[~real] = -1
    here = {"expert_offset": 0, "total_experts": None, "expert_map": None, "shared_experts": 0}
    here["identity_experts"] = 0
    if not call.finalize:
        call.weights_out.copy_(torch.ones_like(weights) if scaled else weights)
        call.positions_out.copy_(torch.arange(ids.numel()).view(ids.shape))
        x, ids = x.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1)
        weights = weights.reshape(-1, 1) if scaled else torch.ones(ids.shape)
    out = moe.reference_experts(x, ids, weights, replace(call.experts, **here), scale_input=scaled)
    call.out.copy_(out + kept * x[:, : out.shape[1]] if call.experts.identity_experts else out)
    return call.result()
