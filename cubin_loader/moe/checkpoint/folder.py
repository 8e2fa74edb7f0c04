"""A checkpoint as a whole: its settings, and where each layer's experts are."""

import math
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

_LAYERS = r"(?:(?:.+\.)?(?:language_)?model\.|backbone\.)?(?:layers|blocks)"
_TEXT_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")
_IN_MEMORY = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_OTHER_NAMES = "If its tensors have other names, give a moe.Architecture its `layers` and `experts`"


class Checkpoint:
    def __init__(
        self,
        path: str | os.PathLike[str],
        architecture: Architecture | str | None,
        *,
        headers_only: bool = False,
    ) -> None:
        self.folder = folder = Path(path).expanduser()
        outer = text = read_json(folder / "config.json")
        settings = outer.get("quantization_config")
        while inner := [text[key] for key in _TEXT_MODELS if isinstance(text.get(key), dict)]:
            text = inner[0]
            settings = text.get("quantization_config") or settings
        self.model_type, model = architecture_of(architecture, text, outer)
        self.config = config = Config(text, model)
        if not settings and (file := folder / "hf_quant_config.json").exists():
            settings = read_json(file).get("quantization")
        expert_dtype = config.get("expert_dtype", str) if config.has("expert_dtype") else None
        self._quantization = Quantization(settings, expert_dtype)
        self.tensors = Tensors(folder, headers_only=headers_only)
        self._names = sorted(self.tensors.names)
        layers = re.escape(model.layers) if model.layers and self.has(model.layers) else _LAYERS
        experts = "|".join(map(re.escape, model.experts))
        inside = re.compile(rf"({layers}\.(\d+)(?:\.\w+)??)\.({experts})\.")
        self._blocks: dict[int, set[tuple[str, str]]] = defaultdict(set)
        for match in filter(None, map(inside.match, self._names)):
            self._blocks[int(match[2])].add((match[1], match[3]))

    def layers(self) -> list[int]:
        """Those with experts. Any past the last predict further tokens, and are left out."""
        end = self.config.size("layers") if self.config.has("layers") else len(self._names)
        if not (layers := sorted(layer for layer in self._blocks if layer < end)):
            raise CheckpointError(f"{self.folder} has no layer with experts. {_OTHER_NAMES}")
        return layers

    def block(self, layer: int) -> tuple[str, str]:
        """The module that holds the experts, and its name for them."""
        if len(blocks := self._blocks.get(layer, set())) != 1:
            raise CheckpointError(
                f"{self.folder} has {len(blocks)} blocks of experts for layer {layer}; "
                f"it may be a dense layer, or past the last. {_OTHER_NAMES}"
            )
        return min(blocks)

    def scheme(self, module: str) -> Scheme:
        """Settings may call a module what it is called in memory, if its tensors bear that out."""
        aliases = sorted(_aliases(module), key=self._quantization.singles_out, reverse=True)
        schemes = map(self._quantization.scheme, aliases)
        if fitting := next((scheme for scheme in schemes if self._fits(module, scheme)), None):
            return fitting
        # GPTQ's and AWQ's writers have many ways to say what they left out, and may use none.
        named, names = self._quantization.scheme(module), self.tensors.names
        left_out = named.data == "qweight" and self.tensors.find(module, named.scale) not in names
        return Scheme() if left_out and self._fits(module, Scheme()) else named

    def _fits(self, module: str, scheme: Scheme) -> bool:
        tensors, group = self.tensors, scheme.block[1]
        data = tensors.find(module, scheme.data)
        if data not in tensors.names or tensors.dtype(data) not in scheme.data_types:
            return False
        if scheme.per_element < 4 or not group:
            return True
        # Integers of all widths lie in the same words. A row's last group may be short.
        scale = tensors.find(module, scheme.scale)
        weights = math.prod(tensors.shape(data)) * scheme.per_element
        return weights <= math.prod(tensors.shape(scale)) * group < 2 * weights

    def has(self, start: str) -> bool:
        """Whether any tensor's name starts so."""
        place = bisect_left(self._names, start)
        return place < len(self._names) and self._names[place].startswith(start)

    def inside(self, module: str) -> list[str]:
        """The names of its tensors."""
        start, stop = (bisect_left(self._names, module + mark) for mark in "./")
        return self._names[start:stop]


def _aliases(module: str) -> Iterator[str]:
    """The name itself, and then those that transformers and the engines give such a module."""
    yield module
    if match := re.fullmatch(r"(.*?)(layers\.\d+)\.(\w+)(.*)\.(\w+)", module):
        prefix, layer, block, middle, last = match.groups()
        # Experts that lie in the layer itself may have a dense `mlp` beside them.
        blocks = (block,) if "expert" in block or "shared" in block else (block, "mlp")
        choices = product((prefix, *_PREFIXES), blocks, (last, _IN_MEMORY.get(last, last)))
        names = dict.fromkeys(f"{p}{layer}.{b}{middle}.{end}" for p, b, end in choices)
        yield from (name for name in names if name != module)
