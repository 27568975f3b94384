"""The operators behind `Exchange.dispatch`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._formats import CODES, checked_format
from tokenyard._ops.autograd import Needs, Tensors
from tokenyard._ops.collective import Collective, ExchangeDerivative, empty_votes, votes_of
from tokenyard._ops.endpoint import ExchangeArgs
from tokenyard._ops.halves import SecondHalf, SplitCall
from tokenyard._ops.operands import Operand, empty_quantized, make_grad_proxy, operand_of
from tokenyard._ops.operator import Forward, Results, register
from tokenyard._ops.plan import Plan
from tokenyard._transforms import traced


class DispatchOptions(NamedTuple):
    """How a dispatch lays out its rows.

    Args:
        align, max_tokens, capacity, format, round_scale, column_scales, group_stride: As for `Exchange.dispatch`.
    """

    align: int = 1
    max_tokens: int | None = None
    capacity: int | None = None
    format: str | None = None
    round_scale: bool = False
    column_scales: bool = False
    group_stride: int | None = None


def native_options(options: DispatchOptions) -> Any:
    return (
        _bridge.integer("align", options.align),
        _bridge.optional_integer("max_tokens", options.max_tokens),
        _bridge.optional_integer("capacity", options.capacity),
        CODES[checked_format(options.format)],
        bool(options.round_scale),
        bool(options.column_scales),
        _bridge.optional_integer("group_stride", options.group_stride),
    )


class Received(NamedTuple):
    rows: Operand
    weights: Tensor | None
    plan: Plan
    anchor: Tensor | None  # If autograd follows the call.


@register("dispatch", results=8, differentiable=3)
@dataclass
class Dispatch(Collective):
    """Gives the rows or their gradient proxy, the weights, an anchor, any new plan, the quantised rows' three
    tensors, and the votes. `received` reads them."""

    x: Operand
    topk_ids: Tensor | None
    topk_weights: Tensor | None
    plan: Plan | None  # Of an earlier dispatch, in place of the ids.
    options: DispatchOptions
    exchange: ExchangeArgs
    sms: int | None

    def inputs(self) -> Tensors:
        return self.x.differentiable, self.topk_weights, self.exchange.anchor

    def native(self) -> tuple[Any, Any, Any, Any]:
        return (
            self.x.native("x"),
            _bridge.view("topk_ids", self.topk_ids) if self.plan is None else self.plan.native(),
            _bridge.optional_view("topk_weights", self.topk_weights),
            native_options(self.options),
        )

    def run(self) -> Results:
        arguments, vote, device = self.native(), _C.Vote(self.exchange.vote), self.x.data.device
        # A plan has words that no kernel writes, and an operator's results must not depend on what was there.
        context = _bridge.context(device, self.sms, zero_integers=self.recorded)
        found = self.exchange.native(self.x, device).dispatch(*arguments, vote, context, None)
        return *self._flat(found), votes_of(vote, device) if self.recorded else None

    def _flat(self, found: Any) -> Results:
        """The binding's results as the operator's, but for the last."""
        (data, scales, outer_scale), weights, words = found
        if not (format := self.x.format or self.options.format):
            return data, weights, None, words, None, None, None
        proxy = make_grad_proxy(Operand(data, format), self.x.dtype) if self.recorded else None
        return proxy, weights, None, words, data, scales, outer_scale

    def fake(self) -> Results:
        x, sizes, options = self.x.data, self.exchange.sizes, self.options
        if self.plan is not None:
            capacity = self.plan.capacity
        elif options.group_stride is not None:
            capacity = sizes.local_experts * options.group_stride
        elif options.capacity is not None:
            capacity = options.capacity
        else:
            capacity = sizes.worst_case(options.max_tokens, options.align)
        rows = x.new_empty(capacity, self.x.shape[1], dtype=self.x.dtype)
        format = self.x.format or options.format
        values, *parts = (
            empty_quantized(rows, format, options.column_scales) if format else (rows, *[None] * 3)
        )
        weights = None if self.topk_weights is None else x.new_empty(capacity, dtype=torch.float32)
        words = x.new_empty(sizes.plan_words(x.shape[0]), dtype=torch.int32) if self.plan is None else None
        return values, weights, None, words, *parts, empty_votes(x)

    def received(self, results: Results) -> Received:
        values, weights, anchor, words, *parts = results[:7]
        rows = operand_of(self.x.format or self.options.format, values, *parts)
        plan, bound = self.plan, self.options.max_tokens
        if plan is None:
            bound = bound if bound is None or traced() else _bridge.integer("max_tokens", bound)
            plan = self.exchange.sizes.new_plan(words, self.x.data.shape[0], rows.data.shape[0], bound)
        anchor = anchor if anchor is not None and anchor.requires_grad else None
        return Received(rows, None if self.topk_weights is None else weights, plan, anchor)

    def forward(self) -> Forward:
        self.exchange = self.exchange.voting_for(self.x.differentiable, self.topk_weights)
        results = self.through_dispatcher()
        wanted = self.exchange.any_rank_wants_gradients("dispatch", results[-1])
        return results, self._derivative(results) if wanted else None

    def _derivative(self, results: Results) -> "DispatchDerivative":
        got, exchange = self.received(results), self.exchange.for_backward()
        weighted = self.topk_weights is not None
        return DispatchDerivative(got.plan, exchange, self.sms, results[0].shape[1], self.x.dtype, weighted)

    def start(self) -> SecondHalf[Received]:
        """The sending half, outside the dispatcher. In a traced graph it is the whole call."""
        if traced():
            got = self.received(self.apply())
            return lambda reserving: got
        arguments, call = self.native(), SplitCall("dispatch", self.exchange, self.sms, self.inputs())
        pending = call.native.start_dispatch(*arguments, call.vote, call.context(), None)
        # The caller may now free the inputs. What follows reads only their types and their number of tokens.
        nothing = self.x.data.new_empty(self.x.data.shape[0], 0)
        self.x, self.topk_ids = Operand(nothing, self.x.format), None
        self.topk_weights = None if self.topk_weights is None else nothing
        self.recorded = call.followed

        def finish(reserving: bool) -> Received:
            if reserving:
                return self.received(self._flat(call.reserve(pending)))
            results = self._flat(call.finish(pending, None if self.plan is None else self.plan.words))
            if call.any_rank_wants_gradients():
                anchor = nothing.new_empty(0, dtype=torch.float32)
                results = *call.attach((*results[:2], anchor), self._derivative(results)), *results[3:]
            return self.received(results)

        return finish


@dataclass
class DispatchDerivative(ExchangeDerivative):
    weighted: bool

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        grad = self.dense_or_zeros(grads[0], self.plan.capacity)
        return DispatchBackward(grad, grads[1] if self.weighted else None, self).through_dispatcher()


@register("dispatch_backward", results=2, differentiable=2)
@dataclass
class DispatchBackward(Collective):
    grad: Tensor
    grad_weights: Tensor | None
    saved: DispatchDerivative

    def inputs(self) -> Tensors:
        return self.grad, self.grad_weights

    def run(self) -> Results:
        return self.saved.exchange.native(self.grad, self.grad.device).dispatch_backward(
            _bridge.view("grad", self.grad),
            _bridge.optional_view("grad_weights", self.grad_weights),
            self.saved.plan.native(),
            _bridge.context(self.grad.device, self.saved.sms),
        )

    def fake(self) -> Results:
        grad, tokens, top_k = self.grad, self.saved.plan.tokens, self.saved.exchange.sizes.top_k
        return grad.new_empty(tokens, grad.shape[1]), grad.new_empty(tokens, top_k, dtype=torch.float32)
