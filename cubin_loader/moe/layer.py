"""`Layer`: the owner of one MoE layer's weights, its routing rule and its plans."""

from collections.abc import Callable, Iterable, Mapping
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor, nn

from cubin_loader import Pack
from cubin_loader.moe import arguments, dispatch, execution, preloading, state
from cubin_loader.moe.call import NO_ROUTING, WRITTEN, Own, Spec, check_experts, check_routing
from cubin_loader.moe.experts import Experts
from cubin_loader.moe.formats.states import States
from cubin_loader.moe.functions import fused_experts, fused_moe, router_logits
from cubin_loader.moe.kernels import moe_pack
from cubin_loader.moe.records import rebuild
from cubin_loader.moe.routing import product
from cubin_loader.moe.routing.rule import Routing

# The rest of `Own`, around the usual call's tensors.
_BEFORE, _AFTER = (None,) * WRITTEN, (None,) * (len(Own._fields) - Own._fields.index("padding"))
_OF_ROUTER = ("batch_invariant", "pack")  # options


def _text(spec: Spec, routed: tuple[str, ...], weights: int) -> str:
    own = [name in ("out", "x", *routed) for name in Own._fields]
    return dispatch.operator_text(spec, own + [True] * weights)


def _parameter(tensor: Tensor) -> nn.Parameter:
    with torch.inference_mode(tensor.is_inference()):
        return nn.Parameter(tensor.detach(), requires_grad=False)


class _Router(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = _parameter(weight), None if bias is None else _parameter(bias)


class Layer(nn.Module):
    """The experts' tensors and the routing's are its parameters, in the memory that they had.

    Drop the `Experts` that it was made from, and the layer alone holds that memory. With no
    `routing`, it takes only given ids. With the `router`'s weight, it needs no logits.
    """

    def __init__(
        self,
        experts: Experts,
        routing: Routing | None = None,
        *,
        router: Tensor | None = None,
        router_bias: Tensor | None = None,
        pack: Pack | None = None,
    ) -> None:
        super().__init__()
        check_experts(experts)
        if routing is not None:
            check_routing(routing)
        self.pack, self.router = pack, None
        if router is not None or router_bias is not None:
            check_routing(routing)
            sizes, device = experts.sizes, experts.gate_up.device
            shape = (sizes.total, sizes.hidden)
            product.check_weights(router, router_bias, sizes.dtype, shape, device)
            self.router = _Router(router, router_bias)  # type: ignore[arg-type]
        self._adopt(experts, routing)

    def forward(
        self,
        hidden_states: States,
        logits: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        topk_ids: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`layer(x, logits)` is `fused_moe`, and `layer(x, ids, weights)` is `fused_experts`.

        Either takes that function's options. `layer(x)` is the first, after `router_logits`.
        """
        if logits is None and topk_ids is None and (router := self.router) is not None:
            shared = {name: options[name] for name in _OF_ROUTER if name in options}
            shared.setdefault("pack", self.pack)
            hidden_states = dispatch.autocast(hidden_states, self._sizes.dtype)
            logits = router_logits(hidden_states, router.weight, router.bias, **shared)
        if topk_weights is not None and topk_ids is None:
            logits, topk_ids = None, logits
        if not options and (logits is None or topk_ids is None):
            given, weights = topk_ids is not None, self._parameters.values()
            if given and self._routing_tensors:
                weights = list(weights)[self._routing_tensors :]  # type: ignore[assignment]
            if torch.compiler.is_compiling():
                routed = [topk_ids, topk_weights] if given else [logits]
                out = self._trace(self._texts[1 if given else 0], hidden_states, routed, weights)
            else:
                plans = self._plans
                plans = plans if plans and plans[2] is self.pack else self._find_plans()
                own = (*_BEFORE, hidden_states, None, None, logits, topk_ids, topk_weights, *_AFTER)
                out = plans[given].repeat((*own, *weights))
            if out is not None:
                return out
        experts, routing = self._records()
        options = {"pack": self.pack, **options}
        if topk_ids is None:
            if routing is None:
                raise TypeError("this Layer has no routing, so call it as layer(x, ids, weights)")
            return fused_moe(hidden_states, logits, experts, routing, **options)  # type: ignore[arg-type]
        if logits is not None:
            raise TypeError("give either logits, or topk_ids and topk_weights")
        options = {"scale_input": self._scale_input, **options}
        return fused_experts(hidden_states, topk_ids, topk_weights, experts, **options)  # type: ignore[arg-type]

    @property
    def experts(self) -> Experts:
        """Of the layer's own tensors, as they are now."""
        return self._records()[0]

    @property
    def routing(self) -> Routing | None:
        return self._records()[1]

    def preload(
        self,
        max_tokens: int = 8192,
        *,
        top_k: int | None = None,
        batch_invariant: bool = False,
        lora: bool = False,
        dispatched: bool = False,
    ) -> list[str]:
        """Fetches and loads each kernel that calls of up to `max_tokens` can use; gives the names.

        It covers logits and given ids, with any option but `fuse_finalize`. `lora` adds
        `lora_experts`, and `dispatched` adds `dispatched_experts`. With no routing, give `top_k`.
        """
        experts, routing = self._records()
        top_k = routing.top_k if top_k is None and routing else top_k
        arguments.check_count("top_k", top_k, 1, arguments.MAX_TOP_K)
        assert top_k
        most = arguments.MAX_SLOTS // (top_k + experts.shared_experts)
        arguments.check_count("max_tokens", max_tokens, 1, most)
        uses = list(preloading.usual(experts, routing, top_k, max_tokens))
        uses += [preloading.adapted(experts, routing, top_k, max_tokens)] if lora else []
        uses += [preloading.dispatched(experts, max_tokens)] if dispatched else []
        pack = moe_pack(self.pack)
        found = [k for use in uses for k in preloading.kernels_of(use, pack, batch_invariant)]
        if self.router is not None:
            found.append(product.kernel_for(pack, uses[0][0].data, self.router.weight))
        kernels = {kernel.name: kernel for kernel in found}
        for kernel in kernels.values():
            kernel.load()
        return sorted(kernels)

    def extra_repr(self) -> str:
        experts, routing = self._records()
        dtype, local, total, hidden, intermediate, shared = experts.sizes
        kind = getattr(experts.gate_up, "format", dtype)
        top = f", top {routing.top_k}" if routing else ""
        also = f" and {shared} shared" if shared else ""
        return f"{local - shared} of {total} experts{also}, {hidden} x {intermediate}, {kind}{top}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plans": None, "_built": None}  # type: ignore[no-untyped-call]

    def _adopt(self, experts: Experts, routing: Routing | None) -> None:
        rule = NO_ROUTING if routing is None else routing.flat
        names = (*rule.names, *state.parameter_names(experts))
        self._parameters.clear()
        for name, tensor in zip(names, (*rule.tensors, *experts.flat.tensors), strict=True):
            self.register_parameter(name, _parameter(tensor))
        self._scale_input = bool(routing and routing.scale_input)
        spec = Spec(experts.flat.text, scale_input=self._scale_input)
        self._specs = spec._replace(routing=rule.text), spec  # for logits, and for given ids
        self._routing_tensors, self._sizes = len(rule.tensors), experts.sizes
        self._texts = (  # made here, since all that a traced call reads becomes a guard
            _text(self._specs[0], ("logits",), len(names)),
            _text(self._specs[1], ("topk_ids", "topk_weights"), len(experts.flat.tensors)),
        )
        self._plans: tuple[Any, ...] | None = None
        self._built: tuple[Any, ...] | None = None

    def _find_plans(self) -> tuple[Any, ...]:
        """For logits and for given ids, and then the pack that they are for."""
        pack = moe_pack(self.pack)
        self._plans = (*(execution.plans_for(pack, spec) for spec in self._specs), self.pack)
        return self._plans

    def _trace(self, text: str, x: Any, routed: list[Any], weights: Iterable[Any]) -> Tensor | None:
        """The usual call, with its checks left to the operator: each traced one becomes a guard."""
        if not (isinstance(x, Tensor) and isinstance(scores := routed[-1], Tensor)):
            return None
        if x.dtype != self._sizes.dtype or x.ndim != 2:
            return None
        if torch.is_grad_enabled() and (x.requires_grad or scores.requires_grad):
            return None
        out = x.new_empty(x.shape[0], self._sizes.hidden)
        dispatch.call_operator(text, [x, *routed, *weights], [out], self.pack)
        return out

    def _records(self) -> tuple[Experts, Routing | None]:
        tensors = tuple(self._parameters.values())
        compiling = torch.compiler.is_compiling()
        if not compiling and self._built and all(map(is_, self._built[0], tensors)):
            return self._built[1], self._built[2]
        rest: Any = iter(tensors)
        routing, experts = (
            rebuild(self._specs[0].routing, rest),
            rebuild(self._specs[0].experts, rest),
        )
        if not compiling and all(type(tensor) is nn.Parameter for tensor in tensors):
            self._built = tensors, experts, routing
        return experts, routing

    # nn.Module calls the methods below.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._built = None  # or it would keep the one that this replaces
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.no_grad():
            self._adopt(*state.converted(*self._records(), fn))
        if self.router is not None and recurse:
            self.router._apply(fn)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in state.export(*self._records()).items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key[len(prefix) :]: t for key, t in state_dict.items() if key.startswith(prefix)}
        wanted = state.template(*self._records())
        missing_keys += [prefix + name for name in wanted if name not in own]
        unexpected_keys += [
            prefix + name
            for name in own
            if name not in wanted and name.partition(".")[0] not in self._modules
        ]
        try:
            given = {
                name: state.fitted(name, own[name], wanted[name]) for name in wanted if name in own
            }
            if local_metadata.get("assign_to_params_buffers"):
                self._adopt(*state.replaced(*self._records(), given))
            else:
                state.write(*self._records(), given)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
