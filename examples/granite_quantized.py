"""Quantizes a Granite MoE layer with compressed-tensors, and checks it as `load_experts` reads it.

The reference is the layer on that library's own decompression of the weights. Run this with --save
on any machine, and with --load on one with a GPU.
"""

import argparse
import json
from pathlib import Path

import torch
from granite_layer import capture
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cubin_loader import moe

PREFIX = "model.layers.0.block_sparse_moe"
# By the library's preset.
TOLERANCES = {"NVFP4": 0.01, "W4A16": 0.01, "FP8_DYNAMIC": 0.06, "W4AFP8": 0.07}


def compress(
    gate_up: Tensor, down: Tensor, router: Tensor, top_k: int, preset: str, folder: Path
) -> moe.Experts:
    """Saves a checkpoint of this one layer. Returns the weights as the library restores them."""
    from compressed_tensors import ModelCompressor, quantization

    model, names = nn.Module(), ("gate_proj", "up_proj", "down_proj")
    for expert, weights in enumerate(zip(*gate_up.chunk(2, 1), down, strict=True)):
        for name, weight in zip(names, weights, strict=True):
            _add_linear(model, f"{PREFIX}.experts.{expert}.{name}", weight)
    _add_linear(model, f"{PREFIX}.router.layer", router)
    groups, ignored = {preset: ["Linear"]}, ["re:.*router.*"]
    settings = quantization.QuantizationConfig(config_groups=groups, ignore=ignored)
    quantization.apply_quantization_config(model, settings)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    experts, hidden, intermediate = down.shape
    config = {"model_type": "granitemoe", "hidden_act": "silu", "num_experts_per_tok": top_k}
    config |= {
        "num_local_experts": experts,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    compressor.update_config(str(folder))
    save_file(model.state_dict(), folder / "model.safetensors")

    compressor.decompress_model(model)
    each = model.get_submodule(f"{PREFIX}.experts").children()
    gate, up, down = map(
        torch.stack, zip(*([getattr(e, n).weight for n in names] for e in each), strict=True)
    )
    return moe.Experts.bf16(torch.cat([gate, up], 1).bfloat16(), down.bfloat16())


def _add_linear(model: nn.Module, path: str, weight: Tensor) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(model, parent):
            model.add_module(parent, nn.Module())
        model = getattr(model, parent)
    model.add_module(name, linear := nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
    linear.weight = nn.Parameter(weight.clone(), requires_grad=False)


def _calibrate(linear: nn.Module) -> None:
    """Scales from each block's least and greatest weight, by the library's own formulas."""
    from compressed_tensors.quantization import utils

    scheme, weight, overall = linear.quantization_scheme.weights, linear.weight.data, None
    rows, columns = linear.weight_scale.shape if linear.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(linear, "weight_global_scale"):
        overall = utils.generate_gparam(weight.min(), weight.max())
        linear.weight_global_scale.data.copy_(overall)
    scale, zero = utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme, overall)
    linear.weight_scale.data.copy_(scale.view(linear.weight_scale.shape))
    if not scheme.symmetric:
        linear.weight_zero_point.data.copy_(zero.view(linear.weight_zero_point.shape))
    for name in {"input_scale", "input_global_scale"} & dict(linear.named_parameters()).keys():
        getattr(linear, name).data.fill_(1 / 16)


def save(folder: Path, layer: int) -> None:
    halves = capture(layer)
    gate_up, down = (torch.cat([half[key] for half in halves]) for key in ("gate_up", "down"))
    x, logits, top_k = halves[0]["x"].bfloat16(), halves[0]["logits"], int(halves[0]["top_k"])
    for preset in TOLERANCES:
        restored = compress(gate_up, down, halves[0]["router"], top_k, preset, folder / preset)
        expected = moe.reference(x, logits, restored, moe.Routing.renormalize(top_k))
        save_file({"x": x, "logits": logits, "expected": expected}, folder / preset / "check.bin")


def check(folder: Path) -> bool:
    layer, given = moe.load_experts(folder, 0), load_file(folder / "check.bin", "cuda")
    # So few tokens would keep 16-bit activations, unless W4A8's kernels are forced.
    pairs = moe.tactics(layer.experts, len(given["x"]), layer.routing.top_k)
    force = next((pair for pair in pairs if all("w4a8" in name for name in pair)), ())
    out = moe.fused_moe(given["x"], given["logits"], layer.experts, layer.routing, force=force)
    worst = ((out - given["expected"]).norm(dim=1) / given["expected"].norm(dim=1)).max()
    print(
        f"{folder.name}: the worst row errs by {worst:.4f}; the limit is {TOLERANCES[folder.name]}"
    )
    return bool(worst < TOLERANCES[folder.name])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", type=int, default=12, choices=range(24), metavar="0..23")
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--save", type=Path, metavar="FOLDER", help="write the checkpoints")
    place.add_argument("--load", type=Path, metavar="FOLDER", help="check those that are there")
    args = parser.parse_args()
    if args.save:
        save(args.save, args.layer)
        return
    passed = [check(args.load / name) for name in TOLERANCES if (args.load / name).exists()]
    if not passed or not all(passed):
        raise SystemExit("a row is over its limit" if passed else f"{args.load} has no checkpoint")


if __name__ == "__main__":
    main()
