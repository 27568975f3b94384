"""tokenyard as a layer's *quantisation method*, which is SGLang's name for what loads and runs its experts.

SGLang's loaders look at the method's class and attributes. So tokenyard's is a copy of the one that SGLang chose, in a
subclass of the same name, which overrides all that comes after loading.
"""

from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda
from torch import Tensor

from tokenyard.integrations import serving
from tokenyard.integrations.sglang import SGLANG, layouts, support
from tokenyard.integrations.sglang.dispatcher import Batch
from tokenyard.integrations.sglang.models import Block

_STACKS = ("w13", "w2")


class _Layer:
    """The state of one layer."""

    def __init__(self, layer: Any, method: Any) -> None:
        config, block = layer.moe_runner_config, Block(layer)
        support.require_options()
        support.require_layer(layer, method, block)
        self.layout_name = layouts.layout_of(method, layer)
        self.layout = layouts.LAYOUTS[self.layout_name]
        self.activation = support.activation_of(config)
        support.require_layout(self.layout_name, self.activation, block)
        self.exchanges: bool = get_moe_a2a_backend().is_deepep()
        self.invariant: bool = get_exec().deterministic.enable_deterministic_inference
        self.weighs_input: bool = config.apply_router_weight_on_input
        is_scaled_later = block.has_own_scaling and (self.exchanges or not is_cuda())
        self.scale = 1.0 if is_scaled_later else config.routed_scaling_factor or 1.0
        self._experts: serving.Experts | None = None

    @property
    def experts(self) -> serving.Experts:
        if self._experts is None:
            raise RuntimeError("SGLang ran a layer before it had finished loading the layer's weights.")
        return self._experts

    def load(self, layer: Any, inner: int) -> None:
        # SGLang calls this again after any update of the model, even if this layer has refused its part.
        if self._experts is not None and layouts.is_converted(self.layout):
            return
        gate_up, down = (serving.convert(layer, name, self.layout, inner=inner) for name in _STACKS)
        biases = [getattr(layer, f"{name}_weight_bias").data if layer.with_bias else None for name in _STACKS]
        self._experts = serving.Experts(
            gate_up,
            down,
            self.activation,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            invariant=self.invariant,
        )
        how = f"an exchange of {layer.moe_ep_size} ranks" if self.exchanges else "no exchange"
        SGLANG.accept(name_of(layer), self.layout_name, how)

    def tokens(self, x: Tensor, topk_output: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The first three arguments of `tokenyard.moe`."""
        weights = topk_output.topk_weights
        if self.weighs_input:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        return x, topk_output.topk_ids, weights if self.scale == 1 else weights * self.scale


class Method:
    """It comes before the class of SGLang's method."""

    tokenyard: _Layer

    # To SGLang, a method with no runner takes plain top-k results, with the ids of this rank's experts.
    runner = None
    load_up_proj_weight_first = False

    def create_weights(self, layer: Any, **options: Any) -> None:
        state = self.tokenyard
        if state.layout_name == "mxfp4_deepseek":
            options["fp4_scale_dtype"] = torch.float8_e8m0fnu
        super().create_weights(layer=layer, **options)  # type: ignore[misc]
        # A scheme may just have asked for the other order.
        self.load_up_proj_weight_first = False
        for name in _STACKS:
            serving.reserve(layer, name, state.layout)
            if layer.with_bias:
                # MXFP4's are bfloat16, even in a float16 model.
                bias = getattr(layer, f"{name}_weight_bias")
                bias.data = bias.data.float()
        if layouts.is_converted(state.layout):
            layer._derived_weight_cache_error = layer._weight_export_error = (
                f"tokenyard has converted the experts' {state.layout_name} weights, so they can be neither updated "
                f"nor exported. Restart SGLang with the new weights, or without {SGLANG.switch}."
            )

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def get_moe_runner_backend(self, layer: Any) -> None:
        return None

    def restore_weights_before_loading(self, layer: Any) -> None:
        """Weights that can be updated are still as the loader wrote them."""

    def process_weights_after_loading(self, layer: Any) -> None:
        # MXFP4's method pads the intermediate size, and keeps the result to itself.
        owner = self if hasattr(self, "intermediate_size_per_partition") else layer
        self.tokenyard.load(layer, owner.intermediate_size_per_partition)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        state = self.tokenyard
        if isinstance(dispatch_output, Batch):
            return dispatch_output.run()
        tokens = state.tokens(dispatch_output.hidden_states, dispatch_output.topk_output)
        return StandardCombineInput(state.experts.local(*tokens))


def name_of(layer: Any) -> str:
    return str(layer.layer_name or f"layer {layer.layer_id}")


def taken_over(layer: Any, method: Any) -> Method:
    """A method that loads as `method` does, and runs tokenyard. It raises `Unsupported` if there can be none."""
    state = _Layer(layer, method)
    # With either flag, MXFP4's method would pad the weights for that kernel.
    return serving.overridden(method, Method, tokenyard=state, use_marlin=False, use_deep_gemm=False)
