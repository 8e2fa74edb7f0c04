"""The SGLang plugin. Each of its processes calls `register`; CUBIN_LOADER_SGLANG turns it on."""

import logging
from importlib.metadata import version

from cubin_loader import CubinLoaderError
from cubin_loader.integrations.engines.setting import read_setting, variable_of
from cubin_loader.integrations.sglang.releases import TESTED

__all__ = ["register"]

ENGINE = "SGLang"


def register() -> None:
    """Does nothing, and imports nothing, unless the plugin is turned on."""
    if not read_setting(ENGINE).on:
        return
    if (found := version("sglang")).partition("+")[0] not in TESTED:
        message = "cubin-loader was tested with SGLang %s, and this is SGLang %s"
        logging.getLogger("sglang.cubin_loader").warning(message, " and ".join(TESTED), found)
    try:
        from cubin_loader.integrations.sglang import hooks

        hooks.install()
    except (ImportError, AttributeError) as error:
        raise CubinLoaderError(
            f"cubin-loader cannot hook into SGLang {found}: {error}. "
            f"Install SGLang {' or '.join(TESTED)}, or unset {variable_of(ENGINE)}"
        ) from error
