"""From a model's config to a small checkpoint with random weights, in that model's form on disk."""

import copy
import json
import re
import shutil

import torch
from quantizers import BY_METHOD
from safetensors.torch import save_file
from support.models import blocks, on_meta, one_by_one, transformers
from torch import nn

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_WIDTHS = r".*intermediate_size|share_expert_dim|moe_latent_size|(routed_)?expert_.*hidden_size"
_PROJECTION = r".*(expert|\.moe\.|latent).*(_proj|\.w\d|linear_gate)(\.weight)?"
# Where publishers' names differ from those that transformers saves.
_RENAMED = {
    "deepseek_v4": ("model.layers.", "layers."),
    "kimi_k25": (".blocks.", ".layers."),
    "kimi_k3": ("model.layers.", "language_model.model.layers."),
}


def text_of(config):
    return config.get("text_config") or config.get("thinker_config", {}).get("text_config", config)


def shrink(config):
    """Keeps the layers and the routing. Widths keep their order, and their remainders by 128."""
    config = copy.deepcopy(config)
    text = text_of(config)
    hidden = text["hidden_size"]
    for key, size in text.items():
        if key in _EXPERTS and size:
            text[key] = min(size, 32)
        elif isinstance(size, int) and size > 0 and re.fullmatch(f"hidden_size|{_WIDTHS}", key):
            text[key] = 128 * (1 + (size >= hidden) + (size > hidden)) + size % 128
    return config


def write(source, folder):
    """Returns transformers' blocks for the first, the middle and the last layer that has experts.

    Those layers are all that the folder has, and the blocks have their weights as restored.
    """
    config = shrink(json.loads((source / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    settings = text_of(config).get("quantization_config") or config.get("quantization_config")
    if (file := source / "hf_quant_config.json").exists():
        shutil.copy(file, folder)
        own = json.loads(file.read_text())["quantization"]
        settings = settings or own | {"quant_method": "modelopt"}
    kind, method = config["model_type"], settings and settings["quant_method"]
    found = list(blocks(_model(config)).items())
    chosen, tensors = dict(found[i] for i in (0, len(found) // 2, -1)), {}
    for block in chosen.values():
        block.randomize(router=0.25)
        places = _as_published(block, kind, method)
        own = {name: block.get(place) for name, place in places.items()}
        own = {n: t.long() if n.endswith("tid2eid") else t.bfloat16() for n, t in own.items()}
        if settings:
            weights = {name: t for name, t in own.items() if re.fullmatch(_PROJECTION, name)}
            more = {"model_type": kind, "expert_dtype": config.get("expert_dtype")}
            for name, parts, restored in BY_METHOD[method](settings | more, weights, block):
                del own[name]
                own |= parts
                block.put(places[name], restored)
        tensors |= own
    assert not settings or any("scale" in name for name in tensors), "nothing was quantized"
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return chosen


def _as_published(block, kind, method):
    fused = kind.startswith("qwen3_5") and not method
    places = block.places(original=not fused)
    # Only ModelOpt and gpt-oss's own form keep fused those that transformers holds transposed.
    transposed = kind.startswith(("llama4", "gpt_oss"))
    if method and not (transposed and method in ("modelopt", "mxfp4")):
        places = one_by_one(places, transposed)
    elif kind == "qwen3_vl_moe":
        places = {name: each.mT if each.ndim == 3 else each for name, each in places.items()}
    return {name.replace(*_RENAMED.get(kind, ("", ""))): each for name, each in places.items()}


def _model(config):
    config = copy.deepcopy(config)
    text = text_of(config)
    for each in (config, text):
        each.pop("quantization_config", None)
    # Attention plays no part, and transformers would refuse some of its settings.
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text.pop("rope_parameters", None)
    if config["model_type"] == "kimi_k3":
        return _kimi_k3(text)
    if text.get("model_type") == "kimi_k2":
        text["model_type"] = "deepseek_v3"
    return on_meta(transformers.CONFIG_MAPPING[config["model_type"]](**config))


def _kimi_k3(text):
    """transformers has its router, in Kimi Linear, but not its activation or its latent experts."""
    model = on_meta(transformers.CONFIG_MAPPING["kimi_linear"](**text | {"hidden_act": "silu"}))
    narrow = copy.deepcopy(model.config)
    narrow.hidden_size, hidden = text["routed_expert_hidden_size"], text["hidden_size"]
    a, b = text["activation_situ_beta"], text["activation_situ_linear_beta"]

    def expert(x, gate, up, down):
        gate, up = x @ gate.T, x @ up.T
        return (a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()) @ down.T

    def forward(own, x):
        _, shares, ids = own.gate(x := x[0])
        inner, routed = own.routed_expert_down_proj(x), 0
        for e, gate_up in enumerate(own.experts.gate_up_proj):
            share = (shares * (ids == e)).sum(1, True)
            routed = routed + share * expert(inner, *gate_up.chunk(2), own.experts.down_proj[e])
        shared = expert(x, *own.shared_experts.parameters())
        return own.routed_expert_up_proj(own.routed_expert_norm(routed)) + shared

    with torch.device("meta"):
        for own in (block.module for block in blocks(model).values()):
            own.experts, own.forward = type(own.experts)(narrow), forward.__get__(own)
            own.routed_expert_down_proj = nn.Linear(hidden, narrow.hidden_size, bias=False)
            own.routed_expert_norm = nn.RMSNorm(narrow.hidden_size, text["rms_norm_eps"])
            own.routed_expert_up_proj = nn.Linear(narrow.hidden_size, hidden, bias=False)
    return model
