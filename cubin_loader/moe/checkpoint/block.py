"""Reads one layer's MoE block: the router, the experts, and what surrounds them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.checkpoint import scales
from cubin_loader.moe.checkpoint.architectures.rules import activation_of, routing_of
from cubin_loader.moe.checkpoint.experts import StoredExperts, Target
from cubin_loader.moe.checkpoint.files import CheckpointError, no_kernel
from cubin_loader.moe.checkpoint.folder import Checkpoint
from cubin_loader.moe.checkpoint.loaded import (
    Latent,
    LoadedLayer,
    Projection,
    SharedExpert,
    Surroundings,
)
from cubin_loader.moe.checkpoint.matrices import Matrix, Reader
from cubin_loader.moe.routing.rule import Routing

T = TypeVar("T")

_SHARED_SIZES = (
    "n_shared_experts",
    "num_shared_experts",
    "shared_expert_intermediate_size",
    "share_expert_dim",
    "moe_num_shared_experts",
)
_WEIGHTS = ("weight", "qweight")  # how the names of a linear layer's codes start
# Writers store these, and the result needs them in some schemes or in none.
_SPARE = ("g_idx", "qzeros", "weight_shape", "_zero_point", "input_scale", "input_global_scale")


class Block:
    def __init__(self, checkpoint: Checkpoint, layer: int, target: Target) -> None:
        self._checkpoint, self._target = checkpoint, target
        self._config = config = checkpoint.config.of_layer(layer)
        self._model, self._tensors = config.architecture, checkpoint.tensors
        self._prefix, name = checkpoint.block(layer)
        count, self._hidden = config.size("experts"), config.size("hidden")
        self._identities = config.get(self._model.identity_experts, int)
        self._choices = count + self._identities
        width = config.size("latent") if config.has("latent") else self._hidden
        self.unread: list[str] = []  # after `read`, the block's tensors that had no part in it
        self.routed = StoredExperts(
            checkpoint, f"{self._prefix}.{name}", count, width, activation_of(config)
        )

    def read(self) -> LoadedLayer:
        config, model, rank = self._config, self._model, self._target.rank
        self._tensors.seen.clear()
        routing = self._routing()
        router = next(filter(self._is_linear, model.router), model.router[0])
        bias, ranks = self._find([f"{router}.bias"]), f"{router}.bias" in model.selection_bias
        has_bias = model.biased or (bias in self._tensors.names and not ranks)
        experts = self.routed.read(config.size("intermediate"), self._target)
        if self._identities:  # one rank has them, so that the ranks' sum has them once
            own = 0 if rank.ep_rank or rank.tp_rank else self._identities
            experts = replace(experts, total_experts=self._choices, identity_experts=own)
        weight, epsilon = self._scorer(router, self._choices), None
        if model.router_norm:
            gain = self._floats(self._find([model.router_norm]), self._hidden)
            weight = weight.float() * gain.float() * self._hidden**-0.5
            epsilon = config.get("rms_norm_eps", float)
        loaded = LoadedLayer(
            experts, routing, weight, self._floats(bias, self._choices) if has_bias else None
        )
        loaded = loaded.within(Surroundings(_tried(self._shared), _tried(self._latent), epsilon))
        self.unread = self._unread()
        return loaded

    def _unread(self) -> list[str]:
        """Named from the block, with `#` for an expert's number."""
        model, start, modules = self._model, f"{self._prefix}.", [self._prefix]
        if self._prefix.rpartition(".")[2].isdigit():  # the layer itself, with its attention
            names = (*model.experts, *model.router, *model.shared)
            modules = [start + name.partition(".")[0] for name in names]
        there = {name for module in modules for name in self._checkpoint.inside(module)}
        stored, seen = (
            {re.sub(r"\.\d+\.", ".#.", name.removeprefix(start)) for name in names}
            for names in (there, self._tensors.seen)
        )
        unread = stored - seen - set(model.selection_bias)
        # The other ranks leave down's bias to the first.
        spare = (*_SPARE, "bias") if self._target.rank.tp_rank else _SPARE
        return sorted(name for name in unread if not name.endswith(spare))

    def _routing(self) -> Routing:
        config, model, tensors = self._config, self._model, {}
        if model.table and (name := self._find([model.table])) in self._tensors.names:
            tensors["table"] = self._table(name)
        elif config.get(model.selection_bias_if, bool) and model.selection_bias:
            tensors["bias"] = self._floats(self._find(model.selection_bias), self._choices)
        if model.expert_scale:
            scale = self._floats(name := self._find([model.expert_scale]), self._choices)
            if not scale.is_meta:
                scales.check_values(name, scale, signed=True)
            tensors["expert_scale"] = scale
        try:
            routing = routing_of(config, **tensors)
            routing.check_logits(torch.empty(0, self._choices, device=self._target.device))
        except ValueError as error:
            raise CheckpointError(
                f"the kernels cannot route as config.json says: {error}"
            ) from None
        return routing

    def _table(self, name: str) -> Tensor:
        shape = [*self._tensors.shape(name)[:1], self._config.size("top_k")]
        self._tensors.check_shape(name, shape)
        if (device := self._target.device).type == "meta":
            return torch.empty(shape, dtype=torch.int32, device=device)
        table = self._tensors.read(name)
        if table.is_floating_point() or ((table < 0) | (table >= self._choices)).any():
            raise CheckpointError(
                f"{name} has an entry that is none of the {self._choices} experts"
            )
        return table.to(device, torch.int32, copy=True)

    def _shared(self) -> SharedExpert | None:
        modules = [f"{self._prefix}.{name}" for name in self._model.shared]
        module = next((name for name in modules if self._checkpoint.has(f"{name}.")), None)
        if module is None:
            for key in filter(self._config.has, _SHARED_SIZES):
                if self._config.get(key, int):
                    raise CheckpointError(f"config.json has {key}, and {self._prefix} has none")
            return None
        activation = activation_of(self._config, shared=True)
        stored = StoredExperts(self._checkpoint, module, None, self._hidden, activation)
        name = self._model.shared_gate
        gate = self._scorer(name, 1) if name else None
        if self._model.averaged:  # the sigmoid of 0 is a half
            _, dtype, device, _ = self._target
            gate = torch.zeros(1, self._hidden, dtype=dtype, device=device)
        if not (width := stored.intermediate()):  # transformers saves empty tensors for none
            self._tensors.seen.update(self._checkpoint.inside(module))
            return None
        return SharedExpert(stored.read(width, self._target), gate)

    def _latent(self) -> Latent | None:
        if not self._config.has("latent"):
            return None
        if not self._model.latent:
            raise CheckpointError("the experts are latent, and the architecture has no `latent`")
        (down, up), sizes = self._model.latent, (self.routed.hidden, self._hidden)
        norm = self._model.latent_norm and self._find([f"{self._model.latent_norm}.weight"])
        gain = self._floats(norm, sizes[0]) if norm and norm in self._tensors.names else None
        return Latent(self._projection(down, *sizes), self._projection(up, *sizes[::-1]), gain)

    def _projection(self, name: str, n: int, k: int) -> Projection:
        module, (_, dtype, device, _) = f"{self._prefix}.{name}", self._target
        matrix = Matrix(module, None, n, k, range(n), range(k))
        reader = Reader(self._tensors, [[matrix]], (n, k), dtype)
        weight = reader.weights(self._checkpoint.scheme(module), device)
        bias = reader.bias(device, required=False)
        return Projection(
            weight[0] if isinstance(weight, Tensor) else weight, None if bias is None else bias[0]
        )

    def _is_linear(self, name: str) -> bool:
        return any(self._checkpoint.has(f"{self._prefix}.{name}.{end}") for end in _WEIGHTS)

    def _scorer(self, name: str, n: int) -> Tensor:
        """A router's weight or a gate's. It is small, so if it is quantized it becomes fp32."""
        plain, tensors = self._find([f"{name}.weight"]), self._tensors
        floats = plain in tensors.names and tensors.dtype(plain) in arguments.FLOATS
        if floats or not self._is_linear(name):
            return self._floats(plain, n, self._hidden)
        weight = self._projection(name, n, self._hidden).weight
        return weight if isinstance(weight, Tensor) else weight.dequantize(0)

    def _find(self, names: Sequence[str]) -> str:
        """The first that is there, or else the one for an error to name."""
        whole = [f"{self._prefix}.{name}" for name in names]
        return next((name for name in whole if name in self._tensors.names), whole[0])

    def _floats(self, name: str, *shape: int) -> Tensor:
        if (dtype := self._tensors.dtype(name)) not in arguments.FLOATS:
            raise no_kernel(f"{name} is {dtype}", "any but floats there")
        if self._tensors.shape(name) != [1, *shape]:
            self._tensors.check_shape(name, shape)
        if (device := self._target.device).type == "meta":
            return torch.empty(shape, dtype=dtype, device=device)
        return self._tensors.read(name).view(shape).to(device, copy=True)


def unread_warning(names: Iterable[str]) -> str:
    return (
        f"the architecture has no use for the block's {', '.join(names)}. "
        "If the model uses these, the result will differ from its own"
    )


def _tried(read: Callable[[], T]) -> T | CheckpointError:
    try:
        return read()
    except CheckpointError as error:
        return CheckpointError(*error.args)  # with no traceback to keep tensors alive
