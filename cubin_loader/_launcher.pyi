from collections.abc import Sequence
from typing import Any

_Dim3 = tuple[int, int, int]
_Extents = int | Sequence[int]

class Launcher:
    def __init__(
        self,
        name: str,
        signature: tuple[Any, ...],
        block: _Dim3,
        cluster: _Dim3,
        shared_bytes: int,
        pdl: bool,
        cooperative: bool,
        exact_block: bool,
        exact_cluster: bool,
        /,
    ) -> None: ...
    def launch_untraced(
        self,
        *arguments: object,
        grid: _Extents,
        block: _Extents | None = None,
        shared_bytes: int | None = None,
        cluster: _Extents | None = None,
        cooperative: bool | None = None,
        stream: object = None,
        pdl: bool | None = None,
    ) -> None: ...
    launch = launch_untraced

class Steps:
    def __init__(self, name: str, steps: tuple[Any, ...], inputs: int, /) -> None: ...
    def launch_untraced(
        self, *inputs: object, stream: object = None, pdl: bool | None = None
    ) -> None: ...
    launch = launch_untraced

class LaunchProperty(property): ...

def learn(input: type, address: type, view: type, elements: dict[str, Any], /) -> None: ...
def layouts(*tensors: object) -> bytes | None: ...
