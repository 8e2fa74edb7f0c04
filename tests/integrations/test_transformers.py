import gc
import inspect
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils import parametrize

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
UNHOOKED = {  # in some version of transformers
    "llama4_text": {"num_local_experts": 4, "head_dim": 64},
    "jetmoe": {"kv_channels": 16},
    "aria_text": {"moe_num_experts": 4},
    "longcat_flash": {"n_routed_experts": 4, "zero_expert_num": 3, "moe_topk": 2, "num_layers": 1}
    | {
        "expert_ffn_hidden_size": 128,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "num_hidden_layers": 2,
    },
}
BF16_ERROR = 0.02  # both sides round, and the eager one at every step
BF16, FP8_ERROR = torch.bfloat16, 0.06


def load(folder, implementation, device):
    options = {"experts_implementation": implementation, "dtype": torch.bfloat16}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device)


def saved(family, folder):
    config = transformers.AutoConfig.for_model(family, **SIZES | (FAMILIES | UNHOOKED)[family])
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
    assert experts_of(ours).gate_up_proj.data_ptr() == first
    assert all(parameter.is_contiguous() for parameter in ours.parameters())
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


def fp8_experts(settings=(), **options):
    fp8, hook = transformers.integrations.finegrained_fp8, transformers.integrations.moe
    config = transformers.Qwen3MoeConfig(hidden_size=512, moe_intermediate_size=1024, num_experts=4)
    config.update(dict(settings) | {"_experts_implementation": "cubin_loader"})
    own = type("Experts", (fp8.FP8Experts,), {})
    kind = hook.use_experts_implementation(own, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    return kind(config, **options)


def fp8_module(device, block, scale_type=torch.float32, scheme="dynamic"):
    module = fp8_experts(block_size=block, activation_scheme=scheme).to(device)
    for name, parameter in module.named_parameters():
        if name.endswith("_proj"):
            parameter.copy_(torch.randn(parameter.shape) * 50)
        elif name.endswith("_inv"):
            parameter.data = (torch.rand_like(parameter) * 3 + 1).div(2000).to(scale_type)
        else:
            parameter.data = (torch.rand_like(parameter) + 1).to(scale_type if block else BF16)
    return module


def by_hand(module, x, ids, shares):
    pair = []
    for name in ("gate_up_proj", "down_proj"):
        codes, scale = getattr(module, name).float(), getattr(module, f"{name}_scale_inv").float()
        for axis in (1, 2):
            scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
        pair.append((codes * scale).bfloat16())
    return moe.reference_experts(x, ids, shares, moe.Experts.bf16(*pair))


def slots(device, tokens=9):
    x, shares = torch.randn(tokens, 512, device=device), torch.rand(tokens, 3, device=device)
    # 4 is how transformers skips a slot.
    return x.bfloat16(), torch.tensor([[0, 3, 4]] * tokens, device=device), shares


@pytest.mark.parametrize(
    ("block", "scale_type", "scheme"),
    [
        ((128, 128), torch.float32, "dynamic"),
        ((128, 128), BF16, "dynamic"),
        ((128, 128), torch.float8_e8m0fnu, "dynamic"),
        (None, torch.float32, "dynamic"),
        (None, BF16, "static"),
    ],
)
@pytest.mark.parametrize("tokens", [3, 60])
def test_fp8_scales_are_read_as_they_are_at_each_call(device, block, scale_type, scheme, tokens):
    module, batch = fp8_module(device, block, scale_type, scheme), slots(device, tokens)
    before = module(*batch)
    assert row_error(before, by_hand(module, *batch)) < FP8_ERROR
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = module(*batch)
    for name, scale in module.named_parameters():
        if "scale" in name:
            scale.data.copy_(scale.float().flip(0) * 2)
    after = module(*batch)
    assert row_error(after, by_hand(module, *batch)) < FP8_ERROR < row_error(before, after)
    if device == "cuda":
        graph.replay()
        assert torch.equal(replayed, after)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_static_input_scale_is_the_largest_of_the_moment():
    with torch.no_grad():
        module = fp8_module("cuda", None, scheme="static")
        for tokens in (3, 60):
            batch, scale = slots("cuda", tokens), module.gate_up_proj_activation_scale
            scale.fill_(1e-4)  # at which nearly every input saturates
            assert row_error(module(*batch), by_hand(module, *batch)) > 0.5
            scale.data[2] = 1  # an expert that no token has chosen
            assert row_error(module(*batch), by_hand(module, *batch)) < FP8_ERROR


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_each_lora_adapter_gives_its_own_logits(device, family, tmp_path):
    peft, folder = pytest.importorskip("peft"), saved(family, tmp_path)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    options = {"target_modules": [], "target_parameters": targets, "init_lora_weights": False}
    models = {name: load(folder, name, device) for name in ("cubin_loader", "eager")}
    tokens, logits = torch.randint(64, (1, 40), device=device), []
    for seed in (1, 2):
        for name, model in models.items():
            torch.manual_seed(seed)
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, **options))
            logits.append(adapted.eval()(tokens).logits[0].float())
            models[name] = adapted.unload()
    assert max(row_error(*logits[:2]), row_error(*logits[2:])) < 2 * BF16_ERROR
    assert row_error(logits[1], logits[3]) > 0.1


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_weights_that_are_worked_out_at_each_call(device, family, tmp_path):
    """That is how peft adapts them, and it needs no peft."""

    class Times(torch.nn.Module):
        factor = 1

        def forward(self, weight):
            return weight * self.factor

    folder, tokens = saved(family, tmp_path), torch.randint(64, (1, 20), device=device)
    models = [load(folder, name, device) for name in ("cubin_loader", "eager")]
    for model in models:
        parametrize.register_parametrization(experts_of(model), "down_proj", Times())
    for Times.factor in (1, -2):
        assert differs_by(*models, tokens) < BF16_ERROR


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_moves_leaves_nothing_behind(device, compiled, tmp_path):
    folder, tokens = saved("gpt_oss", tmp_path), torch.randint(64, (1, 20), device=device)
    ours, theirs = (load(folder, name, device) for name in ("cubin_loader", "eager"))
    torch.compiler.reset()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    run(tokens)
    memory = [weakref.ref(p.untyped_storage()) for p in experts_of(ours).parameters()]
    for model in (ours, theirs):
        model.to("cpu", torch.float16)
    gc.collect()
    assert not any(each() for each in memory)
    for model in (ours, theirs):
        experts_of(model.to(device)).down_proj_bias.neg_()
    assert differs_by(run, theirs, tokens) < BF16_ERROR


def test_a_bias_that_alone_changes_its_type(device, tmp_path):
    module = experts_of(load(saved("gpt_oss", tmp_path), "cubin_loader", device))
    x, ids, shares = slots(device)
    before = module(x[:, :256], ids, shares)
    module.down_proj_bias.data = module.down_proj_bias.float()
    assert torch.equal(module(x[:, :256], ids, shares), before)


@pytest.mark.parametrize("weights", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_autocast(device, family, weights, tmp_path):
    folder, (x, ids, shares) = saved(family, tmp_path), slots(device)
    ours, theirs = (experts_of(load(folder, name, device)) for name in ("cubin_loader", "eager"))
    batch = (x[:, :256].float(), ids % 4, shares)
    with torch.autocast(device, BF16):
        out = ours.to(weights)(*batch)
    assert out.dtype == torch.float32 and row_error(out, theirs.float()(*batch)) < BF16_ERROR


def test_autocast_with_fp8(device):
    module, (x, ids, shares) = fp8_module(device, (128, 128)), slots(device)
    with torch.autocast(device, BF16):
        out = module(x.float(), ids, shares)
    assert out.dtype == torch.float32 and row_error(out, module(x, ids, shares)) < BF16_ERROR


def experts_class(family, name):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    return getattr(module, name)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("deepseek_v4", "DeepseekV4Experts"),
        ("glm5_next", "Glm5NextTextExperts"),
        ("hy_v4", "HYV4Experts"),
        ("lfm2_moe", "Lfm2MoeExperts"),
        ("minimax_m3_vl", "MiniMaxM3VLExperts"),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts"),
        ("step3p7", "Step3p7Experts"),
    ],
)
def test_classes_with_gates_of_their_own(device, family, name):
    counts = ("num_local_experts", "num_experts")
    widths = ("intermediate_size", "moe_intermediate_size")
    config = SimpleNamespace(**dict.fromkeys(counts, 4), **dict.fromkeys(widths, 128))
    vars(config).update(hidden_size=512, hidden_act="silu", swiglu_limit=0.8, swiglu_alpha=1.5)
    vars(config).update(swiglu_limits=[0.8], limit_after_act=True)
    module = experts_class(family, name)(config, *[0] * (family == "step3p7")).to(device, BF16)
    x, ids, shares = slots(device)
    for parameter in module.parameters():
        parameter.normal_(std=0.05)
    config._experts_implementation = "cubin_loader"
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    out = (compiled if family in ("lfm2_moe", "minimax_m3_vl") else module)(x, ids % 4, shares)
    config._experts_implementation = "eager"
    assert row_error(out, module.float()(x.float(), ids % 4, shares)) < BF16_ERROR


@pytest.mark.parametrize("tokens", [3, 60])
def test_deepseek_v4_in_mxfp4(device, tokens):
    fp4 = {"expert_dtype": "fp4"}  # an argument in some versions, and the config's in others
    taken = inspect.signature(transformers.integrations.finegrained_fp8.FP8Experts).parameters
    options = {"scale_fmt": "ue8m0", "block_size": (128, 128)} | (fp4 if fp4.keys() & taken else {})
    module, pair = fp8_experts(fp4 | {"swiglu_limit": 0.8}, **options).to(device), []
    for name in ("gate_up_proj", "down_proj"):
        experts, n, width = getattr(module, name).shape
        made = moe.quantize(torch.randn(experts, n, 2 * width, device=device) / 20, "mxfp4")
        getattr(module, name).copy_(made.data.view(torch.int8))
        getattr(module, f"{name}_scale_inv").view(torch.uint8).copy_(made.scale)
        pair.append(torch.stack([made.dequantize(e) for e in range(experts)]).bfloat16())
    plain = moe.Experts.bf16(*pair, activation=moe.Activation.swiglu(limit=0.8))
    batch = slots(device, tokens)
    assert row_error(module(*batch), moe.reference_experts(*batch, plain)) < BF16_ERROR


@pytest.mark.parametrize("family", UNHOOKED)
def test_blocks_that_have_no_hook(device, family, tmp_path, monkeypatch):
    calls, fused = [], moe.fused_experts
    monkeypatch.setattr(moe, "fused_experts", lambda *a, **k: calls.append(1) or fused(*a, **k))
    folder, x = saved(family, tmp_path), slots(device, 40)[0][None, :, :256]
    outputs = []
    for name in ("cubin_loader", "eager"):
        layer = load(folder, name, device).model.layers[0]
        out = (layer.feed_forward if family == "llama4_text" else layer.mlp)(x)
        outputs.append((out[0] if isinstance(out, tuple) else out).view(40, 256).float())
        assert len(calls) == 1
    assert row_error(*outputs) < BF16_ERROR


def test_a_model_that_cannot_be_served_says_so(caplog):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "vocab_size": 8, "num_layers": 2}
    config = transformers.SwitchTransformersConfig(**sizes, num_sparse_encoder_layers=2)
    config._experts_implementation = "cubin_loader"
    transformers.SwitchTransformersEncoderModel(config)
    assert "switch_transformers has no hook" in caplog.text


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
