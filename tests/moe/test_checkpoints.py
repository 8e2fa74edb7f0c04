"""`load_experts` on checkpoints that transformers and compressed-tensors write, and on others'."""

import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import BLOCK, edit_config, load, output

from cubin_loader import moe
from cubin_loader.moe import CheckpointError
from cubin_loader.moe.checkpoint.files import Tensors
from cubin_loader.moe.testing.check import row_error

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6},
    "mixtral": {},
    "granitemoe": {"intermediate_size": 64},
    "deepseek_v3": DEEPSEEK | {"moe_intermediate_size": 64},
    "glm4_moe": DEEPSEEK | {"moe_intermediate_size": 64},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 128},
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved_model(family, folder, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    [block] = [m for m in model.model.layers[0].children() if hasattr(m, "experts")]
    for name, tensor in block.state_dict().items():
        tensor.copy_((torch.randn_like(tensor) * 0.1 * ("shared" not in name)).bfloat16())
    model.save_pretrained(folder, **options)
    return block.eval()


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saves(tmp_path, family, original):
    block = saved_model(family, tmp_path, max_shard_size="200KB", save_original_format=original)
    expected = block((x := torch.randn(40, 128))[None])
    expected = (expected[0] if isinstance(expected, tuple) else expected).view(x.shape)
    assert row_error(output(tmp_path, x), expected) < 1e-5
    assert row_error(output(tmp_path, x, ep_size=3, tp_size=2), expected) < 1e-5


def test_a_rank_reads_only_its_own_share(tmp_path, monkeypatch):
    saved_model("mixtral", tmp_path, max_shard_size="130KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {
        f for n, f in index.items() if ".experts.7." in n or ".experts.6." in n or ".gate." in n
    }
    for file in set(index.values()) - needed:
        (tmp_path / file).unlink()
    counts, read = Counter(), Tensors.read

    def counted(self, name, *part):
        counts["experts" in name] += (tensor := read(self, name, *part)).numel()
        return tensor

    monkeypatch.setattr(Tensors, "read", counted)
    assert load(tmp_path, ep_rank=3, ep_size=4, tp_rank=1, tp_size=2).experts.expert_offset == 6
    assert counts[True] == 2 * 3 * 128 * 128


@pytest.fixture
def compressed(tmp_path):
    pytest.importorskip("compressed_tensors")
    from granite_quantized import compress

    def write(preset):
        sizes = torch.rand(4, 512, 1) * torch.arange(1, 3).repeat_interleave(256)[:, None]
        weights = (
            torch.randn(4, 512, 128) * sizes / 16,
            torch.randn(4, 128, 256) / 16,
            torch.randn(4, 128),
        )
        return compress(*(w.bfloat16() for w in weights), 2, preset, tmp_path)

    return write


@pytest.mark.parametrize(
    "preset",
    [
        "NVFP4",
        "NVFP4A16",
        "MXFP4A16",
        "W4A16",
        "W4A16_ASYM",
        "W4A8",
        "W4AFP8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A16",
        "W8A8",
        "MXFP8",
    ],
)
def test_what_compressed_tensors_saves(compressed, tmp_path, preset):
    theirs, ours = compressed(preset), load(tmp_path).experts
    for name in ("gate_up", "down"):
        weights = torch.stack([getattr(ours, name).dequantize(expert) for expert in range(4)])
        # The library rounds its scales and its result to BF16.
        torch.testing.assert_close(weights, getattr(theirs, name).float(), rtol=2**-7, atol=0)
    assert (getattr(ours.down, "input_scale", None) is not None) == (preset == "FP8")
    assert ours.fp8_activations == (preset in ("W4A8", "W4AFP8"))
    x = torch.randn(20, 128)
    assert row_error(output(tmp_path, x, ep_size=2, tp_size=2), output(tmp_path, x)) < 1e-5


def requantize(folder, scheme, endings):
    """Rewrites each expert's matrix as `endings(quantized)` says. Returns the gate of expert 1."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        quantized = moe.quantize(tensors.pop(name)[None], scheme)
        tensors |= {
            name.removesuffix("weight") + k: v.contiguous() for k, v in endings(quantized).items()
        }
        if ".1.gate_proj" in name:
            gate = quantized.dequantize(0)
    save_file(tensors, folder / "model.safetensors")
    return gate


def scaled(name, shape, **more):
    return lambda q: (
        {"weight": q.data[0], name: q.scale[0].view(shape(q.scale[0]))}
        | {key: value(q) for key, value in more.items()}
    )


def same(scale):
    return scale.shape


DEEPSEEK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
WRITERS = {
    "deepseek": (DEEPSEEK_FP8, "fp8_block", scaled("weight_scale_inv", same)),
    "FP8": (
        None,
        "fp8_tensor",
        scaled("weight_scale", lambda s: (), input_scale=lambda q: q.scale.sum()),
    ),
    "FP8_PER_CHANNEL_PER_TOKEN": (None, "fp8_channel", scaled("weight_scale", lambda s: -1)),
    "FP8_PB_WO": (None, "fp8_block", scaled("weight_scale", lambda s: (len(s), 1, -1, 1))),
    "NVFP4": (
        None,
        "nvfp4",
        scaled("weight_scale", same, weight_scale_2=lambda q: q.global_scale.sum()),
    ),
}


@pytest.mark.parametrize("intermediate", [192, 256])
@pytest.mark.parametrize("writer", WRITERS)
def test_deepseek_and_modelopt(tmp_path, monkeypatch, writer, intermediate):
    monkeypatch.setitem(FAMILIES["qwen3_moe"], "moe_intermediate_size", intermediate)
    saved_model("qwen3_moe", tmp_path)
    dense, (config, scheme, endings) = output(tmp_path, x := torch.randn(20, 128)), WRITERS[writer]
    gate = requantize(tmp_path, scheme, endings)
    if config:
        edit_config(tmp_path, quantization_config=config)
    else:
        edit_config(tmp_path, "hf_quant_config.json", quantization={"quant_algo": writer})
    assert torch.equal(load(tmp_path).experts.gate_up.dequantize(1)[:intermediate], gate)
    assert row_error(whole := output(tmp_path, x), dense) < (0.3 if writer == "NVFP4" else 0.08)
    assert row_error(output(tmp_path, x, tp_size=2), whole) < 1e-5


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    block, tensors = saved_model("gpt_oss", tmp_path), load_file(tmp_path / "model.safetensors")
    for name in ("gate_up_proj", "down_proj"):
        q = moe.quantize(tensors.pop(stem := f"{BLOCK}.experts.{name}").mT, "mxfp4")
        blocks = q.data.unflatten(2, (-1, 16))
        tensors |= {f"{stem}_blocks": blocks, f"{stem}_scales": q.scale}
        getattr(block.experts, name).copy_(convert_moe_packed_tensors(blocks, q.scale))
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    x = torch.randn(20, 128)
    assert row_error(output(tmp_path, x, ep_size=2, tp_size=2), block(x[None])[0][0]) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_algo": "INT4_AWQ"}}, "quant_algo is 'INT4_AWQ'"),
        ({"quantization_config": DEEPSEEK_FP8 | {"weight_block_size": [1, 16]}}, r"\[1, 16\]"),
        ({"quantization_config": DEEPSEEK_FP8}, "is torch.float32, and the configuration says"),
        ({"model_type": "mine"}, "'mine' is not known"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"norm_topk_prob": None}, "lacks norm_topk_prob"),
        ({"hidden_size": 64}, r"gate_proj.weight is \[256, 128\]"),
        ({"num_local_experts": 7}, f"lacks the tensor {BLOCK}.experts.6.gate_proj.weight"),
    ],
)
def test_nothing_is_guessed(tmp_path, changes, message):
    saved_model("olmoe", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_missing_and_damaged_files(tmp_path):
    with pytest.raises(CheckpointError, match=r"config\.json: No such file"):
        load(tmp_path)
    saved_model("olmoe", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(CheckpointError, match="0 blocks of experts for layer 1"):
        moe.load_experts(tmp_path, 1)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match="download it again"):
        load(tmp_path)
