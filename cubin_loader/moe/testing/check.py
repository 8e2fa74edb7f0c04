"""The MoE pack's check for `qualify`: runs layers that need one given kernel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubin_loader import Gpu, Pack, gpu_of
from cubin_loader.moe.activation import Activation
from cubin_loader.moe.arguments import TYPE_NAMES, ceil_div
from cubin_loader.moe.call import Call
from cubin_loader.moe.execution import takes_fp8
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.fp8 import FP8_GROUP, quantize_groups, quantize_rows
from cubin_loader.moe.formats.states import QuantizedStates, States
from cubin_loader.moe.formats.table import FORMATS
from cubin_loader.moe.functions import fused_experts, fused_moe, router_logits, workspace_bytes
from cubin_loader.moe.lora import Lora, lora_experts
from cubin_loader.moe.pipelines.grouped import Grouped
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.projections import is_on_rows, is_w4a8
from cubin_loader.moe.routing.rule import Routing
from cubin_loader.moe.testing.dispatched import Dispatch, Encoding
from cubin_loader.moe.testing.merged import random_lora, reference_lora
from cubin_loader.moe.testing.reference import reference_experts, reference_route
from cubin_loader.moe.testing.samples import (
    as_foreign,
    extended_routings,
    random_experts,
    random_states,
    transposed,
    with_scales_in,
)
from kernel_manifest import KernelEntry

TOLERANCE = 0.01
FP8_TOLERANCE = 0.015  # against a reference that rounds the activations in the same way
UNROUNDED_TOLERANCE = 0.08  # for FP8 activations, against one that does not round them

_EXTENDED = ("route_extended", "assign_identity")
_FIRST_OPS = ("route", "assign", *_EXTENDED)
_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class Case(NamedTuple):
    label: str
    tokens: int
    experts: Experts
    routing: Routing
    states: str | None = None  # the format of hidden states that are already quantized


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each row's relative error. A row that should be zero must be exactly zero."""
    errors: Tensor = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=torch.inf)


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's relative error."""
    return float(row_errors(actual, expected).max()) if len(actual) else 0.0


def check(pack: Pack, kernel: KernelEntry) -> None:
    """Raises unless the layer is right, and repeats bit for bit, with this kernel forced."""
    torch.manual_seed(0)
    if kernel.op == "logits":
        _check_logits(
            pack, *(_DTYPES[str(kernel.attributes[n])] for n in ("dtype", "weight_dtype"))
        )
        return
    if kernel.op == "tabulate":
        for experts, given in _dispatches():
            check_dispatch(experts, given, pack=pack, force=(kernel.name,))
        return
    if kernel.op == "spread":
        _check_spread(pack, kernel)
        return
    if kernel.op == "quantize_rows":
        _check_quantized_rows(pack, kernel)
        return
    if kernel.op in ("adapt", "activate"):
        for experts, lora, tokens, scaled in _adapted(_DTYPES[str(kernel.attributes["dtype"])]):
            check_lora(experts, lora, tokens, scaled, pack=pack, force=(kernel.name,))
        return
    if kernel.op in _FIRST_OPS:
        counts = (3, 5) if is_direct(kernel) else (3, 16, 2500)
        check_placement(kernel.op, counts, pack=pack, force=(kernel.name,))
    attributes, force = kernel.attributes, [kernel.name]
    if is_on_rows(attributes):
        _check_on_dispatched_rows(pack, kernel)
    fused, fp8 = bool(attributes.get("fused_finalize")), bool(attributes.get("fp8_tokens"))
    family = attributes.get("family")
    # So that both GEMMs take FP8 activations or neither, and sum them alike.
    fallback = family == "portable" or not fp8
    if is_w4a8(attributes) or (attributes.get("weights") == "fp8" and fallback):
        force = [kernel.name.replace(kernel.op, op, 1) for op in ("gemm1", "gemm2")]
    # A last bit of GEMM1's largest result in a row would change the scale, and with it many codes.
    # So W4A8's GEMM1 is checked before a 16-bit GEMM2, and its GEMM2 after an exact activation.
    if input_alone := is_w4a8(attributes) and kernel.op == "gemm1":
        force[1], fp8 = _w4a16_gemm2(pack, kernel), False
    for label, tokens, experts, routing, states in _cases(kernel):
        out = torch.randn(tokens, experts.sizes.hidden, dtype=experts.sizes.dtype, device="cuda")
        x: States = (
            random_states(states, tokens, experts.sizes.hidden, swizzled=states == "nvfp4")
            if states
            else out
        )
        logits = torch.randn(tokens, experts.sizes.total, device="cuda")
        logits[:, experts.expert_offset] += 1  # uneven, so that tiles have many widths
        words = None if routing.table is None else torch.arange(tokens, device="cuda") - 1
        ids, weights = reference_route(logits, routing, token_ids=words)
        size, scaled = workspace_bytes(tokens, routing.top_k, experts), routing.scale_input
        results = []
        for poison in (0xFF, 0x7F):
            options: dict[str, Any] = {
                "pack": pack,
                "force": tuple(force),
                "fuse_finalize": fused,
                "out": torch.full_like(out, torch.nan),
                "workspace": torch.full((size,), poison, dtype=torch.uint8, device="cuda"),
            }
            if kernel.op.startswith("assign") or (is_direct(kernel) and kernel.op == "gemm2"):
                results.append(
                    fused_experts(x, ids, weights, experts, scale_input=scaled, **options)
                )
            else:
                results.append(fused_moe(x, logits, experts, routing, token_ids=words, **options))
        if input_alone:
            rows = x if isinstance(x, Tensor) else x.dequantize().to(out.dtype)
            x = QuantizedStates("fp8", *quantize_rows(rows))
        expected = reference_experts(
            x,
            ids,
            weights,
            experts,
            scale_input=scaled,
            fp8_activations=fp8,
            fp32_sums=family != "hopper",
        )
        if not (error := row_error(results[0], expected)) < (FP8_TOLERANCE if fp8 else TOLERANCE):
            raise AssertionError(f"{label}: a row is wrong by {error:.3g}")
        if not fused and not torch.equal(*results):
            raise AssertionError(f"{label}: two runs gave different bits")


def _w4a16_gemm2(pack: Pack, like: KernelEntry) -> str:
    wanted = {key: like.attributes[key] for key in ("family", "dtype", "weights", "scale_group")}
    wanted |= {"gemm": 2, "fp8_tokens": False, "fused_finalize": False}
    return next(k.name for k in pack.manifest.kernels if wanted.items() <= k.attributes.items())


def _check_logits(pack: Pack, dtype: torch.dtype, weight_type: torch.dtype) -> None:
    for tokens, experts, hidden, out_type in ((1, 128, 2048, dtype), (7, 5, 8200, torch.float32)):
        x = torch.randn(tokens, hidden + 8, dtype=dtype, device="cuda")[:, 8:]
        weight = torch.randn(experts, hidden, dtype=weight_type, device="cuda")
        bias = torch.randn_like(weight[:, 0]) * hidden**0.5
        logits = router_logits(x, weight, bias, dtype=out_type, pack=pack)
        expected = (x.double() @ weight.double().T + bias).float()
        if not (error := row_error(logits, expected)) < max(1e-5, torch.finfo(out_type).eps):
            raise AssertionError(f"{tokens} tokens: a row is wrong by {error:.3g}")


def check_placement(op: str, token_counts: tuple[int, ...], **options: Any) -> None:
    """Padding, replicas, counts, and shared and identity experts, on a rank with few experts."""
    places = torch.randint(-1, 3, (12, 2), dtype=torch.int32, device="cuda")
    held: dict[str, Any] = {"expert_map": places, "identity_experts": 4 * (op in _EXTENDED)}
    experts = random_experts(5, 256, 128, bias=True, shared_experts=2, **held)
    routing = Routing.renormalize(4)
    for tokens in token_counts:
        x = torch.randn(tokens, 256, dtype=torch.bfloat16, device="cuda")
        logits, gate = torch.randn(tokens, 12, device="cuda"), torch.randn_like(x[:, 0])
        ids, weights = reference_route(logits, routing)
        expected = reference_experts(x, ids, weights, experts, shared_gate=gate)
        padding, counts = torch.arange(tokens, device="cuda") % 7 == 1, places.new_ones(12)
        options |= {"padding": padding, "token_count": places.new_tensor(tokens - 1)}
        options |= {"shared_gate": gate, "counts_out": counts}
        if op.startswith("assign"):
            out = fused_experts(x, ids, weights, experts, **options)
        else:
            out = fused_moe(x, logits, experts, routing, **options)
        real = ~padding
        real[-1] = False
        if not (error := row_error(out, expected * real[:, None])) < TOLERANCE:
            raise AssertionError(f"placement of {tokens} tokens: a row is wrong by {error:.3g}")
        if not torch.equal(counts.long() - 1, ids[real].flatten().bincount(minlength=12)):
            raise AssertionError(f"placement of {tokens} tokens: the counts are wrong")


def check_dispatch(experts: Experts, given: Dispatch, **options: Any) -> None:
    """Real rows are right and repeat bit for bit, and no other row is written."""
    ids, hidden, results = given.ids, experts.sizes.hidden, []
    size = workspace_bytes(ids.numel(), 1, experts)
    for poison in (0xFF, 0x7F):
        out = ids.new_zeros(*ids.shape, hidden, dtype=experts.sizes.dtype)
        workspace = ids.new_full((size,), poison, dtype=torch.uint8)
        results.append(given.run(experts, out=out, workspace=workspace, **options))
    fp8 = takes_fp8(experts, options.get("pack"))
    error = row_error(results[0].view(-1, hidden), given.expected(experts, fp8).view(-1, hidden))
    label = f"{given.rows.dtype} rows of {list(given.rows.shape)}"
    if not error < (FP8_TOLERANCE if fp8 else TOLERANCE):
        raise AssertionError(f"{label}: a row is wrong by {error:.3g}")
    if not torch.equal(*results):
        raise AssertionError(f"{label}: two runs gave different bits")


def _dispatches() -> Iterator[tuple[Experts, Dispatch]]:
    """Each conversion in each layout. Some counts are negative, and some pass the last row."""
    encodings: tuple[Encoding, ...] = (None, "fp8", "ue8m0")
    for scheme, static in ((None, False), ("fp8_block", False), ("fp8_tensor", True)):
        experts = random_experts(5, 656, 256, bias=True, scheme=scheme, static=static)
        for encoding in encodings:
            random = partial(Dispatch.random, experts, encoding=encoding, weighted=not encoding)
            yield experts, random([70, -3, 1, 1 << 30, 33], (5, 90))
            yield experts, random([1, 3500, 0, 200, 9], (3700,), alignment=16)
    for count in (32, 1024):
        experts, counts = random_experts(count, 128, 64, torch.float16), torch.randint(4, [count])
        yield experts, Dispatch.random(experts, counts.tolist(), (count, 3), "fp8")
        yield experts, Dispatch.random(experts, counts.tolist(), (3 * count,))


def _dispatches_in_fp8(dtype: torch.dtype) -> Iterator[tuple[Experts, Dispatch]]:
    """Rows that are read where they lie, or converted first. The last tile passes their end."""
    for activation in (Activation.swiglu(), Activation.ungated("gelu")):
        experts = random_experts(4, 656, 256, dtype, scheme="fp8_block", activation=activation)
        for encoding in (None, "fp8"):
            yield experts, Dispatch.random(experts, [270, 0, 64, 300], (4, 300), encoding)
            yield experts, Dispatch.random(experts, [1, 700, 129, 9], (839,), encoding)


def _check_on_dispatched_rows(pack: Pack, kernel: KernelEntry) -> None:
    """It must give the bits of the GEMM that gathers, and write the same rows."""
    for experts, given in _dispatches_in_fp8(_DTYPES[str(kernel.attributes["dtype"])]):
        zeros = partial(torch.zeros_like, given.rows, dtype=experts.sizes.dtype)
        names = (kernel.name, kernel.name.replace("_on_rows", ""))
        if not torch.equal(
            *(given.run(experts, out=zeros(), pack=pack, force=(n,)) for n in names)
        ):
            raise AssertionError(f"rows of {list(given.rows.shape)} differ from gathered ones")


def _check_spread(pack: Pack, entry: KernelEntry) -> None:
    """Bit for bit. Before 8.9 it can only copy FP8, and no GEMM needs it."""
    kernel, tokens, top_k = pack.select(entry.op, name=entry.name), 77, 3
    rows = tokens * top_k
    places = torch.randperm(rows, device="cuda").int()
    places[torch.rand(rows, device="cuda") < 0.4] = -1
    slots = torch.nonzero(places >= 0)[:, 0]
    sources = ("fp8", "bf16", "f16") if gpu_of().capability >= (8, 9) else ("fp8",)
    for hidden, source in product((16, 656, 4384), sources):
        x = torch.randn(tokens, hidden, device="cuda").to(_DTYPES.get(source, torch.bfloat16))
        codes, scales = quantize_groups(x)
        data = codes.contiguous() if source == "fp8" else x
        sizes = [rows * hidden, rows * scales.shape[1] * 4, rows * 4]
        expected = torch.full([sum(sizes)], 0x7F, dtype=torch.uint8, device="cuda")
        copies, columns, slot_rows = expected.split_with_sizes(sizes)
        slot_rows.copy_(places.view(torch.uint8))
        workspace = expected.clone()
        layout = {
            "source": source,
            "target": "fp8",
            "hidden": hidden,
            "row_bytes": hidden * data.itemsize,
            "scale_row_stride": scales.stride(0),
            "scale_column_stride": scales.stride(1),
            "converted_scales": len(copies),
            ...: 0,
        }
        sort = {"top_k": top_k, "slot_rows": len(copies) + len(columns), ...: 0}
        kernel.launch(workspace, sort, rows, (data, scales, None, None), layout, grid=tokens)
        copies.view(rows, hidden)[places[slots]] = codes.view(torch.uint8)[slots // top_k]
        columns.view(torch.float32).view(-1, rows).T[places[slots]] = scales[slots // top_k]
        if not torch.equal(workspace, expected):
            raise AssertionError(f"{source} rows of {hidden} are not copied as they should be")


def _check_quantized_rows(pack: Pack, entry: KernelEntry) -> None:
    """Bit for bit, in place, with each size of team. W4A8's GEMMs check it with a table."""
    kernel, dtype = pack.select(entry.op, name=entry.name), _DTYPES[str(entry.attributes["dtype"])]
    for width in (16, 528, 1040, 2880, 7168, 16384):
        x = (torch.randn(77, width, device="cuda") * torch.arange(77).cuda()[:, None]).to(dtype)
        workspace = torch.cat([x.view(torch.uint8).flatten(), x.new_zeros(154).view(torch.uint8)])
        quantizing = (width, (0, 2 * width), (0, x.nbytes), (len(x), 0, 0))
        kernel.launch(workspace, workspace, quantizing, grid=5)
        codes, scales = quantize_rows(x)
        dealt = codes.view(torch.uint8).view(len(x), -1, 2, 8).mT.flatten(1)
        if not (
            torch.equal(workspace[: x.nbytes].view(len(x), -1)[:, :width], dealt)
            and torch.equal(workspace[x.nbytes :].view(torch.float32), scales[:, 0])
        ):
            raise AssertionError(f"rows of {width} have other codes or scales than they should")


def check_lora(
    experts: Experts, lora: Lora, tokens: int, scale_input: bool = False, **options: Any
) -> None:
    """The layer equals that on merged weights, and repeats bit for bit."""
    sizes, device = experts.sizes, experts.gate_up.device
    x = torch.randn(tokens, sizes.hidden, dtype=sizes.dtype, device=device)
    logits = torch.randn(tokens, sizes.total, device=device)
    adapters = len(next(pair for pair in lora if pair)[0])
    chosen = torch.randint(-1, adapters + 1, [tokens], device=device)
    chosen[: (tokens + 1) // 2] = adapters - 1  # so that one fills several pieces of a tile
    given = (x, *reference_route(logits, Routing.softmax(2)), experts, lora, chosen)
    size, results = workspace_bytes(tokens, 2, experts, lora=True), []
    for poison in (0xFF, 0x7F):
        workspace = x.new_full((size,), poison, dtype=torch.uint8)
        results.append(
            lora_experts(*given, scale_input=scale_input, workspace=workspace, **options)
        )
    error = row_error(results[0], reference_lora(*given, scale_input=scale_input))
    fp8 = experts.fp8_activations or takes_fp8(experts, options.get("pack"))
    if not error < (UNROUNDED_TOLERANCE if fp8 else TOLERANCE):
        raise AssertionError(f"{tokens} tokens with adapters: a row is wrong by {error:.3g}")
    if not torch.equal(*results):
        raise AssertionError(f"{tokens} tokens with adapters: two runs gave different bits")


def _adapted(dtype: torch.dtype) -> Iterator[tuple[Experts, Lora, int, bool]]:
    """With the number of tokens, and whether the weights scale the input."""
    clamped = Activation.swiglu(alpha=torch.rand(5).cuda() + 1, beta=1, limit=1.5)
    shard = {"expert_offset": 2, "total_experts": 9, "layout": "interleaved", "bias": True}
    cases: list[tuple[int, int, int, tuple[int, int, int], dict[str, Any]]] = [
        (1, 2304, 1280, (16, 16, 16), {}),
        (1500, 520, 328, (8, 40, 64), {"activation": clamped, **shard}),
        (40, 256, 384, (24, 0, 32), {"layout": "up_first", "shared_experts": 1}),
        (150, 136, 264, (0, 64, 8), {"activation": Activation.ungated("relu2")}),
        (90, 256, 128, (16, 8, 0), {"activation": Activation.situ(alpha=4, beta=25)}),
        (700, 400, 528, (16, 16, 16), {"scheme": "fp8_channel"}),
    ]
    for index, (tokens, hidden, intermediate, ranks, options) in enumerate(cases):
        experts = random_experts(5, hidden, intermediate, dtype, **options)
        yield experts, random_lora(experts, 3, ranks), tokens, index == 2


def scheme_for(kernel: KernelEntry) -> tuple[str | None, int]:
    """A scheme whose weights this kernel reads, and the step that their sizes come in."""
    if not (kind := FORMATS.get(str(kernel.attributes.get("weights")).removesuffix("_rows"))):
        return None, 8
    steps, group = kind.schemes, int(kernel.attributes.get("scale_group", 1))
    group = FP8_GROUP if is_w4a8(kernel.attributes) else group
    scheme = next(scheme for scheme in steps if steps[scheme] % group == 0)
    return scheme, max(kind.size_step, kind.schemes[scheme])


def is_direct(kernel: KernelEntry) -> bool:
    return kernel.attributes.get("sorted") is False


def _cases(kernel: KernelEntry) -> Iterator[Case]:
    if kernel.op in _FIRST_OPS and not is_direct(kernel):
        top2 = Routing(2, "softmax", normalize=True, logit_cap=3.0 * (kernel.op in _EXTENDED))
        for states in ("fp8", "mxfp8", "nvfp4") if kernel.op != "assign_identity" else ():
            yield Case(states, 131, random_experts(8, 416, 64), top2, states)
    if kernel.op == "route_extended":
        most = int(kernel.attributes["experts_per_lane"]) * 32
        experts = random_experts(most, 128, 64)
        for label, routing in extended_routings(most, 6).items():
            yield from (Case(label, tokens, experts, routing) for tokens in (2, 77))
        return
    if kernel.op.endswith("_identity"):
        dtype = _DTYPES[str(kernel.attributes.get("dtype", "bf16"))]
        for routing in (Routing.softmax(12, scale=6.0), Routing.llama4()):
            for tokens, hidden, scheme in ((1, 2880, None), (500, 1040, "nvfp4")):
                experts = random_experts(12, hidden, 64, dtype, scheme=scheme, identity_experts=9)
                yield Case("identity experts", tokens, experts, routing)
        return
    if kernel.op == "route":
        most = int(kernel.attributes["experts_per_lane"]) * 32
        bias = torch.randn(most, device="cuda") / 10
        grouped = Routing.deepseek_v3(8, groups=8, top_groups=4, bias=bias, scale=2.5)
        many, few = (4, 1) if is_direct(kernel) else (77, 5)
        yield Case("groups", many, random_experts(most, 128, 64), grouped)
        yield Case("odd count", few, random_experts(most - 3, 128, 64), Routing.softmax(32))
        return
    for case in _readable_by(kernel):
        top_k = case.routing.top_k
        if is_direct(kernel):
            most = (kernel.requires["slots"].max or top_k) // top_k
            case = case._replace(tokens=min(case.tokens, most), states=None)
        x = torch.empty(1, case.experts.sizes.hidden, dtype=case.experts.sizes.dtype, device="meta")
        call = Call(x, case.experts, None, case.routing)
        request = Request(call, Gpu("9.0"))
        if Grouped.objection(request, kernel):
            continue
        sizes = request.dimensions(case.tokens)
        allowed = all(bounds.holds(sizes[name]) for name, bounds in kernel.requires.items())
        if allowed and (case.tokens > 1 or kernel.op != "scatter"):
            yield case


def _readable_by(kernel: KernelEntry) -> list[Case]:
    dtype = _DTYPES[str(kernel.attributes.get("dtype", "bf16"))]
    weights, (scheme, step) = str(kernel.attributes.get("weights")), scheme_for(kernel)
    if weights.endswith("_rows"):
        return foreign_layers(dtype, scheme)
    cases = _layers(dtype, scheme, step)
    if is_w4a8(kernel.attributes):
        return [case._replace(experts=_as_w4a8(case.experts, kernel.op)) for case in cases]
    if weights.endswith("_transposed"):
        return [case._replace(experts=transposed(case.experts)) for case in cases]
    in_rows = weights == "fp8" or (weights == "dense" and dtype == torch.bfloat16)
    return cases + foreign_layers(dtype, scheme)[1:] if in_rows else cases


def _as_w4a8(experts: Experts, op: str) -> Experts:
    exact = Activation("relu", gated=experts.activation.gated)
    activation = experts.activation if op == "gemm1" else exact
    return replace(experts, activation=activation, fp8_activations=True)


@lru_cache(8)
def foreign_layers(dtype: torch.dtype, scheme: str | None, device: str = "cuda") -> list[Case]:
    """Each way of storing weights that FlashInfer's calls have."""

    def layer(count: int, *sizes: int, order: tuple[int, bool], **options: Any) -> Experts:
        options.setdefault("scheme", scheme)
        return as_foreign(random_experts(count, *sizes, dtype, device, **options), *order)  # type: ignore[call-arg,arg-type]

    top2, biased, fp8 = Routing.renormalize(2), partial(layer, bias=True), scheme == "fp8_block"
    alpha, beta, limit = torch.rand(3, 5, device=device) + 1
    clamped = Activation.swiglu(alpha=alpha, beta=beta, limit=limit)
    coarse = {"scheme": "fp8_tensor"} if fp8 else {}
    fine = {"scheme": "fp8_channel"} if fp8 else {}
    padded = {"hidden_size": 400, "intermediate_size": 272}
    no_gate = {"activation": Activation.ungated("gelu"), **padded, **fine}
    many = layer(12, 1280, 768, order=(32, False), layout="up_first", **coarse)
    return [
        Case("many shuffled tiles", 2500, many, Routing.renormalize(4)),
        Case("shuffled, one token", 1, many, top2),
        Case(
            "shuffled in blocks",
            333,
            biased(5, 768, 256, order=(32, True), activation=clamped, **fine),
            top2,
        ),
        Case("shuffled by halves", 700, biased(3, 512, 768, order=(16, True)), top2),
        Case("shuffled, no gate", 150, biased(3, 416, 288, order=(32, False), **no_gate), top2),
        Case(
            "shuffled, padded", 90, biased(3, 416, 288, order=(32, False), **padded, **fine), top2
        ),
        Case("in blocks", 200, biased(3, 256, 768, order=(0, True)), top2),
        Case("in order", 200, biased(4, 352, 224, order=(0, False), **coarse), top2),
    ]


@lru_cache(8)
def _layers(dtype: torch.dtype, scheme: str | None, step: int) -> list[Case]:
    def layer(count: int, *sizes: int, **options: Any) -> Experts:
        hidden, intermediate = (ceil_div(size, step) * step for size in sizes)
        options.setdefault("scheme", scheme)
        return random_experts(count, hidden, intermediate, dtype, **options)

    top2, biased = Routing.renormalize(2), partial(layer, bias=True)
    clamped = Activation.swiglu(alpha=torch.rand(5, device="cuda") + 1, beta=1, limit=1.5)
    shard: dict[str, Any] = {"expert_offset": 2, "total_experts": 9, "layout": "interleaved"}
    cases = [
        Case("one token", 1, layer(8, 1024, 512), top2),
        Case("many tiles", 2500, layer(12, 1280, 768), Routing.renormalize(4)),
        Case("thin experts", 300, layer(32, 2880, 176), top2),
        Case("ragged", 333, biased(5, 200, 328, activation=clamped, **shard), top2),
        Case(
            "no gate",
            150,
            biased(3, 136, 264, activation=Activation.ungated("gelu")),
            Routing.llama4(),
        ),
        Case("up first", 40, layer(4, 256, 384, layout="up_first"), top2),
        Case("situ", 90, layer(3, 256, 256, activation=Activation.situ(alpha=0.8, beta=1.5)), top2),
        Case("capped", 90, layer(3, 256, 256, activation=Activation.capped_swiglu(0.6)), top2),
    ]
    if scheme == "int4_128":
        padded = layer(4, 512, 640, hidden_size=400, intermediate_size=528)
        cases += [
            Case("padded", 400, padded, top2),
            Case("FP8 hidden states", 400, layer(4, 384, 256), top2, "fp8"),
            Case("long rows", 70, layer(2, 7168, 256), top2),
            Case("longest rows", 70, layer(2, 256, 16384), top2),
        ]
    if scheme == "fp8_block":
        cases += [
            Case("up starts within a block", 700, layer(3, 912, 320), top2),
            Case("per channel", 400, layer(4, 400, 528, scheme="fp8_channel"), top2, "fp8"),
            Case("static", 400, layer(4, 400, 528, scheme="fp8_tensor", static=True), top2),
        ]
        blocks, static = layer(5, 400, 384), layer(5, 400, 528, scheme="fp8_tensor", static=True)
        cases += [
            Case("BF16 scales", 500, with_scales_in(torch.bfloat16, blocks), top2),
            Case("E8M0 scales", 100, with_scales_in(torch.float8_e8m0fnu, blocks), top2),
            Case("FP16 scales by halves", 300, with_scales_in(torch.float16, static, True), top2),
        ]
    return cases
