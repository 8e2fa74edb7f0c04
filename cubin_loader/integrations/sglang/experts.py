"""Takes the place of a quantization method's work on one layer, once its weights are loaded."""

import threading
from typing import Any

from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.runtime_context import get_exec, get_model
from torch import Tensor, nn

from cubin_loader import CubinLoaderError, moe
from cubin_loader.integrations.engines.weights import DUMMY_SCALE, SIDES, Weights, stored_scales
from cubin_loader.integrations.sglang.schemes import activation_of, schemes_of
from cubin_loader.moe.arguments import MAX_SLOTS
from cubin_loader.moe.checkpoint.schemes.base import with_8_bit_inputs

State = dict[str, tuple[nn.Parameter, Tensor]]  # each parameter, and the memory that it has


class Binding(Weights):
    """Making one rehearses the hand-over, and raises if that fails.

    An update loads into the parameters as they first were, which lie in the memory of those that
    are served. So the weights are held once, and captured graphs see the new ones.
    """

    def __init__(self, layer: Any, w4a8: bool) -> None:
        config, (first, second) = layer.moe_runner_config, schemes_of(layer)
        activation, layout = activation_of(config)
        super().__init__(
            layer,
            (with_8_bit_inputs(first), with_8_bit_inputs(second)) if w4a8 else (first, second),
            layer.params_dtype,
            "weight_bias" if layer.with_bias and hasattr(layer, "w2_weight_bias") else None,
            activation=activation,
            layout=layout,
            hidden_size=layer.hidden_size,  # Marlin's weights are padded
        )
        self._layer = layer  # torch.compile traces `_apply`, and cannot guard a weak proxy
        holder = nn.Module()
        for name, (_, data) in self._state().items():
            holder.register_parameter(name, nn.Parameter(data.to("meta"), requires_grad=False))
        self._rehearse(holder)
        self.top_k = config.top_k or 1
        self._invariant = bool(get_exec().deterministic.enable_deterministic_inference)
        self._repacks = isinstance(self.stand_in.down, moe.Prepared)
        self._stored: State = {}
        self._served: State = {}
        self._open = True  # the parameters are the stored ones
        # The calls of the loader: in the first load, and since the parameters were opened.
        self._whole: set[object] = set()
        self._loaded: set[object] = set()
        self._lock = threading.Lock()

    def take_over(self) -> None:
        self._make_room()
        self._stored = self._state()
        vars(self._layer.quant_method).update(
            apply=self._apply,
            restore_weights_before_loading=self.restore,
            process_weights_after_loading=self._hand_over,
        )

    def before_loading(
        self,
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None = None,
    ) -> None:
        if not self._repacks:
            return
        if not self._open:
            raise CubinLoaderError(
                f"the weights of {self._layer.layer_name} are repacked, so they cannot be written "
                "in place. Update them from disk, or between SGLang's calls that begin and end an "
                "update"
            )
        with self._lock:  # SGLang loads with several threads
            if self._served and not self._loaded:  # the loaders leave padding as it is
                for prefix in SIDES.values():
                    self._served[f"{prefix}weight"][1].zero_()
            self._loaded.add((id(param), shard_id, expert_id))

    def restore(self, layer: Any) -> None:
        self._put(self._stored)
        self._open = True

    def _hand_over(self, layer: Any) -> None:
        served, loaded, was_open = self._served, self._loaded, self._open
        if served and self._repacks and loaded and not loaded >= self._whole:
            raise CubinLoaderError(
                f"an update wrote only some of the tensors of {layer.layer_name}. Its weights are "
                "repacked, so write them all"
            )
        self._loaded, self._open = set(), False
        if not served and get_model().load_format == "dummy":
            for stored in stored_scales(layer):
                stored.data.fill_(DUMMY_SCALE)  # or some would be negative
        if was_open and (loaded or not (served and self._repacks)):
            for scale in self._input_scales():  # as in SGLang, all experts get the same
                scale.fill_(scale.max())
            for name, tensor in self._convert().items():
                if name in served:
                    if tensor.data_ptr() != served[name][1].data_ptr():
                        served[name][1].copy_(tensor)
                elif (parameter := getattr(layer, name, None)) is None:
                    layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
                else:
                    parameter.data = tensor
        if served:
            self._put(served)
            return
        self._served, self._whole = self._state(), loaded
        moe.Layer(self.experts()).preload(
            MAX_SLOTS // self.top_k, top_k=self.top_k, batch_invariant=self._invariant
        )

    def _apply(self, layer: Any, dispatch_output: Any) -> Any:
        """The ids are local, and -1 for another rank's experts and for padding."""
        config, chosen = layer.moe_runner_config, dispatch_output.topk_output
        weights, scale = chosen.topk_weights, config.routed_scaling_factor
        if scale not in (None, 1) and not layer.should_fuse_routed_scaling_factor_in_topk:
            weights = weights * scale
        out = moe.fused_experts(
            dispatch_output.hidden_states,
            chosen.topk_ids,
            weights,
            self.experts(),
            scale_input=config.apply_router_weight_on_input,
            batch_invariant=self._invariant,
        )
        return StandardCombineInput(out)

    def _state(self) -> State:
        named = self._layer.named_parameters(recurse=False)
        return {name: (p, p.data) for name, p in named if name.startswith(tuple(SIDES.values()))}

    def _put(self, state: State) -> None:
        for name in self._state():
            delattr(self._layer, name)
        for name, (parameter, data) in state.items():
            parameter.data = data
            self._layer.register_parameter(name, parameter)
