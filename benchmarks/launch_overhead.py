"""Host time of one launch with three tensors and an integer.

Needs a GPU, a C compiler, cuda.core, CuPy and Triton.
"""

import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cupy
import numpy
import torch
import triton
import triton.language as tl
from cuda import core
from cuda.bindings import driver

import cubin_loader

N = 256
CALLS = 100  # few enough that the stream's queue never fills
ROUNDS = 300

BARE_LOOP = """
typedef int (*Launch)(void *, int, int, int, int, int, int, int, void *, void **, void **);
int loop(Launch launch, void *function, void *stream, void *a, void *b, void *out, int n,
         int calls) {
  void *parameters[] = {&a, &b, &out, &n};
  int status = 0;
  while (calls--) status |= launch(function, 1, 1, 1, 256, 1, 1, 0, stream, parameters, 0);
  return status;
}
"""


@triton.jit
def triton_add(a, b, out, n):
    i = tl.arange(0, 256)
    tl.store(out + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)


def ways(folder: Path, stream: torch.cuda.Stream) -> dict[str, Callable[[], None]]:
    """Each makes CALLS launches. All but Triton and torch launch the same cubin."""
    a, b, out = torch.randn(3, N, device="cuda")
    pointers = [tensor.data_ptr() for tensor in (a, b, out)]
    kernel = (pack := cubin_loader.open_pack("example")).select("add")
    (folder / "add.cubin").write_bytes(cubin := kernel.fetch())

    (folder / "loop.c").write_text(BARE_LOOP)
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "loop.c", "-o", "loop.so"], cwd=folder, check=True
    )
    loop = ctypes.CDLL(str(folder / "loop.so")).loop
    symbol = kernel.entry.symbol
    _, function = driver.cuModuleGetFunction(driver.cuModuleLoadData(cubin)[1], symbol.encode())
    addresses = [ctypes.c_void_p(value) for value in (int(function), stream.cuda_stream, *pointers)]
    launch_kernel = ctypes.CDLL("libcuda.so.1").cuLaunchKernel

    def bare() -> None:
        if loop(launch_kernel, *addresses, N, CALLS):
            raise SystemExit("the bare loop's launch failed")

    def ours() -> None:
        for _ in range(CALLS):
            kernel.launch(a, b, out, N, grid=1)

    inputs = map(cubin_loader.Input, range(3))
    five = cubin_loader.BoundSequence(*[kernel.bind(*inputs, N, grid=1)] * 5)

    def sequence() -> None:
        for _ in range(CALLS // 5):
            five.launch(a, b, out)

    def select() -> None:
        for _ in range(CALLS):
            pack.select("saxpy", dtype=torch.float32, n=N)

    (device := core.Device()).set_current()
    core_kernel = core.ObjectCode.from_cubin(cubin).get_kernel(symbol)
    core_stream, config = device.create_stream(stream), core.LaunchConfig(grid=1, block=256)
    count = numpy.int32(N)

    def cuda_core() -> None:
        for _ in range(CALLS):
            core.launch(core_stream, config, core_kernel, *pointers, count)

    cupy_kernel = cupy.RawModule(path=str(folder / "add.cubin")).get_function(symbol)
    arrays = (*map(cupy.from_dlpack, (a, b, out)), count)
    cupy.cuda.ExternalStream(stream.cuda_stream).use()

    def with_cupy() -> None:
        for _ in range(CALLS):
            cupy_kernel((1,), (256,), arrays)

    def with_triton() -> None:
        for _ in range(CALLS):
            triton_add[1,](a, b, out, N)

    def torch_add_out() -> None:
        for _ in range(CALLS):
            torch.add(a, b, out=out)

    def torch_add() -> None:
        for _ in range(CALLS):
            torch.add(a, b)

    return {
        "bare C loop": bare,
        "cubin-loader, checked": ours,
        "a fifth of a sequence": sequence,
        "a repeated select": select,
        "cuda.core, raw pointers": cuda_core,
        "CuPy RawKernel": with_cupy,
        "torch.add(out=)": torch_add_out,
        "torch.add": torch_add,
        "Triton": with_triton,
    }


def main() -> None:
    stream = torch.cuda.Stream()
    with tempfile.TemporaryDirectory() as folder, torch.cuda.stream(stream):
        loops = ways(Path(folder), stream)
        samples: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(ROUNDS):  # in turn, so that drift reaches them all alike
            for name, loop in loops.items():
                stream.synchronize()
                start = time.perf_counter()
                loop()
                samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, took in medians.items():
        bare, add = took / medians["bare C loop"], took / medians["torch.add"]
        print(f"{name:26}{took:7.2f} us {bare:6.2f}x the bare loop {add:6.2f}x torch.add")


if __name__ == "__main__":
    main()
