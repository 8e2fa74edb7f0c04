"""Registration, and which layers become ours."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python side, which .ci/engine installs")

import vllm
from support import engine_checkpoints, engine_schemes
from vllm import envs
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm_layers import as_rank, create

from cubin_loader import CubinLoaderError, Gpu
from cubin_loader.integrations.engines import verdicts
from cubin_loader.integrations.vllm import experts, method, register

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("plugin")]

LAYER = "model.layers.{0}.mlp.experts"
EXPERT_PARALLEL = {"use_ep": True, "ep_size": 2, "dp_size": 2}


def is_ours(made):
    return isinstance(made.layer.quant_method, method.Method)


def configured(folder, architecture="qwen3", **changes):
    """A configuration with no weights."""
    config = engine_checkpoints.random_model(architecture).config | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def int4(**changes):
    weights = engine_schemes.INT4 | changes
    config = engine_schemes.compressed("pack-quantized", weights)
    return {"quantization_config": config | {"ignore": [r"re:.*(self_attn|gate$|lm_head)"]}}


def test_installed_and_not_turned_on_it_changes_nothing(tmp_path):
    code = (
        "import sys, vllm.envs, vllm.plugins; vllm.plugins.load_general_plugins();"
        "print(sorted(m for m in sys.modules if m.startswith('cubin_loader.integrations.')),"
        "'CUBIN_LOADER_VLLM' in vllm.envs.environment_variables)"
    )
    variables = {name: value for name, value in os.environ.items() if name != "CUBIN_LOADER_VLLM"}
    out = subprocess.check_output(
        [sys.executable, "-c", code], env=variables, cwd=tmp_path, text=True
    )
    names = [f"cubin_loader.integrations.{n}" for n in ("engines", "engines.setting", "vllm")]
    assert out.splitlines()[-1] == f"{names} False"


def test_the_compile_cache_tells_the_settings_apart(plugin):
    strict = envs.compile_factors()
    plugin("modular")
    assert envs.compile_factors() != strict and "CUBIN_LOADER_VLLM" in strict


def test_registering_again_wraps_nothing_twice():
    before = vars(RoutedExperts)["_get_quant_method"]
    register()
    assert vars(RoutedExperts)["_get_quant_method"] is before


def test_an_untested_version_is_named(monkeypatch, logged):
    register()
    assert logged == []
    monkeypatch.setattr(vllm, "__version__", "0.41.2")
    register()
    assert logged == ["cubin-loader was tested with vLLM 0.33.0, and this is vLLM 0.41.2"]


@pytest.mark.parametrize("moved", ["_get_quant_method", "new_duty", "fused_moe.modular_kernel"])
def test_a_hook_that_has_moved_is_a_clear_error(monkeypatch, moved):
    package = "cubin_loader.integrations.vllm"
    monkeypatch.delitem(envs.environment_variables, "CUBIN_LOADER_VLLM")
    if moved == "_get_quant_method":
        monkeypatch.delattr(RoutedExperts, moved)
    elif moved == "new_duty":
        monkeypatch.setattr(experts.ModularExperts, "__abstractmethods__", frozenset([moved]))
    else:
        monkeypatch.setitem(sys.modules, f"vllm.model_executor.layers.{moved}", None)
        for name in ("hooks", "experts"):
            monkeypatch.delitem(sys.modules, f"{package}.{name}")
            monkeypatch.delattr(f"{package}.{name}")
    remedy = "Install vLLM 0.33.0, or unset CUBIN_LOADER_VLLM"
    with pytest.raises(CubinLoaderError, match=f"cannot hook into vLLM .*{moved}.*{remedy}"):
        register()


def test_one_line_says_which_layers_are_ours_and_why_the_rest_are_not(plugin, tmp_path, logged):
    plugin("1")
    config = int4()["quantization_config"]
    fine = {"targets": [r"re:.*layers\.[25]\.mlp\.experts.*"]}
    fine["weights"] = engine_schemes.INT4 | {"group_size": 16}
    config["config_groups"]["group_1"] = fine
    config["ignore"].append(r"re:.*layers\.7\..*")
    create(configured(tmp_path, num_hidden_layers=8, quantization_config=config))
    assert logged == [
        "cubin-loader: model.layers.{0-1,3-4,6}.mlp.experts: ours (INT4 by groups of 128, "
        "fused routing); "
        "model.layers.{2,5}.mlp.experts: vLLM's, because it has groups of 16, and "
        "there is no kernel for any but multiples of 32. docs/checkpoints.md lists what runs; "
        "model.layers.{7}.mlp.experts: ours (16-bit, fused routing)"
    ]


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8["ignored_layers"] = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"]
FP8["ignored_layers"] += ["model.layers.0.mlp.gate"]

# A part of the reason, and then changes to the model, to the rank and to the engine's arguments.
LEFT = {
    "FP8 scales that change within 32": (
        {"quantization_config": FP8 | {"weight_block_size": [16, 16]}},
        {},
        {},
    ),
    "hidden_size must be a multiple of 8": ({"hidden_size": 100}, {}, {}),
    "top_k|topk_ids": ({"num_experts": 64, "num_experts_per_tok": 40}, {}, {}),
    "not torch.float32": ({}, {}, {"dtype": "float32"}),
    "--moe-backend asks for triton": ({}, {}, {"moe_backend": "triton"}),
    "--max-lora-rank is 128": ({}, {}, {"enable_lora": True, "max_lora_rank": 128}),
    "--all2all-backend is naive": (
        {},
        EXPERT_PARALLEL | {"all2all_backend": "naive"},
        {},
    ),
    "do not read the weights of .*Online": ({}, {}, {"quantization": "fp8_per_tensor"}),
}


@pytest.mark.parametrize("reason", LEFT)
def test_layers_that_stay_with_vllm(plugin, monkeypatch, tmp_path, logged, reason):
    changes, rank, arguments = LEFT[reason]
    as_rank(monkeypatch, **rank)
    # It asks DeepEP, which need not be installed.
    monkeypatch.setattr(all2all_utils, "maybe_roundup_layer_hidden_size", lambda size, *_: size)
    folder = configured(tmp_path, **changes)
    with pytest.raises(CubinLoaderError, match=f"serve model.layers.0.mlp.experts: .*({reason})"):
        create(folder, **arguments)
    plugin("1")
    left = create(folder, **arguments)
    assert [f"{LAYER}: vLLM's, because" in line for line in logged] == [True]
    plugin("0")
    stock = create(folder, **arguments)
    assert type(left.layer.quant_method) is type(stock.layer.quant_method)
    shapes = [{n: p.shape for n, p in each.layer.named_parameters()} for each in (left, stock)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("gpu", "reason"), [(Gpu("10.0"), "not a Hopper"), (Gpu("9.0", driver="11.8"), "driver")]
)
def test_gpus_that_stay_with_vllm(monkeypatch, tmp_path, gpu, reason):
    monkeypatch.setattr(verdicts, "gpu_of", lambda: gpu)
    with pytest.raises(CubinLoaderError, match=reason):
        create(configured(tmp_path))


def test_a_model_that_bypasses_the_hook_is_reported(plugin, monkeypatch, tmp_path):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    def own(self, prefix, quant_config, config):
        return UnquantizedFusedMoEMethod(config)

    monkeypatch.setattr(GptOssRoutedExperts, "_get_quant_method", own, raising=False)
    with pytest.raises(CubinLoaderError, match="GptOssRoutedExperts chooses its own kernels"):
        create(configured(tmp_path, "gpt_oss"))


@pytest.mark.parametrize(
    ("architecture", "changes", "rank", "fused"),
    [
        ("qwen3", {"norm_topk_prob": False}, {"tp_size": 2}, True),
        ("qwen3", {}, {"use_ep": True, "ep_size": 2}, True),
        ("qwen3", {}, {"dp_size": 2}, False),
        ("qwen3", {}, EXPERT_PARALLEL, False),
        ("qwen3", {}, {"use_ep": True, "ep_size": 2, "enable_eplb": True}, False),
        ("deepseek", {"n_group": 1, "topk_group": 1}, {}, True),
        ("deepseek", {"n_group": 16, "topk_group": 8}, {}, False),  # vLLM ignores such groups
        ("deepseek", {"norm_topk_prob": False}, {}, True),
        ("deepseek", {"topk_method": "group_limited_greedy", "scoring_func": "softmax"}, {}, True),
    ],
)
def test_which_form_a_layer_takes(monkeypatch, tmp_path, architecture, changes, rank, fused):
    as_rank(monkeypatch, **rank)
    made = create(configured(tmp_path, architecture, **changes))
    assert is_ours(made) and made.block.experts.is_monolithic == fused
