"""Ships CUDA kernels as verified, precompiled cubins, and launches them from Python.

The fused Mixture-of-Experts layer is in `cubin_loader.moe`, which imports torch.
"""

from cubin_loader._launcher import layouts
from cubin_loader.errors import (
    DriverError,
    FetchError,
    NoDriverError,
    NoGpuError,
    SettingsError,
    TrustError,
)
from cubin_loader.pack import Pack, open_pack
from cubin_loader.runtime.arguments import Address, Input, TensorMap, View
from cubin_loader.runtime.devices import gpu_of
from cubin_loader.runtime.kernel import Kernel
from cubin_loader.runtime.sequence import BoundSequence
from kernel_manifest.errors import (
    CubinLoaderError,
    ManifestError,
    NoCubinError,
    NoKernelError,
    OldDriverError,
)
from kernel_manifest.targets import Gpu

__all__ = [
    "Address",
    "BoundSequence",
    "CubinLoaderError",
    "DriverError",
    "FetchError",
    "Gpu",
    "Input",
    "Kernel",
    "ManifestError",
    "NoCubinError",
    "NoDriverError",
    "NoGpuError",
    "NoKernelError",
    "OldDriverError",
    "Pack",
    "SettingsError",
    "TensorMap",
    "TrustError",
    "View",
    "gpu_of",
    "layouts",
    "open_pack",
]
