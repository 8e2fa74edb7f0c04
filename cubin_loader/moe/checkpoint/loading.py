"""Loads one MoE layer from a Hugging Face safetensors folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import DTYPES
from cubin_loader.moe.checkpoint import families
from cubin_loader.moe.checkpoint.files import CheckpointError, Tensors, read_json, setting
from cubin_loader.moe.checkpoint.matrices import Matrix, read_projection
from cubin_loader.moe.checkpoint.schemes import Scheme, scheme_of
from cubin_loader.moe.experts import ExpertOptions, Experts
from cubin_loader.moe.formats.packing import Layout, Prepared, prepare
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.layer import Layer
from cubin_loader.moe.routing.rule import Routing

_BLOCK = r"((?:.+\.)?(?:language_)?model\.layers\.%d\.\w+)\.(?:experts|input_linear)\..+"
_ROUTERS = ("gate", "router", "router.layer")


class LoadedLayer(NamedTuple):
    """The logits are `linear(x, router_weight, router_bias)`. Shared experts are not loaded."""

    experts: Experts
    routing: Routing
    router_weight: Tensor
    router_bias: Tensor | None

    def as_layer(self) -> Layer:
        """A module of the same memory."""
        return Layer(self.experts, self.routing)


def load_experts(
    checkpoint: str | os.PathLike[str],
    layer: int,
    *,
    ep_rank: int = 0,
    ep_size: int = 1,
    tp_rank: int = 0,
    tp_size: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cuda",
) -> LoadedLayer:
    """Reads what one expert-parallel and tensor-parallel rank needs. The ranks' outputs sum up."""
    arguments.check_count("layer", layer, 0, 1 << 20)
    arguments.check_choice("dtype", dtype, DTYPES)
    block = _Block(Path(checkpoint).expanduser(), layer)
    arguments.check_count("ep_size", ep_size, 1, block.count)
    arguments.check_count("ep_rank", ep_rank, 0, ep_size - 1)
    arguments.check_count("tp_size", tp_size, 1, block.intermediate)
    arguments.check_count("tp_rank", tp_rank, 0, tp_size - 1)
    share, left = divmod(block.intermediate, tp_size)
    if left:
        raise ValueError(f"tp_size={tp_size} does not divide the {block.intermediate} channels")
    own = range(block.count * ep_rank // ep_size, block.count * (ep_rank + 1) // ep_size)
    experts = block.experts(own, range(share * tp_rank, share * (tp_rank + 1)), dtype, device)
    return LoadedLayer(experts, *block.router(device))


class _Block:
    """The tensors of one layer's MoE block, however its family names them."""

    def __init__(self, folder: Path, layer: int) -> None:
        whole = read_json(folder / "config.json")
        self._config = config = whole.get("text_config") or whole
        self._quantization = config.get("quantization_config") or whole.get("quantization_config")
        if not self._quantization and (path := folder / "hf_quant_config.json").exists():
            self._quantization = read_json(path).get("quantization")
        self._family, self._tensors = families.family_of(config), Tensors(folder)
        self.count = setting(config, "num_local_experts", "num_experts", "n_routed_experts")
        self.intermediate = setting(config, "moe_intermediate_size", "intermediate_size")
        self._hidden = setting(config, "hidden_size")
        found = filter(None, map(re.compile(_BLOCK % layer).fullmatch, self._tensors.names))
        if len(prefixes := {match[1] for match in found}) != 1:
            raise CheckpointError(
                f"{folder} has {len(prefixes)} blocks of experts for layer {layer}; "
                "it may be a dense layer, or past the last"
            )
        self._prefix = prefixes.pop()
        self._inside = [name for name in self._tensors.names if name.startswith(f"{self._prefix}.")]

    def router(self, device: torch.device | str) -> tuple[Routing, Tensor, Tensor | None]:
        stems = (f"{self._prefix}.{name}" for name in _ROUTERS)
        stem = next((s for s in stems if f"{s}.weight" in self._inside), f"{self._prefix}.gate")

        def read(ending: str, *shape: int) -> Tensor:
            tensor = self._tensors.read(f"{stem}.{ending}", [self.count, *shape])
            if tensor.dtype not in arguments.FLOATS:
                raise CheckpointError(f"{stem}.{ending} is quantized; leave the router out of that")
            return tensor.to(device)

        routing = families.routing_of(self._config, lambda: read("e_score_correction_bias"))
        return (
            routing,
            read("weight", self._hidden),
            read("bias") if self._family == "gpt_oss" else None,
        )

    def experts(
        self, own: range, channels: range, dtype: torch.dtype, device: torch.device | str
    ) -> Experts:
        layout: Layout = "interleaved" if self._family == "gpt_oss" else "gate_first"
        options = ExpertOptions(
            activation=families.activation_of(self._config),
            layout=layout,
            expert_offset=own.start,
            total_experts=self.count,
        )
        matrices = [self._matrices(expert, channels) for expert in own]
        gate_up = self._projection([m[:-1] for m in matrices], layout, dtype, device)
        down = self._projection([m[-1:] for m in matrices], None, dtype, device)
        if self._family == "gpt_oss":
            first, second = matrices[0]
            options["gate_up_bias"] = self._bias(first, own).to(device)
            if channels.start == 0:  # so that the ranks' sum has it once
                options["down_bias"] = self._bias(second, own).to(device)
        if isinstance(gate_up, Tensor) or isinstance(down, Tensor):
            return Experts(gate_up, down, **options)
        return Experts.quantized(gate_up, down, dtype=dtype, **options)

    def _matrices(self, expert: int, channels: range) -> list[Matrix]:
        """Those that make up gate_up, and then down."""
        size, hidden, prefix = self.intermediate, self._hidden, self._prefix
        all_hidden, index = range(hidden), (expert, self.count)
        if self._has("experts.0."):
            names = ("w1", "w3", "w2") if self._has("experts.0.w1.") else _PER_EXPERT
            gate, up, down = (_dotted(f"{prefix}.experts.{expert}.{name}") for name in names)
            first = Matrix(gate, None, size, hidden, channels, all_hidden)
            return [
                first,
                first._replace(name=up),
                Matrix(down, None, hidden, size, all_hidden, channels),
            ]
        if self._has("input_linear."):
            gate_up, down = (_dotted(f"{prefix}.{side}_linear") for side in ("input", "output"))
        else:
            gate_up, down = (
                _joined(f"{prefix}.experts.{name}_proj") for name in ("gate_up", "down")
            )
        rows = [channels, range(channels.start + size, channels.stop + size)]
        if self._family == "gpt_oss":
            rows = [range(2 * channels.start, 2 * channels.stop)]
        flip = self._family in families.TRANSPOSED and not self._has("experts.down_proj_blocks")
        halves = [Matrix(gate_up, index, 2 * size, hidden, part, all_hidden, flip) for part in rows]
        return [*halves, Matrix(down, index, hidden, size, all_hidden, channels, flip)]

    def _has(self, start: str) -> bool:
        return any(name.startswith(f"{self._prefix}.{start}") for name in self._inside)

    def _projection(
        self,
        experts: list[list[Matrix]],
        layout: Layout | None,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Tensor | Quantized | Prepared:
        scheme = self._scheme(experts[0][0])
        in_place = scheme.format is None or not FORMATS[scheme.format].packed
        parts = read_projection(
            self._tensors, scheme, experts, dtype, device if in_place else "cpu"
        )
        if scheme.format is None:
            return parts["data"]
        if scale_type := FORMATS[scheme.format].scale_type_for(dtype):
            parts["scale"] = parts["scale"].to(scale_type)
        weight: Quantized = getattr(Quantized, scheme.format)(**parts)
        return weight if in_place else prepare(weight, layout, device=device)

    def _scheme(self, matrix: Matrix) -> Scheme:
        return scheme_of(self._quantization, matrix.name("weight").removesuffix(".weight"))

    def _bias(self, m: Matrix, own: range) -> Tensor:
        part = (slice(own.start, own.stop), slice(m.rows.start, m.rows.stop))
        return self._tensors.read(m.name("bias"), [self.count, m.n], *part)


_PER_EXPERT = ("gate_proj", "up_proj", "down_proj")


def _dotted(stem: str) -> Callable[[str], str]:
    return lambda ending: f"{stem}.{ending}"


def _joined(stem: str) -> Callable[[str], str]:
    """A parameter that is not in a module of its own has no `.weight`."""
    return lambda ending: stem if ending == "weight" else f"{stem}_{ending.removeprefix('weight_')}"
