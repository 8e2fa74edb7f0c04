"""GPTQ, and those that write its form or AWQ's.

Symmetric GPTQ is our INT4, transposed. Its zero is 8 whatever `qzeros` holds, since writers store
7 or 8 there without saying which.
"""

from cubin_loader.moe.checkpoint.files import no_kernel
from cubin_loader.moe.checkpoint.schemes.base import (
    Modules,
    Scheme,
    Settings,
    Writer,
    integer_block,
    pattern,
    reordered,
)


class Gptq(Writer):
    methods = ("gptq",)
    loads = "Symmetric INT4, with `dynamic` rules"
    refuses = "Zero points, other widths, `desc_act`"

    def scheme(self, module: str) -> Scheme:
        settings = dict(self.settings)
        for rule, changes in (settings.get("dynamic") or {}).items():
            if pattern(rule.removeprefix("-:").removeprefix("+:")).match(module):
                if rule.startswith("-:"):
                    return Scheme()
                settings |= changes
                break
        if (form := settings.get("checkpoint_format", "gptq")) not in ("gptq", "gptq_v2"):
            raise no_kernel(f"checkpoint_format is {form!r}", "that packing")
        return _scheme(module, settings)


class AutoRound(Writer):
    methods = ("auto-round",)
    loads = "Symmetric INT4 in GPTQ's packing, with `extra_config`"
    refuses = "Zero points, other widths and types, AWQ's packing"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._extra = settings.get("extra_config") or {}
        self._rules = [
            (Modules([f"re:.*(?:{key})" if "*" in key or "\\" in key else key]), changes)
            for key, changes in self._extra.items()
            if "*" in key or "\\" in key or ".experts." not in key
        ]

    def scheme(self, module: str) -> Scheme:
        matching = (changes for modules, changes in self._rules if module in modules)
        settings = {**self.settings, **(self._extra.get(module) or next(matching, {}))}
        if settings["bits"] >= 16:
            return Scheme()
        if (kind := settings.get("data_type", "int")) not in ("int", "int_sym"):
            raise no_kernel(f"data_type is {kind!r}", "AutoRound's types other than int")
        scheme = _scheme(module, settings)
        if "awq" in (packing := settings.get("packing_format", "")):
            raise no_kernel(f"packing_format is {packing!r}", "AWQ's packing")
        return scheme


class Awq(Writer):
    methods = ("awq",)
    loads = ""
    refuses = "Zero points, which it always has"

    def scheme(self, module: str) -> Scheme:
        raise no_kernel("quant_method is 'awq'", "INT4 with zero points")


def _scheme(module: str, settings: Settings) -> Scheme:
    group = settings.get("group_size")
    block = integer_block(module, settings.get("bits"), settings.get("sym", True), group)
    if settings.get("desc_act") and group != -1 and not settings.get("static_groups"):
        raise reordered("desc_act is true")
    rounded = "auto-round" in (settings["quant_method"], settings.get("provider"))
    stored = Scheme("int4", "qweight", "scales", block, per_element=8, transposed=True)
    return stored._replace(group_index="g_idx", signed_scales=rounded)
