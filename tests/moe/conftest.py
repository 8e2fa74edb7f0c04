import json

import pytest
import torch
from support import on_cpu

from cubin_loader import open_pack
from cubin_loader.moe import dispatch, kernels
from cubin_loader.moe.testing.twins import rules_like


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    for remembered in (kernels.default_pack, dispatch.parse, dispatch._pack_of):
        remembered.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        on_cpu.install(monkeypatch)
    return request.param


@pytest.fixture
def portable_pack(tmp_path):
    """The pack, with an operator's rules that block the Hopper kernels."""
    rules = tmp_path / "quirks.json"
    blocked = [
        {"id": f"no-{family}", "reason": "A test.", "match": {"family": family}}
        for family in ("hopper", "direct")
    ]
    rules.write_text(json.dumps({"quirks": blocked}))
    return open_pack("moe", quirks=rules)


@pytest.fixture(params=[None, "8.0", "8.9"], ids=["default", "like 8.0", "like 8.9"])
def pack(request, tmp_path):
    """The first twins have the larger shared memory, and the second the FP8 tokens."""
    if request.param is None:
        return None
    rules = tmp_path / "twins.json"
    rules.write_text(rules_like(kernels.default_pack().manifest, request.param))
    return open_pack("moe", quirks=rules)
