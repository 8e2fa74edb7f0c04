import pytest
import torch

from cubin_loader import moe
from cubin_loader.moe.testing.check import row_error

transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("cubin_loader.integrations.transformers")

SIZES = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": None, "initializer_range": 0.06}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 0, "moe_intermediate_size": 128, "q_lora_rank": 64},
    "mixtral": {},
    "gpt_oss": {"num_local_experts": 4},
    "granitemoe": {},
}
BF16_ERROR = 0.02  # both sides round, and the eager one at every step


def load(folder, implementation, device):
    options = {"experts_implementation": implementation, "dtype": torch.bfloat16}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device)


def saved(family, folder):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.normal_(std=0.3)
    model.save_pretrained(folder)
    return folder


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "is_transposed"))


def differs_by(ours, theirs, tokens):
    return row_error(ours(tokens).logits[0], theirs(tokens).logits[0].float())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_of_eager_experts_before_and_after_an_update(device, family, tmp_path):
    folder = saved(family, tmp_path)
    ours, theirs = (load(folder, name, device) for name in ("cubin_loader", "eager"))
    tokens, first = (
        torch.randint(64, (1, 50), device=device),
        experts_of(ours).gate_up_proj.data_ptr(),
    )
    assert differs_by(ours, theirs, tokens) < BF16_ERROR
    assert (experts_of(ours).gate_up_proj.data_ptr() == first) == (family != "gpt_oss")
    experts_of(ours).down_proj.data.neg_()
    assert differs_by(ours, theirs, tokens) > 0.2
    ours.save_pretrained(tmp_path / "again")
    assert differs_by(ours, load(tmp_path / "again", "eager", device), tokens) < BF16_ERROR


@pytest.mark.parametrize(
    ("family", "prepared"), [("qwen3_moe", False), ("gpt_oss", False), ("gpt_oss", True)]
)
def test_torch_compile(device, family, prepared, tmp_path):
    model = load(saved(family, tmp_path), "cubin_loader", device)
    if prepared:
        integration.prepare(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert differs_by(compiled, model, torch.randint(64, (1, 9), device=device)) < BF16_ERROR


def test_generate_with_the_static_cache(device, tmp_path):
    """On a GPU, transformers compiles the decoding step, and replays it as a CUDA graph."""
    model = load(saved("qwen3_moe", tmp_path), "cubin_loader", device)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    torch.compiler.reset()
    prompt = torch.randint(1, 64, (1, 7), device=device)
    made = model.generate(prompt, cache_implementation="static", do_sample=False, **options)
    expected = load(tmp_path, "eager", device)(made.sequences).logits[0, 6:-1].float()
    errors = (torch.cat(made.logits) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < BF16_ERROR  # rounding in attention can change a token's experts


@pytest.mark.parametrize("block", [(128, 128), None])
def test_the_fp8_registry(device, block):
    fp8, hook = transformers.integrations.finegrained_fp8, transformers.integrations.moe
    config = transformers.Qwen3MoeConfig(hidden_size=512, moe_intermediate_size=1024, num_experts=4)
    config._experts_implementation = "cubin_loader"
    own = type("Experts", (fp8.FP8Experts,), {})
    kind = hook.use_experts_implementation(own, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    module, weights = kind(config, block_size=block).to(device), []
    for name in ("gate_up_proj", "down_proj"):
        codes, scale = getattr(module, name), getattr(module, f"{name}_scale_inv")
        dense = torch.randn(codes.shape, device=device) / 24
        weights.append(moe.quantize(dense, "fp8_block" if block else "fp8_tensor"))
        codes.copy_(weights[-1].data), scale.copy_(weights[-1].scale)
    x, shares = torch.randn(9, 512, device=device).bfloat16(), torch.rand(9, 3, device=device)
    ids = torch.tensor([[0, 3, 4]] * 9, device=device)  # 4 is how transformers skips a slot
    expected = moe.reference_experts(x, ids, shares, moe.Experts.quantized(*weights))
    for factor in (1, 2):
        assert row_error(module(x, ids, shares), expected * factor) < 0.06
        module.down_proj_scale_inv.data.mul_(2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m, "act_fn", torch.nn.Mish()), "activation is Mish"),
        (lambda m: setattr(m, "_apply_gate", torch.nn.functional.glu), "its gate is glu"),
        (lambda m: setattr(m, "has_post_expert_norm", True), "normalizes"),
        (lambda m: m.float(), "dtype=torch.bfloat16"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(device, tmp_path, change, words):
    model = load(saved("mixtral", tmp_path), "cubin_loader", device)
    change(experts_of(model))
    with pytest.raises(NotImplementedError, match=f"MixtralExperts.*{words}"):
        model(torch.ones(1, 2, dtype=torch.long, device=device))
