"""Loads the experts of ModelOpt's gpt-oss exports, whose names vLLM's own loader does not know.

Each tensor holds all experts, transposed, and a scalar may serve them all.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from cubin_loader.integrations.vllm.method import Method

Stream = Iterable[tuple[str, Tensor]]

_NAME = re.compile(r"(.+)\.(gate_up|down)_proj(?:_(\w+))?")
_SIDES = {"gate_up": ("w13", ("w1", "w3")), "down": ("w2", ("w2",))}


def teach(model: Any, layers: Sequence[Any]) -> None:
    found = {
        layer.layer_name: layer
        for layer in layers
        if type(layer).__name__ == "GptOssRoutedExperts"
        and isinstance(layer.quant_method, Method)
        and type(layer.quant_method).__name__.startswith("ModelOpt")
    }
    if found:
        model.load_weights = partial(_load_weights, model.load_weights, found)


def _load_weights(
    original: Callable[[Stream], Any], layers: dict[str, Any], weights: Stream
) -> Any:
    loaded = set()

    def others() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if (parts := _NAME.fullmatch(name)) and parts[1] in layers:
                own = _load(layers[parts[1]], parts[2], parts[3] or "weight", tensor)
                loaded.add(f"{parts[1]}.routed_experts.{own}")
            else:
                yield name, tensor

    return original(others()) | loaded


def _load(layer: Any, projection: str, ending: str, tensor: Tensor) -> str:
    """Through the parameter's loader, which cuts it for this rank, and which a reload wraps."""
    (side, halves), config = _SIDES[projection], layer.moe_config
    name, whole = f"{side}_{ending}", tensor.ndim < 2
    for expert, part in enumerate(tensor.expand(config.num_experts) if whole else tensor):
        for shard in halves if whole else (f"gpt_oss_{side}",):
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, part, name, shard, expert)
    return name
