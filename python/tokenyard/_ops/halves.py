"""A dispatch or a combine in two halves, under autograd too.

Ranks start their calls in one order but may finish them in any, and autograd runs its nodes in the reverse of the
order they were made. So the start's node makes the backward call, and the finish's node only hands it the gradients.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.endpoint import Endpoint
from tokenyard._ops.exchange import FOR_BIASES_ALONE, combine, dispatch
from tokenyard._ops.operands import like
from tokenyard._ops.operator import Arguments, Operator, Results, carrier, restore, save, tracked

_Result = TypeVar("_Result", covariant=True)


class Receive(Protocol[_Result]):
    """Finishes a call, or with `reserving` only gives the results that finishing will fill."""

    def __call__(self, reserving: bool = False) -> _Result: ...


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operator: Operator, handed: list[Any], like: Tensor, *inputs: Tensor | None
    ) -> Tensor:
        ctx.operator, ctx.handed = operator, handed
        ctx.set_materialize_grads(False)
        return like.new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Results:
        kept, grads = ctx.handed.pop()
        return None, None, None, *ctx.operator.differentiate(kept, ctx.needs_input_grad[3:], grads)


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor | None, link: Tensor, handed: list[Any], made: Any) -> Results:
        results, kept = made
        ctx.handed = handed
        ctx.set_materialize_grads(False)
        if out is not None:
            ctx.mark_dirty(out)
        save(ctx, kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        ctx.handed.append((restore(ctx), grads))
        return None, None, None, None


_start: Any = _Start.apply
_finish: Any = _Finish.apply


class _Call:
    def __init__(self, operator: Operator, endpoint: Endpoint, named: dict[str, Any]) -> None:
        self._poll = endpoint.polls.get("dispatch" if operator is dispatch else "combine")
        self._biased = tracked(named.get("bias"), named.get("second_bias"))
        inputs = [carrier(named[name]) for name in operator.inputs]
        self.a = Arguments(**named, recorded=tracked(*inputs))
        self.vote = _C.Vote(self.a.vote)
        self._endpoint = endpoint
        self._made: list[Tensor] = []
        self._handed: list[Any] = []
        self._link = _start(operator, self._handed, endpoint.order, *inputs) if self.a.recorded else None

    def context(self) -> Any:
        return _bridge.context(self._endpoint.device, self.a.sms, self._made)

    def finish(self, pending: Any) -> Any:
        _bridge.keep_for_current_stream(*self._made, self.a.plan)
        return pending.finish(_bridge.context(self._endpoint.device, self.a.sms))

    def reserve(self, pending: Any) -> Any:
        if self.a.vote or self._biased:
            raise ValueError(
                "reserve() gives results that autograd does not follow, so the call must need no gradient."
            )
        return pending.reserve(self.context())

    def attach(
        self, results: Results, keep: Callable[[], dict[str, Any]], out: Tensor | None = None
    ) -> Results:
        """Another thread may finish the call, so it is the start's mode that counts."""
        if self._link is None:
            return results
        wanted = self.vote.any if self._poll is None else self.a.vote or self._poll.hear()
        if not (wanted or self._biased):
            return results
        kept = keep() if wanted else FOR_BIASES_ALONE
        with torch.enable_grad():
            attached: Results = _finish(out, self._link, self._handed, (results, kept))
        return attached


def start_dispatch(endpoint: Endpoint, named: dict[str, Any]) -> Receive[Results]:
    call = _Call(dispatch, endpoint, named)
    a = call.a
    pending = endpoint.native.start_dispatch(*dispatch.check(a), call.vote, call.context(), None)
    (tokens, _), dtype, _ = like(a.x, a.x_format)
    weighted = {"weighted": a.topk_weights is not None}
    a.x = a.topk_ids = a.topk_weights = None

    def finish(reserving: bool = False) -> Results:
        if reserving:
            return dispatch.results(a, dtype, call.reserve(pending), call.vote)
        results = dispatch.results(a, dtype, call.finish(pending), call.vote)
        rows, weights, _, *rest = results
        anchor = torch.empty(0, device=endpoint.device) if a.recorded else None
        return *call.attach(
            (rows, weights, anchor), lambda: dispatch.keep(a, tokens, results) | weighted
        ), *rest

    return finish


def start_combine(endpoint: Endpoint, named: dict[str, Any], whole: bool = False) -> Receive[Results]:
    """With `whole` nothing is left pending. Unlike the operator, this writes straight into `out`."""
    call = _Call(combine, endpoint, named)
    a = call.a
    pending = (endpoint.native.combine if whole else endpoint.native.start_combine)(
        *combine.check(a), call.vote, call.context(), None
    )
    kept = combine.keep(a) if a.recorded else {}
    if not whole:
        # The caller may now reuse the inputs.
        kept |= {name: kept[name].detach().clone() for name in ("y", "weights") if kept.get(name) is not None}
    a.y = a.weights = a.bias = a.second_bias = None

    def finish(reserving: bool = False) -> Results:
        if reserving:
            reserved = call.reserve(pending)
            return (reserved if a.out is None else a.out,)
        result = pending if whole else call.finish(pending)
        if a.out is not None:
            torch.autograd.graph.increment_version(a.out)
        return call.attach((result if a.out is None else a.out,), lambda: kept, a.out)

    return finish
