"""Says what would load and run, by loading on the meta device: only headers are read."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from cubin_loader import Gpu
from cubin_loader.moe.call import Call
from cubin_loader.moe.checkpoint.architectures.base import Architecture
from cubin_loader.moe.checkpoint.block import Block
from cubin_loader.moe.checkpoint.experts import Target
from cubin_loader.moe.checkpoint.files import CheckpointError
from cubin_loader.moe.checkpoint.folder import Checkpoint
from cubin_loader.moe.checkpoint.loaded import LoadedLayer
from cubin_loader.moe.checkpoint.shares import Rank
from cubin_loader.moe.execution import plan_for
from cubin_loader.moe.records import flatten
from kernel_manifest.errors import CubinLoaderError

TOKENS = (1, 128, 8192)


@dataclass
class Kind:
    """Layers that are alike. Its sizes are those of the rank that holds most."""

    experts: str
    shared: str | None
    latent: bool
    bytes_each: int
    kernels: dict[int, list[str]]  # of the routed experts, by the number of tokens
    layers: list[int] = field(default_factory=list, compare=False)


@dataclass
class Report:
    model_type: str | None = None
    runs: bool = False
    bytes_per_rank: int = 0
    kinds: list[Kind] = field(default_factory=list)
    problems: dict[str, list[int]] = field(default_factory=dict)  # each with its layers
    unread: list[str] = field(default_factory=list)  # tensors of the blocks that would not be used


def inspect(
    folder: Path,
    gpu: Gpu,
    ep_size: int,
    tp_size: int,
    dtype: torch.dtype,
    architecture: Architecture | str | None,
) -> Report:
    try:
        checkpoint = Checkpoint(folder, architecture, headers_only=True)
        layers = checkpoint.layers()
    except CheckpointError as error:
        return Report(problems={str(error): []})
    report, planned = Report(checkpoint.model_type), dict[object, dict[int, list[str]]]()
    ranks = [Rank(ep_rank, ep_size, 0, tp_size) for ep_rank in range(ep_size)]
    for layer in layers:
        try:
            targets = (Target(rank, dtype, torch.device("meta")) for rank in ranks)
            blocks = [Block(checkpoint, layer, target) for target in targets]
            block, loaded = max(((b, b.read()) for b in blocks), key=lambda b: _bytes(b[1]))
            flat = loaded.experts.flat
            if (key := (flat.text, *(tensor.shape for tensor in flat.tensors))) not in planned:
                planned[key] = {tokens: _kernels(loaded, tokens, gpu) for tokens in TOKENS}
        except (CubinLoaderError, ValueError) as error:
            report.problems.setdefault(str(error), []).append(layer)
            continue
        kind = _kind(block, loaded, planned[key])
        if kind not in report.kinds:
            report.kinds.append(kind)
        report.kinds[report.kinds.index(kind)].layers.append(layer)
        report.bytes_per_rank += kind.bytes_each
        report.unread = sorted({*report.unread, *block.unread})
    report.runs = not report.problems
    return report


def _kind(block: Block, loaded: LoadedLayer, kernels: dict[int, list[str]]) -> Kind:
    experts, sizes, shared = loaded.experts, loaded.experts.sizes, None
    own = range(experts.expert_offset, experts.expert_offset + sizes.local)
    schemes = " and ".join(dict.fromkeys(map(str, block.routed.schemes(own))))
    if loaded.shared:
        weights = loaded.shared.experts
        name = "16-bit" if isinstance(weights.down, Tensor) else weights.down.format.upper()
        shared = f"{weights.sizes.hidden} x {weights.sizes.intermediate}, {name}"
    routed = f"{sizes.local} of {sizes.total}, top {loaded.routing.top_k}"
    routed += f", {sizes.hidden} x {sizes.intermediate}, {schemes}"
    return Kind(routed, shared, loaded.latent is not None, _bytes(loaded), kernels)


def _bytes(loaded: LoadedLayer) -> int:
    latent = loaded.latent
    parts = [*loaded, *(loaded.shared or ())]
    parts += [*latent.down, *latent.up, latent.norm] if latent else []
    return sum(tensor.nbytes for part in parts for tensor in flatten(part).tensors)


def _kernels(loaded: LoadedLayer, tokens: int, gpu: Gpu) -> list[str]:
    sizes = loaded.experts.sizes
    x = torch.empty(tokens, sizes.hidden, dtype=sizes.dtype, device="meta")
    logits = torch.empty(tokens, sizes.total, device="meta")
    call = Call(x, loaded.experts, logits=logits, routing=loaded.routing)
    call.token_ids = (
        None if loaded.routing.table is None else x.new_empty(tokens, dtype=torch.int64)
    )
    return [kernel.name for kernel in plan_for(call, gpu).kernels]
