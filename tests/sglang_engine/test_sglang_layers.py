"""SGLang's own loaders and layers, from a checkpoint on disk. With a GPU, our kernels run."""

import logging
import re
from functools import partial
from importlib.util import find_spec

import pytest

if not find_spec("sglang"):
    pytest.skip("needs SGLang's Python side, which .ci/engine installs", allow_module_level=True)

import torch
from safetensors.torch import load_file
from sglang_layers import FusedMoE, as_rank, configure, load
from sglang_posing import OLD
from support import engine_checkpoints, on_cpu
from support.engine_checkpoints import DEVICE, error, states, tolerance
from support.engine_schemes import SCHEMES
from torch.nn import functional

from cubin_loader import CubinLoaderError, Gpu, moe
from cubin_loader.integrations.engines import verdicts

pytestmark = pytest.mark.heavy

# SGLang cannot load these itself into Qwen3, on a Hopper.
_FOREIGN = "compressed_(int4_zp|w8a8)|mxfp" + "|compressed_nvfp4|w4a16_nvfp4|auto_round_zp" * OLD
CASES = [("qwen3", scheme) for scheme in SCHEMES if not re.search(_FOREIGN, scheme)]
CASES += [("gpt_oss", "bf16"), ("gpt_oss", "mxfp4")]
KINDS = ["bf16", "fp8_block", "modelopt_fp8", "compressed_int4", "modelopt_nvfp4", "awq"]
KINDS = [*[("qwen3", kind) for kind in KINDS], ("gpt_oss", "mxfp4")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return engine_checkpoints.writer(tmp_path_factory)


@pytest.fixture(autouse=True)
def plugin(request, monkeypatch):
    """Turns the plugin on, through its entry point. With no GPU, the reference runs."""
    from sglang.srt.plugins import load_plugins

    monkeypatch.setenv("CUBIN_LOADER_SGLANG", "strict")
    load_plugins()
    if DEVICE == "cpu":
        monkeypatch.setattr(verdicts, "gpu_of", lambda: Gpu("9.0"))
    if DEVICE == "cpu" and "driver" not in request.fixturenames:
        monkeypatch.setattr(moe.Layer, "preload", lambda *_, **__: [])
        on_cpu.install(monkeypatch)


@pytest.fixture
def logged(monkeypatch):
    lines, log = [], logging.getLogger("sglang.cubin_loader")
    monkeypatch.setattr(log, "handle", lambda record: lines.append(record.getMessage()))
    monkeypatch.setattr(log, "isEnabledFor", lambda level: True)
    return lines


def runner(scheme):
    """What SGLang's server picks on a Hopper."""
    return {"moe_runner_backend": "marlin"} if re.match("modelopt.*fp4|mxfp4", scheme) else {}


def places(layer):
    return {name: (p.data_ptr(), p.shape, p.dtype) for name, p in layer.named_parameters()}


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("architecture", "scheme"), CASES)
def test_a_checkpoint_gives_its_model(checkpoint, logged, architecture, scheme):
    model, folder = checkpoint(architecture, scheme)
    loaded, x = load(folder, **runner(scheme)), states(model, 37)
    assert ["model.layers.{0}.mlp.experts: ours (" in line for line in logged] == [True]
    assert error(loaded(x), loaded.expected(model, x)) < tolerance(scheme)


def test_deepseeks_whole_block_has_its_routed_scale_once(monkeypatch, checkpoint):
    model, folder = checkpoint("deepseek", "bf16")
    loaded, x = load(folder), states(model, 37)
    wanted = loaded.expected(model, x)
    # With CUDA the model leaves that scale to the experts. This flag says the same, and no more.
    monkeypatch.setattr("sglang.srt.models.deepseek_v2._is_musa", DEVICE == "cpu")
    with torch.inference_mode():
        assert error(loaded.block(x), wanted) < 0.01


if not OLD:

    def test_compressed_mxfp4_in_a_model_that_loads_it_by_expert(monkeypatch, checkpoint):
        layer = partial(FusedMoE, serves_fused_mxfp4=False)
        monkeypatch.setattr(
            "sglang.srt.models.qwen3_moe.get_moe_impl_class", lambda *_, **__: layer
        )
        model, folder = checkpoint("qwen3_mx", "compressed_mxfp4")
        loaded, x = load(folder), states(model, 9)
        assert type(loaded.layer.scheme).__name__ == "CompressedTensorsW4A16Mxfp4MoE"
        assert error(loaded(x), loaded.expected(model, x)) < 0.01


@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "compressed_int4"])
def test_torch_compile_traces_the_layer_whole(checkpoint, scheme):
    """As with --enable-torch-compile."""
    model, folder = checkpoint("qwen3", scheme)
    loaded, x = load(folder), states(model, 9)
    torch.compiler.reset()
    with torch.no_grad():
        chosen = loaded.block.topk(x, loaded.logits(x))
        compiled = torch.compile(loaded.layer.forward, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, chosen), loaded.layer(x, chosen))


@pytest.mark.parametrize(("architecture", "scheme"), KINDS)
def test_an_update_writes_in_place(checkpoint, architecture, scheme):
    loaded = load(checkpoint(architecture, scheme)[1], **runner(scheme))
    model, folder = checkpoint(architecture, scheme, seed=1)
    before, x = places(loaded.layer), states(model, 9)
    loaded(x)
    for tensors in (tensors_in(folder), {"model.norm.weight": model.others["model.norm.weight"]}):
        loaded.update(tensors)
        assert places(loaded.layer) == before
        assert error(loaded(x), loaded.expected(model, x)) < tolerance(scheme)


@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "modelopt_fp8"])
def test_weights_that_are_not_repacked_can_be_written_at_any_time(checkpoint, scheme):
    loaded = load(checkpoint("qwen3", scheme)[1])
    model, folder = checkpoint("qwen3", scheme, seed=1)
    loaded.model.load_weights(iter(tensors_in(folder).items()))
    x = states(model, 9)
    assert error(loaded(x), loaded.expected(model, x)) < tolerance(scheme)


def test_repacked_weights_are_updated_whole_or_not_at_all(checkpoint):
    folder = checkpoint("qwen3", "compressed_int4")[1]
    loaded, tensors = load(folder), tensors_in(folder)
    with pytest.raises(CubinLoaderError, match="cannot be written in place"):
        loaded.model.load_weights(iter(tensors.items()))
    with pytest.raises(CubinLoaderError, match=r"only some of the tensors of model.layers.0.mlp"):
        loaded.update({name: t for name, t in tensors.items() if ".experts.3." in name})


@pytest.mark.parametrize(("architecture", "scheme"), KINDS)
def test_the_parameters_are_the_only_copy(checkpoint, architecture, scheme):
    """Rebalancing moves experts through `get_moe_weights`, and tells nobody."""
    model, folder = checkpoint(architecture, scheme)
    loaded, x = load(folder, **runner(scheme)), states(model, 9)
    before, order = loaded(x), torch.arange(loaded.layer.num_experts, device=DEVICE).roll(5)
    gate = getattr(loaded.block, "gate", None) or loaded.block.router
    for rows in (*loaded.block.get_moe_weights(), *gate.parameters()):
        rows = rows.data.view(len(order), -1).view(torch.uint8)
        rows.copy_(rows[order])
    assert error(loaded(x), before) < 0.005
    served = {p.untyped_storage().data_ptr() for p in loaded.layer.parameters()}
    kept = [data for _, data in loaded.layer.cubin_loader._stored.values()]
    assert [
        t.shape for t in kept if t.untyped_storage().data_ptr() not in served and t.ndim > 2
    ] == []


@pytest.mark.parametrize(
    ("architecture", "scheme", "channels"),
    [(*kind, 256) for kind in KINDS] + [("qwen3", "fp8_block", 384)] * (not OLD),
)
def test_tensor_parallel_ranks_sum_to_the_layer(
    monkeypatch, checkpoint, architecture, scheme, channels
):
    model, folder = checkpoint(architecture, scheme, width=channels)
    x, total = states(model, 9), 0
    for rank in range(2):
        as_rank(monkeypatch, moe_tp_size=2, moe_tp_rank=rank)
        loaded = load(folder, **runner(scheme))
        assert loaded.layer.cubin_loader.experts().sizes.intermediate == channels // 2
        total += loaded(x).float()
    assert error(total, loaded.expected(model, x)) < tolerance(scheme)


@pytest.mark.parametrize("scheme", ["fp8_block", "modelopt_nvfp4"])
def test_expert_parallel_ranks_sum_to_the_layer(monkeypatch, checkpoint, scheme):
    model, folder = checkpoint("qwen3", scheme)
    x, total = states(model, 9), 0
    for rank in range(2):
        as_rank(monkeypatch, moe_ep_size=2, moe_ep_rank=rank)
        loaded = load(folder, **runner(scheme))
        assert len(loaded.layer.w2_weight) == 8
        total += loaded(x).float()
    assert error(total, loaded.expected(model, x)) < tolerance(scheme)


@pytest.mark.parametrize(
    "scheme", ["modelopt_fp8", "modelopt_nvfp4" if OLD else "compressed_nvfp4"]
)
def test_dummy_weights_load(checkpoint, scheme):
    model, folder = checkpoint("qwen3", scheme)
    assert load(folder, load_format="dummy", **runner(scheme))(states(model, 3)).isfinite().all()


@pytest.mark.parametrize(
    ("reason", "given"),
    [
        ("its runner is deep_gemm", {"moe_runner_backend": "deep_gemm"}),
        ("LoRA is on", {"enable_lora": True}),
        ("offloaded", {"cpu_offload_gb": 1}),
    ],
)
def test_layers_that_stay_with_sglang(monkeypatch, checkpoint, logged, reason, given):
    folder = checkpoint("qwen3", "bf16")[1]
    with pytest.raises(CubinLoaderError, match=f"serve model.layers.0.mlp.experts: .*{reason}"):
        load(folder, **given)
    monkeypatch.setenv("CUBIN_LOADER_SGLANG", "1")
    assert "apply" not in vars(load(folder, **given).layer.quant_method)
    assert ["SGLang's, because" in line and reason in line for line in logged] == [True]


def test_turned_off_it_changes_nothing(monkeypatch, checkpoint, logged):
    monkeypatch.setenv("CUBIN_LOADER_SGLANG", "0")
    assert "apply" not in vars(load(checkpoint("qwen3", "bf16")[1]).layer.quant_method)
    assert logged == []


def _situ(x):
    gate, up = x.chunk(2, -1)
    return 1.5 * (gate / 1.5).tanh() * gate.sigmoid() * 2.5 * (up / 2.5).tanh()


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"gemm1_clamp_limit": 1.5}, ("_swiglu_silu_clamp_mul", 1.5)),
        (
            {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 1.5, "gate_up_interleaved": False},
            ("swiglu_no_interleaved_with_alpha_and_limit", 1.7, 1.5),
        ),
        ({"activation": "situ", "gemm1_alpha": 1.5, "gemm1_clamp_limit": 2.5}, _situ),
        (
            {"swiglu_limit": 1.5},
            lambda x: functional.silu(x[..., :64].clamp(max=1.5)) * x[..., 64:].clamp(-1.5, 1.5),
        ),
        ({"activation": "gelu"}, lambda x: functional.gelu(x[..., :64]) * x[..., 64:]),
        ({"activation": "relu2", "is_gated": False}, lambda x: x.relu().square()),
        (
            {"activation": "silu", "is_gated": False, "apply_router_weight_on_input": True},
            functional.silu,
        ),
    ],
)
def test_activations(options, function):
    """Against SGLang's own function, where it has one in torch."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    configure()
    torch.manual_seed(0)
    with torch.device(DEVICE), torch.inference_mode():
        layer = FusedMoE(4, 128, 64, 0, top_k=1, params_dtype=torch.bfloat16, **options)
        first, second = (w.normal_(std=0.3).float() for w in (layer.w13_weight, layer.w2_weight))
        layer.quant_method.process_weights_after_loading(layer)
        x, shares, ids = torch.randn(9, 128).bfloat16(), torch.rand(9, 1), torch.randint(4, (9, 1))
        got = layer(x, StandardTopKOutput(shares, ids.int(), None))
        before, after = (shares, 1) if "apply_router_weight_on_input" in options else (1, shares)
        rows = torch.einsum("tnh,th->tn", first[ids[:, 0]], x.float()) * before
        if isinstance(function, tuple):
            rows = getattr(fused_moe, function[0]).__wrapped__(rows, *function[1:])
        else:
            rows = function(rows)
    assert error(got, torch.einsum("thn,tn->th", second[ids[:, 0]], rows) * after) < 0.01


@pytest.mark.recorded
@pytest.mark.usefixtures("posing", "unloaded")
def test_real_launches_load_no_kernel_after_start_up(checkpoint, driver):
    model, folder = checkpoint("qwen3", "fp8_block")
    loaded = load(folder)
    images = len(driver.images)
    for tokens in (1, 9, 128, 600):
        loaded(states(model, tokens))
    gemms = {each.symbol for each in driver.launches if "gem" in each.symbol}
    assert len(driver.images) == images and len(gemms) >= 2
