"""Describes, for the C launcher, arrays that lack DLPack's exchange table, such as CuPy's."""

import ctypes
from typing import Any

from cubin_loader.runtime import driver
from kernel_manifest.parameters import ELEMENTS

_DL_CPU, _DL_CUDA = 1, 2
_DEFAULT_STREAM = 1  # DLPack's number for it, since it finds 0 ambiguous

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def describe(array: Any, stream: int) -> tuple[int, object] | None:
    """The address of a DLTensor, and what owns it. None if this is no array.

    Told of the stream, the array's library makes it wait for the work that fills the array.
    """
    if hasattr(array, "__dlpack__"):
        on_cpu = array.__dlpack_device__()[0] == _DL_CPU
        capsule = array.__dlpack__(stream=None if on_cpu else stream or _DEFAULT_STREAM)
        return _capsule_pointer(capsule, b"dltensor"), capsule
    if not hasattr(array, "__cuda_array_interface__"):
        return None
    tensor = _from_interface(array.__cuda_array_interface__)
    return ctypes.addressof(tensor), tensor


def _from_interface(interface: dict[str, Any]) -> _DLTensor:
    order, kind, size = (
        interface["typestr"][0],
        interface["typestr"][1],
        int(interface["typestr"][2:]),
    )
    element = ELEMENTS.get("bool" if kind == "b" else f"{kind}{8 * size}")
    shape, strides, address = interface["shape"], interface.get("strides"), interface["data"][0]
    if element is None or order == ">":
        raise ValueError(f"its type, {interface['typestr']}, is not one that kernels take")
    if interface.get("mask") is not None or any(stride % size for stride in strides or ()):
        raise ValueError("it has a mask, or strides that cut its elements")
    key = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    device = (
        driver.call("cuPointerGetAttribute", key, address) if address else driver.current_device()
    )
    extents = ctypes.c_int64 * len(shape)
    steps = extents(*(stride // size for stride in strides)) if strides else None
    return _DLTensor(address, _DL_CUDA, device, len(shape), *element, 1, extents(*shape), steps, 0)
