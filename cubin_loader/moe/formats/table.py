"""Every quantized format. 16-bit weights are plain tensors, and need none."""

from cubin_loader.moe.formats.base import Format
from cubin_loader.moe.formats.fp8 import Fp8
from cubin_loader.moe.formats.fp8_groups import Fp8Groups
from cubin_loader.moe.formats.int4 import Int4
from cubin_loader.moe.formats.int4_zp import Int4Zp
from cubin_loader.moe.formats.int8 import Int8
from cubin_loader.moe.formats.mxfp4 import Mxfp4
from cubin_loader.moe.formats.nvfp4 import Nvfp4

_KINDS = (Fp8, Nvfp4, Mxfp4, Int4, Int4Zp, Int8, Fp8Groups)
FORMATS: dict[str, Format] = {each.name: each() for each in _KINDS}
DENSE = Format()
SCHEMES = {scheme: each for each in FORMATS.values() for scheme in each.schemes}


def format_named(name: str) -> Format:
    return DENSE if name == DENSE.name else FORMATS[name]
