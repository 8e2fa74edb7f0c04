"""The real loader and C launcher, against the recording driver."""

import ctypes
import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cubin_loader import (
    DriverError,
    FetchError,
    Gpu,
    NoCubinError,
    NoKernelError,
    TensorMap,
    open_pack,
)
from kernel_manifest.source_layout import blob_file, compress

pytestmark = [pytest.mark.recorded, pytest.mark.usefixtures("driver", "tensors")]

VALUES = (-128, 65535, -(2**31), 2**63 - 1, 2**64 - 1, 1.5, -2.0, 0.1, 0.1, True)
SCALARS = dict(zip("abcdefghij", VALUES, strict=True))


def address(tensor):
    return struct.pack("P", tensor.data_ptr())


@pytest.fixture
def saxpy():
    return open_pack("example").select("saxpy", dtype="f32", n=8)


def test_a_launch_reaches_the_driver_whole(driver, tensors, saxpy):
    x, y = torch.zeros(8), torch.zeros(8)
    tensors.streams[0] = 0xABC0
    saxpy.launch(x, y, 2, numpy.int32(8), grid=(3, 2))
    [launch] = driver.launches
    assert launch.cubin == saxpy.fetch()
    assert (launch.grid, launch.block, launch.stream) == ((3, 2, 1), (256, 1, 1), 0xABC0)
    assert launch.arguments == [address(x), address(y), struct.pack("f", 2), struct.pack("q", 8)]
    assert (launch.cluster, launch.pdl, driver.contexts) == (None, False, [])


def test_only_the_chosen_cubin_is_fetched_and_only_when_used(driver, saxpy, cache, unloaded):
    loaded = len(driver.images)
    assert not cache.exists()
    for _ in range(3):
        saxpy.launch(torch.zeros(8), torch.zeros(8), 1.0, 8, grid=1)
    assert [path.stem for path in cache.rglob("*.cubin")] == [saxpy.entry.sha256]
    assert len(driver.images) == loaded + 1


def test_a_cubin_with_a_wrong_hash_reaches_neither_driver_nor_cache(
    driver, example_copy, cache, unloaded
):
    kernel, loaded = open_pack(example_copy).select("add"), len(driver.images)
    (example_copy.parent / blob_file(kernel.entry.sha256)).write_bytes(
        compress(bytes(kernel.entry.size))
    )
    with pytest.raises(FetchError, match="wrong hash"):
        kernel.load()
    assert (len(driver.images), list(cache.rglob("*.cubin"))) == (loaded, [])


def test_the_tensors_decide_the_device_in_any_thread(driver, tensors, saxpy):
    x, y = (tensors.place(torch.zeros(8), 1) for _ in range(2))
    tensors.streams.update({0: 0x100, 1: 0x200})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: saxpy.launch(x, y, 1.0, 8, grid=1), range(20)))
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 0x200)] * 20


def test_a_tensor_on_another_kind_of_gpu_is_held_to_its_rules(tensors, saxpy, tmp_path):
    x = tensors.place(torch.zeros(8), 2)
    with pytest.raises(NoCubinError, match=r"capability 8\.6"):
        saxpy.launch(x, x, 1.0, 8, grid=1)
    rule = {"id": "bad", "reason": "Hangs.", "match": {"op": "add"}, "when": {"gpu": ["8.6"]}}
    (tmp_path / "quirks.json").write_text(json.dumps({"quirks": [rule]}))
    add = open_pack("example", quirks=tmp_path / "quirks.json").select("add", device=Gpu("8.0"))
    with pytest.raises(NoKernelError, match="quirk bad"):
        add.launch(x, x, x, 8, grid=1)


def test_explicit_streams(driver, saxpy):
    class Stream:
        def __cuda_stream__(self):
            return 0, 0x77

    x = torch.zeros(8)
    for stream in (0x66, Stream()):
        saxpy.launch(x, x, 1.0, 8, grid=1, stream=stream)
    assert [launch.stream for launch in driver.launches] == [0x66, 0x77]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": torch.zeros(8).half()}, TypeError, r"'y' \(f32\*\) got a tensor of torch.float16"),
        ({"y": torch.zeros(8).int()}, TypeError, "'y' .* torch.int32"),
        ({"y": torch.zeros(16)[::2]}, ValueError, "'y' .* must be contiguous"),
        ({"y": torch.zeros(9)[1:]}, ValueError, "'y' .* multiple of 16 bytes"),
        ({"y": torch.zeros(8).to_sparse()}, TypeError, "'y' .* no plain memory"),
        ({"x": None}, TypeError, "'x' .* takes a CUDA tensor, not NoneType"),
        ({"x": 4096}, TypeError, "'x' .* takes a CUDA tensor, not int"),
        ({"a": "2"}, TypeError, "'a' .* takes a number, not str"),
        ({"a": torch.ones(())}, TypeError, "'a' .* takes a number, not Tensor"),
        ({"a": 1e39}, OverflowError, "'a' .* cannot hold 1e"),
        ({"n": 8.0}, TypeError, "'n' .* takes an integer, not float"),
        ({"n": 2**63}, OverflowError, "'n' .* to 9223372036854775807, not 9223372036854775808"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(driver, saxpy, changes, error, message):
    arguments = {"x": torch.zeros(8), "y": torch.zeros(8), "a": 1.0, "n": 8} | changes
    with pytest.raises(error, match=message):
        saxpy.launch(*arguments.values(), grid=1)
    assert (driver.launches, driver.contexts) == ([], [])


def test_wrong_devices_are_named(tensors, saxpy):
    x = torch.zeros(8)
    with pytest.raises(ValueError, match=r"'y' .* on the CPU"):
        saxpy.launch(x, tensors.place(torch.zeros(8), "cpu"), 1.0, 8, grid=1)
    with pytest.raises(ValueError, match=r"'y' .* is on cuda:1, and 'x' is on cuda:0"):
        saxpy.launch(x, tensors.place(torch.zeros(8), 1), 1.0, 8, grid=1)


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [
        (3, {"grid": 1}, r"takes 4 arguments \(x: f32\*, y: f32\*, a: f32, n: i64\), and got 3"),
        (4, {}, "needs grid="),
        (4, {"grid": 1, "blocks": 32}, "no keyword 'blocks'"),
        (4, {"grid": -1}, "grid takes one to three integers"),
        (4, {"grid": 1.0}, "grid takes"),
        (4, {"grid": (1, 65536)}, "grid takes"),
        (4, {"grid": (1, 1, 1, 1)}, "grid takes"),
        (4, {"grid": 1, "pdl": True}, "launch.pdl"),
        (4, {"grid": 1, "stream": "default"}, "stream takes a CUDA stream"),
    ],
)
def test_a_bad_launch_is_refused(saxpy, count, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        saxpy.launch(*[torch.zeros(8), torch.zeros(8), 1.0, 8][:count], **keywords)


def test_an_empty_grid_launches_nothing(driver, saxpy):
    saxpy.launch(torch.zeros(0), torch.zeros(0), 1.0, 0, grid=0)
    assert driver.launches == []


def test_a_driver_error_names_the_kernel(driver, saxpy):
    driver.fail_launch_with = 701
    with pytest.raises(DriverError, match="saxpy_f32_4_sm90: cuLaunchKernelEx failed with CUDA_"):
        saxpy.launch(torch.zeros(8), torch.zeros(8), 1.0, 8, grid=1)
    assert driver.contexts == []


def test_preload_leaves_nothing_to_fetch_or_load(driver, example_copy, unloaded):
    pack, before = open_pack(example_copy), len(driver.images)
    names = pack.preload()
    assert names == [k.name for k in pack.manifest.kernels if k.target == "sm_90"]
    pack.select("add").load()
    assert len(driver.images) == before + len(names)


@pytest.mark.nvcc
class TestProbe:
    out = torch.zeros(10, dtype=torch.float64)

    def test_scalars(self, driver, probe):
        probe.select("scalars").launch(self.out, *SCALARS.values(), grid=1)
        expected = [
            struct.pack(code, SCALARS[name]) for name, code in zip("abcdef", "bHiqQe", strict=True)
        ]
        expected += [b"\x00\xc0", struct.pack("f", 0.1), struct.pack("d", 0.1), b"\x01"]
        assert driver.launches[0].arguments[1:] == expected

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("a", -129),
            ("a", 128),
            ("b", -1),
            ("c", 2**31),
            ("e", -1),
            ("e", 2**64),
            ("f", 65520.0),
            ("j", 2),
        ],
    )
    def test_ranges(self, probe, name, value):
        with pytest.raises(OverflowError, match=f"parameter '{name}'"):
            probe.select("scalars").launch(self.out, *(SCALARS | {name: value}).values(), grid=1)

    @given(
        st.floats(-65504, 65504, width=32)
        | st.floats(-(2**-13), 2**-13, width=32)
        | st.just(math.inf)
    )
    def test_16_bit_scalars_round_as_torch_does(self, driver, probe, value):
        probe.select("scalars").launch(
            self.out, *(SCALARS | {"f": value, "g": value}).values(), grid=1
        )
        halves = [
            torch.tensor([value]).to(t).view(torch.uint8) for t in (torch.half, torch.bfloat16)
        ]
        assert driver.launches[-1].arguments[6:8] == [bytes(half.tolist()) for half in halves]

    def test_structs_are_laid_out_as_in_c(self, driver, probe):
        class Inner(ctypes.Structure):
            _fields_ = (("small", ctypes.c_int8), ("wide", ctypes.c_double))

        class Outer(ctypes.Structure):
            _fields_ = (
                ("first", ctypes.c_int16),
                ("inner", Inner),
                ("pointers", ctypes.c_void_p * 2),
            )

        kernel = probe.select("structs")
        named = {"maybe": None, "out": self.out, "inner": {"small": 3, "wide": 0.5}, "first": -2}
        kernel.launch(True, named, grid=1)
        kernel.launch(True, (-2, (3, 0.5), self.out, None), grid=1)
        expected = bytes(Outer(-2, Inner(3, 0.5), (self.out.data_ptr(), None)))
        assert [launch.arguments[1] for launch in driver.launches] == [expected] * 2
        for value, message in [
            (named | {"inner": {"small": 3}}, "'outer.inner.wide' .* is missing"),
            (named | {"extra": 1}, "has 4 fields, and got 5"),
            ((1, 2), "has 4 fields, and got 2"),
            ([1], "takes a dict or a tuple"),
        ]:
            with pytest.raises(TypeError, match=message):
                kernel.launch(True, value, grid=1)

    def test_static_and_dynamic_shared_memory_count_together(self, driver, probe):
        large, small = (
            probe.select("roomy", name=f"roomy_{size}_sm90") for size in ("200k", "48k")
        )
        for kernel in (large, small, large):
            kernel.launch(torch.zeros(1, dtype=torch.int32), 1, grid=1)
        assert [launch.shared for launch in driver.launches] == [204800, 49152, 204800]

    def test_clusters(self, driver, probe):
        kernel, ranks = probe.select("clustered"), torch.zeros(4, dtype=torch.int32)
        kernel.launch(ranks, grid=4)
        assert driver.launches[0].cluster == (2, 1, 1)
        with pytest.raises(ValueError, match="not a multiple of its cluster"):
            kernel.launch(ranks, grid=3)

    def test_pdl_follows_the_manifest_the_caller_and_the_gpu(self, driver, tensors, probe):
        counter = torch.zeros(1, dtype=torch.int32)
        probe.select("increment").launch(counter, grid=1)
        probe.select("increment").launch(counter, grid=1, pdl=False)
        probe.select("increment", device=2).launch(tensors.place(counter, 2), grid=1)
        assert [launch.pdl for launch in driver.launches] == [True, False, False]

    def test_with_no_tensor_the_device_is_the_one_selected_for(self, driver, probe):
        probe.select("nothing", device=1).launch(0, grid=1)
        assert (driver.launches[0].device, driver.launches[0].stream) == (1, 0)

    def test_a_tensor_map_follows_its_tensor(self, driver, probe):
        kernel, matrix = probe.select("box"), torch.zeros(10, 24)
        view = TensorMap(matrix, (4, 8), 32)
        for columns in (24, 32):
            matrix.data = torch.zeros(10, columns)[:, :20]
            kernel.launch(0, view, 0, torch.zeros(32), grid=1)
            assert driver.maps[-1] == (7, matrix.data_ptr(), [20, 10], [4 * columns], [8, 4], 1)
            assert driver.launches[-1].arguments[1] == len(driver.maps).to_bytes(128, "little")

    @pytest.mark.parametrize(
        ("value", "message"),
        [
            (torch.zeros(8, 8), "takes a cubin_loader.TensorMap"),
            (TensorMap(torch.zeros(8, 8), (8,)), "a tuple of 2 sides"),
            (TensorMap(torch.zeros(8, 8), (257, 8)), "sides from 1 to 256"),
            (TensorMap(torch.zeros(8, 8), (8, 3)), "box rows that are multiples of 16"),
            (TensorMap(torch.zeros(8, 64), (8, 64), 128), "more than its swizzle"),
            (TensorMap(torch.zeros(8, 8), (8, 8), 16), "swizzle of 0, 32, 64 or 128"),
            (TensorMap(torch.zeros(8, 9), (8, 8)), "axis 0 has 36"),
            (TensorMap(torch.zeros(8, 8).T, (8, 8)), "last axis to be contiguous"),
            (TensorMap(torch.zeros(8, 8)[:, 1:], (8, 4)), "start at a multiple of 16"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_bad_tensor_map_is_named(self, probe, value, message):
        with pytest.raises((TypeError, ValueError), match=f"'map' .*{message}"):
            probe.select("box").launch(0, value, 0, torch.zeros(32), grid=1)
