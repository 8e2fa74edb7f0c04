"""Takes a call through its checks and its plan to the launches.

Plans are kept by a call's text and its tensors' layouts. They hold no tensor and no address: each
call hands all of its tensors to the launcher.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cubin_loader import Gpu, Pack, layouts
from cubin_loader.moe import arguments
from cubin_loader.moe.call import PLACING, Call, ExpertRows, Own, Spec, Tensors
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.states import readable, source_of
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.pipelines.base import Pipeline
from cubin_loader.moe.pipelines.choice import Planner
from cubin_loader.moe.pipelines.request import Request
from cubin_loader.moe.pipelines.workspace import Workspace
from cubin_loader.moe.projections import check_in_place
from cubin_loader.moe.records import rebuild
from cubin_loader.moe.routing.launch import Router

Result = Tensor | ExpertRows

_KEPT = 4096  # entries in each table, which starts afresh when it is full
_OWN, _X = len(Own._fields), Own._fields.index("x")
_READ_BY_TOKEN = ("logits", "topk_ids", "topk_weights", "padding", "shared_gate", "token_ids")
_BY_TOKEN = [Own._fields.index(name) for name in ("out", "ids_out", "x", *_READ_BY_TOKEN)]

# As in Inductor's code: on the current GPU, and in half the time of torch.empty.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)  # a CPU build has none


class _Checked(NamedTuple):
    """Calls that differ only in their number of tokens, one of which has passed its checks."""

    planner: Planner
    device: int | None  # if it is a GPU
    differentiable: tuple[int, ...]  # positions among the tensors


class _Ready(NamedTuple):
    """Such calls with one number of tokens."""

    launch: Callable[..., None]
    numbers: tuple[int, ...]
    out: tuple[Any, ...]  # the arguments of `_empty`
    scratch: tuple[Any, ...]
    device: int | None
    differentiable: tuple[int, ...]


class Plans:
    """Those of all the calls with one pack and one `Spec`."""

    def __init__(self) -> None:
        self._ready: dict[object, _Ready] = {}
        self._checked: dict[object, _Checked] = {}
        self._planners: dict[object, Planner] = {}

    def repeat(self, tensors: Tensors) -> Tensor | None:
        """Runs a call that is like an earlier one, or gives None. This is the hot path."""
        key = layouts(*tensors)
        ready = self._ready.get(key) or (key and self._for_new_count(key, tensors))
        if not ready:
            return None
        launch, numbers, out_form, scratch_form, device, differentiable = ready
        if torch.is_grad_enabled():
            for position in differentiable:
                if tensors[position].requires_grad:
                    return None
        out, scratch = tensors[0], tensors[1]
        empty = _empty if device is not None and device == _current_device() else None
        if out is None:
            out = empty(*out_form) if empty else _empty_beside(tensors[_X], *out_form)
        if scratch is None:
            scratch = empty(*scratch_form) if empty else _empty_beside(out, *scratch_form)
        launch(out, scratch, *tensors, *numbers)
        return out  # type: ignore[no-any-return]

    def run(self, call: Call, pack: Pack) -> Result:
        """Runs a call that has passed its checks. What the kernels cannot use is copied."""
        device = arguments.device_index("hidden_states", call.data)
        if not call.data.shape[0]:
            return call.with_outputs().result()
        for seen in _watchers:
            seen.append((call, pack))
        staged = staged_call(call)
        tensors = staged.flat()[1]
        planner, tokens = self.planner(staged, tensors, pack, device), call.data.shape[0]
        plan, workspace = planner.plan(tokens), planner.request.workspace(tokens)
        if call.workspace is not None:
            check_workspace(call.workspace, planner.request.workspace(tokens, merging=True).size)
            if len(call.workspace) < workspace.size:  # as `workspace_bytes` counts on merged slots
                staged = replace(staged, workspace=None)
        if (
            staged is call
            and call.finalize
            and not call.fuse_finalize
            and (key := layouts(*tensors))
        ):
            wanted = {id(tensor) for _, tensor in call.differentiable() if tensor is not None}
            positions = tuple([i for i, tensor in enumerate(tensors) if id(tensor) in wanted])
            checked = _Checked(planner, device if call.data.is_cuda else None, positions)
            _put(self._ready, key, _ready(checked, tokens, workspace))
            if tokens > 1 and (kind := _kind_of(tensors)):  # one token passes with any strides
                _put(self._checked, kind, checked)
            if (out := self.repeat(tensors)) is not None:
                return out
        return _launch_in_steps(call, staged.with_outputs(), plan, workspace)

    def planner(self, call: Call, tensors: Tensors, pack: Pack, device: int | Gpu) -> Planner:
        small = [call.logits, call.topk_ids, call.topk_weights, call.ids_out, call.token_ids]
        small += [getattr(call, name) for name in PLACING]
        types = [None if tensor is None else tensor.dtype for tensor in small]
        weights = layouts(*tensors[_OWN:])
        key = (device, weights, call.top_k, source_of(call.hidden_states), *types)
        if planner := self._planners.get(key):
            return planner
        check_in_place(call.experts)
        planner = Planner(pack, Request(call, device))
        if weights is not None:
            _put(self._planners, key, planner)
        return planner

    def _for_new_count(self, key: bytes, tensors: Tensors) -> _Ready | None:
        """Only the checks that depend on the number of tokens are made again."""
        if not self._checked or not (checked := self._checked.get(_kind_of(tensors))):
            return None
        x, given, request = tensors[_X], tensors[1], checked.planner.request
        workspace = request.workspace(tokens := x.shape[0])
        if not arguments.readable_in_place(x) or (
            given is not None and len(given) < workspace.size
        ):
            return None
        _put(self._ready, key, ready := _ready(checked, tokens, workspace))
        return ready

    def forget(self) -> None:
        self._ready.clear()
        self._checked.clear()
        self._planners.clear()


_plans: WeakKeyDictionary[Pack, dict[Spec, Plans]] = WeakKeyDictionary()
_all_plans: WeakKeyDictionary[Plans, None] = WeakKeyDictionary()  # with those only a Layer holds
_routers: WeakKeyDictionary[Pack, Router] = WeakKeyDictionary()
_watchers: list[list[tuple[Call, Pack]]] = []


def plans_for(pack: Pack, spec: Spec) -> Plans:
    """`pack` is from `moe_pack`."""
    by_spec = _plans.get(pack) or _plans.setdefault(pack, {})
    if (plans := by_spec.get(spec)) is None:
        _put(by_spec, spec, plans := Plans())
        _all_plans[plans] = None
    return plans


def router_for(pack: Pack) -> Router:
    return _routers.get(pack) or _routers.setdefault(pack, Router(pack))


def plan_for(call: Call, device: int | Gpu, tuned: bool = True) -> Pipeline:
    """The plan alone, which needs neither real tensors nor a real GPU."""
    planner = Planner(pack := moe_pack(call.pack), Request(call, device), tuned)
    assert pack  # which the planner does not keep
    return planner.plan(call.data.shape[0])


def takes_fp8(experts: Experts, pack: Pack | None = None) -> bool:
    """Whether GEMM1 rounds the hidden states to FP8, on the GPU that holds these experts."""
    x = torch.empty(1, experts.sizes.hidden, dtype=experts.sizes.dtype, device="meta")
    device = arguments.device_index("experts", experts.flat.tensors[0])
    given = (x.new_empty(1, 1, dtype=torch.int32), x.new_empty(1, 1))
    call = Call(x, experts, None, None, *given, batch_invariant=True, pack=pack)  # so, sorted
    return bool(plan_for(call, device).gemm1.attributes["fp8_tokens"])


def forget_plans() -> None:
    for plans in list(_all_plans):
        plans.forget()


@contextmanager
def watching() -> Iterator[list[tuple[Call, Pack]]]:
    """Lists a call of each shape that is made meanwhile, for `moe.tune`."""
    forget_plans()  # so that each shape passes through the planning again
    seen: list[tuple[Call, Pack]] = []
    _watchers.append(seen)
    try:
        yield seen
    finally:
        _watchers.pop()


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _KEPT:
        table.clear()
    table[key] = value


def _kind_of(tensors: Tensors) -> bytes | None:
    """The layouts of a call's first token, if its tensors agree on how many there are."""
    first, counts = list(tensors), set()
    for position in _BY_TOKEN:
        if (tensor := first[position]) is not None:
            if not tensor.ndim:
                return None
            counts.add(tensor.shape[0])
            first[position] = tensor[:1]
    return layouts(*first) if len(counts) == 1 and tensors[_X + 1] is None else None


def _ready(checked: _Checked, tokens: int, workspace: Workspace) -> _Ready:
    plan, sizes = checked.planner.plan(tokens), checked.planner.request.sizes
    return _Ready(
        plan.sequences[0].launch_untraced,
        (*workspace, *plan.numbers(tokens, workspace)),
        ((tokens, sizes.hidden), (sizes.hidden, 1), sizes.dtype),
        ((workspace.size,), (1,), torch.uint8),
        *checked[1:],
    )


def _empty_beside(tensor: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty_strided(shape, strides, dtype=dtype)


def staged_call(call: Call) -> Call:
    """The call itself, or one with copies in the places of the tensors that need them."""
    changes: dict[str, Any] = {"hidden_states": readable(call.hidden_states)}
    for name in _READ_BY_TOKEN:
        changes[name] = arguments.dense(getattr(call, name))
    for name in ("out", "ids_out"):
        changes[name] = _writable(name, getattr(call, name))
    for name in ("routing", "experts"):
        changes[name] = _with_dense_vectors(getattr(call, name))
    if all(value is getattr(call, name) for name, value in changes.items()):
        return call
    return replace(call, **changes)


def _with_dense_vectors(record: Any) -> Any:
    """The kernels read what has one value for each expert as a plain array."""
    tensors = record.flat.tensors if record else ()
    dense: list[Any] = [
        arguments.dense(tensor) if tensor.ndim == 1 else tensor for tensor in tensors
    ]
    return record if all(map(is_, dense, tensors)) else rebuild(record.flat.text, iter(dense))


def _writable(name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (
        tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    ):
        return tensor
    if any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ValueError(f"{name} is an expanded tensor, so its elements share memory")
    return tensor.new_empty(tensor.shape)


def check_workspace(given: Tensor, size: int) -> None:
    if given.numel() < size:
        raise ValueError(
            f"workspace has {given.numel()} bytes, and this call needs {size}; "
            "size it with moe.workspace_bytes"
        )
    if not given.is_contiguous() or given.data_ptr() % 16:
        raise ValueError(
            "workspace must be contiguous and 16-byte aligned, as torch.empty makes it"
        )


def _launch_in_steps(call: Call, staged: Call, plan: Pipeline, workspace: Workspace) -> Result:
    """For a call that needs torch's help between the launches, or after them."""
    out, scratch = staged.out, staged.workspace
    assert out is not None
    numbers = (*workspace, *plan.numbers(call.data.shape[0], workspace))
    scratch = out.new_empty(workspace.size, dtype=torch.uint8) if scratch is None else scratch
    for index, sequence in enumerate(plan.sequences):
        if index:
            out.zero_()
        sequence.launch_untraced(out, scratch, *staged.flat()[1], *numbers)
    for offset, to in (
        (workspace.slot_rows, staged.positions_out),
        (workspace.slot_weights, staged.weights_out),
    ):
        if to is not None:
            to.copy_(scratch[offset : offset + to.nbytes].view(to.dtype).view(to.shape))
    if staged.weights_out is not None and call.scale_input:
        staged.weights_out.fill_(1)
    for name in ("out", "ids_out"):
        if (given := getattr(call, name)) is not None and given is not getattr(staged, name):
            setattr(staged, name, given.copy_(getattr(staged, name)))
    return staged.result()
