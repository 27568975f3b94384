"""`ElasticBuffer`'s handle, for each of its two layouts."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep import _native
from deep_ep._arguments import FLOAT32, VALUES, Bias, Payload, Rows, biases, require
from deep_ep._by_rank import ByRank
from deep_ep._counts import Counts
from deep_ep._native import Options
from deep_ep._visits import Visits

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
    _route: ty.Route

    def __init__(
        self,
        exchange: ty.Exchange,
        topk_idx: Tensor,
        expert_alignment: int,
        max_tokens: int,
        num_sms: int,
        counts: Counts | None,
    ) -> None:
        self.topk_idx, self._exchange = topk_idx, exchange
        self.num_experts, self.expert_alignment = exchange.num_experts, expert_alignment
        self.num_max_tokens_per_rank, self.num_sms = max_tokens, num_sms
        self.num_recv_tokens_per_expert_list = counts.per_expert if counts else []
        self.num_recv_tokens = counts.tokens if counts else exchange.size * max_tokens
        experts = exchange.num_experts // exchange.size
        worst = self.num_recv_tokens * min(topk_idx.shape[1], experts) + experts * (expert_alignment - 1)
        self.num_expanded_tokens = sum(counts.per_expert) if counts else worst + -worst % expert_alignment
        self.num_unaligned_recv_tokens_per_expert = topk_idx.new_empty(experts, dtype=torch.int32)
        self.psum_num_recv_tokens_per_expert = topk_idx.new_empty(experts, dtype=torch.int32)
        self.psum_num_recv_tokens_per_scaleup_rank = topk_idx.new_empty(exchange.size, dtype=torch.int32)

    def _outputs(self, ids: Tensor, totals: Tensor | None) -> dict[str, Any]:
        """What the first dispatch fills."""
        return {
            "counts": self.num_unaligned_recv_tokens_per_expert,
            "ends": self.psum_num_recv_tokens_per_expert,
            "source_ends": self.psum_num_recv_tokens_per_scaleup_rank,
            "topk_ids": None if ids is self.topk_idx else self.topk_idx,
            "totals": totals,
        }

    def _options(self, columns: bool) -> Options:
        return Options(self.expert_alignment, self.num_max_tokens_per_rank, column_scales=columns)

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
        self, x: Payload, ids: Tensor, weights: Tensor | None, columns: bool, totals: Tensor | None
    ) -> Received:
        """The first call. It adds each expert's count to `totals`."""

    @abc.abstractmethod
    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received: ...

    @abc.abstractmethod
    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]: ...


class ByRankHandle(EPHandle):
    do_expand = False

    def dispatch(
        self, x: Payload, ids: Tensor, weights: Tensor | None, columns: bool, totals: Tensor | None
    ) -> Received:
        self._by_rank = ByRank(self._exchange, x.tokens, self.num_recv_tokens)
        self._ids = self._by_rank.new_slots(ids.dtype)
        outputs = self._outputs(ids, totals) | {"slot_experts": self._ids}
        rows, weights = self._by_rank.dispatch(
            x, ids, weights, self._options(columns), self.num_sms, **outputs
        )
        self._route = self._by_rank.route
        # Engines change the ids in place.
        return rows, self._ids.clone(), weights

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        rows, weights = self._by_rank.dispatch(x, None, weights, Options(column_scales=columns), sms)
        return rows, self._ids.clone(), weights

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        if weights is not None:
            require("topk_weights", weights, self._ids.shape, FLOAT32, self._ids.device)
            weights = weights.masked_fill(self._ids < 0, 0)
        return self._by_rank.combine(y, weights, bias, sms)


class ExpandedHandle(EPHandle):
    """The exchange's own layout."""

    do_expand = True

    def dispatch(
        self, x: Payload, ids: Tensor, weights: Tensor | None, columns: bool, totals: Tensor | None
    ) -> Received:
        options = self._options(columns)._replace(capacity=self.num_expanded_tokens)
        got, _ = _native.dispatch(
            self._exchange, x.values, ids, weights, options, self.num_sms, **self._outputs(ids, totals)
        )
        self._route = got.route
        return x.received(got, columns), None, got.weights

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        got, _ = _native.dispatch(
            self._exchange, x.values, self._route, weights, Options(column_scales=columns), sms
        )
        return x.received(got, columns), None, got.weights

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        exchange = self._exchange
        require("x", y, (self.num_expanded_tokens, exchange.hidden), VALUES, exchange.device)
        if weights is not None:
            require("topk_weights", weights, (len(y),), FLOAT32, y.device)
        return _native.combine(exchange, y, self._route, weights, biases(bias, len(self.topk_idx), y), sms)
