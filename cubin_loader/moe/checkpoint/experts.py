"""Finds how a set of experts is stored, and reads one rank's part of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.checkpoint.files import CheckpointError, no_kernel
from cubin_loader.moe.checkpoint.folder import Checkpoint
from cubin_loader.moe.checkpoint.matrices import Matrix, Reader
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.checkpoint.shares import Rank, size_step
from cubin_loader.moe.experts import ExpertOptions, Experts, takes_fp8_activations
from cubin_loader.moe.formats.packing import Layout, Prepared, prepare
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.formats.weights import Quantized

# The names of gate, up and down; or of gate_up and down.
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("input_linear", "output_linear"),
    ("fc1", "fc2"),
    ("linear_gate", "up_proj", "down_proj"),  # as transformers saves HY-V4's shared expert
)


class Target(NamedTuple):
    rank: Rank
    dtype: torch.dtype
    device: torch.device
    advance: Callable[[float], object] = lambda part: None  # by this part of a layer


@dataclass
class StoredExperts:
    """The routed experts in `module`, or with no `count`, the one that `module` is."""

    checkpoint: Checkpoint
    module: str
    count: int | None
    hidden: int
    activation: Activation

    def __post_init__(self) -> None:
        has, model = self.checkpoint.has, self.checkpoint.config.architecture
        module = self.module.removesuffix(".input_linear")  # which is a projection itself
        self._each = has(f"{module}.0.")
        first, stem = (f"{module}.0", f"{module}.#") if self._each else (module, module)
        names = model.projections or max(
            _PROJECTIONS, key=lambda names: sum(has(f"{first}.{name}") for name in names)
        )
        *self._gate_up, self._down = (f"{stem}.{name}" for name in names)
        if len(names) == 3 and not self.activation.gated:
            gate = self._gate_up.pop(0).replace("#", "0")
            if has(f"{gate}."):
                raise no_kernel(f"{gate} is a gate", f"gated {self.activation.function}")
        self._fused = self.activation.gated and len(self._gate_up) == 1
        self._layout: Layout = "interleaved" if model.interleaved and self._fused else "gate_first"

    def schemes(self, own: range) -> tuple[Scheme, Scheme]:
        """Of gate_up and of down."""
        first, second = self._scheme(self._gate_up, own), self._scheme([self._down], own)
        if first.format != second.format and not (_packed(first) and _packed(second)):
            raise no_kernel(f"{self.module} has both {first} and {second}", "that mix")
        return first, second

    def intermediate(self) -> int:
        """Of a shared expert, whose key in config.json no two architectures agree on."""
        scheme, tensors = self.schemes(range(1))[0], self.checkpoint.tensors
        name = tensors.find(self._gate_up[0].replace("#", "0"), scheme.data)
        shape = tensors.shape(name) or [0]
        rows = shape[-1 if scheme.transposed else 0] * scheme.element[0]
        return rows // (2 if self._fused else 1)

    def read(self, size: int, target: Target) -> Experts:
        rank, dtype, device, advance = target
        own = rank.experts(self.count) if self.count else range(1)
        schemes, tensors, hidden = self.schemes(own), self.checkpoint.tensors, self.hidden
        if hidden % (step := size_step(schemes[0])):
            raise no_kernel(f"the hidden size is {hidden}", f"{schemes[0]} but in steps of {step}")
        (channels, width), flip = rank.share(size, schemes), self._transposed(size, schemes)
        n, height = size * (2 if self._fused else 1), width
        rows = [(module, channels) for module in self._gate_up]
        if self._layout == "interleaved":
            rows = [(self._gate_up[0], range(2 * channels.start, 2 * channels.stop))]
            height = 2 * width
        elif self._fused:
            rows.append((self._gate_up[0], range(channels.start + size, channels.stop + size)))
        firsts = [
            [self._matrix(m, e, n, hidden)._replace(rows=r, transposed=flip) for m, r in rows]
            for e in own
        ]
        seconds = [
            [self._matrix(self._down, e, hidden, size)._replace(columns=channels, transposed=flip)]
            for e in own
        ]
        first = Reader(tensors, firsts, (height, hidden), dtype)
        second = Reader(tensors, seconds, (hidden, width), dtype)
        biased = self.checkpoint.config.architecture.biased
        options = ExpertOptions(
            activation=self.activation,
            layout=self._layout,
            expert_offset=own.start,
            total_experts=self.count,
            gate_up_bias=first.bias(device, required=biased),
            # One rank has it, so that the ranks' sum has it once.
            down_bias=None if rank.tp_rank else second.bias(device, required=biased),
        )
        layout = self._layout if self.activation.gated else None
        tick = partial(advance, 0.5 / len(own) if self.count else 0)
        gate_up = _weights(first, schemes[0], layout, device, tick)
        down = _weights(second, schemes[1], None, device, tick)
        if isinstance(gate_up, Tensor) or isinstance(down, Tensor):
            return Experts(gate_up, down, **options)
        options["fp8_activations"] = all(
            scheme.fp8_activations and takes_fp8_activations(weights)
            for scheme, weights in zip(schemes, (gate_up, down), strict=True)
        )
        return Experts.quantized(gate_up, down, dtype=dtype, **options)

    def _matrix(self, module: str, expert: int, n: int, k: int) -> Matrix:
        stacked = (expert, self.count) if self.count and not self._each else None
        return Matrix(module.replace("#", str(expert)), stacked, n, k, range(n), range(k))

    def _scheme(self, modules: list[str], own: range) -> Scheme:
        experts = own if self._each else own[:1]
        names = [module.replace("#", str(expert)) for expert in experts for module in modules]
        found = {self.checkpoint.scheme(name): name for name in names}
        if len(found) > 1:
            listed = " and ".join(f"{name} is {scheme}" for scheme, name in found.items())
            raise CheckpointError(f"{listed}; one GEMM reads them, so they need one scheme")
        return next(iter(found))

    def _transposed(self, size: int, schemes: tuple[Scheme, Scheme]) -> bool:
        """Fused tensors may be [experts, k, n]. Either can be square, but never both."""
        if not self._fused or self._each or not self.count:
            return False
        tensors = self.checkpoint.tensors
        first, second = (
            tensors.shape(tensors.find(module, scheme.data))
            for module, scheme in zip((self._gate_up[0], self._down), schemes, strict=True)
        )
        return (first[2:], second[2:]) == ([2 * size], [self.hidden])


def _packed(scheme: Scheme) -> bool:
    return scheme.format is not None and FORMATS[scheme.format].packed


def _weights(
    reader: Reader,
    scheme: Scheme,
    layout: Layout | None,
    device: torch.device,
    advance: Callable[[], object],
) -> Tensor | Quantized | Prepared:
    """Weights that are repacked wait in the host's memory, one projection at a time."""
    staged = _packed(scheme) and device.type != "meta"
    weights = reader.weights(scheme, torch.device("cpu") if staged else device, advance)
    if isinstance(weights, Tensor) or not _packed(scheme):
        return weights
    return prepare(weights, layout, device=device)
