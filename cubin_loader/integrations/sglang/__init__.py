"""The SGLang plugin. Each of its processes calls `register`; CUBIN_LOADER_SGLANG turns it on."""

import logging
from importlib.metadata import version

from cubin_loader import CubinLoaderError
from cubin_loader.integrations.engines.setting import read_setting, variable_of

__all__ = ["register"]

ENGINE, TESTED = "SGLang", "1.0.1"


def register() -> None:
    """Does nothing, and imports nothing, unless the plugin is turned on."""
    if not read_setting(ENGINE).on:
        return
    if (found := version("sglang")).partition("+")[0] != TESTED:
        message = "cubin-loader was tested with SGLang %s, and this is SGLang %s"
        logging.getLogger("sglang.cubin_loader").warning(message, TESTED, found)
    try:
        from cubin_loader.integrations.sglang import hooks

        hooks.install()
    except (ImportError, AttributeError) as error:
        raise CubinLoaderError(
            f"cubin-loader cannot hook into SGLang {found}: {error}. "
            f"Install SGLang {TESTED}, or unset {variable_of(ENGINE)}"
        ) from error
