"""A checkpoint as a whole: its settings, and where each layer's experts are."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from cubin_loader.moe.checkpoint.architectures.base import Architecture, Config
from cubin_loader.moe.checkpoint.architectures.table import architecture_of
from cubin_loader.moe.checkpoint.files import CheckpointError, Tensors, read_json
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.checkpoint.schemes.table import Quantization

_LAYERS = r"(?:(?:.+\.)?(?:language_)?model\.|backbone\.)?layers"
_TEXT_MODELS = ("text_config", "llm_config", "language_config")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")
_IN_MEMORY = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], architecture: Architecture | str | None
    ) -> None:
        self.folder = folder = Path(path).expanduser()
        outer = read_json(folder / "config.json")
        text = next((outer[k] for k in _TEXT_MODELS if isinstance(outer.get(k), dict)), outer)
        self.model_type, model = architecture_of(architecture, text, outer)
        self.config = config = Config(text, model)
        settings = text.get("quantization_config") or outer.get("quantization_config")
        if not settings and (file := folder / "hf_quant_config.json").exists():
            settings = read_json(file).get("quantization")
        expert_dtype = config.get("expert_dtype", str) if config.has("expert_dtype") else None
        self._quantization, self.tensors = Quantization(settings, expert_dtype), Tensors(folder)
        self._names = sorted(self.tensors.names)
        layers = re.escape(model.layers) if model.layers else _LAYERS
        experts = "|".join(map(re.escape, model.experts))
        inside = re.compile(rf"({layers}\.(\d+)(?:\.\w+)??)\.({experts})\.")
        self._blocks: dict[int, set[tuple[str, str]]] = defaultdict(set)
        for match in filter(None, map(inside.match, self._names)):
            self._blocks[int(match[2])].add((match[1], match[3]))

    def layers(self) -> list[int]:
        """Those with experts. Any past the last predict further tokens, and are left out."""
        end = self.config.size("layers") if self.config.has("layers") else len(self._names)
        if not (layers := sorted(layer for layer in self._blocks if layer < end)):
            raise CheckpointError(f"{self.folder} has no layer with experts")
        return layers

    def block(self, layer: int) -> tuple[str, str]:
        """The module that holds the experts, and its name for them."""
        if len(blocks := self._blocks.get(layer, set())) != 1:
            raise CheckpointError(
                f"{self.folder} has {len(blocks)} blocks of experts for layer {layer}; "
                "it may be a dense layer, or past the last"
            )
        return min(blocks)

    def scheme(self, module: str) -> Scheme:
        """Settings may call a module what it is called in memory, if its tensors bear that out."""
        schemes = map(self._quantization.scheme, _aliases(module))
        fitting = (scheme for scheme in schemes if self._fits(module, scheme))
        return next(fitting, None) or self._quantization.scheme(module)

    def _fits(self, module: str, scheme: Scheme) -> bool:
        name = self.tensors.find(module, scheme.data)
        return name in self.tensors.names and self.tensors.dtype(name) in scheme.data_types

    def has(self, start: str) -> bool:
        """Whether any tensor's name starts so."""
        place = bisect_left(self._names, start)
        return place < len(self._names) and self._names[place].startswith(start)


def _aliases(module: str) -> Iterator[str]:
    """The name itself, and then those that transformers and the engines give such a module."""
    yield module
    if match := re.fullmatch(r"(.*?)(layers\.\d+)\.(\w+)(.*)\.(\w+)", module):
        prefix, layer, block, middle, last = match.groups()
        choices = product((prefix, *_PREFIXES), (block, "mlp"), (last, _IN_MEMORY.get(last, last)))
        yield from dict.fromkeys(f"{p}{layer}.{b}{middle}.{end}" for p, b, end in choices)
