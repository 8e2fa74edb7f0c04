"""The arguments of a launch that are neither tensors nor numbers."""

from typing import NamedTuple

from cubin_loader._launcher import learn
from kernel_manifest.parameters import ELEMENTS


class Input(NamedTuple):
    """In `Kernel.bind`, stands for the input at this position of `BoundSequence.launch`."""

    position: int


class Address(NamedTuple):
    """A raw address for a pointer parameter. Only its alignment can be checked."""

    value: int


class View(NamedTuple):
    """For a `TensorMap`: a tensor's memory, from `offset` bytes in, as elements such as "bf16".

    Strides count elements. It is checked to lie within the tensor, and costs less than torch's.
    """

    tensor: object
    element: str
    shape: tuple[int | Input, ...]
    strides: tuple[int | Input, ...]
    offset: int | Input = 0


class TensorMap(NamedTuple):
    """The argument for a `tensor_map` parameter: TMA's view of a tensor.

    `box` has one side for each axis, in the tensor's own order. `swizzle` is 0, 32, 64 or 128
    bytes. Reads outside the tensor give zeros.
    """

    tensor: object
    box: tuple[int, ...]
    swizzle: int = 0


learn(Input, Address, View, ELEMENTS)
