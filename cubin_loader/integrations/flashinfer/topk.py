"""FlashInfer's routing alone."""

from torch import Tensor

from cubin_loader import moe


def fused_topk_deepseek(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: Tensor,
    topk_indices: Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: Tensor | None = None,
    *,
    backend: str = "default",
) -> None:
    """`scores` are logits. No result depends on `launch_with_pdl` or `backend`."""
    routing = moe.Routing.deepseek_v3(
        topk, groups=n_group, top_groups=topk_group, bias=bias, scale=routed_scaling_factor
    )
    ids, weights = moe.route(scores, routing)
    outputs = {"topk_values": (topk_values, weights), "topk_indices": (topk_indices, ids)}
    if routing_replay_out is not None:
        outputs["routing_replay_out"] = (routing_replay_out[: len(ids)], ids)
    for name, (output, value) in outputs.items():
        if output.shape != value.shape:
            raise ValueError(f"{name} must be {list(value.shape)}, not {list(output.shape)}")
        output.copy_(value)
