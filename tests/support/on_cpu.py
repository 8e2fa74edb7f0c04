"""Stands the reference in for the kernels, so that what is built on them is tested with no GPU."""

import torch

from cubin_loader import moe
from cubin_loader.moe import dispatch


def install(monkeypatch):
    monkeypatch.setattr(dispatch, "execute", _execute)
    monkeypatch.setattr(dispatch, "execute_route", _route)


def _route(logits, routing, pack, *outputs):
    for output, value in zip(outputs, moe.reference_route(logits, routing), strict=True):
        output.copy_(value)


def _execute(call):
    call, x, scaled = call.with_outputs(), call.hidden_states, call.scale_input
    given = (call.topk_ids, call.topk_weights)
    ids, weights = moe.reference_route(call.logits, call.routing) if call.routing else given
    if call.ids_out is not None:
        call.ids_out.copy_(ids)
    if not call.finalize:
        call.weights_out.copy_(torch.ones_like(weights) if scaled else weights)
        call.positions_out.copy_(torch.arange(ids.numel()).view(ids.shape))
        x, ids = x.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1)
        weights = weights.reshape(-1, 1) if scaled else torch.ones(ids.shape)
    call.out.copy_(moe.reference_experts(x, ids, weights, call.experts, scale_input=scaled))
    return call.result()
