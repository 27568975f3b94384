"""The experts, and the whole layer from tokens to tokens."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tokenyard import _calls
from tokenyard._autocast import autocast
from tokenyard._formats import FORMATS, native_format
from tokenyard._ops import experts as experts_operators
from tokenyard._ops import moe as moe_operators
from tokenyard._ops import unfused as _unfused
from tokenyard._ops.endpoint import Endpoint
from tokenyard._ops.operands import EXPERT_INPUTS
from tokenyard._ops.operator import Arguments, tracked
from tokenyard._rebalance.tracking import use_weights
from tokenyard._transforms import intercepted
from tokenyard.activation import Activation, native_activation
from tokenyard.exchange import Exchange
from tokenyard.gemm import DispatchedGroups, Groups, needs_clearing, rows_arguments
from tokenyard.quantized import Quantized, as_stack, to_operand
from tokenyard.shards.dtensor import is_sharded, local_experts

AnyActivation: TypeAlias = str | Activation | Callable[[Tensor], Tensor]
Weight: TypeAlias = Tensor | Quantized
GateUp: TypeAlias = Weight | Sequence[Weight]


def _stacks(gate_up: GateUp, down: Weight) -> list[Weight]:
    if isinstance(gate_up, (Tensor, Quantized)):
        return [gate_up, down]
    if not isinstance(gate_up, (tuple, list)) or len(gate_up) != 2:
        raise TypeError(
            f"gate_up is a {type(gate_up).__name__}, but must be a tensor, a Quantized or a pair of them."
        )
    return [*gate_up, down]


def _stack_of_one(w: Weight) -> Weight:
    if not isinstance(w, (Tensor, Quantized)):
        raise TypeError(f"shared has a {type(w).__name__}, but its weights must be tensors or Quantized.")
    if len(w.shape) != 2:
        raise ValueError(f"shared has a weight of shape {list(w.shape)}, but each must be one matrix.")
    return w.unsqueeze(0) if isinstance(w, Tensor) else as_stack(w)


def _shared_stacks(shared: tuple[GateUp, Weight] | None) -> list[Weight]:
    if shared is None:
        return []
    if not isinstance(shared, (tuple, list)) or len(shared) != 2:
        raise TypeError(f"shared is a {type(shared).__name__}, but must be a pair (gate_up, down).")
    return [_stack_of_one(w) for w in _stacks(*shared)]


def _shared_result(
    x: Tensor, stacks: list[Weight], activation: AnyActivation, format: str | None, sms: int | None
) -> Tensor:
    *first, down = stacks
    bounds = torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[0]
    every_row = DispatchedGroups(bounds[:1], bounds[1:])
    return experts(
        x, first if first[1:] else first[0], down, every_row, activation=activation, format=format, sms=sms
    )


def _experts_arguments(
    stacks: list[Weight], biases: list[Any], activation: AnyActivation, format: str | None
) -> dict[str, Any]:
    gate_up, gate_up_format = to_operand(stacks[0])
    up, up_format = to_operand(stacks[1]) if len(stacks) == 3 else ([], 0)
    down, down_format = to_operand(stacks[-1])
    return {
        "gate_up": gate_up,
        "up": up,
        "down": down,
        "weight_formats": [gate_up_format, up_format, down_format],
        "gate_up_bias": biases[0],
        "down_bias": biases[1],
        "activation": activation if callable(activation) else native_activation(activation),
        "format": native_format(format),
    }


def _may_be_followed() -> bool:
    """A callable activation may have parameters of its own, so its arguments do not say."""
    return torch.is_grad_enabled() or intercepted()


def _local_endpoint(x: Tensor, topk_ids: Tensor, down: Weight) -> Endpoint:
    """An argument of the wrong kind counts as empty here. The call itself refuses it."""

    def size(tensor: object, dim: int) -> int:
        return tensor.shape[dim] if isinstance(tensor, (Tensor, Quantized)) and len(tensor.shape) > dim else 0

    return Endpoint((0, 1, size(down, 0), size(down, 0), size(topk_ids, 1), size(x, 0), 1))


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
    stacks = _stacks(gate_up, down)
    if isinstance(groups, DispatchedGroups):
        use_weights(groups.handle, (*stacks, gate_up_bias, down_bias))
    rows, *stacks, gate_up_bias, down_bias = autocast([rows, *stacks], [gate_up_bias, down_bias], out)
    biases = [gate_up_bias, down_bias]
    named = {**rows_arguments(rows, groups), **_experts_arguments(stacks, biases, activation, format)}
    named.update(weights=weights, out=out, dtype=None, keep=False, sms=sms)
    if callable(activation) and _may_be_followed():
        if not torch.compiler.is_compiling():
            experts_operators.experts.check_early(Arguments(**named))
        dtype = rows.dtype if isinstance(rows, Tensor) else torch.bfloat16 if out is None else out.dtype
        return _unfused.experts(rows, stacks, biases, groups, activation, weights, format, out, dtype, sms)
    clear = needs_clearing(groups, *[named[name] for name in ("rows", "weights", *EXPERT_INPUTS)])
    result: Tensor = experts_operators.experts(**named, clear=clear)[0]
    return result


def _check_moe(named: dict[str, Any]) -> None:
    """Before a first step that the operator does not take."""
    if not torch.compiler.is_compiling():
        moe_operators.moe.check_early(Arguments(**named))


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
    shared: tuple[GateUp, Weight] | None = None,
) -> Tensor:
    """The whole layer: each token's experts' results, weighted and summed. Negative ids are unused slots.

    The weights are those of `exchange.local_experts`, or DTensors with all the experts. With no `exchange`, every
    expert is local. Tokens travel in the format that the first product takes: see `experts`. `shared` is the
    `(gate_up, down)` of one more expert, without the first dimension. It takes every token, with a weight of 1, and
    runs while they travel.
    """
    if exchange is not None and not isinstance(exchange, Exchange):
        raise TypeError(f"exchange is a {type(exchange).__name__}, but must be a tokenyard.Exchange or None.")
    stacks = _stacks(gate_up, down)
    if is_sharded(stacks[0]) or is_sharded(down):
        names = ["gate_up"] * (len(stacks) - 1) + ["down"]
        stacks = [local_experts(name, stack, exchange) for name, stack in zip(names, stacks, strict=True)]
        down, gate_up_bias = stacks[-1], local_experts("gate_up_bias", gate_up_bias, exchange)
        down_bias = local_experts("down_bias", down_bias, exchange)
    if exchange is not None:
        use_weights(exchange._endpoint.sizes[0], (*stacks, gate_up_bias, down_bias))
    x, *cast, topk_weights, gate_up_bias, down_bias = autocast(
        [x, *stacks, *_shared_stacks(shared)], [topk_weights, gate_up_bias, down_bias], out
    )
    stacks, shared_stacks = cast[: len(stacks)], cast[len(stacks) :]
    biases = [gate_up_bias, down_bias]
    named = _experts_arguments(stacks, biases, activation, format)
    if exchange is None:
        endpoint = _local_endpoint(x, topk_ids, down)
    else:
        endpoint = exchange._endpoint
        capacity = _calls.compiled_capacity(endpoint, capacity, max_tokens)
        if sms is None:
            sms = endpoint.sms if exchange.device.type == "cpu" else exchange.sms
    of_shared = _experts_arguments(shared_stacks, [None, None], activation, format) if shared_stacks else {}
    own = tracked(
        x, topk_weights, *[named[name] for name in EXPERT_INPUTS], *map(of_shared.get, EXPERT_INPUTS)
    )
    named.update(x=x, topk_ids=topk_ids, topk_weights=topk_weights, max_tokens=max_tokens, capacity=capacity)
    named.update(endpoint.arguments("moe", own, sms), out=out, bias=None)
    unfused = callable(activation) and _may_be_followed()
    if of_shared:
        named["shared"] = of_shared
        if unfused or own or tracked(named["anchor"]) or intercepted():
            _check_moe(named)
            del named["shared"]
            named["bias"] = _shared_result(x, shared_stacks, activation, format, sms)
    if not (unfused and callable(activation)):
        result: Tensor = moe_operators.moe(**named)[0]
        return result

    _check_moe(named)
    travels_as = FORMATS[moe_operators.first_format(named["format"], named["weight_formats"][0])]
    bounds: dict[str, Any] = {} if exchange is None else {"max_tokens": max_tokens, "capacity": capacity}
    got = _calls.dispatch(
        endpoint, x, topk_ids, topk_weights, format=travels_as, **bounds, sms=sms, needed=own
    )()
    early, late = (got.weights, None) if moe_operators.weighs_in_experts(x.dtype) else (None, got.weights)
    y = _unfused.experts(
        got.rows, stacks, biases, got.route.groups, activation, early, format, None, x.dtype, sms
    )
    return _calls.combine(endpoint, y, got.route, late, None, out, sms, bias=named["bias"])()
