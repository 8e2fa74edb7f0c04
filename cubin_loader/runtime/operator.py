"""Torch operators, through which traced graphs reach kernels."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from cubin_loader._launcher import Steps
from cubin_loader.runtime.binding import replay, steps_of

Implementation = Callable[[str, list[Tensor], list[Tensor], list[int], list[float]], None]

_SCHEMA = "(str text, Tensor[] reads, Tensor(a!)[] writes, SymInt[] integers, float[] floats) -> ()"

# It stays for the life of the process, as its operators must.
_library = torch.library.Library("cubin_loader", "FRAGMENT")  # type: ignore[no-untyped-call]


def define(name: str, implementation: Implementation) -> Implementation:
    """Makes the operator `cubin_loader::NAME`, and gives a function that calls it.

    Both take (text, reads, writes, integers, floats); the text must mean the same in any process.
    The operator only writes to tensors that were made beforehand. So its fake has no shapes that
    could drift from the real ones.
    """
    _library.define(name + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _library.impl(name, implementation, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"cubin_loader::{name}", lambda *_: None, lib=_library)
    operator = getattr(torch.ops.cubin_loader, name).default

    def call(*arguments: object) -> None:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(
                "torch.jit.trace would drop this launch; use torch.export or torch.compile"
            )
        operator(*arguments)

    return call


@lru_cache(4096)  # a sequence holds no tensor, since all are inputs
def _sequence(text: str, *sizes: int) -> Steps:
    return Steps("the traced launch", steps_of(replay(text, sizes)), sum(sizes))


def _launch(
    text: str, reads: list[Tensor], writes: list[Tensor], integers: list[int], floats: list[float]
) -> None:
    sequence = _sequence(text, len(reads), len(writes), len(integers), len(floats))
    sequence.launch_untraced(*reads, *writes, *integers, *floats)


launch = define("launch", _launch)
