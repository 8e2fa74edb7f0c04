"""How a token's logits choose its experts and their weights."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, Self, get_args

from torch import Tensor

from cubin_loader.moe import arguments
from cubin_loader.moe.records import Flat, flatten, record

Score = Literal["logit", "softmax", "sigmoid"]
BiasOn = Literal["score", "logit"]

MAX_GROUPS = 32


@record
@dataclass(frozen=True, eq=False)
class Routing:
    """A routing method, as a few independent choices. The class methods name the usual ones.

    Experts are ranked by score plus `bias`, or by logit plus `bias`. The lowest index wins a tie,
    and NaN ranks last. With `groups`, only the `top_groups` whose two best experts sum highest
    take part. A weight is the chosen expert's score, never with the bias; with `normalize` it is
    divided by their sum; then it is multiplied by `scale`. It multiplies the expert's output or,
    with `scale_input`, its input.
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
        object.__setattr__(self, "flat", flatten(self, "routing"))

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

    def check_logits(self, logits: Tensor) -> None:
        arguments.check_tensor("logits", logits, arguments.FLOATS, ("tokens", "experts"))
        experts = logits.shape[1]
        if not 1 <= experts <= arguments.MAX_EXPERTS:
            raise ValueError(f"logits has {experts} experts; the limit is {arguments.MAX_EXPERTS}")
        if self.bias is not None:
            arguments.check_tensor("bias", self.bias, arguments.FLOATS, (experts,), logits.device)
        if self.groups > 1 and (experts % self.groups or experts < 2 * self.groups):
            raise ValueError(
                f"groups={self.groups} must split the {experts} experts evenly, two or more to each"
            )
        if self.top_k > experts // self.groups * self.top_groups:
            choices = experts // self.groups * self.top_groups
            raise ValueError(
                f"top_k={self.top_k} is more than the {choices} experts to choose from"
            )
