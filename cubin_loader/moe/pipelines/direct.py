"""For a few tokens: two kernels that neither sort nor combine, after the routing."""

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
from cubin_loader.moe.routing.launch import chunks_of
from kernel_manifest import KernelEntry

_REPEATS = 2  # tokens are taken to share an expert this much more often than even routing has it
# Slots and strips mostly come in powers of two, which such a number of blocks shares evenly.
_BLOCK_STEP = 8
_CONVERTING = 1.02  # for kernels that can read any type of FP8 scales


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
        side = request.gemm2 if first else request.gemm1
        return {"converts_scales": True} if side.converts_scales else {}

    @staticmethod
    def estimate(
        attributes: Attributes, side: Projection, load: Load, sms: int, rates: Rates
    ) -> Times:
        """It reads an expert once for each of its slots."""
        reads = load.experts + (load.slots - load.experts) * _REPEATS
        rate = rates.direct * (_CONVERTING if attributes.get("converts_scales") else 1)
        return reads * expert_bytes(side) / (rates.memory * sms) * rate

    def numbers(self, tokens: int, workspace: Workspace) -> tuple[int, ...]:
        return tokens, *chunks_of(tokens)

    def launches(
        self, chooser: Chooser, workspace: Workspace, numbers: list[Input], tokens: int
    ) -> list[list[Any]]:
        request, call, (count, each, chunks) = self.request, self.request.call, numbers
        slots: dict[Any, object] = {"tokens": count, "local_experts": request.sizes.local, ...: 0}
        if request.rule or request.places:  # the first kernel leaves local ids in the workspace
            sort = self.sort(workspace, count, each, chunks)
            steps = [self.start(self.first_kernel(chooser), sort, chunks)]
            given = {"ids": SCRATCH, "slot_weights": SCRATCH}
            slots |= {"id_bytes": 4, "weights_type": "f32"}
            slots |= {"ids_offset": workspace.slot_rows, "weights_offset": workspace.slot_weights}
        else:
            assert call.topk_ids is not None and call.topk_weights is not None
            steps, given = [], {"ids": OWN.topk_ids, "slot_weights": OWN.topk_weights}
            slots |= {
                "expert_offset": call.experts.expert_offset,
                "id_bytes": call.topk_ids.itemsize,
                "weights_type": TYPE_NAMES[call.topk_weights.dtype],
            }
        grid = request.sms - request.sms % _BLOCK_STEP or request.sms
        row_bytes = request.sizes.intermediate * request.sizes.dtype.itemsize
        for kernel, side, rows, stride, to, scales in (
            (self.gemm1, request.gemm1, OWN.x, request.source.row_bytes, SCRATCH, call.scale_input),
            (self.gemm2, request.gemm2, SCRATCH, row_bytes, OUT, not call.scale_input),
        ):
            problem = {"slots": slots, "token_stride": stride, "scale_rows": bool(scales)}
            steps.append(self.multiply(kernel, rows, {**given, "out": to}, problem, side, grid))
        return [steps]
