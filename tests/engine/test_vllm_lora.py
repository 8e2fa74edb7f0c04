"""vLLM's own LoRA layers and bookkeeping, around our experts."""

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python side, which .ci/engine installs")

import torch
from support.engine_checkpoints import DEVICE, error, states
from vllm.config import set_current_vllm_config
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.punica_wrapper import punica_gpu
from vllm_layers import load

from cubin_loader import moe
from cubin_loader.moe.testing.merged import random_lora, reference_lora

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("plugin", "kernels")]

ADAPTERS, RANK = 3, 8


def as_vllm_loads(lora, index, experts, joined):
    """The arguments of `set_lora`. A `joined` adapter has one pair for the gate and the up."""
    (gate_a, gate_b), (up_a, up_b), (down_a, down_b) = ((a[index], b[index]) for a, b in lora)
    if not joined:
        return [gate_a, down_a, up_a], [gate_b, down_b, up_b]
    both = torch.stack((gate_b, up_b), 2 if experts.layout == "interleaved" else 1).flatten(1, 2)
    return [gate_a, down_a], [both, down_b]


@pytest.mark.parametrize(
    ("architecture", "scheme", "joined"),
    [
        ("qwen3", "bf16", False),
        ("qwen3", "compressed_int4", True),
        ("gpt_oss", "mxfp4", False),
        ("gpt_oss", "bf16", True),
    ],
)
def test_each_token_takes_its_adapter(checkpoint, monkeypatch, architecture, scheme, joined):
    model, folder = checkpoint(architecture, scheme)
    loaded = load(folder, enable_lora=True, max_loras=ADAPTERS, max_lora_rank=2 * RANK)
    assert loaded.form == "LoraExperts"
    experts, settings = loaded.layer.quant_method.binding.experts(), loaded.config.lora_config
    lora = random_lora(experts, ADAPTERS, (RANK,) * 3)
    lora = lora._replace(up=(lora.gate[0], lora.up[1])) if joined else lora
    with set_current_vllm_config(loaded.config):
        wrapped = (FusedMoE3DWithLoRA if joined else FusedMoEWithLoRA)(loaded.block.experts)
        wrapped.create_lora_weights(ADAPTERS, settings, loaded.config.model_config.hf_config)
        # vLLM imports this only where Triton can run.
        monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", LoRAKernelMeta, raising=False)
        state = punica_gpu.PunicaWrapperGPU(64, 64, DEVICE, lora_config=settings)
        wrapped.set_mapping(state)
    for index in range(ADAPTERS):  # after the views were made
        wrapped.set_lora(index, *as_vllm_loads(lora, index, experts, joined))

    ours, routed = loaded.layer.quant_method.moe_kernel.fused_experts, {}
    apply = ours.apply
    monkeypatch.setattr(ours, "apply", lambda **given: routed.update(given) or apply(**given))
    x = states(model, 9)
    for chosen in ([0, 0, 2, -1, 1, 2, -1, 1, 0], [-1] * 9):
        numbers = [index + 1 for index in chosen]  # vLLM numbers adapters from 1
        state.update_metadata(LoRAMapping(numbers, numbers), [1, 2, 3], ADAPTERS + 1, 1000)
        out = loaded(x)
        slots = (routed["topk_ids"], routed["topk_weights"])
        wanted = reference_lora(x, *slots, experts, lora, torch.tensor(chosen, device=DEVICE))
        assert error(out, wanted) < 0.01
        assert (error(out, moe.reference_experts(x, *slots, experts)) > 0.3) == (max(chosen) >= 0)
