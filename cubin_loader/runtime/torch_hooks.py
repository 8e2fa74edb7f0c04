"""What the C launcher calls in torch. It imports this once torch is in use."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch


class Hooks(NamedTuple):
    """What lies behind torch's public functions, whose Python would cost a tenth of a launch."""

    tensor_type: type
    mode_globals: dict[str, Any]
    mode_flag: str  # is_in_torch_dispatch_mode, which make_fx, export and fake tensors set
    is_jit_tracing: Callable[[], bool]
    bump_versions: Callable[[Iterable[torch.Tensor]], None]
    is_neg: Callable[[torch.Tensor], bool]


HOOKS = Hooks(
    torch.Tensor,
    vars(_python_dispatch),
    "_is_in_torch_dispatch_mode",
    torch._C._is_tracing,
    torch._C._increment_version,
    torch.Tensor.is_neg,
)
