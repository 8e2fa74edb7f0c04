"""What ModelOpt quantizes and exports, against transformers' blocks with ModelOpt's weights."""

import copy
from contextlib import redirect_stdout

import pytest
import torch

pytest.importorskip("modelopt", reason="needs ModelOpt: run .ci/writers")

import modelopt.torch.quantization as mtq
from decoders import modelopt_weight
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file
from support.checkpoints import assert_inspect_agrees, load, output
from support.models import blocks, one_by_one, runnable

from cubin_loader.moe import CheckpointError
from cubin_loader.moe.testing.check import row_error

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

FP8, CHANNELS, BLOCKS = "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"
NVFP4, MXFP8, MXFP4 = "NVFP4_DEFAULT", "MXFP8_DEFAULT", "MXFP4_DEFAULT"
# Each of its presets that loads, with the format that it must have here.
PRESETS = {
    FP8: "fp8",
    CHANNELS: "fp8",
    BLOCKS: "fp8",
    MXFP8: "fp8_groups",
    NVFP4: "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "NVFP4_EXPERTS_ONLY": "nvfp4",
    MXFP4: "mxfp4",
    "MXFP4_MLP_WEIGHT_ONLY": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
    "INT8_WEIGHT_ONLY": "int8",
    "INT8_DEFAULT": "int8",
}
FUSED = ("llama4", "gpt_oss")
OTHERS = ("mixtral", "deepseek_v3", "qwen3_5_moe", "gemma4", "nemotron_h", "minimax_m2", "lfm2_moe")


def preset(name):
    return copy.deepcopy(getattr(mtq, f"{name}_CFG"))


def export(kind, settings, folder, **sizes):
    """Returns the model as it was before."""
    model = runnable(kind, **sizes)
    before = copy.deepcopy(model).float()
    with torch.no_grad(), redirect_stdout(None):
        mtq.quantize(model, settings, lambda model: model(torch.randint(8, (4, 32))))
        export_hf_checkpoint(model, export_dir=folder)
    return before


def from_the_layer(tensors):
    """ModelOpt and transformers may differ on what goes before it."""
    return {name.rpartition("layers.")[2]: tensor for name, tensor in tensors.items()}


def check(model, folder, run):
    tensors, x = from_the_layer(load_file(folder / "model.safetensors")), torch.randn(40, 256)
    for layer, block in blocks(model).items():
        places = from_the_layer(block.places())
        for name, place in (
            places if places.keys() <= tensors.keys() else one_by_one(places)
        ).items():
            block.put(place, modelopt_weight(tensors, name, place.shape))
        # INT8's scales are fp32 on disk, and are rounded to the layer's type.
        rounded = getattr(load(folder, layer).experts.down, "format", None) == "int8"
        for ranks in ({}, {"ep_size": 2, "tp_size": 2}, {"tp_size": 5}):
            ours = output(folder, x, layer, shared=True, **ranks)
            assert row_error(ours, block(x).detach()) < (2**-7 if rounded else 1e-5), ranks
    assert_inspect_agrees(run, folder, ep_size=2, tp_size=2)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("qwen2_moe", name) for name in PRESETS]
    + [(kind, name) for kind in FUSED for name in (FP8, CHANNELS, NVFP4, "W4A16_NVFP4")]
    + [(kind, name) for kind in OTHERS for name in (FP8, NVFP4)],
)
def test_what_modelopt_exports(tmp_path, run, kind, name):
    check(export(kind, preset(name), tmp_path), tmp_path, run)
    assert load(tmp_path).experts.down.format == PRESETS[name]


@pytest.mark.parametrize("kind", FUSED)
@pytest.mark.parametrize("width", [128, 256])
def test_fused_experts_of_which_a_matrix_is_square(tmp_path, run, kind, width):
    check(export(kind, preset(NVFP4), tmp_path, intermediate_size=width), tmp_path, run)


@pytest.mark.parametrize("kind", ["qwen2_moe", "mixtral", *FUSED])
def test_mixed_precision(tmp_path, run, kind):
    """NVFP4, FP8 and 16 bits by layer, and FP8 for the first shared expert."""
    settings = preset(NVFP4)
    for module in ("*layers.1.*", "*layers.0.*shared_expert.*"):
        for quantizer in ("weight_quantizer*", "input_quantizer"):
            rule = {"quantizer_name": f"{module}proj*{quantizer}", "cfg": {"num_bits": (4, 3)}}
            settings["quant_cfg"].append(rule)
    settings["quant_cfg"].append({"quantizer_name": "*layers.2.*", "enable": False})
    check(export(kind, settings, tmp_path, num_hidden_layers=3), tmp_path, run)
    formats = [getattr(load(tmp_path, layer).experts.down, "format", None) for layer in range(3)]
    assert formats == ["nvfp4", "fp8", None]


@pytest.mark.parametrize(
    ("kind", "name", "width", "words"),
    [
        ("qwen2_moe", "INT4_BLOCKWISE_WEIGHT_ONLY", 384, "quant_algo is 'W4A16_AWQ'"),
        ("qwen2_moe", "W4A8_NVFP4_FP8", 384, "quant_algo is 'W4A8_NVFP4_FP8'"),
        ("qwen2_moe", "INT8_SMOOTHQUANT", 384, "pre_quant_scale smooths"),
        # It quantizes these as they lie, though they are transposed.
        *((kind, MXFP8, 384, "grouped along the wrong axis") for kind in FUSED),
        *(("gpt_oss", MXFP4, width, "grouped along the wrong axis") for width in (128, 256, 384)),
        ("llama4", BLOCKS, 384, "grouped along the wrong axis"),
    ],
)
def test_what_is_refused(tmp_path, run, kind, name, width, words):
    export(kind, preset(name), tmp_path, intermediate_size=width)
    with pytest.raises(CheckpointError, match=words):
        _ = load(tmp_path).shared
    said = run("inspect", tmp_path)
    assert said.code == 1 and words in said.out
