"""`tune`: times the MoE layer's kernels for one shape on this GPU."""

from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

from cubin_loader.cli import common
from cubin_loader.cli.common import JsonOption
from cubin_loader.errors import SettingsError
from cubin_loader.runtime.devices import gpu_of

Ranks = Annotated[int, typer.Option(min=1, help="The ranks that share the layer in this way.")]


def tune(
    checkpoint: Annotated[
        Path | None, typer.Option(help="A model's folder, in place of the four sizes.")
    ] = None,
    layer: Annotated[int, typer.Option(min=0, help="One of its MoE layers.")] = 3,
    hidden: Annotated[int | None, typer.Option(min=1)] = None,
    intermediate: Annotated[int | None, typer.Option(min=1)] = None,
    experts: Annotated[int | None, typer.Option(min=1, help="On all ranks together.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1)] = None,
    scheme: Annotated[str | None, typer.Option(help="Such as fp8_block, nvfp4 or int4.")] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="In place of BF16.")] = False,
    ep_size: Ranks = 1,
    tp_size: Ranks = 1,
    max_tokens: Annotated[int, typer.Option(min=1, max=1 << 19)] = 8192,
    as_json: JsonOption = False,
) -> None:
    """Time the MoE layer's kernels for one shape, and save the fastest. It is optional."""
    sizes = (experts, hidden, intermediate, top_k)
    if (any(sizes) or scheme) if checkpoint else not all(sizes):
        raise SettingsError(
            "give either --checkpoint, or all of --hidden, --intermediate, --experts and --top-k"
        )
    gpu = gpu_of()
    import torch

    from cubin_loader.moe import autotune, load_experts
    from cubin_loader.moe.testing import samples

    options: dict[str, Any] = {"dtype": torch.float16 if fp16 else torch.bfloat16}
    try:
        if checkpoint:
            loaded = load_experts(checkpoint, layer, ep_size=ep_size, tp_size=tp_size, **options)
            weights, top_k = loaded.experts, loaded.routing.top_k
        else:
            assert experts and hidden and intermediate and top_k
            options |= {"scheme": scheme, "total_experts": experts}
            weights = samples.random_experts(
                experts // ep_size, hidden, intermediate // tp_size, **options
            )
        with common.progress("Tuning") as advance:
            done = autotune.tune_layer(weights, top_k, None, max_tokens, advance)
    except (ValueError, torch.OutOfMemoryError) as error:
        raise SettingsError(f"cannot tune this layer: {error}") from None
    gain = geometric_mean(t.untuned_us / t.tuned_us for t in done.timings)
    rows = [
        (t.tokens, f"{t.untuned_us:.1f}", f"{t.tuned_us:.1f}", " ".join(t.tactic))
        for t in done.timings
    ]
    found = {"layer": done.layer, "file": str(done.file), "gain": gain}
    common.report(
        as_json,
        found | {"timings": [timing._asdict() for timing in done.timings]},
        f"{done.layer}, on {gpu}",
        *common.table([("tokens", "untuned us", "tuned us", "kernels"), *rows]),
        f"Tuned, it is {gain:.3f}x as fast. Saved in {done.file}",
    )
