"""Adds the load format `random` to vLLM."""

from typing import Any

import torch
import weights
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    peak_bytes = 0  # vLLM resets torch's own peak once the model has loaded

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().load_model(*args, **kwargs)
        RandomLoader.peak_bytes = torch.cuda.max_memory_reserved()
        return model

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        weights.fill(model)
