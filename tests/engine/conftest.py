import logging
import os
from importlib.util import find_spec

import pytest
import torch
import vllm_environment
from support import engine_checkpoints, on_cpu
from support.engine_schemes import EXPERTS

from cubin_loader import Gpu, moe

if find_spec("vllm"):
    os.environ.update(vllm_environment.VARIABLES)
    if not torch.cuda.is_available():
        import vllm_posing

        vllm_posing.install()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return engine_checkpoints.writer(tmp_path_factory)


@pytest.fixture
def plugin(monkeypatch):
    """Turns the plugin on, through its entry point. Call it to change the setting."""
    from vllm import plugins

    from cubin_loader.integrations.engines import verdicts

    def set_to(value):
        monkeypatch.setenv("CUBIN_LOADER_VLLM", value)
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()

    if not torch.cuda.is_available():
        monkeypatch.setattr(verdicts, "gpu_of", lambda: Gpu("9.0"))
    set_to("strict")
    torch.manual_seed(0)
    return set_to


@pytest.fixture
def kernels(monkeypatch):
    """With no GPU, the reference takes their place."""
    if not torch.cuda.is_available():
        on_cpu.install(monkeypatch)
        monkeypatch.setattr(moe.Layer, "preload", lambda *_, **__: [])


@pytest.fixture
def launching(posing, unloaded, monkeypatch):
    """The recording driver, with no kernel loaded yet. Our layer launches CPU tensors on it."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    # vLLM's own product may need Triton.
    monkeypatch.setattr(GateLinear, "forward", lambda _, x: (x[:, :EXPERTS].clone(), None))
    return posing


@pytest.fixture
def logged(monkeypatch):
    """The plugin's lines. vLLM's loggers do not reach pytest's."""
    lines, log = [], logging.getLogger("vllm.cubin_loader")
    monkeypatch.setattr(log, "handle", lambda record: lines.append(record.getMessage()))
    return lines
