"""Layers on Humming, put together from vLLM's kernels in its order."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from cases import FORMATS, Batch, Model
from humming.forward import humming_forward, may_process_input
from humming.ops import get_stream_k_locks_numel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from reference import Weight

from peers import Settings
from peers.base import Base, empty, ints
from peers.glue import next_input

SCHEMAS: dict[str, dict[str, Any]] = {
    "nvfp4": {
        "b_dtype": "float4e2m1",
        "bs_dtype": "float8e4m3",
        "weight_scale_group_size": 16,
        "weight_scale_2_type": "tensor",
    },
    "fp8_block": {
        "b_dtype": "float8e4m3",
        "weight_scale_group_size": 128,
        "weight_scale_group_size_n": 128,
    },
}
SWIGLU = {"activation_type": "binary_split", "activation_impl": "a / (1.f + expf(-a)) * b"}
PLAN = ("sorted_ids", "expert_ids", "num_tokens_padded")


class Gemm(NamedTuple):
    config: Any
    block: int  # tokens in a tile
    run: Callable[..., torch.Tensor]


@triton.jit
def _sum(src, weights, ids, dst, WIDTH: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr):
    """A token's weighted sum, with all of its loads in flight at once. LOCAL is 0 for all."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(TOP_K):
        row = token * TOP_K + slot
        live = tl.load(ids + row) < LOCAL if LOCAL else True
        x = tl.load(src + row * WIDTH + column, live, 0)
        total += x.to(tl.float32) * tl.load(weights + row)
    tl.store(dst + token * WIDTH + column, total.to(dst.dtype.element_ty))


def _transformed(weight: Weight, input_group: int) -> tuple[Any, dict[str, torch.Tensor]]:
    fmt = FORMATS[weight.fmt]
    tensors = {"weight": weight.data.view(torch.int32), "weight_scale": weight.scale}
    experts, n, words = tensors["weight"].shape
    if weight.fmt == "nvfp4":
        tensors["weight_scale_2"] = empty(experts).fill_(weight.global_scale)
    if fmt.zero_points:
        tensors["zero_point"] = weight.packed_zero_points().mT.contiguous()
    integers = {"b_dtype": "uint4", "weight_scale_group_size": fmt.group}
    schema = HummingWeightSchema(
        **SCHEMAS.get(weight.fmt, integers), has_zero_point=fmt.zero_points
    )
    inputs = HummingInputSchema(
        a_dtype="float8e4m3" if fmt.fp8_activations else "bfloat16",
        input_scale_group_size=input_group,
    )
    k = words * 32 // schema.b_dtype.num_bits
    return prepare_and_transform_humming_tensors(
        tensors, n, k, schema, inputs, experts, torch_dtype=torch.bfloat16
    )


class Humming(Base):
    def __init__(self, model: Model, gate_up: Weight, down: Weight) -> None:
        super().__init__(model, gate_up, down)
        # The channels that share an input's scale, or 0 for all of a token's.
        groups = {"fp8_block": [128], "w4a8": [0, 128]}.get(self.fmt, [0])
        self.pairs = {g: [_transformed(weight, g) for weight in self.weights] for g in groups}
        self.locks = ints(get_stream_k_locks_numel()).zero_()

    def settings(self, tokens: int) -> Settings:
        """Tiles come from Humming's own heuristics, which leave dependent launch (PDL) off."""
        m = self.model
        rows = -(-tokens * m.top_k * m.local_experts // m.experts)
        for group, pair in self.pairs.items():
            by_token = self.fp8 and not group  # which glue.py cannot do
            for pdl in (False, True) if tokens <= 16 else (False,):
                gemms = [self._gemm(*each, "indexed", rows, pdl) for each in pair]
                for lean in (False,) if by_token else (False, True):
                    name = "indexed" + " pdl" * pdl + " lean" * lean + " by token" * by_token
                    yield name, partial(self._indexed, gemms, pdl, lean)
            if tokens >= 1024:
                gemms = [self._gemm(*each, "grouped_contiguous", rows, False) for each in pair]
                slots = torch.arange(tokens * m.top_k, dtype=torch.int32, device="cuda")
                layer = partial(self._grouped, gemms, slots.view(tokens, -1))
                yield "grouped" + " by token" * by_token, layer

    def _gemm(self, config: Any, tensors: dict[str, Any], kind: str, rows: int, pdl: bool) -> Gemm:
        tuning = get_heuristics_config(config, rows, gemm_type=kind) | {"use_pdl": pdl}
        run = partial(
            humming_forward,
            config,
            **tensors,
            locks=self.locks,
            valid_shape_m=rows,
            compute_config=json.dumps({"gemm_type": kind}),
            tuning_config=json.dumps([(rows - 1, rows, tuning)]),
        )
        return Gemm(config, tuning["block_shape"][0], run)

    def _input(self, gemm: Gemm, second: bool, x: torch.Tensor, **options: Any) -> dict[str, Any]:
        """A GEMM's input: activated if it is the second, quantized and scattered as need be."""
        layout = "normal" if options.get("scatter_idx") is None else "scatter"
        x, by_group, by_token = may_process_input(
            gemm.config, x, layout=layout, **options, **(SWIGLU if second else {})
        )
        return {"inputs": x, "input_scale": by_token if by_group is None else by_group}

    def _indexed(self, gemms: list[Gemm], pdl: bool, lean: bool, batch: Batch) -> torch.Tensor:
        """The GEMMs gather their own rows. If `lean`, the steps around them are our kernels."""
        router_weights, ids = self.route(batch)
        m, x, expert_map = self.model, batch.hidden_states, self.expert_map
        skips = expert_map is not None and ids.numel() > 2 * 132  # other ranks' rows, in SwiGLU
        live = ints(ids.numel(), 1) if skips else None
        plans = [self.align(ids, gemms[0].block, live)] * 2
        if gemms[0].block != gemms[1].block:
            plans[1] = self.align(ids, gemms[1].block)
        for second, scatter in ((False, None), (True, live)):
            if lean and scatter is None:
                x, scale = next_input(x, second, self.fp8)
                inputs = {"inputs": x, "input_scale": scale}
            else:
                inputs = self._input(gemms[second], second, x, use_pdl=pdl, scatter_idx=scatter)
            plan = dict(zip(PLAN, plans[second], strict=True))
            x = gemms[second].run(**inputs, **plan, top_k=1 if second else m.top_k)
        out = torch.empty_like(batch.hidden_states)
        if lean:
            local = 0 if expert_map is None else m.local_experts
            _sum[len(out), m.hidden // 1024](x, router_weights, ids, out, m.hidden, m.top_k, local)
        else:
            rows = x.view(*ids.shape, -1)
            self.vllm.steps.moe_fused_mul_sum(rows, router_weights, out, ids, expert_map)
        return out

    def _grouped(self, gemms: list[Gemm], slots: torch.Tensor, batch: Batch) -> torch.Tensor:
        """The rows are sorted by expert first. vLLM's default with expert parallelism."""
        router_weights, ids = self.route(batch)
        m, x = self.model, batch.hidden_states
        starts = empty(m.local_experts + 1, dtype=torch.int64)
        places, *scratch = (torch.empty_like(ids) for _ in range(4))
        size = self.vllm.ops.moe_permute_sort_workspace_size(ids.numel(), m.experts)
        self.vllm.ops.moe_prepare_scatter(
            ids, slots, self.expert_map, m.experts, m.local_experts,
            starts, places, empty(size, dtype=torch.int8), *scratch,
        )  # fmt: skip
        for second, scatter in ((False, places), (True, None)):
            inputs = self._input(
                gemms[second], second, x, scatter_idx=scatter, num_valid_tokens=starts[-1:]
            )
            x = gemms[second].run(**inputs, expert_layout=starts)
        out = torch.empty_like(batch.hidden_states)
        rows = x.view(*ids.shape, -1)
        self.vllm.ops.moe_unpermute(rows, router_weights, places.flatten(), starts, m.top_k, out)
        return out
