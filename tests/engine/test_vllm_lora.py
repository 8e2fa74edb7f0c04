"""vLLM's own LoRA layers and bookkeeping, around our experts."""

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python side, which .ci/engine installs")

import torch
from support.engine_adapters import RANK, write_adapter
from support.engine_checkpoints import DEVICE, error, states
from vllm.config import set_current_vllm_config
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.punica_wrapper import punica_gpu
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm_layers import expected, load

from cubin_loader import moe
from cubin_loader.moe.testing.merged import random_lora, reference_lora

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("plugin")]

ADAPTERS, MOST_TOKENS = 3, 2048


@pytest.fixture(autouse=True)
def _kernel_meta(monkeypatch):
    """vLLM imports this only where Triton can run."""
    monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", LoRAKernelMeta, raising=False)


def as_vllm_loads(lora, index, experts, joined):
    """The arguments of `set_lora`. A `joined` adapter has one pair for the gate and the up."""
    (gate_a, gate_b), (up_a, up_b), (down_a, down_b) = ((a[index], b[index]) for a, b in lora)
    if not joined:
        return [gate_a, down_a, up_a], [gate_b, down_b, up_b]
    both = torch.stack((gate_b, up_b), 2 if experts.layout == "interleaved" else 1).flatten(1, 2)
    return [gate_a, down_a], [both, down_b]


def with_adapters(loaded, lora, joined=False):
    """Wraps the layer as vLLM does, and gives its state of which token has which adapter."""
    experts, settings = loaded.layer.quant_method.binding.experts(), loaded.config.lora_config
    with set_current_vllm_config(loaded.config):
        wrapped = (FusedMoE3DWithLoRA if joined else FusedMoEWithLoRA)(loaded.block.experts)
        wrapped.create_lora_weights(ADAPTERS, settings, loaded.config.model_config.hf_config)
        state = punica_gpu.PunicaWrapperGPU(MOST_TOKENS, 64, DEVICE, lora_config=settings)
        wrapped.set_mapping(state)
    for index in range(ADAPTERS):  # after the views were made
        wrapped.set_lora(index, *as_vllm_loads(lora, index, experts, joined))
    return state


def choose(state, adapters):
    numbers = [index + 1 for index in adapters]  # vLLM numbers adapters from 1
    state.update_metadata(LoRAMapping(numbers, numbers), [1, 2, 3], ADAPTERS + 1, 1000)


@pytest.mark.usefixtures("kernels")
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
    experts = loaded.layer.quant_method.binding.experts()
    lora = random_lora(experts, ADAPTERS, (RANK,) * 3)
    lora = lora._replace(up=(lora.gate[0], lora.up[1])) if joined else lora
    state = with_adapters(loaded, lora, joined)
    ours, routed = loaded.layer.quant_method.moe_kernel.fused_experts, {}
    apply = ours.apply
    monkeypatch.setattr(ours, "apply", lambda **given: routed.update(given) or apply(**given))
    x = states(model, 9)
    for chosen in ([0, 0, 2, -1, 1, 2, -1, 1, 0], [-1] * 9):
        choose(state, chosen)
        out = loaded(x)
        slots = (routed["topk_ids"], routed["topk_weights"])
        wanted = reference_lora(x, *slots, experts, lora, torch.tensor(chosen, device=DEVICE))
        assert error(out, wanted) < 0.01
        assert (error(out, moe.reference_experts(x, *slots, experts)) > 0.3) == (max(chosen) >= 0)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("scheme", ["bf16", "compressed_nvfp4"])
def test_an_adapter_from_disk_gives_the_merged_model(checkpoint, tmp_path, scheme):
    model, folder = checkpoint("qwen3", scheme)
    merged, x = write_adapter(tmp_path, model), states(model, 9)
    # The gate's own LoRA layer would need Triton.
    loaded = load(folder, enable_lora=True, max_lora_rank=2 * RANK, lora_target_modules=["experts"])
    with set_current_vllm_config(loaded.config):
        manager = LRUCacheWorkerLoRAManager(loaded.config, torch.device(DEVICE), {})
        manager.create_lora_manager(loaded.model, loaded.config)
    numbers = [1] * 5 + [0] * 4  # 0 is no adapter
    request = LoRARequest("mine", 1, str(tmp_path))
    manager.set_active_adapters({request}, LoRAMapping(numbers, numbers, is_prefill=True))
    with_it, without = (expected(each, loaded, x) for each in (merged, model))
    assert error(loaded(x), torch.cat([with_it[:5], without[5:]])) < 0.01
    assert error(with_it, without) > 0.3


@pytest.mark.recorded
def test_no_kernel_is_loaded_after_start_up(checkpoint, launching):
    model, folder = checkpoint("qwen3", "bf16")
    options = {"max_loras": ADAPTERS, "max_lora_rank": RANK, "max_num_batched_tokens": MOST_TOKENS}
    loaded = load(folder, enable_lora=True, **options)
    lora = random_lora(loaded.layer.quant_method.binding.experts(), ADAPTERS, (RANK,) * 3)
    state, images = with_adapters(loaded, lora), len(launching.images)
    for tokens in (1, 9, 300, MOST_TOKENS):
        choose(state, [1] * tokens)
        loaded(states(model, tokens))
    assert len(launching.images) == images
    assert any("adapt" in each.symbol for each in launching.launches)
