"""Each bad argument gives an error that names it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.layers import inputs

from cubin_loader import moe, open_pack
from cubin_loader.moe import Activation, Experts, Routing
from cubin_loader.moe.testing.samples import random_experts

EXPERTS = random_experts(8, 128, 64, device="cpu")
X, LOGITS = inputs(5, EXPERTS)
GATE_UP, DOWN = EXPERTS.gate_up, EXPERTS.down
IDS, WEIGHTS = torch.zeros(5, 2, dtype=torch.int32), torch.ones(5, 2)
NEGATED = torch._neg_view(torch.zeros(8, 128))


def layer(**changes):
    usual = {"hidden_states": X, "logits": LOGITS, "experts": EXPERTS}
    return moe.fused_moe(**usual | {"routing": Routing.renormalize(2)} | changes)


def grouped(top_k, groups, top_groups):
    return Routing.deepseek_v3(top_k, groups=groups, top_groups=top_groups, bias=None, scale=1)


def bytes_of(count):
    return torch.empty(count, dtype=torch.uint8)


RECORDS = [
    ("top_k must be from 1 to 32", lambda: Routing.softmax(33)),
    ("top_k must be an integer", lambda: Routing.softmax(2.0)),
    ("scale must be a number, not NaN", lambda: Routing.softmax(2, scale=float("nan"))),
    ("score must be", lambda: Routing(2, "tanh", normalize=True)),
    ("top_groups must be from 1 to 4", lambda: grouped(2, 4, 5)),
    ("bias must be a tensor", lambda: Routing.logit_bias_sigmoid(2, normalize=True, bias=None)),
    ("limit must be above 0", lambda: Activation.swiglu(limit=0)),
    ("alpha must be torch.float32", lambda: Activation.swiglu(alpha=torch.ones(8).half())),
    ("belong to SwiGLU", lambda: Activation("gelu", gated=True, beta=1.0)),
    ("gate_up must be torch.float16", lambda: Experts.fp16(GATE_UP, DOWN)),
    (r"down must be \[8, 128, 64\]", lambda: Experts.bf16(GATE_UP, DOWN.mT)),
    ("hidden_size must be a multiple of 8", lambda: random_experts(2, 100, 64, device="cpu")),
    ("hidden_size must be from 1 to 128", lambda: Experts.bf16(GATE_UP, DOWN, hidden_size=136)),
    ("expert_offset needs total_experts", lambda: Experts.bf16(GATE_UP, DOWN, expert_offset=8)),
    ("total_experts must be from 8 to 1024", lambda: Experts(GATE_UP, DOWN, total_experts=1025)),
    ("down_bias must be", lambda: Experts.bf16(GATE_UP, DOWN, down_bias=torch.zeros(128))),
    ("layout must be", lambda: Experts.bf16(GATE_UP, DOWN, layout="gate_up")),
    ("hidden_states is on cpu.*moe.reference", layer),
]
CALLS = [
    ("hidden_states must be torch.bfloat16", lambda: layer(hidden_states=X.float())),
    (r"hidden_states must be \[tokens, 128\]", lambda: layer(hidden_states=X[None])),
    ("hidden_states must be a dense", lambda: layer(hidden_states=X.to_sparse())),
    ("hidden_states must be a tensor", lambda: layer(hidden_states=[1])),
    (r"logits must be \[5, 8\]", lambda: layer(logits=LOGITS[:4])),
    ("logits must be torch.float32 or", lambda: layer(logits=LOGITS.double())),
    ("logits is on meta", lambda: layer(logits=LOGITS.to("meta"))),
    ("routing must be a moe.Routing", lambda: layer(routing=2)),
    ("experts must be a moe.Experts", lambda: layer(experts=(GATE_UP, DOWN))),
    ("top_k=9 is more than the 8", lambda: layer(routing=Routing.softmax(9))),
    ("top_k=3 is more than the 2", lambda: layer(routing=grouped(3, 4, 1))),
    ("groups=3 must split", lambda: layer(routing=grouped(2, 3, 1))),
    (r"out must be \[5, 128\]", lambda: layer(out=X[:4])),
    ("out is an expanded tensor", lambda: layer(out=X[:1].expand(5, -1))),
    ("ids_out must be torch.int16", lambda: layer(ids_out=WEIGHTS)),
    ("workspace has 64 bytes.*workspace_bytes", lambda: layer(workspace=bytes_of(64))),
    ("workspace must be contiguous", lambda: layer(workspace=bytes_of(1 << 20)[1:])),
    ("unknown option 'output'", lambda: layer(output=X)),
    ("contradicts finalize=False", lambda: layer(finalize=False, fuse_finalize=True)),
    ("force takes a tuple", lambda: layer(force="combine_bf16_sm90")),
    ("pack must be moe-", lambda: layer(pack=open_pack("example"))),
    (
        "gate_up is used in place",
        lambda: layer(experts=Experts(GATE_UP.repeat(1, 1, 2)[..., ::2], DOWN)),
    ),
    ("down_bias is a negated", lambda: layer(experts=Experts(GATE_UP, DOWN, down_bias=NEGATED))),
    ("topk_ids must be torch.int32", lambda: moe.fused_experts(X, WEIGHTS, IDS, EXPERTS)),
    ("topk_weights must be", lambda: moe.fused_experts(X, IDS, WEIGHTS[:, :1], EXPERTS)),
    ("1 to 32 columns", lambda: moe.fused_experts(X, IDS.repeat(1, 17), WEIGHTS, EXPERTS)),
    ("the limit is 1024", lambda: moe.route(torch.zeros(1, 1025), Routing.softmax(1))),
    ("split the batch", lambda: moe.route(LOGITS[:1].expand(1 << 24, 8), Routing.softmax(2))),
]


@pytest.mark.parametrize(("message", "attempt"), RECORDS)
def test_records(message, attempt):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.recorded
@pytest.mark.parametrize(("message", "attempt"), CALLS)
@pytest.mark.parametrize("after_good_calls", [False, True])
def test_calls(posing, message, attempt, after_good_calls):
    if after_good_calls:
        layer()
        moe.fused_experts(X, IDS, WEIGHTS, EXPERTS)
        posing.launches.clear()
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
    assert posing.launches == []


@pytest.mark.recorded
@pytest.mark.parametrize("name", ["hidden_states", "logits", "gate_up"])
def test_gradients(posing, name):
    changes = {
        "hidden_states": {"hidden_states": X.clone().requires_grad_()},
        "logits": {"logits": LOGITS.clone().requires_grad_()},
        "gate_up": {"experts": Experts.bf16(torch.nn.Parameter(GATE_UP), DOWN)},
    }[name]
    with pytest.raises(RuntimeError, match=f"{name} requires a gradient.*no_grad"):
        layer(**changes)
    with torch.no_grad():
        assert not layer(**changes).requires_grad


@given(st.integers(0, 70_000), st.integers(0, 70_000), st.integers(1, 32))
def test_a_workspace_serves_every_smaller_batch(tokens, more, top_k):
    sizes = [moe.workspace_bytes(count, top_k, EXPERTS) for count in (tokens, tokens + more)]
    assert sizes[0] <= sizes[1]
