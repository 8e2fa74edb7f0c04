import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from cubin_loader import Address, BoundSequence, DriverError, Input, TensorMap, moe, open_pack
from cubin_loader.moe.testing.samples import random_experts

pytestmark = pytest.mark.gpu


def zeros(count, dtype=torch.float32):
    return torch.zeros(count, dtype=dtype, device="cuda")


def test_the_current_stream_in_another_thread():
    kernel = open_pack("example").select("saxpy", dtype="f32", n=1024)
    x, y = zeros(1024), zeros(1024)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # on any other stream, the launch would overtake the fill
            x.fill_(3)
            kernel.launch(x, y, 2.0, 1024, grid=1)
            kernel.launch(x, y, 1.0, 1024, grid=1, stream=stream)
        stream.synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert y.tolist() == [9.0] * 1024


def test_a_thread_that_never_touched_cuda():
    kernel, x, out = open_pack("example").select("add"), zeros(8) + 1, zeros(8)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: kernel.launch(x, x, out, 8, grid=1)).result()
    assert out.tolist() == [2.0] * 8


def test_first_use_during_graph_capture():
    kernel = open_pack("example").select("saxpy", dtype="bf16", n=7)
    x, y = zeros(7, torch.bfloat16) + 1, zeros(7, torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel.launch(x, y, 2.0, 7, grid=1)
    assert y.tolist() == [0.0] * 7
    graph.replay()
    graph.replay()
    assert y.tolist() == [4.0] * 7


def test_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match=r"'b' .* on the CPU"):
        open_pack("example").select("add").launch(zeros(8), torch.zeros(8), zeros(8), 8, grid=1)


def test_pinned_memory_a_raw_address_and_a_generic_stream():
    kernel, x, host = open_pack("example").select("add"), zeros(8) + 1, torch.ones(16).pin_memory()
    torch.cuda.synchronize()
    stream = torch.Stream("cuda")
    kernel.launch(host[:8], Address(x.data_ptr()), host[8:], 8, grid=1, stream=stream)
    stream.synchronize()
    assert host.tolist() == [1.0] * 8 + [2.0] * 8


def test_jax_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    numpy = pytest.importorskip("jax.numpy")
    kernel, y = open_pack("example").select("saxpy", dtype="bf16", n=64), zeros(64, torch.bfloat16)
    for stream in (0, torch.cuda.Stream()):
        torch.cuda.synchronize()
        kernel.launch(numpy.arange(64, dtype="bfloat16") * 2, y, 0.5, 64, grid=1, stream=stream)
    torch.cuda.synchronize()
    assert y.tolist() == list(range(0, 128, 2))


@pytest.mark.parametrize("way", ["current", "stream"])
@pytest.mark.parametrize("step", ["launch", "sequence", "layer"])
def test_a_green_contexts_work_stays_in_order(way, step):
    from torch.cuda.green_contexts import GreenContext

    add, experts = open_pack("example").select("add"), random_experts(8, 256, 128)
    logits, green = torch.randn(64, 8, device="cuda"), GreenContext.create(num_sms=32, device_id=0)
    sequence = BoundSequence(add.bind(Input(0), Input(0), Input(1), 64 * 256, grid=64))
    run = {
        "launch": lambda x, out: add.launch(x, x, out, 64 * 256, grid=64),
        "sequence": sequence.launch,
        "layer": lambda x, out: moe.fused_moe(x, logits, experts, moe.Routing.softmax(2), out=out),
    }[step]
    given = torch.randn(64, 256, device="cuda").to(torch.bfloat16 if step == "layer" else None)
    x, wanted, out = (torch.zeros_like(given) for _ in range(3))
    run(given, wanted)
    torch.cuda.synchronize()
    with ExitStack() as stack:
        if way == "current":
            green.set_context()
            stack.callback(green.pop_context)
        else:
            stack.enter_context(torch.cuda.stream(green.Stream()))
        torch.cuda._sleep(50_000_000)
        x.copy_(given)
        run(x, out)
        got = out.clone()
        torch.cuda.current_stream().synchronize()
    assert torch.equal(got, wanted)


def test_the_raw_handle_is_the_drivers():
    from cuda.bindings import driver

    kernel = open_pack("example").select("add")
    assert driver.cuKernelGetName(kernel.handle())[1].decode() == kernel.entry.symbol


def test_the_demo(run):
    result = run("demo", "--json")
    assert (result.code, json.loads(result.out)["launched"]) == (0, True)


@pytest.mark.hopper
@pytest.mark.nvcc
class TestProbe:
    def test_scalars(self, probe):
        out = zeros(10, torch.float64)
        values = [-128, 65535, -(2**31), -(2**62), 2**63, 1.5, -2.0, 0.25, 0.1, True]
        probe.select("scalars").launch(out, *values, grid=1)
        assert out.tolist() == values

    def test_structs(self, probe):
        out = zeros(5, torch.float64)
        probe.select("structs").launch(True, (-2, (3, 0.5), out, zeros(1) + 8), grid=1)
        assert out.tolist() == [1, -2, 3, 0.5, 8]

    @pytest.mark.parametrize("kib", [48, 200])
    def test_large_shared_memory(self, probe, kib):
        out = zeros(1, torch.int32)
        probe.select("roomy", name=f"roomy_{kib}k_sm90").launch(out, kib * 1024, grid=1)
        assert out.item() == 12

    def test_clusters(self, probe):
        probe.select("clustered").launch(ranks := zeros(6, torch.int32), grid=6)
        assert ranks.tolist() == [0, 1] * 3

    def test_tensor_maps(self, probe):
        matrix, out = torch.randn(10, 24, device="cuda")[:, :20], zeros(32)
        probe.select("box").launch(8, TensorMap(matrix, (4, 8)), 16, out, grid=1)
        assert torch.equal(out.view(4, 8), torch.nn.functional.pad(matrix[8:, 16:], (0, 4, 0, 2)))

    def test_a_chain_of_dependent_launches(self, probe):
        kernel, counter = probe.select("increment"), zeros(1, torch.int32)
        for _ in range(500):
            kernel.launch(counter, grid=1)
        assert counter.item() == 500

    def test_arrays_enums_unions_and_bit_fields(self, probe):
        out, to = zeros(6, torch.float64), zeros(1)
        value = {"tag": 5, "mode": "off", "grid": [(1, 2, 3), (4, 5, 6)], "either": {"real": 0.5}}
        value |= {"low": 5, "high": -200, "pairs": [{...: 0}, (zeros(1) + 9, to)]}
        probe.select("kinds").launch(value, out, grid=1)
        assert (out.tolist(), to.item()) == ([5, -1, 6, 0.5, 5, -200], 9)

    def test_the_shape_of_one_launch(self, probe):
        kernel, out = probe.select("geometry"), zeros(4, torch.uint32)
        kernel.launch(out, grid=16, block=(8, 4), shared_bytes=100_000, cluster=16)
        assert out.tolist() == [8, 4, 100_000, 16]
        for options, words in (
            ({"block": 512}, "at most 256"),
            ({"shared_bytes": 1 << 18}, "232448"),
        ):
            with pytest.raises(DriverError, match=words):
                kernel.launch(out, grid=1, **options)

    def test_occupancy_is_what_a_cooperative_launch_can_have(self, probe):
        kernel, counts = probe.select("together"), torch.tensor([0, 1 << 30], device="cuda").int()
        per_sm, most = kernel.occupancy(shared_bytes=50_000)
        kernel.launch(counts, grid=most, shared_bytes=50_000)
        assert (per_sm, counts.tolist()) == (4, [32 * most] * 2)
        with pytest.raises(DriverError, match=f"can have {most} blocks"):
            kernel.launch(counts, grid=most + 1, shared_bytes=50_000)
        clustered = probe.select("geometry").occupancy(shared_bytes=50_000, cluster=4).blocks
        assert most / 2 < clustered <= most and clustered % 4 == 0

    def test_variables(self, probe):
        kernel = probe.select("variables")
        table, total = (
            torch.as_tensor(kernel.variable(name), device="cuda").view(torch.int32)
            for name in ("probe::table", "total")
        )
        table[0] = 10
        total.fill_(1)
        kernel.launch(grid=1)
        assert total.tolist() == [11, 3, 4, 5]
