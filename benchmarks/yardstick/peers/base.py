"""The steps that all the peers take from vLLM: routing, and sorting slots into blocks."""

from functools import partial

import torch
from cases import FORMATS, Batch, Model
from reference import Weight

from peers.vllm_kernels import vllm

empty = partial(torch.empty, device="cuda")
ints = partial(empty, dtype=torch.int32)


class Base:
    def __init__(self, model: Model, gate_up: Weight, down: Weight) -> None:
        self.vllm, self.model, self.weights = vllm(), model, (gate_up, down)
        self.fmt, self.fp8 = down.fmt, FORMATS[down.fmt].fp8_activations
        self.expert_map = None
        if model.local_experts < model.experts:
            ids = torch.arange(model.experts, device="cuda", dtype=torch.int32)
            self.expert_map = torch.where(ids < model.local_experts, ids, -1)

    def route(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        k, ops = self.model.top_k, self.vllm.ops
        if self.model.deepseek_routing:
            return ops.grouped_topk(batch.logits, 8, 4, k, True, 2.5, batch.bias, 1)
        weights = empty(len(batch.logits), k)
        ids, scratch = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        ops.topk_softmax(weights, ids, scratch, batch.logits, True, None, None)
        return weights, ids

    def align(
        self, ids: torch.Tensor, block: int, live: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        """The sorted slots, each block's expert, and the padded count. It fills `live` too."""
        experts = self.model.experts
        rows = min(ids.numel() + experts * (block - 1), ids.numel() * block)
        plan = ints(rows), ints(-(-rows // block)), ints(1)
        self.vllm.ops.moe_align_block_size(ids, experts, block, *plan, self.expert_map, live)
        return plan

    def sum(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out = rows.new_empty(len(ids), self.model.hidden)
        local = () if self.expert_map is None else (ids, self.expert_map)
        self.vllm.ops.moe_sum(rows.view(*ids.shape, -1), out, *local)
        return out
