"""How a token's logits choose its experts and their weights."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, Self, get_args

import torch
from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.records import Flat, flatten, record

Score = Literal["logit", "softmax", "sigmoid", "sqrt_softplus"]
BiasOn = Literal["score", "logit"]
GroupScore = Literal["top_two", "maximum"]

MAX_GROUPS = 32
EPSILON = 1e-20

_INDEX_TYPES = (torch.int32, torch.int64)
_MOST_ENTRIES = (1 << 31) - 1  # of a table, which the kernel numbers with an int


@record
@dataclass(frozen=True, eq=False)
class Routing:
    """A routing method, as a few independent choices. The class methods name the usual ones.

    Experts are ranked by score plus `bias`, or by logit plus `bias`. The lowest index wins a tie,
    and NaN ranks last. With `groups`, only the `top_groups` take part whose two best experts sum
    highest, or whose `maximum` is. A `table`, [vocabulary, top_k], takes the place of the ranking:
    a token's experts are the row that the call's `token_ids` name.

    A weight is the chosen expert's score, never with the bias; with `normalize` it is divided by
    their sum plus `epsilon`; then it is multiplied by `scale` and by that expert's `expert_scale`.
    It multiplies the expert's output or, with `scale_input`, its input. A `logit_cap` of c first
    turns each logit z into c * tanh(z / c).
    """

    top_k: int
    score: Score
    _: KW_ONLY
    normalize: bool
    scale: float = 1.0
    bias: Tensor | None = None
    bias_on: BiasOn = "score"
    groups: int = 1
    top_groups: int = 1
    scale_input: bool = False
    group_score: GroupScore = "top_two"
    epsilon: float = EPSILON
    logit_cap: float = 0.0
    expert_scale: Tensor | None = None
    table: Tensor | None = None
    flat: ClassVar[Flat]  # each instance's own

    def __post_init__(self) -> None:
        arguments.check_count("top_k", self.top_k, 1, arguments.MAX_TOP_K)
        arguments.check_choice("score", self.score, get_args(Score))
        arguments.check_choice("normalize", self.normalize, (True, False))
        arguments.check_number("scale", self.scale)
        arguments.check_choice("bias_on", self.bias_on, get_args(BiasOn))
        arguments.check_count("groups", self.groups, 1, MAX_GROUPS)
        arguments.check_count("top_groups", self.top_groups, 1, self.groups)
        arguments.check_choice("scale_input", self.scale_input, (True, False))
        if self.bias is not None or self.bias_on == "logit":
            arguments.check_tensor("bias", self.bias, arguments.FLOATS, ["experts"])
        self._check_extras()
        object.__setattr__(self, "flat", flatten(self, "routing"))

    def _check_extras(self) -> None:
        arguments.check_choice("group_score", self.group_score, get_args(GroupScore))
        for name, value in (("epsilon", self.epsilon), ("logit_cap", self.logit_cap)):
            arguments.check_number(name, value)
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, and is {value}")
        if self.epsilon != EPSILON and self.score == "softmax":
            raise ValueError("a softmax over the chosen experts needs no epsilon")
        if self.expert_scale is not None:
            arguments.check_tensor("expert_scale", self.expert_scale, arguments.FLOATS, ["experts"])
        if (table := self.table) is None:
            return
        arguments.check_tensor("table", table, _INDEX_TYPES, ("vocabulary", self.top_k))
        arguments.check_count("the size of table", table.numel(), 1, _MOST_ENTRIES)
        if not table.is_contiguous():
            raise ValueError("table is used in place, so it must be contiguous")
        if self.bias is not None or self.groups > 1:
            raise ValueError("a table chooses the experts, so it takes no bias and no groups")

    @classmethod
    def softmax(cls, top_k: int, *, scale: float = 1.0) -> Self:
        """Softmax over all experts, as in OLMoE. The weights sum to less than 1."""
        return cls(top_k, "softmax", normalize=False, scale=scale)

    @classmethod
    def renormalize(cls, top_k: int, *, scale: float = 1.0) -> Self:
        """Softmax over the chosen experts, as in Mixtral, Qwen3, gpt-oss and Granite."""
        return cls(top_k, "softmax", normalize=True, scale=scale)

    @classmethod
    def deepseek_v3(
        cls,
        top_k: int,
        *,
        groups: int,
        top_groups: int,
        bias: Tensor | None,
        scale: float,
        normalize: bool = True,
    ) -> Self:
        """DeepSeek-V3. With one group, also Kimi K2 and GLM-4.5."""
        return cls(
            top_k,
            "sigmoid",
            normalize=normalize,
            scale=scale,
            bias=bias,
            groups=groups,
            top_groups=top_groups,
        )

    @classmethod
    def deepseek_v2(cls, top_k: int, *, groups: int, top_groups: int, scale: float) -> Self:
        """Softmax over all experts, chosen within the groups that have the highest maximum."""
        return cls(
            top_k,
            "softmax",
            normalize=False,
            scale=scale,
            groups=groups,
            top_groups=top_groups,
            group_score="maximum",
        )

    @classmethod
    def deepseek_v4(
        cls, top_k: int, *, scale: float, bias: Tensor | None = None, table: Tensor | None = None
    ) -> Self:
        """The root of the softplus, normalized. The first layers have a table, the rest a bias."""
        return cls(top_k, "sqrt_softplus", normalize=True, scale=scale, bias=bias, table=table)

    @classmethod
    def llama4(cls) -> Self:
        """One expert, whose input is scaled by the sigmoid of its logit."""
        return cls(1, "sigmoid", normalize=False, scale_input=True)

    @classmethod
    def top_logits(cls, top_k: int, *, scale: float = 1.0) -> Self:
        """The weights are the logits themselves."""
        return cls(top_k, "logit", normalize=False, scale=scale)

    @classmethod
    def sigmoid(
        cls, top_k: int, *, normalize: bool, bias: Tensor | None = None, scale: float = 1.0
    ) -> Self:
        """Sigmoid scores. With a bias and `normalize`, this is MiniMax-M2."""
        return cls(top_k, "sigmoid", normalize=normalize, scale=scale, bias=bias)

    @classmethod
    def logit_bias_sigmoid(
        cls, top_k: int, *, normalize: bool, bias: Tensor, scale: float = 1.0
    ) -> Self:
        """Sigmoid weights, with the experts ranked by logit plus bias."""
        return cls(top_k, "sigmoid", normalize=normalize, scale=scale, bias=bias, bias_on="logit")

    @property
    def ranks_by_score(self) -> bool:
        """Otherwise the logit gives the same order, and does not saturate."""
        return self.bias_on == "score" and (self.bias is not None or self.groups > 1)

    @property
    def is_extended(self) -> bool:
        """Whether it needs more than the usual routing kernels have."""
        return (
            self.score == "sqrt_softplus"
            or (self.group_score == "maximum" and self.groups > 1)
            or (self.epsilon != EPSILON and self.normalize)
            or self.logit_cap > 0
            or self.expert_scale is not None
            or self.table is not None
        )

    def check_token_ids(self, token_ids: Tensor | None, logits: Tensor) -> None:
        """After `check_logits`. A rule with no table takes them too, as its model's layers do."""
        if token_ids is not None:
            shape = (logits.shape[0],)
            arguments.check_tensor("token_ids", token_ids, _INDEX_TYPES, shape, logits.device)
        elif self.table is not None:
            raise TypeError("this routing has a table, so the call needs token_ids")

    def check_logits(self, logits: Tensor) -> None:
        arguments.check_tensor("logits", logits, arguments.FLOATS, ("tokens", "experts"))
        experts = logits.shape[1]
        if not 1 <= experts <= arguments.MAX_EXPERTS:
            raise ValueError(f"logits has {experts} experts; the limit is {arguments.MAX_EXPERTS}")
        for name, each in (("bias", self.bias), ("expert_scale", self.expert_scale)):
            if each is not None:
                arguments.check_tensor(name, each, arguments.FLOATS, (experts,), logits.device)
        if self.table is not None:
            arguments.check_device("table", self.table.device, logits.device)
        if self.groups > 1 and (experts % self.groups or experts < 2 * self.groups):
            raise ValueError(
                f"groups={self.groups} must split the {experts} experts evenly, two or more to each"
            )
        if self.top_k > experts // self.groups * self.top_groups:
            choices = experts // self.groups * self.top_groups
            raise ValueError(
                f"top_k={self.top_k} is more than the {choices} experts to choose from"
            )
