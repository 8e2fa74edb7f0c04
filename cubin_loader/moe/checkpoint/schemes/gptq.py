"""GPTQ, and those that write its form or AWQ's.

GPTQ's codes are ours, transposed. If it is symmetric, its zero is the middle code whatever `qzeros`
holds, since writers store that or one less without saying which.
"""

from cubin_loader.moe.checkpoint.files import no_kernel
from cubin_loader.moe.checkpoint.schemes.base import (
    AWQ_PLACES,
    CHANNELS,
    WHOLE,
    Modules,
    Scheme,
    Settings,
    Writer,
    by_auto_round,
    fp8,
    integers,
    packed_fp4,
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
# Its other types that load, each with its bits. A name may have those too, as in `mx_fp4`.
_FLOATS = {
    ("fp", 8),
    ("nv_fp", 4),
    ("nv_fp_with_static_gs", 4),
    *((kind, bits) for kind in ("mx_fp", "mx_fp_rceil") for bits in (4, 8)),
}


class Gptq(Writer):
    methods = ("gptq",)
    loads = "INT4, with zero points or without, as `gptq` or `gptq_v2`; INT8; `dynamic` rules"
    refuses = "INT8 with zero points, other widths, `desc_act`"

    def _rule(self, module: str) -> str | None:
        rules = self.settings.get("dynamic") or ()
        bare = ((rule, rule.removeprefix("-:").removeprefix("+:")) for rule in rules)
        return next((rule for rule, text in bare if pattern(text).match(module)), None)

    def singles_out(self, module: str) -> bool:
        return self._rule(module) is not None

    def scheme(self, module: str) -> Scheme:
        settings = dict(self.settings)
        if (rule := self._rule(module)) is not None:
            if rule.startswith("-:"):
                return Scheme()
            settings |= settings["dynamic"][rule]
        form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if form not in ("gptq", "gptq_v2"):
            raise no_kernel(f"checkpoint_format is {form!r}", "that packing")
        return _scheme(module, settings, form)


class AutoRound(Writer):
    methods = ("auto-round",)
    loads = (
        "INT4, with zero points or without, in GPTQ's packing or AWQ's; INT8; FP8 by tensor, "
        "channel or block; MXFP8; MXFP4; NVFP4; `extra_config`"
    )
    refuses = "INT8 with zero points, other widths and types, rotations"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._extra: dict[str, Settings] = settings.get("extra_config") or {}
        rules = [
            (f"re:.*(?:{key})" if "*" in key or "\\" in key else key, changes)
            for key, changes in self._extra.items()
            if "*" in key or "\\" in key or ".experts." not in key
        ]
        self._rules = [(Modules([entry]), changes) for entry, changes in rules]
        # There may be hundreds of rules, and most experts match none.
        self._ruled = Modules(entry for entry, _ in rules)

    def _changes(self, module: str) -> Settings:
        if (own := self._extra.get(module)) or module not in self._ruled:
            return own or {}
        return next(changes for modules, changes in self._rules if module in modules)

    def singles_out(self, module: str) -> bool:
        return bool(self._changes(module))

    def scheme(self, module: str) -> Scheme:
        settings = {**self.settings, **self._changes(module)}
        if settings["bits"] >= 16:
            return Scheme()
        if settings.get("data_type", "int") not in ("int", "int_sym", "int_asym"):
            return _floats(module, settings)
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


def _floats(module: str, settings: Settings) -> Scheme:
    """AutoRound's. A group of 0 is the whole matrix, one of -1 a row, and a list is a block."""
    kind, bits, group = settings["data_type"], settings["bits"], settings["group_size"]
    if (kind.replace(f"fp{bits}", "fp"), bits) not in _FLOATS:
        cause = f"data_type is {kind!r}, of {bits} bits"
        raise no_kernel(cause, "AutoRound's types other than int, FP8, MXFP8, MXFP4 and NVFP4")
    block = group if isinstance(group, list) else {0: WHOLE, -1: CHANNELS}.get(group, (1, group))
    if bits == 4:
        return packed_fp4(module, (block[0], block[1]))
    static = settings.get("act_bits") == 8 and settings.get("act_dynamic") is False
    stored = fp8(module, block, "input_scale" if static else None)
    return stored._replace(scale="weight_scale|weight_scale_inv")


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
        signed_scales=by_auto_round(settings),
        zeros_less_one=form == "gptq",
        row_places=AWQ_PLACES if form == "awq" else None,
    )
