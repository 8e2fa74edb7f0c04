"""Small models of transformers' own, whose MoE blocks judge what loads."""

import importlib
import re

import pytest
import torch

transformers = pytest.importorskip("transformers")

# Each goes to the types that have such a setting. Limits are low enough to matter.
SETTINGS = {"hidden_size": 64, "num_hidden_layers": 1, "num_layers": 1, "vocab_size": 8}
SETTINGS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "swiglu_limit": 0.75}
SETTINGS |= {"mlp_layer_types": ["sparse"], "expert_layer_offset": 0, "attn_layer_offset": 0}
SETTINGS |= {"n_group": 4, "topk_group": 2, "num_kv_shared_layers": 0, "enable_moe_block": True}
for value, keys in {
    0: "pad_token_id bos_token_id eos_token_id first_k_dense_replace num_dense_layers "
    "moe_layer_start_index hidden_size_per_layer_input",
    1: "n_shared_experts num_shared_experts",
    2.5: "routed_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor route_scale",
    3: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts moe_top_k",
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "q_lora_rank kv_lora_rank o_lora_rank ffn_hidden_size",
    32: "intermediate_size moe_intermediate_size expert_ffn_hidden_size",
    48: "shared_expert_intermediate_size shared_intermediate_size share_expert_dim "
    "moe_shared_expert_intermediate_size",
}.items():
    SETTINGS |= dict.fromkeys(keys.split(), value)
OWN_SETTINGS = {
    "cohere2_moe": {"expert_selection_fn": "sigmoid"},
    "deepseek_ocr2": {"topk_method": "group_limited_greedy"},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["moe"]},
    "laguna": {"moe_router_logit_softcapping": 1.5},
    "longcat_flash": {"zero_expert_num": 5},
    "granitemoehybrid": {"layer_types": ["attention"]},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kimi_linear": {"layer_types": ["full_attention"], "num_expert_group": 4},
    "lfm2_moe": {"layer_types": ["full_attention"]},
    "llama4": {"num_experts_per_tok": 1, "intermediate_size_mlp": 16},
    "nemotron_h": {"layers_block_type": ["moe"], "moe_latent_size": 32},
    "flint": {"mlp_only_layers": []},
    "kolibri1_1": {"mlp_only_layers": [], "index_num_heads": 1},
    "step3p5": {"swiglu_limits": [0.75], "swiglu_limits_shared": [0.5]},
}


def config_class(kind):
    """That of the text model."""
    known = transformers.CONFIG_MAPPING
    name = next((text for text in (f"{kind}_text", kind) if text in known), None)
    if name is None:
        pytest.skip(f"this transformers has no {kind}")
    return known[name]


def tiny(kind, **changes):
    """The config of a text model with one layer."""
    fields = config_class(kind)().to_dict().keys()
    settings = {key: value for key, value in SETTINGS.items() if key in fields}
    return config_class(kind)(**settings | OWN_SETTINGS.get(kind, {}) | changes)


def on_meta(config, implementation="eager"):
    config._experts_implementation = implementation
    source = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    made_for = [
        name
        for name, each in vars(source).items()
        if getattr(each, "config_class", None) is type(config) and "PreTrained" not in name
    ]
    ends = ("ForConditionalGeneration", "ForBlockDiffusion", "ForCausalLM", "Model")
    name = next(name for end in ends for name in made_for if name.endswith(end))
    with torch.device("meta"):
        return getattr(source, name)(config).eval()


def runnable(kind, **changes):
    """A whole model in BF16, wide enough for any quantizer's blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 384}
    sizes |= {key: 128 for key, value in SETTINGS.items() if value == 48} | {"moe_latent_size": 128}
    sizes |= {key: 4 for key, value in SETTINGS.items() if value == 12} | {"n_group": 2}
    fields = config_class(kind)().to_dict().keys()
    config = tiny(kind, **{key: size for key, size in sizes.items() if key in fields} | changes)
    config._experts_implementation, config.use_cache = "eager", False
    model = type(on_meta(config))(config).eval()
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    for block in blocks(model).values():
        block.randomize()
    return model.bfloat16()


def blocks(model):
    """By layer. Where two stacks of layers have experts, these are the first one's."""
    found = {}
    for name, module in model.named_modules():
        if hasattr(module, "experts") and (match := re.match(r".*?layers\.(\d+)", name)):
            found.setdefault(int(match[1]), Block(model, match[0], name))
    return found


class Block:
    """One layer's router, experts and shared experts."""

    def __init__(self, model, layer, name):
        self.model, self.name, self.module = model, name, model.get_submodule(name)
        self._bare = name == layer  # as in Gemma 4, where they lie in the layer itself
        self._shared = getattr(model.get_submodule(layer), "shared_mlp", None)
        self._parts = [f"{name}.router", f"{name}.experts"] if self._bare else [name]
        self._parts += [f"{layer}.shared_mlp"] * (self._shared is not None)

    def __call__(self, x, *token_ids):
        if self._bare:
            return self.module.experts(x, *self.module.router(x)[:0:-1])
        out = self.module(x[None], *token_ids)
        out = (out[0] if isinstance(out, tuple) else out).view(x.shape)
        return out if self._shared is None else out + self._shared(x)

    def tensors(self):
        parts = [self.model.get_submodule(p).state_dict(prefix=f"{p}.") for p in self._parts]
        return {name: tensor for part in parts for name, tensor in part.items()}

    def randomize(self, router=1.0):
        """With values that BF16 holds. Rows differ in size, so that their scales do."""
        for part in self._parts:
            self.model.get_submodule(part).to_empty(device="cpu")
        for name, tensor in self.tensors().items():
            if not tensor.is_floating_point():
                tensor.random_(self.module.experts.num_experts)
                continue
            size = (
                self.model.config.get_text_config().hidden_size ** -0.5 if tensor.ndim > 1 else 0.2
            )
            size *= router if re.search(r"gate\.weight|router", name) and tensor.ndim > 1 else 1
            sizes = size * (0.5 + 1.5 * torch.rand(*tensor.shape[:-1], 1))
            tensor.copy_((torch.randn(tensor.shape) * sizes).bfloat16())

    def places(self, original=True):
        """Each tensor as transformers saves it, or else as it holds it, with no values but numbers.

        `put` takes any part of such a tensor, and so needs to know nothing of a form on disk.
        """
        from transformers.core_model_loading import revert_weight_conversion

        tensors = self.tensors()
        self._values = torch.cat([tensor.flatten().float() for tensor in tensors.values()])
        sizes, numbered = [tensor.numel() for tensor in tensors.values()], {}
        numbers = torch.arange(len(self._values), dtype=torch.int32).split(sizes)
        for (name, tensor), own, values in zip(
            tensors.items(), numbers, self._values.split(sizes), strict=True
        ):
            numbered[name] = own.view(tensor.shape)
            if tensor.is_floating_point():
                module, _, key = name.rpartition(".")
                getattr(self.model.get_submodule(module), key).data = values.view(tensor.shape)
        return revert_weight_conversion(self.model, numbered) if original else numbered

    def get(self, places):
        return self._values[places]

    def put(self, places, values):
        """They must be near those that they replace, or else a test has misread its writer."""
        old = self._values[places]
        assert (values - old).norm() < 0.25 * old.norm()
        self._values[places] = values.float()


def one_by_one(places, transposed=False):
    """With fused experts taken apart, as quantizers do."""
    apart = {}
    for name, tensor in places.items():
        module, _, last = name.rpartition(".")
        if last not in ("gate_up_proj", "down_proj"):
            apart[name] = tensor
            continue
        sides = ("down",) if last == "down_proj" else ("gate", "up")
        for expert, matrix in enumerate(tensor.mT if transposed else tensor):
            for side, part in zip(sides, matrix.chunk(len(sides)), strict=True):
                apart[f"{module}.{expert}.{side}_proj.weight"] = part
    return apart
