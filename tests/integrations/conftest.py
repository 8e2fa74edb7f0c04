import pytest
import torch
from support import on_cpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The default device. On the CPU, the reference takes the kernels' place."""
    if request.param == "cpu":
        on_cpu.install(monkeypatch)
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param
