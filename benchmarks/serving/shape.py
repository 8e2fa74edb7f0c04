"""The model that is timed: Qwen3-30B-A3B's shape, in three formats."""

from typing import Any

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, VOCABULARY = 2048, 768, 128, 8, 151936
KV_BYTES = 2 * 4 * 128 * 2  # of one token in one layer
FORMATS = ("bf16", "fp8", "int4")


def config(kind: str, layers: int) -> dict[str, Any]:
    model = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 6144,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }
    plain = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(layers))]
    int4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
    quantization = {
        "fp8": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": plain,
        },
        "int4": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": int4}},
            "ignore": plain,
        },
    }
    return model | ({"quantization_config": quantization[kind]} if kind in quantization else {})


def padded(batch: int) -> int:
    """The size of the graph that vLLM runs this batch in, by default."""
    step = 16 if batch > 256 else 8 if batch > 4 else 4 if batch > 2 else 1
    return batch + -batch % step
