"""vLLM's own loaders and layers, from a checkpoint on disk. With a GPU, our kernels run."""

import ast
import gc
import re
import sys
import weakref
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python side, which .ci/engine installs")

import torch
from safetensors.torch import load_file, save_file
from support.engine_checkpoints import (
    DEVICE,
    TOP_K,
    W4A8_TOKENS,
    W4A8_WIDTH,
    error,
    random_model,
    states,
    tolerance,
    write,
)
from support.engine_schemes import EXPERTS, SCHEMES
from vllm.platforms import current_platform
from vllm_layers import as_rank, create, expected, load, register_llama4

from cubin_loader import moe
from cubin_loader.moe.formats import packing
from cubin_loader.moe.routing import product

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("plugin")]
computing = pytest.mark.usefixtures("kernels")

CASES = [("qwen3_mx" if "mxfp4" in s else "qwen3", s) for s in SCHEMES if s != "mxfp4"]
CASES += [("deepseek", "fp8_block"), ("deepseek", "compressed_nvfp4")]
CASES += [("gpt_oss", s) for s in ("bf16", "mxfp4", "modelopt_fp8", "modelopt_nvfp4")]
KINDS = ["bf16", "fp8_block", "modelopt_fp8", "compressed_int4", "compressed_nvfp4", "awq"]
# One for each thing that the hand-over does. vLLM's own loaders cannot reload gpt-oss in BF16 or
# compressed-tensors FP8 by tensor, on any back end.
_MORE = ["fp8_static", "fp8_block_64", "compressed_fp8_32x256", "modelopt_mxfp8", "modelopt_nvfp4"]
_MORE += ["compressed_int4_zp", "compressed_w8a8", "compressed_w4a8", "gptq_int8", "auto_round_zp"]
VARIED = [("qwen3", scheme) for scheme in KINDS + _MORE]
VARIED += [("deepseek", "fp8_block"), ("gpt_oss", "mxfp4"), ("qwen3_mx", "compressed_mxfp4_w4a8")]
_REPACKED = "int|fp4|mxfp|awq|gptq|auto_round|w.a8|_64"
FORMS = {"strict": "MonolithicExperts", "strict,modular": "ModularExperts"}

both_forms = pytest.mark.parametrize("setting", FORMS)


def places(layer):
    return {name: (p.data_ptr(), p.shape, p.dtype) for name, p in layer.named_parameters()}


@computing
@pytest.mark.parametrize(
    ("architecture", "scheme", "setting"),
    [(*case, "strict") for case in CASES]
    + [(*case, "strict,modular") for case in CASES if case[0] in ("deepseek", "gpt_oss")],
)
def test_a_checkpoint_gives_its_model(plugin, checkpoint, architecture, scheme, setting):
    plugin(setting)
    model, folder = checkpoint(architecture, scheme)
    loaded = load(folder)
    assert loaded.form == FORMS[setting]
    for tokens in (1, 37) if DEVICE == "cpu" else (1, 3, 37, 700):
        x = states(model, tokens)
        before = x.clone()
        assert error(loaded(x), expected(model, loaded, x)) < tolerance(scheme), tokens
        assert torch.equal(x, before)  # the shared experts read it too


@computing
@pytest.mark.parametrize(("architecture", "scheme"), VARIED)
def test_a_reload_writes_in_place(checkpoint, architecture, scheme):
    loaded = load(checkpoint(architecture, scheme)[1])
    model, folder = checkpoint(architecture, scheme, seed=1)
    before, x = places(loaded.layer), states(model, 9)
    loaded(x)
    loaded.reload(folder)
    assert places(loaded.layer) == before
    assert error(loaded(x), expected(model, loaded, x)) < tolerance(scheme)


@computing
@pytest.mark.parametrize("scheme", [*KINDS, "modelopt_nvfp4", "gptq"])
def test_the_parameters_are_the_only_copy(checkpoint, scheme):
    """Rebalancing moves experts through `get_expert_weights`, and tells nobody."""
    model, folder = checkpoint("qwen3", scheme)
    loaded, x = load(folder), states(model, 9)
    before, order = loaded(x), torch.arange(EXPERTS, device=DEVICE).roll(5)
    for rows in (*loaded.layer.get_expert_weights(), loaded.block.gate.weight):
        rows.data.view(torch.uint8).copy_(rows.data.view(torch.uint8)[order])
    assert error(loaded(x), before) < 0.005

    stored = sum(p.untyped_storage().nbytes() for p in loaded.layer.parameters())
    bits = 16 if scheme == "bf16" else 8 if "fp8" in scheme else 4.5
    assert stored < 1.03 * sum(m.integers.numel() for m in model.experts[0]) * bits / 8
    alive = [weakref.ref(p.untyped_storage()) for p in loaded.layer.parameters()]
    loaded.layer._parameters.clear()
    del rows
    gc.collect()
    assert [each() for each in alive] == [None] * len(alive)


@computing
@pytest.mark.parametrize("case", [c for c in VARIED if re.search(_REPACKED, c[1])], ids=str)
def test_weights_are_repacked_where_they_were_loaded(checkpoint, case):
    made = create(checkpoint(*case)[1], load_format="dummy")
    unread = "qzeros" if case[1].startswith("gptq") else ()
    large = [p for n, p in made.layer.named_parameters() if p.ndim == 3 and not n.endswith(unread)]
    for parameter in made.layer.parameters():
        parameter.data.fill_(1)
    before = {p.untyped_storage().data_ptr() for p in large}
    made.layer.quant_method.process_weights_after_loading(made.layer)
    assert len(large) >= 4 and before == {
        made.layer.w13_weight.data_ptr(),
        made.layer.w2_weight.data_ptr(),
    }


@computing
def test_repacking_is_free_of_vllms_limit_on_splitting(monkeypatch, checkpoint):
    """Under that limit, torch's allocator takes a new segment for each expert's scratch."""
    # The worker's module needs Triton, so its one method is taken from the source.
    name, wanted = "vllm.v1.worker.gpu_worker", "_scoped_allocator_max_split"
    nodes = ast.walk(ast.parse(Path(find_spec(name).origin).read_text()))
    [source] = [ast.unparse(node) for node in nodes if getattr(node, "name", "") == wanted]
    names = {"contextmanager": contextmanager, "current_platform": current_platform, "torch": torch}
    exec(source, names)
    worker = type("Worker", (), {wanted: names[wanted]})
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(Worker=worker))
    made, limits = create(checkpoint("qwen3", "compressed_int4")[1], load_format="dummy"), []
    monkeypatch.setattr(
        torch._C,
        "_accelerator_setAllocatorSettings",
        lambda text: limits.append(text.rpartition("max_split_size_mb:")[2]),
    )
    monkeypatch.setattr(packing, "pack_into", lambda *_: limits.append("packed"))
    with worker()._scoped_allocator_max_split(max_split_size_mb=20):
        made.layer.quant_method.process_weights_after_loading(made.layer)
    assert limits[0] == "20" and int(limits[1]) > 100_000 and limits[2:4] == ["packed"] * 2


@computing
@pytest.mark.parametrize("scheme", ["compressed_nvfp4", "modelopt_fp8", "modelopt_mxfp8", "awq"])
def test_dummy_weights_load(checkpoint, scheme):
    assert load(checkpoint("qwen3", scheme)[1], load_format="dummy").form == FORMS["strict"]


@computing
@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "compressed_mxfp8", "awq"])
def test_fp16(checkpoint, scheme):
    model, folder = checkpoint("qwen3", scheme)
    loaded, x = load(folder, dtype="float16"), states(model, 9).half()
    assert error(loaded(x), expected(model, loaded, x)) < tolerance(scheme)


@computing
@pytest.mark.parametrize(
    ("architecture", "scheme", "channels", "width"),
    [
        *[("qwen3", kind, 256, 128) for kind in KINDS],
        # vLLM makes the blocks or the groups finer.
        ("qwen3", "fp8_block", 384, 192),
        ("qwen3", "gptq", 128, 64),
        ("qwen3", "awq", 128, 64),
        # Each rank gets whole ones, and the last may get none.
        ("gpt_oss", "mxfp4", 288, 160),
        ("gpt_oss", "modelopt_nvfp4", 176, 96),
        ("gpt_oss", "modelopt_fp8", 176, 96),
        ("qwen3", "compressed_fp8_block", 384, 256),
        ("qwen3", "compressed_int4", 128, 128),
        ("qwen3", "compressed_int4_zp", 96, 64),
        ("qwen3", "compressed_mxfp8", 96, 64),
        ("qwen3", "modelopt_nvfp4", 176, 96),
        # The cut is even, and the kernels need a little more.
        ("qwen3", "bf16", 104, 56),
        ("qwen3", "compressed_fp8_channel", 176, 96),
        ("qwen3", "gptq_channel", 160, 96),
    ],
)
def test_tensor_parallel_ranks_sum_to_the_layer(
    monkeypatch, checkpoint, architecture, scheme, channels, width
):
    model, folder = checkpoint(architecture, scheme, width=channels)
    x, total = states(model, 9), 0
    for rank in range(2):
        as_rank(monkeypatch, tp_size=2, tp_rank=rank)
        loaded = load(folder)
        assert loaded.layer.quant_method.binding.experts().sizes.intermediate == width
        with monkeypatch.context() as patch:  # a reload starts from memory that may hold anything
            patch.setattr(torch, "empty_strided", _dirty(torch.empty_strided))
            loaded.reload(folder)
        total += loaded(x).float()
    assert error(total, expected(model, loaded, x)) < tolerance(scheme)


def _dirty(empty):
    def made(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        tensor.untyped_storage().fill_(255)
        return tensor

    return made


@computing
@pytest.mark.parametrize("scheme", ["modelopt_fp8", "modelopt_nvfp4"])
def test_modelopts_llama4(monkeypatch, checkpoint, scheme):
    register_llama4(monkeypatch)
    model, folder = checkpoint("llama4", scheme)
    loaded, x = load(folder), states(model, 37)
    assert error(loaded(x), expected(model, loaded, x)) < tolerance(scheme)


@computing
@pytest.mark.parametrize(
    ("scheme", "setting", "wanted"),
    [
        ("compressed_w4a8", "strict", True),
        ("gptq", "strict", False),
        ("gptq", "strict,w4a8", True),
        ("awq", "strict,w4a8", False),
        ("compressed_int4_channel", "strict,w4a8", False),  # 160 channels are no whole group
    ],
)
def test_w4a8_is_for_those_who_ask(plugin, checkpoint, logged, scheme, setting, wanted):
    plugin(setting)
    loaded = load(checkpoint("qwen3", scheme, width=160 if "channel" in scheme else None)[1])
    assert loaded.layer.quant_method.binding.experts().fp8_activations == wanted
    assert ["W4A8" in line for line in logged] == [wanted]


@computing
@both_forms
@pytest.mark.parametrize("architecture", ["qwen3", "deepseek"])
def test_a_few_tokens_take_our_product_with_the_gates_own_weight(
    plugin, monkeypatch, checkpoint, architecture, setting
):
    plugin(setting)
    loaded, calls, run = load(checkpoint(architecture, "bf16")[1]), [], product.run
    monkeypatch.setattr(product, "run", lambda *given: calls.append(len(given[3])) or run(*given))
    model, folder = checkpoint(architecture, "bf16", seed=1)
    loaded.reload(folder)
    gate, weight = loaded.block.gate, model.others["model.layers.0.mlp.gate.weight"].to(DEVICE)
    for tokens in (1, 8, 9):
        loaded(x := states(model, tokens))
        got, theirs = gate(x)[0], type(gate).forward(gate, x)[0]
        assert got.dtype == theirs.dtype and error(got, x.float() @ weight.float().T) < 0.005
    assert calls == [1, 1, 8, 8]
    traced = torch.compile(gate, backend="eager", fullgraph=True)
    assert torch.equal(traced(x[:1])[0], type(gate).forward(gate, x[:1])[0]) and len(calls) == 4


MIXED = {
    "modelopt": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            "model.layers.1.mlp.experts": {"quant_algo": "MXFP8"},
        },
    },
    "compressed": SCHEMES["compressed_int4_zp"][1]
    | {
        "format": "mixed-precision",
        "config_groups": {
            name: config["config_groups"]["group_0"]
            | {"format": config["format"], "targets": [rf"re:.*layers\.{index}\.mlp\.experts.*"]}
            for index, name in enumerate(["compressed_int4_zp", "compressed_fp8_channel"])
            for config in [SCHEMES[name][1]]
        },
    },
}


@computing
@pytest.mark.parametrize(
    "schemes",
    [
        ("modelopt_w4a16_nvfp4", "modelopt_mxfp8", "bf16"),
        ("compressed_int4_zp", "compressed_fp8_channel", "bf16"),
    ],
    ids=MIXED,
)
def test_each_layer_may_have_its_own_scheme(tmp_path, schemes):
    model, settings = random_model("qwen3", 3), MIXED[schemes[0].partition("_")[0]]
    whole, x = (
        load(write(tmp_path, model, *schemes, quantization_config=settings)),
        states(model, 9),
    )
    for index, scheme in enumerate(schemes):
        loaded = whole._replace(index=index)
        assert error(loaded(x), expected(model, loaded, x)) < tolerance(scheme)


@computing
@pytest.mark.parametrize(
    ("scheme", "stored", "value", "message"),
    [
        ("fp8_block", "up_proj.weight_scale_inv", torch.nan, "w13_weight_scale_inv .* NaN"),
        ("modelopt_fp8", "down_proj.weight_scale", -1, "w2_weight_scale .* negative"),
        ("compressed_nvfp4", "up_proj.weight_global_scale", 0, "w13_weight_global_scale .* infin"),
        ("modelopt_mxfp8", "down_proj.weight_scale", 255, "w2_weight_scale .* NaN"),
        ("awq", "down_proj.scales", torch.inf, "w2_scales .* infinite"),
    ],
)
def test_a_bad_scale_is_an_error_that_names_it(tmp_path, scheme, stored, value, message):
    path = write(tmp_path, random_model("qwen3"), scheme) / "model.safetensors"
    tensors = load_file(path)
    tensors[f"model.layers.0.mlp.experts.5.{stored}"].view(-1)[-1] = value
    save_file(tensors, path)
    with pytest.raises(moe.CheckpointError, match=f"model.layers.0.mlp.experts.{message}"):
        load(tmp_path)


@computing
@both_forms
@pytest.mark.parametrize("scheme", KINDS)
def test_expert_parallel_ranks_sum_to_the_layer(plugin, monkeypatch, checkpoint, scheme, setting):
    plugin(setting)
    model, folder = checkpoint("qwen3", scheme)
    x, total = states(model, 9), 0
    for rank in range(3):  # so they hold 6, 5 and 5
        as_rank(monkeypatch, use_ep=True, ep_size=3, ep_rank=rank)
        loaded = load(folder)
        assert loaded.form == FORMS[setting] and len(loaded.layer.w2_weight) == 5 + (rank == 0)
        total += loaded(x).float()
    assert error(total, expected(model, loaded, x)) < tolerance(scheme)


@computing
def test_behind_the_data_parallel_dispatch(monkeypatch, checkpoint):
    """vLLM's own dispatch class, over a stand-in for the wire. Both ranks have the same tokens."""
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

    wire = SimpleNamespace(
        world_size=2,
        dispatch=lambda *tensors, **_: [torch.cat((each, each)) for each in tensors],
        allocate_combine_input=lambda *_, **__: None,
        combine_into_output=lambda rows, out, **_: out.copy_(rows[len(out) :]),
    )
    monkeypatch.setattr(naive_dp_ep, "get_ep_group", lambda: wire)
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda: wire)
    model, folder = checkpoint("qwen3", "compressed_nvfp4")
    x, total = states(model, 9), 0
    for rank in range(2):
        as_rank(monkeypatch, use_ep=True, ep_size=2, ep_rank=rank, dp_size=2, dp_rank=rank)
        loaded = load(folder)
        total += loaded(x).float()
    dispatch = loaded.layer.quant_method.moe_kernel.prepare_finalize
    assert isinstance(dispatch, naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular)
    assert error(total, expected(model, loaded, x)) < 0.01


@computing
@both_forms
def test_padding_rows_touch_no_expert(plugin, checkpoint, setting):
    plugin(setting)
    model, folder = checkpoint("qwen3", "bf16")
    loaded, x = load(folder), states(model, 16)
    padding = torch.arange(16, device=DEVICE) >= 9
    out = loaded(x, padding)
    assert error(out[:9], expected(model, loaded, x)[:9]) < 0.01 and not out[9:].any()
    assert not loaded(x, torch.ones_like(padding)).any()  # as while a graph is captured


@computing
def test_a_mask_of_other_rows_is_not_used(checkpoint):
    model, folder = checkpoint("qwen3", "bf16")
    loaded, x = load(folder), states(model, 4)
    assert torch.equal(loaded(x, torch.ones(8, dtype=torch.bool, device=DEVICE)), loaded(x))


@computing
def test_the_chosen_experts_can_be_captured(checkpoint):
    from vllm.model_executor.layers.fused_moe import routed_experts_capturer

    model, folder = checkpoint("qwen3", "bf16")
    loaded, x, seen = load(folder), states(model, 5), {}
    capturer = SimpleNamespace(capture=seen.__setitem__)
    routed_experts_capturer.bind_routed_experts_capturer(loaded.model, capturer)
    loaded(x)
    ids, _ = moe.reference_route(loaded.block.gate(x)[0], moe.Routing.renormalize(TOP_K))
    assert seen[0].tolist() == ids.tolist()


@computing
@both_forms
def test_no_smaller_batch_outgrows_the_locked_workspace(plugin, checkpoint, setting):
    from vllm.v1.worker.workspace import lock_workspace

    plugin(setting)
    model, folder = checkpoint("qwen3", "fp8_block")
    loaded = load(folder)
    loaded(states(model, 40))
    lock_workspace()
    for tokens in (1, 2, 17, 39):
        assert loaded(states(model, tokens)).isfinite().all()
    with pytest.raises(AssertionError, match="Workspace is locked"):
        loaded(states(model, 80))


@pytest.mark.recorded
@both_forms
@pytest.mark.parametrize("invariant", "01")
@pytest.mark.parametrize("scheme", ["bf16", "modelopt_fp8"])
def test_real_launches_load_no_kernel_after_start_up(
    plugin, monkeypatch, checkpoint, launching, scheme, invariant, setting
):
    plugin(setting)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    model, folder = checkpoint("qwen3", scheme)
    loaded = load(folder, max_num_batched_tokens=600)
    images = len(launching.images)
    for tokens in (1, 2, 4, 9, 33, 128, 300, 600):
        x, padding = states(model, tokens), torch.zeros(tokens, dtype=torch.bool)
        loaded(x, padding)
    gemms = {each.symbol for each in launching.launches if "gem" in each.symbol}
    assert len(launching.images) == images and len(gemms) >= 2
    assert any("direct" in symbol for symbol in gemms) == (invariant == "0")
    assert any("logits" in each.symbol for each in launching.launches) == (invariant == "0")


@pytest.mark.recorded
@both_forms
def test_w4a8_launches_fp8_kernels_on_a_large_batch(plugin, checkpoint, launching, setting):
    plugin(setting)
    model, folder = checkpoint("qwen3", "compressed_w4a8", width=W4A8_WIDTH)
    loaded = load(folder, max_num_batched_tokens=W4A8_TOKENS)
    images = len(launching.images)
    for tokens in (W4A8_TOKENS, 40, 1):
        launching.launches.clear()
        loaded(states(model, tokens))
        quantizes = any("quantize_rows" in each.symbol for each in launching.launches)
        assert quantizes == (tokens == W4A8_TOKENS)
    assert len(launching.images) == images
