"""MXFP4 as gpt-oss has it."""

from cubin_loader.moe.checkpoint.schemes.base import MXFP4, Scheme, Writer


class Mxfp4(Writer):
    methods = ("mxfp4",)
    loads = "MXFP4, as in gpt-oss"
    refuses = ""

    def scheme(self, module: str) -> Scheme:
        return Scheme("mxfp4", "blocks", "scales", MXFP4, per_element=2)
