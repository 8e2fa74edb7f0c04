"""The variable that turns an engine's plugin on."""

import os
from typing import NamedTuple

from cubin_loader import SettingsError
from cubin_loader.settings import SWITCH

_WORDS = ("strict", "modular", "w4a8")


class Setting(NamedTuple):
    on: bool
    strict: bool  # a layer that stays on the engine's own back end is an error
    modular: bool  # the engine routes, even where we could
    w4a8: bool  # all INT4 weights that can take FP8 activations do
    engine: str


def variable_of(engine: str) -> str:
    return f"CUBIN_LOADER_{engine.upper()}"


def read_setting(engine: str) -> Setting:
    value = os.environ.get(variable := variable_of(engine), "")
    words = {word.strip() for word in value.lower().split(",")} - {""}
    meanings = {True if word in ("on", *_WORDS) else SWITCH.get(word) for word in words}
    if None in meanings or len(meanings) > 1:
        raise SettingsError(
            f"{variable} is {value!r}; set it to 1, 0, strict, modular or w4a8, "
            "or to several of those words with commas"
        )
    strict, modular, w4a8 = (word in words for word in _WORDS)
    return Setting(True in meanings, strict, modular, w4a8, engine)
