"""LoRA adapters on the experts, against merged weights."""

import pytest
import torch
from support import flashinfer
from support.layers import function_of, inputs, seen_by

from cubin_loader import NoKernelError, moe, open_pack
from cubin_loader.integrations.flashinfer import trtllm_bf16_routed_moe
from cubin_loader.moe import Activation, Lora
from cubin_loader.moe.pipelines.adapted import Adapted
from cubin_loader.moe.testing.check import TOLERANCE, check_lora, row_error
from cubin_loader.moe.testing.merged import random_lora, reference_lora
from cubin_loader.moe.testing.samples import as_foreign, random_experts, transposed

SCHEMES = [None, "fp8_block", "fp8_tensor", "nvfp4", "mxfp4", "int4", "int4_zp", "int8_channel"]
RANKS = (16, 8, 32)


def batch_for(experts, tokens, adapters=3):
    x, logits = inputs(tokens, experts)
    chosen = torch.randint(-1, adapters, [tokens], device=x.device)
    return (x, *moe.reference_route(logits, moe.Routing.renormalize(2))), chosen


@pytest.mark.parametrize("layout", ["gate_first", "up_first", "interleaved"])
def test_the_reference_adds_each_pair_to_its_projection(layout):
    experts = random_experts(1, 64, 32, torch.float16, "cpu", layout=layout)
    lora, x = random_lora(experts, 2, RANKS), torch.randn(1, 64).half()
    gate, up = experts.by_half(experts.gate_up)[0].flip([0] if layout == "up_first" else [])

    def project(v, weights, pair):
        return v @ weights.float().T + v @ pair[0][1, 0].float().T @ pair[1][1, 0].float().T

    inner = torch.nn.functional.silu(project(x.float(), gate, lora.gate))
    inner *= project(x.float(), up, lora.up)
    slot = (torch.tensor([[0]]), torch.ones(1, 1))
    out = reference_lora(x, *slot, experts, lora, torch.tensor([1]))
    assert row_error(out, project(inner, experts.down[0], lora.down)) < 0.002


def test_autocast_casts_the_hidden_states(device):
    experts = random_experts(4, 256, 128, device=device)
    ((x, *slots), chosen), lora = batch_for(experts, 5), random_lora(experts, 3, RANKS)
    expected = moe.lora_experts(x, *slots, experts, lora, chosen)
    with torch.autocast(device, torch.bfloat16):
        out = moe.lora_experts(x.float(), *slots, experts, lora, chosen)
    assert out.dtype == x.dtype and row_error(out, expected.float()) < TOLERANCE


@pytest.mark.recorded
@pytest.mark.parametrize("scheme", [None, "fp8_block", "int4"])
def test_the_launches(posing, scheme):
    experts = random_experts(4, 256, 128, device="cpu", scheme=scheme)
    batch, chosen = batch_for(experts, 3)
    moe.lora_experts(*batch, experts, random_lora(experts, 3, RANKS), chosen)
    steps = [function_of(launch.symbol) for launch in posing.launches]
    assert steps == ["assign", "gemm", "adapt", "activate", "gemm", "adapt", "combine"]


@pytest.mark.recorded
def test_one_graph_launches_what_eager_calls_do(posing, tensors):
    experts = random_experts(4, 256, 128, device="cpu", bias=True)
    lora = random_lora(experts, 3, (16, 0, 8))

    def program(x, ids, weights, chosen):
        return moe.lora_experts(x, ids, weights, experts, lora, chosen)

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 300):
        (batch, chosen), launches = batch_for(experts, tokens), []
        known = [*batch, chosen, *experts.flat.tensors, *lora.gate, *lora.down]
        for function in (program, compiled):
            posing.launches.clear()
            with tensors.keeping(), torch._dynamo.config.patch(error_on_recompile=True):
                function(*batch, chosen)
            launches.append(seen_by(posing, known))
        assert launches[0] == launches[1] != []


@pytest.mark.recorded
def test_the_largest_first_tiles_are_left_out(posing):
    experts = random_experts(2, 1024, 1024, device="cpu")
    (batch, chosen), lora = batch_for(experts, 8192), random_lora(experts, 1, RANKS)
    moe.fused_experts(*batch, experts)
    moe.lora_experts(*batch, experts, lora, chosen)
    entries = {entry.symbol: entry for entry in open_pack("moe").manifest.kernels}
    usual, adapted = (e for each in posing.launches if (e := entries[each.symbol]).op == "gemm1")
    assert Adapted.objection(None, usual) and not Adapted.objection(None, adapted)
    with pytest.raises(NoKernelError, match="too large for adapters"):
        moe.lora_experts(*batch, experts, lora, chosen, force=(usual.name,))


def pair(rank=8, adapters=3, inputs=256, dtype=torch.bfloat16):
    shapes = ((rank, inputs), (128, rank))
    return tuple(torch.zeros(adapters, 4, *shape, dtype=dtype) for shape in shapes)


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("lora", "options", "message"),
    [
        ((None, pair(), None), {}, "must be a moe.Lora"),
        (Lora(up=pair()[0]), {}, "lora.up must be a pair"),
        (Lora(up=pair(12)), {}, "multiple of 8 up to 64, not 12"),
        (Lora(up=pair(128)), {}, "multiple of 8 up to 64, not 128"),
        (Lora(up=pair(inputs=128)), {}, r"lora.up's A must be \[adapters, 4, rank, 256\]"),
        (Lora(pair(), pair(adapters=2)), {}, r"lora.up's A must be \[3, 4, rank, 256\]"),
        (Lora(up=(pair()[0], pair(16)[1])), {}, r"lora.up's B must be \[3, 4, 128, 8\]"),
        (Lora(up=pair(dtype=torch.float16)), {}, "must be torch.bfloat16"),
        (Lora(up=[t.mT.contiguous().mT for t in pair()]), {}, "is read in place"),
        (Lora(up=[t.requires_grad_() for t in pair()]), {}, "requires a gradient"),
        (Lora(gate=pair()), {"activation": Activation.ungated("gelu")}, "have no gate"),
    ],
)
def test_bad_adapters(posing, lora, options, message):
    experts = random_experts(4, 256, 128, device="cpu", **options)
    batch, chosen = batch_for(experts, 3)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        moe.lora_experts(*batch, experts, lora, chosen)
    assert not posing.launches


@pytest.mark.recorded
def test_a_workspace_needs_room_for_the_sums(posing):
    experts = random_experts(4, 256, 128, device="cpu")
    batch, chosen = batch_for(experts, 30)
    small, enough = (
        torch.empty(moe.workspace_bytes(30, 2, experts, lora=lora), dtype=torch.uint8)
        for lora in (False, True)
    )
    moe.lora_experts(*batch, experts, Lora(up=pair()), chosen, workspace=enough)
    with pytest.raises(ValueError, match=f"this call needs {len(enough)}"):
        moe.lora_experts(*batch, experts, Lora(up=pair()), chosen, workspace=small)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format(scheme, pack):
    experts = random_experts(4, 512, 256, bias=True, scheme=scheme)
    for tokens in (2, 600):
        check_lora(experts, random_lora(experts, 3, RANKS), tokens, pack=pack)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8_block", "int4"])
def test_every_first_gemm(scheme):
    experts = random_experts(4, 512, 384, scheme=scheme, layout="up_first")
    lora = random_lora(experts, 3, RANKS)
    names = {first for first, _ in moe.tactics(experts, 600, 2)}
    for entry in open_pack("moe").manifest.kernels:
        if entry.name in names and not Adapted.objection(None, entry):
            check_lora(experts, lora, 600, force=(entry.name,))


@pytest.mark.gpu
def test_weights_in_other_layouts():
    plain = random_experts(4, 512, 256, layout="interleaved")
    shuffled = as_foreign(random_experts(4, 512, 256, layout="up_first"), 32, True)
    for experts in (transposed(plain), shuffled):
        check_lora(experts, random_lora(experts, 3, RANKS), 300)


@pytest.mark.gpu
def test_shared_and_sliced_factors():
    experts = random_experts(4, 512, 256)
    (a, gate), (_, up), (down_a, down_b) = random_lora(experts, 3, (16, 16, 8))
    a, both = a[:, :1].expand_as(a), torch.stack((gate, up), 3).flatten(2, 3)
    down = (down_a, down_b[:, :1].expand_as(down_b))
    check_lora(experts, Lora((a, both[:, :, ::2]), (a, both[:, :, 1::2]), down), 100)


@pytest.mark.gpu
def test_a_replay_sees_new_adapters_and_new_choices():
    experts = random_experts(4, 256, 128)
    lora, (batch, chosen) = random_lora(experts, 3, RANKS), batch_for(experts, 50)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe.lora_experts(*batch, experts, lora, chosen)
    for held, new in zip(lora, random_lora(experts, 3, RANKS), strict=True):
        held[0][1], held[1][1] = new[0][1], new[1][1]
    chosen.copy_(chosen.flip(0))
    graph.replay()
    assert row_error(out, reference_lora(*batch, experts, lora, chosen)) < TOLERANCE


@pytest.mark.gpu
def test_a_token_has_the_same_bits_in_any_batch():
    experts = random_experts(4, 256, 128)
    lora, (batch, chosen) = random_lora(experts, 3, RANKS), batch_for(experts, 700)
    whole, part = (
        moe.lora_experts(*(t[own] for t in batch), experts, lora, chosen[own], batch_invariant=True)
        for own in (slice(None), slice(691, None))
    )
    assert torch.equal(whole[691:], part)


@pytest.mark.parametrize("finalize", [True, False])
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.recorded), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_flashinfers_deltas(request, device, finalize):
    """As vLLM calls it. With no GPU, only the shapes can be checked."""
    if device == "cpu":
        request.getfixturevalue("posing")
    x, experts, given = flashinfer.bf16(device)
    lora, k = random_lora(experts, 1, (8, 8, 0)), flashinfer.K
    ids, weights = moe.reference_route(inputs(len(x), experts)[1], moe.Routing.renormalize(k))
    local = (ids.long() - experts.expert_offset).clamp(min=0)
    halves = [
        torch.einsum("th,tkrh,tkcr->tkc", x.float(), a[0, local].float(), b[0, local].float())
        for a, b in (lora.up, lora.gate)
    ]
    given |= {"topk_ids": (ids, weights), "do_finalize": finalize}
    given["gemm1_lora_delta"] = torch.cat(halves, 2).bfloat16()
    out, *rest, index, activations = flashinfer.call(
        trtllm_bf16_routed_moe, **flashinfer.CORE | given
    )
    assert len(rest) == (not finalize) and index.shape == (ids.numel(),)
    assert activations.shape == (ids.numel(), experts.sizes.intermediate)
    if device == "cpu":
        return

    def summed(terms):
        terms = torch.where(index[:, None] >= 0, terms.float() * weights.view(-1, 1), 0)
        return terms.view(len(x), k, -1).sum(1)

    expected = reference_lora(x, ids, weights, experts, lora, ids.new_zeros(len(x)))
    assert row_error(out if finalize else summed(out[index]), expected) < TOLERANCE
    rows = (experts.down[local.flatten()] @ activations[index, :, None])[..., 0]
    assert row_error(summed(rows), expected) < TOLERANCE
