"""Quantized checkpoints, written from the formats' descriptions with random codes and scales."""

import pytest
import torch
from support.checkpoints import (
    BLOCK,
    assert_inspect_agrees,
    edit_config,
    edit_tensors,
    load,
    output,
    plain,
    write,
)

from cubin_loader import moe
from cubin_loader.moe import CheckpointError
from cubin_loader.moe.testing.check import row_error

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DOWN = f"{BLOCK}.experts.1.down_proj"


def scales(n, k, rows, columns, dtype, size):
    """A grid that BF16 holds exactly, and the same for each weight."""
    rows, columns = rows or n, columns or k
    grid = ((torch.rand(-(-n // rows), -(-k // columns)) + 0.5) * size).bfloat16().to(dtype)
    return grid, grid.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]


def packed(codes, per_word, dtype):
    shifts = 4 * torch.arange(per_word)
    return (codes.unflatten(1, (-1, per_word)) << shifts).sum(2).to(dtype)


def fp8(name, rows=128, columns=128, dtype=torch.float32, **more):
    def store(module, n, k):
        codes, (grid, each) = torch.randn(n, k).to(E4M3), scales(n, k, rows, columns, dtype, 0.1)
        return {"weight": codes, name: grid if rows else grid.view(()), **{
            key: torch.tensor(value) for key, value in more.items()
        }}, codes.float() * each  # fmt: skip

    return store


def fp4(data, name, group, dtype, word=torch.uint8, **overall):
    def store(module, n, k):
        codes, (grid, each) = torch.randint(16, (n, k)), scales(n, k, 1, group, dtype, 0.04)
        parts = {key: torch.tensor(value) for key, value in overall.items()}
        factor = overall.get("weight_scale_2", 1) / overall.get("weight_global_scale", 1)
        return {data: packed(codes, 2, word), name: grid, **parts}, E2M1[codes] * each * factor

    return store


def int4(group, gptq=False, signed=False):
    def store(module, n, k):
        codes = torch.randint(16, (n, k))
        grid, each = scales(n, k, 1, group, torch.float16, 0.02)
        if signed:
            signs = torch.randint(2, (n, 1)) * 2 - 1
            grid, each = grid * signs, each * signs
        words = packed(codes, 8, torch.int32)
        parts = {"weight_packed": words, "weight_scale": grid}
        if gptq:
            order = (torch.arange(k) // (group or k)).int()
            parts = {"qweight": words.T, "scales": grid.T, "g_idx": order}
        return parts, (codes - 8) * each

    return store


def signed_int4(name, per_byte):
    """In two's complement. A shared expert beside those that have two to a byte is FP8."""

    def store(module, n, k):
        if per_byte == 2 and "shared" in module:
            return fp8(name)(module, n, k)
        codes, (grid, each) = torch.randint(-8, 8, (n, k)), scales(n, k, 1, 128, torch.float, 0.02)
        data = codes.char() if per_byte == 1 else packed(codes & 15, 2, torch.int8)
        return {"weight": data, name: grid}, codes * each

    return store


def int8(group, form, rows=1):
    def store(module, n, k):
        codes = torch.randint(-128, 128, (n, k))
        grid, each = scales(n, k, rows, group, torch.float16, 0.001)
        words = (codes + 128).byte().view(torch.int32)
        return {
            "gptq": {"qweight": words.T, "scales": grid.T},
            "pack-quantized": {"weight_packed": words, "weight_scale": grid},
            "int-quantized": {"weight": codes.char(), "weight_scale": grid},
        }[form], codes * each

    return store


def with_zeros(group, form, zero=None):
    """INT4 as `compressed`, `gptq`, `gptq_v2` or `awq`, with random zero points or one for all."""

    def by_rows(values):  # [columns, n / 8]
        order = [0, 2, 4, 6, 1, 3, 5, 7] if form == "awq" else range(8)
        return packed(values.T.unflatten(1, (-1, 8))[..., order].flatten(1), 8, torch.int32)

    def store(module, n, k):
        codes, (grid, each) = torch.randint(16, (n, k)), scales(n, k, 1, group, torch.float16, 0.02)
        zeros = torch.randint(16, grid.shape) if zero is None else torch.full(grid.shape, zero)
        words, zero_words = packed(codes, 8, torch.int32), by_rows(zeros)
        parts = {"weight_packed": words, "weight_scale": grid, "weight_zero_point": zero_words.T}
        if form != "compressed":
            parts = {"qweight": by_rows(codes) if form == "awq" else words.T, "scales": grid.T}
            parts["qzeros"] = zero_words - 0x11111111 * (form == "gptq")
        return parts, (codes - zeros.repeat_interleave(group or k, 1)[:, :k]) * each

    return store


def compressed(inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"only": group}}


def integers(group, **more):
    strategy = "group" if group else "channel"
    return compressed(
        **{"type": "int", "num_bits": 4, "group_size": group} | more, strategy=strategy
    )


def floats(bits, group):
    return compressed(type="float", num_bits=bits, strategy="group", group_size=group)


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
IN_AWQ = AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}
UNPACKED = {"format": "int-quantized"}
EIGHT_BITS = {"num_bits": 8}
ASYMMETRIC = {"sym": False, "group_size": 64}
NVFP4 = fp4("weight", "weight_scale", 16, E4M3, weight_scale_2=0.75)
SCHEMES = {
    "16 bits": (None, plain),
    "blocks": (BLOCKS, fp8("weight_scale_inv")),
    "BF16 blocks": (BLOCKS, fp8("weight_scale_inv", dtype=torch.bfloat16)),
    "UE8M0 blocks": (BLOCKS, fp8("scale", dtype=E8M0)),
    "other blocks": (BLOCKS | {"weight_block_size": [32, 256]}, fp8("weight_scale_inv", 32, 256)),
    "static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        fp8("weight_scale", None, None, input_scale=0.5),
    ),
    "FP8 groups": (floats(8, 128), fp8("weight_scale", 1, 128)),
    "small blocks": (BLOCKS | {"weight_block_size": [128, 64]}, fp8("weight_scale_inv", 128, 64)),
    "MXFP8": ({"quant_method": "mxfp8"}, fp8("weight_scale_inv", 1, 32, E8M0)),
    "CT MXFP8": (floats(8, 32), fp8("weight_scale", 1, 32, E8M0)),
    "ModelOpt MXFP8": ({"quant_algo": "MXFP8"}, fp8("weight_scale", 1, 32, E8M0)),
    "GPTQ": (GPTQ, int4(128, gptq=True)),
    "GPTQ rows": (GPTQ | {"group_size": -1, "desc_act": True}, int4(None, gptq=True)),
    "AutoRound": (AUTO_ROUND | {"group_size": 64}, int4(64, gptq=True, signed=True)),
    "INT4": (integers(64), int4(64)),
    "signed INT4": (integers(32), int4(32, signed=True)),
    "INT4 rows": (integers(None), int4(None)),
    "W4A8": (integers(128, inputs=EIGHT_BITS), int4(128)),
    "W4A8 unpacked": (integers(128, inputs=EIGHT_BITS) | UNPACKED, signed_int4("weight_scale", 1)),
    "W4AFP8": ({"quant_method": "w4afp8"}, signed_int4("weight_scale_inv", 2)),
    "AWQ": (AWQ, with_zeros(128, "awq")),
    "GPTQ zeros": (GPTQ | ASYMMETRIC, with_zeros(64, "gptq")),
    "GPTQ v2 zeros": (
        GPTQ | ASYMMETRIC | {"checkpoint_format": "gptq_v2"},
        with_zeros(64, "gptq_v2"),
    ),
    "AutoRound zeros": (
        AUTO_ROUND | ASYMMETRIC | {"packing_format": "auto_round"},
        with_zeros(64, "gptq_v2"),
    ),
    "AutoRound in AWQ": (IN_AWQ, with_zeros(128, "awq", 8)),
    "AutoRound zeros in AWQ": (IN_AWQ | ASYMMETRIC, with_zeros(64, "awq")),
    "INT4 zeros": (integers(32, symmetric=False), with_zeros(32, "compressed")),
    "INT4 zeros by rows": (integers(None, symmetric=False), with_zeros(None, "compressed")),
    "GPTQ INT8": (GPTQ | {"bits": 8}, int8(128, "gptq")),
    "INT8": (integers(64, num_bits=8), int8(64, "pack-quantized")),
    "INT8 rows": (integers(None, num_bits=8) | UNPACKED, int8(None, "int-quantized")),
    "INT8 tensor": (
        compressed(type="int", num_bits=8, strategy="tensor") | UNPACKED,
        int8(None, "int-quantized", None),
    ),
    "MXFP4": (floats(4, 32), fp4("weight_packed", "weight_scale", 32, E8M0)),
    "CT NVFP4": (
        floats(4, 16),
        fp4("weight_packed", "weight_scale", 16, E4M3, weight_global_scale=2.0),
    ),
    "NVFP4": ({"quant_algo": "W4A16_NVFP4"}, NVFP4),
}


def tokens():
    return torch.randn(12, 128)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_ranks_sum_to_the_layer_wherever_they_cut_it(tmp_path, scheme):
    settings, store = SCHEMES[scheme]
    expected = write(tmp_path, store, settings, intermediate=352, shared=64)(x := tokens())
    for size in (1, 2, 4):
        assert row_error(output(tmp_path, x, tp_size=size, shared=True), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_kernels_run_each_ranks_share(tmp_path, scheme):
    """Some shares are padded or empty, and some have scales that are repeated or negative."""
    write(tmp_path, *SCHEMES[scheme][::-1], intermediate=352)
    for rank, size in ((0, 1), (1, 2), (1, 4), (3, 4)):
        loaded = moe.load_experts(tmp_path, 0, tp_rank=rank, tp_size=size)
        fp8 = isinstance(loaded.experts.down, moe.Quantized) or loaded.experts.fp8_activations
        for count in (2, 200):
            x = torch.randn(count, 128, device="cuda").bfloat16()
            given = (x, loaded.logits(x), loaded.experts, loaded.routing)
            error = row_error(moe.fused_moe(*given), moe.reference(*given))
            # On Hopper FP8 rounds the activations too, and the reference here does not.
            assert error < (0.15 if fp8 else 0.015), (rank, size, count)


@pytest.mark.parametrize("scheme", ["16 bits", "blocks", "GPTQ", "AWQ", "NVFP4"])
def test_the_shared_expert_can_join_the_routed_ones(tmp_path, scheme):
    expected = write(tmp_path, *SCHEMES[scheme][::-1], shared=256)(x := tokens())
    loaded = load(tmp_path)
    joined = loaded.experts.with_shared(loaded.shared.experts)
    assert row_error(moe.reference(x, loaded.logits(x), joined, loaded.routing), expected) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "intermediate", "size", "width"),
    [
        ("blocks", 1536, 8, 256),
        ("MXFP4", 2880, 8, 384),
        ("GPTQ", 512, 8, 64),
        ("W4A8", 512, 8, 128),
        ("16 bits", 704, 8, 88),
    ],
)
def test_all_ranks_have_one_width(tmp_path, scheme, intermediate, size, width):
    write(tmp_path, *SCHEMES[scheme][::-1], intermediate=intermediate)
    ranks = [{"tp_rank": rank, "tp_size": size} for rank in range(size)]
    loaded = [moe.load_experts(tmp_path, 0, device="meta", **rank) for rank in ranks]
    assert {each.experts.sizes.intermediate for each in loaded} == {width}


@pytest.mark.parametrize(
    ("settings", "store", "expected"),
    [
        (*SCHEMES["W4A8"], True),
        (*SCHEMES["W4A8 unpacked"], True),
        (*SCHEMES["W4AFP8"], True),
        (integers(None, inputs=EIGHT_BITS), int4(None), True),
        (integers(128), int4(128), False),
        (integers(64, inputs=EIGHT_BITS), int4(64), False),
        (integers(128, inputs=EIGHT_BITS, symmetric=False), with_zeros(128, "compressed"), False),
    ],
)
def test_w4a8_is_the_default_where_the_checkpoint_asks(tmp_path, settings, store, expected):
    write(tmp_path, store, settings, intermediate=384)
    for rank, size in ((0, 1), (0, 2), (1, 2), (3, 4)):
        assert load(tmp_path, tp_rank=rank, tp_size=size).experts.fp8_activations is expected


@pytest.mark.parametrize("scheme", ["blocks", "MXFP8", "GPTQ", "INT8", "MXFP4", "NVFP4"])
def test_a_quantized_router(tmp_path, run, scheme):
    expected = write(tmp_path, *SCHEMES[scheme][::-1], router=True)(x := tokens())
    assert row_error(output(tmp_path, x), expected) < 1e-5
    assert_inspect_agrees(run, tmp_path)


def test_gptq_need_not_say_what_it_left_out(tmp_path):
    expected = write(tmp_path, either("shared", int4(128, gptq=True)), GPTQ, shared=128)
    assert row_error(output(tmp_path, x := tokens(), shared=True), expected(x)) < 1e-5


def test_a_tensor_that_is_grouped_along_the_other_axis(tmp_path):
    def regroup(tensors):
        tensors[name] = tensors[name].view(-1, 8)

    name = f"{DOWN}.weight_scale_inv"
    write(tmp_path, *SCHEMES["MXFP8"][::-1])
    edit_tensors(tmp_path, regroup)
    with pytest.raises(CheckpointError, match=rf"{name} is \[64, 8\].*wrong axis"):
        load(tmp_path)


def test_unpacked_int4_must_fit_in_four_bits(tmp_path):
    write(tmp_path, *SCHEMES["W4A8 unpacked"][::-1])
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN}.weight"][3].fill_(8))
    with pytest.raises(CheckpointError, match=f"{DOWN}.weight has a value that INT4 cannot hold"):
        load(tmp_path)


def either(kept, store):
    return lambda module, n, k: (plain if kept in module else store)(module, n, k)


@pytest.mark.parametrize(
    ("scheme", "listed"),
    [
        ("blocks", {"modules_to_not_convert": ["gate", "layers.1.mlp.experts"]}),
        ("blocks", {"ignored_layers": ["language_model.model.layers.1.mlp"]}),
        ("NVFP4", {"exclude_modules": ["model.layers.1.*"]}),
        ("INT4", {"ignore": [r"re:.*layers\.1\."]}),
        ("GPTQ", {"dynamic": {r"-:.*layers\.1\..*": {}}}),
        ("AutoRound", {"extra_config": {r".*layers\.1\..*": {"bits": 16}}}),
    ],
)
def test_a_layer_that_is_left_out(tmp_path, scheme, listed):
    settings, store = SCHEMES[scheme]
    compute, x = write(tmp_path, either("layers.1.", store), settings | listed, layers=2), tokens()
    assert [row_error(output(tmp_path, x, n), compute(x, n)) < 1e-5 for n in (0, 1)] == [True] * 2


@pytest.mark.parametrize(
    ("rule", "store"),
    [
        (ASYMMETRIC | {"group_size": 128}, with_zeros(128, "gptq")),
        ({"bits": 8}, int8(128, "gptq")),
        ({"bits": 8}, int4(128, gptq=True)),  # so the rule was for a dense MLP
    ],
)
def test_a_rule_for_the_name_in_memory_holds_if_the_tensors_bear_it_out(tmp_path, rule, store):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace(".mlp.", ".block_sparse_moe.")] = tensors.pop(name)

    expected = write(tmp_path, store, GPTQ | {"dynamic": {r"+:.*\.mlp\.": rule}})(x := tokens())
    edit_tensors(tmp_path, rename)
    assert row_error(output(tmp_path, x), expected) < 1e-5


def test_a_scheme_for_each_module(tmp_path):
    def store(module, n, k):
        static = fp8("weight_scale", None, None, input_scale=1.0)
        chosen = static if "shared" in module else NVFP4 if "layers.0" in module else plain
        return chosen(module, n, k)

    listed = {f"model.layers.{n}.mlp.shared_expert": {"quant_algo": "FP8"} for n in (0, 1)}
    listed[f"{BLOCK}.experts"] = {"quant_algo": "NVFP4"}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    compute, x = write(tmp_path, store, settings, layers=2, shared=256), tokens()
    for layer in (0, 1):
        assert row_error(output(tmp_path, x, layer, shared=True), compute(x, layer)) < 1e-5


@pytest.mark.parametrize("modelopt", [False, True])
def test_experts_of_4_bits_in_an_fp8_checkpoint(tmp_path, modelopt):
    routed = NVFP4 if modelopt else fp4("weight", "scale", 32, E8M0, torch.int8)
    later = {"moe_quant_algo": "NVFP4", "ignore": ["*.shared_expert.*"]} if modelopt else {}

    def store(module, n, k):
        return (fp8("scale", dtype=E8M0) if "shared" in module else routed)(module, n, k)

    expected = write(tmp_path, store, BLOCKS | later, shared=128)(x := tokens())
    edit_config(tmp_path, expert_dtype="fp4")
    assert row_error(output(tmp_path, x, tp_size=2, shared=True), expected) < 1e-5


@pytest.mark.parametrize("scheme", ["static", "NVFP4"])
def test_modelopts_fused_and_transposed_experts(tmp_path, scheme):
    def store(module, n, k):
        torch.manual_seed(0)  # for one scale that serves all
        parts, weight = (NVFP4 if scheme == "NVFP4" else SCHEMES[scheme][1])(module, 512, 512)
        top, step = 16 * int(module.split(".")[-2]) + 128 * ("up" in module), 512 // k
        cut = {e: t[top : top + n, : t.shape[1] // step] if t.ndim else t for e, t in parts.items()}
        return {end: t.clone() for end, t in cut.items()}, weight[top : top + n, :k]

    def fuse(tensors):
        for end in {name.rpartition(".")[2] for name in tensors if ".experts." in name}:
            for fused, sides in (("gate_up", ("gate", "up")), ("down", ("down",))):
                names = [[f"{BLOCK}.experts.{e}.{s}_proj.{end}" for s in sides] for e in range(3)]
                parts = [[tensors.pop(name) for name in each] for each in names]
                whole = parts[0][0]
                if whole.ndim:
                    whole = torch.stack([torch.cat(each).T for each in parts])
                tensors[f"{BLOCK}.experts.{fused}_proj_{end}".removesuffix("_weight")] = whole

    settings = {"quant_algo": "NVFP4" if scheme == "NVFP4" else "FP8"}
    expected = write(tmp_path, store, settings)(x := tokens())
    edit_tensors(tmp_path, fuse)
    assert row_error(output(tmp_path, x, ep_size=2, tp_size=2), expected) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "ending", "value", "words"),
    [
        ("blocks", "weight_scale_inv", torch.nan, "NaN or infinite"),
        ("blocks", "weight_scale_inv", torch.inf, "NaN or infinite"),
        ("blocks", "weight_scale_inv", -1, "negative"),
        ("blocks", "weight_scale_inv", 0, "zero, beside codes"),
        ("blocks", "weight_scale_inv", None, ""),
        ("UE8M0 blocks", "scale", torch.nan, "NaN"),
        ("static", "input_scale", 0, "zero"),
        ("static", "input_scale", None, ""),
        ("NVFP4", "weight_scale", torch.nan, "NaN"),
        ("NVFP4", "weight_scale", -1, "negative"),
        ("NVFP4", "weight_scale", 0, "zero"),
        ("NVFP4", "weight_scale_2", 0, "zero"),
        ("NVFP4", "weight_scale_2", -1, "negative"),
        ("CT NVFP4", "weight_global_scale", 0, "zero"),
        ("CT NVFP4", "weight_global_scale", torch.inf, "infinite"),
        ("MXFP4", "weight_scale", torch.nan, "NaN"),
        ("MXFP4", "weight_scale", 512, "over the limit"),
        ("INT4", "weight_scale", -1, "negative"),
        ("GPTQ", "scales", 0, "zero"),
        ("AutoRound", "scales", torch.inf, "infinite"),
        ("AWQ", "scales", 0, "zero"),
        ("INT8 rows", "weight_scale", -1, "negative"),
        ("MXFP8", "weight_scale_inv", torch.nan, "NaN"),
        ("MXFP8", "weight_scale_inv", 256, "not below 256"),
        ("MXFP8", "weight", torch.nan, "has a NaN"),
        ("small blocks", "weight_scale_inv", 0, "zero, beside codes"),
        ("AWQ", "qzeros", None, ""),
        ("GPTQ", "g_idx", 1, "not in order"),
    ],
)
def test_one_bad_scale_is_named(tmp_path, scheme, ending, value, words):
    def damage(tensors):
        old = tensors.pop(name)
        if value is not None:
            tensors[name] = (
                old.float().put(torch.tensor(0), torch.tensor(float(value))).to(old.dtype)
            )

    name = f"{DOWN}.{ending}"
    write(tmp_path, *SCHEMES[scheme][::-1])
    edit_tensors(tmp_path, damage)
    with pytest.raises(CheckpointError, match=f"{name}.*{words}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "zeros"),
    [
        ("blocks", {"weight": 0, "weight_scale_inv": 0}),
        ("NVFP4", {"weight": 0x80, "weight_scale": 0, "weight_scale_2": 0}),
        ("INT4", {"weight_packed": 0x88, "weight_scale": 0}),
        ("AWQ", {"qweight": 0x33, "qzeros": 0x33, "scales": 0}),
    ],
)
def test_true_zeros_load(tmp_path, scheme, zeros):
    def clear(tensors):
        for ending, byte in zeros.items():
            tensors[f"{DOWN}.{ending}"].view(-1).view(torch.uint8).fill_(byte)

    write(tmp_path, *SCHEMES[scheme][::-1])
    edit_tensors(tmp_path, clear)
    assert not load(tmp_path).experts.down.dequantize(1).any()


def test_a_bad_shared_expert_fails_only_those_who_ask_for_it(tmp_path):
    name = f"{BLOCK}.shared_expert.up_proj.weight_scale_inv"
    write(tmp_path, *SCHEMES["blocks"][::-1], shared=128)
    edit_tensors(tmp_path, lambda tensors: tensors[name].neg_())
    loaded = load(tmp_path)
    with pytest.raises(CheckpointError, match=name):
        _ = loaded.shared


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AUTO_ROUND | ASYMMETRIC | {"packing_format": "other"}, "packing_format is 'other'"),
        (GPTQ | {"bits": 3}, "no kernel for INT3"),
        (GPTQ | {"bits": 8, "sym": False}, "zero points, and there is no kernel for INT8"),
        (IN_AWQ | {"bits": 8}, "8 bits in AWQ's packing"),
        (GPTQ | {"desc_act": True}, "desc_act is true.*reordered"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (integers(128, actorder="group"), "actorder.*reordered"),
        (integers(128, symmetric=False) | UNPACKED, "zero points.*not packed"),
        (BLOCKS | {"weight_block_size": [16, 16]}, "change within 32 columns"),
        (BLOCKS | {"weight_block_size": [128, 0]}, r"blocks of \[128, 0\]"),
        (BLOCKS | {"weight_block_size": 128}, "not as their quant_method writes them"),
        (BLOCKS | {"ignore": ["re:("]}, "is faulty"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config.*at run time"),
        ({"quant_method": "bitsandbytes"}, "known are fp8"),
    ],
)
def test_what_has_no_kernel_is_refused_with_the_reason(tmp_path, settings, words):
    write(tmp_path, plain, settings)
    with pytest.raises(CheckpointError, match=words):
        load(tmp_path)
