"""The terms in which an architecture is described, and its configuration read in those terms."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from cubin_loader.moe.checkpoint.files import CheckpointError
from cubin_loader.moe.routing.rule import EPSILON, BiasOn, GroupScore, Score

T = TypeVar("T")

# Each setting's usual keys, in the order in which they are tried.
KEYS = {
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "hidden": ("hidden_size",),
    "intermediate": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    "latent": ("moe_latent_size", "routed_expert_hidden_size"),
    "layers": ("num_hidden_layers", "num_layers"),
    "activation": ("hidden_act", "hidden_activation", "mlp_hidden_act"),
    "groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group",),
    "score": ("scoring_func", "moe_router_activation_func", "moe_router_activation"),
}


class Architecture(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a model routes, and what it calls its tensors. docs/checkpoints.md has each field.

    Text in the place of a number or a truth value is a key of config.json. Tensors are named from
    the module that holds the experts, and the first name that the checkpoint has is taken.
    """

    score: Score
    normalize: bool | str
    scale: float | str = 1.0
    groups: GroupScore | None = None
    scale_input: bool | str = False
    logit_cap: float | str = 0.0
    epsilon: float = EPSILON
    identity_experts: int | str = 0
    averaged: bool = False

    activation: str | None = None
    limit: float | str | None = None
    shared_limit: float | str | None = None
    limit_after_silu: bool = False
    interleaved: bool = False
    biased: bool = False

    layers: str | None = None
    experts: tuple[str, ...] = ("experts", "input_linear")
    projections: Annotated[tuple[str, ...], msgspec.Meta(min_length=2, max_length=3)] | None = None
    router: tuple[str, ...] = ("gate", "router", "router.layer")
    router_norm: str | None = None
    selection_bias: tuple[str, ...] = ()
    selection_bias_if: bool | str = True
    bias_on: BiasOn = "score"
    expert_scale: str | None = None
    table: str | None = None
    shared: tuple[str, ...] = ("shared_experts", "shared_expert")
    shared_gate: str | None = None
    latent: tuple[str, str] | None = None
    latent_norm: str | None = None

    keys: dict[str, str] = {}
    defaults: dict[str, Any] = {}


class Config:
    """The text model's settings. A null is the same as a missing key, and a list goes by layer."""

    def __init__(
        self, values: Mapping[str, Any], architecture: Architecture, layer: int | None = None
    ) -> None:
        self.architecture, self.layer = architecture, layer
        self._values = architecture.defaults | {k: v for k, v in values.items() if v is not None}

    def of_layer(self, layer: int) -> "Config":
        return Config(self._values, self.architecture, layer)

    def has(self, setting: str) -> bool:
        return any(key in self._values for key in self._keys(setting))

    def get(self, setting: object, kind: type[T]) -> T:
        """`setting` is one of KEYS, another key, or the value itself."""
        key, value = "the architecture's value", setting
        if isinstance(setting, str):
            keys = self._keys(setting)
            if not self.has(setting):
                raise CheckpointError(f"config.json lacks {' or '.join(keys)}")
            key = next(key for key in keys if key in self._values)
            value = self._values[key]
        if (layer := self.layer) is not None and isinstance(value, list):
            value = (value[layer] if layer < len(value) else None) or 0
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{key} in config.json is {value!r}: {error}") from None

    def size(self, setting: str) -> int:
        if (size := self.get(setting, int)) < 1:
            raise CheckpointError(f"{self.key(setting)} in config.json is {size}, not 1 or more")
        return size

    def key(self, setting: str) -> str:
        return next((key for key in self._keys(setting) if key in self._values), setting)

    def _keys(self, setting: str) -> tuple[str, ...]:
        renamed = self.architecture.keys.get(setting)
        return (renamed,) if renamed else KEYS.get(setting, (setting,))
