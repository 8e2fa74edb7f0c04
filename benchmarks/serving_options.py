"""What padding, a shared expert and batch invariance cost a layer of Qwen3-30B's size.

Whole layers run in CUDA graphs, over differently routed batches, so that L2 does not keep the
weights.
"""

from collections.abc import Callable
from functools import partial

import torch
from in_place import many
from torch.nn import functional

from cubin_loader import moe, tuning

EXPERTS, HIDDEN, INTERMEDIATE, BATCHES = 128, 2048, 768, 16
ROUTING = moe.Routing.renormalize(8)

Way = Callable[[torch.Tensor, torch.Tensor], object]


def compare(label: str, tokens: int, ways: dict[str, Way]) -> None:
    x = torch.randn(BATCHES, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    batches = list(zip(x, torch.randn(BATCHES, tokens, EXPERTS, device="cuda"), strict=True))

    def run(way: Way) -> None:
        for batch in batches:
            way(*batch)

    times = tuning.measure([partial(run, way) for way in ways.values()], 0)
    cells = [f"{name} {time / BATCHES:.1f}" for name, time in zip(ways, times, strict=True)]
    print(f"{label}, {tokens} tokens: {', '.join(cells)} us", flush=True)


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name())
    for scheme in ("int4", "fp8_block", None):
        layer = moe.Layer(many(EXPERTS, HIDDEN, INTERMEDIATE, scheme), ROUTING)
        for tokens in (1, 2, 4, 8):
            ways: dict[str, Way] = {"default": layer}
            compare(
                scheme or "bf16", tokens, ways | {"invariant": partial(layer, batch_invariant=True)}
            )

    padding = torch.arange(16, device="cuda") >= 9
    ways = {"all": layer, "9 real": partial(layer, padding=padding)}
    compare("padding", 16, ways | {"9 alone": lambda x, logits: layer(x[:9], logits[:9])})

    shared = many(1, HIDDEN, INTERMEDIATE, None)

    def in_torch(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        gate, up = functional.linear(x, shared.gate_up[0]).chunk(2, 1)
        return layer(x, logits).addmm_(functional.silu(gate) * up, shared.down[0].T)

    joined = moe.Layer(layer.experts.with_shared(shared), ROUTING)
    for tokens in (1, 16, 1024):
        compare("shared expert", tokens, {"none": layer, "fused": joined, "in torch": in_torch})


if __name__ == "__main__":
    main()
