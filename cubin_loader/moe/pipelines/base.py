"""What a pipeline answers, and the arguments that all of them give alike."""

from collections.abc import Sequence
from typing import Any, ClassVar

from cubin_loader import BoundSequence, Input, Kernel, NoKernelError
from cubin_loader.moe.arguments import TYPE_NAMES
from cubin_loader.moe.kernels import Chooser
from cubin_loader.moe.pipelines.cost import Load, Times
from cubin_loader.moe.pipelines.rates import Rates
from cubin_loader.moe.pipelines.request import OWN, SCRATCH, Request
from cubin_loader.moe.pipelines.workspace import Workspace
from cubin_loader.moe.projections import Attributes, Projection
from cubin_loader.moe.routing.launch import NOTHING, router
from kernel_manifest import KernelEntry


class Pipeline:
    """The class is a way to run the layer. An instance is a plan: its launches, bound.

    A plan serves every number of tokens that its kernels are chosen for. What depends on that
    number reaches the kernels as inputs, from `numbers`.
    """

    marks: ClassVar[dict[str, Any]]  # the attributes of its GEMMs
    own_numbers: ClassVar[int]  # that `numbers` gives after the workspace's

    @staticmethod
    def serves(request: Request) -> bool:
        return True

    @classmethod
    def objection(cls, request: Request, entry: KernelEntry) -> str:
        """Why it cannot use a GEMM that has the attributes that it needs, if it cannot."""
        return ""

    @staticmethod
    def needs(request: Request, first: KernelEntry | None) -> dict[str, Any]:
        """More attributes for GEMM1, or for the GEMM2 that follows `first`."""
        return {}

    @staticmethod
    def estimate(
        attributes: Attributes, side: Projection, load: Load, sms: int, rates: Rates
    ) -> Times:
        raise NotImplementedError

    @staticmethod
    def overhead(rates: Rates) -> float:
        """The nanoseconds that its other kernels take."""
        return 0.0

    @staticmethod
    def regime(tokens: int) -> object:
        """Token counts need plans of their own where this differs."""
        return None

    def __init__(
        self, request: Request, chooser: Chooser, pair: Sequence[Kernel], tokens: int
    ) -> None:
        self.request, self.gemm1, self.gemm2 = request, *pair
        for kernel in pair:
            if reason := self.objection(request, kernel.entry):
                raise NoKernelError(f"{kernel.name} {reason}")
        count = len(Workspace._fields)
        end = request.first_number + count + self.own_numbers
        inputs = [Input(position) for position in range(request.first_number, end)]
        parts = self.launches(chooser, Workspace(*inputs[:count]), inputs[count:], tokens)
        self.kernels: list[Kernel] = [launch.kernel for part in parts for launch in part]
        chooser.check_forced(self.kernels)
        self.sequences = [BoundSequence(*part, inputs=end) for part in parts]

    def launches(
        self, chooser: Chooser, workspace: Workspace, numbers: list[Input], tokens: int
    ) -> list[list[Any]]:
        """In one part, or in two with the output set to zeros between them."""
        raise NotImplementedError

    def numbers(self, tokens: int, workspace: Workspace) -> tuple[int, ...]:
        raise NotImplementedError

    def bind(self, kernel: Kernel, *arguments: object, grid: object) -> Any:
        inputs = map(self.request.with_inputs, arguments)
        return kernel.bind(*inputs, grid=grid, pdl=bool(self.request.call.pdl))

    def sort(
        self, workspace: Workspace, tokens: Input, each: object, chunks: object
    ) -> dict[Any, Any]:
        arrays = ("slot_weights", "slot_rows", "row_slots", "row_weights", "counts")
        return {name: getattr(workspace, name) for name in arrays} | {
            "tokens": tokens,
            "top_k": self.request.token_slots,
            "chunk_tokens": each,
            "chunks": chunks,
            "local_experts": self.request.sizes.local,
            ...: 0,
        }

    def first_kernel(self, chooser: Chooser) -> Kernel:
        rule, extended = self.request.rule, bool(self.request.extras)
        if rule:
            return router(chooser, rule, extended, self.marks["sorted"])
        return chooser.kernel(chooser.choose("assign_identity" if extended else "assign"))

    def start(
        self,
        kernel: Kernel,
        sort: object,
        grid: object,
        conversion: Sequence[object] = (NOTHING,) * 2,
    ) -> Any:
        """Routes, or takes the given ids."""
        call, rule = self.request.call, self.request.rule
        placement = (self.request.placement(), self.request.placing)
        rest = (sort, *placement, *conversion, *self.request.extras)
        if call.routing is not None:
            inputs = (OWN.logits, call.routing.bias, OWN.ids_out, None, SCRATCH, rule)
            return self.bind(kernel, *inputs, *rest, grid=grid)
        assert call.topk_ids is not None and call.topk_weights is not None
        ids = (OWN.topk_ids, call.topk_ids.itemsize)
        weights = (OWN.topk_weights, TYPE_NAMES[call.topk_weights.dtype])
        return self.bind(kernel, *ids, *weights, SCRATCH, *rest, grid=grid)

    def multiply(
        self,
        kernel: Kernel,
        tokens: object,
        tensors: dict[str, object],
        problem: dict[str, object],
        quantizes_for: Projection | None,
        grid: object,
        *more: object,
    ) -> Any:
        """`quantizes_for` is the GEMM whose input this kernel may turn into FP8."""
        request, first = self.request, kernel is self.gemm1
        side = request.gemm1 if first else request.gemm2
        activation, constants = request.call.experts.activation.for_kernels()
        tensors = tensors | side.tensors | (constants if first else {})
        problem = problem | side.problem | {"top_k": request.token_slots, "activation": activation}
        if quantizes_for and (static := quantizes_for.input_scale) is not None:
            tensors["input_scales"], problem["input_scale_type"] = static, TYPE_NAMES[static.dtype]
        arguments = (tensors | {"workspace": SCRATCH, ...: 0}, problem | NOTHING, *more)
        return self.bind(kernel, side.argument(kernel.attributes), tokens, *arguments, grid=grid)
