"""Rows that arrive grouped by expert, as DeepEP gives them."""

import dataclasses
import random

import pytest
import torch
from support.layers import function_of, seen_by

from cubin_loader import moe
from cubin_loader.moe import Activation
from cubin_loader.moe.execution import takes_fp8
from cubin_loader.moe.testing.check import TOLERANCE, check_dispatch, row_error
from cubin_loader.moe.testing.dispatched import Dispatch, owners
from cubin_loader.moe.testing.samples import random_experts

COUNTS = [5, 0, 40, 17]
LAYOUTS = {"masked": {"shape": (4, 40)}, "contiguous": {"shape": (100,), "alignment": 8}}
SCHEMES = [None, "fp8_block", "fp8_channel", "nvfp4", "mxfp4", "int4", "int4_zp", "int8_channel"]


def test_who_owns_each_row():
    counts = torch.tensor([3, 0, -7, 1, 9])
    assert owners(counts, (9,), 2).tolist() == [0, 0, 0, -1, 3, -1, 4, 4, 4]
    assert owners(counts, (5, 2)).tolist() == [[0, 0], [-1, -1], [-1, -1], [3, -1], [4, 4]]


@pytest.mark.parametrize("encoding", ["fp8", "ue8m0"])
def test_samples_lie_as_deepep_has_them(encoding):
    experts = random_experts(4, 1024, 64, device="cpu")
    given = Dispatch.random(experts, COUNTS, (4, 40), encoding)
    columns = 8 if encoding == "fp8" else 2
    assert given.scale.stride() == (40 * columns, 1, 40)
    assert given.rows.float()[given.ids < 0].isnan().all()
    assert given.expected(experts).isfinite().all()


@pytest.mark.recorded
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", [None, "fp8"])
@pytest.mark.parametrize("scheme", [None, "fp8_block", "int4"])
def test_three_launches(posing, layout, encoding, scheme):
    experts = random_experts(4, 256, 128, device="cpu", scheme=scheme)
    given = Dispatch.random(experts, COUNTS, encoding=encoding, weighted=True, **LAYOUTS[layout])
    assert given.run(experts).shape == given.rows.shape
    assert [function_of(each.symbol) for each in posing.launches] == ["tabulate", "gemm", "gemm"]


@pytest.mark.recorded
def test_the_expected_count_chooses_the_tiles_and_the_capacity_does_not(posing):
    experts = random_experts(4, 1024, 1024, device="cpu", expert_offset=4, total_experts=16)

    def gemms(capacity, **options):
        posing.launches.clear()
        Dispatch.random(experts, COUNTS, (4, capacity)).run(experts, **options)
        return [launch.symbol for launch in posing.launches[1:]]

    assert gemms(4) == gemms(1000, expected_rows=4) != gemms(1000, expected_rows=1000)


@pytest.mark.recorded
@pytest.mark.parametrize("masked", [True, False])
def test_one_graph_launches_what_eager_calls_do(posing, tensors, masked):
    experts = random_experts(4, 256, 128, device="cpu", scheme="fp8_block", bias=True)

    def program(rows, counts, scale, weights):
        options = {"expected_rows": len(weights[0]) // 4} if masked else {"alignment": 8}
        return moe.dispatched_experts(
            rows, counts, experts, scale=scale, weights=weights, **options
        )

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (40, 300):
        shape = (4, rows) if masked else (rows,)
        given, launches = Dispatch.random(experts, COUNTS, shape, "fp8", weighted=True), []
        batch = (given.rows, given.counts, given.scale, given.weights)
        for function in (program, compiled):
            posing.launches.clear()
            with tensors.keeping(), torch._dynamo.config.patch(error_on_recompile=True):
                function(*batch)
            launches.append(seen_by(posing, [*batch, *experts.flat.tensors]))
        assert launches[0] == launches[1] != []


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"counts": torch.zeros(5, dtype=torch.int32)}, r"counts must be \[4\]"),
        ({"counts": torch.zeros(4, dtype=torch.int64)}, "counts must be torch.int32"),
        ({"rows": torch.zeros(3, 40, 256).bfloat16()}, r"must be \[4, capacity, 256\]"),
        ({"rows": torch.zeros(4, 40, 256).bfloat16()}, "scale is for E4M3 rows"),
        ({"scale": None}, "scale must be a tensor"),
        ({"scale": torch.zeros(4, 2, 40)}, r"scale must be \[4, 40, 2\]"),
        ({"weights": torch.zeros(160)}, r"weights must be \[4, 40\]"),
        ({"alignment": 8}, "alignment is for contiguous rows"),
        ({"expected_rows": 0}, "expected_rows must be from 1"),
        ({"out": torch.zeros(4, 41, 256).bfloat16()[:, 1:]}, "out is written in place"),
        ({"workspace": torch.zeros(9, dtype=torch.uint8)}, "size it with moe.workspace_bytes"),
        ({"shared_experts": 1}, "no rows for shared or identity experts"),
        ({"dtype": torch.float16}, "only BF16 experts can apply weights"),
    ],
)
def test_bad_arguments(posing, changes, message):
    def of(*names):
        return {name: changes[name] for name in names if name in changes}

    experts = random_experts(4, 256, 128, device="cpu", **of("shared_experts", "dtype"))
    given = Dispatch.random(experts, COUNTS, (4, 40), "fp8", weighted=True)
    given = dataclasses.replace(given, **of("rows", "counts", "scale", "weights", "alignment"))
    with pytest.raises((TypeError, ValueError), match=message):
        given.run(experts, **of("expected_rows", "out", "workspace"))
    assert not posing.launches


@pytest.mark.recorded
@pytest.mark.parametrize(("pack", "native"), [("8.0", False), ("8.9", True)], indirect=["pack"])
def test_which_experts_take_fp8(posing, pack, native):
    fp8, int4 = (random_experts(4, 256, 128, device="cpu", scheme=s) for s in ("fp8_block", "int4"))
    assert takes_fp8(fp8) and takes_fp8(fp8, pack) == native and not takes_fp8(int4)


@pytest.mark.recorded
def test_no_rows_launch_nothing(posing):
    experts = random_experts(4, 256, 128, device="cpu")
    for shape in ((4, 0), (0,)):
        assert Dispatch.random(experts, COUNTS, shape).run(experts).shape == (*shape, 256)
    assert not posing.launches


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format_in_both_layouts(scheme, pack):
    options = {"activation": Activation.swiglu(limit=2.0), "expert_offset": 4, "total_experts": 12}
    experts = random_experts(4, 512, 256, bias=True, scheme=scheme, **options)
    for layout in LAYOUTS.values():
        for encoding in (None, "fp8"):
            check_dispatch(
                experts, Dispatch.random(experts, COUNTS, encoding=encoding, **layout), pack=pack
            )


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8_block", "int4"])
def test_any_tiles_serve_any_counts(scheme):
    experts, draw = random_experts(6, 512, 384, scheme=scheme), random.Random(0)
    for expected in (1, 16, 40, 100, 250, 700):
        counts = [draw.choice([0, 1, draw.randrange(700), 700]) for _ in range(6)]
        given = Dispatch.random(experts, counts, (6, 700), "fp8", weighted=True)
        check_dispatch(experts, given, expected_rows=expected)


@pytest.mark.gpu
def test_a_row_has_the_bits_that_given_ids_make():
    experts = random_experts(4, 512, 256, scheme="fp8_block")
    given = Dispatch.random(experts, COUNTS, **LAYOUTS["contiguous"])
    ids, real = given.ids[:, None], given.ids >= 0
    out = moe.fused_experts(
        given.rows, ids, torch.ones_like(ids).float(), experts, batch_invariant=True
    )
    assert torch.equal(given.run(experts, batch_invariant=True, out=given.rows)[real], out[real])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_replay_sees_new_counts(layout):
    experts = random_experts(4, 256, 128)
    given = Dispatch.random(experts, COUNTS, encoding="fp8", **LAYOUTS[layout])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = given.run(experts)
    for counts in ([1, 33, 0, 40], [0, 0, 0, 0], COUNTS):
        new = Dispatch.random(experts, counts, encoding="fp8", **LAYOUTS[layout])
        for name in ("rows", "counts", "scale"):
            getattr(given, name).copy_(getattr(new, name))
        out.zero_()
        graph.replay()
        assert row_error(out.flatten(0, -2), new.expected(experts).flatten(0, -2)) < TOLERANCE


@pytest.mark.gpu
def test_inductor_gives_the_same_bits():
    experts = random_experts(4, 256, 128, scheme="fp8_block")
    given = Dispatch.random(experts, COUNTS, (4, 40), "fp8")
    real, program = given.ids >= 0, lambda: given.run(experts, expected_rows=16)
    assert torch.equal(torch.compile(program, fullgraph=True)()[real], program()[real])
