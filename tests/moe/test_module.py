"""`moe.Layer`, as the owner of its weights and its plans."""

import copy
import gc
import io
import json
import pickle
import shutil
import weakref

import pytest
import torch
from support.layers import inputs

from cubin_loader import TrustError, moe, open_pack
from cubin_loader.moe import Activation, Routing, execution, kernels
from cubin_loader.moe.testing.check import row_error
from cubin_loader.moe.testing.samples import random_experts

SCHEMES = [None, "fp8_block", "fp8_tensor", "nvfp4", "mxfp4", "int4", "int4_128"]
SCHEMES += ["int4_zp", "int8", "mxfp8"]


def layer_of(scheme=None, device="cpu", sizes=(8, 256, 128), **options):
    activation = Activation.swiglu(alpha=torch.rand(sizes[0], device=device) + 1)
    more = {"bias": True, "static": scheme == "fp8_tensor", "activation": activation}
    experts = random_experts(*sizes, device=device, scheme=scheme, **more)
    bias = torch.randn(sizes[0], device=device) / 10
    return moe.Layer(experts, Routing.sigmoid(2, normalize=True, bias=bias), **options)


def as_bytes(state):
    return {name: t.contiguous().view(torch.uint8).tolist() for name, t in state.items()}


def addresses(layer):
    return [parameter.data_ptr() for parameter in layer.parameters()]


def test_it_gives_what_the_functions_do(device):
    layer = layer_of(device=device)
    experts, routing = layer.experts, layer.routing
    for tokens in (1, 40, 40):
        x, logits = inputs(tokens, experts)
        ids, weights = moe.route(logits, routing)
        assert torch.equal(layer(x, logits), moe.fused_moe(x, logits, experts, routing))
        expected, out = moe.fused_experts(x, ids, weights, experts), torch.empty_like(x)
        assert torch.equal(layer(x, ids, weights), expected)
        assert torch.equal(moe.Layer(experts)(x, topk_ids=ids, topk_weights=weights), expected)
        assert layer(x, ids, weights, out=out) is out and torch.equal(out, expected)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x.float(), logits).dtype == torch.bfloat16


@pytest.mark.recorded
def test_bad_calls_are_named_also_after_good_ones(posing):
    layer = layer_of()
    x, logits = inputs(4, layer.experts)
    for _ in range(2):
        layer(x, logits)
    for call, words in [
        (lambda: layer(x, logits.clone().requires_grad_()), "logits requires a gradient"),
        (lambda: layer(x.float(), logits), "hidden_states must be torch.bfloat16"),
        (lambda: layer(x, logits[:3]), r"logits must be \[4, 8\]"),
        (lambda: layer(x), "logits must be a tensor"),
        (lambda: layer(x, logits, topk_ids=logits), "either logits"),
        (lambda: moe.Layer(layer.experts)(x, logits), "no routing"),
        (lambda: layer(x, logits, speed=1), "unknown option 'speed'"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            call()


@pytest.mark.recorded
def test_a_new_count_launches_what_a_first_call_does_and_is_checked(posing):
    layer, workspace = layer_of(), torch.empty(1 << 18, dtype=torch.uint8)
    (x, logits), out = inputs(400, layer.experts), torch.empty(400, 256).bfloat16()

    def launches(tokens):
        posing.launches.clear()
        posing.maps.clear()
        layer(x[:tokens], logits[:tokens], out=out[:tokens], workspace=workspace)
        return list(posing.launches), list(posing.maps)

    warm = [launches(tokens) for tokens in (2, 1, 17, 90, 0)]
    with pytest.raises(ValueError, match="workspace has 262144 bytes"):
        launches(400)
    with pytest.raises(ValueError, match=r"logits must be \[9, 8\]"):
        layer(x[:9], logits[:8], out=out[:9], workspace=workspace)
    for tokens, seen in zip((2, 1, 17, 90, 0), warm, strict=True):
        execution.forget_plans()
        assert launches(tokens) == seen


def test_it_shares_the_memory_that_it_is_given():
    experts = random_experts(8, 256, 128, device="cpu", scheme="nvfp4")
    assert addresses(moe.Layer(experts)) == [t.data_ptr() for t in experts.flat.tensors]


def test_the_state_is_in_the_checkpoints_layout():
    gate_up, down = (moe.quantize(torch.randn(4, 256, k), "nvfp4") for k in (256, 128))
    expected = {}
    for name, weights in (("gate_up", gate_up), ("down", down)):
        expected |= {name: weights.data, f"{name}_scale": weights.scale}
        expected[f"{name}_global_scale"] = weights.global_scale
    state = moe.Layer(moe.Experts.quantized(gate_up, down)).state_dict()
    assert as_bytes(state) == as_bytes(expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("inference", [False, True])
def test_loading_writes_in_place(scheme, inference):
    with torch.inference_mode(inference):
        model, other = (torch.nn.Sequential(layer_of(scheme, sizes=(2, 128, 128))) for _ in "ab")
    before = addresses(model)
    model.load_state_dict(other.state_dict())
    assert addresses(model) == before
    assert as_bytes(dict(model.named_parameters())) == as_bytes(dict(other.named_parameters()))


@pytest.mark.parametrize("scheme", [None, "nvfp4", "int4_zp"])
def test_a_layer_on_the_meta_device_takes_its_tensors(scheme):
    source = layer_of(scheme, sizes=(2, 128, 64))
    for fill in (
        lambda layer: layer.load_state_dict(source.state_dict(), assign=True),
        lambda layer: layer.to_empty(device="cpu").load_state_dict(source.state_dict()),
    ):
        fill(layer := copy.deepcopy(source).to("meta"))
        assert as_bytes(layer.state_dict()) == as_bytes(source.state_dict())


def test_a_part_can_be_loaded_and_a_bad_state_changes_nothing():
    layer, other = (layer_of("nvfp4", sizes=(2, 128, 64)) for _ in "ab")
    before, new = as_bytes(layer.state_dict()), other.state_dict()
    spoilt = new["down_scale"].clone()
    spoilt.view(torch.uint8)[1, 0, 0] = 0x7F
    for change, words in [
        ({"down_scale": spoilt}, "down_scale has a negative or NaN value for expert 1"),
        ({"down": new["down"][:, :64]}, r"down must be \[2, 128, 32\]"),
        ({"down": new["down"].float()}, "down must be torch.uint8"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict(new | change)
        assert as_bytes(layer.state_dict()) == before
    part = {"down_scale": new["down_scale"]}
    missing, unexpected = layer.load_state_dict(part | {"extra": spoilt}, strict=False)
    assert (set(missing), unexpected) == (new.keys() - part.keys(), ["extra"])
    assert as_bytes(layer.state_dict()) == before | as_bytes(part)


def test_zero_points_load_by_themselves():
    layer, other = (layer_of("int4_zp", sizes=(2, 128, 64)) for _ in "ab")
    before, name = as_bytes(layer.state_dict()), "down_zero_point"
    part = {name: other.state_dict()[name]}
    with pytest.raises(RuntimeError, match=f"{name} is over 15"):
        layer.load_state_dict({name: part[name] + 16}, strict=False)
    layer.load_state_dict(part, strict=False)
    assert as_bytes(layer.state_dict()) == before | as_bytes(part) != before


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_new_dtype_is_for_the_activations_and_not_the_codes(scheme, device):
    layer = layer_of(scheme, device)
    x, logits = inputs(20, layer.experts)
    expected, kept = layer(x, logits).float(), layer.state_dict()
    state = layer.half().state_dict()
    changed = {name for name in state if state[name].dtype != kept[name].dtype}
    cast = getattr(layer.experts.down, "scale_type", None) == "f16"
    sides = "{}_scale" if cast else "{}_bias" if scheme else "{}"
    assert changed == {t.format(s) for s in ("gate_up", "down") for t in (sides, "{}_bias")}
    assert row_error(layer(x.half(), logits), expected) < (0.06 if "fp8" in str(scheme) else 0.02)
    with pytest.raises(ValueError, match=r"dtype must be torch\.bfloat16 or torch\.float16"):
        layer.float()


@pytest.mark.recorded
def test_a_replaced_parameter_is_used_and_the_old_one_freed(posing):
    layer = layer_of()
    batch = inputs(1, layer.experts)
    for replace in (
        lambda new: setattr(layer.down, "data", new),
        lambda new: setattr(layer, "down", torch.nn.Parameter(new, requires_grad=False)),
    ):
        layer(*batch)
        old = weakref.ref(layer.down.untyped_storage())
        replace(new := layer.down.clone())
        layer(*batch)
        assert int.from_bytes(posing.launches[-1].arguments[0], "little") == new.data_ptr()
        del new
        assert old() is None


@pytest.mark.recorded
def test_nothing_outlives_a_layer_or_a_pack(posing):
    gc.disable()
    try:
        layer = layer_of("int4", pack=(pack := open_pack("moe")))
        layer(*inputs(40, layer.experts))
        moe.route(torch.zeros(3, 8), layer.routing, pack=pack)
        owned = [*(weakref.ref(p.untyped_storage()) for p in layer.parameters()), weakref.ref(pack)]
        del layer, pack
        assert [each() for each in owned] == [None] * len(owned)
    finally:
        gc.enable()


@pytest.mark.recorded
def test_it_pickles_and_exports(posing):
    layer = layer_of("nvfp4", pack=open_pack("moe", allow_quirks=["unordered-sum"]))
    batch, saved = inputs(40, layer.experts), io.BytesIO()
    layer(*batch)
    torch.export.save(torch.export.export(layer, batch), saved)
    expected = [(launch.cubin, launch.grid) for launch in posing.launches]
    for twin in (pickle.loads(pickle.dumps(layer)), torch.export.load(saved).module()):
        posing.launches.clear()
        twin(*batch)
        assert [(launch.cubin, launch.grid) for launch in posing.launches] == expected


@pytest.mark.recorded
def test_a_quirk_holds_to_the_token_within_a_range(posing, tmp_path):
    rule = {"id": "q", "reason": "", "match": {"target": "sm_90a"}}
    rule["when"] = {"shape": {"slots": {"min": 1002, "multiple_of": 4}}}
    (path := tmp_path / "quirks.json").write_text(json.dumps({"quirks": [rule]}))
    layer, portable = layer_of(pack=open_pack("moe", quirks=path)), []
    for tokens in range(500, 505):
        layer(*inputs(tokens, layer.experts))
        portable.append("portable" in posing.launches[-2].symbol)
    assert portable == [False, False, True, False, True]


def test_cubins_with_other_structs_are_refused(tmp_path):
    shipped = open_pack("moe")._catalog.opened
    (path := tmp_path / shipped.request.file).write_bytes(shipped.data.replace(b'"depth"', b'"k"'))
    with pytest.raises(ValueError, match="built from other sources"):
        kernels.moe_pack(open_pack(path))
    assert kernels.fingerprint(open_pack("moe")) == kernels.SIGNATURES


@pytest.mark.recorded
class TestUpgrade:
    def launch(self, posing, **options):
        layer = layer_of()
        layer(*inputs(40, layer.experts), **options)
        current = {entry.symbol for entry in open_pack(kernels.PACK).manifest.kernels}
        assert {launch.symbol for launch in posing.launches} <= current and posing.launches

    @pytest.mark.parametrize("place", ["cache", "bundle", "mirror"])
    @pytest.mark.usefixtures("unloaded")
    def test_the_first_pack_hides_nothing(self, posing, run, tmp_path, monkeypatch, serve, place):
        bundle, old = tmp_path / "old.bundle", ("moe-0.1.0", "--gpu", "8.0")
        if place == "cache":
            assert run("fetch", *old).code == 0
        else:
            assert run("bundle", "export", *old, "-o", bundle).code == 0
        if place == "bundle":
            assert run("bundle", "import", bundle).code == 0
        if place == "mirror":
            shutil.unpack_archive(bundle, tmp_path / "mirror", "zip")
            monkeypatch.setenv("CUBIN_LOADER_SOURCES", serve(tmp_path / "mirror").url)
        self.launch(posing)

    def test_a_program_that_names_it_keeps_its_settings(self, posing):
        old = open_pack("moe-0.1.0", allow_quirks=["unordered-sum"])
        self.launch(posing, pack=old, fuse_finalize=True)

    def test_a_lock_on_it_says_how_to_lock_again(self, posing, run, tmp_path, monkeypatch):
        monkeypatch.setenv("CUBIN_LOADER_LOCK", str(tmp_path / "cubin-loader.lock"))
        assert run("lock", "moe-0.1.0").code == 0
        with pytest.raises(TrustError, match=f"cubin-loader lock {kernels.PACK}"):
            self.launch(posing)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [2, 70])
def test_a_captured_graph_sees_loaded_weights(scheme, tokens):
    layer, other = (layer_of(scheme, "cuda") for _ in "ab")
    batch = inputs(tokens, layer.experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*batch)
    layer.load_state_dict({name: t.cpu() for name, t in other.state_dict().items()})
    graph.replay()
    assert torch.equal(out, other(*batch))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "nvfp4"])
@pytest.mark.parametrize("end", ["drop", "to the CPU"])
def test_its_memory_is_free_after_eager_compiled_and_captured_use(scheme, end):
    torch.compiler.reset()
    gc.collect()
    before = torch.cuda.memory_allocated()
    layer = layer_of(scheme, "cuda", (16, 1024, 512))
    batch = inputs(33, layer.experts)
    expected = layer(*batch)
    assert torch.equal(torch.compile(layer, fullgraph=True)(*batch), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*batch)
    graph.replay()
    assert torch.equal(out, expected)
    del graph, out, batch, expected
    layer = layer.to("cpu") if end == "to the CPU" else None
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 4096  # a capture leaves torch a few bytes
