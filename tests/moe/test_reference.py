"""`moe.reference` against transformers' own blocks, and the routing against its formulas."""

from collections import defaultdict

import pytest
import torch
from support.layers import METHODS

from cubin_loader import moe
from cubin_loader.moe import Activation, Experts, Routing
from cubin_loader.moe.activation import POLYNOMIALS
from cubin_loader.moe.testing.check import row_error
from cubin_loader.moe.testing.reference import _activate

transformers = pytest.importorskip("transformers")

HIDDEN, INTERMEDIATE = 64, 40


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def block_of(family, name, config, **sizes):
    """Its weights are fp32 numbers that BF16 holds exactly."""
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE} | sizes
    settings = getattr(transformers, config)(experts_implementation="eager", **sizes)
    block = getattr(module, name)(settings).eval()
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.copy_((torch.randn_like(tensor) * 0.3).bfloat16())
    return block


def agrees(block, router, routing, shared=lambda x: 0, transposed=False, **options):
    x = torch.randn(200, HIDDEN)
    weights = (block.experts.gate_up_proj, block.experts.down_proj)
    experts = Experts.bf16(*((w.mT if transposed else w).bfloat16() for w in weights), **options)
    logits = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None))
    theirs = block(x[None])
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    ours = moe.reference(x, logits, experts, routing) + shared(x)
    assert row_error(ours, theirs.view(x.shape)) < 1e-5


@pytest.mark.parametrize(("groups", "normalize"), [(8, True), (8, False), (1, True)])
def test_deepseek_v3(groups, normalize):
    top_groups = max(1, groups // 2)
    block = block_of(
        "deepseek_v3",
        "DeepseekV3MoE",
        "DeepseekV3Config",
        moe_intermediate_size=INTERMEDIATE,
        n_routed_experts=48,
        n_group=groups,
        topk_group=top_groups,
        norm_topk_prob=normalize,
    )
    bias = block.gate.e_score_correction_bias
    routing = Routing.deepseek_v3(
        8, groups=groups, top_groups=top_groups, bias=bias, scale=2.5, normalize=normalize
    )
    agrees(block, block.gate, routing, block.shared_experts)


def test_qwen3():
    sizes = {"moe_intermediate_size": INTERMEDIATE, "num_experts": 24, "norm_topk_prob": True}
    block = block_of("qwen3_moe", "Qwen3MoeSparseMoeBlock", "Qwen3MoeConfig", **sizes)
    agrees(block, block.gate, Routing.renormalize(8))


def test_mixtral():
    block = block_of("mixtral", "MixtralSparseMoeBlock", "MixtralConfig")
    agrees(block, block.gate, Routing.renormalize(2))


def test_olmoe():
    block = block_of("olmoe", "OlmoeSparseMoeBlock", "OlmoeConfig", num_attention_heads=4)
    agrees(block, block.gate, Routing.softmax(8))


def test_llama4():
    block = block_of("llama4", "Llama4TextMoe", "Llama4TextConfig")
    agrees(block, block.router, Routing.llama4(), block.shared_expert, transposed=True)


def test_gpt_oss():
    block = block_of("gpt_oss", "GptOssMLP", "GptOssConfig", num_local_experts=16)
    agrees(
        block,
        block.router,
        Routing.renormalize(4),
        transposed=True,
        activation=Activation.swiglu(alpha=1.702, beta=1.0, limit=7.0),
        layout="interleaved",
        gate_up_bias=block.experts.gate_up_proj_bias,
        down_bias=block.experts.down_proj_bias,
    )


@pytest.mark.parametrize("method", [name for name in METHODS if name != "deepseek_v3"])
def test_each_method_follows_its_formula(method):
    z, b = torch.randn(50, 24), torch.randn(24) / 2
    s, p = z.sigmoid(), z.softmax(1)
    key, score, normalized, scale = {
        "default": (p, p, False, 1),
        "renormalize": (z, z.exp(), True, 1),
        "llama4": (z, s, False, 1),
        "renormalize_naive": (p, p, True, 1),
        "top_k": (z, z, False, 1),
        "sigmoid_renorm": (s, s, True, 1),
        "minimax2": (s + b, s, True, 2.827),
        "sigmoid": (s, s, False, 1),
        "top_k_sigmoid": (z, s, False, 1),
        "logit_bias_renorm": (z + b, s, True, 2.5),
        "logit_bias": (z + b, s, False, 2.5),
    }[method]
    routing = METHODS[method](5, b)
    ids, weights = moe.reference_route(z, routing)
    assert torch.equal(ids.long(), key.topk(routing.top_k).indices)
    expected = score.gather(1, ids)
    expected = expected / expected.sum(1, keepdim=True) if normalized else expected
    torch.testing.assert_close(weights, expected * scale)


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_the_kernels_polynomials_give_the_activations(name):
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([-1e4, 1e4])]).double()
    exponent = x * sum(c * x ** (2 * power) for power, c in enumerate(POLYNOMIALS[name]))
    functional = torch.nn.functional
    expected = {
        "silu": functional.silu(x),
        "gelu": functional.gelu(x),
        "gelu_tanh": functional.gelu(x, approximate="tanh"),
    }.get(name, x.relu())
    assert (x * exponent.sigmoid() - expected).abs().max() < 4e-6


@pytest.mark.parametrize(
    "activation",
    [
        moe.Activation.situ(alpha=4, beta=25),
        moe.Activation.situ(alpha=0.5),
        moe.Activation.capped_swiglu(0.1),
        moe.Activation.capped_swiglu(7),
    ],
)
def test_the_kernels_constants_give_the_capped_activations(activation):
    f = defaultdict(float, activation.for_kernels()[0])
    gate, up = halves = torch.cartesian_prod(*[torch.linspace(-40, 40, 401).double()] * 2).T
    if f["situ"]:
        h = f["p0"] * (f["alpha"] * gate).tanh() * gate.sigmoid() * (f["beta"] * up).tanh()
    else:
        g = gate.clamp(max=f["limit"] + f["gate_headroom"])
        h = g * (f["alpha"] * g * f["p0"]).sigmoid() * up.clamp(-f["limit"], f["limit"])
    torch.testing.assert_close(h, _activate(halves, activation, 0))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: moe.Activation.ungated("situ"), "only a gated form"),
        (lambda: moe.Activation.situ(alpha=0), "alpha of situ must be a number above 0"),
        (lambda: moe.Activation.capped_swiglu(torch.ones(3)), "must be a number above 0"),
        (lambda: moe.Activation("capped_silu", gated=True, beta=1), "takes only limit"),
    ],
)
def test_caps_that_mean_nothing(make, words):
    with pytest.raises(ValueError, match=words):
        make()
