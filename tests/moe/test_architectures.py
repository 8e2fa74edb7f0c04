"""Each architecture, as transformers saves it, against transformers' own block."""

import json
import re
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest
import torch
from support.checkpoints import edit_config, edit_tensors, load, output
from support.models import blocks, config_class, on_meta, tiny, transformers

from cubin_loader import moe
from cubin_loader.moe import CheckpointError
from cubin_loader.moe.checkpoint.architectures.table import ARCHITECTURES, REFUSED
from cubin_loader.moe.testing.check import row_error

SITU = {"hidden_act": "situ", "swiglu_limits": None}
# One type for each description is also cut for ranks.
UNLIKE = {repr(model): kind for kind, model in reversed(ARCHITECTURES.items())}
# Step 3.7's text model is step3p5, and Kimi K2 is DeepSeek-V3 by another name.
TYPES = sorted(ARCHITECTURES.keys() - {"step3p7", "kimi_k2"})
IN_MEMORY = [(kind, False) for kind in ("laguna", "minimax_m2", "nemotron_h", "step3p5")]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved(kind, folder, original=True, implementation="eager", **changes):
    """Returns the first layer's MoE block, with its shared experts, as a function."""
    model = on_meta(tiny(kind, **changes), implementation).to_empty(device="cpu")
    block = blocks(model)[0]
    block.randomize()
    model.save_pretrained(folder, save_original_format=original)
    return block


@pytest.mark.parametrize(("kind", "original"), [(k, True) for k in TYPES] + IN_MEMORY)
def test_what_transformers_saves(tmp_path, caplog, kind, original):
    expected = saved(kind, tmp_path, original)(x := torch.randn(40, 64))
    ranks = {"ep_size": 2, "tp_size": 3} if original and kind in UNLIKE.values() else {}
    assert row_error(output(tmp_path, x, shared=True, **ranks), expected) < 1e-5
    assert "no use for" not in caplog.text


def test_every_type_of_transformers_with_experts_has_been_looked_at():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {s.parent.name for s in sources if re.search(rb"\nclass \w+Experts\(", s.read_bytes())}
    with_encoders = {"nllb_moe", "switch_transformers"}
    if not transformers.__version__.startswith("5.17."):
        pytest.skip("later releases add types, which are refused as unknown")
    assert found - with_encoders <= ARCHITECTURES.keys() | REFUSED.keys()


@pytest.mark.parametrize("kind", REFUSED)
def test_a_type_that_is_like_no_other_is_refused_with_the_cause(tmp_path, kind):
    config_class(kind)().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=re.escape(". ".join(REFUSED[kind]))):
        load(tmp_path)


def test_the_remedy_for_a_block_that_ends_in_a_norm(tmp_path):
    block = saved("axk1", tmp_path)
    ours = output(tmp_path, x := torch.randn(9, 64), shared=True, architecture="deepseek_v3")
    assert row_error(block.module.post_mlp_layernorm(ours), block(x)) < 1e-5


def test_tensors_that_an_architecture_has_no_use_for_are_named(tmp_path, caplog, run):
    saved("qwen2_moe", tmp_path)
    load(tmp_path, architecture="olmoe")
    warning = "no use for the block's shared_expert_gate.weight."
    assert warning in caplog.text
    assert warning in run("inspect", tmp_path, "--architecture", "olmoe").out


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("axk2", {"n_group": None, "topk_group": None}),
        ("cohere2_moe", {"expert_selection_fn": "softmax", "norm_topk_prob": False}),
        ("cohere2_moe", {"num_shared_experts": 0, "norm_topk_prob": False}),
        ("cohere2_moe", {"shared_expert_combination_strategy": "sum"}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
        ("granitemoe_swa", {"shared_intermediate_size": 0}),
        ("nemotron_h", {"mlp_bias": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_settings_that_change_the_block(tmp_path, kind, changes):
    expected = saved(kind, tmp_path, **changes)(x := torch.randn(40, 64))
    assert row_error(output(tmp_path, x, shared=True), expected) < 1e-5


def test_situ(tmp_path):
    """transformers has it only in its FP8 experts, so their gate is lent to another block."""
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

    if "gate_softcap" not in FP8Experts._apply_gate.__code__.co_names:
        pytest.skip("this transformers has no situ")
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
    expected = saved("jamba", tmp_path)(x := torch.randn(9, 64))
    edit_config(tmp_path, model_type="mine")
    with pytest.raises(CheckpointError, match=r"'mine' is not known.*moe\.Architecture"):
        load(tmp_path)
    mine = moe.Architecture(score="softmax", normalize=False)
    assert row_error(output(tmp_path, x, architecture=mine), expected) < 1e-5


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
        ({"model_type": "aria", "hidden_act": "gelu"}, "only 'silu' is known"),
        ({"model_type": "ernie4_5_moe", "moe_norm_min": 0.25}, "only 1e-12 is known"),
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
