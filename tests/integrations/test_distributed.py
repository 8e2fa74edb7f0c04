import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.layers import inputs
from support.server import free_port
from torch import distributed

from cubin_loader import moe
from cubin_loader.integrations.distributed import ExpertParallel
from cubin_loader.moe.testing.samples import random_experts


@contextmanager
def one_rank(backend, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranks_over_gloo_equal_one_process(ranks, device):
    meet = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={ranks}"]
    script = [Path(__file__).with_name("fixed_capacity.py"), device]
    command = [sys.executable, "-m", "torch.distributed.run", *meet, *script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.check_output(command, env=environment, timeout=300).count(b"agrees") == ranks


def test_experts_that_no_rank_holds_and_no_capacity(monkeypatch):
    with one_rank("gloo", monkeypatch):
        with pytest.raises(ValueError, match="each of the 8 experts once"):
            ExpertParallel(random_experts(4, 64, 64, device="cpu", total_experts=8))
        with pytest.raises(ValueError, match="capacity must be from 1"):
            ExpertParallel(random_experts(4, 64, 64, device="cpu"), capacity=0)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8_block"])
def test_a_fixed_capacity_is_replayed_over_nccl(scheme, monkeypatch):
    experts, top2 = random_experts(8, 512, 256, scheme=scheme), moe.Routing.renormalize(2)

    def batch(real):
        x, logits = inputs(40, experts)
        ids, weights = moe.route(logits, top2)
        ids[torch.randperm(40)[real:]] = -1
        return x, ids, weights

    with one_rank("nccl", monkeypatch):
        layer, held = ExpertParallel(experts, capacity=32), batch(32)
        layer(*held)  # NCCL connects at its first exchange
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(*held)
        try:
            for real in (32, 3, 0, 35):
                for place, new in zip(held, batch(real), strict=True):
                    place.copy_(new)
                graph.replay()
                lost = out.isnan().all(1)
                assert int(lost.sum()) == int(layer.overflow) == max(real - 32, 0)
                assert torch.equal(out[~lost], moe.fused_experts(*held, experts)[~lost])
        finally:
            graph.reset()  # or NCCL would wait for it when the group ends
