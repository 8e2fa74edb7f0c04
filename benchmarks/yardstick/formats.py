"""Times the formats that have no peer, each beside its sibling on the same codes and cases."""

from functools import partial
from statistics import geometric_mean

import torch
from cases import MODELS, TOKENS, batches
from ours import quantized, routing_of
from reference import random_weights
from timing import in_turns

from cubin_loader import moe


def per_tensor(weight: moe.Quantized) -> moe.Quantized:
    return moe.Quantized.fp8(weight.data, weight.scale.mean((1, 2)))


def mxfp4(weight: moe.Quantized) -> moe.Quantized:
    scale = weight.scale[..., ::2].float() * weight.global_scale[..., None]
    return moe.Quantized.mxfp4(weight.data, (scale.log2().round() + 127).to(torch.uint8))


def main() -> None:
    for fmt, sibling in (("fp8_block", per_tensor), ("nvfp4", mxfp4)):
        ratios = []
        for name, m in MODELS.items():
            weights = [quantized(weight) for weight in random_weights(m, fmt)]
            pair = [
                moe.Experts.quantized(*each, total_experts=m.experts)
                for each in (weights, map(sibling, weights))
            ]
            for tokens in TOKENS:
                inputs = batches(m, tokens)
                layer = partial(moe.fused_moe, routing=routing_of(m, inputs[0].bias))
                took = in_turns(
                    [[partial(layer, b.hidden_states, b.logits, e) for b in inputs] for e in pair]
                )
                ratios.append(took[0] / took[1])
                print(f"{name:11}{fmt:10}{tokens:6}{took[0]:9.1f}{took[1]:9.1f}")
        summary = (
            f"{geometric_mean(ratios):.3f}x as fast, from {min(ratios):.2f} to {max(ratios):.2f}"
        )
        print(f"{sibling.__name__} over {fmt}: {summary}")


if __name__ == "__main__":
    main()
