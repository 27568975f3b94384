"""The experts, and the whole layer from tokens to tokens."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard.activation import Activation, native_activation
from tokenyard.exchange import Exchange
from tokenyard.gemm import Groups, native_groups
from tokenyard.quantized import Quantized, native_format, native_rows, native_weights

AnyActivation: TypeAlias = str | Activation | Callable[[Tensor], Tensor]
Weight: TypeAlias = Tensor | Quantized
GateUp: TypeAlias = Weight | Sequence[Weight]


def _split(gate_up: GateUp) -> tuple[Weight, Weight | None]:
    if isinstance(gate_up, Tensor | Quantized):
        return gate_up, None
    if not isinstance(gate_up, tuple | list) or len(gate_up) != 2:
        raise TypeError(
            f"gate_up is a {type(gate_up).__name__}, but must be a tensor, a Quantized or a pair of them."
        )
    return gate_up[0], gate_up[1]


def _native_experts(
    gate_up: GateUp,
    down: Weight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: AnyActivation,
) -> Any:
    def run_custom(product: Tensor) -> tuple[Tensor, Any]:
        assert callable(activation)
        result = activation(product)
        return result, _bridge.view("the activation's result", result)

    named = "swiglu" if callable(activation) else activation
    first, up = _split(gate_up)
    return (
        native_weights("gate_up", first),
        None if up is None else native_weights("gate_up[1]", up),
        native_weights("down", down),
        _bridge.optional_view("gate_up_bias", gate_up_bias),
        _bridge.optional_view("down_bias", down_bias),
        native_activation(named if isinstance(named, Activation) else Activation(named)),
        run_custom if callable(activation) else None,
    )


def experts(
    rows: Tensor | Quantized,
    gate_up: GateUp,
    down: Weight,
    groups: Groups,
    *,
    activation: AnyActivation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weights: Tensor | None = None,
    format: str | None = None,
    out: Tensor | None = None,
    sms: int | None = None,
) -> Tensor:
    """Runs each group of `rows` through its expert, and scales each row's result by `weights`.

    `gate_up` is `[experts, 2 × inner, hidden]`, gate rows first, or a pair `(gate, up)`. `down` is
    `[experts, hidden, inner]`. A callable `activation` takes the whole first product and runs unfused. `format` is
    that of the rows entering each product: by default `"fp8"` for `"fp8_block"` weights, and otherwise as they come.
    """
    result = _C.experts(
        native_rows("rows", rows),
        _native_experts(gate_up, down, gate_up_bias, down_bias, activation),
        native_groups(groups),
        _bridge.optional_view("weights", weights),
        native_format(format),
        _bridge.optional_view("out", out),
        _bridge.context(rows.device, sms),
    )
    return _bridge.forward_only(
        result if out is None else out, rows, *_split(gate_up), down, gate_up_bias, down_bias, weights
    )


def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: GateUp,
    down: Weight,
    *,
    exchange: Exchange | None = None,
    activation: AnyActivation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    max_tokens: int | None = None,
    capacity: int | None = None,
    format: str | None = None,
    out: Tensor | None = None,
    sms: int | None = None,
) -> Tensor:
    """The whole layer: each token's experts' results, weighted and summed. Negative ids are unused slots.

    The weights are those of `exchange.local_experts`. With no `exchange`, every expert is local. Tokens travel in
    the format that the first product takes: see `experts`.
    """
    if exchange is not None and not isinstance(exchange, Exchange):
        raise TypeError(f"exchange is a {type(exchange).__name__}, but must be a tokenyard.Exchange or None.")
    result = _C.moe(
        _bridge.view("x", x),
        _bridge.view("topk_ids", topk_ids),
        _bridge.view("topk_weights", topk_weights),
        _native_experts(gate_up, down, gate_up_bias, down_bias, activation),
        None if exchange is None else exchange._native,
        _bridge.optional_integer("max_tokens", max_tokens),
        _bridge.optional_integer("capacity", capacity),
        native_format(format),
        _bridge.optional_view("out", out),
        _bridge.context(x.device, sms),
    )
    return _bridge.forward_only(
        result if out is None else out, x, topk_weights, *_split(gate_up), down, gate_up_bias, down_bias
    )
