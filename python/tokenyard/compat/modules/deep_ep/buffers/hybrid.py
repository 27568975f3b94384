"""The buffer of DeepEP's hybrid-ep branch, as Megatron's flex dispatcher calls it.

Its rows are in the exchange's own layout. Its routing is a map of all the experts, which becomes slots here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, VALUES, absent, experts_per_rank, require, require_positive
from deep_ep._exchanges import Exchanges, Group, blank_words
from tokenyard import engine

_MOST_SLOTS = 64
_TIMEOUT = 100.0


class HybridHandle(NamedTuple):
    """One routing. Callers read the last field by its position."""

    exchange: ty.Exchange
    route: ty.Route
    experts: Tensor  # `[tokens, slots]` int64. A token's are all different, even in its unused slots.
    rows: int
    overflow: Tensor  # An int32 scalar: 1 if rows were dropped here for lack of room.


class HybridEPBuffer:
    """The arguments that choose HybridEP's kernels have no effect."""

    def __init__(
        self,
        group: Group,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
    ) -> None:
        if use_fp8:
            raise NotImplementedError("tokenyard's HybridEPBuffer has no FP8 dispatch. Leave use_fp8 unset.")
        self._for_counts = Exchanges(group, _TIMEOUT)
        self.group, self.rank, self.group_size = group, self._for_counts.rank, self._for_counts.size
        self._max_tokens = require_positive("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank)
        self._sms = num_sms_dispatch_api, num_sms_combine_api
        self._exchanges: dict[tuple[int, int, torch.device], ty.Exchange] = {}

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: HybridHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Tensor, Tensor | None, None, Tensor | None, HybridHandle]:
        """Returns the rows by expert, their probabilities, no scales, each expert's padded rows, and the handle.

        With a `handle` the rows are laid out as they were then, and there are no counts.
        """
        tokens, _ = require("hidden", hidden, (None, None), VALUES).shape
        if scaling_factor is not None:
            raise NotImplementedError(
                "tokenyard's HybridEPBuffer has no FP8 dispatch. Pass no scaling_factor."
            )
        if handle is not None:
            weights = _of_slots(probs, handle.experts, handle.exchange.num_experts)
            again = engine.Dispatch(handle.exchange, hidden, handle.route, weights, sms=self._sms[0])
            got = again.launch(engine.DispatchOptions())
            return got.rows, got.weights, None, None, handle

        local = num_of_experts_per_rank
        shape = tokens, None if local is None else local * self.group_size
        routing_map = require("routing_map", routing_map, shape, (torch.bool,), hidden.device)
        experts_per_rank(routing_map.shape[1], self.group_size)
        if non_blocking and num_permuted_tokens is None:
            raise ValueError("A non_blocking dispatch needs num_permuted_tokens.")
        experts, ids = _slots(routing_map)
        weights, align = _of_slots(probs, experts, routing_map.shape[1]), pad_multiple or 1
        capacity = self._rows(routing_map, align) if num_permuted_tokens is None else int(num_permuted_tokens)
        exchange = self._exchange(hidden, routing_map.shape[1])
        options = engine.DispatchOptions(align=align, capacity=capacity)
        got = engine.Dispatch(exchange, hidden, ids, weights, sms=self._sms[0]).launch(options)

        rows, groups = len(got.rows), got.route.groups
        counts = (groups.counts + -groups.counts % align).minimum((rows - groups.starts).clamp(min=0)).long()
        handle = HybridHandle(exchange, got.route, experts, rows, (got.route.rows_needed > rows).int())
        return got.rows, got.weights, None, counts if non_blocking else counts.cpu(), handle

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        handle: HybridHandle,
        probs: Tensor | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the plain sum of each token's rows, and `probs` as `[tokens, experts]`."""
        exchange, route, sms = handle.exchange, handle.route, self._sms[1]
        require("hidden", hidden, (handle.rows, exchange.hidden), VALUES, exchange.device)
        if probs is None:
            return engine.Combine(exchange, hidden, route, sms=sms).launch(), None
        require("probs", probs, (handle.rows,), FLOAT32, exchange.device)
        sums, values = engine.combine_with_values(exchange, hidden, route, probs, sms=sms)
        return sums, values.new_zeros(len(sums), exchange.num_experts).scatter_(1, handle.experts, values)

    dispatch = absent("HybridEPBuffer.dispatch", "use dispatch_with_permute")
    combine = absent("HybridEPBuffer.combine", "use combine_with_unpermute")

    def all(self) -> list[ty.Exchange]:
        """For `tokenyard.check`."""
        return list(self._exchanges.values())

    def _rows(self, routing_map: Tensor, align: int) -> int:
        """How many will come here, with their padding. The host waits for that."""
        sent = routing_map.sum(0).view(self.group_size, -1)
        words = blank_words(self.group_size, sent.shape[1], sent.device)
        words[:, : sent.shape[1]] = sent
        got, exchange = self._for_counts.all_to_all(words)
        exchange.check()
        return sum(count + -count % align for count in got.sum(0).tolist())

    def _exchange(self, x: Tensor, num_experts: int) -> ty.Exchange:
        """HybridEP's ranks all bring as many tokens, so they outgrow an exchange together."""
        key = num_experts, x.shape[1], x.device
        if key not in self._exchanges or self._exchanges[key].max_tokens < len(x):
            self._exchanges[key] = ty.Exchange(
                self.group,
                num_experts=num_experts,
                top_k=min(num_experts, _MOST_SLOTS),
                hidden=x.shape[1],
                max_tokens=max(self._max_tokens, len(x)),
                device=x.device,
                timeout=_TIMEOUT,
                on_overflow="drop",
            )
            engine.include_in_check(self)
        return self._exchanges[key]


def _slots(routing_map: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's expert, and its id. A token with too many experts gets a bad id, so that it comes back as NaN."""
    num_experts = routing_map.shape[1]
    chosen, experts = routing_map.to(torch.int8).topk(min(num_experts, _MOST_SLOTS))
    ids = experts.where(chosen > 0, -1)
    return experts, ids.masked_fill_(routing_map.sum(1, keepdim=True) > _MOST_SLOTS, num_experts)


def _of_slots(probs: Tensor | None, experts: Tensor, num_experts: int) -> Tensor | None:
    if probs is None:
        return None
    return require("probs", probs, (len(experts), num_experts), FLOAT32, experts.device).gather(1, experts)
