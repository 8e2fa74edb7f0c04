"""Launches as data: from `Kernel.bind`, or from the text in a traced graph."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cubin_loader._launcher import Launcher
from cubin_loader.runtime.arguments import Address, Input, TensorMap, View
from cubin_loader.runtime.signature import Writes

LISTS = ("reads", "writes", "integers", "floats")  # that an operator takes beside its text
RECORDS: dict[str, Any] = {"Address": Address, "TensorMap": TensorMap, "View": View}

# Gives the Kernel of an identity. Packs are opened above this layer, so `pack.py` sets it.
find_kernel: Callable[[Any], Any]


class Binding(NamedTuple):
    """What `Kernel.bind` returns."""

    kernel: Launcher
    identity: str  # JSON that names the kernel in any process
    writes: tuple[Writes, ...]
    arguments: tuple[object, ...]
    options: dict[str, object]


def steps_of(bindings: Sequence[Binding]) -> tuple[object, ...]:
    """For `bind_step` in csrc_launcher/sequence.c."""
    return tuple(
        (kernel, arguments, tuple(options), tuple(options.values()), [*positions(options)])
        for kernel, _, _, arguments, options in bindings
    )


def positions(value: Any) -> Iterator[int]:
    """Those of each `Input` within a container."""
    if type(value) is Input:
        yield value.position
        return
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, tuple | list | dict):
            yield from positions(item)


def replay(text: str, sizes: Sequence[int]) -> list[Binding]:
    """The launches in a graph's text. Their inputs are its lists, one after the other."""
    starts = {name: sum(sizes[:index]) for index, name in enumerate(LISTS)}

    def decode(node: Any) -> Any:
        if isinstance(node, dict):
            return {... if key == "..." else key: decode(item) for key, item in node.items()}
        if not isinstance(node, list):
            return node
        tag, *items = node
        if tag in starts:
            return Input(starts[tag] + items[0])
        if tag == "bytes":
            return bytes.fromhex(items[0])
        return tuple(map(decode, items)) if tag == "tuple" else RECORDS[tag](*map(decode, items))

    return [
        find_kernel(identity).bind(*map(decode, arguments), **decode(options))  # noqa: F821
        for identity, arguments, options in json.loads(text)
    ]
