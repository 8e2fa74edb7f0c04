"""The MoE layer across the ranks of torch.distributed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from cubin_loader import moe
from cubin_loader.moe.arguments import MAX_SLOTS, check_count
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import takes_fp8
from cubin_loader.moe.formats.fp8 import quantize_groups
from cubin_loader.moe.pipelines.workspace import has_fp8_rows

__all__ = ["ExpertParallel", "TensorParallel"]

LocalStep = Callable[..., Tensor]  # moe.fused_experts, or what takes the same arguments

_ROW_ALIGNMENT = 16  # bytes, so that the kernels read the rows where they arrive


class _Parallel:
    def __init__(
        self,
        experts: moe.Experts,
        group: distributed.ProcessGroup | None = None,
        *,
        local_step: LocalStep = moe.fused_experts,
    ) -> None:
        """Every rank of the group makes its layer at the same point, with its own experts."""
        if experts.expert_map is not None or experts.shared_experts:
            raise ValueError("each rank needs a range of experts: no map, and no shared experts")
        self._experts, self._group, self._local_step = experts, group, local_step
        own = (
            experts.expert_offset,
            experts.sizes.local,
            experts.sizes.total,
            experts.sizes.hidden,
        )
        shards = self._gathered(own)
        self._ranges = [range(first, first + count) for first, count, _, _ in shards]
        if len({shard[2:] for shard in shards}) > 1:
            raise ValueError("the ranks disagree on total_experts or on the hidden size")
        self._check_ranges()

    def _gathered(self, own: Any) -> list[Any]:
        everyone = [own] * distributed.get_world_size(self._group)
        distributed.all_gather_object(everyone, own, self._group)
        return everyone

    def _check_ranges(self) -> None:
        raise NotImplementedError


class TensorParallel(_Parallel):
    """Each rank has a slice of every expert's channels, and all ranks get the same tokens."""

    def _check_ranges(self) -> None:
        if len(set(self._ranges)) > 1:
            raise ValueError(f"every rank needs the same experts, and they hold {self._ranges}")

    def __call__(
        self,
        hidden_states: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        scale_input: bool = False,
    ) -> Tensor:
        given = (hidden_states, topk_ids, topk_weights)
        out = self._local_step(*given, self._experts, scale_input=scale_input)
        distributed.all_reduce(out, group=self._group)
        return out


class ExpertParallel(_Parallel):
    """Each rank has some of the experts, and tokens of its own, which may be none.

    A token goes once to each rank that holds any of its experts. With no `capacity`, the host waits
    for the counts. With one, a rank sends each rank that many rows, in FP8 if the experts take FP8,
    and the host waits for nothing. A token that finds no room then gives NaN, and `overflow`, an
    int64 beside the weights, keeps the most rows that this rank has lacked for any one rank.
    """

    def __init__(
        self,
        experts: moe.Experts,
        group: distributed.ProcessGroup | None = None,
        *,
        capacity: int | None = None,
        local_step: LocalStep = moe.fused_experts,
    ) -> None:
        super().__init__(experts, group, local_step=local_step)
        device = experts.gate_up.device
        on_kernels = capacity is not None and device.type == "cuda"
        own = (capacity, takes_fp8(experts) if on_kernels else has_fp8_rows(experts))
        capacities, fp8 = zip(*self._gathered(own), strict=True)
        if any(each != capacity for each in capacities):
            raise ValueError(f"every rank needs the same capacity, and they have {capacities}")
        if capacity is not None:
            check_count("capacity", capacity, 1, MAX_SLOTS // len(self._ranges))
        self._capacity, self._fp8 = capacity or 0, all(fp8)
        with torch.inference_mode(False):  # so that a call in either mode can write it
            self.overflow = torch.zeros((), dtype=torch.int64, device=device)
        # A row for each rank.
        ends = torch.tensor([(own.start, own.stop) for own in self._ranges], device=device)
        self._starts, self._stops = ends.T[..., None, None]
        self._ordinals = torch.arange(1, self._capacity + 1, device=device).repeat(len(ends), 1)
        self._before = torch.arange(len(ends), device=device)[:, None] * self._capacity - 1

    def _check_ranges(self) -> None:
        total = self._experts.sizes.total
        if sorted(e for own in self._ranges for e in own) != list(range(total)):
            raise ValueError(
                f"the ranks must hold each of the {total} experts once, and they "
                f"hold {self._ranges}; check expert_offset and total_experts"
            )

    def __call__(
        self,
        hidden_states: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        scale_input: bool = False,
    ) -> Tensor:
        Call(hidden_states, self._experts, None, None, topk_ids, topk_weights).check_inputs()
        ids = topk_ids.long().clamp(-1, self._experts.sizes.total)
        wanted = ((ids >= self._starts) & (ids < self._stops)).any(2)  # [ranks, tokens]
        run = self._run_padded if self._capacity else self._run_counted
        step = partial(self._local_step, scale_input=scale_input)
        return run(hidden_states, ids.int(), topk_weights.float(), wanted, step)

    def check_overflow(self) -> None:
        """Waits for the GPU, and raises if this rank has overflowed since the last check."""
        if lacking := int(self.overflow):
            self.overflow.zero_()
            raise OverflowError(
                f"this rank had {self._capacity + lacking} tokens for one rank, and capacity "
                f"is {self._capacity}, so the last of them gave NaN; raise it on every rank"
            )

    def _run_counted(
        self, x: Tensor, ids: Tensor, weights: Tensor, wanted: Tensor, step: LocalStep
    ) -> Tensor:
        tokens, counts = wanted.nonzero()[:, 1], wanted.sum(1)
        arriving = torch.empty_like(counts)
        distributed.all_to_all_single(arriving, counts, group=self._group)
        sent, received = counts.tolist(), arriving.tolist()
        parts = (x, ids, weights)
        arrived = self._exchange(_joined(parts)[tokens], sent, received)
        rows = step(*_columns(arrived, parts), self._experts)
        returned = self._exchange(rows, received, sent)

        # No token comes twice from one rank, so the order of each sum is fixed.
        out = returned.new_zeros((len(x), returned.shape[1]), dtype=torch.float32)
        for which, part in zip(torch.split(tokens, sent), torch.split(returned, sent), strict=True):
            out.index_add_(0, which, part.float())
        return out.to(returned.dtype)

    def _run_padded(
        self, x: Tensor, ids: Tensor, weights: Tensor, wanted: Tensor, step: LocalStep
    ) -> Tensor:
        capacity, ordinals = self._capacity, wanted.cumsum(1)
        each = [capacity] * len(self._ranges)
        # A place that no token takes finds the row after the last, whose ids arrive as -1.
        parts = (*(quantize_groups(x) if self._fp8 else (x,)), ids + 1, weights)
        tokens = torch.searchsorted(ordinals, self._ordinals).view(-1)
        arrived = self._exchange(_joined(parts)[tokens], each, each)
        *states, ids, weights = _columns(arrived, parts)
        given = moe.QuantizedStates("fp8", *states) if self._fp8 else states[0]
        rows = step(given, ids - 1, weights, self._experts)

        returned = self._exchange(rows, each, each, spare=2)
        nothing, lost = len(rows), len(rows) + 1
        returned[nothing].zero_()
        places = ordinals + self._before
        if len(x) > capacity:
            torch.maximum(self.overflow, ordinals[:, -1].max() - capacity, out=self.overflow)
            returned[lost].fill_(torch.nan)
            places = torch.where(ordinals > capacity, lost, places)
        return returned[torch.where(wanted, places, nothing)].sum(0)

    def _exchange(
        self, rows: Tensor, sent: list[int], received: list[int], spare: int = 0
    ) -> Tensor:
        """One all-to-all. The result ends with `spare` more rows, which are not set."""
        arriving = rows.new_empty(sum(received) + spare, rows.shape[1])
        distributed.all_to_all_single(arriving[: sum(received)], rows, received, sent, self._group)
        return arriving


def _widths(parts: Sequence[Tensor]) -> list[int]:
    widths = [part.shape[1] * part.element_size() for part in parts]
    return [*widths, -sum(widths) % _ROW_ALIGNMENT]


def _columns(rows: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Views of what `_joined` made, in the parts' types."""
    pieces = zip(torch.split(rows, _widths(parts), 1), parts, strict=False)
    return [piece.view(part.dtype) for piece, part in pieces]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The matrices side by side, as bytes, and then a row of zeros."""
    rows = parts[0].new_zeros((len(parts[0]) + 1, sum(_widths(parts))), dtype=torch.uint8)
    for place, part in zip(_columns(rows[:-1], parts), parts, strict=True):
        place.copy_(part)
    return rows
