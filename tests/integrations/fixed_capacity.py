"""One rank's checks of `ExpertParallel` with a capacity. torchrun starts it, with cpu or cuda."""

import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

from cubin_loader import moe
from cubin_loader.integrations.distributed import ExpertParallel
from cubin_loader.moe.testing.check import TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts

EXPERTS, HIDDEN, TOP_K, CAPACITY = 10, 400, 3, 24


def shard_of(whole, rank, size):
    own = slice(EXPERTS * rank // size, EXPERTS * (rank + 1) // size)
    place = {"expert_offset": own.start, "total_experts": EXPERTS}
    if isinstance(whole.down, torch.Tensor):
        return moe.Experts(whole.gate_up[own], whole.down[own], **place)
    sides = (moe.Quantized.fp8(w.data[own], w.scale[own]) for w in (whole.gate_up, whole.down))
    return moe.Experts.quantized(*sides, **place)


def check(device, scheme):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    whole = random_experts(EXPERTS, HIDDEN, 128, device=device, scheme=scheme)
    step = partial(moe.fused_experts, batch_invariant=True)
    if device == "cpu":
        step = partial(moe.reference_experts, fp8_activations=bool(scheme))
    spy = mock.Mock(side_effect=step)
    layer = ExpertParallel(shard_of(whole, rank, size), capacity=CAPACITY, local_step=spy)

    torch.manual_seed(1 + rank)
    x = torch.randn(2 * CAPACITY, HIDDEN, dtype=torch.bfloat16, device=device)
    even, weights = moe.reference_route(
        torch.randn_like(x[:, :EXPERTS]), moe.Routing.softmax(TOP_K)
    )
    skewed = even % 2  # all for rank 0, and each token has an expert twice
    stray = torch.where(even == 3, -1, torch.where(even == 4, EXPERTS + 7, even))
    for ids in (even, skewed, stray):
        for tokens in (CAPACITY, 7 * rank, int(rank == 0), 0):
            batch = (x[:tokens], ids[:tokens], weights[:tokens])
            out = layer(*batch, scale_input=ids is stray)
            assert row_error(out, step(*batch, whole, scale_input=ids is stray).float()) < TOLERANCE
    layer.check_overflow()

    layer(x[:5], skewed[:5], weights[:5])
    states, ids = spy.call_args.args[:2]
    assert isinstance(states, moe.QuantizedStates) == bool(scheme)
    assert int((ids >= 0).any(1).sum()) == (5 * size if rank == 0 else 0)

    # More tokens than the capacity fit if they spread. Then the last rank has five too many.
    spread = torch.where(torch.arange(len(x), device=device)[:, None] % 2 == 0, skewed, EXPERTS - 1)
    assert row_error(layer(x, spread, weights), step(x, spread, weights, whole).float()) < TOLERANCE
    layer.check_overflow()
    tokens = CAPACITY + 5 * (rank == size - 1)
    batch = (x[:tokens], skewed[:tokens], weights[:tokens])
    out = layer(*batch)
    assert row_error(out[:CAPACITY], step(*batch, whole)[:CAPACITY].float()) < TOLERANCE
    assert out[CAPACITY:].isnan().all()
    assert int(layer.overflow) == tokens - CAPACITY
    if tokens > CAPACITY:
        with pytest.raises(OverflowError, match=f"had {tokens} tokens .* capacity is {CAPACITY}"):
            layer.check_overflow()
    layer.check_overflow()

    with pytest.raises(ValueError, match="every rank needs the same capacity"):
        ExpertParallel(shard_of(whole, rank, size), capacity=rank or None)


def main(device):
    """The example runs in the same processes, since starting them takes most of the time."""
    sys.argv[1:] = ["--backend=gloo", *["--cpu"] * (device == "cpu")]
    with mock.patch.object(distributed, "destroy_process_group"):
        runpy.run_path(
            str(Path(__file__).parents[2] / "examples/several_gpus.py"), None, "__main__"
        )
    for scheme in (None, "fp8_block"):
        check(device, scheme)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
