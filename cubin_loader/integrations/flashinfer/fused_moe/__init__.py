"""`flashinfer.fused_moe`."""

from cubin_loader.integrations.flashinfer.fused_moe.core import *  # noqa: F403
from cubin_loader.integrations.flashinfer.fused_moe.core import __all__ as __all__
