"""GPTQ, and those that write its form or AWQ's.

GPTQ's codes are ours, transposed. If it is symmetric, its zero is the middle code whatever `qzeros`
holds, since writers store that or one less without saying which.
"""

from cubin_loader.moe.checkpoint.files import no_kernel
from cubin_loader.moe.checkpoint.schemes.base import (
    AWQ_PLACES,
    Modules,
    Scheme,
    Settings,
    Writer,
    integers,
    pattern,
    reordered,
)

# AutoRound's names for the forms.
_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}


class Gptq(Writer):
    methods = ("gptq",)
    loads = "INT4, with zero points or without, as `gptq` or `gptq_v2`; INT8; `dynamic` rules"
    refuses = "INT8 with zero points, other widths, `desc_act`"

    def scheme(self, module: str) -> Scheme:
        settings = dict(self.settings)
        for rule, changes in (settings.get("dynamic") or {}).items():
            if pattern(rule.removeprefix("-:").removeprefix("+:")).match(module):
                if rule.startswith("-:"):
                    return Scheme()
                settings |= changes
                break
        form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if form not in ("gptq", "gptq_v2"):
            raise no_kernel(f"checkpoint_format is {form!r}", "that packing")
        return _scheme(module, settings, form)


class AutoRound(Writer):
    methods = ("auto-round",)
    loads = "INT4, with zero points or without, in GPTQ's packing or AWQ's; INT8; `extra_config`"
    refuses = "INT8 with zero points, other widths and types"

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
        if (kind := settings.get("data_type", "int")) not in ("int", "int_sym", "int_asym"):
            raise no_kernel(f"data_type is {kind!r}", "AutoRound's types other than int")
        packing = settings.get("packing_format") or settings.get("backend") or ""
        # With no zero points, all packings but AWQ's are alike.
        alike = "gptq" if settings.get("sym", True) else None
        if not (form := "awq" if "awq" in packing else _PACKINGS.get(packing, alike)):
            raise no_kernel(f"packing_format is {packing!r}", f"any but {', '.join(_PACKINGS)}")
        return _scheme(module, settings, form)


class Awq(Writer):
    methods = ("awq",)
    loads = "INT4 with zero points, in the version `gemm`"
    refuses = "Other widths and versions"

    def scheme(self, module: str) -> Scheme:
        settings = self.settings
        for key in ("version", "format"):
            if (version := settings.get(key) or "gemm").lower() != "gemm":
                raise no_kernel(f"AWQ's {key} is {version!r}", "any packing but `gemm`")
        # Its kernels read `qzeros` whatever `zero_point` says.
        return _scheme(module, {"bits": 4, "group_size": 128, **settings, "sym": False}, "awq")


def _scheme(module: str, settings: Settings, form: str) -> Scheme:
    bits, group = settings.get("bits"), settings.get("group_size")
    if form == "awq" and bits != 4:
        raise no_kernel(f"{module} has {bits} bits in AWQ's packing", "any but 4 there")
    stored = integers(module, bits, group, None if settings.get("sym", True) else "qzeros")
    if settings.get("desc_act") and group != -1 and not settings.get("static_groups"):
        raise reordered("desc_act is true")
    return stored._replace(
        data="qweight",
        scale="scales",
        transposed=True,
        group_index="g_idx",
        signed_scales="auto-round" in (settings["quant_method"], settings.get("provider")),
        zeros_less_one=form == "gptq",
        row_places=AWQ_PLACES if form == "awq" else None,
    )
