"""A libcuda.so.1 that records what the real loader and launcher ask of it.

The library is a stub that hands every lookup to the Python functions below. CPU tensors pose as
CUDA ones through a patched DLPack exchange table.
"""

import ctypes
import itertools
import math
import subprocess
import threading
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

from kernel_manifest.cubin import read_cubin
from kernel_manifest.targets import Gpu, parse_target

STUB = """
int (*lookup)(const char *, void **, int);
int cuGetProcAddress_v2(const char *name, void **out, int version, long flags, int *status) {
  if (status) *status = 0;
  return lookup(name, out, version);
}
"""
INVALID_IMAGE = 200
INVALID_VALUE, NO_DEVICE, INVALID_CONTEXT, NO_BINARY, NOT_FOUND = 1, 100, 201, 209, 500
COOPERATIVE, CLUSTER, PDL = 2, 4, 6
MAX_THREADS, STATIC_SHARED, MAX_DYNAMIC_SHARED, CARVEOUT, LARGE_CLUSTERS = 0, 1, 8, 9, 14
CONTEXT_BASE, GREEN_BASE = 0x1000, 0x2000  # plus the device
SMS, THREADS_PER_SM = 132, 2048


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("count", c_uint),
    )


@dataclass
class Launch:
    symbol: str
    cubin: bytes = field(repr=False)
    device: int
    grid: tuple
    block: tuple
    shared: int
    stream: int
    cluster: tuple | None
    pdl: bool
    cooperative: bool
    context: int
    arguments: list  # each parameter's bytes, at the sizes that the cubin itself states


def exported(*argtypes):
    def mark(function):
        function.prototype = ctypes.CFUNCTYPE(c_int, *argtypes)
        return function

    return mark


class RecordingDriver:
    def __init__(self, folder, gpus=("9.0",), version=13000):
        self.gpus, self.version = [Gpu(capability) for capability in gpus], version
        self.launches, self.maps, self.images, self.functions = [], [], [], []
        self.carveouts = {}
        self.fail_launch_with = self.fail_init_with = 0
        self.most_blocks_per_sm = 32
        self.stream_contexts, self.pinned = {}, set()
        self._thread = threading.local()
        self._callbacks = {}
        (folder / "stub.c").write_text(STUB)
        library = folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["cc", *flags, folder / "stub.c", "-o", library], check=True)
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        c_void_p.in_dll(self._library, "lookup").value = self._address("lookup")

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._thread).setdefault("stack", [])

    def _address(self, name):
        if not hasattr(getattr(self, name, None), "prototype"):
            return None
        function = getattr(self, name)
        callback = self._callbacks.setdefault(
            name, function.prototype(lambda *a: function(*a) or 0)
        )
        return ctypes.cast(callback, c_void_p).value

    @exported(c_char_p, POINTER(c_void_p), c_int)
    def lookup(self, name, out, version):
        """Every function here is in CUDA 12.0's cudaTypedefs.h. Add no other without a version."""
        known = version <= max(self.version, 12000)  # an older driver must get to say that it is
        out[0] = self._address(name.decode()) if known else None

    @exported(c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int))
    def cuGetProcAddress(self, name, out, version, flags, status):
        if status:
            status[0] = 0
        self.lookup(name, out, version)

    @exported(c_uint)
    def cuInit(self, flags):
        return self.fail_init_with if self.gpus else NO_DEVICE

    @exported(POINTER(c_int))
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @exported(POINTER(c_int))
    def cuDeviceGetCount(self, out):
        out[0] = len(self.gpus)

    @exported(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"Recorded GPU\0", 13)

    @exported(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, out, key, device):
        gpu = self.gpus[device]
        out[0] = {
            75: gpu.capability.major,
            76: gpu.capability.minor,
            97: gpu.shared_bytes,
            16: SMS,
            13: 1_980_000,  # the clock, and the memory's clock, width and L2, as in an H100
            36: 2_619_000,
            37: 5120,
            38: 50 << 20,
        }[key]

    @exported(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = CONTEXT_BASE + device

    @exported(POINTER(c_void_p))
    def cuCtxGetCurrent(self, out):
        out[0] = self.contexts[-1] if self.contexts else None

    @exported(POINTER(c_int))
    def cuCtxGetDevice(self, out):
        if not self.contexts:
            return INVALID_CONTEXT
        out[0] = self.contexts[-1] % CONTEXT_BASE
        return 0

    @exported(c_void_p)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    @exported(POINTER(c_void_p))
    def cuCtxPopCurrent(self, out):
        out[0] = self.contexts.pop()

    @exported(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, code, out):
        out[0] = b"CUDA_ERROR_RECORDED"

    @exported(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, code, out):
        out[0] = b"the test driver refused"

    @exported(POINTER(c_void_p), c_void_p)
    def cuLibraryLoadData(self, out, image):
        def number(offset, size):
            return int.from_bytes(ctypes.string_at(image + offset, size), "little")

        # An ELF file ends with its table of segments or of sections.
        ends = [
            number(at, 8) + number(size, 2) * number(size + 2, 2)
            for at, size in ((32, 54), (40, 58))
        ]
        data = ctypes.string_at(image, max(ends))
        if self.version < 13000 and (read_cubin(data).toolkit or "12") >= "13":
            return INVALID_IMAGE
        self.images.append(data)
        out[0] = len(self.images)
        return 0

    @exported(POINTER(c_void_p), c_void_p, c_char_p)
    def cuLibraryGetKernel(self, out, library, symbol):
        image = self.images[library - 1]
        facts, device = read_cubin(image), self.contexts[-1] % CONTEXT_BASE
        if not parse_target(facts.target).runs_on(self.gpus[device].capability):
            return NO_BINARY
        if symbol.decode() not in facts.kernels:
            return NOT_FOUND
        kernel = facts.kernels[symbol.decode()]
        dynamic = 48 * 1024 - kernel.static_shared_bytes
        self.functions.append([symbol.decode(), image, kernel, device, dynamic])
        out[0] = len(self.functions)
        return 0

    @exported(POINTER(c_void_p), c_void_p)
    def cuKernelGetFunction(self, out, kernel):
        out[0] = kernel

    @exported(POINTER(c_int), c_int, c_uint64)
    def cuPointerGetAttribute(self, out, key, address):
        out[0] = 0  # its device

    @exported(c_uint, POINTER(c_int), POINTER(POINTER(c_uint64)), c_uint64)
    def cuPointerGetAttributes(self, count, keys, out, address):
        out[0][0] = address if address in self.pinned else 0

    @exported(c_void_p, POINTER(c_void_p))
    def cuStreamGetCtx(self, stream, out):
        out[0] = self.stream_contexts.get(stream, self.contexts[-1])

    @exported(POINTER(c_uint64), POINTER(c_uint64), c_void_p, c_char_p)
    def cuLibraryGetGlobal(self, address, size, library, name):
        if b"\0%s\0" % name not in self.images[library - 1]:
            return NOT_FOUND
        address[0], size[0] = 0xD000, 16
        return 0

    @exported(POINTER(c_int), c_void_p, c_int, c_uint64)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared):
        room = self.gpus[self.contexts[-1] % CONTEXT_BASE].shared_bytes + 1024
        out[0] = min(self.most_blocks_per_sm, THREADS_PER_SM // threads, room // (shared + 1024))

    @exported(POINTER(c_int), c_void_p, POINTER(Config))
    def cuOccupancyMaxActiveClusters(self, out, function, config):
        block, shared, cluster = config[0].block, config[0].shared, config[0].attributes[0].value
        self.cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, math.prod(block), shared)
        out[0] = out[0] * SMS // math.prod(cluster[:3])

    @exported(POINTER(c_int), c_int, c_void_p, c_int)
    def cuKernelGetAttribute(self, out, key, handle, device):
        kernel = self.functions[handle - 1][2]
        threads = math.prod(kernel.max_block or [1024])
        out[0] = {MAX_THREADS: threads, STATIC_SHARED: kernel.static_shared_bytes}[key]

    @exported(c_int, c_int, c_void_p, c_int)
    def cuKernelSetAttribute(self, key, value, handle, device):
        _, _, kernel, _, _ = record = self.functions[handle - 1]
        if key == CARVEOUT:
            self.carveouts[handle] = value
        if key == MAX_DYNAMIC_SHARED:
            record[4] = value
            return (
                value + kernel.static_shared_bytes > self.gpus[device].shared_bytes
            ) * INVALID_VALUE
        return (key == LARGE_CLUSTERS and self.version == 12000) * INVALID_VALUE

    @exported(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, key, value):
        return (key != LARGE_CLUSTERS) * INVALID_VALUE

    @exported(
        c_void_p,
        c_int,
        c_uint,
        c_void_p,
        *[POINTER(c_uint64)] * 2,
        *[POINTER(c_uint)] * 2,
        c_int,
        c_int,
    )
    def cuTensorMapEncodeTiled(
        self, out, kind, rank, base, extents, strides, box, steps, _, swizzle
    ):
        if out % 64 or not self.contexts:
            return INVALID_VALUE
        self.maps.append((kind, base, extents[:rank], strides[: rank - 1], box[:rank], swizzle))
        ctypes.memmove(out, len(self.maps).to_bytes(128, "little"), 128)
        return 0

    @exported(POINTER(Config), c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, config, function, parameters, extra):
        symbol, image, kernel, device, dynamic = self.functions[function - 1]
        config = config[0]
        context = self.stream_contexts.get(config.stream) or (self.contexts or [0])[-1]
        if not context or context % CONTEXT_BASE != device:
            return INVALID_CONTEXT
        options = {a.id: tuple(a.value[:3]) for a in config.attributes[: config.count]}
        if (
            self.fail_launch_with
            or (PDL in options and self.version < 12030)  # as if every stream were being captured
            or config.shared > dynamic
            or math.prod(config.block) > math.prod(kernel.max_block or [1024])
            or (COOPERATIVE in options and math.prod(config.grid) > 32 * SMS)
        ):
            return self.fail_launch_with or INVALID_VALUE
        sizes = zip(itertools.count(), kernel.parameter_sizes)
        arguments = [ctypes.string_at(parameters[i], size) for i, size in sizes]
        shape = (tuple(config.grid), tuple(config.block), config.shared, config.stream or 0)
        chosen = (options.get(CLUSTER), PDL in options, COOPERATIVE in options)
        self.launches.append(Launch(symbol, image, device, *shape, *chosen, context, arguments))
        return 0


class PosingTensors:
    """Makes every torch tensor report cuda:0, or what `place` gave it, to the C launcher."""

    def __init__(self):
        import torch

        self.places, self.streams, self._kept = {}, {}, None
        api = ctypes.pythonapi
        get = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", api))
        capsule = torch.Tensor.__dlpack_c_exchange_api__
        real = (c_void_p * 7).from_address(get(capsule, b"dlpack_exchange_api"))
        describe_type = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, POINTER(c_int))
        real_describe = describe_type(real[5])

        def describe(tensor, out):
            try:
                real_describe(tensor, out)
            except (RuntimeError, BufferError):
                return -1
            if self._kept is not None:
                self._kept.append(tensor)
            out[2], out[3] = self.places.get(tensor.data_ptr(), (2, 0))
            return 0

        def current_stream(kind, device, out):
            out[0] = self.streams.get(device)
            return 0

        stream_type = ctypes.PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
        self._callbacks = (describe_type(describe), stream_type(current_stream))
        # In place, since the launcher may have looked the table up already.
        real[5:] = [ctypes.cast(callback, c_void_p).value for callback in self._callbacks]

    @contextmanager
    def keeping(self):
        """No tensor that the launcher reads is freed meanwhile, so no address serves twice."""
        self._kept = []
        yield
        self._kept = None

    def place(self, tensor, device):
        self.places[tensor.data_ptr()] = (1, 0) if device == "cpu" else (2, device)
        return tensor
