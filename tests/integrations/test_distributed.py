import os
import subprocess
import sys

import pytest
from support.packs import ROOT
from support.server import free_port
from torch import distributed

from cubin_loader.integrations.distributed import ExpertParallel
from cubin_loader.moe.testing.samples import random_experts


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("place", [["--cpu"], pytest.param([], marks=pytest.mark.gpu)])
def test_ranks_over_gloo_equal_one_process(ranks, place):
    meet = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={ranks}"]
    script = [ROOT / "examples/several_gpus.py", "--backend=gloo", *place]
    command = [sys.executable, "-m", "torch.distributed.run", *meet, *script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.check_output(command, env=environment, timeout=300).count(b"agrees") == ranks


def test_experts_that_no_rank_holds(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="each of the 8 experts once"):
            ExpertParallel(random_experts(4, 64, 64, device="cpu", total_experts=8))
    finally:
        distributed.destroy_process_group()
