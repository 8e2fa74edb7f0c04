"""What a launch takes beyond tensors and numbers, against the recording driver."""

import ctypes
import gc
import inspect
import pickle
import struct
import weakref
from types import SimpleNamespace

import pytest
import torch
from support.recording_driver import CONTEXT_BASE, GREEN_BASE

from cubin_loader import (
    Address,
    DriverError,
    Gpu,
    NoKernelError,
    TensorMap,
    View,
    layouts,
    open_pack,
)
from cubin_loader.runtime import driver as driver_module
from kernel_manifest.parameters import struct_layout
from kernel_manifest.schema import Parameter

pytestmark = [pytest.mark.recorded, pytest.mark.usefixtures("driver", "tensors")]


@pytest.fixture
def add():
    return open_pack("example").select("add")


def test_any_context_of_the_device_stays_current(driver, tensors, add):
    x, elsewhere = torch.zeros(8), tensors.place(torch.zeros(8), 1)
    driver.contexts.append(GREEN_BASE)
    add.launch(x, x, x, 8, grid=1)
    add.launch(elsewhere, elsewhere, elsewhere, 8, grid=1)
    assert driver.contexts.pop() == GREEN_BASE
    driver.stream_contexts[0x70] = GREEN_BASE
    add.launch(x, x, x, 8, grid=1, stream=0x70)
    assert [each.context for each in driver.launches] == [GREEN_BASE, CONTEXT_BASE + 1, GREEN_BASE]


def test_another_gpus_stream_is_refused(driver, add):
    driver.stream_contexts[0x70] = CONTEXT_BASE + 1
    with pytest.raises(ValueError, match="stream is on cuda:1, and the launch is on cuda:0"):
        add.launch(*torch.zeros(3, 8), 8, grid=1, stream=0x70)
    assert (driver.launches, driver.contexts) == ([], [])


def test_pinned_tensors_and_raw_addresses(driver, tensors, add):
    host, x = tensors.place(torch.zeros(8), "cpu"), tensors.place(torch.zeros(8), 1)
    driver.pinned.add(host.data_ptr())
    add.launch(host, Address(0xAB00), x, 8, grid=1)
    [launch] = driver.launches
    wanted = [struct.pack("P", address) for address in (host.data_ptr(), 0xAB00)]
    assert (launch.device, launch.arguments[:2]) == (1, wanted)
    saxpy = open_pack("example").select("saxpy", dtype="f32", n=8)
    for address, words in ((4, "multiple of 16"), (-16, "no address"), ("16", "no address")):
        with pytest.raises(ValueError, match=f"'x' .*{words}"):
            saxpy.launch(Address(address), x, 1.0, 8, grid=1)


@pytest.mark.parametrize(("stream", "told"), [(0, 1), (0x70, 0x70)])
def test_another_library_is_told_of_the_stream(driver, add, stream, told):
    asked = []

    def export(stream):
        asked.append(stream)
        capsule = torch.zeros(8).__dlpack__()
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
        ctypes.c_int.from_address(pointer(capsule, b"dltensor") + 8).value = 2  # on a GPU
        return capsule

    array = SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))
    add.launch(array, array, array, 8, grid=1, stream=stream)
    assert (asked, len(driver.launches)) == ([told], 1)


def test_a_bound_on_a_parameter_holds_at_every_launch(driver):
    kernel, x = open_pack("example").select("saxpy", dtype="f32", n=8), torch.zeros(8)
    with pytest.raises(ValueError, match=r"'n' .* a multiple of 4 .* is 7; select one with n=7"):
        kernel.launch(x, x, 1.0, 7, grid=1)
    kernel.launch(x, x, 1.0, 4, grid=1)
    assert len(driver.launches) == 1


def test_a_failed_launch_hands_cuda_bindings_its_own_enum(driver, add, monkeypatch):
    """Before 13.2, it read `.value` of the code."""
    api = driver_module.api()
    for name in ("cuGetErrorName", "cuGetErrorString"):
        real = getattr(api, name)
        monkeypatch.setattr(api, name, lambda code, real=real: (code.value, real(code))[1])
    for code, words in ((701, "CUDA_ERROR_RECORDED"), (98765, "error 98765")):
        driver.fail_launch_with = code
        with pytest.raises(DriverError, match=words):
            add.launch(*torch.zeros(3, 8), 8, grid=1)


@pytest.mark.parametrize(("toolkit", "offset"), [("12.8", 64), ("13.0", 128)])
def test_a_tensor_maps_alignment_is_its_toolkits(toolkit, offset):
    fields = [Parameter("first", "i32"), Parameter("map", "tensor_map")]
    assert struct_layout(fields, toolkit).field_offsets == (0, offset)


def test_a_repeated_select_gives_the_same_kernel_and_tells_true_from_one():
    pack = open_pack("example")
    kernel = pack.select("saxpy", dtype="f32", width=1)
    assert pack.select("saxpy", dtype="f32", width=1) is kernel
    with pytest.raises(NoKernelError):
        pack.select("saxpy", dtype="f32", width=True)


def test_select_takes_torchs_types_and_devices():
    pack = open_pack("example")
    for dtype, name in ((torch.float32, "f32"), (torch.bfloat16, "bf16")):
        assert pack.select("saxpy", dtype=dtype).attributes["dtype"] == name
    with pytest.raises(NoKernelError, match=r"not 'torch\.int8'"):
        pack.select("saxpy", dtype=torch.int8)
    for device, target in ((torch.device("cuda", 2), "sm_80"), (torch.device("cuda"), "sm_90")):
        assert pack.select("add", device=device).entry.target == target
    with pytest.raises(TypeError, match="device takes"):
        pack.select("add", device=torch.device("cpu"))


def test_a_misspelt_attribute_gets_a_warning(caplog):
    pack = open_pack("example")
    pack.select("saxpy", dtype="f32", n=8, rows=3)
    assert caplog.messages == []
    pack.select("saxpy", dtype="f32", widht=4)
    [message] = caplog.messages
    assert "widht" in message and "Did you mean width?" in message


def test_a_dropped_pack_is_freed_at_once():
    gc.disable()
    try:
        pack = open_pack("example")
        pack.select("add").launch(*torch.zeros(3, 8), 8, grid=1)
        manifest_holder = weakref.ref(pack._catalog)
        del pack
        assert manifest_holder() is None
    finally:
        gc.enable()


def test_packs_and_kernels_pickle_with_their_rules_and_no_secret(example_copy, tmp_path):
    rules = tmp_path / "quirks.json"
    rules.write_text('{"quirks": [{"id": "slow", "reason": "", "match": {"width": 4}}]}')
    sources = [example_copy.parent, "http://me:hunter2@127.0.0.1:9/packs?sig=hunter2"]
    pack = open_pack(example_copy, quirks=rules, tokens={"127.0.0.1": "hunter2"}, sources=sources)
    kernel = pack.select("saxpy", dtype="f32", n=8, device=Gpu("9.0"))
    data, name, cubin = pickle.dumps((pack, kernel)), kernel.name, kernel.fetch()
    del pack, kernel
    pack, kernel = pickle.loads(data)
    assert (kernel.name, kernel.fetch(), b"hunter2" in data) == (name, cubin, False)
    assert pack.select("saxpy", dtype="f32", n=8).attributes["width"] == 1


def test_layouts_tell_apart_all_that_a_plan_can_depend_on(tensors):
    x = torch.zeros(4, 8)
    others = [
        None,
        x.int(),
        x.view(8, 4),
        x[None],
        torch.zeros(4, 16)[:, :8],
        torch.zeros(33)[1:].view(4, 8),
        tensors.place(x.clone(), 1),
    ]
    assert len({layouts(each) for each in (x, *others)}) == 1 + len(others)
    assert layouts(x, None) == layouts(x + 1, None) != layouts(None, x)
    assert {layouts(each) for each in (3, x.to_sparse(), torch._neg_view(x))} == {None}


@pytest.mark.nvcc
class TestProbe:
    out = torch.zeros(4, dtype=torch.uint32)

    def test_the_shape_of_one_launch(self, driver, probe):
        kernel = probe.select("geometry")
        options = {"block": (8, 4), "shared_bytes": 200_000, "cluster": 2, "cooperative": True}
        kernel.launch(self.out, grid=4, **options)
        kernel.launch(self.out, grid=4)
        assert [(e.block, e.shared, e.cluster, e.cooperative) for e in driver.launches] == [
            ((8, 4, 1), 200_000, (2, 1, 1), True),
            ((256, 1, 1), 0, None, False),
        ]

    def test_only_a_kernel_that_asks_keeps_all_the_shared_memory(self, driver, probe):
        handles = [probe.select(op).handle() for op in ("geometry", "together")]
        assert [driver.carveouts.get(handle) for handle in handles] == [None, 100]

    @pytest.mark.parametrize(
        ("op", "options", "words"),
        [
            ("geometry", {"block": 512}, "at most 256 threads, not 512"),
            ("geometry", {"block": (64, 64)}, "block takes"),
            ("geometry", {"block": 0}, "block takes"),
            ("geometry", {"shared_bytes": 300_000}, "232448 bytes .* not 300000"),
            ("geometry", {"shared_bytes": -1}, "shared_bytes takes"),
            ("geometry", {"cluster": 3}, "not a multiple of its cluster"),
            ("together", {"block": 16}, r"a block of \(32, 1, 1\) alone"),
            ("together", {"cooperative": False}, "wait for each other"),
            ("together", {"grid": 5000}, "can have 4224 blocks here, not 5000"),
        ],
    )
    def test_a_bad_shape_is_explained(self, probe, op, options, words):
        out = self.out if op == "geometry" else self.out.int()
        with pytest.raises((ValueError, DriverError), match=words):
            probe.select(op).launch(out, **{"grid": 4} | options)

    def test_a_kernel_that_declares_no_block_needs_one(self, probe):
        kernel, x = probe.select("fill", T=torch.bfloat16, width=4), torch.zeros(8).bfloat16()
        with pytest.raises(TypeError, match="needs block="):
            kernel.launch(x, x, 1.0, 8, grid=1)
        assert kernel.occupancy(block=512) == (4, 4 * 132)
        assert kernel.occupancy(block=32, shared_bytes=1 << 20) == (0, 0)

    def test_variables_go_by_their_cpp_names(self, probe):
        kernel = probe.select("variables")
        assert kernel.variable("total") == kernel.variable("probe::table") == (0xD000, 16)
        with pytest.raises(DriverError, match=r"no variable 'table' .* namespaces"):
            kernel.variable("table")

    def test_arrays_enums_unions_and_bit_fields(self, driver, probe):
        kernel, out, x = probe.select("kinds"), torch.zeros(6).double(), torch.zeros(1)
        value = {
            "tag": 5,
            "mode": "fast",
            "grid": [(1, 2, 3), (4, 5, 6)],
            "either": {"real": 0.5},
            "low": 5,
            "high": -2,
            "pairs": ({...: 0}, (x, Address(64))),
        }
        expected = struct.pack(
            "bh6ifI4P", 5, 7, *range(1, 7), 0.5, 5 | 0x1FE << 3, 0, 0, x.data_ptr(), 64
        )
        for given in (value, expected):
            kernel.launch(given, out, grid=1)
            assert driver.launches[-1].arguments[0] == expected
        for change, words in [
            ({"mode": "quick"}, "'k.mode' .* no 'quick', only .*fast"),
            ({"grid": [(1, 2, 3), (4, 5)]}, r"'k.grid\[\]' .* 3 items, and got 2"),
            ({"either": {"real": 0.5, "whole": 1}}, "one of its members"),
            ({"either": {"half": 1}}, "'half' is not one of"),
            ({"low": 8}, "0 to 7, not 8"),
            ({"high": -257}, "-256 to 255"),
            ({"pairs": ({"too": x, ...: 0}, (x, x))}, "'too' is not one of"),
            ({"pairs": ({...: 1}, (x, x))}, "takes `...: 0`"),
            ({"pairs": b"short"}, "takes 32 bytes, not 5"),
        ]:
            with pytest.raises((TypeError, ValueError, OverflowError), match=words):
                kernel.launch(value | change, out, grid=1)

    def test_only_what_is_written_gets_a_new_version(self, probe):
        out, source, target = torch.zeros(6).double(), torch.zeros(1), torch.zeros(1)
        probe.select("kinds").launch({"pairs": [(source, target)] * 2, ...: 0}, out, grid=1)
        assert [tensor._version for tensor in (out, source, target)] == [1, 0, 1]

    def test_autograd_sees_the_write(self, probe):
        x, weight = torch.zeros(8), torch.ones(8, requires_grad=True)
        loss = (x * weight).sum()
        probe.select("fill", T="float", width=1).launch(x, x, 1.0, 8, grid=1, block=8)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_map_of_a_view(self, driver, probe):
        kernel, memory, out = probe.select("box"), torch.zeros(960).byte(), torch.zeros(32)
        kernel.launch(0, TensorMap(View(memory, "f32", (10, 20), (24, 1)), (4, 8)), 0, out, grid=1)
        assert driver.maps[-1] == (7, memory.data_ptr(), [20, 10], [96], [8, 4], 0)
        kernel.launch(
            0, TensorMap(View(memory, "f32", (10, 20), (24, 1), 16), (4, 8)), 0, out, grid=1
        )
        assert driver.maps[-1][1] == memory.data_ptr() + 16
        for view, words in [
            (View(memory, "f32", (10, 20), (24, 1), 32), "past its tensor's 960 bytes"),
            (View(memory, "f32", (10, 20), (24, 1), 8), "multiple of 16 bytes"),
            (View(memory, "f32", (10, 20), (24, 1), -16), "not negative"),
            (View(memory, "f32", (10, 20), (24, 1), 0.5), "integers"),
            (View(memory, "f32", (11, 20), (24, 1)), "past its tensor's 960 bytes"),
            (View(memory, "f32", (10, 20), (-24, 1)), "not negative"),
            (View(memory, "float", (10, 20), (24, 1)), "not a type"),
            (View(memory, "f32", (10, 20), (24,)), "of one length"),
        ]:
            with pytest.raises(ValueError, match=words):
                kernel.launch(0, TensorMap(view, (4, 8)), 0, out, grid=1)


def test_launch_is_a_method_of_the_class_too(driver):
    kernel, x = open_pack("example").select("add"), torch.zeros(4)
    type(kernel).launch(kernel, x, x, x, 4, grid=3)
    assert [launch.grid for launch in driver.launches] == [(3, 1, 1)]
    assert inspect.signature(type(kernel).launch).parameters
