"""What loading a layer gives."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from cubin_loader.moe.checkpoint.files import CheckpointError
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.layer import Layer
from cubin_loader.moe.routing.product import in_fp32
from cubin_loader.moe.routing.rule import Routing


class SharedExpert(NamedTuple):
    """All shared experts, as one wide one: `fused_experts(x, *shared.route(x), shared.experts)`."""

    experts: Experts
    gate: Tensor | None  # [1, hidden]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every token's id and weight."""
        ids = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
        if self.gate is None:
            return ids, torch.ones_like(ids, dtype=torch.float32)
        return ids, in_fp32(x, self.gate).sigmoid()


class Projection(NamedTuple):
    """A whole linear layer, as it is stored: [n, k], or quantized as one expert."""

    weight: Tensor | Quantized
    bias: Tensor | None


class Latent(NamedTuple):
    """The routed experts read what `down` gives, and their sum goes through `up`."""

    down: Projection
    up: Projection
    norm: Tensor | None  # the gain of an RMS norm between the sum and `up`


class Surroundings(NamedTuple):
    """A part that cannot be loaded is an error only for those who ask for it."""

    shared: SharedExpert | CheckpointError | None = None
    latent: Latent | CheckpointError | None = None
    router_epsilon: float | None = None  # of an RMS norm before the router


class _Fields(NamedTuple):
    experts: Experts
    routing: Routing
    router_weight: Tensor
    router_bias: Tensor | None


class LoadedLayer(_Fields):
    """A tuple of the routed experts and their router. The rest of the block is in attributes."""

    _surroundings = Surroundings()

    def within(self, surroundings: Surroundings) -> Self:
        made = type(self)(*self)
        made._surroundings = surroundings
        return made

    def _replace(self, **changes: Any) -> Self:
        return super()._replace(**changes).within(self._surroundings)

    @property
    def shared(self) -> SharedExpert | None:
        """Cut for this tensor-parallel rank. Every expert-parallel rank has a copy."""
        if isinstance(shared := self._surroundings.shared, CheckpointError):
            raise CheckpointError(*shared.args)
        return shared

    @property
    def latent(self) -> Latent | None:
        if isinstance(latent := self._surroundings.latent, CheckpointError):
            raise CheckpointError(*latent.args)
        return latent

    def logits(self, x: Tensor) -> Tensor:
        """The router's, in fp32, with any norm before it."""
        x, bias = x.float(), self.router_bias
        if (epsilon := self._surroundings.router_epsilon) is not None:
            x = functional.rms_norm(x, x.shape[-1:], eps=epsilon)
        logits = in_fp32(x, self.router_weight)
        return logits if bias is None else logits + bias

    def as_layer(self) -> Layer:
        """A module of the routed experts, in the same memory."""
        return Layer(self.experts, self.routing)
