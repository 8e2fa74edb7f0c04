"""What needs no vLLM."""

import sys

import pytest

from cubin_loader import SettingsError
from cubin_loader.integrations.engines.setting import read_setting
from cubin_loader.integrations.vllm import register


@pytest.mark.parametrize("value", [None, "", "0", " Off "])
def test_turned_off_it_does_not_even_import_vllm(monkeypatch, value):
    monkeypatch.setitem(sys.modules, "vllm", None)
    if value is not None:
        monkeypatch.setenv("CUBIN_LOADER_VLLM", value)
    assert register() is None and not read_setting("vLLM").on


@pytest.mark.parametrize(
    ("value", "strict", "modular"),
    [("1", 0, 0), ("True", 0, 0), ("STRICT", 1, 0), ("modular", 0, 1), ("modular, strict", 1, 1)],
)
def test_values_that_turn_it_on(monkeypatch, value, strict, modular):
    monkeypatch.setenv("CUBIN_LOADER_VLLM", value)
    assert read_setting("vLLM") == (True, strict, modular, False, "vLLM")


@pytest.mark.parametrize("value", ["2", "strcit", "0,strict", "1;strict"])
def test_any_other_value_is_an_error(monkeypatch, value):
    monkeypatch.setenv("CUBIN_LOADER_VLLM", value)
    with pytest.raises(SettingsError, match=r"CUBIN_LOADER_VLLM is .* set it to 1, 0, strict"):
        register()
