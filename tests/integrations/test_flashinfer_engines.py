"""What vLLM 0.33 and SGLang 1.0.1 import from FlashInfer, and the ways in which they call it."""

import importlib
import weakref

import pytest
import torch
from support.flashinfer import (
    CORE,
    FP8_TOLERANCE,
    LOCAL,
    SHARD,
    TOTAL,
    WIDE,
    H,
    K,
    T,
    bf16,
    call,
    deepseek,
    dense,
    fp4_block_scale,
    fp8_block_scale,
    fp8_per_tensor_scale,
    states,
)

from cubin_loader import moe
from cubin_loader.integrations import flashinfer as fi
from cubin_loader.moe import Activation, Experts, Routing
from cubin_loader.moe.testing.check import TOLERANCE, row_error

IMPORTS = {
    "": "ActivationType RoutingMethodType SfLayout block_scale_interleave fused_moe "
    "nvfp4_block_scale_interleave reorder_rows_for_gated_act_gemm shuffle_matrix_a "
    "shuffle_matrix_sf_a trtllm_fp4_block_scale_moe trtllm_fp4_block_scale_routed_moe",
    ".fused_moe": "Fp8QuantizationType WeightLayout convert_to_block_layout core cutlass_fused_moe "
    "cutlass_fused_moe_workspace_size fused_topk_deepseek trtllm_bf16_moe trtllm_bf16_routed_moe "
    "trtllm_fp8_block_scale_moe trtllm_fp8_per_channel_scale_moe trtllm_fp8_per_tensor_scale_moe "
    "trtllm_fused_moe_workspace_size trtllm_mxint4_block_scale_moe",
    ".fused_moe.core": "ActivationType Fp8QuantizationType _maybe_get_cached_w3_w1_permute_indices "
    "convert_to_block_layout get_reorder_rows_for_gated_act_gemm_row_indices "
    "get_w2_permute_indices_with_cache",
    ".fp4_quantization": "block_scale_interleave nvfp4_block_scale_interleave",
    ".quantization.fp4_quantization": "block_scale_interleave",
    ".tllm_enums": "ActivationType Fp8QuantizationType RoutingMethodType SfLayout WeightLayout",
    ".utils": "get_shuffle_matrix_a_row_indices get_shuffle_matrix_sf_a_row_indices",
}


@pytest.fixture
def handed(monkeypatch):
    """The experts and the options of each call that reaches the layer."""
    calls = []

    def watched(function):
        def run(*given, **options):
            calls.append((next(one for one in given if isinstance(one, Experts)), options))
            return function(*given, **options)

        return run

    for name in ("fused_moe", "fused_experts"):
        monkeypatch.setattr(moe, name, watched(getattr(moe, name)))
    return calls


def summed(rows, weights, index):
    terms = torch.where(index[:, None] >= 0, rows[index].float() * weights.view(-1, 1), 0)
    return terms.view(T, K, -1).sum(1)


def cutlass(device, **options):
    """The arguments of a BF16 call, and its result."""
    x, pair = states(device), dense(device)
    ids, scales = moe.reference_route(torch.randn(T, TOTAL, device=device), Routing.softmax(K))
    given = {"input": x, "token_selected_experts": ids.contiguous(), "token_final_scales": scales}
    given |= {"fc1_expert_weights": pair[0], "fc2_expert_weights": pair[1], "quant_scales": []}
    given |= {"output_dtype": torch.bfloat16, "ep_size": 2, "ep_rank": 1}
    return given, moe.reference_experts(x, ids, scales, Experts.bf16(*pair, **SHARD, **options))


@pytest.mark.parametrize("path", IMPORTS)
def test_names_are_where_the_engines_look(path):
    module = importlib.import_module(fi.__name__ + path)
    assert [name for name in IMPORTS[path].split() if not hasattr(module, name)] == []


def test_which_activations_are_gated():
    gated = [3, 4, 5, 7, 8, 10, 13]
    assert [kind for kind in fi.ActivationType if kind.is_gated] == gated
    assert list(filter(fi.is_gated_activation, range(14))) == gated


def test_a_narrow_output_takes_the_first_columns(device):
    (x, experts, given), (logits, routing, how) = fp4_block_scale(device, "mxfp4"), deepseek(device)
    given |= CORE | how
    output = torch.empty(T, H - 72, dtype=torch.bfloat16, device=device)
    [out] = call(fi.trtllm_fp4_block_scale_moe, **given, output=output)
    expected = moe.reference(x, logits, experts, routing)[:, : H - 72]
    assert out is output and row_error(out, expected) < TOLERANCE
    for wrong in (output[:1], output.float()):
        with pytest.raises(ValueError, match=f"output must be bfloat16 with {T} rows"):
            call(fi.trtllm_fp4_block_scale_moe, **given, output=wrong)
    with pytest.raises(ValueError, match="out must"):
        call(fi.trtllm_fp4_block_scale_moe, **given, output=output, valid_hidden_size=H - 64)


@pytest.mark.parametrize("form", ["logits", "packed", "pair"])
def test_without_finalize_the_output_is_left_alone(device, monkeypatch, form):
    (x, experts, given), (logits, routing, how) = bf16(device), deepseek(device)
    ids, weights = moe.reference_route(logits, routing)
    packed = ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF
    function = fi.trtllm_bf16_moe
    if form != "logits":
        # The weights have the factor already, and it must not count twice.
        how = {"topk_ids": packed if form == "packed" else (ids, weights)}
        function, how["routed_scaling_factor"] = fi.trtllm_bf16_routed_moe, routing.scale
    monkeypatch.delattr(moe, "route")  # the layer routes, once
    output = torch.full_like(x, 7)
    parts = call(function, **CORE | given | how, output=output, do_finalize=False)
    assert (output == 7).all() and all(part.is_contiguous() for part in parts)
    assert parts[1].dtype == (torch.float32 if form == "pair" else torch.bfloat16)
    assert row_error(parts[1], weights) < TOLERANCE
    assert row_error(summed(*parts), moe.reference(x, logits, experts, routing)) < TOLERANCE


def test_weights_that_scaled_the_input_are_returned_too(device, handed):
    logits, given = torch.randn(T, TOTAL, device=device), CORE | fp8_per_tensor_scale(device)[2]
    given |= {"hidden_states": states(device), "routing_logits": logits, "routing_method_type": 8}
    given["use_routing_scales_on_input"] = True
    whole = call(fi.trtllm_fp8_per_tensor_scale_moe, **given)
    rows, weights, index = call(fi.trtllm_fp8_per_tensor_scale_moe, **given, do_finalize=False)
    assert row_error(weights, logits.topk(K).values.sigmoid()) < TOLERANCE
    assert handed[-1][1]["scale_input"]
    assert row_error(summed(rows, torch.ones_like(weights), index), whole) < FP8_TOLERANCE


@pytest.mark.parametrize("alpha", [1.0, 0.25])
def test_geglu_with_an_alpha(device, alpha):
    x, experts, given = fp4_block_scale(device)
    logits, routing, how = deepseek(device)
    given |= CORE | how | {"activation_type": fi.ActivationType.Geglu}
    with pytest.raises(NotImplementedError, match="gemm1_beta="):
        call(fi.trtllm_fp4_block_scale_moe, **given)
    given |= {"gemm1_beta": None, "gemm1_clamp_limit": None}
    given["gemm1_alpha"] = torch.full((LOCAL,), alpha, device=device)
    ids, weights = moe.reference_route(logits, routing)
    expected = torch.zeros(T, H, device=device)
    for e in range(LOCAL):
        sums = x.dequantize() @ experts.gate_up.dequantize(e).T + experts.gate_up_bias[e]
        up, gate = sums.chunk(2, 1)
        rows = (up * gate * torch.special.ndtr(alpha * gate)) @ experts.down.dequantize(e).T
        share = (weights * (ids == experts.expert_offset + e)).sum(1, keepdim=True)
        expected += share * (rows + experts.down_bias[e])
    assert row_error(call(fi.trtllm_fp4_block_scale_moe, **given)[0], expected) < TOLERANCE


@pytest.mark.parametrize("alpha", [1.0, 0.25])
def test_geglu_with_an_alpha_and_no_global_scale(device, alpha):
    x, experts, given = bf16(device)
    logits, routing, how = deepseek(device)
    given |= CORE | how | {"activation_type": fi.ActivationType.Geglu}
    given["gemm1_alpha"] = torch.full((LOCAL,), alpha, device=device)
    # g * Phi(alpha * g) * up is gelu(alpha * g) * (alpha * up) / alpha ** 2.
    scaled = (experts.gate_up * alpha, experts.down / alpha**2)
    experts = Experts.bf16(*scaled, activation=Activation.geglu(), **SHARD)
    out = call(fi.trtllm_bf16_moe, **given)
    assert row_error(out, moe.reference(x, logits, experts, routing)) < TOLERANCE


def test_cutlass_with_alltoall_and_constants_that_geglu_does_not_read(device):
    given, expected = cutlass(device, activation=Activation.geglu())
    constant = torch.full((LOCAL,), 0.5, device=device)
    given |= {f"swiglu_{name}": constant for name in ("alpha", "beta", "limit")}
    out = fi.cutlass_fused_moe(**given, enable_alltoall=True, activation_type=4)[0]
    assert row_error(out, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "mode"),
    [(bf16, "bf16"), (fp8_block_scale, "fp8_block_scale"), (fp4_block_scale, "nvfp4")],
)
def test_a_workspace_is_used_if_it_is_large_enough(device, handed, case, mode):
    given = CORE | case(device)[2] | deepseek(device)[2]
    function = getattr(fi, f"trtllm_{case.__name__}_moe")
    size = fi.trtllm_fused_moe_workspace_size(
        T, H, WIDE, TOTAL, K, quant_mode=mode, local_num_experts=LOCAL
    )
    buffer = torch.empty(size, dtype=torch.int8, device=device)
    outs = [call(function, **given, workspace_buffer=b) for b in (buffer, buffer[:256])]
    used, unused = (options["workspace"] for _, options in handed)
    assert used.data_ptr() == buffer.data_ptr() and unused is None
    assert all(map(torch.equal, *outs))


def test_the_cutlass_workspace(device, handed):
    given, expected = cutlass(device)
    types = {"x_dtype": torch.bfloat16, "weight_dtype": torch.bfloat16}
    size = fi.cutlass_fused_moe_workspace_size(T, H, WIDE, TOTAL, K, ep_size=2, **types)
    buffer = torch.empty(size, dtype=torch.int8, device=device)
    for workspace in (buffer, buffer[:256]):
        out = fi.cutlass_fused_moe(**given, workspace_buffer=workspace)[0]
        assert row_error(out, expected) < TOLERANCE
    assert handed[0][1]["workspace"].data_ptr() == buffer.data_ptr()
    with pytest.raises(TypeError, match="workspace must be"):
        fi.cutlass_fused_moe(**given, workspace_buffer=buffer.float())
    with pytest.raises(ValueError, match="ep_size=3 must divide"):
        fi.cutlass_fused_moe_workspace_size(T, H, WIDE, TOTAL, K, ep_size=3, **types)
    with pytest.raises(ValueError, match="quant_mode must be one of"):
        fi.trtllm_fused_moe_workspace_size(T, H, WIDE, TOTAL, K, quant_mode="fp8")


def padded(weights, by):
    room = weights.new_zeros(*weights.shape[:-1], weights.shape[-1] + by)
    return room[..., :-by].copy_(weights)


@pytest.mark.parametrize("call_of", ["cutlass", "trtllm"])
@pytest.mark.parametrize(
    ("strided", "in_place"),
    [
        pytest.param(lambda w: padded(w, 64), True, id="padded rows"),
        pytest.param(lambda w: padded(w, 1), False, id="unaligned rows"),
        pytest.param(lambda w: w.mT.contiguous().mT, None, id="transposed"),
    ],
)
def test_weights_that_are_not_contiguous(device, handed, call_of, strided, in_place):
    if call_of == "cutlass":
        function, given, name = fi.cutlass_fused_moe, cutlass(device)[0], "fc{}_expert_weights"
    else:
        given = CORE | fp8_block_scale(device)[2] | deepseek(device)[2]
        function, name = fi.trtllm_fp8_block_scale_moe, "gemm{}_weights"

    def run():
        out = call(function, **given)
        return out[0] if call_of == "cutlass" else out

    expected = run()
    given |= {name.format(i): strided(given[name.format(i)]) for i in (1, 2)}
    if in_place is None:  # only 16-bit weights have kernels for that, which sum in another order
        in_place = call_of == "cutlass"
        assert row_error(run(), expected) < TOLERANCE
    else:
        assert torch.equal(run(), expected)
    down, read = given[name.format(2)], handed[-1][0].down.data
    assert (read.data_ptr() == down.data_ptr()) == in_place
    memory = weakref.ref(read.untyped_storage())
    del read, handed[:]
    assert (memory() is not None) == in_place
    down.data.zero_()
    assert not run().any()


def test_shuffled_weights_that_are_not_contiguous(device):
    (x, experts, given), (logits, routing, how) = bf16(device), deepseek(device)
    given["gemm1_weights"] = padded(given["gemm1_weights"], 1)
    given["gemm2_weights"] = given["gemm2_weights"].mT.contiguous().mT
    out = call(fi.trtllm_bf16_moe, **CORE | given | how)
    assert row_error(out, moe.reference(x, logits, experts, routing)) < TOLERANCE


def test_fused_topk_deepseek(device):
    logits, routing, _ = deepseek(device)
    values, indices = logits.new_empty(T, K), logits.new_empty(T, K, dtype=torch.int32)
    replay = logits.new_full((T + 1, K), -7, dtype=torch.int16)
    fi.fused_topk_deepseek(logits, routing.bias, 4, 3, K, 2.5, values, indices, True, replay)
    ids, weights = moe.reference_route(logits, routing)
    assert torch.equal(indices, ids) and torch.equal(replay[:T].int(), ids)
    assert (replay[T] == -7).all() and torch.allclose(values, weights, atol=1e-5)
    with pytest.raises(ValueError, match="topk_values must be"):
        fi.fused_topk_deepseek(logits[:1], routing.bias, 4, 3, K, 2.5, values, indices)
