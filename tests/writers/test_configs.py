"""Any model's config, as a small checkpoint, against transformers' block.

    CONFIGS=FOLDER .ci/writers -k published

tries each folder in FOLDER that has a config.json, and maybe an hf_quant_config.json. One that the
loader refuses is listed as an expected failure, with the reason. A wrong result fails.
"""

import os
from pathlib import Path

import pytest
import torch

pytest.importorskip("auto_round", reason="needs AutoRound: run .ci/writers")
pytest.importorskip("modelopt", reason="needs ModelOpt: run .ci/writers")

import shrunk
from safetensors import safe_open
from support.checkpoints import assert_inspect_agrees, edit_config, output
from support.models import tiny, transformers

from cubin_loader.moe import CheckpointError
from cubin_loader.moe.testing.check import row_error

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.shared_expert*"]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
COMPRESSED |= {"config_groups": {"all": {"targets": ["Linear"], "weights": INT4}}}
# Models around a text model, and a few forms on disk that are one model's alone.
OWN = {
    "deepseek_ocr2": None,
    "deepseek_v4": BLOCKS | {"scale_fmt": "ue8m0"},
    "diffusion_gemma": None,
    "gemma4": NVFP4,
    "gpt_oss": {"quant_method": "mxfp4"},
    "kimi_k25": COMPRESSED,
    "llama4": NVFP4,
    "minimax_m3_vl": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    "qwen3_5_moe": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "qwen3_omni_moe": {"quant_method": "awq", "bits": 4, "group_size": 64},
    "qwen3_vl_moe": None,
    "step3p7": BLOCKS,
}


@torch.no_grad()
def check(source, folder, run):
    for layer, block in shrunk.write(source, folder).items():
        # Large enough for the activations' limits to matter.
        x, words = 4 * torch.randn(48, block.model.config.get_text_config().hidden_size), []
        if block.model.config.model_type == "deepseek_v4":
            words = [torch.randint(8, [len(x)])]
        options = {"shared": True, "token_ids": words[0] if words else None}
        expected = block(x, *words)
        for ranks in ({}, {"ep_size": 2, "tp_size": 2}):
            ours = output(folder, x, layer, dtype=type_of_scales(folder), **options, **ranks)
            assert row_error(ours, expected) < 1e-4, (layer, ranks)
    assert_inspect_agrees(run, folder, ep_size=2, tp_size=2)


def type_of_scales(folder):
    """Integers' scales are rounded to the layer's type, and GPTQ's are FP16."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
    return torch.float16 if any(name.endswith(".qweight") for name in names) else torch.bfloat16


@pytest.mark.parametrize("kind", OWN)
def test_a_config_that_transformers_writes(tmp_path, run, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
    config = tiny({"kimi_k25": "deepseek_v3", "step3p7": "step3p5"}.get(kind, kind))
    text = {k: sizes.get(k, 128 if v == 48 else v) for k, v in config.to_dict().items()}
    if kind == "qwen3_omni_moe":
        config = transformers.CONFIG_MAPPING[kind](thinker_config={"text_config": text})
        config.enable_audio_output = False
    elif config.model_type != kind:
        eyes = {"vision_config": {}} if kind == "diffusion_gemma" else {}
        config = transformers.CONFIG_MAPPING[kind](text_config=text, **eyes)
    else:
        config = type(config)(**text)
    config.save_pretrained(source := tmp_path / "source")
    edit_config(source, quantization_config=OWN[kind])
    check(source, tmp_path, run)


if folder := os.environ.get("CONFIGS"):
    sources = sorted(path.parent for path in Path(folder).glob("*/config.json"))
    assert sources, f"no folder in {folder} has a config.json"

    @pytest.mark.parametrize("source", sources, ids=lambda path: path.name)
    def test_a_published_config(tmp_path, run, source):
        try:
            check(source, tmp_path, run)
        except CheckpointError as error:
            pytest.xfail(str(error))
