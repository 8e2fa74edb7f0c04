"""Each call on weights that were stored as FlashInfer's users store them."""

import functools
import inspect
import weakref

import pytest
import torch
from support.flashinfer import (
    CASES,
    CORE,
    FP8_TOLERANCE,
    LOCAL,
    SHARD,
    TOTAL,
    WIDE,
    H,
    K,
    T,
    call,
    deepseek,
    dense,
    fp4_block_scale,
    fp8_block_scale,
    shuffled,
    states,
)

from cubin_loader import moe
from cubin_loader.integrations import flashinfer as fi
from cubin_loader.moe import Activation, Experts, QuantizedStates, Routing
from cubin_loader.moe.testing.check import TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_states


@pytest.mark.parametrize(("case", "options"), CASES)
def test_each_call_and_its_routed_form(device, case, options):
    (x, experts, given), (logits, routing, routed_by) = case(device, *options), deepseek(device)
    name, expected = case.__name__, moe.reference(x, logits, experts, routing)
    ids, weights = moe.reference_route(logits, routing)
    packed = ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF
    for suffix, how, by_position in (
        ("moe", routed_by, True),
        ("moe", routed_by, False),
        ("routed_moe", {"topk_ids": packed}, True),
        ("routed_moe", {"topk_ids": (ids, weights)}, False),
    ):
        function = getattr(fi, f"trtllm_{name}_{suffix}")
        replay = torch.full((T + 2, K), -7, dtype=torch.int16, device=device)
        if "routing_replay_out" in inspect.signature(function).parameters:
            how = how | {"routing_replay_out": replay}
        out = call(function, by_position, **CORE | given | how)
        assert type(out) is (list if "4" in name else torch.Tensor)
        out = out[0] if "4" in name else out
        assert out.dtype == torch.bfloat16
        assert row_error(out, expected) < (FP8_TOLERANCE if "fp8" in name else TOLERANCE)
        if "routing_replay_out" in how:
            assert torch.equal(replay[:T].int(), ids) and (replay[T:] == -7).all()


@pytest.mark.parametrize(
    ("method", "routing"),
    [
        ("Default", Routing.softmax(K)),
        ("RenormalizeNaive", Routing.renormalize(K)),
        ("TopK", Routing.top_logits(K)),
        ("SigmoidRenorm", Routing.sigmoid(K, normalize=True)),
        ("TopKSigmoid", Routing.sigmoid(K, normalize=False)),
    ],
)
def test_methods_with_no_gate_and_no_finalize(device, method, routing):
    pair, x, logits = dense(device, WIDE), states(device), torch.randn(T, TOTAL, device=device)
    given = {f"gemm{i}_weights": shuffled(w, False, blocked=True) for i, w in enumerate(pair, 1)}
    given |= {"hidden_states": x, "routing_logits": logits, "do_finalize": False}
    given |= {"routing_method_type": fi.RoutingMethodType[method], "activation_type": 6}
    rows, weights, index = call(fi.trtllm_bf16_moe, **CORE | given)
    terms = torch.where(index[:, None] >= 0, rows[index].float() * weights.view(-1, 1), 0)
    options = SHARD | {"layout": "gate_first", "activation": Activation.ungated("relu2")}
    expected = moe.reference(x, logits, Experts.bf16(*pair, **options), routing)
    assert row_error(terms.view(T, K, H).sum(1), expected) < TOLERANCE


@pytest.mark.parametrize(
    "kind", ["bf16", "fp8", "fp8 weights", "fp8_block", "nvfp4", "nvfp4 input", "mxfp4"]
)
def test_cutlass_fused_moe(device, kind):
    x = real = states(device)
    pair, given = dense(device), {"quant_scales": []}
    weights = pair
    if kind != "bf16":
        scheme = kind.split()[0]
        pair = [moe.quantize(w, {"fp8": "fp8_tensor"}.get(scheme, scheme)) for w in pair]
        weights, given["quant_scales"] = [w.data for w in pair], [w.scale for w in pair]
    if kind in ("fp8", "fp8 weights"):
        of_x, of_rows = x.new_tensor([0.02, 0.03]).float()
        first, second = (w.scale.flatten() for w in pair)
        if kind == "fp8":
            x = (x / 0.02).to(torch.float8_e4m3fn)
            real = x.float() * of_x
        given["quant_scales"] = [first * of_x, 1 / of_rows, second * of_rows, of_x]
    if "nvfp4" in kind:
        weights, inverse = (
            [w.view(torch.int64) for w in weights],
            torch.tensor(400.0, device=device),
        )
        given["quant_scales"] = [
            part
            for w in pair
            for part in (
                inverse,
                fi.block_scale_interleave(w.scale.view(torch.uint8)).view(torch.int32),
                w.global_scale[:, 0] / inverse,
            )
        ]
    if kind == "nvfp4 input":
        real = random_states("nvfp4", T, H, device, swizzled=True)
        x, given["input_sf"] = real.data, real.scale
    if kind == "mxfp4":
        weights, one = [w.view(torch.int64) for w in weights], torch.ones(LOCAL, device=device)
        blocks = [fi.block_scale_interleave(w.scale).view(torch.int32) for w in pair]
        real = random_states("mxfp8", T, H, device, swizzled=True)
        x, given["quant_scales"] = real.data, [blocks[0], one, blocks[1], one]
        given |= {"input_sf": real.scale, "use_mxfp8_act_scaling": True}
    ids, scales = moe.reference_route(torch.randn(T, TOTAL, device=device), Routing.softmax(K))
    given |= {"input": x, "token_selected_experts": ids.contiguous(), "token_final_scales": scales}
    given |= {"fc1_expert_weights": weights[0], "fc2_expert_weights": weights[1]}
    given |= {"output_dtype": torch.bfloat16, "ep_size": 2, "ep_rank": 1}
    given["use_deepseek_fp8_block_scale"] = kind == "fp8_block"
    experts = (Experts.bf16 if kind == "bf16" else Experts.quantized)(*pair, **SHARD)
    converted = {"fc1_expert_weights": fi.convert_weights(fi.cutlass_fused_moe, **given)}
    for by_position, changes in ((True, {}), (False, {}), (False, converted)):
        out, *others = call(fi.cutlass_fused_moe, by_position, **given | changes)
        error = row_error(out, moe.reference_experts(real, ids, scales, experts))
        assert error < (FP8_TOLERANCE if "fp8" in kind else TOLERANCE) and len(others) == 3


def result(function, **given):
    out = call(function, **given)
    return out[0] if isinstance(out, list) else out


def layer_tensors(given):
    return {name: t for name, t in given.items() if name.startswith(("gemm", "output"))}


def unlike(given):
    """The same layer with its experts in another order."""
    flipped = {name: t.view(torch.uint8).view(LOCAL, -1).flip(0) for name, t in given.items()}
    return {name: flipped[name].view(t.dtype).view(t.shape) for name, t in given.items()}


@pytest.mark.parametrize(("case", "options"), CASES)
def test_an_update_that_torch_does_not_see_reaches_calls_and_graphs(device, case, options):
    function = getattr(fi, f"trtllm_{case.__name__}_moe")
    given = CORE | case(device, *options)[2] | deepseek(device)[2]
    given |= {name: t.contiguous() for name, t in layer_tensors(given).items()}
    new, before = unlike(layer_tensors(given)), result(function, **given)
    expected = result(function, **given | new)
    assert row_error(before, expected) > 0.5
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = result(function, **given)
    for name, tensor in new.items():
        given[name].data.copy_(tensor)
    assert torch.equal(result(function, **given), expected)
    if device == "cuda":
        graph.replay()
        assert torch.equal(replayed, expected)


@pytest.mark.parametrize(("case", "options"), CASES)
def test_the_layer_gets_the_callers_own_tensors_and_keeps_none(monkeypatch, case, options):
    function, seen = getattr(fi, f"trtllm_{case.__name__}_moe"), []
    monkeypatch.setattr(moe, "fused_moe", lambda x, logits, experts, *_, **__: seen.append(experts))
    given = CORE | case("cpu", *options)[2] | deepseek("cpu")[2]
    for _ in range(2):
        views = {name: t[:] for name, t in layer_tensors(given).items()}
        call(function, **given | views)
        assert set(map(id, seen.pop().flat.tensors)) == set(map(id, views.values()))
    memory = [weakref.ref(t.untyped_storage()) for t in views.values()]
    del given, views
    assert not any(each() for each in memory)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "options"), CASES)
def test_a_call_allocates_less_than_a_copy_and_leaves_nothing(case, options):
    function = getattr(fi, f"trtllm_{case.__name__}_moe")
    given = CORE | case("cuda", *options)[2] | deepseek("cuda")[2]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(function, **given)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before < given["gemm2_weights"].nbytes / 2


@pytest.mark.parametrize(("case", "options"), CASES)
def test_converted_weights_are_a_copy_that_the_call_and_a_layer_take(device, case, options):
    (x, experts, given), (logits, routing, how) = case(device, *options), deepseek(device)
    function, given = getattr(fi, f"trtllm_{case.__name__}_moe"), CORE | given | how
    expected = moe.reference(x, logits, experts, routing)
    ours = call(converter(function), **given)
    for tensor in layer_tensors(given).values():
        tensor.zero_()
    assert isinstance(ours.down, torch.Tensor | moe.Quantized | moe.Prepared)
    given |= dict.fromkeys(layer_tensors(given)) | {"gemm1_weights": ours}
    tolerance = FP8_TOLERANCE if "fp8" in case.__name__ else TOLERANCE
    assert row_error(result(function, **given), expected) < tolerance
    if given["hidden_states"] is x:
        assert row_error(moe.Layer(ours, routing)(x, logits), expected) < tolerance


def converter(function):
    return functools.wraps(function)(functools.partial(fi.convert_weights, function))


def test_mxfp4_takes_scalars(device):
    given = CORE | fp4_block_scale(device, "mxfp4")[2] | deepseek(device)[2] | {"gemm2_bias": None}
    plain, two = (
        result(fi.trtllm_fp4_block_scale_moe, **given),
        torch.full((LOCAL,), 2.0).to(device),
    )
    given |= {"output1_scale_scalar": two, "output2_scale_scalar": two}
    assert row_error(result(fi.trtllm_fp4_block_scale_moe, **given), plain * 4) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gemm1_weights", lambda t: t[1:], "gemm1_weights is .*not 8 experts"),
        ("gemm2_weights", lambda t: t[:, :-16], "gemm2_weights: .*multiple of 32 rows"),
        ("gemm2_weights_scale", lambda t: t[:, :-512], "gemm2_weights: its scales do not fit"),
        ("gemm1_weights_scale", lambda t: None, "gemm1_weights_scale must be a tensor"),
        ("output2_scale_scalar", lambda t: t[:3], r"gemm2_weights: unit must be \[8\]"),
    ],
)
def test_weights_that_do_not_fit_are_named(name, change, words):
    given = CORE | fp4_block_scale("cpu")[2] | deepseek("cpu")[2]
    with pytest.raises((TypeError, ValueError), match=words):
        call(fi.trtllm_fp4_block_scale_moe, **given | {name: change(given[name])})


@pytest.mark.parametrize(
    "changes",
    [
        {"num_fused_shared_experts": 1},
        {"fp8_quantization_type": fi.Fp8QuantizationType.MxFp8},
        {"activation_type": fi.ActivationType.Situ},
        {"weight_layout": fi.WeightLayout.MajorMn},
        {"routing_method_type": fi.RoutingMethodType.Unspecified},
        {"norm_topk_prob": False},
        {"routed_scaling_factor": 2.0},
        {"routing_bias": torch.zeros(TOTAL)},
        {"n_group": 4},
    ],
)
def test_no_argument_is_dropped(changes):
    given = CORE | fp8_block_scale("cpu")[2] | {"routing_logits": torch.randn(T, TOTAL)}
    with pytest.raises(NotImplementedError, match=f"support {next(iter(changes))}="):
        call(fi.trtllm_fp8_block_scale_moe, **given | changes)


def test_the_helpers_orders():
    rows = torch.arange(128)
    alternating = [0, 3, 1, 4, 2, 5]
    assert fi.reorder_rows_for_gated_act_gemm(rows[:6, None])[:, 0].tolist() == alternating
    assert (
        fi.get_reorder_rows_for_gated_act_gemm_row_indices(rows[:6, None]).tolist() == alternating
    )
    for tile, lanes in ((128, 4), (64, 2)):
        within = rows % (8 * lanes)
        places = rows - within + 8 * (within % lanes) + within // lanes
        assert torch.equal(fi.shuffle_matrix_a(rows[:, None], tile)[places, 0], rows)
        for indices in (
            fi.get_shuffle_matrix_a_row_indices,
            fi.get_shuffle_matrix_sf_a_row_indices,
        ):
            assert torch.equal(indices(rows[:, None], tile)[places], rows)
        assert torch.equal(
            fi.get_w2_permute_indices_with_cache({}, rows[:, None], tile)[places], rows
        )
    x = random_states("mxfp8", 200, 192, "cpu")
    swizzled = QuantizedStates.mxfp8(x.data, fi.block_scale_interleave(x.scale), swizzled=True)
    assert torch.equal(swizzled.dequantize(), x.dequantize())
