"""Small random models on disk, in every scheme.

An expert's weight is a small integer times a short scale, which each scheme holds exactly. So one
architecture and seed is the same model in all of them, and its BF16 weights judge the others.
"""

import json
import re
from dataclasses import dataclass
from functools import cache

import torch
from safetensors.torch import save_file

from cubin_loader import moe
from cubin_loader.moe.testing.check import TOLERANCE, UNROUNDED_TOLERANCE
from support.engine_schemes import EXPERTS, SCHEMES, Matrix, gpt_oss_experts, modelopt_fused

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, TOP_K = 512, 4
W4A8_WIDTH, W4A8_TOKENS = 1024, 4096  # from about here, the cost model gives GEMM1 FP8 tokens
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 256,
    "hidden_act": "silu",
    "num_experts_per_tok": TOP_K,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
CONFIGS = {
    "qwen3": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 256,
        "num_experts": EXPERTS,
        "norm_topk_prob": True,
        "head_dim": 64,
    },
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "moe_intermediate_size": 256,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 1,
        "moe_router_dtype": "float32",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "llama4": {
        "model_type": "llama4_text",
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 1,
        "head_dim": 64,
    },
    # As in the real one, vLLM's kernels need these sizes padded, and two ranks cut a group of 32.
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "hidden_size": 576,
        "intermediate_size": 288,
        "num_local_experts": EXPERTS,
        "head_dim": 64,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131072,
    },
}
CONFIGS["qwen3_mx"] = CONFIGS["qwen3"]


@dataclass(frozen=True)
class Model:
    config: dict
    others: dict  # every tensor but the routed experts' weights
    experts: list  # for each layer, a Matrix for each of PROJECTIONS


@cache
def random_model(architecture, layers=1, seed=0, width=None):
    torch.manual_seed(seed)
    config = _COMMON | CONFIGS[architecture] | {"num_hidden_layers": layers}
    key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    hidden, width = config["hidden_size"], width or config[key]
    config[key] = width
    others = {
        "model.embed_tokens.weight": torch.randn(VOCABULARY, hidden),
        "model.norm.weight": torch.ones(hidden),
        "lm_head.weight": 2 * _linear(VOCABULARY, hidden),
    }
    experts = []
    for layer in range(layers):
        block = _BLOCKS[architecture](config, hidden, width)
        block |= {f"{norm}_layernorm.weight": torch.ones(hidden) for norm in _NORMS}
        others |= {f"model.layers.{layer}.{name}": tensor for name, tensor in block.items()}
        # MXFP4 has only powers of two, and E4M3 cannot hold 3 times 1.75.
        quarters = 1 if architecture in ("gpt_oss", "qwen3_mx") else 3
        first, second = (1 + torch.randint(quarters, (EXPERTS, 1, 1)) / 4 for _ in range(2))
        shapes = ((width, hidden, first), (width, hidden, first), (hidden, width, second))
        experts.append([_matrix(*shape) for shape in shapes])
    others = {name: t if "e_score" in name else t.bfloat16() for name, t in others.items()}
    return Model(config, others, experts)


def write(folder, model, *schemes, **changes):
    """With one scheme, or one for each layer. `changes` are to the configuration."""
    torch.manual_seed(0)
    tensors = dict(model.others)
    for layer, matrices in enumerate(model.experts):
        encode, quantization = SCHEMES[scheme := schemes[layer % len(schemes)]]
        prefix = f"model.layers.{layer}.mlp.experts"
        if model.config["model_type"] == "llama4_text":
            stored = modelopt_fused(matrices, scheme, lambda pair: torch.cat(pair, 1))
            tensors |= {f"{prefix}.{k}": t for k, t in stored.items()}
            continue
        if model.config["model_type"] == "gpt_oss":
            tensors |= {f"{prefix}.{k}": t for k, t in gpt_oss_experts(matrices, scheme).items()}
            continue
        for projection, matrix in zip(PROJECTIONS, matrices, strict=True):
            for name, stacked in encode(matrix, projection).items():
                for expert, tensor in enumerate(stacked):
                    tensors[f"{prefix}.{expert}.{projection}.{name}"] = tensor.clone()
    config = dict(model.config)
    if quantization:
        plain = [n for n, t in model.others.items() if t.ndim == 2 and n.endswith(".weight")]
        plain = [name.removesuffix(".weight") for name in plain]
        config["quantization_config"] = quantization | _left_out(quantization, plain)
    if config["model_type"] == "llama4_text":
        config, tensors = _around_llama4(config, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def writer(folders):
    """A function that gives a model, and the folder that holds it in a scheme."""

    @cache
    def written(architecture, scheme, layers=1, seed=0, width=None):
        model = random_model(architecture, layers, seed, width)
        return model, write(folders.mktemp(f"{architecture}-{scheme}-"), model, scheme)

    return written


def states(model, tokens):
    generator = torch.Generator().manual_seed(tokens)
    values = torch.randn(tokens, model.config["hidden_size"], generator=generator)
    return values.bfloat16().to(DEVICE)


@torch.inference_mode()
def block_output(model, x, logits, index=0):
    """The MoE block in fp32, from the weights that the checkpoint was made of."""
    prefix, kind = f"model.layers.{index}.mlp.", model.config["model_type"]
    other = {name.removeprefix(prefix): t.to(DEVICE) for name, t in model.others.items()}
    gate, up, down = (matrix.values.bfloat16().to(DEVICE) for matrix in model.experts[index])
    experts, routing = moe.Experts(torch.cat((gate, up), 1), down), moe.Routing.renormalize(TOP_K)
    if kind == "gpt_oss":
        experts = moe.Experts(
            torch.stack((gate, up), 2).flatten(1, 2),
            down,
            layout="interleaved",
            activation=moe.Activation.swiglu(alpha=1.702, beta=1.0, limit=7.0),
            gate_up_bias=other["experts.gate_up_proj_bias"],
            down_bias=other["experts.down_proj_bias"],
        )
        return moe.reference(x, logits, experts, routing)
    if kind == "llama4_text":
        routed = moe.reference(x, logits, experts, moe.Routing.llama4())
        return routed + _shared(other, "shared_expert", x)
    if kind == "qwen3_moe":
        return moe.reference(x, logits, experts, routing)
    bias = other["gate.e_score_correction_bias"]
    routing = moe.Routing.deepseek_v3(TOP_K, groups=4, top_groups=2, bias=bias, scale=2.5)
    return moe.reference(x, logits, experts, routing) + _shared(other, "shared_experts", x)


def _shared(tensors, module, x):
    gate, up, down = (tensors[f"{module}.{name}.weight"].float() for name in PROJECTIONS)
    return (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T


def error(got, wanted):
    """Of the worst row."""
    return ((got.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)).max().item()


def tolerance(scheme):
    """Rounding both GEMMs' inputs to FP8 moves a row by about 4.5%. The CPU's stand-in does not."""
    rounds = re.search("fp8|compressed_w4a8", scheme) and not re.search("mxfp|_64", scheme)
    return UNROUNDED_TOLERANCE if rounds and DEVICE == "cuda" else TOLERANCE


def _around_llama4(text, tensors):
    """vLLM knows ModelOpt's names only in the model that also has a vision tower."""
    left_out = ["*self_attn*", "*shared_expert*", "*router", "*lm_head"]
    config = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
    config["quantization_config"] = text.pop("quantization_config") | {"ignore": left_out}
    config |= {"text_config": text, "vision_config": {"num_hidden_layers": 1}, "dtype": "bfloat16"}
    renamed = {name.replace(".mlp.", ".feed_forward."): t for name, t in tensors.items()}
    return config, {f"language_model.{name}": tensor for name, tensor in renamed.items()}


def _left_out(quantization, names):
    if (method := quantization["quant_method"]) == "auto-round":
        return {"extra_config": {name: {"bits": 16} for name in names}}
    if method == "gptq":
        return {"dynamic": {r"-:.*(self_attn|shared_experts)": {}}}
    return {"modules_to_not_convert" if method in ("fp8", "awq") else "ignore": names}


def _matrix(n, k, factor):
    powers = torch.randint(-6, -4, (EXPERTS, n, -(-k // 128))).repeat_interleave(128, 2)[..., :k]
    return Matrix(torch.randint(-3, 4, (EXPERTS, n, k)).float(), powers.float(), factor)


def _linear(n, k):
    return torch.randn(n, k) / k**0.5


def _attention(config, hidden):
    queries, keys = (config[f"num_{kind}_heads"] * 64 for kind in ("attention", "key_value"))
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    shapes["o"] = (hidden, queries)
    return {f"self_attn.{name}_proj.weight": _linear(*shape) for name, shape in shapes.items()}


def _qwen3(config, hidden, width):
    norms = {f"self_attn.{name}_norm.weight": torch.ones(64) for name in "qk"}
    return _attention(config, hidden) | norms | {"mlp.gate.weight": _linear(EXPERTS, hidden)}


def _deepseek(config, hidden, width):
    shapes = {
        "self_attn.q_a_proj": (128, hidden),
        "self_attn.q_b_proj": (16 * 192, 128),
        "self_attn.kv_a_proj_with_mqa": (512 + 64, hidden),
        "self_attn.kv_b_proj": (16 * 256, 512),
        "self_attn.o_proj": (hidden, 16 * 128),
        "mlp.gate": (EXPERTS, hidden),
        "mlp.shared_experts.gate_proj": (width, hidden),
        "mlp.shared_experts.up_proj": (width, hidden),
        "mlp.shared_experts.down_proj": (hidden, width),
    }
    return {f"{name}.weight": _linear(*shape) for name, shape in shapes.items()} | {
        "self_attn.q_a_layernorm.weight": torch.ones(128),
        "self_attn.kv_a_layernorm.weight": torch.ones(512),
        "mlp.gate.e_score_correction_bias": torch.randn(EXPERTS) / 10,
    }


def _gpt_oss(config, hidden, width):
    linears = _attention(config, hidden) | {"mlp.router.weight": _linear(EXPERTS, hidden)}
    biases = {k.replace("weight", "bias"): torch.randn(len(t)) / 10 for k, t in linears.items()}
    return (linears | biases) | {
        "self_attn.sinks": torch.randn(config["num_attention_heads"]),
        "mlp.experts.gate_up_proj_bias": torch.randn(EXPERTS, 2 * width) / 4,
        "mlp.experts.down_proj_bias": torch.randn(EXPERTS, hidden) / 4,
    }


def _llama4(config, hidden, width):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    shared = {f"mlp.shared_expert.{name}_proj.weight": _linear(*s) for name, s in shapes.items()}
    return _attention(config, hidden) | shared | {"mlp.router.weight": _linear(EXPERTS, hidden)}


_NORMS = ("input", "post_attention")
_BLOCKS = {"qwen3": _qwen3, "qwen3_mx": _qwen3, "deepseek": _deepseek, "gpt_oss": _gpt_oss}
_BLOCKS["llama4"] = _llama4
