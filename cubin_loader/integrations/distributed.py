"""The MoE layer across the ranks of torch.distributed."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed

from cubin_loader import moe
from cubin_loader.moe.call import Call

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
        shards = [own] * distributed.get_world_size(group)
        distributed.all_gather_object(shards, own, group)
        self._ranges = [range(first, first + count) for first, count, _, _ in shards]
        if len({shard[2:] for shard in shards}) > 1:
            raise ValueError("the ranks disagree on total_experts or on the hidden size")
        self._check_ranges()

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

    A token goes once to each rank that holds any of its experts. The host waits for the counts, so
    a call cannot be captured in a CUDA graph.
    """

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
        wanted = torch.stack(
            [((topk_ids >= r.start) & (topk_ids < r.stop)).any(1) for r in self._ranges]
        )
        tokens, counts = wanted.nonzero()[:, 1], wanted.sum(1)
        arriving = torch.empty_like(counts)
        distributed.all_to_all_single(arriving, counts, group=self._group)
        sent, received = counts.tolist(), arriving.tolist()

        ids = topk_ids.clamp(-1, self._experts.sizes.total).int()
        parts = (hidden_states[tokens], ids[tokens], topk_weights[tokens].float())
        x, ids, weights = self._exchange(parts, sent, received)
        rows = self._local_step(x, ids, weights, self._experts, scale_input=scale_input)
        [returned] = self._exchange((rows,), received, sent)

        # No token comes twice from one rank, so the order of each sum is fixed.
        out = returned.new_zeros((len(hidden_states), returned.shape[1]), dtype=torch.float32)
        for which, part in zip(torch.split(tokens, sent), torch.split(returned, sent), strict=True):
            out.index_add_(0, which, part.float())
        return out.to(returned.dtype)

    def _exchange(
        self, parts: tuple[Tensor, ...], sent: list[int], received: list[int]
    ) -> list[Tensor]:
        """Sends the matrices' rows side by side, as bytes, in one all-to-all."""
        widths = [part.shape[1] * part.element_size() for part in parts]
        widths.append(-sum(widths) % _ROW_ALIGNMENT)
        outgoing, incoming = (
            parts[0].new_empty((sum(counts), sum(widths)), dtype=torch.uint8)
            for counts in (sent, received)
        )

        def columns(rows: Tensor) -> list[Tensor]:
            split = zip(torch.split(rows, widths, 1), parts, strict=False)
            return [piece.view(part.dtype) for piece, part in split]

        for place, part in zip(columns(outgoing), parts, strict=True):
            place.copy_(part)
        distributed.all_to_all_single(incoming, outgoing, received, sent, self._group)
        return columns(incoming)
