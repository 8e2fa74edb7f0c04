"""The layer as vLLM's two kinds of experts class: one is given ids, and the other logits."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExperts,
    FusedMoEExpertsModular,
    FusedMoEExpertsMonolithic,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.v1.worker.workspace import current_workspace_manager

from cubin_loader import moe
from cubin_loader.integrations.vllm.weights import Binding
from cubin_loader.moe.arguments import MAX_SLOTS, ceil_div


class _Experts(FusedMoEExperts):
    expects_unquantized_inputs = True  # the first kernel quantizes them
    further_calls: ClassVar[dict[str, bool]] = {}  # for `Layer.preload`

    def __init__(
        self,
        moe_config: Any,
        quant_config: Any,
        binding: Binding,
        routing: moe.Routing | None,
        **limits: int,
    ) -> None:
        super().__init__(moe_config, quant_config, **limits)
        self.binding, self.routing, self.top_k = binding, routing, moe_config.experts_per_token
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    @staticmethod
    def wire_format(experts: moe.Experts) -> Any:
        """Tells the dispatch to leave the hidden states alone."""
        return FusedMoEQuantConfig.make()

    def preload(self, max_tokens: int) -> None:
        layer = moe.Layer(self.binding.experts(), self.routing)
        most = min(max_tokens, MAX_SLOTS // self.top_k)
        calls = {"batch_invariant": self.batch_invariant, **self.further_calls}
        layer.preload(most, top_k=self.top_k, **calls)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _already_decided(*_: object) -> bool:
        """vLLM asks these to choose among its own classes. `choice.decide` has chosen this one."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _already_decided
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = _already_decided
    _supports_routing_method = _supports_router_logits_dtype = _already_decided
    _supports_batch_invariance = _already_decided


class ModularExperts(_Experts, FusedMoEExpertsModular):
    """Behind vLLM's router and its dispatch."""

    def moe_problem_size(
        self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor
    ) -> tuple[int, ...]:
        local, rows, hidden = self.binding.stand_in.gate_up.shape
        return local, a1.shape[-2], rows, hidden, topk_ids.shape[1]

    def workspace_shapes(
        self, tokens: int, rows: int, hidden: int, top_k: int, *_: object
    ) -> tuple[tuple[int, ...], ...]:
        """In 16-bit elements. The first scratch may overlap the output, so we take the second."""
        size = moe.workspace_bytes(tokens, top_k, self.binding.stand_in)
        return (0,), (ceil_div(size, 2),), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor | moe.QuantizedStates,
        topk_weights: Tensor,
        topk_ids: Tensor,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        if apply_router_weight_on_input:  # the dispatch has done so
            topk_weights = torch.ones_like(topk_weights)
        moe.fused_experts(
            hidden_states,
            topk_ids,
            topk_weights,
            self.binding.experts(),
            out=output,
            workspace=workspace2.view(torch.uint8),
            batch_invariant=self.batch_invariant,
        )


class MonolithicExperts(_Experts, FusedMoEExpertsMonolithic):
    """With our routing, in the same launches."""

    def supports_routing_replay_capture(self) -> bool:
        return True

    def apply(
        self,
        *,
        hidden_states: Tensor,
        router_logits: Tensor,
        routing_replay_out: Tensor | None = None,
        input_ids: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        experts, routing, tokens = self.binding.experts(), self.routing, len(hidden_states)
        assert routing
        size = moe.workspace_bytes(tokens, self.top_k, experts)
        [workspace] = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
        return moe.fused_moe(
            hidden_states,
            router_logits,
            experts,
            routing,
            token_ids=input_ids,
            ids_out=routing_replay_out,
            workspace=workspace,
            padding=_padding(tokens),
            batch_invariant=self.batch_invariant,
        )


def _padding(tokens: int) -> Tensor | None:
    """The rows that only fill a batch up to a graph's size, if the mask is of these very rows."""
    if not (envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()):
        return None
    mask: Tensor | None = get_forward_context().is_padding
    return mask if mask is not None and len(mask) == tokens else None
