import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _offline_repeatable_and_quick(monkeypatch):
    """The writers collect garbage at every step, which would be most of their time."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.manual_seed(0)
    gc.freeze()
    yield
    gc.unfreeze()
