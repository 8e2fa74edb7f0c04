"""`inspect`, and loading a whole model."""

import json
from pathlib import Path

import pytest
import torch
from support import checkpoint_tables
from support.checkpoints import edit_config, edit_tensors, plain, write
from support.packs import ROOT

from cubin_loader import moe
from cubin_loader.moe.checkpoint.files import Tensors


def nvfp4_but_for_layer_1(module, n, k):
    if "layers.1." in module or "shared" in module:
        return plain(module, n, k)
    made = moe.quantize(torch.randn(1, n, k), "nvfp4")
    parts = {"weight": made.data[0], "weight_scale": made.scale[0]}
    return parts | {"weight_scale_2": made.global_scale[0, 0]}, None


@pytest.fixture
def model(tmp_path):
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.*", "shared_expert"]}
    write(tmp_path, nvfp4_but_for_layer_1, settings, intermediate=256, layers=4, shared=64)
    return tmp_path


def test_it_tells_from_the_headers_what_a_rank_will_hold(model, run, monkeypatch):
    held = 0
    for each in moe.load_layers(model, device="cpu", ep_rank=1, ep_size=2, tp_size=2).values():
        tensors = (*each.experts.flat.tensors, *each.shared.experts.flat.tensors)
        held += sum(tensor.nbytes for tensor in (*tensors, each.router_weight))
    monkeypatch.delattr(Tensors, "read")
    found = json.loads(run("inspect", model, "--ep-size", 2, "--tp-size", 2, "--json").out)
    assert (found["runs"], found["bytes_per_rank"]) == (True, held)
    assert [kind["layers"] for kind in found["kinds"]] == [[0, 2, 3], [1]]
    said = run("inspect", model, "--gpu", "9.0")
    for words in ("qwen3_moe runs", "layers 0, 2-3", "NVFP4", "gemm1_nvfp4", "a rank"):
        assert words in said.out


def test_it_says_why_a_model_cannot_run(model, run):
    missing = "model.layers.2.mlp.experts.1.up_proj.weight_scale"
    edit_tensors(model, lambda tensors: tensors.pop(missing))
    said = run("inspect", model)
    assert said.code == 1 and "cannot run" in said.out
    assert f"layers 2: the checkpoint in {model} lacks the tensor {missing}" in said.out
    edit_config(model, quantization_config={"quant_method": "awq", "version": "gemv"})
    assert (
        "layers 0-3: AWQ's version is 'gemv', and there is no kernel" in run("inspect", model).out
    )
    said = run("inspect", model / "nowhere")
    assert said.code == 1 and "Give the folder of a downloaded checkpoint" in said.out


def test_it_takes_the_description_of_an_unknown_architecture(model, run):
    edit_config(model, model_type="new\x1b[2J")
    assert "is not known" in run("inspect", model).out
    assert run("inspect", model, "--architecture", "mixtral").code == 0
    edit_config(model, "mine.json", score="sigmoid", normalize=False)
    said = run("inspect", model, "--architecture", model / "mine.json")
    assert said.code == 0 and "\x1b" not in said.out
    edit_config(model, "mine.json", normalise=True)
    assert (
        "unknown field `normalise`"
        in run("inspect", model, "--architecture", model / "mine.json").err
    )


def test_a_shard_that_is_larger_than_the_memory(model, run, monkeypatch):
    def refuse(name, *arguments, **options):
        raise RuntimeError(f"unable to mmap {name}: Cannot allocate memory (12)")

    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    assert run("inspect", model).code == 0
    with pytest.raises(moe.CheckpointError, match=r"cannot map .*add memory or swap"):
        moe.load_experts(model, 0, device="cpu")


def test_progress_is_shown_when_asked_for(model, capsys):
    edit_config(model, num_hidden_layers=3)  # which makes the last one predict a further token
    assert list(moe.load_layers(model, device="cpu")) == [0, 1, 2]
    assert capsys.readouterr().err == ""
    moe.load_layers(model, [1, 3], device="cpu", progress=True)
    assert "100%" in capsys.readouterr().err


def test_nothing_that_is_loaded_keeps_the_files_mapped(model):
    loaded = moe.load_layers(model, device="cpu")
    assert len(loaded) == 4 and str(model) not in Path("/proc/self/maps").read_text()


def test_a_rank_keeps_less_mapped_than_its_own_layer(tmp_path, monkeypatch):
    write(tmp_path, plain, None, intermediate=256)
    mapped, most, read, close = set(), [0], Tensors.read, Tensors.close

    def reading(self, name, *part):
        mapped.update([name] * ("experts" in name))
        most.append(len(mapped) * 128 * 256)
        return read(self, name, *part)

    monkeypatch.setattr(Tensors, "read", reading)
    monkeypatch.setattr(Tensors, "close", lambda self: mapped.clear() or close(self))
    experts = moe.load_experts(tmp_path, 0, tp_size=4, device="cpu").experts
    assert 0 < max(most) < experts.gate_up.numel() + experts.down.numel()


def test_the_tables_in_the_docs_are_those_of_the_code():
    page = (ROOT / "docs/checkpoints.md").read_text()
    assert checkpoint_tables.filled(page) == page, "run: python tests/support/checkpoint_tables.py"
