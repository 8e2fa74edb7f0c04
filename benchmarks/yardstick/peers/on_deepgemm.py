"""Layers on DeepGEMM, put together from vLLM's kernels in its order."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from cases import Batch, Model
from reference import Weight

from peers import Settings
from peers.base import Base, empty, ints
from peers.glue import next_input


@triton.jit
def _swiglu(src, dst, ends, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """SwiGLU on each expert's rows, in tiles of 8 x 256, and not on the padding between experts."""
    expert = tl.program_id(2)
    start = tl.cdiv(tl.load(ends + expert - 1, expert > 0, 0), BLOCK) * BLOCK
    end = tl.load(ends + expert)
    column = tl.program_id(0) * 256 + tl.arange(0, 256)[None, :]
    for first in range(start + tl.program_id(1) * 8, end, tl.num_programs(1) * 8):
        row = (first + tl.arange(0, 8)[:, None]).to(tl.int64)
        gate = tl.load(src + row * 2 * WIDTH + column, row < end).to(tl.float32)
        up = tl.load(src + row * 2 * WIDTH + WIDTH + column, row < end).to(tl.float32)
        x = gate * tl.sigmoid(gate) * up
        tl.store(dst + row * WIDTH + column, x.to(dst.dtype.element_ty), row < end)


class DeepGemm(Base):
    def __init__(self, model: Model, gate_up: Weight, down: Weight) -> None:
        super().__init__(model, gate_up, down)
        self.library = self.vllm.deep_gemm()
        self.library.set_pdl(True)

    def settings(self, tokens: int) -> Settings:
        """vLLM uses "128 psum". "indices" reads weights for its unused blocks, so wants few."""
        each = tokens * self.model.top_k // self.model.experts
        for block in [64] * (each < 256) + [128] * (each >= 32):
            yield f"{block} psum", partial(self._layer, block, True)
            if self.expert_map is None and (tokens == 1 or each >= 256):
                yield f"{block} indices", partial(self._layer, block, False)

    def _layer(self, block: int, psum: bool, batch: Batch) -> torch.Tensor:
        """Pads experts to `block` rows. The layout has their ends if `psum`, else rows' owners."""
        router_weights, ids = self.route(batch)
        m, expert_map = self.model, self.expert_map
        most = ids.numel() + min(ids.numel(), m.local_experts) * (block - 1)
        rows = triton.cdiv(most, 128) * 128
        tokens, token_scales = next_input(batch.hidden_states, False, self.fp8)
        group = 128 if self.fp8 else m.hidden  # the permutation insists on copying some scale
        x, scales = tokens.new_empty(rows, m.hidden), empty(rows, m.hidden // group)
        ends, places = ints(m.local_experts), torch.empty_like(ids)
        layout = ints(m.local_experts) if psum else ints(rows).fill_(-1)
        self.vllm.steps.ep_scatter(
            tokens, token_scales if self.fp8 else router_weights, ids,
            self.vllm.steps.count_expert_num_tokens(ids, m.local_experts, expert_map),
            expert_map, ends, x, scales, layout, places, block, group, use_psum_layout=psum,
        )  # fmt: skip
        self.library.set_mk_alignment_for_contiguous_layout(block)
        for second, projection in enumerate(self.weights):
            weight, scale = projection.data, projection.scale
            if second:
                x, scales = self._activate(x, ends, block)
            out = empty(rows, weight.shape[1], dtype=torch.bfloat16)
            if self.fp8:
                gemm = partial(
                    self.library.m_grouped_fp8_gemm_nt_contiguous, (x, scales), (weight, scale)
                )
            else:
                gemm = partial(self.library.m_grouped_bf16_gemm_nt_contiguous, x, weight)
            gemm(out, layout, use_psum_layout=psum)
            x = out
        out = torch.empty_like(batch.hidden_states)
        self.vllm.steps.ep_gather(x, ids, router_weights, places, expert_map, out)
        return out

    def _activate(
        self, x: torch.Tensor, ends: torch.Tensor, block: int
    ) -> tuple[torch.Tensor, Any]:
        if self.fp8:
            return self.vllm.steps.silu_mul_per_token_group_quant_fp8_colmajor(
                x, use_ue8m0=False, expert_ends=ends, expert_alignment=block
            )
        width = self.model.intermediate
        out = x.new_empty(len(x), width)
        splits = min(triton.cdiv(len(x), 8 * len(ends)), triton.cdiv(4096 * 256, width * len(ends)))
        _swiglu[width // 256, splits, len(ends)](x, out, ends, width, block)
        return out, None
