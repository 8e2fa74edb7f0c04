"""Keeps the weights as the engine's layer's own parameters, and reads them there at each call.

Engines rebalance, reload and unmap those parameters, so the experts are never kept between calls.
vLLM and SGLang name them alike.
"""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from cubin_loader import moe
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.checkpoint.stacked import Stacked
from cubin_loader.moe.experts import ExpertOptions, takes_fp8_activations
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.molds import Named, molded
from cubin_loader.moe.records import rebuild

SIDES = {"gate_up": "w13_", "down": "w2_"}
DUMMY_SCALE = 2.0**-9  # for weights that are not loaded: the least that E4M3 holds

_ENDINGS = {"": "weight", "_scale": "weight_scale", "_global_scale": "weight_scale_2"}


class Weights:
    """Where one layer's tensors are, and all else that makes them `Experts`.

    `schemes` are gate_up's and down's. `bias` is the ending of the biases, if there are any.
    """

    stand_in: moe.Experts  # on the meta device

    def __init__(
        self,
        layer: Any,
        schemes: tuple[Scheme, Scheme],
        dtype: torch.dtype,
        bias: str | None,
        **options: Unpack[ExpertOptions],
    ) -> None:
        self._layer: Any = weakref.proxy(layer)
        self._schemes, self._dtype, self._bias, self._options = schemes, dtype, bias, options
        self._names: list[str] = []

    @property
    def scheme(self) -> Scheme:
        """As it is served."""
        return self._schemes[1]._replace(fp8_activations=self.stand_in.fp8_activations)

    def experts(self) -> moe.Experts:
        tensors = {name: getattr(self._layer, name) for name in self._names}
        return molded(_rebuilt, self.stand_in.flat.text, tensors)  # type: ignore[no-any-return]

    def _rehearse(self, holder: nn.Module, places: Tensor | None = None) -> None:
        """On parameters of the meta device. It raises if they cannot be handed over."""
        self.stand_in = self._read(holder, None if places is None else places.to("meta"))

    def _make_room(self) -> None:
        """Puts codes, scales and zero points in the memory that they will be repacked into.

        Otherwise each would leave a hole that the larger result cannot use, and the allocator of
        vLLM's sleep mode gives nothing back before the whole model is loaded.
        """
        for prepared, names in self._repacked():
            parts = [getattr(self._layer, name) for name in names]
            room = torch.zeros(prepared.data.nbytes, dtype=torch.uint8, device=parts[0].device)
            for parameter in parts:
                if (size := parameter.nbytes) <= len(room):
                    part, room = room[:size], room[size:]
                    parameter.data = part.view(parameter.dtype).view(parameter.shape)

    def _convert(self, places: Tensor | None = None) -> dict[str, Tensor]:
        """Gives what must become the parameters, always with the same names and shapes."""
        layer, kept = self._layer, {}
        flat = self._read(layer, places).flat
        for _, names in list(self._repacked()):
            for name in names:
                delattr(layer, name)
        for ours, tensor in zip(flat.names, flat.tensors, strict=True):
            name = self._name_of(ours)
            kept[f"{name}_inv" if hasattr(layer, f"{name}_inv") else name] = tensor
        self._names = list(kept)
        kept.pop("expert_map", None)
        return kept

    def _sides(self, holder: nn.Module) -> Iterator[Stacked]:
        interleaved = self._options["layout"] == "interleaved", False
        for prefix, scheme, order in zip(SIDES.values(), self._schemes, interleaved, strict=True):
            named = holder.named_parameters(recurse=False)
            own = {n.removeprefix(prefix): p.data for n, p in named if n.startswith(prefix)}
            yield Stacked(scheme, own, f"{self._layer.layer_name}.{prefix}", order)

    def _input_scales(self) -> list[Tensor]:
        sides = self._sides(self._layer)
        return [s.tensors[name] for s in sides if (name := s.name(s.scheme.input_scale))]

    def _read(self, holder: nn.Module, places: Tensor | None) -> moe.Experts:
        options, projections, biases = self._options.copy(), [], []
        orders = options["layout"] if options["activation"].gated else None, None
        for side, order in zip(self._sides(holder), orders, strict=True):
            weights: Any = side.weights(self._dtype)
            if isinstance(weights, moe.Quantized) and FORMATS[weights.format].packed:
                weights = _repacked_in_place(moe.prepare(weights, order), weights.data)
            projections.append(weights)
            biases.append(self._bias and side.tensors[self._bias])
        options["gate_up_bias"], options["down_bias"] = biases  # type: ignore[typeddict-item]
        options["expert_map"] = places
        if self._schemes[0].fp8_activations:
            options["fp8_activations"] = all(map(takes_fp8_activations, projections))
        return moe.Experts(*projections, dtype=self._dtype, **options)

    def _repacked(self) -> Iterator[tuple[moe.Prepared, list[str]]]:
        """Each with the parameters that it does away with. Symmetric GPTQ has `qzeros` too."""
        for (ours, prefix), side in zip(SIDES.items(), self._sides(self._layer), strict=True):
            if isinstance(prepared := getattr(self.stand_in, ours), moe.Prepared):
                scheme = side.scheme
                names = map(side.name, (scheme.data, scheme.scale, scheme.zero_point or "qzeros"))
                yield prepared, [prefix + name for name in names if name]

    def _name_of(self, ours: str) -> str:
        endings = _ENDINGS | {"_input_scale": "input_scale", "_bias": self._bias}
        names = {a + b: f"{c}{d}" for a, c in SIDES.items() for b, d in endings.items()}
        return names.get(ours, ours)


def stored_scales(layer: nn.Module) -> list[nn.Parameter]:
    """Those that may have a sign."""
    named = layer.named_parameters(recurse=False)
    own = [(name, p) for name, p in named if name.startswith(tuple(SIDES.values()))]
    return [p for name, p in own if "scale" in name and p.is_floating_point()]


def _rebuilt(text: str, tensors: Named) -> Any:
    return rebuild(text, iter(tensors.values()))


def _repacked_in_place(prepared: moe.Prepared, codes: Tensor) -> moe.Prepared:
    """Unless the codes have lost the room that was made for them, as in vLLM's reload."""
    storage = codes.untyped_storage()
    if codes.is_meta or storage.nbytes() != prepared.data.nbytes:
        return prepared
    room = prepared.data.new_empty(0).set_(storage).view(prepared.data.shape)
    return replace(prepared, data=room.copy_(prepared.data))
