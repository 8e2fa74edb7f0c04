"""The variable that turns the plugin on."""

import os
from typing import NamedTuple

from cubin_loader import SettingsError
from cubin_loader.settings import SWITCH

VARIABLE = "CUBIN_LOADER_VLLM"


class Setting(NamedTuple):
    on: bool
    strict: bool  # a layer that stays on vLLM's own back end is an error
    modular: bool  # vLLM routes, even where we could
    w4a8: bool  # all INT4 weights that can take FP8 activations do


def read_setting() -> Setting:
    value = os.environ.get(VARIABLE, "")
    words = {word.strip() for word in value.lower().split(",")} - {""}
    meanings = {True if word in Setting._fields else SWITCH.get(word) for word in words}
    if None in meanings or len(meanings) > 1:
        raise SettingsError(
            f"{VARIABLE} is {value!r}; set it to 1, 0, strict, modular or w4a8, "
            "or to several of those words with commas"
        )
    return Setting(True in meanings, *(word in words for word in Setting._fields[1:]))
