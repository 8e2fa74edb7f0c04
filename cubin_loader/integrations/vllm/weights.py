"""Keeps the weights as the vLLM layer's own parameters, and reads them from there at each call.

vLLM rebalances, reloads and unmaps those parameters, so nothing here holds a tensor or an address.
"""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import replace_parameter

from cubin_loader import moe
from cubin_loader.integrations.vllm import rules
from cubin_loader.integrations.vllm.schemes import Scheme, Side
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


def intermediate_size(config: Any, scheme: Scheme) -> int:
    width: int = config.intermediate_size_per_partition
    return width + -width % scheme.step


def rehearse(layer: Any, stock: Any, scheme: Scheme) -> moe.Experts:
    """What the layer's weights will become, on the meta device. It raises if they cannot."""
    config, holder = layer.moe_config, nn.Module()
    with torch.device("meta"):
        stock.create_weights(
            layer=holder,
            num_experts=config.num_local_experts,
            hidden_size=config.hidden_dim,
            intermediate_size_per_partition=intermediate_size(config, scheme),
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
            global_num_experts=config.num_experts,
        )
    places = layer.expert_map_manager.expert_map
    return _read(holder, config, scheme, None if places is None else places.to("meta"))


class Binding:
    """Where one layer's tensors are, and all else that makes them `Experts` and a `Routing`."""

    def __init__(
        self, layer: Any, scheme: Scheme, stand_in: moe.Experts, routing: moe.Routing | None
    ) -> None:
        self._layer: Any = weakref.proxy(layer)
        self.scheme, self.stand_in, self.rule = scheme, stand_in, routing
        self._names: list[str] = []

    def make_room(self) -> None:
        """Puts 4-bit codes and their scales in the memory that they will be repacked into.

        Otherwise each would leave a hole that the larger result cannot use, and the allocator of
        vLLM's sleep mode gives nothing back before the whole model is loaded.
        """
        for ours, prefix in _SIDES.items():
            if isinstance(prepared := getattr(self.stand_in, ours), moe.Prepared):
                codes, scale = (getattr(self._layer, n) for n in _packed_names(self._layer, prefix))
                room = torch.zeros(prepared.data.nbytes, dtype=torch.uint8, device=codes.device)
                for start, parameter in ((0, codes), (codes.nbytes, scale)):
                    part = room[start : start + parameter.nbytes].view(parameter.dtype)
                    parameter.data = part.view(parameter.shape)
                if prepared.format == "nvfp4":  # `--load-format dummy` would make some negative
                    scale.dummy_weight_value = 1.0

    def hand_over(self) -> None:
        """After each load. It always leaves the same names and shapes, which a reload needs."""
        layer = self._layer
        self.scheme.settle(layer)
        experts = _read(layer, layer.moe_config, self.scheme, layer.expert_map)
        flat, kept = experts.flat, {}
        for ours, tensor in zip(flat.names, flat.tensors, strict=True):
            name = _PARAMETERS.get(ours, ours)
            kept[f"{name}_inv" if hasattr(layer, f"{name}_inv") else name] = tensor
        self._names = list(kept)
        kept.pop("expert_map", None)
        # The small leftovers stay, since a reload may bring one after this has run.
        for ours, prefix in _SIDES.items():
            if isinstance(getattr(experts, ours), moe.Prepared):
                for name in _packed_names(layer, prefix):
                    delattr(layer, name)
        for name, tensor in kept.items():
            replace_parameter(layer, name, tensor)

    def experts(self) -> moe.Experts:
        tensors = {name: getattr(self._layer, name) for name in self._names}
        return molded(_rebuilt, self.stand_in.flat.text, tensors)  # type: ignore[no-any-return]

    def routing(self) -> moe.Routing | None:
        if self.rule is None or self.rule.bias is None:
            return self.rule
        tensors = {"bias": self._layer.e_score_correction_bias}
        return molded(_rebuilt, self.rule.flat.text, tensors)  # type: ignore[no-any-return]


def _rebuilt(text: str, tensors: Named) -> Any:
    return rebuild(text, iter(tensors.values()))


def _read(holder: nn.Module, config: Any, scheme: Scheme, places: Tensor | None) -> moe.Experts:
    activation, layout = rules.activation_of(config)
    projections, biases = [], []
    for prefix, order in (("w13_", layout if activation.gated else None), ("w2_", None)):
        side = _side(holder, prefix)
        weights: Any = scheme.read(side, order == "interleaved")
        if isinstance(weights, moe.Quantized) and weights.format != "fp8":
            weights = _repacked_in_place(moe.prepare(weights, order), weights.data)
        projections.append(weights)
        biases.append(side.get("bias"))
    return moe.Experts(
        *projections,
        dtype=config.in_dtype,
        activation=activation,
        layout=layout,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        expert_map=places,
    )


def _repacked_in_place(prepared: moe.Prepared, codes: Tensor) -> moe.Prepared:
    """Unless the codes have lost the room that was made for them, as in a reload."""
    storage = codes.untyped_storage()
    if codes.is_meta or storage.nbytes() != prepared.data.nbytes:
        return prepared
    room = prepared.data.new_empty(0).set_(storage).view(prepared.data.shape)
    return replace(prepared, data=room.copy_(prepared.data))


def _side(holder: nn.Module, prefix: str) -> Side:
    named = holder.named_parameters(recurse=False)
    return {name.removeprefix(prefix): p.data for name, p in named if name.startswith(prefix)}


def _packed_names(layer: Any, prefix: str) -> tuple[str, str]:
    """Of the 4-bit codes and their scales, which repacking joins."""
    codes = "weight_packed" if hasattr(layer, f"{prefix}weight_packed") else "weight"
    return prefix + codes, f"{prefix}weight_scale"
