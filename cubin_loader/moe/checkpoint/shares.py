"""How experts and their channels are cut for a rank, in every format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubin_loader.moe import arguments
from cubin_loader.moe.arguments import ceil_div
from cubin_loader.moe.checkpoint.schemes.base import Scheme
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.groups import Groups
from cubin_loader.moe.formats.table import DENSE, FORMATS


class Share(NamedTuple):
    """Zeros follow the channels, up to a width that is the same on every rank."""

    channels: range
    width: int


@dataclass(frozen=True)
class Rank:
    ep_rank: int = 0
    ep_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1

    def experts(self, count: int) -> range:
        arguments.check_count("ep_size", self.ep_size, 1, count)
        arguments.check_count("ep_rank", self.ep_rank, 0, self.ep_size - 1)
        return range(*(count * rank // self.ep_size for rank in (self.ep_rank, self.ep_rank + 1)))

    def share(self, channels: int, schemes: Sequence[Scheme]) -> Share:
        """No weight changes: a cut falls where the kernels can start a scale. It may be empty."""
        arguments.check_count("tp_size", self.tp_size, 1, arguments.MAX_WIDTH)
        arguments.check_count("tp_rank", self.tp_rank, 0, self.tp_size - 1)
        least = math.lcm(*map(size_step, schemes))

        def width(step: int) -> int:
            room = ceil_div(ceil_div(channels, step), self.tp_size) * step
            return min(room, ceil_div(channels, least) * least)

        # A cut within a stored group repeats scales, so it is made only to save padding.
        finest = math.lcm(*map(_finest_cut, schemes))
        step = min(math.lcm(finest, *(s.block[1] or 1 for s in schemes)), finest, key=width)
        start, stop = (
            min(channels, ceil_div(ceil_div(channels, step) * rank, self.tp_size) * step)
            for rank in (self.tp_rank, self.tp_rank + 1)
        )
        return Share(range(start, stop), width(step))


def size_step(scheme: Scheme) -> int:
    """What a matrix's k is a multiple of."""
    kind = FORMATS[scheme.format] if scheme.format else DENSE
    return kind.group if isinstance(kind, Groups) else kind.size_step


def _finest_cut(scheme: Scheme) -> int:
    whole_groups = scheme.fp8_activations or (scheme.format == "fp8" and scheme.block[1])
    return FP8_GROUP if whole_groups else size_step(scheme)
