"""`ElasticBuffer`'s handle, for each of its two layouts."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, VALUES, Bias, Payload, Rows, add_biases, biases, require
from deep_ep._by_rank import ByRank, rows_shape
from deep_ep._counts import Counts, histogram, ranks_of
from deep_ep._exchanges import Exchanges, Shape
from deep_ep._visits import Visits
from tokenyard._ops.exchange import dispatch_backward

Received = tuple[Rows, Tensor | None, Tensor | None]


class _OnDemand:
    """A property that an assignment replaces. It is not cached, because a graph's replay changes its sources."""

    def __init__(self, compute: Callable[[Any], Tensor]) -> None:
        self._compute = compute

    def __get__(self, handle: object, kind: type | None = None) -> Any:
        return self if handle is None else self._compute(handle)


class EPHandle(abc.ABC):
    """One routing. Without `counts` from the host, its sizes are the worst case's."""

    do_expand: bool
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    _route: ty.Route

    def __init__(
        self,
        exchanges: Exchanges,
        topk_idx: Tensor,
        num_experts: int,
        expert_alignment: int,
        max_tokens: int,
        num_sms: int,
        counts: Counts | None,
    ) -> None:
        self.topk_idx = topk_idx
        self.num_experts, self.expert_alignment = num_experts, expert_alignment
        self.num_max_tokens_per_rank, self.num_sms = max_tokens, num_sms
        self._exchanges, self._local_experts = exchanges, num_experts // exchanges.size
        self.num_recv_tokens_per_expert_list = counts.per_expert if counts else []
        self.num_recv_tokens = counts.tokens if counts else exchanges.size * max_tokens
        slots = self.num_recv_tokens * min(topk_idx.shape[1], self._local_experts)
        worst = self._aligned(slots + self._local_experts * (expert_alignment - 1))
        self.num_expanded_tokens = sum(counts.per_expert) if counts else worst

    def _aligned(self, count: Any) -> Any:
        align = self.expert_alignment
        return count if align == 1 else (count + (align - 1)) // align * align

    def _keep(self, route: ty.Route, per_expert: Tensor, ends: Tensor) -> None:
        self._route = route
        self.num_unaligned_recv_tokens_per_expert = per_expert
        self.psum_num_recv_tokens_per_expert = ends
        per_source = Visits(route, self.num_max_tokens_per_rank).per_source()
        self.psum_num_recv_tokens_per_scaleup_rank = per_source.cumsum(0, dtype=torch.int32)

    def tensors(self) -> list[object]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    @_OnDemand
    def recv_src_metadata(self) -> Tensor:
        """For each token received: its number among all ranks' tokens, its rank, and its slots' expanded rows."""
        sources, tokens, rows = Visits(self._route, self.num_max_tokens_per_rank).in_order()
        numbers = (sources * self.num_max_tokens_per_rank + tokens).clamp_(min=-1)
        if not self.do_expand:
            rows = rows.new_full((len(rows), self.topk_idx.shape[1]), -1)
        return torch.cat([numbers[:, None], sources[:, None], rows], 1)[: self.num_recv_tokens]

    @abc.abstractmethod
    def dispatch(
        self, x: Payload, weights: Tensor | None, columns: bool, room: int, invariant: bool
    ) -> Received:
        """The first call. An exchange made for it has `room` for that many tokens."""

    @abc.abstractmethod
    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received: ...

    @abc.abstractmethod
    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]: ...


class ByRankHandle(EPHandle):
    do_expand = False

    def dispatch(
        self, x: Payload, weights: Tensor | None, columns: bool, room: int, invariant: bool
    ) -> Received:
        exchanges, experts = self._exchanges, self._local_experts
        self._by_rank = ByRank(
            exchanges,
            rows_shape(exchanges, x, self.topk_idx),
            ranks_of(self.topk_idx, self.num_experts, exchanges.size),
            self.num_recv_tokens,
            self.num_max_tokens_per_rank,
            room,
        )
        rows = self._by_rank.dispatch(x, self.num_sms, columns)
        self._ids, got_weights = self._by_rank.dispatch_slots(self.topk_idx, weights, experts, self.num_sms)
        per_expert = histogram(self._ids, experts)
        self._keep(self._by_rank.route, per_expert, self._aligned(per_expert).cumsum(0, dtype=torch.int32))
        # Engines change the ids in place.
        return rows, self._ids.clone(), None if weights is None else got_weights

    def tensors(self) -> list[object]:
        return [*super().tensors(), self._by_rank.ranks]

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        rows = self._by_rank.dispatch_again(x, sms, columns)
        if weights is not None:
            _, weights = self._by_rank.dispatch_slots(self.topk_idx, weights, self._local_experts, sms)
        return rows, self._ids.clone(), weights

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        if weights is not None:
            require("topk_weights", weights, self._ids.shape, FLOAT32, self._ids.device)
            weights = weights.where(self._ids >= 0, 0)
        return self._by_rank.combine(y, weights, bias, sms)


class ExpandedHandle(EPHandle):
    """The exchange's own layout."""

    do_expand = True

    def dispatch(
        self, x: Payload, weights: Tensor | None, columns: bool, room: int, invariant: bool
    ) -> Received:
        top_k = self.topk_idx.shape[1]
        shape = Shape("rows by expert", self.num_experts, top_k, x.hidden, x.device, invariant=invariant)
        self._exchange = self._exchanges.get(shape, max(room, self.num_max_tokens_per_rank))
        got = self._exchange.dispatch(
            x.values,
            self.topk_idx,
            weights,
            column_scales=columns,
            align=self.expert_alignment,
            max_tokens=self.num_max_tokens_per_rank,
            capacity=self.num_expanded_tokens,
            sms=self.num_sms,
        )
        groups = got.route.groups
        self._keep(got.route, groups.counts.clone(), groups.starts + groups.counts)
        return x.received(got.rows, columns), None, got.weights

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        got = self._exchange.dispatch(
            x.values, None, weights, route=self._route, column_scales=columns, sms=sms
        )
        return x.received(got.rows, columns), None, got.weights

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        exchange, route = self._exchange, self._route
        require("x", y, (self.num_expanded_tokens, exchange.hidden), VALUES, exchange.device)
        terms = biases(bias, len(self.topk_idx), y)
        if weights is None:
            return add_biases(exchange.combine(y, route, sms=sms), terms), None
        # Dispatch's gradient is this very call: a plain sum of the rows, and each slot's number as it is.
        out, slots = dispatch_backward(
            grad=y,
            grad_weights=require("topk_weights", weights, (len(y),), FLOAT32, y.device),
            plan=route._plan,
            route=route._numbers,
            exchange=route._exchange,
            back=None,
            sms=sms,
        )
        return add_biases(out, terms), slots
