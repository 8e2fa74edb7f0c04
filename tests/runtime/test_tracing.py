"""Launches under torch's tracers: recorded on any machine, and run where there is a GPU."""

import io
import subprocess
import sys

import pytest
import torch
from support.packs import ROOT
from torch.fx.experimental.proxy_tensor import make_fx

from cubin_loader import Address, BoundSequence, Input, TensorMap, open_pack


@pytest.fixture(autouse=True)
def _compile_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


class Program(torch.nn.Module):
    """Gives 8 x, by a launch and then a sequence."""

    def __init__(self, pack):
        super().__init__()
        self.add, saxpy = pack.select("add"), pack.select("saxpy", dtype="f32", width=1)
        x, y, n = map(Input, range(3))
        self.rest = BoundSequence(*(saxpy.bind(x, y, a, n, grid=2) for a in (2.0, 4.0)))

    def forward(self, x):
        out, n = torch.empty_like(x), x.shape[0]
        self.add.launch(x, x, out, n, grid=(n + 255) // 256)
        self.rest.launch(x, out, n)
        return out


def exported(program, x, strict):
    shapes = [{0: torch.export.Dim("n", max=512)}]
    return torch.export.export(program, (x,), dynamic_shapes=shapes, strict=strict)


TRACERS = {
    "compile": lambda program, x: torch.compile(
        program, fullgraph=True, dynamic=True, backend="inductor" if x.is_cuda else "aot_eager"
    ),
    "export": lambda program, x: exported(program, x, False).run_decompositions().module(),
    "strict export": lambda program, x: exported(program, x, True).module(),
    "make_fx": lambda program, x: make_fx(program)(x),
    "symbolic make_fx": lambda program, x: make_fx(program, tracing_mode="symbolic")(x),
    "early make_fx": lambda program, x: make_fx(program, pre_dispatch=True)(x),
}


def seen(launches, x):
    """All but the addresses of tensors that are made on the way."""
    own = x.data_ptr().to_bytes(8, "little")
    return [
        (each.cubin, each.grid, [a for a in each.arguments if a == own], each.arguments[-1])
        for each in launches
    ]


@pytest.mark.recorded
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_launches_what_the_program_does(driver, tensors, tracer):
    program = Program(open_pack("example"))
    traced = TRACERS[tracer](program, torch.zeros(300))
    for n in (300,) if tracer in ("make_fx", "early make_fx") else (300, 40):
        x, runs = torch.zeros(n), []
        for function in (program, traced):
            driver.launches.clear()
            function(x)
            runs.append(seen(driver.launches, x))
        assert runs[0] == runs[1] and len(runs[0]) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_gives_the_programs_result(tracer):
    traced = TRACERS[tracer](Program(open_pack("example")), torch.zeros(300, device="cuda"))
    x = torch.arange(300.0, device="cuda")
    assert torch.equal(traced(x), 8 * x)


@pytest.mark.recorded
def test_a_kernel_can_be_selected_while_compiling(driver, tensors):
    pack = open_pack("example")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def program(x, y):
        kernel = pack.select("saxpy", dtype=x.dtype, device=0, n=x.shape[0])
        other = pack.select("add")
        kernel.launch(x, y, 2.0, x.shape[0], grid=8 // kernel.attributes["width"])
        other.launch(x, x, y, 1, grid=1)

    with torch._dynamo.config.patch(error_on_recompile=False):
        for n in (8, 7):
            program(torch.zeros(n), y := torch.zeros(n))
    assert ([each.grid[0] for each in driver.launches], y._version > 0) == ([2, 1, 8, 1], True)


@pytest.mark.recorded
@pytest.mark.nvcc
def test_every_kind_of_argument_passes_through_a_graph(driver, tensors, probe):
    kinds, box = probe.select("kinds"), probe.select("box")
    grid = bytes(range(24))

    def program(x, y, out):
        pairs = [{"from": x, "to": Address(64)}, (x, y)]
        value = {"mode": "slow", "either": {"real": 0.5}, "grid": grid, ...: 0}
        kinds.launch(value | {"pairs": pairs}, out, grid=(1, 2), shared_bytes=32, pdl=False)
        box.launch(1, TensorMap(y, (4, 8)), 2, y, grid=1)

    inputs = (torch.zeros(1), torch.zeros(4, 8), torch.zeros(6).double())
    graph = make_fx(program, tracing_mode="fake")(*inputs)
    [(_, reads, writes, *_), _] = [n.args for n in graph.graph.nodes if n.op == "call_function"]
    assert [[str(node) for node in nodes] for nodes in (reads, writes)] == [
        ["x_1", "x_1"],
        ["y_1", "out_1"],
    ]
    compiled = torch.compile(program, fullgraph=True, backend="eager")
    for function in (program, graph, compiled):
        function(*inputs)
    assert driver.launches[0] == driver.launches[2] == driver.launches[4]
    assert driver.maps[-1] == driver.maps[-2] == driver.maps[-3]
    grid = grid[::-1]
    with torch._dynamo.config.patch(error_on_recompile=False):
        compiled(*inputs)
    assert grid in driver.launches[-2].arguments[0]


@pytest.mark.recorded
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_a_graph_cannot_hold_is_refused(driver, tensors):
    add = open_pack("example").select("add")
    for program, words in [
        (lambda x: add.launch(x, x, Address(64), 8, grid=1), "would drop it"),
        (lambda x: add.launch(x, x, x, 8, grid=1, stream=7), "no stream="),
        (lambda x: add.launch(x, x, x, object(), grid=1), "not object"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            make_fx(program)(torch.zeros(8))
    with pytest.raises(RuntimeError, match=r"jit\.trace would drop"):
        torch.jit.trace(Program(open_pack("example")), torch.zeros(8))
    assert driver.launches == []


LOAD = f"""
import pathlib, sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.recording_driver import PosingTensors, RecordingDriver
driver, tensors = RecordingDriver(pathlib.Path(sys.argv[1])), PosingTensors()
import cubin_loader.ops
others = [cubin_loader.open_pack("moe") for _ in range(2)]
torch.export.load(sys.argv[2]).module()(torch.zeros(500))
print([launch.grid[0] for launch in driver.launches])
"""


@pytest.mark.recorded
def test_an_exported_graph_loads_in_another_process(driver, tensors, example_copy, tmp_path):
    saved = io.BytesIO()
    torch.export.save(exported(Program(open_pack(example_copy)), torch.zeros(30), False), saved)
    (tmp_path / "program.pt2").write_bytes(saved.getvalue())
    example_copy.unlink()  # so it is found by its name
    command = [sys.executable, "-c", LOAD, tmp_path, tmp_path / "program.pt2"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[2, 2, 2]\n"
