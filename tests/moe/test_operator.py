"""The torch operator: traced on any machine, and run where there is a GPU."""

import pytest
import torch
from support.layers import inputs, seen_by

from cubin_loader import moe, open_pack
from cubin_loader.moe import Activation, Routing, dispatch
from cubin_loader.moe.call import Call
from cubin_loader.moe.testing.samples import random_experts


@pytest.fixture(autouse=True)
def _compile_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def layer_parts(device):
    activation = Activation.swiglu(alpha=torch.rand(16, device=device) + 1, limit=7.0)
    experts = random_experts(16, 128, 64, device=device, bias=True, activation=activation)
    bias = torch.randn(16, device=device) / 10
    return experts, Routing.deepseek_v3(4, groups=4, top_groups=2, bias=bias, scale=2.5)


def programs(experts, routing):
    pack = open_pack("moe")

    def unfinalized(x, logits):
        rows, weights, positions = moe.fused_moe(x, logits, experts, routing, finalize=False)
        return rows[positions], weights

    def into_given_tensors(x, logits):
        out, ids = torch.empty_like(x), logits.new_empty((x.shape[0], 4), dtype=torch.int16)
        workspace = x.new_empty(1 << 20, dtype=torch.uint8)
        options = {"out": out, "ids_out": ids, "workspace": workspace, "pdl": False, "pack": pack}
        moe.fused_moe(x, logits, experts, routing, **options)
        return out, ids

    layer = moe.Layer(experts, routing)

    def built_inside(x, logits):
        weights = moe.Experts.bf16(experts.gate_up, experts.down)
        return moe.fused_moe(x, logits, weights, Routing.renormalize(2, scale=1.5))

    return {
        "fused_moe": lambda x, logits: moe.fused_moe(x * 2, logits, experts, routing) * 2,
        "given": lambda x, logits: moe.fused_experts(x, *moe.route(logits, routing), experts),
        "unfinalized": unfinalized,
        "into given tensors": into_given_tensors,
        "in place": lambda x, logits: moe.fused_moe(y := x * 2, logits, experts, routing, out=y),
        "built inside": built_inside,
        "layer": layer,
        "layer, given": lambda x, logits: layer(x, *moe.route(logits, routing)),
        "layer, with options": lambda x, logits: layer(x, logits, pdl=False),
    }


PROGRAMS = ["fused_moe", "given", "unfinalized", "into given tensors", "in place", "built inside"]
PROGRAMS += ["layer", "layer, given", "layer, with options"]


@pytest.mark.recorded
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "unfinalized"])
def test_one_graph_launches_what_eager_calls_do(posing, tensors, name):
    experts, routing = layer_parts("cpu")
    program = programs(experts, routing)[name]
    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    if name == "in place":  # a graph gives the output a buffer of its own
        program = programs(experts, routing)["fused_moe"]
    for tokens in (5, 300, 41):
        batch, launches = inputs(tokens, experts), []
        for function in (program, compiled):
            posing.launches.clear()
            with tensors.keeping():
                function(*batch)
            launches.append(seen_by(posing, [*batch, *experts.flat.tensors, routing.bias]))
        assert launches[0] == launches[1] != []


def test_meta_tensors_give_shapes():
    experts, routing = layer_parts("meta")
    assert moe.fused_moe(*inputs(7, experts), experts, routing).shape == (7, 128)


def test_flattening_loses_nothing():
    experts, routing = layer_parts("cpu")
    x, logits = inputs(3, experts)
    call = Call(x, experts, logits, routing, pdl=False, pack=open_pack("moe"), force=("a", "b"))
    assert repr(Call.of(*call.flat(), call.pack)) == repr(call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_inductor_gives_the_same_bits(name):
    experts, routing = layer_parts("cuda")
    program = programs(experts, routing)[name]
    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="inductor")
    for tokens in (5, 300, 41):
        batch = inputs(tokens, experts)
        torch.testing.assert_close(compiled(*batch), program(*batch), rtol=0, atol=0)


@pytest.mark.gpu
def test_compiled_cuda_graphs_replay_with_new_routing():
    experts, routing = layer_parts("cuda")
    program = programs(experts, routing)["fused_moe"]
    compiled = torch.compile(program, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        batch = inputs(33, experts)
        assert torch.equal(compiled(*batch), program(*batch))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fused_moe", "fused_experts", "route"])
def test_opcheck(kind, monkeypatch):
    experts, routing = layer_parts("cuda")
    (x, logits), calls = inputs(19, experts), []
    given = moe.route(logits, routing)
    monkeypatch.setattr(dispatch, "is_traced", lambda tensor: True)
    for name in ("_operator", "_route_operator"):
        monkeypatch.setattr(dispatch, name, lambda *arguments: calls.append(arguments))
    if kind == "route":
        moe.route(logits, routing)
    elif kind == "fused_moe":
        moe.fused_moe(x, logits, experts, routing, out=torch.zeros_like(x))
    else:
        moe.fused_experts(x, *given, experts, out=torch.zeros_like(x))
    operator = torch.ops.cubin_loader.route if kind == "route" else torch.ops.cubin_loader.moe
    assert set(torch.library.opcheck(operator, calls[0]).values()) == {"SUCCESS"}
