"""Bound sequences, against the recording driver."""

import pickle

import pytest
import torch

from cubin_loader import BoundSequence, Input, TensorMap, View, open_pack

pytestmark = [pytest.mark.recorded, pytest.mark.usefixtures("driver", "tensors")]

X, OUT, N, GRID = map(Input, range(4))


@pytest.fixture
def kernels():
    pack = open_pack("example")
    return pack.select("add"), pack.select("saxpy", dtype="f32", n=8)


def bound(kernels, constant):
    add, saxpy = kernels
    return BoundSequence(
        add.bind(X, constant, OUT, N, grid=(GRID, 2)), saxpy.bind(X, OUT, 2.5, N, grid=3)
    )


def test_it_launches_what_single_launches_do(driver, tensors, kernels):
    (add, saxpy), constant = kernels, torch.ones(8)
    sequence, tensors.streams[0] = bound(kernels, constant), 0x50
    for n in (8, 4):
        x, out, constant.data = torch.zeros(8), torch.zeros(8), torch.ones(8)
        driver.launches.clear()
        sequence.launch(x, out, n, n // 4)
        assert out._version == 1
        add.launch(x, constant, out, n, grid=(n // 4, 2))
        saxpy.launch(x, out, 2.5, n, grid=3)
        assert driver.launches[:2] == driver.launches[2:]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({2: 7}, "saxpy.*'n' .* a multiple of 4"),
        ({1: torch.zeros(9)[1:]}, "saxpy.*'y' .* multiple of 16"),
        ({3: -1}, "add.*grid takes"),
        ({0: Input(99)}, "takes a CUDA tensor, not Input"),
        ({4: 0}, "takes 4 inputs, and got 5"),
    ],
)
def test_a_bad_input_launches_nothing(driver, kernels, change, words):
    inputs = dict(enumerate([torch.zeros(8), torch.zeros(8), 8, 1])) | change
    with pytest.raises((TypeError, ValueError), match=words):
        bound(kernels, torch.ones(8)).launch(*inputs.values())
    assert (driver.launches, driver.contexts) == ([], [])


def test_constants_are_checked_when_they_are_bound(kernels):
    add, _ = kernels
    for make, words in [
        (lambda: BoundSequence(add.bind(X, X, X, "8", grid=1)), "'n' .* takes an integer"),
        (lambda: BoundSequence(add.bind(X, X, X, 8)), "needs grid="),
        (lambda: BoundSequence(add.bind(X, X, X, 8, grid=1, stream=0)), "no keyword 'stream'"),
        (lambda: BoundSequence(add.bind(X, X, OUT, 8, grid=1), inputs=1), "from 0 to 0"),
        (lambda: BoundSequence(add), "Kernel.bind"),
        (BoundSequence, "1 to 256 launches"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            make()


def test_it_pickles(driver, kernels):
    sequence = BoundSequence(kernels[0].bind(X, X, OUT, 8, grid=1), inputs=3)
    inputs = (torch.zeros(8), torch.zeros(8), None)
    for each in (sequence, pickle.loads(pickle.dumps(sequence))):
        each.launch(*inputs)
    assert driver.launches[0] == driver.launches[1]


@pytest.mark.nvcc
def test_inputs_within_structs_and_maps(driver, probe):
    view = TensorMap(View(X, "f32", (N, 8), (8, 1)), (4, 8))
    outer = {"first": N, "inner": (3, 0.5), "out": OUT, "maybe": Input(3)}
    sequence = BoundSequence(
        probe.select("box").bind(0, view, 0, X, grid=1),
        probe.select("structs").bind(True, outer, grid=1),
        probe.select("increment").bind(counter := torch.zeros(1).int(), grid=1),
    )
    x, out = torch.zeros(64), torch.zeros(5).double()
    sequence.launch(x, out, 6, None, pdl=False)
    sequence.launch(x, out, 7, x)
    assert [extents for _, _, extents, *_ in driver.maps[-2:]] == [[8, 6], [8, 7]]
    assert [launch.pdl for launch in driver.launches] == [False] * 5 + [True]
    probe.select("structs").launch(True, (7, (3, 0.5), out, x), grid=1)
    assert (driver.launches[4], counter._version) == (driver.launches[6], 2)
