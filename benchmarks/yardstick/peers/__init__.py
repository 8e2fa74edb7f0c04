"""Whole MoE layers (logits and bf16 hidden states in, bf16 out) on other projects' kernels."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

from cases import Batch, Model
from reference import Weight
from torch import Tensor

Layer = Callable[[Batch], Tensor]
Settings = Iterator[tuple[str, Layer]]  # where a name comes twice, the faster layer counts


class Prepared(Protocol):
    def settings(self, tokens: int) -> Settings:
        """Nothing is compiled until a layer is called."""


class Peer(NamedTuple):
    maker: str  # module:class, imported only for a peer that runs
    formats: tuple[str, ...]
    checked: bool = True  # whether its values mean anything
    compiles_once: bool = False  # for all the cases of a format

    def prepare(self, model: Model, gate_up: Weight, down: Weight) -> Prepared:
        return pkgutil.resolve_name(self.maker)(model, gate_up, down)


_W4A16 = ("int4", "nvfp4", "int4_zp", "int4_zp_128")
PEERS = {
    "vllm-triton": Peer("peers.on_vllm:Triton", ("bf16", "fp8_block")),
    "vllm-marlin": Peer("peers.on_vllm:Marlin", _W4A16, checked=False, compiles_once=True),
    "torch-grouped-mm": Peer("peers.on_vllm:GroupedMm", ("bf16",), compiles_once=True),
    "deepgemm": Peer("peers.on_deepgemm:DeepGemm", ("bf16", "fp8_block")),
    "humming": Peer("peers.on_humming:Humming", ("fp8_block", *_W4A16, "w4a8")),
}


def vllm_folder() -> Path:
    """Of a whole vLLM or of pack_peers.py's part, which every peer needs for its routing."""
    if not (spec := find_spec("vllm")) or not spec.submodule_search_locations:
        raise SystemExit("the peers need vLLM's files; put pack_peers.py's on PYTHONPATH")
    return Path(next(iter(spec.submodule_search_locations)))


def keep_compiled_in(folder: Path) -> None:
    """Before CUDA starts. Marlin ships as PTX, so the driver is one of the compilers."""
    for name in ("HUMMING_CACHE_DIR", "DG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        own = folder.resolve() / name.partition("_")[0].lower()
        own.mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(own)
