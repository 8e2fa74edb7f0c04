"""The experts class for an engine with LoRA. It reads the adapters in vLLM's own buffers."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from cubin_loader import moe
from cubin_loader.integrations.vllm.experts import ModularExperts
from cubin_loader.integrations.vllm.weights import Binding
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.lora import MAX_RANK, RANK_STEP


def objections(config: Any, binding: Binding) -> Iterator[str]:
    """To the engine's LoRA settings, if it has any."""
    if not config.is_lora_enabled:
        return
    settings = get_current_vllm_config().lora_config
    if (rank := settings.max_lora_rank) % RANK_STEP or rank > MAX_RANK:
        yield f"--max-lora-rank is {rank}, and not from {RANK_STEP} to {MAX_RANK}"
    if settings.fully_sharded_loras:
        yield "LoRA is fully sharded"
    if settings.lora_dtype != config.in_dtype:
        yield f"--lora-dtype is {settings.lora_dtype}, and not the model's"
    # A rank with no adapter in its batch would send the others an earlier batch's choices.
    if config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel:
        yield "LoRA is on, and tokens move between ranks"
    if binding.shard.width * config.tp_size != config.intermediate_size:
        yield "LoRA is on, and vLLM would not cut its adapters as we cut the weights"


class LoraExperts(LoRAExpertsMixin, ModularExperts):
    further_calls: ClassVar = {"lora": True}
    _lora: moe.Lora | None = None

    def set_lora_context(self, context: Any) -> None:
        super().set_lora_context(context)
        experts = self.binding.stand_in

        def for_each_expert(factors: tuple[Tensor, ...]) -> list[Tensor]:
            return [factor.expand(-1, experts.sizes.local, -1, -1) for factor in factors]

        a, b = map(for_each_expert, (context.w13_lora_a_stacked, context.w13_lora_b_stacked))
        if len(b) == 1 and experts.activation.gated:  # one pair for both, in the weights' order
            a, [both], interleaved = a * 2, b, experts.layout == "interleaved"
            b = [both[:, :, ::2], both[:, :, 1::2]] if interleaved else [*both.chunk(2, 2)]
        *gate, up = zip(a, b, strict=True)
        down_a, down_b = for_each_expert((*context.w2_lora_a_stacked, *context.w2_lora_b_stacked))
        self._lora = moe.Lora(gate[0] if gate else None, up, (down_a, down_b))

    def workspace_shapes(
        self, tokens: int, rows: int, hidden: int, top_k: int, *_: object
    ) -> tuple[tuple[int, ...], ...]:
        size = moe.workspace_bytes(tokens, top_k, self.binding.stand_in, lora=True)
        return (0,), (ceil_div(size, 2),), (tokens, hidden)

    def apply(self, **given: Any) -> None:
        state: Any = self._lora and self._lora_context.punica_wrapper
        # vLLM captures its graphs with and without adapters, and its own kernels branch so too.
        if not self._lora or state.token_mapping_meta.no_lora_flag_cpu.item():
            return super().apply(**given)
        x, weights = given["hidden_states"], given["topk_weights"]
        if given["apply_router_weight_on_input"]:  # the dispatch has done so
            weights = torch.ones_like(weights)
        moe.lora_experts(
            x,
            given["topk_ids"],
            weights,
            self.binding.experts(),
            self._lora,
            state._token_lora_indices[: len(x)],  # the kernels' copy is stale in a batch with none
            out=given["output"],
            workspace=given["workspace2"].view(torch.uint8),
            batch_invariant=self.batch_invariant,
        )
        return None
