"""What an engine asks of the layer: padding, placement, shared experts and batch invariance."""

import json
import random
from dataclasses import replace

import pytest
import torch
from support import on_cpu
from support.layers import function_of, inputs

from cubin_loader import NoKernelError, moe, open_pack
from cubin_loader.moe import Activation, Routing
from cubin_loader.moe.execution import takes_fp8
from cubin_loader.moe.kernels import default_pack
from cubin_loader.moe.pipelines.workspace import UNSORTED_SLOTS
from cubin_loader.moe.testing.check import FP8_TOLERANCE, TOLERANCE, row_error
from cubin_loader.moe.testing.samples import random_experts

TOP4 = Routing.renormalize(4)
SCHEMES = [None, "fp8_block", "fp8_channel", "fp8_tensor", "nvfp4", "mxfp4", "int4", "int4_128"]
SCHEMES += ["int4_zp", "int8_channel", "mxfp8"]


def both_ways(x, logits, experts, **options):
    yield moe.fused_moe(x, logits, experts, TOP4, **options)
    yield moe.fused_experts(x, *moe.reference_route(logits, TOP4), experts, **options)


def part_of(experts, chosen, **options):
    return moe.Experts(experts.gate_up[chosen], experts.down[chosen], **options)


@pytest.mark.parametrize("tokens", [3, 16, 200])
@pytest.mark.parametrize("kind", ["padding", "token_count"])
def test_padding_touches_no_expert(device, tokens, kind):
    experts = random_experts(9, 128, 64, device=device, bias=True, shared_experts=1)
    x, logits = inputs(tokens, experts)
    real, order = tokens * 2 // 3, torch.arange(tokens, device=device)
    padding = order % 3 == 1 if kind == "padding" else order >= real
    options = {kind: padding if kind == "padding" else order.new_tensor(real, dtype=torch.int32)}
    expected = moe.reference(x, logits, experts, TOP4) * ~padding[:, None]
    ids = moe.reference_route(logits, TOP4)[0].masked_fill(padding[:, None], -1)
    x[padding] = logits[padding] = torch.nan
    counts = torch.zeros(8, dtype=torch.int32, device=device)
    for out in both_ways(x, logits, experts, counts_out=counts, **options):
        assert row_error(out, expected) < TOLERANCE
    assert counts.tolist() == (2 * ids[~padding].flatten().bincount(minlength=8)).tolist()
    moe.fused_moe(x, logits, experts, TOP4, ids_out=(seen := torch.empty_like(ids)), **options)
    assert torch.equal(seen, ids)


@pytest.mark.parametrize("tokens", [2, 150])
def test_ranks_with_any_placement_sum_to_the_whole(device, tokens):
    whole, draw = random_experts(8, 128, 64, device=device), random.Random(tokens)
    x, logits = inputs(tokens, whole)
    held = [[5, 0, 3], [7, 1, 0, 6, 2], [4, 0, 7]]  # 0 has three replicas, and 7 has two
    maps = torch.full((3, 8, 6), -1, dtype=torch.int32)
    for expert in range(8):
        holders = [rank for rank in range(3) if expert in held[rank]]
        draw.shuffle(holders)
        for column in range(6):
            rank = holders[column % len(holders)]
            maps[rank, expert, column] = held[rank].index(expert)
    ranks = [
        part_of(whole, own, expert_map=m.to(device)) for own, m in zip(held, maps, strict=True)
    ]
    for outs in zip(*(both_ways(x, logits, rank) for rank in ranks), strict=True):
        total = sum(out.float() for out in outs)
        assert row_error(total, moe.reference(x, logits, whole, TOP4)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 64])
def test_a_replay_sees_a_new_map_and_new_padding(tokens):
    whole, places = random_experts(8, 256, 128), torch.arange(8, dtype=torch.int32).cuda()
    layer = moe.Layer(part_of(whole, list(range(8)), expert_map=places), TOP4)
    (x, logits), count = inputs(tokens, whole), places.new_tensor([tokens])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x, logits, token_count=count)
    order = torch.randperm(8).cuda()
    moved = {"gate_up": whole.gate_up[order], "down": whole.down[order]}
    layer.load_state_dict(moved | {"expert_map": order.argsort().int()})
    count.fill_(3)
    graph.replay()
    assert row_error(out[:3], moe.reference(x, logits, whole, TOP4)[:3]) < TOLERANCE
    assert not out[3:].any()


def test_unsigned_ids_are_like_signed_ones(device):
    experts = random_experts(8, 128, 64, device=device)
    for tokens in (2, 40):
        x, logits = inputs(tokens, experts)
        ids, weights = moe.reference_route(logits, TOP4)
        ids[1, 2] = -1
        unsigned = moe.fused_experts(x, ids.view(torch.uint32), weights, experts)
        assert torch.equal(unsigned, moe.fused_experts(x, ids, weights, experts))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("layout", ["gate_first", "interleaved"])
def test_a_wide_shared_expert_joins_in_pieces(scheme, layout):
    def make(count, width):
        activation = Activation.swiglu(alpha=torch.rand(count) + 1)
        options = {"scheme": scheme, "layout": layout, "activation": activation}
        return random_experts(count, 128, width, device="cpu", bias=True, **options)

    routed, shared = make(4, 128), make(1, 256)
    (x, logits), gate = inputs(5, routed), torch.randn(5, 1)
    alone = moe.reference_experts(x, torch.zeros(5, 1).int(), gate.sigmoid(), shared)
    joined = moe.reference(x, logits, routed.with_shared(shared), TOP4, shared_gate=gate)
    assert row_error(joined, moe.reference(x, logits, routed, TOP4) + alone) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8_block", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shared_experts_run_in_the_same_launches(scheme, dtype):
    routed, shared = (
        random_experts(n, 512, w, dtype, scheme=scheme) for n, w in ((8, 128), (1, 256))
    )
    experts, fp8 = routed.with_shared(shared), scheme == "fp8_block"
    compiled = torch.compile(moe.Layer(experts, TOP4), fullgraph=True, backend="aot_eager")
    for tokens in (1, 16, 900):
        x, logits = inputs(tokens, experts)
        for gate in (None, torch.randn(tokens, 2, device="cuda")[:, 1]):
            options = {"shared_gate": gate, "fp8_activations": fp8, "fp32_sums": tokens == 1}
            expected = moe.reference(x, logits, experts, TOP4, **options)
            routed_here, given = both_ways(x, logits, experts, shared_gate=gate)
            for out in (routed_here, given):
                assert row_error(out, expected) < (FP8_TOLERANCE if fp8 else TOLERANCE)
        assert torch.equal(compiled(x, logits, shared_gate=gate), routed_here)
    torch.compiler.reset()


@pytest.mark.recorded
def test_no_option_adds_a_launch(posing):
    plain = random_experts(9, 256, 128, device="cpu")
    full = replace(plain, expert_map=torch.arange(9, dtype=torch.int32), shared_experts=1)

    def launches(experts, tokens, **options):
        posing.launches.clear()
        list(both_ways(*inputs(tokens, experts), experts, **options))
        return " ".join(function_of(launch.symbol) for launch in posing.launches)

    def options(tokens):
        counts = torch.zeros(9, dtype=torch.int32)
        per_token = {"padding": torch.zeros(tokens).bool(), "shared_gate": torch.zeros(tokens)}
        return {"counts_out": counts, "token_count": counts[0], **per_token}

    for tokens in (1, 100, 101):
        assert launches(full, tokens, **options(tokens)) == launches(plain, tokens)
    assert launches(plain, 1) == "gemv gemv gemv gemv"
    assert "gemv" not in launches(plain, 1, batch_invariant=True)
    with pytest.raises(ValueError, match=r"padding must be \[102\], not \[101\]"):
        launches(full, 102, **options(102) | {"padding": torch.zeros(101).bool()})


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tokens_bits_depend_on_no_batch_and_no_tile(scheme, dtype, pack):
    more = {"static": scheme == "fp8_tensor", "bias": scheme in (None, "mxfp4")}
    experts = random_experts(16, 1024, 384, dtype, scheme=scheme, **more)
    layer, (x, logits) = moe.Layer(experts, TOP4, pack=pack), inputs(3000, experts)
    expected = layer(x, logits, batch_invariant=True)
    for tokens in (1, 2, 4, 5, 16, 17, 100, 700):
        some = torch.randperm(3000, device="cuda")[:tokens]
        assert torch.equal(layer(x[some], logits[some], batch_invariant=True), expected[some])
    kernels = (pack or default_pack()).manifest.kernels
    kinds = {k.name: (k.attributes.get("family"), k.attributes.get("fp8_tokens")) for k in kernels}
    usual = ("portable" if pack else "hopper", takes_fp8(experts, pack))
    tactics = moe.tactics(experts, 700, 4, pack=pack)
    family = [pair for pair in tactics if {kinds[name] for name in pair} == {usual}]
    assert family
    outs = {t: layer(x[some], logits[some], batch_invariant=True, force=t) for t in family}
    assert [tactic for tactic in family if not torch.equal(outs[tactic], expected[some])] == []


@pytest.mark.recorded
def test_invariance_is_refused_where_a_quirk_would_change_the_family(posing, tmp_path):
    rule = {"id": "q", "reason": "", "match": {"family": "hopper"}}
    rule["when"] = {"shape": {"tokens": {"min": 50}}}
    (path := tmp_path / "quirks.json").write_text(json.dumps({"quirks": [rule]}))
    layer = moe.Layer(
        random_experts(8, 256, 128, device="cpu"), TOP4, pack=open_pack("moe", quirks=path)
    )
    layer(*inputs(49, layer.experts), batch_invariant=True)
    layer(*inputs(50, layer.experts))
    with pytest.raises(NoKernelError):
        layer(*inputs(50, layer.experts), batch_invariant=True)


def test_a_workspace_follows_the_shape_and_the_rows_that_a_rank_can_get():
    def size(tokens, top_k, local):
        shape = {"hidden_size": 256, "intermediate_size": 128, "local_experts": local}
        return moe.workspace_bytes(tokens, top_k, fp8=True, shared_experts=1, **shape)

    experts = random_experts(3, 256, 128, device="cpu", scheme="fp8_block", shared_experts=1)
    sizes = [size(tokens, 8, 3) for tokens in range(70)]
    assert sizes == sorted(sizes) == [moe.workspace_bytes(n, 8, experts) for n in range(70)]
    assert size(4096, 2, 3) < size(4096, 8, 3) < 1.05 * size(4096, 2, 3) < size(4096, 8, 9) / 2
    limits = {bounds.max for bounds in open_pack("moe").bounds("slots")}
    assert limits == {UNSORTED_SLOTS}


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8_block"])
@pytest.mark.parametrize("option", [{}, {"scale_input": True}, {"finalize": False}])
@pytest.mark.parametrize("tokens", [4, 500])
def test_repeated_ids_stay_within_a_small_ranks_workspace(scheme, option, tokens):
    experts = random_experts(2, 256, 128, scheme=scheme, expert_offset=1, total_experts=3)
    x, ids = inputs(tokens, experts)[0], torch.randint(3, (tokens, 8), device="cuda")
    weights, size = torch.rand(tokens, 8, device="cuda"), moe.workspace_bytes(tokens, 8, experts)
    memory = torch.full((4 * size,), 0x7F, dtype=torch.uint8, device="cuda")
    out = moe.fused_experts(x, ids, weights, experts, workspace=memory[:size], **option)
    if isinstance(out, moe.ExpertRows):
        parts = out.rows[out.positions].float() * out.weights[..., None]
        out = parts.masked_fill(out.positions[..., None] < 0, 0).sum(1)
    rounding = {"fp8_activations": bool(scheme), "scale_input": "scale_input" in option}
    errors = [
        row_error(out, moe.reference_experts(x, ids, weights, experts, fp32_sums=s, **rounding))
        for s in (False, True)
    ]
    assert min(errors) < (FP8_TOLERANCE if scheme else TOLERANCE)
    assert (memory[size:] == 0x7F).all()


def test_bad_arguments_are_named(monkeypatch):
    on_cpu.install(monkeypatch)
    plain, places = random_experts(8, 128, 64, device="cpu"), torch.arange(8, dtype=torch.int32)
    shared, (x, logits) = replace(plain, shared_experts=2, total_experts=8), inputs(4, plain)
    fp8 = [random_experts(1, 128, width, device="cpu", scheme="fp8_block") for width in (64, 256)]

    def call(experts=plain, routing=TOP4, **options):
        return lambda: moe.fused_moe(x, logits, experts, routing, **options)

    for fault, words in [
        (lambda: replace(plain, expert_map=places.long()), "expert_map must be torch.int32"),
        (lambda: replace(plain, expert_map=places[::2]), "must be contiguous"),
        (lambda: replace(plain, expert_map=places, total_experts=9), r"expert_map must be \[9\]"),
        (lambda: replace(plain, expert_map=places, expert_offset=1), "not both"),
        (lambda: replace(plain, shared_experts=8), "shared_experts must be from 0 to 7"),
        (lambda: plain.with_shared(random_experts(1, 128, 96, device="cpu")), "pieces of 64"),
        (lambda: plain.with_shared(fp8[0]), "gate_up is of another kind"),
        (lambda: fp8[0].with_shared(fp8[1]), "whole blocks of scales"),
        (call(padding=torch.zeros(4)), "padding must be torch.bool"),
        (call(token_count=3), "token_count must be a tensor"),
        (call(token_count=places), r"token_count must be \[1\]"),
        (call(counts_out=places[:4]), r"counts_out must be \[8\]"),
        (call(shared_gate=torch.zeros(4)), "needs Experts that have some"),
        (call(shared, Routing.llama4(), shared_gate=torch.zeros(4)), "without scale_input"),
        (call(shared, shared_gate=torch.zeros(4, 2)), r"shared_gate must be \[4, 1\]"),
        (call(batch_invariant=True, fuse_finalize=True), "not batch_invariant"),
        (lambda: moe.workspace_bytes(4, 2, plain, fp8=True), "not both"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            fault()
