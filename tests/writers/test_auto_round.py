"""Models that AutoRound quantizes and saves, against the forward pass of its own model."""

import copy

import pytest
import torch

pytest.importorskip("auto_round", reason="needs AutoRound: run .ci/writers")

import auto_round
from auto_round.data_type.int import quant_tensor_sym
from support.checkpoints import assert_inspect_agrees, load, output
from support.models import blocks, runnable, transformers
from tokenizers import Tokenizer, models

from cubin_loader.moe import CheckpointError
from cubin_loader.moe.testing.check import row_error

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

OWN, GPTQ, AWQ, COMPRESSED = "auto_round", "auto_gptq", "auto_awq", "llm_compressor"


@pytest.fixture(autouse=True)
def _classes_as_they_were():
    """AutoRound makes transformers' classes of experts iterable, which would mislead ModelOpt."""
    yield
    for kind in torch.nn.Module.__subclasses__():
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Experts"):
            for method in {"__getitem__", "__len__", "__iter__"} & vars(kind).keys():
                delattr(kind, method)


def quantizer(model, scheme, **options):
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    text = {"dataset": list(torch.randint(8, (8, 1, 32))), "nsamples": 8, "seqlen": 32}
    options = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False} | options
    options["amp"] = False  # or it casts the model to BF16, but only on a CPU that has that
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return auto_round.AutoRound(
        model, tokenizer, scheme=scheme, device_map="cpu", **text, **options
    )


def save(kind, form, scheme, folder, layers=1, from_files=False, **options):
    """Returns the checkpoint's folder, and the model with its weights rounded but not packed."""
    model = runnable(kind, num_hidden_layers=layers)
    model.save_pretrained(source := str(folder / "source"))
    model.name_or_path = source
    rounded, _ = quantizer(copy.deepcopy(model), scheme, **copy.deepcopy(options)).quantize()
    for name, module in list(rounded.named_modules()):
        if hasattr(module, "orig_layer"):  # which would round the activations too
            rounded.set_submodule(name, module.orig_layer)
    model = source if from_files else model  # given a path, it works on the tensors alone
    quantizer(model, scheme, **options).quantize_and_save(str(out := folder / "out"), format=form)
    [config] = out.rglob("config.json")
    return config.parent, rounded.float()


def check(folder, model, run):
    x = torch.randn(40, 256)
    for layer, block in blocks(model).items():
        # Its integers' scales are FP16.
        for ranks in ({}, {"ep_size": 2, "tp_size": 2}, {"tp_size": 5}):
            ours = output(folder, x, layer, shared=True, dtype=torch.float16, **ranks)
            assert row_error(ours, block(x).detach()) < 1e-5, ranks
        assert row_error(output(folder, x, layer, shared=True), ours) < 2**-7
    assert_inspect_agrees(run, folder, ep_size=2, tp_size=2)


@pytest.mark.parametrize(
    ("form", "bits", "group", "sym"),
    [
        (form, 4, group, sym)
        for form in (OWN, GPTQ, AWQ)
        for group in (32, 64, 128, -1)
        for sym in (1, 0)
    ]
    + [(form, 8, group, 1) for form in (OWN, GPTQ, COMPRESSED) for group in (128, -1)]
    + [("auto_round:gptqmodel", 4, 64, 0), ("auto_round:auto_gptq", 4, 64, 0)]
    + [("auto_round:auto_awq", 4, 128, 1), (COMPRESSED, 4, 32, 1), (COMPRESSED, 4, 128, 0)],
)
def test_integers(tmp_path, run, form, bits, group, sym):
    options = {"group_size": group, "sym": bool(sym)}
    folder, model = save("qwen2_moe", form, f"W{bits}A16", tmp_path, **options)
    check(folder, model, run)
    assert load(folder).experts.down.format.startswith(f"int{bits}")


@pytest.mark.parametrize(
    ("form", "scheme", "expected"),
    [
        (form, scheme, expected)
        for form in (OWN, COMPRESSED)
        for scheme, expected in {
            "MXFP4": "mxfp4",
            "MXFP8": "fp8_groups",
            "NVFP4": "nvfp4",
            "FP8_STATIC": "fp8",
            "FPW8A16": "fp8",
            "FP8_BLOCK": "fp8",
        }.items()
    ]
    + [("fp8", "FP8_BLOCK", "fp8"), (COMPRESSED, "INT8", "int8")],
)
def test_other_types(tmp_path, run, form, scheme, expected):
    folder, model = save("qwen2_moe", form, scheme, tmp_path)
    check(folder, model, run)
    assert load(folder).experts.down.format == expected


@pytest.mark.parametrize(
    "kind",
    ["mixtral", "deepseek_v3", "qwen3_next", "gpt_oss", "gemma4", "nemotron_h", "minimax_m2"],
)
def test_architectures(tmp_path, run, kind):
    check(*save(kind, OWN, "W4A16", tmp_path), run)


@pytest.mark.parametrize(
    ("kind", "form"), [("qwen2_moe", OWN), ("qwen2_moe", GPTQ), ("mixtral", OWN)]
)
def test_a_scheme_for_each_layer(tmp_path, run, kind, form):
    rules = {"layers.1.mlp.experts": {"bits": 8}, "layers.2.mlp.experts": {"bits": 16}}
    rules["layers.3.mlp.experts"] = {"group_size": 32}
    folder, model = save(kind, form, "W4A16", tmp_path, layers=4, layer_config=rules)
    check(folder, model, run)
    formats = [getattr(load(folder, layer).experts.down, "format", None) for layer in range(4)]
    assert formats == ["int4", "int8", None, "int4"]


@pytest.mark.parametrize("kind", ["qwen2_moe", "mixtral", "gemma4"])
def test_from_files_to_files(tmp_path, run, kind):
    folder, model = save(kind, OWN, "W4A16", tmp_path, from_files=True)
    if kind == "gemma4":  # whose router it quantizes only in this way
        weight = model.model.layers[0].router.proj.weight
        weight.data = quant_tensor_sym(weight.data, 4, 128)[0]
    check(folder, model, run)


@pytest.mark.parametrize("form", [OWN, GPTQ, AWQ])
def test_only_some_layers(tmp_path, run, form):
    chosen = {"to_quant_block_names": "model.layers.1"}
    folder, model = save("qwen2_moe", form, "W4A16", tmp_path, layers=2, **chosen)
    check(folder, model, run)
    assert isinstance(load(folder).experts.down, torch.Tensor)


@pytest.mark.parametrize(
    ("scheme", "options", "words"),
    [
        ("W3A16", {}, "no kernel for INT3"),
        ("MXINT4", {}, "data_type is 'mx_int'"),
        ("MXFP4", {"rotation_config": "default"}, "has a rotation_config"),
    ],
)
def test_what_is_refused(tmp_path, run, scheme, options, words):
    folder, _ = save("qwen2_moe", OWN, scheme, tmp_path, **options)
    with pytest.raises(CheckpointError, match=words):
        load(folder)
    said = run("inspect", folder)
    assert said.code == 1 and words in said.out
