"""An export keeps each of Triton's variants, and all that it assumed."""

import struct

import pytest
import torch

from cubin_loader import CubinLoaderError, TensorMap, open_pack
from cubin_loader.build import builder
from cubin_loader.integrations.triton import export

triton = pytest.importorskip("triton")
tl = triton.language
BY_16 = [["tt.divisibility", 16]]


@triton.jit
def fill(target, bias, n, VALUE: tl.constexpr):
    value = VALUE
    if bias is not None:
        value += tl.load(bias)
    tl.store(target + tl.arange(0, 64), value, tl.arange(0, 64) < n)


@triton.jit
def double(source, out):
    row = tl.program_id(0) * source.block_shape[0]
    out.store([row, 0], source.load([row, 0]) * 2)


def compiled(function, signature, constants=None, attributes=None, capability=90, **options):
    source = triton.compiler.ASTSource(function, signature, constants, attributes)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, options)


def filling(kind="*fp32", n="i32", value=0.5, attributes=None, **options):
    signature = {"target": kind, "bias": "constexpr", "n": n, "VALUE": "constexpr"}
    constants = {"bias": None, "VALUE": value} | ({"n": 1} if n == "constexpr" else {})
    return compiled(fill, signature, constants, attributes, **options)


@pytest.fixture(autouse=True)
def _triton_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


@pytest.fixture
def pack_of(tmp_path):
    def build(kernels):
        export(kernels, tmp_path / "pack", name="exported", version="1")
        return open_pack(builder.build(tmp_path / "pack", tmp_path / "built").path)

    return build


@pytest.mark.recorded
def test_every_variant_is_kept_and_can_be_selected(pack_of, driver):
    variants = [  # the first two differ in nothing but an attribute
        (filling(), {}),
        (filling(num_stages=2), {"num_stages": 2}),
        (filling("*fp16"), {"target_": torch.float16}),
        (filling(num_warps=1), {"num_warps": 1}),
        (filling(value=1e-5), {"VALUE": 1e-5}),
        (filling(n="i64"), {"n": 1 << 40}),
        (filling(n="constexpr"), {"n": 1}),
        (filling(attributes={(2,): BY_16}), {"n": 32}),
    ]
    pack = pack_of([[kernel for kernel, _ in variants], filling()])
    assert len(pack.manifest.kernels) == len(variants)
    usual = {"target_": "f32", "VALUE": 0.5, "num_warps": 4, "num_stages": 3, "n": 7}
    chosen = [pack.select("fill", **usual | query) for _, query in variants]
    assert [kernel.fetch() for kernel in chosen] == [kernel.asm["cubin"] for kernel, _ in variants]
    assert len({kernel.entry.name for kernel in chosen}) == len(variants)


@pytest.mark.recorded
def test_no_specialization_can_be_violated(pack_of, driver, tensors):
    pack = pack_of([filling(n="constexpr"), filling(attributes={(0,): BY_16, (2,): BY_16})])
    one, many, out = pack.select("fill", n=1), pack.select("fill", n=64), torch.zeros(65)
    for kernel, arguments, options, words in (
        (one, (out, 0), {}, "'n'"),
        (many, (out, 17), {}, "'n'.* multiple of 16"),
        (many, (out[1:], 64), {}, "multiple of 16 bytes"),
        (many, (out.half(), 64), {}, "'target_'"),
        (many, (out, 64, out), {}, "takes 2 arguments"),  # a bias, which was compiled as None
        (many, (out, 64), {"block": 64}, "block"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            kernel.launch(*arguments, grid=1, **options)
    assert not driver.launches
    one.launch(out, 1, grid=1)
    assert driver.launches[0].arguments[:2] == [struct.pack("P", out.data_ptr()), bytes(8)]


DESCRIPTORS = dict.fromkeys(("source", "out"), "tensordesc<fp16[16, 128]>")


@pytest.mark.recorded
def test_a_descriptor_takes_a_tensor(pack_of, driver, tensors):
    kernel = pack_of([compiled(double, DESCRIPTORS)]).select("double")
    x = torch.zeros(48, 256).half()[:, :128]
    kernel.launch(x, x, grid=3)
    extents = [struct.pack(*pair) for pair in zip("iiqq", (48, 128, 256, 1), strict=True)]
    assert driver.launches[0].arguments[1:5] == extents
    assert driver.maps[-1][2:6] == ([128, 48], [512], [64, 16], 3)
    with pytest.raises((TypeError, ValueError), match="'source'"):
        kernel.launch(TensorMap(x, (16, 32)), x, grid=3)


def test_what_cannot_be_exported_is_named(tmp_path):
    for kernels, words in (
        ([], "no kernel to export"),
        (triton.autotune([triton.Config({})], [])(double), "double has compiled nothing"),
        ([compiled(double, DESCRIPTORS, capability=80)], "compile it for Hopper"),
    ):
        with pytest.raises(CubinLoaderError, match=words):
            export(kernels, tmp_path / "pack", name="exported", version="1")
    assert not (tmp_path / "pack").exists()


@pytest.mark.gpu
def test_an_autotuner_keeps_its_configurations(pack_of):
    configs = [triton.Config({"VALUE": 2.5}, num_warps=warps) for warps in (1, 2, 4)]
    tuned = triton.autotune(configs, ["n"])(triton.jit(fill.fn))
    for n in 1, 7:
        tuned[1,](torch.zeros(64, device="cuda"), None, n)
    pack = pack_of(tuned)
    for n, count in (1, 6), (7, 3):
        kernels = pack.candidates("fill", n=n)
        assert len(kernels) == count
        for kernel in kernels:
            kernel.launch(out := torch.zeros(64, device="cuda"), n, grid=1)
            assert out.tolist() == [2.5] * n + [0] * (64 - n)


@triton.jit
def double_by_own_map(x, rows):
    tiles = tl.make_tensor_descriptor(x, [rows, 128], [128, 1], [16, 128])
    tiles.store([tl.program_id(0) * 16, 0], tiles.load([tl.program_id(0) * 16, 0]) * 2)


@pytest.mark.hopper
def test_descriptors_on_a_gpu(pack_of):
    inside = compiled(double_by_own_map, {"x": "*fp16", "rows": "i32"})
    pack = pack_of([compiled(double, DESCRIPTORS), inside])
    x = torch.randn(40, 256, device="cuda").half()[:, :128]
    pack.select("double").launch(x, out := torch.zeros(40, 128, device="cuda").half(), grid=3)
    assert torch.equal(out, 2 * x)
    kernel = pack.select("double_by_own_map")
    scratch = torch.empty(3 * kernel.attributes["scratch_bytes"], dtype=torch.uint8, device="cuda")
    kernel.launch(out, 40, scratch, grid=3)
    assert torch.equal(out, 4 * x)
