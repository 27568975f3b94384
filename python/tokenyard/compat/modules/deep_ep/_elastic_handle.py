"""`ElasticBuffer`'s handle, for each of its two layouts."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, VALUES, Bias, Payload, biases, require
from deep_ep._counts import Counts
from deep_ep._routing import Launch, Received, Routing, plain_sum
from tokenyard import engine
from tokenyard.engine import DispatchOptions, DispatchOutputs


class _OnDemand:
    """A property that an assignment replaces. It is not cached, because a graph's replay changes its sources."""

    def __init__(self, compute: Callable[[Any], Tensor]) -> None:
        self._compute = compute

    def __get__(self, handle: object, kind: type | None = None) -> Any:
        return self if handle is None else self._compute(handle)


class EPHandle(abc.ABC):
    """One routing. Without counts from the host, its sizes are the worst case's."""

    do_expand: bool
    _route: ty.Route

    def __init__(
        self, exchange: ty.Exchange, topk_idx: Tensor, expert_alignment: int, max_tokens: int, num_sms: int
    ) -> None:
        self.topk_idx, self._exchange = topk_idx, exchange
        self.num_experts, self.expert_alignment = exchange.num_experts, expert_alignment
        self.num_max_tokens_per_rank, self.num_sms = max_tokens, num_sms
        self.num_recv_tokens_per_expert_list: list[int] = []
        self.num_recv_tokens = exchange.size * max_tokens
        experts = exchange.num_experts // exchange.size
        worst = self.num_recv_tokens * min(topk_idx.shape[1], experts) + experts * (expert_alignment - 1)
        self.num_expanded_tokens = worst + -worst % expert_alignment
        self.num_unaligned_recv_tokens_per_expert = topk_idx.new_empty(experts, dtype=torch.int32)
        self.psum_num_recv_tokens_per_expert = topk_idx.new_empty(experts, dtype=torch.int32)
        self.psum_num_recv_tokens_per_scaleup_rank = topk_idx.new_empty(exchange.size, dtype=torch.int32)

    def dispatch(
        self,
        x: Payload,
        ids: Tensor,
        weights: Tensor | None,
        columns: bool,
        totals: Tensor | None,
        count: Callable[[], Counts] | None,
    ) -> Received:
        """The first call. It adds each expert's count to `totals`. With `count` it waits for the exact sizes."""
        outputs = DispatchOutputs(
            counts=self.num_unaligned_recv_tokens_per_expert,
            totals=totals,
            ends=self.psum_num_recv_tokens_per_expert,
            source_ends=self.psum_num_recv_tokens_per_scaleup_rank,
            topk_ids=None if ids is self.topk_idx else self.topk_idx,
        )
        launch = self._prepare(x, ids, weights, outputs)
        capacity = self.num_expanded_tokens if self.do_expand else self.num_recv_tokens
        if counts := count() if count else None:
            capacity = sum(counts.per_expert) if self.do_expand else counts.tokens
        received = launch(
            DispatchOptions(
                self.expert_alignment, self.num_max_tokens_per_rank, capacity, column_scales=columns
            )
        )
        if counts:
            self.num_recv_tokens, self.num_recv_tokens_per_expert_list = counts.tokens, counts.per_expert
            self.num_expanded_tokens = sum(counts.per_expert)
        return received

    def tensors(self) -> list[object]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    @_OnDemand
    def recv_src_metadata(self) -> Tensor:
        """For each token received: its number among all ranks' tokens, its rank, and its slots' expanded rows."""
        sources, tokens, rows = engine.origins(self._route, self.num_max_tokens_per_rank)
        numbers = (sources * self.num_max_tokens_per_rank + tokens).clamp_(min=-1)
        if not self.do_expand:
            rows = rows.new_full((len(rows), self.topk_idx.shape[1]), -1)
        return torch.cat([numbers[:, None], sources[:, None], rows], 1)[: self.num_recv_tokens]

    @abc.abstractmethod
    def _prepare(
        self, x: Payload, ids: Tensor, weights: Tensor | None, outputs: DispatchOutputs
    ) -> Launch: ...

    @abc.abstractmethod
    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received: ...

    @abc.abstractmethod
    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]: ...


class ByRankHandle(EPHandle):
    do_expand = False

    def _prepare(self, x: Payload, ids: Tensor, weights: Tensor | None, outputs: DispatchOutputs) -> Launch:
        self._routing = Routing(self._exchange, x.tokens)
        ready = self._routing.prepare(x, ids, weights, self.num_sms, ids.dtype, outputs)

        def launch(options: DispatchOptions) -> Received:
            rows, local_ids, found = ready(options)
            assert local_ids is not None
            self._route, self._ids = self._routing.route, local_ids
            # Engines change the ids in place.
            return rows, local_ids.clone(), found

        return launch

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        rows, _, weights = self._routing.prepare(x, self._route, weights, sms)(
            DispatchOptions(column_scales=columns)
        )
        return rows, self._ids.clone(), weights

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        if weights is not None:
            require("topk_weights", weights, self._ids.shape, FLOAT32, self._ids.device)
            weights = weights.masked_fill(self._ids < 0, 0)
        return self._routing.combine(y, weights, bias, sms)


class ExpandedHandle(EPHandle):
    """The exchange's own layout."""

    do_expand = True

    def _prepare(self, x: Payload, ids: Tensor, weights: Tensor | None, outputs: DispatchOutputs) -> Launch:
        ready = engine.Dispatch(self._exchange, x.values, ids, weights, outputs, sms=self.num_sms)

        def launch(options: DispatchOptions) -> Received:
            got = ready.launch(options)
            self._route = got.route
            return x.received(got, options.column_scales), None, got.weights

        return launch

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        ready = engine.Dispatch(self._exchange, x.values, self._route, weights, sms=sms)
        got = ready.launch(DispatchOptions(column_scales=columns))
        return x.received(got, columns), None, got.weights

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        exchange = self._exchange
        require("x", y, (self.num_expanded_tokens, exchange.hidden), VALUES, exchange.device)
        if weights is not None:
            require("topk_weights", weights, (len(y),), FLOAT32, y.device)
        return plain_sum(exchange, y, self._route, weights, biases(bias, len(self.topk_idx), y), sms)
