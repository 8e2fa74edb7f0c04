"""Runs one layer expert-parallel and then tensor-parallel, and checks both against one process.

torchrun --standalone --nproc-per-node 4 examples/several_gpus.py
"""

import argparse
import os

import torch
from torch import distributed

from cubin_loader import moe
from cubin_loader.integrations.distributed import ExpertParallel, TensorParallel

EXPERTS, HIDDEN, INTERMEDIATE, TOLERANCE = 10, 264, 128, 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="nccl", help="with gloo, ranks can share a GPU")
    parser.add_argument("--cpu", action="store_true", help="the reference is the local step")
    args = parser.parse_args()
    if not args.cpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    distributed.init_process_group(args.backend)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    step = moe.reference_experts if args.cpu else moe.fused_experts
    torch.manual_seed(0)  # every rank makes the same whole layer, and keeps a part

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape).to("cpu" if args.cpu else "cuda", torch.bfloat16)

    gate_up = draw(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 16
    down = draw(EXPERTS, HIDDEN, INTERMEDIATE) / 16
    x = draw(200, HIDDEN)
    ids, weights = moe.reference_route(draw(200, EXPERTS), moe.Routing.renormalize(3))
    whole = step(x, ids, weights, moe.Experts.bf16(gate_up, down)).float()

    first, end = EXPERTS * rank // size, EXPERTS * (rank + 1) // size
    shard = moe.Experts.bf16(
        gate_up[first:end], down[first:end], expert_offset=first, total_experts=EXPERTS
    )
    expert_parallel = ExpertParallel(shard, local_step=step)
    padded = ExpertParallel(shard, capacity=17 * size, local_step=step)  # never waits on the host
    own = slice(rank * INTERMEDIATE // size, (rank + 1) * INTERMEDIATE // size)
    halves = gate_up.unflatten(1, (2, -1))[:, :, own].flatten(1, 2)
    tensor_parallel = TensorParallel(moe.Experts.bf16(halves, down[..., own]), local_step=step)

    # Rank 0 has no tokens and the others uneven numbers; then one has one; then none has any.
    batches = [slice(20 * rank, 37 * rank), slice(0, rank == 0), slice(0, 0)]
    runs = [(layer, part) for layer in (expert_parallel, padded) for part in batches]
    for layer, part in [*runs, (tensor_parallel, slice(None))]:
        out = layer(x[part], ids[part], weights[part])
        errors = (out - whole[part]).norm(dim=1) / whole[part].norm(dim=1)
        if not (errors < TOLERANCE).all():
            raise SystemExit(f"rank {rank}: {type(layer).__name__} errs by {errors.max():.3g}")
    padded.check_overflow()
    print(f"rank {rank} of {size} agrees")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
