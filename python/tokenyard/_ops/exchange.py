"""The operators behind `dispatch` and `combine`.

`vote` says that this rank needs gradients. On the CPU the last result says whether any rank does. A traced graph
may be run with inputs that need them where its examples did not, so the derivative looks at them again.
"""

from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops import gradients
from tokenyard._ops.endpoint import (
    BACKWARD,
    FORWARD,
    ROUTE,
    Collective,
    Sizes,
    endpoint_of,
    native_exchange,
    native_route,
)
from tokenyard._ops.operands import Like, dense, device_of, empty_planes, like, make_carrier, native_values
from tokenyard._ops.operator import Arguments, Gradients, Results, carrier

BIASES = ("bias", "second_bias")
# What a combine keeps if no rank needs the gradient of its rows.
FOR_BIASES_ALONE: dict[str, Any] = {"plan": None}


def need_gradients(*values: Any) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in map(carrier, values))


def _poll(device: torch.device, any_vote: bool) -> Tensor | None:
    return torch.tensor([any_vote], device=device) if device.type == "cpu" else None


def wanted_by_any(a: Arguments, kind: str, votes: Tensor) -> bool:
    if a.vote:
        return True
    endpoint = endpoint_of(a)
    return endpoint.polls[kind].hear() if endpoint is not None and endpoint.polls else bool(votes.any())


def for_backward(a: Arguments) -> dict[str, Any]:
    """Those in BACKWARD. The endpoint is there so that it lives as long as the graph does."""
    return {"exchange": a.exchange, "back": a.back, "sms": a.sms, "endpoint": endpoint_of(a)}


def _zeros(shape: tuple[int, int], a: Arguments) -> Tensor:
    """The gradient of a result that this rank never used. Its peers may have used theirs."""
    zero: Tensor = a.plan.new_zeros(1, shape[1], dtype=a.dtype)
    return zero.expand(shape)


class Dispatch(Collective):
    """Gives the rows or their carrier, the weights, an anchor, any new plan, the rest of the rows, and the poll."""

    schema = (
        "dispatch(Tensor?[] x, int x_format, Tensor? topk_ids, Tensor? topk_weights, Tensor? plan, SymInt[] route, "
        "int format, bool round_scale, bool column_scales, SymInt align, SymInt? max_tokens, SymInt? capacity, "
        f"{FORWARD}, SymInt? group_stride=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    inputs = ("x", "topk_weights", "anchor")
    outputs = 3

    def check(self, a: Arguments) -> tuple[Any, Any, Any, Any]:
        """The native call's first arguments."""
        _bridge.optional_integer("sms", a.sms, 32)
        options = (
            _bridge.integer("align", a.align),
            _bridge.optional_integer("max_tokens", a.max_tokens),
            _bridge.optional_integer("capacity", a.capacity),
            a.format,
            a.round_scale,
            a.column_scales,
            _bridge.optional_integer("group_stride", a.group_stride),
        )
        return (
            native_values("x", a.x, a.x_format),
            _bridge.view("topk_ids", a.topk_ids) if a.plan is None else native_route(a),
            _bridge.optional_view("topk_weights", a.topk_weights),
            options,
        )

    def run(self, a: Arguments) -> Results:
        arguments, vote, device = self.check(a), _C.Vote(a.vote), device_of(a.x)
        exchange = native_exchange(a, 0 if a.exchange[0] else like(a.x, a.x_format).shape[1], device)
        # A plan has words that no kernel writes, and an operator's results must not depend on what was there.
        context = _bridge.context(device, a.sms, zero_integers=a.recorded)
        return self.results(
            a, like(a.x, a.x_format).dtype, exchange.dispatch(*arguments, vote, context, None), vote
        )

    def results(self, a: Arguments, dtype: torch.dtype, native: Any, vote: _C.Vote) -> Results:
        planes, weights, plan = native
        rows = planes[0]
        poll = _poll(rows.device, vote.any) if a.recorded else None
        if format := a.x_format or a.format:
            rows = make_carrier(like([None, rows], format)._replace(dtype=dtype)) if a.recorded else None
        return rows, weights, None, plan, *(planes if format else (None, None, None)), poll

    def shapes(self, a: Arguments) -> Results:
        x, sizes = like(a.x, a.x_format), Sizes(*a.exchange)
        plan = None if a.plan is not None else x.empty(sizes.plan_words(x.shape[0]), dtype=torch.int32)
        if a.plan is not None:
            capacity = a.route[1]
        elif a.group_stride is not None:
            capacity = sizes.groups * a.group_stride
        else:
            capacity = sizes.worst_case(a.max_tokens, a.align) if a.capacity is None else a.capacity
        values = Like((capacity, x.shape[1]), x.dtype, x.tensor)
        format = a.x_format or a.format
        return (
            make_carrier(values) if format else values.empty(*values.shape),
            None if a.topk_weights is None else x.empty(capacity, dtype=torch.float32),
            None,
            plan,
            *(empty_planes(values, format, a.column_scales) if format else (None, None, None)),
            x.empty(1, dtype=torch.bool) if x.tensor.is_cpu else None,
        )

    def keep(self, a: Arguments, tokens: int, results: Results) -> dict[str, Any]:
        rows, _, _, plan, *_ = results
        if a.plan is None:
            along = {"plan": plan, "route": Sizes(*a.exchange).route(tokens, rows.shape[0], a.max_tokens)}
        else:
            along = {"plan": a.plan, "route": a.route}
        return for_backward(a) | along | {"hidden": rows.shape[1], "dtype": rows.dtype}

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any] | None]:
        a.vote = a.vote or need_gradients(a.x, a.topk_weights)
        results = self.call(a)
        if not wanted_by_any(a, "dispatch", results[-1]):
            return results, None
        kept = self.keep(a, like(a.x, a.x_format).shape[0], results)
        return results, kept | {"weighted": a.topk_weights is not None}

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        rows, weights, _ = grads
        x, topk_weights = dispatch_backward.call(
            a,
            grad=_zeros((a.route[1], a.hidden), a) if rows is None else dense(rows),
            grad_weights=weights if a.weighted else None,
        )
        return {"x": x, "topk_weights": topk_weights}


class DispatchBackward(Collective):
    schema = f"dispatch_backward(Tensor grad, Tensor? grad_weights, {ROUTE}, {BACKWARD}) -> (Tensor, Tensor)"
    inputs = ("grad", "grad_weights")
    outputs = 2

    def run(self, a: Arguments) -> Results:
        return native_exchange(a, a.grad.shape[1], a.grad.device).dispatch_backward(
            _bridge.view("grad", a.grad),
            _bridge.optional_view("grad_weights", a.grad_weights),
            native_route(a),
            _bridge.context(a.grad.device, a.sms),
        )

    def shapes(self, a: Arguments) -> Results:
        tokens, top_k = a.route[0], Sizes(*a.exchange).top_k
        return a.grad.new_empty(tokens, a.grad.shape[1]), a.grad.new_empty(tokens, top_k, dtype=torch.float32)


class Combine(Collective):
    """A bias has no vote: its gradient concerns no peer."""

    schema = (
        f"combine(Tensor y, {ROUTE}, Tensor? weights, int format, Tensor? out, {FORWARD}, "
        "Tensor? bias=None, Tensor? second_bias=None) -> (Tensor, Tensor)"
    )
    inputs = ("y", "weights", "anchor", *BIASES)

    def call(self, a: Arguments, **changes: Any) -> Results:
        """The biases are only ever taken from `changes`."""
        return super().call(a, **dict.fromkeys(BIASES) | changes)

    def check(self, a: Arguments) -> tuple[Any, Any, Any, Any, int, list[Any]]:
        """The native call's first arguments."""
        _bridge.optional_integer("sms", a.sms, 32)
        return (
            _bridge.view("y", a.y),
            native_route(a),
            _bridge.optional_view("weights", a.weights),
            _bridge.optional_view("out", a.out),
            a.format,
            [_bridge.view("bias", bias) for bias in (a.bias, a.second_bias) if bias is not None],
        )

    def run(self, a: Arguments) -> Results:
        arguments, vote, device = self.check(a), _C.Vote(a.vote), a.plan.device
        exchange = native_exchange(a, 0 if a.exchange[0] else a.y.shape[1], device)
        out = exchange.combine(*arguments, vote, _bridge.context(device, a.sms), None)
        return out, _poll(device, vote.any) if a.recorded else None

    def shapes(self, a: Arguments) -> Results:
        return a.y.new_empty(a.route[0], a.y.shape[1]), a.y.new_empty(
            1, dtype=torch.bool
        ) if a.y.is_cpu else None

    def keep(self, a: Arguments) -> dict[str, Any]:
        """Only the gradient of the weights needs `y`."""
        y = a.y if a.weights is not None and a.weights.requires_grad else None
        kept = {"plan": a.plan, "route": a.route, "weights": a.weights, "y": y}
        return for_backward(a) | kept | {"hidden": a.y.shape[1], "dtype": a.y.dtype}

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any] | None]:
        a.vote = a.vote or need_gradients(a.y, a.weights)
        results = self.call(a, bias=a.bias, second_bias=a.second_bias)
        if a.vote or (need_gradients(a.anchor) and wanted_by_any(a, "combine", results[-1])):
            return results, self.keep(a)
        return results, FOR_BIASES_ALONE if need_gradients(a.bias, a.second_bias) else None

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        found: Gradients = dict.fromkeys(BIASES, grads[0])
        if a.plan is None:
            return found
        grad = _zeros((a.route[0], a.hidden), a) if grads[0] is None else dense(grads[0])
        y, weights = combine_backward.call(a, grad=grad)
        return found | {"y": y, "weights": weights}


class CombineBackward(Collective):
    schema = (
        f"combine_backward(Tensor grad, {ROUTE}, Tensor? weights, Tensor? y, {BACKWARD}) -> (Tensor, Tensor)"
    )
    inputs = ("grad", "weights", "y")
    outputs = 2

    def run(self, a: Arguments) -> Results:
        rows, weights = native_exchange(a, a.grad.shape[1], a.grad.device).combine_backward(
            _bridge.view("grad", a.grad),
            native_route(a),
            _bridge.optional_view("weights", a.weights),
            _bridge.optional_view("y", a.y),
            _bridge.context(a.grad.device, a.sms),
        )
        starts, counts = Sizes(*a.exchange).groups_in(a.plan)
        gradients.clear_unused(weights, Arguments(starts=starts, counts=counts, expected_rows=0, sms=a.sms))
        return rows, weights

    def shapes(self, a: Arguments) -> Results:
        rows = a.grad.new_empty(a.route[1], a.grad.shape[1])
        return rows, None if a.y is None else rows.new_empty(a.route[1], dtype=torch.float32)


dispatch = Dispatch()
dispatch_backward = DispatchBackward()
combine = Combine()
combine_backward = CombineBackward()
