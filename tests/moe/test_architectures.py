"""Each architecture, as transformers saves it, against transformers' own block."""

import json
from functools import partial, reduce
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest
import torch
from support.checkpoints import edit_config, edit_tensors, load, output

from cubin_loader import moe
from cubin_loader.moe import CheckpointError
from cubin_loader.moe.checkpoint.architectures.table import ARCHITECTURES
from cubin_loader.moe.testing.check import row_error

transformers = pytest.importorskip("transformers")

# Each goes to the types that have such a setting. Limits are low enough to matter.
SETTINGS = {"hidden_size": 64, "num_hidden_layers": 1, "num_layers": 1, "vocab_size": 8}
SETTINGS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "swiglu_limit": 0.75}
SETTINGS |= {"n_group": 4, "topk_group": 2, "num_kv_shared_layers": 0, "enable_moe_block": True}
for value, keys in {
    0: "pad_token_id bos_token_id eos_token_id first_k_dense_replace num_dense_layers "
    "moe_layer_start_index hidden_size_per_layer_input",
    1: "n_shared_experts num_shared_experts",
    2.5: "routed_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor route_scale",
    3: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts moe_top_k",
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "q_lora_rank kv_lora_rank o_lora_rank ffn_hidden_size",
    32: "intermediate_size moe_intermediate_size expert_ffn_hidden_size",
    48: "shared_expert_intermediate_size shared_intermediate_size share_expert_dim "
    "moe_shared_expert_intermediate_size",
}.items():
    SETTINGS |= dict.fromkeys(keys.split(), value)
SITU = {"hidden_act": "situ", "swiglu_limits": None}
SPARSE = {"mlp_layer_types": ["sparse"]}
OWN_SETTINGS = {
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["moe"]},
    "laguna": {"moe_router_logit_softcapping": 1.5},
    "longcat_flash": {"zero_expert_num": 5},
    "granitemoehybrid": {"layer_types": ["attention"]},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kimi_linear": {"layer_types": ["full_attention"], "num_expert_group": 4},
    "lfm2_moe": {"layer_types": ["full_attention"]},
    "llama4": {"num_experts_per_tok": 1, "intermediate_size_mlp": 16},
    "nemotron_h": {"layers_block_type": ["moe"], "moe_latent_size": 32},
    "step3p5": {"swiglu_limits": [0.75], "swiglu_limits_shared": [0.5]},
}
# One type for each description. test_checkpoints.py has more of those that share one.
UNLIKE = {repr(model): kind for kind, model in reversed(ARCHITECTURES.items())}
TYPES = sorted({*UNLIKE.values(), "qwen3_vl_moe"})
IN_MEMORY = [(kind, False) for kind in ("laguna", "minimax_m2", "nemotron_h", "step3p5")]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved(kind, folder, original=True, implementation="eager", **changes):
    """Returns the first layer's MoE block, with its shared experts, as a function."""
    known = transformers.CONFIG_MAPPING
    name = next((text for text in (f"{kind}_text", kind) if text in known), None)
    if name is None:
        pytest.skip(f"this transformers has no {kind}")
    fields = known[name]().to_dict().keys()
    settings = SETTINGS | SPARSE
    settings = {key: value for key, value in settings.items() if key in fields}
    config = known[name](**settings | OWN_SETTINGS.get(kind, {}) | changes)
    config._experts_implementation = implementation
    source = __import__(type(config).__module__.replace("configuration", "modeling"), fromlist="*")
    stem = type(config).__name__.removesuffix("Config")
    kinds = (getattr(source, f"{stem}{end}", None) for end in ("ForCausalLM", "Model"))
    with torch.device("meta"):
        model = next(filter(None, kinds))(config)
    layer = model.base_model.layers[0]
    block = next(m for m in layer.modules() if hasattr(m, "experts"))
    model.to_empty(device="cpu").eval()
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_((torch.randn_like(tensor) * 0.2).bfloat16())
        else:
            tensor.random_(12)
    model.save_pretrained(folder, save_original_format=original)

    def compute(x, *token_ids):
        if kind == "gemma4":  # its router and its experts lie in the layer itself
            return block.experts(x, *block.router(x)[:0:-1])
        out = block(x[None], *token_ids)
        out = (out[0] if isinstance(out, tuple) else out).view(x.shape)
        return out + layer.shared_mlp(x) if hasattr(layer, "shared_mlp") else out

    return compute


@pytest.mark.parametrize(("kind", "original"), [(k, True) for k in TYPES] + IN_MEMORY)
def test_what_transformers_saves(tmp_path, kind, original):
    expected = saved(kind, tmp_path, original)(x := torch.randn(40, 64))
    ranks = {"ep_size": 2, "tp_size": 3} if original else {}
    assert row_error(output(tmp_path, x, shared=True, **ranks), expected) < 1e-5


def test_situ(tmp_path):
    """transformers has it only in its FP8 experts, so their gate is lent to another block."""
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

    expected = saved("olmoe", tmp_path, implementation="batched_mm")
    caps = SimpleNamespace(gate_softcap=0.75, up_softcap=2.0)
    edit_config(
        tmp_path, hidden_act="situ", activation_situ_beta=0.75, activation_situ_linear_beta=2.0
    )
    with patch.object(OlmoeExperts, "_apply_gate", partial(FP8Experts._apply_gate, caps)):
        assert row_error(output(tmp_path, x := torch.randn(40, 64)), expected(x)) < 1e-5


def test_experts_from_a_table(tmp_path):
    x, words = torch.randn(20, 64), torch.randint(8, (20,))
    expected = saved("deepseek_v4", tmp_path, mlp_layer_types=["hash_moe"])(x, words)
    assert row_error(output(tmp_path, x, shared=True, token_ids=words), expected) < 1e-5
    edit_tensors(tmp_path, lambda all_: [t.fill_(12) for n, t in all_.items() if "tid2eid" in n])
    with pytest.raises(CheckpointError, match="tid2eid has an entry that is none of the 12"):
        load(tmp_path)


def test_a_norm_after_latent_experts(tmp_path):
    saved("nemotron_h", tmp_path)
    gain, ending = torch.randn(32), "fc2_latent_proj.weight"

    def add(tensors):
        [name] = [name for name in tensors if name.endswith(ending)]
        tensors[name.replace(ending, "after.weight")] = gain

    edit_tensors(tmp_path, add)
    normed = msgspec.structs.replace(ARCHITECTURES["nemotron_h"], latent_norm="after")
    assert load(tmp_path).latent.norm is None
    assert torch.equal(load(tmp_path, architecture=normed).latent.norm, gain)


def test_an_unknown_type_can_be_described(tmp_path):
    expected = saved("jamba", tmp_path, expert_layer_offset=0, attn_layer_offset=0)(
        x := torch.randn(9, 64)
    )
    with pytest.raises(CheckpointError, match=r"'jamba' is not known.*moe\.Architecture"):
        load(tmp_path)
    jamba = moe.Architecture(score="softmax", normalize=False)
    assert row_error(output(tmp_path, x, architecture=jamba), expected) < 1e-5


def test_names_and_keys_of_ones_own(tmp_path):
    expected = saved("olmoe", tmp_path)(x := torch.randn(9, 64))
    names = {"model.layers": "net.h", "experts": "pool", "mlp.gate.": "mlp.pick.", "_proj": "_fc"}

    def rename(tensors):
        for name in list(tensors):
            tensors[reduce(lambda n, pair: n.replace(*pair), names.items(), name)] = tensors.pop(
                name
            )

    edit_tensors(tmp_path, rename)
    text = json.loads((tmp_path / "config.json").read_text())
    text |= {"model_type": "mine", "chosen": text.pop("num_experts_per_tok")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "outer", "text_config": text}))
    mine = moe.Architecture(
        score="softmax",
        normalize="norm_topk_prob",
        layers="net.h",
        experts=("pool",),
        router=("pick",),
        projections=("gate_fc", "up_fc", "down_fc"),
        keys={"top_k": "chosen"},
    )
    assert row_error(output(tmp_path, x, architecture=mine), expected) < 1e-5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "mish"}, "hidden_act is 'mish', and there is no kernel"),
        (SITU, "lacks activation_situ_beta"),
        (SITU | {"activation_situ_beta": -1}, "must be above 0"),
        ({"hidden_act": "gelu", "swiglu_limits": [7.0]}, "no kernel for a clamp after gelu"),
        ({"scoring_func": "softmax"}, "only sigmoid is known"),
        ({"num_experts_per_tok": 13}, "cannot route as config.json says"),
        ({"hidden_size": "wide"}, "hidden_size in config.json is 'wide'"),
    ],
)
def test_settings_that_cannot_be_honoured(tmp_path, changes, words):
    saved("step3p5", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=words):
        load(tmp_path)
