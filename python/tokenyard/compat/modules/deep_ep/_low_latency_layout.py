"""The layout `[local experts, ranks × max tokens, hidden]`: its handle, its results and its scales."""

from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._visits import Visits

SCALES_PER_WORD = 4
_MANTISSA_BITS = 23


class LowLatencyHandle:
    """`narrow` carries the weights in combine. It indexes like DeepEP's tuple, and works items 0 and 1 out if asked."""

    def __init__(self, wide: ty.Exchange, narrow: ty.Exchange, topk_idx: Tensor, max_tokens: int) -> None:
        self.wide, self.narrow = wide, narrow
        self.topk_idx = topk_idx
        self.max_tokens = max_tokens
        self.shape = (wide.num_experts // wide.size, wide.size * max_tokens, wide.hidden)
        self.staged: Tensor | None = None
        self.arrived: ty.Route | None = None

    @property
    def route(self) -> ty.Route:
        if self.arrived is None:
            raise ValueError("This handle's dispatch has not received its rows yet. Call its hook first.")
        return self.arrived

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


class Arrivals:
    """A dispatch's counts, rows and any scales. They exist before the rows have come, and `fill` completes them."""

    def __init__(self, got: ty.Dispatched[Any], shape: tuple[int, int, int], packed: bool) -> None:
        self._got, self._packed = got, packed
        # Combine reads the route's own counts, which the caller must not be able to change.
        self.counts = torch.empty_like(got.route.groups.counts)
        self.rows = (got.rows if isinstance(got.rows, Tensor) else got.rows.data).view(shape)
        self.scales = None if isinstance(got.rows, Tensor) else got.rows.scales.unflatten(0, shape[:2])
        if packed:
            # UE8M0: the exponents of four powers of two in each int32, and an expert's words contiguous down its rows.
            words = got.rows.scales.shape[1] // SCALES_PER_WORD
            self._words = self.counts.new_empty(shape[0], words, shape[1], 1)
            self.scales = self._words.squeeze(3).transpose(1, 2)

    def fill(self) -> None:
        self.counts.copy_(self._got.route.groups.counts)
        if self._packed:
            exponents = self._got.rows.scales.view(torch.int32) >> _MANTISSA_BITS
            by_word = exponents.unflatten(0, self.rows.shape[:2]).unflatten(2, (-1, SCALES_PER_WORD))
            self._words.view(torch.uint8).copy_(by_word.transpose(1, 2))
