"""The layout `[local experts, ranks × max tokens, hidden]`: its handle."""

import os
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._exchanges import Exchanges, Shape
from tokenyard import engine

_DUMMY_HIDDEN = 8  # The exchange of weights needs rows too, and nobody reads them.


def exchanges_for(made: Exchanges, rows: Shape, max_tokens: int) -> tuple[ty.Exchange, ty.Exchange | None]:
    """The exchange of the rows, and any that takes a combine's weights to other hosts.

    Over NVSHMEM each slot's row comes back instead, and is weighted at its source. That saves a crossing.
    """
    weights = rows._replace(purpose="low-latency weights", hidden=_DUMMY_HIDDEN, in_flight=1)
    by_slot = rows._replace(invariant=True)
    # Only an exchange can tell the hosts, so a very small one does.
    if made.most_tokens(by_slot) or (
        os.environ.get("TOKENYARD_LINK") == "nvshmem" and max(made.get(weights, 1).hosts) > 0
    ):
        return made.get(by_slot, max_tokens), None
    exchange = made.get(rows, max_tokens)
    return exchange, made.get(weights, max_tokens) if max(exchange.hosts) > 0 else None


class LowLatencyHandle:
    """It indexes like DeepEP's tuple, and works items 0 and 1 out if asked.

    Only with `for_weights` does it have in `topk_idx` a copy of the dispatch's ids.
    """

    def __init__(
        self, exchange: ty.Exchange, for_weights: ty.Exchange | None, topk_idx: Tensor, max_tokens: int
    ) -> None:
        self.exchange, self._for_weights = exchange, for_weights
        self.slots = topk_idx.shape
        self.topk_idx = None if for_weights is None else torch.empty_like(topk_idx)
        self.max_tokens = max_tokens
        self.shape = (exchange.num_experts // exchange.size, exchange.size * max_tokens, exchange.hidden)
        self.staged: Tensor | None = None
        self.received: ty.Route | None = None
        self.stream: torch.cuda.Stream | None = None  # That the dispatch was called on.

    @property
    def route(self) -> ty.Route:
        if self.received is None:
            raise ValueError("This handle's dispatch has not received its rows yet. Call its hook first.")
        return self.received

    def combine(
        self, y: Tensor, route: ty.Route, weights: Tensor, ids: Tensor, format: str | None, out: Tensor
    ) -> engine.Combine:
        """`weights` and `ids` are the tokens'. `for_weights` takes the weights to the rows, by the rows' routing."""
        if self._for_weights is None:
            return engine.Combine(
                self.exchange, y, route, topk_weights=weights, topk_ids=ids, format=format, out=out
            )
        by_row = self._for_weights.dispatch(
            weights.new_empty(self.slots[0], _DUMMY_HIDDEN, dtype=torch.bfloat16),
            self.topk_idx,
            weights.where(ids >= 0, 0),
            group_stride=self.shape[1],
            max_tokens=self.max_tokens,
        ).weights
        return engine.Combine(self.exchange, y, route, weights=by_row, format=format, out=out)

    def __getitem__(self, index: int) -> Any:
        if index in (0, 1):
            return self._origins()[index]
        return (None, None, self.max_tokens, self.exchange.hidden, self.exchange.num_experts)[index]

    def _origins(self) -> tuple[Tensor, Tensor]:
        """Each row's token, and for each expert and source its first row and its count, in 32 bits each."""
        experts, stride, _ = self.shape
        sources, tokens, rows = engine.origins(self.route, self.max_tokens)
        # Slots that are not here land in a last, spare row.
        origins = rows.new_full((2, experts * stride + 1), -1)
        origins[:, rows] = torch.stack([sources, tokens])[:, :, None]
        source, token = origins[:, :-1].view(2, experts, stride)
        counts = (source[:, :, None] == torch.arange(self.exchange.size, device=rows.device)).sum(1)
        return token, (counts.cumsum(1) - counts) << 32 | counts
