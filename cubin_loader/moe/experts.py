"""The weights of one rank's experts, with all that says how to read them."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypedDict, Unpack, get_args

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.activation import Activation
from cubin_loader.moe.arguments import DTYPES
from cubin_loader.moe.formats import joining
from cubin_loader.moe.formats.base import Format
from cubin_loader.moe.formats.foreign import Foreign
from cubin_loader.moe.formats.fp8 import FP8_GROUP
from cubin_loader.moe.formats.packing import SCALE_TYPES, Layout, Prepared, prepare
from cubin_loader.moe.formats.table import DENSE, FORMATS, format_named
from cubin_loader.moe.formats.weights import Quantized
from cubin_loader.moe.records import Flat, flatten, record

Weights = Tensor | Quantized | Prepared | Foreign

SWIGLU = Activation.swiglu()


class ExpertOptions(TypedDict, total=False):
    activation: Activation
    layout: Layout
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    expert_offset: int
    total_experts: int | None
    hidden_size: int | None
    intermediate_size: int | None
    expert_map: Tensor | None
    shared_experts: int
    identity_experts: int
    fp8_activations: bool


# Passed explicitly, because torch.compile cannot trace an object that is a dataclass's default.
_DEFAULTS = ExpertOptions(activation=SWIGLU)


class Sizes(NamedTuple):
    """With every default filled in, and without padding."""

    dtype: torch.dtype
    local: int  # with the shared ones
    total: int  # that tokens choose from
    hidden: int
    intermediate: int
    shared: int = 0


@record
@dataclass(frozen=True, eq=False)
class Experts:
    """Make one with a class method. 16-bit and FP8 weights are used where they lie.

    `gate_up` is [experts, 2 * intermediate, hidden], and `down` is [experts, hidden, intermediate].
    16-bit ones may be transposed views. `layout` says where the gate's rows are; interleaved means
    even rows. For zero-padded weights, `hidden_size` and `intermediate_size` give the real sizes.

    A rank that holds some of the experts gives `expert_offset` and `total_experts`, or else an
    `expert_map`: int32 [total] or [total, replicas], with each expert's local index or -1. Token t
    reads column t % replicas. The last `shared_experts` of the local experts serve every token.
    The last `identity_experts` of all have no weights, and give back their input, on one rank.

    `fp8_activations` is W4A8: INT4 in groups of 128 then uses FP8 tensor cores, if faster.
    """

    gate_up: Weights
    down: Weights
    _: KW_ONLY
    dtype: torch.dtype | None = None  # of the hidden states and output, for quantized weights
    activation: Activation = SWIGLU
    layout: Layout = "gate_first"
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    expert_offset: int = 0
    total_experts: int | None = None
    hidden_size: int | None = None
    intermediate_size: int | None = None
    expert_map: Tensor | None = None
    shared_experts: int = 0
    identity_experts: int = 0
    fp8_activations: bool = False
    sizes: ClassVar[Sizes]  # each instance has its own of these two
    flat: ClassVar[Flat]

    @classmethod
    def bf16(cls, gate_up: Tensor, down: Tensor, **options: Unpack[ExpertOptions]) -> Self:
        arguments.check_tensor("gate_up", gate_up, [torch.bfloat16], _GATE_UP)
        return cls(gate_up, down, **_DEFAULTS | options)

    @classmethod
    def fp16(cls, gate_up: Tensor, down: Tensor, **options: Unpack[ExpertOptions]) -> Self:
        arguments.check_tensor("gate_up", gate_up, [torch.float16], _GATE_UP)
        return cls(gate_up, down, **_DEFAULTS | options)

    @classmethod
    def quantized(
        cls,
        gate_up: Quantized | Prepared,
        down: Quantized | Prepared,
        *,
        dtype: torch.dtype = torch.bfloat16,
        **options: Unpack[ExpertOptions],
    ) -> Self:
        """Weights that need `prepare` and have not had it are repacked here, into a copy."""
        arguments.check_choice("dtype", dtype, DTYPES)
        gated = getattr(options.get("activation"), "gated", True)
        gate_up = _ready(
            "gate_up", gate_up, options.get("layout", "gate_first") if gated else None, dtype
        )
        return cls(gate_up, _ready("down", down, None, dtype), dtype=dtype, **_DEFAULTS | options)

    def with_shared(self, shared: "Experts") -> Self:
        """A copy in which `shared`, in the same format, also serves every token.

        Its intermediate size may be any multiple of these experts'.
        """
        if not isinstance(shared, Experts) or Foreign in (type(self.down), type(shared.down)):
            raise TypeError("shared must be a moe.Experts, and neither in another library's layout")
        pieces, rest = divmod(shared.sizes.intermediate, width := self.sizes.intermediate)
        scale = getattr(shared.down, "scale", None)
        blocks = pieces > 1 and scale is not None and scale.shape[2:] not in ((), (1,))
        if rest or (blocks and width % FP8_GROUP):
            raise ValueError(
                f"the shared experts' intermediate size, {shared.sizes.intermediate}, cannot be "
                f"cut into pieces of {width} with whole blocks of scales; run them apart"
            )
        same = self.sizes.dtype, self.sizes.hidden, self.layout
        if (shared.sizes.dtype, shared.sizes.hidden, shared.layout) != same:
            raise ValueError(f"the shared experts need the dtype, hidden size and layout {same}")
        rows = joining.by_rows(pieces, 1 + halves_apart(self))
        cuts = dict.fromkeys(("gate_up", "gate_up_bias", "activation"), rows)
        cuts |= {"down": joining.by_columns(pieces), "down_bias": joining.once(pieces)}
        changes = {
            name: joining.joined(name, getattr(self, name), getattr(shared, name), cut)
            for name, cut in cuts.items()
        }
        count = self.shared_experts + pieces * shared.sizes.local
        return replace(self, **changes, shared_experts=count)

    def __post_init__(self) -> None:
        if not isinstance(self.activation, Activation):
            raise TypeError("activation must be a moe.Activation, such as Activation.swiglu()")
        arguments.check_choice("layout", self.layout, get_args(Layout))
        if not self.activation.gated and self.layout != "gate_first":
            raise ValueError(f"layout={self.layout!r} needs a gated activation")
        self._check_formats()
        self._check_activations()
        self._check_placement()
        self._spread_scales()
        object.__setattr__(self, "sizes", self._sizes())
        self._check_weights()
        self._check_range()
        device, local = self.gate_up.device, self.sizes.local
        for name, bias, weight in (
            ("gate_up_bias", self.gate_up_bias, self.gate_up),
            ("down_bias", self.down_bias, self.down),
        ):
            if bias is not None:
                arguments.check_tensor(name, bias, arguments.FLOATS, weight.shape[:2], device)
        for name, value in self.activation.constants().items():
            if isinstance(value, Tensor):
                arguments.check_tensor(name, value, [torch.float32], [local], device)
        object.__setattr__(self, "flat", flatten(self))

    def _spread_scales(self) -> None:
        """To the kernels, the two halves are the gate and the up."""
        for name in ("down",) if halves_apart(self) else ("gate_up", "down"):
            if isinstance(weights := getattr(self, name), Quantized) and weights.by_halves:
                object.__setattr__(self, name, weights.by_rows())

    def _sizes(self) -> Sizes:
        first, (local, _, hidden) = self.gate_up, self.gate_up.shape
        total = local - self.shared_experts + self.identity_experts
        total = total if self.expert_map is None else len(self.expert_map)
        return Sizes(
            first.dtype if isinstance(first, Tensor) else self.dtype or torch.bfloat16,
            local,
            total if self.total_experts is None else self.total_experts,
            hidden if self.hidden_size is None else self.hidden_size,
            self.down.shape[2] if self.intermediate_size is None else self.intermediate_size,
            self.shared_experts,
        )

    def _check_weights(self) -> None:
        gate_up, halves = self.gate_up, 2 if self.activation.gated else 1
        local, rows, hidden = gate_up.shape
        if rows % halves:
            raise ValueError(f"gate_up has {rows} rows, which is not as many for gate as for up")
        shape: list[int | str] = [
            local,
            hidden if self.hidden_size is None else "hidden",
            rows // halves if self.intermediate_size is None else "intermediate",
        ]
        arguments.check_shape("down", self.down.shape, shape)
        arguments.check_device("down", self.down.device, gate_up.device)
        step = (FORMATS["fp8"] if self.fp8_activations else format_of(gate_up)).size_step
        for name, size, room in (
            ("hidden_size", self.sizes.hidden, min(hidden, self.down.shape[1])),
            ("intermediate_size", self.sizes.intermediate, min(rows // halves, self.down.shape[2])),
        ):
            arguments.check_count(name, size, 1, min(room, arguments.MAX_WIDTH))
            if size % step:
                raise ValueError(
                    f"{name} must be a multiple of {step}, not {size}; pad it with zeros"
                )

    def _check_formats(self) -> None:
        gate_up, down = self.gate_up, self.down
        if isinstance(gate_up, Foreign):
            self._check_foreign(gate_up)
            return
        if not isinstance(gate_up, Quantized | Prepared):
            arguments.check_tensor("gate_up", gate_up, DTYPES, _GATE_UP)
            arguments.check_tensor(
                "down", down, [gate_up.dtype], ("experts", "hidden", "intermediate")
            )
            arguments.check_choice("dtype", self.dtype, (None, gate_up.dtype))
            return
        arguments.check_choice("dtype", dtype := self.dtype or torch.bfloat16, DTYPES)
        layouts = (self.layout if self.activation.gated else None, None)
        for name, weight, layout in zip(("gate_up", "down"), (gate_up, down), layouts, strict=True):
            if isinstance(weight, Tensor | Foreign) or type(weight) is not type(gate_up):
                raise TypeError("gate_up and down must both be FP8 from `fp8`, or neither be")
            if isinstance(weight, Quantized):
                if FORMATS[weight.format].packed:
                    raise TypeError(f"{name} is not prepared; use Experts.quantized")
            elif weight.layout != layout:
                raise ValueError(
                    f"{name} was prepared with layout={weight.layout!r}, and needs {layout!r}; "
                    "restore it, and prepare it again"
                )
            elif FORMATS[weight.format].scale_type_for(dtype) not in (
                None,
                SCALE_TYPES[weight.scale_type],
            ):
                raise ValueError(f"{name} has {weight.scale_type} scales, and dtype is {dtype}")

    def _check_activations(self) -> None:
        arguments.check_choice("fp8_activations", self.fp8_activations, (False, True))
        for name in ("gate_up", "down") if self.fp8_activations else ():
            if not takes_fp8_activations(weights := getattr(self, name)):
                group = getattr(weights, "group_size", None)
                kind = format_of(weights).name + (f" in groups of {group}" if group else "")
                raise ValueError(
                    f"fp8_activations needs prepared int4 in groups of a multiple of {FP8_GROUP}, "
                    f"and {name} is {kind}; leave the option out"
                )

    def _check_foreign(self, gate_up: Foreign) -> None:
        if not isinstance(down := self.down, Foreign) or down.format != gate_up.format:
            raise TypeError("gate_up and down must both have one format")
        dtypes = (torch.bfloat16,) if gate_up.format in ("dense", "int4") else DTYPES
        arguments.check_choice("dtype", self.dtype or torch.bfloat16, dtypes)
        gated = self.activation.gated
        # The kernels put a gate's channels in order, 16 at a time.
        if (
            down.interleaved
            or self.layout == "interleaved"
            or gate_up.interleaved != (gated and gate_up.shuffle == 32)
            or (gated and gate_up.shuffle and (gate_up.n % 32 or self._sizes().intermediate % 16))
        ):
            raise ValueError("no kernel reads a gate that is shuffled in this way")
        if gated and gate_up.n % 16:
            raise ValueError("gate_up must have a multiple of 8 rows each for gate and for up")

    def _check_placement(self) -> None:
        local = self.gate_up.shape[0]
        arguments.check_count("the number of experts in gate_up", local, 1, arguments.MAX_EXPERTS)
        most_shared = min(local, arguments.MAX_TOP_K) - 1
        arguments.check_count("shared_experts", self.shared_experts, 0, most_shared)
        arguments.check_count("identity_experts", self.identity_experts, 0, arguments.MAX_EXPERTS)
        if (places := self.expert_map) is None:
            return
        arguments.check_tensor("expert_map", places, [torch.int32], None, self.gate_up.device)
        total = "total experts" if self.total_experts is None else self.total_experts
        arguments.check_shape("expert_map", places.shape, (total, "replicas")[: places.ndim or 1])
        if not (places.numel() and places.is_contiguous()):
            raise ValueError("expert_map is used in place, so it must be contiguous, and not empty")
        if self.expert_offset != 0:
            raise ValueError("give expert_map or expert_offset, and not both")

    def _check_range(self) -> None:
        most = arguments.MAX_EXPERTS
        local = self.sizes.local - self.shared_experts if self.expert_map is None else 1
        local += self.identity_experts
        if self.expert_offset != 0 and self.total_experts is None:
            raise ValueError("expert_offset needs total_experts, the number on all ranks together")
        arguments.check_count("total_experts", self.sizes.total, local, most)
        arguments.check_count("expert_offset", self.expert_offset, 0, self.sizes.total - local)

    def by_half(self, per_row: Tensor) -> Tensor:
        """Views gate_up or its bias as [experts, half, channel, ...], halves in stored order."""
        if self.layout == "interleaved":
            split = torch.unflatten(per_row, 1, (-1, 2)).transpose(1, 2)
        else:
            split = torch.unflatten(per_row, 1, (2 if self.activation.gated else 1, -1))
        return split[:, :, : self.sizes.intermediate]


def _ready(
    name: str, weight: Quantized | Prepared, layout: Layout | None, dtype: torch.dtype
) -> Quantized | Prepared:
    if not isinstance(weight, Quantized | Prepared):
        raise TypeError(f"{name} must be a moe.Quantized, not {type(weight).__name__}")
    if isinstance(weight, Prepared) or not FORMATS[weight.format].packed:
        return weight
    if scale_type := FORMATS[weight.format].scale_type_for(dtype):
        weight = replace(weight, scale=weight.scale.to(scale_type))
    return prepare(weight, layout)


def halves_apart(experts: Experts) -> bool:
    """Whether gate_up has all the rows of one half, and then those of the other."""
    return experts.activation.gated and experts.layout != "interleaved"


def takes_fp8_activations(weights: Weights) -> bool:
    """Whether these can run as W4A8, which scales the sum of each 128 products as a whole."""
    return (
        isinstance(weights, Prepared)
        and weights.format == "int4"
        and weights.group_size % FP8_GROUP == 0
    )


def format_of(weights: Weights) -> Format:
    return DENSE if isinstance(weights, Tensor) else format_named(weights.format)


_GATE_UP = ("experts", "2 * intermediate", "hidden")
