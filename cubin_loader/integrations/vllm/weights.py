"""Keeps the weights as the vLLM layer's own parameters, and reads them from there at each call.

vLLM rebalances, reloads and unmaps those parameters, so nothing here holds a weight or an address.
"""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_activation_quant
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from cubin_loader import moe
from cubin_loader.integrations.vllm import rules
from cubin_loader.integrations.vllm.shards import shard_of
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.checkpoint.stacked import Stacked
from cubin_loader.moe.experts import takes_fp8_activations
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.molds import Named, molded
from cubin_loader.moe.records import rebuild

_SIDES = {"gate_up": "w13_", "down": "w2_"}
_PARAMETERS = {
    ours + our_part: prefix + part
    for ours, prefix in _SIDES.items()
    for our_part, part in {
        "": "weight",
        "_scale": "weight_scale",
        "_global_scale": "weight_scale_2",
        "_input_scale": "input_scale",
        "_bias": "bias",
    }.items()
}
_DUMMY_SCALE = 2.0**-9  # the least that E4M3 holds


class Binding:
    """Where one layer's tensors are, and all else that makes them `Experts`.

    Making one rehearses the hand-over on the meta device, and raises if that fails.
    """

    def __init__(self, layer: Any, stock: Any, scheme: Scheme) -> None:
        self._layer: Any = weakref.proxy(layer)
        self.scheme, self.shard = scheme, shard_of(layer, scheme)
        self._activation, self._layout = rules.activation_of(config := layer.moe_config)
        self._names: list[str] = []
        holder: Any = nn.Module()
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
        places = layer.expert_map_manager.expert_map
        self.stand_in = self._read(holder, None if places is None else places.to("meta"))
        self.scheme = scheme._replace(fp8_activations=self.stand_in.fp8_activations)

    def complete_parameters(self) -> None:
        """After vLLM's method has made them, and before they are loaded."""
        self._add_biases(self._layer)
        self._make_room()
        self._instruct_loaders()

    def hand_over(self) -> None:
        """After each load. It always leaves the same names and shapes, which a reload needs."""
        layer = self._layer
        self._settle()
        experts = self._read(layer, layer.expert_map)
        for ours, prefix in _SIDES.items():
            if isinstance(getattr(experts, ours), moe.Prepared):
                for name in self._joined(prefix):
                    delattr(layer, name)
        flat, kept = experts.flat, {}
        for ours, tensor in zip(flat.names, flat.tensors, strict=True):
            name = _PARAMETERS.get(ours, ours)
            kept[f"{name}_inv" if hasattr(layer, f"{name}_inv") else name] = tensor
        self._names = list(kept)
        kept.pop("expert_map", None)
        for name, tensor in kept.items():
            replace_parameter(layer, name, tensor)

    def experts(self) -> moe.Experts:
        tensors = {name: getattr(self._layer, name) for name in self._names}
        return molded(_rebuilt, self.stand_in.flat.text, tensors)  # type: ignore[no-any-return]

    def _add_biases(self, holder: nn.Module) -> None:
        """Some of vLLM's methods have none, even for a model that does."""
        layer, config = self._layer, self._layer.moe_config
        rows = {"w13_bias": config.w13_num_shards * self.shard.width, "w2_bias": config.hidden_dim}
        for name in rows if config.has_bias and not hasattr(holder, "w2_bias") else ():
            zeros = torch.zeros(config.num_local_experts, rows[name], dtype=layer.params_dtype)
            holder.register_parameter(name, bias := nn.Parameter(zeros, requires_grad=False))
            set_weight_attrs(bias, {"weight_loader": layer.weight_loader})

    def _make_room(self) -> None:
        """Puts codes, scales and zero points in the memory that they will be repacked into.

        Otherwise each would leave a hole that the larger result cannot use, and the allocator of
        vLLM's sleep mode gives nothing back before the whole model is loaded.
        """
        for ours, prefix in _SIDES.items():
            if isinstance(prepared := getattr(self.stand_in, ours), moe.Prepared):
                parts = [getattr(self._layer, name) for name in self._joined(prefix)]
                room = torch.zeros(prepared.data.nbytes, dtype=torch.uint8, device=parts[0].device)
                for parameter in parts:
                    if (size := parameter.nbytes) <= len(room):
                        part, room = room[:size], room[size:]
                        parameter.data = part.view(parameter.dtype).view(parameter.shape)

    def _instruct_loaders(self) -> None:
        for name, parameter in self._layer.named_parameters(recurse=False):
            if name.startswith("w") and "scale" in name and parameter.is_floating_point():
                parameter.dummy_weight_value = _DUMMY_SCALE  # or some would be negative
            # A reload hands over when it has counted enough elements. Gate and up both write these,
            # which would make that early.
            if (name, parameter.ndim) in (("w13_input_scale", 1), ("w13_weight_shape", 2)):
                parameter.weight_loader_numel = parameter.numel() * (1 + self._activation.gated)

    def _settle(self) -> None:
        first, second = (self._side(self._layer, prefix) for prefix in _SIDES.values())
        width, real, _ = self.shard
        if real < width:  # a reload leaves the padding unset
            apart = self._activation.gated and not first.interleaved
            first.clear_rows(real, width, 1 + apart)
            second.clear_columns(real, width)
        # As in vLLM, all experts get the same, since rebalancing does not move them.
        balanced = self._layer.moe_config.moe_parallel_config.enable_eplb
        for side in (first, second):
            if name := side.name(self.scheme.input_scale):
                scale = side.tensors[name]
                scale.fill_(amax_for_moe_activation_quant(scale, balanced))

    def _read(self, holder: nn.Module, places: Tensor | None) -> moe.Experts:
        config, projections, biases = self._layer.moe_config, [], []
        orders = self._layout if self._activation.gated else None, None
        for prefix, order in zip(_SIDES.values(), orders, strict=True):
            side = self._side(holder, prefix)
            weights: Any = side.weights(config.in_dtype)
            if isinstance(weights, moe.Quantized) and FORMATS[weights.format].packed:
                weights = _repacked_in_place(moe.prepare(weights, order), weights.data)
            projections.append(weights)
            biases.append(side.tensors.get("bias") if config.has_bias else None)
        return moe.Experts(
            *projections,
            dtype=config.in_dtype,
            activation=self._activation,
            layout=self._layout,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            expert_map=places,
            fp8_activations=self.scheme.fp8_activations
            and all(map(takes_fp8_activations, projections)),
        )

    def _side(self, holder: nn.Module, prefix: str) -> Stacked:
        named = holder.named_parameters(recurse=False)
        own = {name.removeprefix(prefix): p.data for name, p in named if name.startswith(prefix)}
        interleaved = (prefix, self._layout) == (_SIDES["gate_up"], "interleaved")
        return Stacked(self.scheme, own, f"{self._layer.layer_name}.{prefix}", interleaved)

    def _joined(self, prefix: str) -> list[str]:
        """The parameters that repacking does away with. Symmetric GPTQ has `qzeros` too."""
        side, scheme = self._side(self._layer, prefix), self.scheme
        names = map(side.name, (scheme.data, scheme.scale, scheme.zero_point or "qzeros"))
        return [prefix + name for name in names if name]


def _rebuilt(text: str, tensors: Named) -> Any:
    return rebuild(text, iter(tensors.values()))


def _repacked_in_place(prepared: moe.Prepared, codes: Tensor) -> moe.Prepared:
    """Unless the codes have lost the room that was made for them, as in a reload."""
    storage = codes.untyped_storage()
    if codes.is_meta or storage.nbytes() != prepared.data.nbytes:
        return prepared
    room = prepared.data.new_empty(0).set_(storage).view(prepared.data.shape)
    return replace(prepared, data=room.copy_(prepared.data))
