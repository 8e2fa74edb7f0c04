"""One call of the layer: its arguments, their checks, and its flat form.

The functions, `Layer`, the torch operator and the plans all work from this record. This module must
stay traceable by torch.compile.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cubin_loader import Pack
from cubin_loader.moe import arguments
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.states import QuantizedStates, States
from cubin_loader.moe.records import flatten, rebuild
from cubin_loader.moe.routing.rule import Routing

_ID_TYPES = (torch.int32, torch.uint32, torch.int64)
NO_ROUTING = flatten(None)


class ExpertRows(NamedTuple):
    """The layer before its last step: token t is the sum over j of
    `weights[t, j] * rows[positions[t, j]]`, leaving out each position that is -1. Shared experts
    count in its top_k, and come last.
    """

    rows: Tensor  # [tokens * top_k, hidden], by expert; those that no position names are unset
    weights: Tensor  # [tokens, top_k] fp32
    positions: Tensor  # [tokens, top_k] int32


class Own(NamedTuple):
    """A call's own tensors, each of which may be None. The routing's and the experts' follow."""

    out: Any  # the layer's output, or with finalize=False the expert rows
    workspace: Any
    ids_out: Any
    weights_out: Any  # these two are the rest of ExpertRows
    positions_out: Any
    counts_out: Any
    x: Any  # the hidden states, or their codes
    x_scale: Any
    x_global_scale: Any
    logits: Any
    topk_ids: Any
    topk_weights: Any
    padding: Any
    token_count: Any
    shared_gate: Any
    token_ids: Any


WRITTEN = Own._fields.index("x")  # those before it
PLACING = ("padding", "token_count", "shared_gate", "counts_out")  # as the first kernel names them

Tensors = Sequence[Any]


class Spec(NamedTuple):
    """All of a call but its tensors and its pack."""

    experts: str
    routing: str = NO_ROUTING.text
    states: str = ""  # their format, if they are quantized
    swizzled: bool = False
    scale_input: bool = False
    finalize: bool = True
    fuse_finalize: bool = False
    pdl: bool = True
    batch_invariant: bool = False
    force: tuple[str, ...] = ()


@dataclass(eq=False)
class Call:
    """Has either logits and a routing, or given ids and weights. Presorted rows have neither."""

    hidden_states: States
    experts: Experts
    logits: Tensor | None = None
    routing: Routing | None = None
    topk_ids: Tensor | None = None
    topk_weights: Tensor | None = None
    scale_input: bool = False
    finalize: bool = True
    fuse_finalize: bool = False
    pdl: bool = True
    batch_invariant: bool = False
    pack: Pack | None = None
    force: tuple[str, ...] = ()
    out: Tensor | None = None
    workspace: Tensor | None = None
    ids_out: Tensor | None = None
    weights_out: Tensor | None = None
    positions_out: Tensor | None = None
    counts_out: Tensor | None = None
    padding: Tensor | None = None
    token_count: Tensor | None = None
    shared_gate: Tensor | None = None
    token_ids: Tensor | None = None

    @classmethod
    def of(cls, spec: Spec, tensors: Tensors, pack: Pack | None) -> Self:
        own, rest = Own(*tensors[: len(Own._fields)]), iter(tensors[len(Own._fields) :])
        routing, experts, x = rebuild(spec.routing, rest), rebuild(spec.experts, rest), own.x
        if spec.states:
            options = {"global_scale": own.x_global_scale, "swizzled": spec.swizzled}
            x = QuantizedStates(spec.states, x, own.x_scale, **options)  # type: ignore[arg-type]
        routed = (own.logits, routing, own.topk_ids, own.topk_weights)
        switches = (spec.scale_input, spec.finalize, spec.fuse_finalize, spec.pdl)
        names = (*Own._fields[:WRITTEN], *PLACING, "token_ids")
        named = {name: getattr(own, name) for name in names}
        return cls(x, experts, *routed, *switches, spec.batch_invariant, pack, spec.force, **named)

    def flat(self) -> tuple[Spec, Tensors]:
        x, experts = self.hidden_states, self.experts.flat
        routing = NO_ROUTING if self.routing is None else self.routing.flat
        states: tuple[Any, ...] = (x, None, None, "", False)
        if isinstance(x, QuantizedStates):
            states = (x.data, x.scale, x.global_scale, x.format, x.swizzled)
        switches = (self.scale_input, self.finalize, self.fuse_finalize, self.pdl)
        force = self.force if isinstance(self.force, str) else tuple(self.force)
        texts = (experts.text, routing.text, states[3])
        return Spec(*texts, states[4], *switches, self.batch_invariant, force), (
            self.out,
            self.workspace,
            self.ids_out,
            self.weights_out,
            self.positions_out,
            self.counts_out,
            *states[:3],
            self.logits,
            self.topk_ids,
            self.topk_weights,
            self.padding,
            self.token_count,
            self.shared_gate,
            self.token_ids,
            *routing.tensors,
            *experts.tensors,
        )

    @property
    def data(self) -> Tensor:
        """The hidden states, or their codes."""
        x = self.hidden_states
        return x.data if isinstance(x, QuantizedStates) else x

    @property
    def top_k(self) -> int:
        if self.routing is not None:
            return self.routing.top_k
        return 1 if self.topk_ids is None else self.topk_ids.shape[1]

    @property
    def token_slots(self) -> int:
        return self.top_k + self.experts.shared_experts

    @property
    def out_shape(self) -> tuple[int, int]:
        tokens = self.data.shape[0]
        return tokens if self.finalize else tokens * self.token_slots, self.experts.sizes.hidden

    def check_inputs(self, any_float: bool = False) -> None:
        x, experts = self.hidden_states, self.experts
        check_experts(experts)
        if self.fuse_finalize and not self.finalize:
            raise ValueError("fuse_finalize=True contradicts finalize=False")
        if self.fuse_finalize and self.batch_invariant:
            raise ValueError(
                "fuse_finalize=True sums in no fixed order, so it is not batch_invariant"
            )
        summed = self.finalize and not self.fuse_finalize
        if experts.identity_experts and not (summed and isinstance(x, Tensor)):
            raise ValueError(
                "the combine adds identity experts from 16-bit hidden states, so they rule out "
                "finalize=False, fuse_finalize and QuantizedStates"
            )
        if isinstance(self.force, str):
            raise TypeError(f"force takes a tuple of kernel names; write ({self.force!r},)")
        device, padded = experts.gate_up.device, experts.gate_up.shape[2]
        if not isinstance(x, QuantizedStates):
            dtypes = arguments.FLOATS if any_float else (experts.sizes.dtype,)
            arguments.check_tensor("hidden_states", x, dtypes, None)
        shape = x.shape
        width = padded if len(shape) == 2 and shape[1] == padded else experts.sizes.hidden
        arguments.check_shape("hidden_states", shape, ("tokens", width))
        arguments.check_device("hidden_states", self.data.device, device)
        tokens = shape[0]
        if self.topk_ids is not None or self.topk_weights is not None:
            arguments.check_tensor("topk_ids", self.topk_ids, _ID_TYPES, (tokens, "top_k"), device)
            if not 1 <= self.top_k <= arguments.MAX_TOP_K:
                most = arguments.MAX_TOP_K
                raise ValueError(f"topk_ids must have 1 to {most} columns, not {self.top_k}")
            slots = (tokens, self.top_k)
            arguments.check_tensor(
                "topk_weights", self.topk_weights, arguments.FLOATS, slots, device
            )
        else:
            check_routing(self.routing)
            scores = (tokens, experts.sizes.total)
            arguments.check_tensor("logits", self.logits, arguments.FLOATS, scores, device)
            assert self.routing is not None and self.logits is not None
            self.routing.check_logits(self.logits)
            self.routing.check_token_ids(self.token_ids, self.logits)
        self._check_placing(tokens, device)

    def _check_placing(self, tokens: int, device: torch.device) -> None:
        if self.token_slots > arguments.MAX_TOP_K:
            raise ValueError(
                f"top_k={self.top_k} and {self.experts.shared_experts} shared experts are together "
                f"over the limit of {arguments.MAX_TOP_K}; run the shared ones apart"
            )
        if self.padding is not None:
            arguments.check_tensor("padding", self.padding, [torch.bool], (tokens,), device)
        if (count := self.token_count) is not None:
            arguments.check_tensor("token_count", count, [torch.int32], None, device)
            arguments.check_shape("token_count", count.shape, (1,)[: count.ndim])
        if (gate := self.shared_gate) is not None:
            arguments.check_tensor("shared_gate", gate, arguments.FLOATS, None, device)
            arguments.check_shape("shared_gate", gate.shape, (tokens, 1)[: gate.ndim or 1])
            if not self.experts.shared_experts or self.scale_input:
                raise ValueError(
                    "shared_gate weighs the output of shared experts, so it needs Experts that "
                    "have some, and a routing without scale_input"
                )

    def check_outputs(self) -> None:
        """After `check_inputs`."""
        x = self.data
        if self.out is not None:
            dtypes = (self.experts.sizes.dtype,)
            arguments.check_tensor("out", self.out, dtypes, self.out_shape, x.device)
        if torch.is_grad_enabled():
            arguments.check_no_gradient(*self.differentiable())
        if self.workspace is not None:
            arguments.check_tensor("workspace", self.workspace, [torch.uint8], ["bytes"], x.device)
        if self.ids_out is not None:
            types, shape = (torch.int16, *_ID_TYPES), (x.shape[0], self.top_k)
            arguments.check_tensor("ids_out", self.ids_out, types, shape, x.device)
        if (counts := self.counts_out) is not None:
            total = (self.experts.sizes.total,)
            arguments.check_tensor("counts_out", counts, [torch.int32], total, x.device)
            if not counts.is_contiguous():
                raise ValueError("counts_out is added to in place, so it must be contiguous")

    def differentiable(self) -> list[tuple[str, Tensor | None]]:
        """What a caller could expect a gradient to reach."""
        routed = ("logits", self.logits) if self.routing else ("topk_weights", self.topk_weights)
        named = zip(self.experts.flat.names, self.experts.flat.tensors, strict=True)
        # transformers keeps scales as parameters, which need a gradient by default.
        weights = [(name, tensor) for name, tensor in named if not name.endswith("_scale")]
        gate = ("shared_gate", self.shared_gate)
        return [("hidden_states", self.data), routed, gate, ("out", self.out), *weights]

    def with_outputs(self) -> Self:
        """With those made that the caller did not give."""
        x, made = self.data, {}
        if self.out is None:
            made["out"] = x.new_empty(self.out_shape, dtype=self.experts.sizes.dtype)
        if not self.finalize and self.weights_out is None:
            slots = (x.shape[0], self.token_slots)
            made["weights_out"] = x.new_empty(slots, dtype=torch.float32)
            made["positions_out"] = x.new_empty(slots, dtype=torch.int32)
        return replace(self, **made)  # type: ignore[arg-type]

    def result(self) -> Tensor | ExpertRows:
        assert self.out is not None
        if self.weights_out is None or self.positions_out is None:
            return self.out
        return ExpertRows(self.out, self.weights_out, self.positions_out)


def check_experts(experts: object) -> None:
    if not isinstance(experts, Experts):
        raise TypeError("experts must be a moe.Experts, such as Experts.bf16(gate_up, down)")


def check_routing(routing: object) -> None:
    if not isinstance(routing, Routing):
        raise TypeError("routing must be a moe.Routing, such as Routing.renormalize(top_k=8)")
