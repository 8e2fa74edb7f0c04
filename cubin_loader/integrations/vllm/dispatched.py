"""The experts classes behind the dispatches that group their rows by expert."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate

from cubin_loader import moe
from cubin_loader.integrations.vllm.experts import ModularExperts
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.pipelines.workspace import has_fp8_rows


class _Dispatched(ModularExperts):
    expects_unquantized_inputs = False  # `wire_format` decides that
    further_calls: ClassVar = {"dispatched": True}

    @staticmethod
    def wire_format(experts: moe.Experts) -> Any:
        """FP8 where our first kernel would make the same of the rows."""
        if not has_fp8_rows(experts) or getattr(experts.gate_up, "input_scale", None) is not None:
            return FusedMoEQuantConfig.make()
        return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[FP8_GROUP, FP8_GROUP])

    def run(self, rows: Tensor, counts: Tensor, workspace: Tensor, **options: Any) -> None:
        options |= {"workspace": workspace.view(torch.uint8)}
        experts = self.binding.experts()
        moe.dispatched_experts(
            rows, counts, experts, batch_invariant=self.batch_invariant, **options
        )


class BatchedExperts(_Dispatched):
    """Masked rows. The dispatch weighs and sums the results."""

    def __init__(self, moe_config: Any, *rest: Any) -> None:
        limits = {
            "max_num_tokens": moe_config.max_num_tokens,
            "num_dispatchers": moe_config.ep_size,
        }
        super().__init__(moe_config, *rest, **limits)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def workspace_shapes(
        self, capacity: int, rows: int, hidden: int, *_: object
    ) -> tuple[tuple[int, ...], ...]:
        local = self.binding.stand_in.sizes.local
        *scratch, _output = super().workspace_shapes(local * capacity, rows, hidden, 1)
        return *scratch, (local, capacity, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def apply(  # type: ignore[override]
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        topk_ids: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: object,
    ) -> None:
        known = get_forward_context().dp_metadata if is_forward_context_available() else None
        tokens = len(topk_ids) * self.num_dispatchers
        tokens = tokens if known is None else int(known.num_tokens_across_dp_cpu.sum())
        expected = ceil_div(max(tokens, 1) * self.top_k, self.moe_config.num_experts)
        counts = expert_tokens_meta.expert_num_tokens
        self.run(
            hidden_states, counts, workspace2, out=output, scale=a1q_scale, expected_rows=expected
        )


class ContiguousExperts(_Dispatched):
    """DeepEP 2 gives contiguous rows with their counts. Under graphs it gives tokens with ids."""

    def apply(  # type: ignore[override]
        self,
        *,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **given: Any,
    ) -> None:
        if (counts := getattr(expert_tokens_meta, "expert_num_tokens", None)) is None:
            fp8 = None if a1q_scale is None else moe.QuantizedStates.fp8(hidden_states, a1q_scale)
            return super().apply(hidden_states=fp8 or hidden_states, **given)
        weights = None if given["apply_router_weight_on_input"] else given["topk_weights"][:, 0]
        options = {"out": given["output"], "scale": a1q_scale, "weights": weights}
        return self.run(hidden_states, counts, given["workspace2"], **options)


# By --all2all-backend. The first two give tokens with their global ids.
FORMS: dict[str, type[ModularExperts]] = {
    "allgather_reducescatter": ModularExperts,
    "deepep_high_throughput": ModularExperts,
    "deepep_low_latency": BatchedExperts,
    "nixl_ep": BatchedExperts,
    "deepep_v2": ContiguousExperts,
}
