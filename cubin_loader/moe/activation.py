"""The function between an expert's two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.records import record

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "capped_silu", "situ"]

_TANH = 2 * math.sqrt(2 / math.pi)
_STEP = 1e30
_NO_CAP = 2.0**32  # tanh(x / this) * this is x

# The kernels compute these functions as x * sigmoid(x * P(x * x)). These are P's coefficients.
POLYNOMIALS: dict[Function, tuple[float, ...]] = {
    "silu": (1, 0, 0, 0, 0),
    "gelu_tanh": (_TANH, _TANH * 0.044715, 0, 0, 0),
    # A minimax fit to x * Phi(x), within 4e-6 of it everywhere.
    "gelu": (1.59565627, 0.072937582, -2.49723327e-4, -6.1162002e-5, 2.23816377e-6),
    "relu": (_STEP, 0, 0, 0, 0),
    "relu2": (_STEP, 0, 0, 0, 0),  # and multiply by x once more
}

# For the gated forms. With an alpha, GeGLU's gate is g * Phi(alpha * g).
_CONSTANTS_OF = {"silu": ("alpha", "beta", "limit"), "gelu": ("alpha",), "gelu_tanh": ("alpha",)}
# These are always gated, and their constants are numbers above 0.
_CAPS_OF = {"capped_silu": ("limit",), "situ": ("alpha", "beta")}


@record
@dataclass(frozen=True, eq=False)
class Activation:
    """`function(gate) * up` if gated, and else `function(up)`. Make one with a class method."""

    function: Function
    _: KW_ONLY
    gated: bool
    alpha: float | Tensor = 1.0
    beta: float | Tensor = 0.0
    limit: float | Tensor = math.inf

    def __post_init__(self) -> None:
        arguments.check_choice("function", self.function, get_args(Function))
        arguments.check_choice("gated", self.gated, (True, False))
        for name, value in self.constants().items():
            if isinstance(value, Tensor):
                arguments.check_tensor(name, value, [torch.float32], ["local experts"])
            else:
                arguments.check_number(name, value)
        if not isinstance(self.limit, Tensor) and self.limit <= 0:
            raise ValueError(f"limit must be above 0, not {self.limit}")
        for name in (caps := _CAPS_OF.get(self.function, ())):
            if not self.gated:
                raise ValueError(f"{self.function} has only a gated form")
            if isinstance(cap := getattr(self, name), Tensor) or cap <= 0:
                raise ValueError(f"{name} of {self.function} must be a number above 0, not {cap}")
        allowed = _CONSTANTS_OF.get(self.function, caps) if self.gated else ()
        if any(name not in allowed for name in self._changed):
            raise ValueError(
                f"{self.function} takes only {' and '.join(caps)}"
                if caps
                else "beta and limit belong to SwiGLU alone, and alpha to it and GeGLU"
            )
        if self.gated and self.function == "relu2":
            raise ValueError("relu2 has no gated form")

    @classmethod
    def swiglu(
        cls,
        *,
        alpha: float | Tensor = 1.0,
        beta: float | Tensor = 0.0,
        limit: float | Tensor = math.inf,
    ) -> Self:
        """g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta), with g = min(gate, limit).

        Each constant is a number, or an fp32 tensor with one for each local expert. gpt-oss has
        1.702, 1 and 7.
        """
        return cls("silu", gated=True, alpha=alpha, beta=beta, limit=limit)

    @classmethod
    def capped_swiglu(cls, limit: float) -> Self:
        """min(silu(gate), limit) * clamp(up, -limit, limit), as in Step's last layers."""
        return cls("capped_silu", gated=True, limit=limit)

    @classmethod
    def situ(cls, *, alpha: float, beta: float = math.inf) -> Self:
        """alpha * tanh(gate / alpha) * sigmoid(gate) * beta * tanh(up / beta).

        Kimi K3 has 4 and 25. An infinite one caps nothing.
        """
        return cls("situ", gated=True, alpha=alpha, beta=beta)

    @classmethod
    def geglu(cls, *, tanh: bool = False) -> Self:
        return cls("gelu_tanh" if tanh else "gelu", gated=True)

    @classmethod
    def ungated(cls, function: Function) -> Self:
        """The first weight then has one row for each channel. `relu2` is ReLU squared."""
        return cls(function, gated=False)

    def constants(self) -> dict[str, float | Tensor]:
        return {"alpha": self.alpha, "beta": self.beta, "limit": self.limit}

    @property
    def _changed(self) -> list[str]:
        """The constants that are not at their defaults."""
        pairs = zip(self.constants().items(), (1.0, 0.0, math.inf), strict=True)
        return [name for (name, v), plain in pairs if isinstance(v, Tensor) or v != plain]

    def for_kernels(self) -> tuple[dict[Any, object], dict[str, Tensor]]:
        """The kernels' `Activation`, and the fields of their `Tensors` that overrule it."""
        if self.function == "situ":
            alpha, beta = (min(float(cap), _NO_CAP) for cap in (self.alpha, self.beta))
            slopes = {"alpha": 1 / alpha, "beta": 1 / beta}
            return {"situ": True, "p0": alpha * beta, **slopes, ...: 0}, {}
        constants, capped = self.constants(), self.function == "capped_silu"
        polynomial = POLYNOMIALS["silu" if capped else self.function]
        tensors = {name: value for name, value in constants.items() if isinstance(value, Tensor)}
        fields: dict[Any, object] = {
            "plain_swiglu": self.gated and self.function == "silu" and not self._changed,
            "squared": self.function == "relu2",
            **constants | dict.fromkeys(tensors, 0.0),
            **{f"p{power}": value for power, value in enumerate(polynomial)},
            ...: 0,
        }
        if capped and self.limit < math.inf:
            fields["gate_headroom"] = _headroom(float(self.limit))
        return fields, {f"{name}s": tensor for name, tensor in tensors.items()}


def _headroom(limit: float) -> float:
    """The d for which silu(limit + d) is the limit. To cap the gate there is to cap its SiLU."""
    d = 0.0
    for _ in range(30):  # each step cuts the error to under 1/e of itself
        d = limit * math.exp(-limit - d)
    return d
