"""Layers on vLLM's own GEMMs, and on torch's."""

from functools import partial

import torch
import triton.language as tl
from cases import Batch, Model
from reference import Weight

from peers import Settings
from peers.base import Base, empty, ints
from peers.glue import next_input


class Triton(Base):
    def settings(self, tokens: int) -> Settings:
        m = self.model
        kind = ("fp8_w8a8", [128, 128]) if self.fp8 else (None, None)
        shape = (m.local_experts, m.intermediate)
        default = self.vllm.triton.get_default_config(tokens, *shape, m.hidden, m.top_k, *kind)
        for config in (default, *self.vllm.tuned_configs(*shape, self.fp8, tokens)):
            yield "", partial(self._layer, config)

    def _layer(self, config: dict[str, int], batch: Batch) -> torch.Tensor:
        router_weights, ids = self.route(batch)
        block, x = config["BLOCK_SIZE_M"], batch.hidden_states
        if self.expert_map is None and ids.numel() * 4 <= self.model.experts:
            plan = (None, ids.view(-1), ids.new_full((1,), ids.numel() * block))
        else:
            plan = self.align(ids, block)
        for second, weight in zip((False, True), self.weights, strict=True):
            x, x_scale = next_input(x, second, self.fp8)
            out = empty(*ids.shape, weight.data.shape[1], dtype=torch.bfloat16)
            self.vllm.triton.invoke_fused_moe_triton_kernel(
                x, weight.data, out, x_scale, weight.scale, router_weights, *plan, second,
                1 if second else self.model.top_k, config, tl.bfloat16,
                self.fp8, False, False, False, False, [128, 128] if self.fp8 else None,
            )  # fmt: skip
            x = out.flatten(0, 1)
        return self.sum(x, ids)


class Marlin(Base):
    """On the same random bits in Marlin's shapes, unpermuted: right for timing, not for values."""

    def __init__(self, model: Model, gate_up: Weight, down: Weight) -> None:
        super().__init__(model, gate_up, down)
        types, nvfp4 = self.vllm.scalar_types, self.fmt == "nvfp4"
        integers = types.uint4b8 if down.zero_point is None else types.uint4
        self.type = (types.float4_e2m1f if nvfp4 else integers).id
        self.global_scale = empty(model.local_experts).fill_(2.0**112) if nvfp4 else None
        self.tensors = [self._reshaped(weight) for weight in self.weights]
        self.locks = ints(4 * 132).zero_()

    def settings(self, tokens: int) -> Settings:
        yield "", self._layer

    @staticmethod
    def _reshaped(weight: Weight) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        e, n, groups = weight.scale.shape
        codes = weight.data.view(torch.int32).view(e, -1, 2 * n)
        return codes, weight.scale.view(e, groups, n), weight.packed_zero_points()

    def _layer(self, batch: Batch) -> torch.Tensor:
        router_weights, ids = self.route(batch)
        m, x = self.model, batch.hidden_states
        rows_per_expert = ids.numel() / m.experts
        block = next((b for b in (8, 16, 32, 48) if rows_per_expert < 0.9 * b), 64)
        plan = self.align(ids, block)
        for second, (weight, scale, zeros) in zip((False, True), self.tensors, strict=True):
            x, n = next_input(x, second, False)[0], scale.shape[2]
            x = self.vllm.ops.moe_wna16_marlin_gemm(
                x, x.new_empty(ids.numel(), n), weight, None, scale, None,
                self.global_scale, zeros, self.locks, *plan, router_weights,
                block, 1 if second else m.top_k, second, self.type,
                len(x), n, x.shape[1], False, True, False, -1, -1, -1,
            )  # fmt: skip
        return self.sum(x, ids)


class GroupedMm(Base):
    def settings(self, tokens: int) -> Settings:
        if self.expert_map is None:
            yield "", self._layer

    def _layer(self, batch: Batch) -> torch.Tensor:
        router_weights, ids = self.route(batch)
        owner, order = ids.flatten().sort()
        experts = torch.arange(self.model.experts, device="cuda", dtype=owner.dtype)
        ends = torch.searchsorted(owner, experts, right=True, out_int32=True)
        x = batch.hidden_states[order // self.model.top_k]
        for second, weight in zip((False, True), self.weights, strict=True):
            x = torch._grouped_mm(next_input(x, second, False)[0], weight.data.mT, ends)
        rows = torch.empty_like(x).index_copy_(0, order, x).view(*ids.shape, -1)
        return torch.bmm(router_weights.bfloat16()[:, None], rows)[:, 0]
