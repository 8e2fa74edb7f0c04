"""From experts with foreign weights to the same in our own terms."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from cubin_loader.moe.experts import ExpertOptions, Experts
from cubin_loader.moe.formats.foreign import Foreign


def real_terms(experts: Experts) -> dict[str, Any]:
    """Their activation and their biases, as they would be beside the dequantized weights."""
    terms: dict[str, Any] = {"activation": experts.activation}
    for side in ("gate_up", "down"):
        weights, bias = getattr(experts, side), getattr(experts, f"{side}_bias")
        if bias is not None and isinstance(weights, Foreign):
            bias = weights.in_order(bias) * (1 if weights.unit is None else weights.unit[:, None])
        terms[f"{side}_bias"] = bias
    if isinstance(first := experts.gate_up, Foreign):
        unit = 1 if first.unit is None else first.unit
        constants = {
            name: value * (1 if name == "alpha" else unit)
            for name, value in experts.activation.constants().items()
            if isinstance(value, Tensor)
        }
        terms["activation"] = replace(experts.activation, **constants)  # type: ignore[arg-type]
    return terms


def converted(experts: Experts) -> Experts:
    """Foreign weights are copied into our own layout. Other experts are returned as they are."""
    first, second = experts.gate_up, experts.down
    if not (isinstance(first, Foreign) and isinstance(second, Foreign)):
        return experts
    options = {name: getattr(experts, name) for name in ExpertOptions.__annotations__}
    options |= real_terms(experts)
    gate_up, down = first.converted(), second.converted()
    if isinstance(gate_up, Tensor) or isinstance(down, Tensor):
        return Experts(gate_up, down, **options)
    return Experts.quantized(gate_up, down, dtype=experts.sizes.dtype, **options)
