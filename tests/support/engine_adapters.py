"""A random LoRA adapter on a small model's experts, on disk as PEFT saves it."""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file

from support.engine_checkpoints import PROJECTIONS
from support.engine_schemes import Matrix

RANK, ALPHA = 8, 16


def write_adapter(folder, model):
    """Returns the model with the adapter merged, which can be written only in BF16."""
    generator, tensors, merged = torch.Generator().manual_seed(1), {}, []
    for layer, matrices in enumerate(model.experts):
        merged.append([])
        for projection, matrix in zip(PROJECTIONS, matrices, strict=True):
            experts, n, k = matrix.values.shape
            a, b = (
                (torch.randn(experts, rows, columns, generator=generator) / columns**0.5).bfloat16()
                for rows, columns in ((RANK, k), (n, RANK))
            )
            b /= 4
            for expert in range(experts):
                module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{projection}"
                tensors[f"{module}.lora_A.weight"] = a[expert].clone()
                tensors[f"{module}.lora_B.weight"] = b[expert].clone()
            values = matrix.values + b.float() @ a.float() * ALPHA / RANK
            merged[-1].append(Matrix(values, torch.zeros_like(values), torch.ones(experts, 1, 1)))
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": PROJECTIONS}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return replace(model, experts=merged)
