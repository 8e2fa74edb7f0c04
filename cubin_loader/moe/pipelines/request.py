"""A call without its number of tokens, and with stand-ins for its tensors."""

from typing import Any

import torch
from torch import Tensor

from cubin_loader import Gpu, Input, Kernel, gpu_of
from cubin_loader.moe.arguments import TYPE_NAMES
from cubin_loader.moe.call import PLACING, Call, Own
from cubin_loader.moe.formats.states import source_of
from cubin_loader.moe.pipelines.rates import card_of
from cubin_loader.moe.pipelines.workspace import Workspace, has_fp8_rows
from cubin_loader.moe.projections import Projection, projection
from cubin_loader.moe.routing.launch import extras_of, rule_of
from kernel_manifest import KernelEntry

GEMMS = ("gemm1", "gemm2")

# A plan's inputs are these two, then the call's flat tensors, and then the pipeline's numbers.
OUT, SCRATCH = Input(0), Input(1)
_FIRST_TENSOR = 2
OWN = Own._make(Input(_FIRST_TENSOR + i) for i in range(len(Own._fields)))

_RESERVED_SHARED = 1024  # bytes that the system keeps for each block


class Request:
    """It holds no memory, so all the layers with the same text and layouts share it."""

    def __init__(self, call: Call, device: int | Gpu) -> None:
        spec, tensors = call.flat()
        stand_ins = [None if tensor is None else _stand_in(tensor) for tensor in tensors]
        self._inputs = {id(t): Input(_FIRST_TENSOR + i) for i, t in enumerate(stand_ins)}
        self._stand_ins = stand_ins  # which keeps those ids theirs
        self.first_number = _FIRST_TENSOR + len(tensors)
        self.call = call = Call.of(spec, stand_ins, None)
        self.device, self.gpu = device, gpu_of(device)
        self.card = card_of(self.gpu)
        self.sms = self.card.sms
        self.sizes, self.top_k, self.token_slots = call.experts.sizes, call.top_k, call.token_slots
        self.dtype = TYPE_NAMES[self.sizes.dtype]
        self.gemm1, self.gemm2 = (projection(call.experts, name) for name in ("gate_up", "down"))
        self.source = source_of(call.hidden_states)
        self.rule, identities = None, call.experts.identity_experts
        # The further arguments of the first kernel, if it is not the usual one.
        self.extras: tuple[object, ...] = (identities,) if identities else ()
        if call.routing is not None and call.logits is not None:
            self.rule = rule_of(call.routing, call.logits, call.ids_out)
            self.extras = extras_of(call.routing, call.token_ids, identities)
        _, local, total, _, _, shared = self.sizes
        chosen = min(1.0, self.top_k / total)
        self.share = chosen + (1 - chosen) * shared / local  # of the tokens that reach an expert
        self.placing = {name: getattr(call, name) for name in PLACING}
        self.placing["expert_map"] = call.experts.expert_map
        # Whether the GEMMs need more than the given ids and the first local expert's.
        self.places = bool(shared) or any(each is not None for each in self.placing.values())
        # Weights can be added up only where they multiply the output, and the caller sees no row.
        self.merges = self.token_slots > local and call.finalize and not call.scale_input
        self._fp8 = has_fp8_rows(call.experts)
        self._scale_run = min(self.gemm1.scale_run, self.gemm2.scale_run)

    def side(self, op: str) -> Projection:
        return self.gemm1 if op == "gemm1" else self.gemm2

    def attributes_here(self, entry: KernelEntry) -> dict[str, Any]:
        """With no more `blocks_per_sm` than shared memory holds. It needs no cubin."""
        attributes: dict[str, Any] = dict(entry.attributes)
        if "blocks_per_sm" in attributes and (most := self.gpu.shared_bytes):
            room = (most + _RESERVED_SHARED) // (entry.launch.shared_bytes + _RESERVED_SHARED)
            attributes["blocks_per_sm"] = min(attributes["blocks_per_sm"], room)
        return attributes

    def resident_blocks(self, kernel: Kernel) -> int:
        """For a persistent grid, in which a block that had to wait would double the time."""
        wanted: int = self.sms * self.attributes_here(kernel.entry)["blocks_per_sm"]
        if isinstance(self.device, Gpu):
            return wanted
        # If none fits, the launch says why.
        return min(wanted, kernel.occupancy(device=self.device).blocks) or wanted

    def workspace(self, tokens: int, merging: bool = False) -> Workspace:
        return Workspace.of(tokens, self.top_k, self.sizes, self._fp8, merging or self.merges)

    def placement(self) -> dict[str, object]:
        """packs/moe/routing/placement.cuh"""
        experts, gate = self.call.experts, self.call.shared_gate
        places = experts.expert_map
        return {
            "expert_offset": experts.expert_offset,
            "shared": self.sizes.shared,
            "plain": not (self.places or self.merges or experts.identity_experts),
            "merge": bool(self.merges),
            "experts": self.sizes.total,
            "replicas": 1 if places is None else places.numel() // len(places),
            "gate_type": "f32" if gate is None else TYPE_NAMES[gate.dtype],
        }

    def needs(self, op: str) -> dict[str, Any]:
        """The attributes of the kernels that can read these weights."""
        # W4A8 serves only where it is faster, so its rounding would depend on the batch.
        w4a8 = self.call.experts.fp8_activations and not self.call.batch_invariant
        tokens = {} if w4a8 or self.side(op).format.fp8_tokens else {"fp8_tokens": False}
        return {"dtype": self.dtype, **self.side(op).needs, **tokens}

    def dimensions(self, tokens: int) -> dict[str, int]:
        """What a kernel's `requires` and a quirk rule's `when.shape` can name."""
        return {
            "tokens": tokens,
            "top_k": self.top_k,
            "slots": tokens * self.token_slots,
            "experts": self.sizes.total,
            "hidden": self.sizes.hidden,
            "intermediate": self.sizes.intermediate,
            "scale_run": self._scale_run,
        }

    def with_inputs(self, value: Any) -> Any:
        """An argument of a kernel, with an `Input` in the place of each stand-in."""
        if isinstance(value, Tensor):
            return self._inputs[id(value)]
        if isinstance(value, dict):
            return {key: self.with_inputs(item) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "tensor"):  # a TensorMap or a View
            return value._replace(tensor=self.with_inputs(value.tensor))  # type: ignore[attr-defined]
        return tuple(map(self.with_inputs, value)) if type(value) is tuple else value


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
