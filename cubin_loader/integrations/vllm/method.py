"""Our quantization method: vLLM's own as far as the loading, and ours from there on."""

import sys
from contextlib import nullcontext
from functools import cache
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from cubin_loader.integrations.vllm import gates
from cubin_loader.integrations.vllm.dispatched import FORMS
from cubin_loader.integrations.vllm.experts import ModularExperts, MonolithicExperts
from cubin_loader.integrations.vllm.lora import LoraExperts
from cubin_loader.integrations.vllm.weights import Binding
from cubin_loader.moe import Routing

_WORKERS = "vllm.v1.worker.gpu_worker"
_NO_LIMIT_MIB = 1 << 20


class Method:
    """Comes before vLLM's class, which still makes the parameters that a checkpoint fills."""

    moe: Any
    moe_kernel: Any
    binding: Binding
    routing: Routing | None = None  # None leaves it to vLLM
    gate: Any = None  # if the runner holds one

    supports_eplb = True
    skip_forward_padding = has_unpadded_output = False

    @property
    def experts_cls(self) -> Any:
        if self.moe.is_lora_enabled:
            return LoraExperts
        if (parallel := self.moe.moe_parallel_config).use_all2all_kernels:
            return FORMS[parallel.all2all_backend]
        return ModularExperts if self.routing is None else MonolithicExperts

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        self.moe.tp_shard_with_padding = self.binding.shard.by_width
        return hidden_size, self.binding.shard.width

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        super().create_weights(*args, **kwargs)  # type: ignore[misc]
        self.binding.complete_parameters()

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It holds none of the scales, so that vLLM warms up no kernels of its own for them."""
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        with _reusing_memory():
            self.binding.hand_over()
        if self.moe_kernel is not None:  # a reload
            return
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        wire = self.experts_cls.wire_format(self.binding.stand_in)
        dispatch = maybe_make_prepare_finalize(
            self.moe,
            wire,
            routing_tables=layer._expert_routing_tables(),
            allow_new_interface=True,
            use_monolithic=self.experts_cls.is_monolithic(),
        )
        experts = self.experts_cls(self.moe, wire, self.binding, self.routing)
        experts.preload(self.moe.max_num_tokens * dispatch.num_dispatchers() * self.moe.pcp_size)
        self.moe_kernel = FusedMoEKernel(dispatch, experts)
        gates.take_over(self.gate, self.moe.in_dtype)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
            **_common_arguments(layer),
        )

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Any:
        return self.moe_kernel.apply_monolithic(
            x,
            router_logits=router_logits,
            routing_sink=layer.routing_sink,
            input_ids=input_ids,
            hash_indices_table=layer.hash_indices_table,
            **_common_arguments(layer),
        )


def taken_over(stock: Any, binding: Binding) -> Method:
    """With all that vLLM's method has learnt of the checkpoint."""
    ours: Method = object.__new__(_subclass(stock.__class__))
    vars(ours).update(
        vars(stock),
        binding=binding,
        supports_pre_processed_weights=False,
        use_global_sf=False,  # or the loader keeps other ranks' activation scales
    )
    return ours


def _reusing_memory() -> Any:
    """Lifts the limit on splitting that vLLM gives torch's allocator while a model loads.

    Tensors of 1 to 10 MiB lie in segments of just that limit, which are then never used again. So
    repacking expert by expert would fill the GPU with free segments.
    """
    worker = getattr(sys.modules.get(_WORKERS), "Worker", None)  # only that sets the limit
    scope = getattr(worker, "_scoped_allocator_max_split", None)
    return scope(None, max_split_size_mb=_NO_LIMIT_MIB) if scope else nullcontext()


@cache
def _subclass(stock: type) -> type:
    """With the same name, since vLLM's loaders go by that."""
    return type(stock.__name__, (Method, stock), {"__module__": __name__})


def _common_arguments(layer: Any) -> dict[str, Any]:
    return {
        "w1": layer.w13_weight,
        "w2": layer.w2_weight,
        "activation": layer.activation,
        "global_num_experts": layer.global_num_experts,
        "expert_map": layer.expert_map,
        "apply_router_weight_on_input": layer.apply_router_weight_on_input,
    }
