"""What a dispatch or a combine holds between its two halves, under autograd too.

Ranks start their calls in one order but may finish them in any, and autograd runs its nodes in the reverse of the
order they were made. So the start's node makes the backward call, and the finish's node only hands it the gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.autograd import Derivative, Needs, Node, Tensors, tracked
from tokenyard._ops.endpoint import ExchangeArgs
from tokenyard._ops.operator import Results

_Result = TypeVar("_Result")
# Finishes a call. Given True, it only reserves the results that finishing will fill.
SecondHalf: TypeAlias = Callable[[bool], _Result]
_Handed: TypeAlias = list[tuple[Derivative, Tensors]]

_node: Any = Node.apply


@dataclass
class _OfStart:
    handed: _Handed

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        derivative, grads = self.handed.pop()
        return derivative.backward(needs, grads)


@dataclass
class _OfFinish:
    handed: _Handed
    derivative: Derivative

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        self.handed.append((self.derivative, grads))
        return ()


class SplitCall:
    """`followed` says whether autograd does so. Another thread may finish the call, so the start's mode counts."""

    def __init__(self, kind: str, exchange: ExchangeArgs, sms: int | None, inputs: Tensors) -> None:
        endpoint = exchange.require_endpoint()
        self.native, self.vote, self.followed = endpoint.native, _C.Vote(exchange.vote), tracked(*inputs)
        self._device, self._sms, self._own_vote = endpoint.device, sms, exchange.vote
        self._poll = endpoint.polls.get(kind)
        self._allocated: list[Tensor] = []
        self._handed: _Handed = []
        if self.followed:
            (self._link,) = _node(lambda: ((self._empty(),), _OfStart(self._handed)), 1, *inputs)

    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=torch.float32, device=self._device)

    def context(self) -> Any:
        return _bridge.context(self._device, self._sms, self._allocated)

    def reserve(self, pending: Any, needs_gradient: bool = False) -> Any:
        if self._own_vote or needs_gradient:
            raise ValueError(
                "reserve() gives results that autograd does not follow, so the call must need no gradient."
            )
        return pending.reserve(self.context())

    def finish(self, pending: Any, plan: Tensor | None) -> Any:
        _bridge.keep_for_current_stream(*self._allocated, plan)
        return pending.finish(_bridge.context(self._device, self._sms))

    def any_rank_wants_gradients(self) -> bool:
        """Once the call has finished."""
        return self.followed and (
            self.vote.any if self._poll is None else self._own_vote or self._poll.hear()
        )

    def attach(self, results: Results, derivative: Derivative, out: Tensor | None = None) -> Results:
        """The results, joined to the start's inputs. `out` is the first, if that is the caller's."""
        with torch.enable_grad():
            attached: Results = _node(
                lambda: (results, _OfFinish(self._handed, derivative)), len(results), out, self._link
            )
        return attached
