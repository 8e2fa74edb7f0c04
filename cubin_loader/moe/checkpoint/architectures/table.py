"""Every known `model_type`."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from cubin_loader.moe.checkpoint.architectures.base import Architecture
from cubin_loader.moe.checkpoint.files import CheckpointError

_BIAS = "e_score_correction_bias"

_MIXTRAL = Architecture(score="softmax", normalize=True)
_OLMOE = Architecture(score="softmax", normalize="norm_topk_prob")
_V3 = Architecture(
    score="sigmoid",
    normalize="norm_topk_prob",
    scale="routed_scaling_factor",
    groups="top_two",
    selection_bias=(f"gate.{_BIAS}",),
)
_V2 = Architecture(  # transformers does not read its norm_topk_prob
    score="softmax",
    normalize=False,
    scale="routed_scaling_factor",
    groups="maximum",
    defaults={"topk_method": "greedy"},
)
_GEMMA = replace(
    _MIXTRAL,
    router=("router.proj",),
    router_norm="router.scale",
    expert_scale="router.per_expert_scale",
)
_KOLIBRI = Architecture(
    score="sigmoid",
    normalize="norm_topk_prob",
    experts=("mlp.experts",),
    router=("mlp.gate",),
    shared=("mlp.shared_experts",),
    selection_bias=("moe.router.expert_bias", f"mlp.gate.{_BIAS}"),
    bias_on="logit",
)
_QWEN2 = replace(_OLMOE, shared_gate="shared_expert_gate")
_MINIMAX = Architecture(
    score="sigmoid",
    normalize=True,
    selection_bias=(_BIAS, f"gate.{_BIAS}"),
    selection_bias_if="use_routing_bias",
    defaults={"use_routing_bias": True},
)
_GRANITE_SHARED = replace(
    _MIXTRAL,
    experts=("block_sparse_moe.input_linear", "block_sparse_moe.experts"),
    router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    shared=("shared_mlp",),
)
_OSS = replace(
    _MIXTRAL,
    activation="swigluoai",
    limit="swiglu_limit",
    biased=True,
    defaults={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)
_STEP = Architecture(
    score="sigmoid",
    normalize="norm_expert_weight",
    scale="moe_router_scaling_factor",
    limit="swiglu_limits",
    shared_limit="swiglu_limits_shared",
    limit_after_silu=True,
    experts=("moe", "experts"),
    router=("moe.gate", "gate"),
    selection_bias=("moe.router_bias", f"gate.{_BIAS}"),
    selection_bias_if="use_moe_router_bias",
    shared=("share_expert", "shared_experts"),
    defaults={
        "hidden_act": "silu",
        "norm_expert_weight": True,
        "use_moe_router_bias": True,
        "swiglu_limits": 0,
        "swiglu_limits_shared": 0,
    },
)

ARCHITECTURES: dict[str, Architecture] = {
    "afmoe": Architecture(
        score="sigmoid",
        normalize=True,
        scale="route_scale",
        router=("router.gate",),
        selection_bias=("expert_bias",),
    ),
    "aria": replace(_MIXTRAL, activation="silu"),
    "axk2": replace(_V3, defaults={"n_group": 1, "topk_group": 1}),
    "beam": _V3,
    "cohere2_moe": Architecture(
        score="sigmoid",
        normalize="norm_topk_prob",
        averaged=True,
        defaults={"norm_topk_prob": True},
    ),
    "deepseek_ocr2": _V2,
    "deepseek_v2": _V2,
    "deepseek_v3": _V3,
    "deepseek_v32": _V3,
    "deepseek_v4": Architecture(
        score="sqrt_softplus",
        normalize=True,
        scale="routed_scaling_factor",
        limit="swiglu_limit",
        shared_limit="swiglu_limit",
        selection_bias=("gate.bias", f"gate.{_BIAS}"),
        table="gate.tid2eid",
        defaults={"swiglu_limit": 10.0},
    ),
    "diffusion_gemma": replace(_GEMMA, layers="model.decoder.layers"),
    "dots1": _V3,
    "dots3_note": _V3,
    "ernie4_5_moe": replace(
        _MIXTRAL, selection_bias=(f"moe_statics.{_BIAS}", f"gate.moe_statics.{_BIAS}")
    ),
    "exaone_moe": replace(_V3, selection_bias=(_BIAS, f"gate.{_BIAS}")),
    "flex_olmo": _OLMOE,
    "flint": Architecture(score="sigmoid", normalize="norm_topk_prob"),
    "gemma4": _GEMMA,
    "glm4_moe": _V3,
    "glm4_moe_lite": replace(
        _V3, defaults={"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "hidden_act": "silu"}
    ),
    "glm4v_moe": _V3,
    "glm5_next": replace(_V3, limit="swiglu_limit", shared_limit="swiglu_limit"),
    "glm_moe_dsa": _V3,
    "gpt_oss": replace(_OSS, interleaved=True),
    "granitemoe": _MIXTRAL,
    "granitemoe_swa": _GRANITE_SHARED,
    "granitemoehybrid": _GRANITE_SHARED,
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": replace(_MIXTRAL, router=("gate.wg",), shared=("shared_mlp",)),
    "hy_v3": Architecture(
        score="sigmoid",
        normalize=True,
        scale="router_scaling_factor",
        router=("router.gate", "gate"),
        selection_bias=("expert_bias", _BIAS),
        shared=("shared_mlp", "shared_experts"),
    ),
    "hy_v4": replace(_V3, limit="swiglu_limit"),
    "hy_v4_vl": replace(_V3, limit="swiglu_limit"),
    "jamba": Architecture(score="softmax", normalize=False),
    "kimi_k2": _V3,
    "kimi_linear": replace(
        _V3,
        normalize="moe_renormalize",
        latent=("routed_expert_down_proj", "routed_expert_up_proj"),
        latent_norm="routed_expert_norm",
    ),
    "kolibri1": _KOLIBRI,
    "kolibri1_1": _KOLIBRI,
    "laguna": Architecture(
        score="sigmoid",
        normalize=True,
        scale="moe_routed_scaling_factor",
        scale_input="moe_apply_router_weight_on_input",
        logit_cap="moe_router_logit_softcapping",
        selection_bias=(f"experts.{_BIAS}", f"gate.{_BIAS}"),
        defaults={
            "hidden_act": "silu",
            "moe_routed_scaling_factor": 1.0,
            "moe_apply_router_weight_on_input": False,
            "moe_router_logit_softcapping": 0.0,
        },
    ),
    "lara_mini": _OLMOE,
    "lfm2_moe": replace(
        _V3,
        groups=None,
        epsilon=1e-6,
        activation="silu",
        selection_bias=("expert_bias",),
        selection_bias_if="use_expert_bias",
    ),
    "llama4": Architecture(
        score="sigmoid", normalize=False, scale_input=True, defaults={"hidden_act": "silu"}
    ),
    "longcat_flash": Architecture(
        score="softmax",
        normalize=False,
        scale="routed_scaling_factor",
        identity_experts="zero_expert_num",
        router=("router.classifier",),
        selection_bias=(f"router.{_BIAS}",),
        defaults={"hidden_act": "silu", "zero_expert_num": 0},
    ),
    "mellum": _OLMOE,
    "mimo_v2_flash": replace(_V3, defaults={"routed_scaling_factor": 1.0}),
    "minicpm5_moe": _V3,
    "minimax": _MIXTRAL,
    "minimax_m2": _MINIMAX,
    "minimax_m3_vl": replace(
        _MINIMAX,
        scale="routed_scaling_factor",
        activation="swigluoai",
        limit="swiglu_limit",
        shared_limit="swiglu_limit",
    ),
    "mistral4": replace(_V3, score="softmax", selection_bias=()),
    "mistral_large4": replace(_V3, score="softmax", normalize=True, selection_bias=()),
    "mixtral": _MIXTRAL,
    "nemotron_h": replace(
        _V3, latent=("fc1_latent_proj", "fc2_latent_proj"), keys={"activation": "mlp_hidden_act"}
    ),
    "olmoe": _OLMOE,
    "openai_privacy_filter": _OSS,
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe": replace(_MIXTRAL, shared_gate="shared_expert_gate"),
    "qwen3_moe": _OLMOE,
    "qwen3_next": _QWEN2,
    "qwen3_omni_moe": replace(_OLMOE, layers="thinker.model.layers"),
    "qwen3_vl_moe": _MIXTRAL,
    "qwen4_exp": _QWEN2,
    "qwen4_moe": _QWEN2,
    "solar_open": _V3,
    "step3p5": _STEP,
    "step3p7": _STEP,
    "unlimited_ocr": _V2,
}

# Settings that these types' blocks read, and that their rows take to have the usual value.
_ASSUMED = {"aria": ("hidden_act", "silu"), "ernie4_5_moe": ("moe_norm_min", 1e-12)}

_OWN_ROUTER = "Route the tokens yourself, and give `moe.fused_experts` the ids and the weights"
_OWN_TENSORS = "Read its tensors yourself, and make a `moe.Experts` of them"
# These are like no known type, though their tensors may be. Each has its cause and its remedy.
REFUSED = {
    "axk1": (
        "its block ends in an RMS norm",
        "Load it with the architecture `deepseek_v3`, and apply `post_mlp_layernorm` to the sum",
    ),
    "dbrx": ("all its experts lie end to end in one matrix", _OWN_TENSORS),
    "ergo": ("each of its experts ends in a norm", "Use transformers' own experts"),
    "ernie4_5_vl_moe": ("it has one set of experts for text and one for images", _OWN_TENSORS),
    "inkling": ("its router normalizes the shared experts' weights with the others", _OWN_ROUTER),
    "jetmoe": ("its block adds a bias, and its attention has experts too", _OWN_TENSORS),
    "muse_spark": ("it scales its logits, and has a norm before its latent experts", _OWN_TENSORS),
    "phimoe": ("it routes by SparseMixer", _OWN_ROUTER),
    "zaya": ("its router is a network that reads the layer before", _OWN_ROUTER),
}


def architecture_of(
    given: Architecture | str | None, text: Mapping[str, Any], outer: Mapping[str, Any]
) -> tuple[str, Architecture]:
    """With its name. A text model's own type comes before that of the model around it."""
    if given is not None and not isinstance(given, Architecture | str):
        raise TypeError("architecture must be a moe.Architecture, or a known model_type")
    name = str(text.get("model_type") or outer.get("model_type"))
    if isinstance(given, Architecture):
        return name, described(msgspec.to_builtins(given))
    kind = (name := given or name).removesuffix("_text")
    if kind in REFUSED:
        raise CheckpointError(f"model_type {name!r} cannot be loaded: {'. '.join(REFUSED[kind])}")
    if (found := ARCHITECTURES.get(kind)) is None:
        raise CheckpointError(
            f"the routing of model_type {name!r} is not known. Give as `architecture` a "
            f"moe.Architecture, or the type that it is like: {', '.join(ARCHITECTURES)}"
        )
    key, usual = _ASSUMED.get(kind, ("", None))
    if text.get(key) not in (None, usual):
        raise CheckpointError(
            f"{key} is {text[key]!r}, and only {usual!r} is known for this type. "
            "Describe the model with a moe.Architecture"
        )
    return name, _cohere(found, text) if kind == "cohere2_moe" else found


def _cohere(model: Architecture, text: Mapping[str, Any]) -> Architecture:
    """Its config chooses among kinds of block."""
    if text.get("expert_selection_fn") != "sigmoid":
        model = replace(model, score="softmax", normalize=True)
    summed = text.get("shared_expert_combination_strategy") == "sum"
    averaged = bool(text.get("num_shared_experts")) and not summed
    return replace(model, averaged=averaged, keys={"score": "expert_selection_fn"})


def described(fields: Mapping[str, Any]) -> Architecture:
    try:
        return msgspec.convert(fields, Architecture)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"the architecture is not valid: {error}") from None
