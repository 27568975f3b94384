"""The operators behind `Exchange.combine`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._formats import CODES
from tokenyard._ops.autograd import Needs, StraightThrough, Tensors, need_gradients, tracked
from tokenyard._ops.collective import Collective, ExchangeDerivative, empty_votes, votes_of
from tokenyard._ops.endpoint import ExchangeArgs
from tokenyard._ops.gradients import clear_unused
from tokenyard._ops.halves import SecondHalf, SplitCall
from tokenyard._ops.operator import Forward, Results, register
from tokenyard._ops.plan import Plan
from tokenyard._transforms import traced

# If no rank needs the gradient of its rows. That of a bias concerns no peer, so a bias has no vote.
_FOR_BIASES_ALONE = StraightThrough(first=3)


@register("combine", results=2)
@dataclass
class Combine(Collective):
    y: Tensor
    plan: Plan
    weights: Tensor | None
    format: str | None
    out: Tensor | None
    exchange: ExchangeArgs
    sms: int | None
    bias: Tensor | None = None
    second_bias: Tensor | None = None

    def inputs(self) -> Tensors:
        return self.y, self.weights, self.exchange.anchor, self.bias, self.second_bias

    def native(self) -> tuple[Any, Any, Any, Any, int, list[Any]]:
        return (
            _bridge.view("y", self.y),
            self.plan.native(),
            _bridge.optional_view("weights", self.weights),
            _bridge.optional_view("out", self.out),
            CODES[self.format],
            [_bridge.view("bias", bias) for bias in (self.bias, self.second_bias) if bias is not None],
        )

    def apply(self) -> Results:
        """The dispatcher would have `out` copied twice, so an eager call with an exchange avoids it."""
        if self.out is None or not self.exchange.sizes.handle or traced():
            return super().apply()
        return (self.start(whole=True)(False),)

    def run(self) -> Results:
        arguments, vote, device = self.native(), _C.Vote(self.exchange.vote), self.plan.words.device
        native = self.exchange.native(self.y, device)
        out = native.combine(*arguments, vote, _bridge.context(device, self.sms), None)
        return out, votes_of(vote, device) if self.recorded else None

    def fake(self) -> Results:
        return self.y.new_empty(self.plan.tokens, self.y.shape[1]), empty_votes(self.y)

    def forward(self) -> Forward:
        exchange = self.exchange = self.exchange.voting_for(self.y, self.weights)
        results = self.through_dispatcher()
        if exchange.vote or (
            need_gradients(exchange.anchor) and exchange.any_rank_wants_gradients("combine", results[-1])
        ):
            return results, self._derivative()
        return results, _FOR_BIASES_ALONE if need_gradients(self.bias, self.second_bias) else None

    def _derivative(self) -> "CombineDerivative":
        y, exchange = self.y, self.exchange.for_backward()
        kept = y if need_gradients(self.weights) else None
        return CombineDerivative(self.plan, exchange, self.sms, y.shape[1], y.dtype, self.weights, kept)

    def start(self, whole: bool = False) -> SecondHalf[Tensor]:
        """As for Dispatch. With `whole` nothing is left pending."""
        if traced():
            result: Tensor = self.apply()[0]
            return lambda reserving: result
        arguments, call = self.native(), SplitCall("combine", self.exchange, self.sms, self.inputs())
        begin = call.native.combine if whole else call.native.start_combine
        pending = begin(*arguments, call.vote, call.context(), None)
        out, words, biased = self.out, self.plan.words, tracked(self.bias, self.second_bias)
        derivative = self._derivative() if call.followed else None
        if derivative is not None and not whole:
            # The caller may now reuse the inputs.
            weights, y = (None if it is None else it.detach().clone() for it in (self.weights, derivative.y))
            derivative = replace(derivative, weights=weights, y=y)

        def finish(reserving: bool) -> Any:
            if reserving:
                reserved = call.reserve(pending, biased)
                return reserved if out is None else out
            result = pending if whole else call.finish(pending, words)
            if out is not None:
                torch.autograd.graph.increment_version(out)
                result = out
            if derivative is not None and call.any_rank_wants_gradients():
                return call.attach((result,), derivative, out)[0]
            return call.attach((result,), _FOR_BIASES_ALONE, out)[0] if biased else result

        return finish


@dataclass
class CombineDerivative(ExchangeDerivative):
    weights: Tensor | None
    y: Tensor | None  # Only the gradient of the weights needs it.

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        grad = self.dense_or_zeros(grads[0], self.plan.tokens)
        y, weights = CombineBackward(grad, self).through_dispatcher()
        return y, weights, None, grads[0], grads[0]


@register("combine_backward", results=2, differentiable=2)
@dataclass
class CombineBackward(Collective):
    grad: Tensor
    saved: CombineDerivative

    def inputs(self) -> Tensors:
        return self.grad, self.saved.weights, self.saved.y

    def run(self) -> Results:
        saved, device = self.saved, self.grad.device
        rows, weights = saved.exchange.native(self.grad, device).combine_backward(
            _bridge.view("grad", self.grad),
            saved.plan.native(),
            _bridge.optional_view("weights", saved.weights),
            _bridge.optional_view("y", saved.y),
            _bridge.context(device, saved.sms),
        )
        if weights is not None:
            clear_unused(weights, saved.exchange.sizes.groups_in(saved.plan), saved.sms)
        return rows, weights

    def fake(self) -> Results:
        rows = self.grad.new_empty(self.saved.plan.capacity, self.grad.shape[1])
        return rows, None if self.saved.y is None else rows.new_empty(rows.shape[0], dtype=torch.float32)
