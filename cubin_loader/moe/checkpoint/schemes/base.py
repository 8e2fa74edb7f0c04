"""What a writer's file answers, and the lists of modules that the writers share."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from cubin_loader.moe import arguments
from cubin_loader.moe.checkpoint.files import CheckpointError, no_kernel
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.fp8_groups import Fp8Groups
from cubin_loader.moe.formats.int4 import Int4
from cubin_loader.moe.formats.mxfp4 import Mxfp4
from cubin_loader.moe.formats.nvfp4 import Nvfp4
from cubin_loader.moe.formats.table import FORMATS

Settings = Mapping[str, Any]
Block = tuple[int | None, int | None]  # the rows and columns that a scale serves; None is all

WHOLE, CHANNELS, BLOCKS = (None, None), (1, None), (FP8_GROUP, FP8_GROUP)
NVFP4, MXFP4 = (1, Nvfp4.group), (1, Mxfp4.group)
MXFP8 = MXFP4
LEFT_OUT = ("exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert")

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)

# By the weights in an element.
_WORDS = {2: (torch.uint8, torch.int8), 4: (torch.int32,), 8: (torch.int32,)}


class Scheme(NamedTuple):
    """How one matrix is stored. Names are endings, and `|` parts those that writers differ on."""

    format: str | None = None
    data: str = "weight"
    scale: str = "weight_scale"
    block: Block = WHOLE
    global_scale: str | None = None
    global_divides: bool = False
    input_scale: str | None = None
    per_element: int = 1  # weights in one element of the data
    transposed: bool = False
    group_index: str | None = None  # if this tensor is there, it must leave the columns in order
    signed_scales: bool = False
    zero_point: str | None = None  # int32, each of which holds those of eight rows
    zeros_less_one: bool = False
    # If an element of the data holds eight rows too: the nibble of each, there and in `zero_point`.
    row_places: tuple[int, ...] | None = None
    fp8_activations: bool = False  # W4A8

    @property
    def element(self) -> tuple[int, int]:
        """The rows and columns in one element of the data."""
        return (self.per_element, 1) if self.row_places else (1, self.per_element)

    @property
    def data_types(self) -> tuple[torch.dtype, ...]:
        if self.format is None:
            return tuple(arguments.FLOATS)
        if self.format == "int4" and self.per_element <= 2:
            return (torch.int8,)
        return _WORDS.get(self.per_element, (FORMATS[self.format].code_type,))

    def __str__(self) -> str:
        if self.format is None:
            return "16-bit"
        rows, columns = self.block
        size = f"groups of {columns}" if rows == 1 else f"blocks of {rows} x {columns}"
        unit = size if columns else "channel" if rows else "tensor"
        traits = ", static" * bool(self.input_scale) + ", with zero points" * bool(self.zero_point)
        traits += ", W4A8" * self.fp8_activations
        return f"{self.format.partition('_')[0].upper()} by {unit}{traits}"


class Writer:
    """One checkpoint's quantization settings. The three constants make its row in the docs."""

    methods: ClassVar[tuple[str, ...]]  # its values of `quant_method`
    loads: ClassVar[str]
    refuses: ClassVar[str]

    def __init__(self, settings: Settings) -> None:
        """`settings` also has the model's `expert_dtype`."""
        self.settings = settings
        self._left_out = Modules(name for key in LEFT_OUT for name in settings.get(key) or ())

    def leaves_out(self, module: str) -> bool:
        return module in self._left_out

    def singles_out(self, module: str) -> bool:
        """Whether a rule names it, where others get a scheme that may have the same tensors."""
        return False

    def scheme(self, module: str) -> Scheme:
        """Of a projection that is not left out."""
        raise NotImplementedError


class Modules:
    """Names, globs and `re:` patterns. A name or glob also covers what lies inside that module.

    It may lack the start of the path, but is never a piece of a word: `gate` is not `gate_proj`.
    """

    def __init__(self, entries: Iterable[str], *, whole_names: bool = False) -> None:
        self._names, self._whole = set[str](), whole_names
        # Each with a piece of text that it needs. A list may have hundreds, and a layer thousands
        # of modules.
        self._patterns: list[tuple[str, re.Pattern[str]]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(("", pattern(entry[3:])))
            elif "*" in entry or "?" in entry:
                tails = "|".join(map(fnmatch.translate, (entry, f"{entry}.*")))
                piece = max(re.split(r"[*?]|\[.*\]", entry), key=len)
                self._patterns.append((piece, pattern(rf"(?:.*\.)?(?:{tails})")))
            else:
                self._names.add(entry.rstrip("."))

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        if self._names and not self._names.isdisjoint([module] if self._whole else runs):
            return True
        return any(piece in module and each.match(module) for piece, each in self._patterns)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise CheckpointError(f"the quantization settings' {text!r} is faulty: {error}") from None


def integers(module: str, bits: object, group: object, zero_point: str | None) -> Scheme:
    """Unsigned, in words of 32 bits. A group of -1 is a whole row."""
    if bits not in (4, 8):
        raise no_kernel(f"{module} has integers of {bits} bits", f"INT{bits} weights")
    if bits == 8 and zero_point:
        raise no_kernel(f"{module} has asymmetric zero points", "INT8 that has them")
    if not isinstance(group, int) or (group != -1 and (group < 1 or group % Int4.group)):
        raise no_kernel(f"{module} has groups of {group}", f"any but multiples of {Int4.group}")
    block = CHANNELS if group == -1 else (1, group)
    if bits == 8:
        return Scheme("int8", block=block, per_element=4)
    name = "int4_zp" if zero_point else "int4"
    return Scheme(name, block=block, per_element=8, zero_point=zero_point)


def with_8_bit_inputs(stored: Scheme) -> Scheme:
    """W4A8, where there are kernels for it. The other weights keep 16-bit activations."""
    fits = stored.format == "int4" and not (stored.block[1] or 0) % FP8_GROUP
    return stored._replace(fp8_activations=fits)


def fp8(module: str, block: Any, input_scale: str | None = None) -> Scheme:
    """FP8 arithmetic has a scale for each 128 of a row. Other blocks take 16-bit inputs."""
    rows, columns = block
    sized = all(isinstance(side, int) and side > 0 for side in block)
    if not sized and block not in (WHOLE, CHANNELS):
        raise CheckpointError(f"the quantization settings give {module} blocks of {list(block)}")
    if not (columns or 0) % FP8_GROUP:
        return Scheme("fp8", block=(rows, columns), input_scale=input_scale)
    if columns % Fp8Groups.group:
        missing = f"FP8 scales that change within {Fp8Groups.group} columns"
        raise no_kernel(f"{module} is FP8 in blocks of {list(block)}", missing)
    return Scheme("fp8_groups", block=(rows, columns))


def packed_fp4(module: str, block: Block) -> Scheme:
    """As compressed-tensors stores it, and AutoRound after it."""
    packed = Scheme("mxfp4", "weight_packed", block=block, per_element=2)
    if block == NVFP4:
        overall = "weight_global_scale"
        return packed._replace(format="nvfp4", global_scale=overall, global_divides=True)
    if block != MXFP4:
        raise no_kernel(f"{module} is FP4 in blocks of {list(block)}", "any but NVFP4 and MXFP4")
    return packed


def by_auto_round(settings: Settings) -> bool:
    """It gives integers' scales a sign, under whichever `quant_method` it writes."""
    return "auto-round" in (settings.get("quant_method"), settings.get("provider"))


def reordered(cause: str) -> CheckpointError:
    return no_kernel(cause, "groups of reordered columns")
