"""The layout `[local experts, ranks × max tokens, hidden]`: its handle."""

from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._exchanges import Shape
from deep_ep._visits import Visits

_NARROWEST = 8


def narrow_shape(rows: Shape) -> Shape:
    """Of the exchange that takes a combine's weights to other hosts."""
    return rows._replace(purpose="low-latency weights", hidden=_NARROWEST, in_flight=1)


class LowLatencyHandle:
    """It indexes like DeepEP's tuple, and works items 0 and 1 out if asked.

    Only across hosts does it have `narrow`, and in `topk_idx` a copy of the dispatch's ids.
    """

    def __init__(
        self, wide: ty.Exchange, narrow: ty.Exchange | None, topk_idx: Tensor, max_tokens: int
    ) -> None:
        self.wide, self._narrow = wide, narrow
        self.slots = topk_idx.shape
        self.topk_idx = None if narrow is None else torch.empty_like(topk_idx)
        self.max_tokens = max_tokens
        self.shape = (wide.num_experts // wide.size, wide.size * max_tokens, wide.hidden)
        self.staged: Tensor | None = None
        self.arrived: ty.Route | None = None

    @property
    def route(self) -> ty.Route:
        if self.arrived is None:
            raise ValueError("This handle's dispatch has not received its rows yet. Call its hook first.")
        return self.arrived

    def weights(self, topk_weights: Tensor, topk_idx: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """As a combine takes them. Across hosts they first go to the rows, by the rows' routing."""
        if self._narrow is None:
            return topk_weights, topk_idx
        by_row = self._narrow.dispatch(
            topk_weights.new_empty(self.slots[0], _NARROWEST, dtype=torch.bfloat16),
            self.topk_idx,
            topk_weights.where(topk_idx >= 0, 0),
            group_stride=self.shape[1],
            max_tokens=self.max_tokens,
        ).weights
        assert by_row is not None
        return by_row

    def __getitem__(self, index: int) -> Any:
        if index in (0, 1):
            return self._origins()[index]
        return (None, None, self.max_tokens, self.wide.hidden, self.wide.num_experts)[index]

    def _origins(self) -> tuple[Tensor, Tensor]:
        """Each row's token, and for each expert and source its first row and its count, in 32 bits each."""
        experts, stride, _ = self.shape
        sources, tokens, rows = Visits(self.route, self.max_tokens).in_order()
        # Slots that are not here land in a last, spare row.
        origins = rows.new_full((2, experts * stride + 1), -1)
        origins[:, rows] = torch.stack([sources, tokens])[:, :, None]
        source, token = origins[:, :-1].view(2, experts, stride)
        counts = (source[:, :, None] == torch.arange(self.wide.size, device=rows.device)).sum(1)
        return token, (counts.cumsum(1) - counts) << 32 | counts
