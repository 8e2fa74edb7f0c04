"""Writes small checkpoints, and runs what loads from them through the reference."""

import json

import torch
from safetensors.torch import load_file, save_file

from cubin_loader import moe
from cubin_loader.moe.records import flatten

EXPERTS, HIDDEN = 3, 128
BLOCK = "model.layers.0.mlp"
SIDES = ("gate_proj", "up_proj", "down_proj")


def load(folder, layer=0, **options):
    return moe.load_experts(folder, layer, device="cpu", **options)


def output(folder, x, layer=0, ep_size=1, tp_size=1, shared=False, token_ids=None, **options):
    """The sum over all ranks."""
    routed, beside = 0, 0
    for rank in range(ep_size * tp_size):
        ranks = {"ep_rank": rank // tp_size, "tp_rank": rank % tp_size}
        loaded = load(folder, layer, ep_size=ep_size, tp_size=tp_size, **ranks, **options)
        latent = loaded.latent
        inner = _project(x, latent.down) if latent else x
        routed += moe.reference(
            inner, loaded.logits(x), loaded.experts, loaded.routing, token_ids=token_ids
        )
        if shared and loaded.shared and rank < tp_size:
            beside += moe.reference_experts(x, *loaded.shared.route(x), loaded.shared.experts)
    if latent and latent.norm is not None:
        routed = torch.rms_norm(routed, routed.shape[1:], latent.norm.float(), 1e-5)
    return (_project(routed, latent.up) if latent else routed) + beside


def _project(x, projection):
    weight, bias = projection
    weight = weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize(0)
    return x @ weight.T + (0 if bias is None else bias)


def assert_inspect_agrees(run, folder, ep_size=1, tp_size=1):
    """It has the layers that load, the bytes of their fullest rank, and no tensor left over."""
    said = run("inspect", folder, "--ep-size", ep_size, "--tp-size", tp_size, "--json")
    found = json.loads(said.out)
    assert (said.code, found["problems"], found["unread"]) == (0, {}, [])
    ranks = {"ep_rank": ep_size - 1, "ep_size": ep_size, "tp_size": tp_size}
    layers = moe.load_layers(folder, device="cpu", **ranks)
    assert sorted(index for kind in found["kinds"] for index in kind["layers"]) == list(layers)
    parts = [(*each, each.shared, each.latent) for each in layers.values()]
    assert found["bytes_per_rank"] == _bytes(parts)


def _bytes(part):
    if isinstance(part, tuple | list):
        return sum(map(_bytes, part))
    return sum(tensor.nbytes for tensor in flatten(part).tensors)


def edit_config(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def plain(name, n, k):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return {"weight": weight}, weight.float()


def write(folder, store, quantization, intermediate=128, layers=1, shared=0, router=False):
    """A Qwen3-MoE. `store(module, n, k)` gives a matrix's tensors, and what they stand for.

    With `router`, it stores that too. Returns a function of x and the layer, which computes
    the block from those matrices.
    """
    tensors, weights = {}, {}
    for block in (f"model.layers.{layer}.mlp" for layer in range(layers)):
        weights[block] = torch.randn(EXPERTS, HIDDEN) / 8
        parts = {"weight": weights[block]}
        if router:
            parts, weights[block] = store(f"{block}.gate", EXPERTS, HIDDEN)
        tensors |= {f"{block}.gate.{end}": t.contiguous() for end, t in parts.items()}
        widths = {f"{block}.experts.{expert}": intermediate for expert in range(EXPERTS)}
        widths |= {f"{block}.shared_expert": shared} if shared else {}
        for module, width in widths.items():
            for side, shape in zip(SIDES, [(width, HIDDEN)] * 2 + [(HIDDEN, width)], strict=True):
                parts, weights[module, side] = store(f"{module}.{side}", *shape)
                tensors |= {f"{module}.{side}.{end}": t.contiguous() for end, t in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "qwen3_moe", "hidden_act": "silu", "norm_topk_prob": True}
    config |= {"hidden_size": HIDDEN, "moe_intermediate_size": intermediate, "num_experts": EXPERTS}
    config |= {"num_experts_per_tok": 2, "num_hidden_layers": layers}
    edit_config(folder, **config, quantization_config=quantization)

    def expert(module, x):
        gate, up, down = (weights[module, side] for side in SIDES)
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def compute(x, layer=0):
        block = f"model.layers.{layer}.mlp"
        best, ids = (x @ weights[block].T).topk(2)
        shares = torch.zeros(len(x), EXPERTS).scatter(1, ids, best.softmax(1))
        total = sum(shares[:, e, None] * expert(f"{block}.experts.{e}", x) for e in range(EXPERTS))
        return total + expert(f"{block}.shared_expert", x) if shared else total

    return compute
