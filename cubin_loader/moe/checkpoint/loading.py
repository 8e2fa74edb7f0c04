"""Loads MoE layers from a Hugging Face safetensors folder."""

import os
from collections.abc import Iterable
from contextlib import closing, nullcontext
from functools import partial

import torch
from rich.console import Console
from rich.progress import Progress

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import DTYPES
from cubin_loader.moe.checkpoint.architectures.base import Architecture
from cubin_loader.moe.checkpoint.block import Block, unread_warning
from cubin_loader.moe.checkpoint.experts import Target
from cubin_loader.moe.checkpoint.folder import Checkpoint
from cubin_loader.moe.checkpoint.loaded import LoadedLayer
from cubin_loader.moe.checkpoint.shares import Rank
from cubin_loader.settings import warn_once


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
    architecture: Architecture | str | None = None,
    progress: bool | None = None,
) -> LoadedLayer:
    """Reads what one expert-parallel and tensor-parallel rank needs. The ranks' outputs sum up.

    `architecture` describes an unknown `model_type`, or names the known one that it is like.
    `progress` shows a bar on stderr; by default, only if that is a terminal.
    """
    target = Target(Rank(ep_rank, ep_size, tp_rank, tp_size), dtype, torch.device(device))
    return _load(Checkpoint(checkpoint, architecture), [layer], target, progress)[layer]


def load_layers(
    checkpoint: str | os.PathLike[str],
    layers: Iterable[int] | None = None,
    *,
    ep_rank: int = 0,
    ep_size: int = 1,
    tp_rank: int = 0,
    tp_size: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cuda",
    architecture: Architecture | str | None = None,
    progress: bool | None = None,
) -> dict[int, LoadedLayer]:
    """`load_experts` for these layers, or for all that have experts."""
    target = Target(Rank(ep_rank, ep_size, tp_rank, tp_size), dtype, torch.device(device))
    opened = Checkpoint(checkpoint, architecture)
    return _load(opened, opened.layers() if layers is None else list(layers), target, progress)


def _load(
    checkpoint: Checkpoint, layers: list[int], target: Target, progress: bool | None
) -> dict[int, LoadedLayer]:
    arguments.check_choice("dtype", target.dtype, DTYPES)
    for layer in layers:
        arguments.check_count("layer", layer, 0, 1 << 20)
    console = Console(stderr=True)
    hidden = not (console.is_terminal if progress is None else progress)
    bar = Progress(console=console, transient=progress is None, redirect_stdout=False)
    task = bar.add_task("Loading experts", total=len(layers))
    target = target._replace(advance=partial(bar.advance, task))
    with closing(checkpoint.tensors), nullcontext() if hidden else bar:
        blocks = {layer: Block(checkpoint, layer, target) for layer in layers}
        loaded = {layer: block.read() for layer, block in blocks.items()}
    if unread := sorted({name for block in blocks.values() for name in block.unread}):
        warn_once(f"{checkpoint.folder}: {unread_warning(unread)}")
    return loaded
