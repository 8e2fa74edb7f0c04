"""A fused Mixture-of-Experts layer: routing, gather, two GEMMs, activation and combine."""

from cubin_loader.moe.activation import Activation
from cubin_loader.moe.autotune import tactics, tune
from cubin_loader.moe.call import ExpertRows
from cubin_loader.moe.checkpoint.architectures.base import Architecture
from cubin_loader.moe.checkpoint.files import CheckpointError
from cubin_loader.moe.checkpoint.loaded import LoadedLayer
from cubin_loader.moe.checkpoint.loading import load_experts, load_layers
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.packing import Prepared, prepare
from cubin_loader.moe.formats.states import QuantizedStates
from cubin_loader.moe.formats.weights import Quantized, quantize
from cubin_loader.moe.functions import (
    fused_experts,
    fused_moe,
    route,
    router_logits,
    workspace_bytes,
)
from cubin_loader.moe.layer import Layer
from cubin_loader.moe.lora import Lora, lora_experts
from cubin_loader.moe.presorted import dispatched_experts
from cubin_loader.moe.routing.rule import Routing
from cubin_loader.moe.testing.reference import reference, reference_experts, reference_route

__all__ = [
    "Activation",
    "Architecture",
    "CheckpointError",
    "ExpertRows",
    "Experts",
    "Layer",
    "LoadedLayer",
    "Lora",
    "Prepared",
    "Quantized",
    "QuantizedStates",
    "Routing",
    "dispatched_experts",
    "fused_experts",
    "fused_moe",
    "load_experts",
    "load_layers",
    "lora_experts",
    "prepare",
    "quantize",
    "reference",
    "reference_experts",
    "reference_route",
    "route",
    "router_logits",
    "tactics",
    "tune",
    "workspace_bytes",
]
