"""A vLLM layer's parameters, from before they are made until they are served."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_activation_quant
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from cubin_loader.integrations.engines.weights import DUMMY_SCALE, Weights, stored_scales
from cubin_loader.integrations.vllm import rules
from cubin_loader.integrations.vllm.shards import shard_of
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.experts import halves_apart


class Binding(Weights):
    """Making one rehearses the hand-over, and raises if that fails."""

    def __init__(self, layer: Any, stock: Any, scheme: Scheme) -> None:
        activation, layout = rules.activation_of(config := layer.moe_config)
        bias = "bias" if config.has_bias else None
        super().__init__(
            layer, (scheme, scheme), config.in_dtype, bias, activation=activation, layout=layout
        )
        self.shard, holder = shard_of(layer, scheme), nn.Module()
        sizes = {"hidden_size": config.hidden_dim}
        sizes["intermediate_size_per_partition"] = self.shard.width
        vars(holder).update(sizes)
        with torch.device("meta"):
            stock.create_weights(
                layer=holder,
                num_experts=config.num_local_experts,
                params_dtype=layer.params_dtype,
                weight_loader=layer.weight_loader,
                global_num_experts=config.num_experts,
                **sizes,
            )
            self._add_biases(holder)
        self._rehearse(holder, layer.expert_map_manager.expert_map)

    def complete_parameters(self) -> None:
        """After vLLM's method has made them, and before they are loaded."""
        layer = self._layer
        self._add_biases(layer)
        self._make_room()
        for scale in stored_scales(layer):
            vars(scale)["dummy_weight_value"] = DUMMY_SCALE  # or some would be negative
        # A reload hands over when it has counted enough elements. Gate and up both write these,
        # which would make that early.
        for name, parameter in layer.named_parameters(recurse=False):
            if (name, parameter.ndim) in (("w13_input_scale", 1), ("w13_weight_shape", 2)):
                parameter.weight_loader_numel = parameter.numel() * layer.moe_config.w13_num_shards

    def hand_over(self) -> None:
        """After each load."""
        layer, (width, real, _) = self._layer, self.shard
        if real < width:  # a reload leaves the padding unset
            first, second = self._sides(layer)
            first.clear_rows(real, width, 1 + halves_apart(self.stand_in))
            second.clear_columns(real, width)
        # As in vLLM, all experts get the same, since rebalancing does not move them.
        balanced = layer.moe_config.moe_parallel_config.enable_eplb
        for scale in self._input_scales():
            scale.fill_(amax_for_moe_activation_quant(scale, balanced))
        for name, tensor in self._convert(layer.expert_map).items():
            replace_parameter(layer, name, tensor)

    def _add_biases(self, holder: nn.Module) -> None:
        """Some of vLLM's methods have none, even for a model that does."""
        layer, config = self._layer, self._layer.moe_config
        rows = {"w13_bias": config.w13_num_shards * self.shard.width, "w2_bias": config.hidden_dim}
        for name in rows if config.has_bias and not hasattr(holder, "w2_bias") else ():
            zeros = torch.zeros(config.num_local_experts, rows[name], dtype=layer.params_dtype)
            holder.register_parameter(name, bias := nn.Parameter(zeros, requires_grad=False))
            set_weight_attrs(bias, {"weight_loader": layer.weight_loader})
