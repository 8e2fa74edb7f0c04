"""For a few tokens: two kernels that neither sort nor combine. The first also routes."""

from typing import Any, ClassVar

from cubin_loader import Input
from cubin_loader.moe.arguments import TYPE_NAMES
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.pipelines.base import Pipeline
from cubin_loader.moe.pipelines.cost import Load, Times, expert_bytes
from cubin_loader.moe.pipelines.rates import Rates
from cubin_loader.moe.pipelines.request import OUT, OWN, SCRATCH, Request
from cubin_loader.moe.pipelines.workspace import Workspace
from cubin_loader.moe.projections import Attributes, Projection
from cubin_loader.moe.routing.launch import NOTHING, PLAIN, chunks_of, experts_per_lane
from kernel_manifest import KernelEntry

_REPEATS = 2  # tokens are taken to share an expert this much more often than even routing has it
# Slots and strips mostly come in powers of two, which such a number of blocks shares evenly.
_BLOCK_STEP = 8


class Direct(Pipeline):
    marks: ClassVar = {"sorted": False}
    own_numbers = 3

    @staticmethod
    def serves(request: Request) -> bool:
        call = request.call
        summed = call.finalize and not (call.fuse_finalize or call.experts.identity_experts)
        return request.source.encoding == request.dtype and summed and not call.batch_invariant

    @staticmethod
    def needs(request: Request, first: KernelEntry | None) -> dict[str, Any]:
        # As with sorted rows, a layer whose input stays in 16 bits rounds nothing to FP8.
        unrounded = first and not first.attributes["fp8_tokens"]
        return {"fp8_tokens": False} if unrounded else {}

    @staticmethod
    def estimate(
        attributes: Attributes, side: Projection, load: Load, sms: int, rates: Rates
    ) -> Times:
        """It reads an expert once for each of its slots."""
        reads = load.experts + (load.slots - load.experts) * _REPEATS
        return reads * expert_bytes(side) / (rates.memory * sms) * rates.direct

    def numbers(self, tokens: int, workspace: Workspace) -> tuple[int, ...]:
        return tokens, *chunks_of(tokens)

    def launches(
        self, chooser: Chooser, workspace: Workspace, numbers: list[Input], tokens: int
    ) -> list[list[Any]]:
        request, call, (count, each, chunks) = self.request, self.request.call, numbers
        steps = []
        placing: dict[Any, Any] = request.placing
        given: dict[Any, object] = {"logits": OWN.logits, "ids_out": OWN.ids_out}
        choices: dict[Any, object] = {"placement": request.placement()}
        if call.routing is None:
            assert call.topk_ids is not None and call.topk_weights is not None
            given = {"ids": OWN.topk_ids, "slot_weights": OWN.topk_weights}
            choices["id_bytes"] = call.topk_ids.itemsize
            choices["weights_type"] = TYPE_NAMES[call.topk_weights.dtype]
        elif self._can_route(chooser):
            given["bias"], choices["rule"] = call.routing.bias, request.rule
        else:  # a routing kernel leaves local ids in the workspace
            sort = self.sort(workspace, count, each, chunks)
            steps.append(self.start(self.first_kernel(chooser), sort, chunks))
            given, placing = {"ids": SCRATCH, "slot_weights": SCRATCH}, NOTHING
            choices = {"placement": PLAIN, "id_bytes": 4, "weights_type": "f32"}
            choices |= {"ids_offset": workspace.slot_rows, "weights_offset": workspace.slot_weights}
        # The two tables of tiles, which have no other use here, have room for the most slots.
        slots = {"tokens": count, "local_experts": request.sizes.local, "chosen": workspace.table1}
        choosing = (given | NOTHING, choices | NOTHING, placing)
        grid = request.sms - request.sms % _BLOCK_STEP or request.sms
        row_bytes = request.sizes.intermediate * request.sizes.dtype.itemsize
        for kernel, side, rows, stride, to, scales in (
            (self.gemm1, request.gemm1, OWN.x, request.source.row_bytes, SCRATCH, call.scale_input),
            (self.gemm2, request.gemm2, SCRATCH, row_bytes, OUT, not call.scale_input),
        ):
            problem = {"slots": slots, "token_stride": stride, "scale_rows": bool(scales)}
            more = choosing if kernel is self.gemm1 else ()
            steps.append(self.multiply(kernel, rows, {"out": to}, problem, side, grid, *more))
        return [steps]

    def _can_route(self, chooser: Chooser) -> bool:
        rule, most = self.request.rule, int(self.gemm1.attributes["experts_per_lane"])
        if self.request.extras or any(entry.op == "route" for entry in chooser.forced):
            return False
        return rule is not None and experts_per_lane(rule) <= most
