"""The vLLM plugin. Each of vLLM's processes calls `register`; CUBIN_LOADER_VLLM turns it on."""

from importlib.metadata import version

from cubin_loader import CubinLoaderError
from cubin_loader.integrations.engines.setting import read_setting, variable_of

__all__ = ["register"]

TESTED = "0.33.0"


def register() -> None:
    """Does nothing, and imports nothing, unless the plugin is turned on."""
    if not read_setting("vLLM").on:
        return
    from vllm import __version__ as found
    from vllm.logger import init_logger

    if found.partition("+")[0] != TESTED:
        message = "cubin-loader was tested with vLLM %s, and this is vLLM %s"
        init_logger("vllm.cubin_loader").warning_once(message, TESTED, found)
    try:
        from cubin_loader.integrations.vllm import hooks

        hooks.install(version("cubin-loader"))
    except (ImportError, AttributeError) as error:
        raise CubinLoaderError(
            f"cubin-loader cannot hook into vLLM {found}: {error}. "
            f"Install vLLM {TESTED}, or unset {variable_of('vLLM')}"
        ) from error
