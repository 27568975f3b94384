"""The experts, and the whole layer from tokens to tokens."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tokenyard._autocast import autocast
from tokenyard._formats import checked_format
from tokenyard._groups import DispatchedGroups, Groups
from tokenyard._ops.autograd import tracked
from tokenyard._ops.endpoint import Endpoint
from tokenyard._ops.experts import Experts
from tokenyard._ops.moe import Moe
from tokenyard._ops.operands import NOTHING_KEPT, ExpertWeights, Kept, Operand
from tokenyard._ops.plan import Sizes
from tokenyard._ops.unfused import run_unfused
from tokenyard._rebalance.tracking import use_weights
from tokenyard._transforms import intercepted, traced
from tokenyard.activation import Activation, native_activation
from tokenyard.exchange import Exchange
from tokenyard.gemm import checked_groups, needs_clearing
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


def _shared_stacks(shared: tuple[GateUp, Weight]) -> list[Weight]:
    if not isinstance(shared, (tuple, list)) or len(shared) != 2:
        raise TypeError(f"shared is a {type(shared).__name__}, but must be a pair (gate_up, down).")
    return [_stack_of_one(w) for w in _stacks(*shared)]


def _expert_weights(
    stacks: list[Weight],
    biases: list[Tensor | None],
    activation: AnyActivation,
    format: str | None,
    kept: Kept = NOTHING_KEPT,
) -> ExpertWeights:
    gate_up, down = to_operand(stacks[0]), to_operand(stacks[-1])
    up = to_operand(stacks[1]) if len(stacks) == 3 else None
    fused, custom = ("swiglu", activation) if callable(activation) else (activation, None)
    return ExpertWeights(
        gate_up,
        up,
        down,
        biases[0],
        biases[1],
        native_activation(fused),
        checked_format(format),
        kept,
        custom,
    )


def _run_experts(call: Experts) -> Tensor:
    if call.experts.unfused:
        call.check_early()
        return run_unfused(call)
    if not isinstance(call.groups, DispatchedGroups):
        call.clear = needs_clearing(call.groups, *call.inputs()[:-1])
    result: Tensor = call.apply()[0]
    return result


def _local_endpoint(x: Tensor, topk_ids: Tensor, down: Weight, invariant: bool) -> Endpoint:
    experts = _size(down, 0)
    return Endpoint(Sizes(0, 1, experts, experts, _size(topk_ids, 1), _size(x, 0), 1, invariant))


def _size(tensor: object, dim: int) -> int:
    """An argument of the wrong kind counts as empty here. The call itself refuses it."""
    shape = tensor.shape if isinstance(tensor, (Tensor, Quantized)) else ()
    return shape[dim] if len(shape) > dim else 0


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
    """Runs each group of rows through its expert: two GEMMs with an activation between them.

    Args:
        rows: `[capacity, hidden]` bfloat16 or float16, float32 on the CPU, or `Quantized`.
        gate_up: `[experts, 2 × inner, hidden]` with the gate's rows first, or a pair `(gate, up)`, or
            `[experts, inner, hidden]` if there is no gate. It has the type of plain rows, or is `Quantized`.
        down: `[experts, hidden, inner]`, likewise.
        groups: The rows of each expert.
        activation: A name, an `Activation`, or a callable from the whole preactivation to `[capacity, inner]`,
            which runs unfused.
        gate_up_bias, down_bias: `[experts, 2 × inner]` and `[experts, hidden]`, float32 or of the result's type.
        weights: `[capacity]` float32. They scale each row's result before it is rounded.
        format: That of the rows entering each GEMM. By default it is `"fp8"` for `"fp8_block"` weights and
            `"fp8_row"` for `"fp8_row"` weights. Otherwise the rows stay as they come.
        out: `[capacity, hidden]`. Its rows in no group stay untouched.
        sms: The most SMs, or CPU threads, to use.

    Returns:
        `out`, or `[capacity, hidden]` of the type of `rows`. Quantised rows give bfloat16.
    """
    stacks = _stacks(gate_up, down)
    if isinstance(groups, DispatchedGroups):
        use_weights(groups.handle, (*stacks, gate_up_bias, down_bias))
    rows, *stacks, gate_up_bias, down_bias = autocast([rows, *stacks], [gate_up_bias, down_bias], out)
    local = _expert_weights(stacks, [gate_up_bias, down_bias], activation, format)
    operand = to_operand(rows, as_rows=True)
    return _run_experts(Experts(operand, local, checked_groups(groups), weights, sms, out))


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
    invariant: bool = False,
    recompute: bool = False,
    _kept: Kept | None = None,
) -> Tensor:
    """The whole layer: each token's experts' results, weighted and summed.

    Args:
        x: `[tokens, hidden]` bfloat16 or float16, or float32 on the CPU.
        topk_ids: `[tokens, top_k]` int32 or int64. A negative id is an unused slot.
        topk_weights: `[tokens, top_k]`, float32 or of the type of `x`.
        gate_up, down, gate_up_bias, down_bias: As for `experts`, for `exchange.local_experts`. DTensors have all the
            experts.
        exchange: This rank's. Without one, every expert is local.
        activation, format: As for `experts`. Tokens travel in the format that the first GEMM takes.
        max_tokens, capacity: As for `Exchange.dispatch`.
        out: `[tokens, hidden]`, of the type of `x`.
        sms: The most SMs, or CPU threads, to use.
        shared: The `(gate_up, down)` of one more expert, without the first dimension. It takes every token, with a
            weight of 1, and runs while they travel.
        invariant: Whether a token's bits must not depend on the other tokens, on a GPU. That is slower for a few
            tokens. An `exchange` must itself be invariant.
        recompute: Whether to keep only `x` and the route for backward, which then takes one more GEMM.

    Returns:
        `out`, or `[tokens, hidden]` of the type of `x`.
    """
    if exchange is not None and not isinstance(exchange, Exchange):
        raise TypeError(f"exchange is a {type(exchange).__name__}, but must be a tokenyard.Exchange or None.")
    stacks = _stacks(gate_up, down)
    if is_sharded(stacks[0]) or is_sharded(down):
        names = ["gate_up"] * (len(stacks) - 1) + ["down"]
        stacks = [local_experts(name, stack, exchange) for name, stack in zip(names, stacks, strict=True)]
        down, gate_up_bias = stacks[-1], local_experts("gate_up_bias", gate_up_bias, exchange)
        down_bias = local_experts("down_bias", down_bias, exchange)
    if exchange is None:
        endpoint = _local_endpoint(x, topk_ids, down, bool(invariant))
    else:
        endpoint = exchange._endpoint
        use_weights(endpoint.sizes.handle, (*stacks, gate_up_bias, down_bias))
        if capacity is None and traced():
            capacity = endpoint.sizes.worst_case(max_tokens)
        if sms is None:
            sms = endpoint.sms if exchange.device.type == "cpu" else exchange.sms
    operands = [x, *stacks] if shared is None else [x, *stacks, *_shared_stacks(shared)]
    x, *cast, topk_weights, gate_up_bias, down_bias = autocast(
        operands, [topk_weights, gate_up_bias, down_bias], out
    )
    local = _expert_weights(
        cast[: len(stacks)], [gate_up_bias, down_bias], activation, format, _kept or NOTHING_KEPT
    )
    of_shared = (
        None if shared is None else _expert_weights(cast[len(stacks) :], [None, None], activation, format)
    )

    own = torch.is_grad_enabled() and tracked(
        x, topk_weights, *local.inputs(), *(of_shared.inputs() if of_shared else ())
    )
    arguments, unfused = endpoint.arguments("moe", own), local.unfused
    call = Moe(
        x,
        topk_ids,
        topk_weights,
        local,
        arguments,
        sms,
        max_tokens,
        capacity,
        out,
        bool(invariant),
        bool(recompute),
        _kept is None,
        shared=of_shared,
    )
    if of_shared and (unfused or own or tracked(arguments.anchor) or intercepted()):
        # Only the native layer runs the shared expert itself. Here it runs first, and its result is combine's bias.
        call.check_early()
        bounds = torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[0]
        every_row = DispatchedGroups(bounds[:1], bounds[1:])
        call.shared, call.bias = None, _run_experts(Experts(Operand(x), of_shared, every_row, None, sms))
    if unfused:
        call.check_early()
    result: Tensor = (call.in_steps(endpoint) if unfused else call.apply())[0]
    return result
