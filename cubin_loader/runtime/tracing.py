"""Tells torch's tracers of launches, as the text that `binding.replay` reads.

The text has the kernels and all that is constant. Tensors and numbers travel beside it. This module
must stay traceable by torch.compile.
"""

import json
from collections.abc import Sequence
from typing import Any

from cubin_loader._launcher import LaunchProperty
from cubin_loader.runtime import binding
from cubin_loader.runtime.arguments import Address, Input
from cubin_loader.runtime.binding import LISTS, RECORDS
from cubin_loader.runtime.signature import Writes


class TracedLaunch(LaunchProperty):
    """See `get_launch` in csrc_launcher/module.c. This class adds the __dict__ that it needs."""

    def __call__(self, instance: object, /, *arguments: object, **options: object) -> None:
        """So that it is a method on the class too, as in `Kernel.launch(kernel, ...)`."""
        self.__get__(instance)(*arguments, **options)


class TracedKernel:
    """What `Pack.select` gives inside torch.compile, which can take only plain values from it."""

    def __init__(
        self, name: str, identity: str, writes: tuple[Writes, ...], attributes: dict[str, Any]
    ) -> None:
        self.name, self.attributes, self._identity, self._writes = (
            name,
            attributes,
            identity,
            writes,
        )

    def launch(self, *arguments: object, stream: object = None, **options: object) -> None:
        record([(None, self._identity, self._writes, arguments, options)], (), stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(binding.find_kernel(json.loads(vars(self)["_identity"])), name)


def record(bindings: Sequence[tuple[Any, ...]], inputs: Sequence[object], stream: object) -> None:
    """Makes the launch of each `Binding` through the torch operator."""
    from cubin_loader.runtime.operator import launch

    if stream is not None:
        raise ValueError("a traced launch takes no stream=; call it under torch.cuda.stream")
    lists: dict[str, list[Any]] = {name: [] for name in LISTS}
    launches = []
    for _, identity, writes, arguments, options in bindings:
        if len(arguments) > len(writes):
            raise TypeError(f"the kernel takes {len(writes)} arguments, and got {len(arguments)}")
        parts = [_encode(value, writes[i], inputs, lists) for i, value in enumerate(arguments)]
        keywords = _encode(options, False, inputs, lists)
        launches.append(f"[{identity}, [{', '.join(parts)}], {keywords}]")
    if not lists["writes"]:
        raise ValueError(
            "this launch writes no tensor, so a traced graph would drop it. Pass its output as a "
            "torch tensor, for a pointer that is not const"
        )
    launch(f"[{', '.join(launches)}]", *lists.values())


def _encode(value: Any, writes: Writes, inputs: Sequence[object], lists: dict[str, Any]) -> str:
    import torch

    if type(value) is Input:
        value = inputs[value.position]
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, torch.Tensor):
        return _listed(value, "writes" if writes is True else "reads", lists)
    if isinstance(value, torch.SymInt) or (isinstance(value, int) and value < 1 << 63):
        return _listed(value, "integers", lists)
    if isinstance(value, float | torch.SymFloat):
        return _listed(value, "floats", lists)
    if isinstance(value, int):
        return f"{value}"
    if type(value) is Address:
        return f'["Address", {value.value}]'
    if isinstance(value, bytes):
        return f'["bytes", "{_hex(value)}"]'
    if isinstance(value, str) and value.isidentifier():
        return f'"{value}"'
    if isinstance(value, dict):
        pairs = [
            f'"...": {item}'
            if key is ...
            else f'"{key}": '
            + _encode(item, isinstance(writes, dict) and writes.get(key, False), inputs, lists)
            for key, item in value.items()
        ]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, tuple | list):
        name = type(value).__name__
        parts = [_encode(item, _part(writes, i), inputs, lists) for i, item in enumerate(value)]
        return "[" + ", ".join([f'"{name if name in RECORDS else "tuple"}"', *parts]) + "]"
    raise TypeError(f"a traced launch takes torch tensors and numbers, not {type(value).__name__}")


def _hex(data: bytes) -> str:
    return data.hex()


# torch.compile cannot trace that. This is assume_constant_result, which would import torch.
_hex._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _part(writes: Writes, index: int) -> Writes:
    if isinstance(writes, dict):
        return index < len(writes) and list(writes.values())[index]
    return writes[0] if isinstance(writes, tuple) else writes


def _listed(value: object, name: str, lists: dict[str, list[object]]) -> str:
    lists[name].append(value)
    return f'["{name}", {len(lists[name]) - 1}]'
