"""vLLM's own DeepEP classes, over stand-ins for DeepEP's buffers.

Rank 0 has all the tokens. Each rank is run in turn, and a stand-in returns that rank's share.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python side, which .ci/engine installs")

import torch
from support.engine_checkpoints import error, states
from support.engine_schemes import EXPERTS
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm_layers import as_rank, expected, load

from cubin_loader.moe.formats.fp8 import quantize_groups
from cubin_loader.moe.testing.check import TOLERANCE, UNROUNDED_TOLERANCE

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("plugin", "deepep")]

RANKS, LOCAL = 2, EXPERTS // 2
SCHEMES = {"bf16": False, "fp8_block": True, "modelopt_fp8": False, "compressed_int4": False}
_CLASSES = "vllm.model_executor.layers.fused_moe.prepare_finalize"


class Wire:
    def __init__(self, rank):
        self.first, self.sent_fp8 = rank * LOCAL, None

    def slots(self, ids):
        """This rank's, by expert: the expert, the token and the choice of each."""
        own = torch.arange(self.first, self.first + LOCAL, device=ids.device)
        return (ids == own[:, None, None]).nonzero().T

    def low_latency_dispatch(self, x, ids, most, experts, *, use_fp8, **_):
        expert, token, _ = slots = self.slots(ids)
        counts, self.sent_fp8 = expert.bincount(minlength=LOCAL).int(), use_fp8
        real = torch.arange(most * RANKS, device=x.device) < counts[:, None]
        rows = x.new_full((*real.shape, x.shape[1]), torch.nan)
        rows[real] = x[token]
        if use_fp8:
            codes, scale = (t.unflatten(0, real.shape) for t in quantize_groups(rows.flatten(0, 1)))
            rows = codes, scale.mT.contiguous().mT
        return rows, counts, (real, slots), None, lambda: None

    def low_latency_combine(self, rows, ids, weights, handle, *, out, **_):
        real, (_, token, choice) = handle
        weighted = rows[real] * weights[token, choice, None]
        out.copy_(weighted.new_zeros(out.shape).index_add_(0, token, weighted))
        return out, None, lambda: None

    def dispatch(self, *, x, topk_idx, topk_weights, do_expand, **_):
        expert, token, choice = self.slots(topk_idx)
        counts, self.sent_fp8 = expert.bincount(minlength=LOCAL).tolist(), isinstance(x, tuple)
        ids, weights = None, topk_weights[token, choice]
        if not do_expand:
            token, counts, ids = token.unique(), [], topk_idx - self.first
            ids = ids.masked_fill((ids < 0) | (ids >= LOCAL), -1)[token]
            weights = topk_weights[token]
        handle = SimpleNamespace(
            num_recv_tokens_per_expert_list=counts,
            psum_num_recv_tokens_per_scaleup_rank=token.new_tensor([len(token)] * RANKS).int(),
            token=token,
            tokens=len(topk_idx),
        )
        rows = tuple(part[token] for part in x) if self.sent_fp8 else x[token]
        return rows, ids, weights, handle, SimpleNamespace(event=None)

    def combine(self, *, x, handle, **_):
        sums = x.new_zeros(handle.tokens, x.shape[1], dtype=torch.float32)
        return sums.index_add_(0, handle.token, x.float()).to(x), None, SimpleNamespace(event=None)


@pytest.fixture
def deepep(monkeypatch, checkpoint):
    """Lets vLLM import its classes, and take the tests' small hidden size."""
    monkeypatch.setitem(sys.modules, "deep_ep", MagicMock())
    low, second = (importlib.import_module(f"{_CLASSES}.deepep_{name}") for name in ("ll", "v2"))
    names = {"DeepEPLLPrepareAndFinalize": low, "DEEPEP_QUANT_BLOCK_SHAPE": low}
    for name, module in (names | {"DeepEPV2PrepareAndFinalize": second}).items():
        monkeypatch.setattr(all2all_utils, name, getattr(module, name), raising=False)
    hidden = checkpoint("qwen3", "bf16")[0].config["hidden_size"]
    monkeypatch.setattr(low.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [hidden])
    if not torch.cuda.is_available():  # these two are compiled for CUDA

        def quantized(x, *_, quant_dtype, **__):
            return quantize_groups(x) if quant_dtype else (x, None)

        def made_global(ids, received, first, experts):
            return torch.where(ids < 0, -1, ids + first)

        monkeypatch.setattr(second, "moe_kernel_quantize_input", quantized)
        monkeypatch.setattr(second, "_globalize_recv_topk_idx", made_global)


def behind(monkeypatch, wire, folder, backend, graphs):
    rank = wire.first // LOCAL
    manager = MagicMock(world_size=RANKS, dp_world_size=RANKS, rank=rank)
    manager.get_handle.return_value = wire
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda: manager)
    place = {"ep_size": RANKS, "ep_rank": rank, "dp_size": RANKS, "dp_rank": rank}
    as_rank(monkeypatch, use_ep=True, all2all_backend=backend, **place)
    loaded = load(folder, max_num_batched_tokens=512)
    loaded.layer.quant_method.moe_kernel.prepare_finalize.use_cudagraph = graphs
    return loaded


each_dispatch = pytest.mark.parametrize(
    ("backend", "graphs", "form"),
    [
        ("deepep_low_latency", False, "BatchedExperts"),
        ("deepep_v2", False, "ContiguousExperts"),
        ("deepep_v2", True, "ContiguousExperts"),
    ],
)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("scheme", SCHEMES)
@each_dispatch
def test_the_ranks_sum_to_the_layer(monkeypatch, checkpoint, scheme, backend, graphs, form):
    model, folder = checkpoint("qwen3", scheme)
    x, total = states(model, 9), 0
    for rank in range(RANKS):
        loaded = behind(monkeypatch, wire := Wire(rank), folder, backend, graphs)
        total += loaded(x).float()
        assert (loaded.form, wire.sent_fp8) == (form, SCHEMES[scheme])
    # Rounding to FP8 moves a row by up to 4.5%, and the wire does so on the CPU too.
    bound = UNROUNDED_TOLERANCE if "fp8" in scheme else TOLERANCE
    assert error(total, expected(model, loaded, x)) < bound


@pytest.mark.recorded
@each_dispatch
def test_no_kernel_is_loaded_after_start_up(
    monkeypatch, checkpoint, launching, backend, graphs, form
):
    model, folder = checkpoint("qwen3", "fp8_block")
    loaded = behind(monkeypatch, Wire(0), folder, backend, graphs)
    images = len(launching.images)
    for tokens in (1, 2, 9, 70, 200, 512):
        loaded(states(model, tokens))
    assert (loaded.form, len(launching.images)) == (form, images)
    assert any("tabulate" in each.symbol for each in launching.launches) != graphs
