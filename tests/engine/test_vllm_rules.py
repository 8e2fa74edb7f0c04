"""Each activation and routing, against vLLM's own router and its activations in torch."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python side, which .ci/engine installs")

import torch
from support.engine_checkpoints import DEVICE, error
from torch.nn import functional
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.models import cohere2_moe, gemma4
from vllm.model_executor.models.llama4 import Llama4MoE
from vllm_layers import configure

from cubin_loader import CubinLoaderError

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("plugin", "kernels")]

EXPERTS, HIDDEN, WIDTH, TOKENS = 8, 128, 64, 19
UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}
CLAMPED = {"swiglu_limit": 1.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0}
SITU = {"activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5}
BIAS = {"scoring_func": "sigmoid", "e_score_correction_bias": True, "routed_scaling_factor": 2.5}
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
ROOTS = BIAS | {"scoring_func": "sqrtsoftplus"}
LLAMA4 = {"top_k": 1, "renormalize": False, "apply_router_weight_on_input": True}


@pytest.fixture
def config(checkpoint):
    config = configure(checkpoint("qwen3", "bf16")[1])
    with set_current_vllm_config(config), torch.inference_mode():
        yield config


def made(**options):
    sizes = {"num_experts": EXPERTS, "top_k": 2, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
    with torch.device(DEVICE):
        if options.get("e_score_correction_bias"):
            options["e_score_correction_bias"] = torch.nn.Parameter(torch.randn(EXPERTS) / 4)
        if options.get("hash_indices_table"):
            options["hash_indices_table"] = torch.rand(TOKENS, EXPERTS).argsort()[:, :2].int()
        if options.get("custom_routing_function") is _gemma4:
            options["custom_routing_function"] = _gemma4()
        runner = FusedMoEFactory(**sizes | options, params_dtype=torch.bfloat16, prefix="experts")
    layer = runner.routed_experts
    for weight in (layer.w13_weight, layer.w2_weight):
        weight.normal_(std=4 / weight.shape[2] ** 0.5)
    layer.quant_method.process_weights_after_loading(layer)
    return runner


def difference(config, runner, function):
    layer = runner.routed_experts
    x, logits = torch.randn(TOKENS, HIDDEN).bfloat16().to(DEVICE), torch.randn(TOKENS, EXPERTS)
    logits, tokens = logits.to(DEVICE), torch.randperm(TOKENS).int().to(DEVICE)
    shares, ids = runner.router.select_experts(x, logits, input_ids=tokens)
    first, second = (weight[ids.long()].float() for weight in (layer.w13_weight, layer.w2_weight))
    before, after = (shares, 1) if layer.apply_router_weight_on_input else (1, shares)
    rows = function((torch.einsum("tknh,th->ntk", first, x.float()) * before).permute(1, 2, 0))
    wanted = (torch.einsum("tkhn,tkn->htk", second, rows) * after).sum(2).T
    with set_forward_context(None, config, num_tokens=TOKENS):
        return error(runner(x, logits, tokens), wanted)


def native(name, *arguments):
    """vLLM's own function, without the constructor's search for a compiled one."""
    module = object.__new__(getattr(activation, name))
    vars(module).update(*arguments)
    return module.forward_native


@pytest.mark.parametrize(
    ("name", "options", "function"),
    [
        ("gelu", {}, native("GeluAndMul", {"approximate": "none"})),
        ("gelu_tanh", {}, native("GeluAndMul", {"approximate": "tanh"})),
        ("swigluoai", {}, native("SwigluOAIAndMul", {"alpha": 1.702, "limit": 7.0})),
        (
            "silu",
            {"swiglu_limit": 1.5},
            native("SiluAndMulWithClamp", {"swiglu_limit": 1.5, "alpha": 1.0, "beta": 0.0}),
        ),
        (
            "swigluoai_uninterleave",
            CLAMPED,
            native("SiluAndMulWithClamp", {"swiglu_limit": 1.5, "alpha": 1.7, "beta": 1.0}),
        ),
        ("swiglustep", {}, native("SwigluStepAndMul", {"limit": 7.0})),
        ("situ", SITU, native("SituAndMul", {"beta": 1.5, "linear_beta": 2.5})),
        (
            "situ",
            {"activation_situ_beta": 4},
            native("SituAndMul", {"beta": 4, "linear_beta": None}),
        ),
        ("relu2_no_mul", UNGATED, native("ReLUSquaredActivation")),
        ("silu_no_mul", UNGATED, functional.silu),
        ("gelu_no_mul", UNGATED, functional.gelu),
        ("gelu_tanh_no_mul", UNGATED, lambda x: functional.gelu(x, approximate="tanh")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_activations(config, name, options, function):
    assert difference(config, made(activation=name, **options), function) < 0.01


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("swiglustep", CLAMPED),
        ("situ", SITU | CLAMPED),
        ("silu", CLAMPED),
        ("swigluoai", CLAMPED),
        ("gelu", {"swiglu_limit": 3}),
    ],
)
def test_activations_that_stay_with_vllm(config, name, options):
    with pytest.raises(CubinLoaderError, match=f"its activation is {name}"):
        made(activation=name, **options)


def _gemma4():
    router = gemma4.Gemma4Router(
        SimpleNamespace(hidden_size=HIDDEN, num_experts=EXPERTS, rms_norm_eps=1e-6)
    )
    router.per_expert_scale.uniform_(0.5, 2)
    return router.routing_function


def _worst_expert(gating_output, **_):
    return gating_output.min(1, keepdim=True)


# Whether we route, and the layer's options.
ROUTINGS = {
    "softmax": (True, {"renormalize": False}),
    "sigmoid": (True, {"scoring_func": "sigmoid", "renormalize": False}),
    "sigmoid, normalized": (True, {"scoring_func": "sigmoid"}),
    "MiniMax-M2": (True, BIAS),
    "Kimi K2": (True, BIAS | GROUPS | {"num_expert_group": 1, "topk_group": 1}),
    "DeepSeek-V3": (True, BIAS | GROUPS),
    "Llama 4": (True, LLAMA4 | {"custom_routing_function": Llama4MoE.custom_routing_function}),
    "DeepSeek-V3, not normalized": (True, BIAS | GROUPS | {"renormalize": False}),
    "ERNIE": (True, BIAS | {"scoring_func": "softmax"}),
    "Cohere": (True, {"custom_routing_function": cohere2_moe.token_choice_with_bias}),
    "Gemma 4": (True, {"custom_routing_function": _gemma4}),
    "DeepSeek-V4": (True, ROOTS),
    "DeepSeek-V4, with a table": (True, ROOTS | {"hash_indices_table": True}),
    "DeepSeek-V2": (True, GROUPS | {"renormalize": False, "routed_scaling_factor": 16.0}),
    "groups that vLLM ignores": (False, GROUPS | {"num_expert_group": 3}),
    "another function": (False, {"top_k": 1, "custom_routing_function": _worst_expert}),
    "a scale that vLLM ignores": (True, {"routed_scaling_factor": 3.0}),
    "weights on the input": (False, LLAMA4),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_routings(monkeypatch, config, name):
    if DEVICE == "cpu":
        own = gemma4.gemma4_routing_function_torch
        monkeypatch.setattr(gemma4, "gemma4_fused_routing_kernel_triton", own)
    fused, options = ROUTINGS[name]
    runner = made(**options)
    assert runner.is_monolithic == fused
    assert difference(config, runner, native("SiluAndMul")) < 0.01
