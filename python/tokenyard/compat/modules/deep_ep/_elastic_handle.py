"""`ElasticBuffer`'s handle."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, Bias, Payload, require
from deep_ep._counts import Counts
from deep_ep._routing import Received, Routing
from tokenyard import engine


class _OnDemand:
    """A property that an assignment replaces. It is not cached, because a graph's replay changes its sources."""

    def __init__(self, compute: Callable[[Any], Tensor]) -> None:
        self._compute = compute

    def __get__(self, handle: object, kind: type | None = None) -> Any:
        return self if handle is None else self._compute(handle)


class EPHandle:
    """One routing. Without counts from the host, its sizes are the worst case's."""

    _ids: Tensor | None  # The rows' local ids, unless they are expanded.

    def __init__(
        self, exchange: ty.Exchange, topk_idx: Tensor, align: int, max_tokens: int, num_sms: int, expand: bool
    ) -> None:
        self.topk_idx, self.do_expand = topk_idx, expand
        self._routing = Routing(exchange, len(topk_idx), expand)
        self.num_experts, self.expert_alignment = exchange.num_experts, align
        self.num_max_tokens_per_rank, self.num_sms = max_tokens, num_sms
        self.num_recv_tokens_per_expert_list: list[int] = []
        self.num_recv_tokens = exchange.size * max_tokens
        experts = exchange.num_experts // exchange.size
        worst = self.num_recv_tokens * min(topk_idx.shape[1], experts) + experts * (align - 1)
        self.num_expanded_tokens = worst + -worst % align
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
        outputs = engine.DispatchOutputs(
            counts=self.num_unaligned_recv_tokens_per_expert,
            totals=totals,
            ends=self.psum_num_recv_tokens_per_expert,
            source_ends=self.psum_num_recv_tokens_per_scaleup_rank,
            topk_ids=None if ids is self.topk_idx else self.topk_idx,
        )
        launch = self._routing.prepare(x, ids, weights, self.num_sms, ids.dtype, outputs)
        capacity = self.num_expanded_tokens if self.do_expand else self.num_recv_tokens
        if counts := count() if count else None:
            capacity = sum(counts.per_expert) if self.do_expand else counts.tokens
        align, max_tokens = self.expert_alignment, self.num_max_tokens_per_rank
        options = engine.DispatchOptions(align, max_tokens, capacity, column_scales=columns)
        rows, self._ids, weights = launch(options)
        local_ids = self._copy_of_ids()
        if counts:
            self.num_recv_tokens, self.num_recv_tokens_per_expert_list = counts.tokens, counts.per_expert
            self.num_expanded_tokens = sum(counts.per_expert)
        return rows, local_ids, weights

    def tensors(self) -> list[object]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    @_OnDemand
    def recv_src_metadata(self) -> Tensor:
        """For each token received: its number among all ranks' tokens, its rank, and its slots' expanded rows."""
        sources, tokens, rows = engine.origins(self._routing.route, self.num_max_tokens_per_rank)
        numbers = (sources * self.num_max_tokens_per_rank + tokens).clamp_(min=-1)
        if not self.do_expand:
            rows = rows.new_full((len(rows), self.topk_idx.shape[1]), -1)
        return torch.cat([numbers[:, None], sources[:, None], rows], 1)[: self.num_recv_tokens]

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int) -> Received:
        rows, _, weights = self._routing.dispatch_again(x, weights, columns, sms)
        return rows, self._copy_of_ids(), weights

    def _copy_of_ids(self) -> Tensor | None:
        """Engines change the ids in place."""
        return None if self._ids is None else self._ids.clone()

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int
    ) -> tuple[Tensor, Tensor | None]:
        if weights is not None and self._ids is not None:
            require("topk_weights", weights, self._ids.shape, FLOAT32, self._ids.device)
            weights = weights.masked_fill(self._ids < 0, 0)
        return self._routing.combine(y, weights, bias, sms)
