"""The layout with one row for each token and rank, ordered by source rank and token.

It is an exchange whose experts are the ranks. The tokens' ids and weights follow on a narrow one.
"""

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, VALUES, Bias, Payload, Rows, add_biases, biases, require
from deep_ep._exchanges import Exchanges, Shape, blank_words

MOST_SLOTS = 64


def rows_shape(exchanges: Exchanges, x: Payload, topk_idx: Tensor | None) -> Shape:
    places = exchanges.size if topk_idx is None else min(exchanges.size, topk_idx.shape[1])
    if places > MOST_SLOTS:
        raise ValueError(
            f"A token could go to {places} ranks, but the most is {MOST_SLOTS}. Pass topk_idx, with no more slots."
        )
    return Shape("rows by rank", exchanges.size, places, x.hidden, x.device)


class ByRank:
    """One routing. `max_tokens` bounds every rank's tokens, and an exchange made for it gets at least `room`."""

    route: ty.Route

    def __init__(
        self, exchanges: Exchanges, shape: Shape, in_rank: Tensor, capacity: int, max_tokens: int, room: int
    ) -> None:
        self.exchanges = exchanges
        self.tokens, self.capacity = len(in_rank), capacity
        self._shape, self._max_tokens = shape, max(max_tokens, 1)
        self._exchange = exchanges.get(shape, max(room, self._max_tokens))
        ranks = torch.arange(exchanges.size, dtype=torch.int32, device=shape.device).where(in_rank, -1)
        self.ranks = ranks if shape.top_k == exchanges.size else ranks.topk(shape.top_k).values

    def _send(
        self, exchange: ty.Exchange, x: Tensor | ty.Quantized, sms: int | None, column_scales: bool = False
    ) -> ty.Dispatched[Tensor | ty.Quantized]:
        return exchange.dispatch(
            x,
            self.ranks,
            capacity=self.capacity,
            max_tokens=self._max_tokens,
            column_scales=column_scales,
            sms=sms,
        )

    def _narrow(self, purpose: str, hidden: int) -> ty.Exchange:
        return self.exchanges.get(
            self._shape._replace(purpose=purpose, hidden=hidden), self._exchange.max_tokens
        )

    def dispatch(self, x: Payload, sms: int | None, column_scales: bool = False) -> Rows:
        got = self._send(self._exchange, x.values, sms, column_scales)
        self.route = got.route
        return x.received(got.rows, column_scales)

    def dispatch_again(self, x: Payload, sms: int | None, column_scales: bool = False) -> Rows:
        got = self._exchange.dispatch(x.values, route=self.route, column_scales=column_scales, sms=sms)
        return x.received(got.rows, column_scales)

    def dispatch_slots(
        self, topk_idx: Tensor, topk_weights: Tensor | None, local_experts: int, sms: int | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's local ids, which are -1 for other ranks' slots and past the last row, and all its weights."""
        top_k = topk_idx.shape[1]
        words = blank_words(self.tokens, 2 * top_k, topk_idx.device)
        words[:, :top_k] = topk_idx.clamp(-1, local_experts * self.exchanges.size)
        if topk_weights is not None:
            words[:, top_k : 2 * top_k] = topk_weights.view(torch.int32)
        rows = words.view(torch.bfloat16)
        got = self._send(self._narrow("slots by rank", rows.shape[1]), rows, sms)
        assert isinstance(got.rows, Tensor)
        real = torch.arange(self.capacity, device=rows.device)[:, None] < got.route.groups.counts
        words = got.rows.view(torch.int32)
        ids = words[:, :top_k].to(topk_idx.dtype) - self.exchanges.rank * local_experts
        weights = words[:, top_k : 2 * top_k].view(torch.float32)
        return ids.where(real & (ids >= 0) & (ids < local_experts), -1), weights.where(real, 0)

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """The plain sums of each token's rows, and of its rows of `weights`."""
        require("x", y, (self.capacity, self._shape.hidden), VALUES, self._shape.device)
        if weights is not None:
            require("topk_weights", weights, (self.capacity, None), FLOAT32, y.device)
        terms = biases(bias, self.tokens, y)
        out = add_biases(self._exchange.combine(y, self.route, sms=sms), terms)
        return out, None if weights is None else self._sum_floats(weights, sms)

    def _sum_floats(self, values: Tensor, sms: int | None) -> Tensor:
        """Combine sums 16-bit numbers, but these must keep all 32 bits.

        So each byte travels as a number, which bfloat16 holds exactly, in columns that only one of the token's ranks
        fills. A dispatch first tells each rank which columns are its own.
        """
        places, top_k, device = self._shape.top_k, values.shape[1], values.device
        exchange = self._narrow("floats by rank", places * top_k * 4)
        place = torch.arange(places, dtype=torch.float32, device=device)
        got = exchange.dispatch(
            torch.empty(self.tokens, exchange.hidden, dtype=torch.bfloat16, device=device),
            self.ranks,
            place.expand(self.tokens, places),
            capacity=self.capacity,
            max_tokens=self._max_tokens,
            sms=sms,
        )
        assert got.weights is not None
        digits = values.new_empty(self.capacity, 1, top_k).copy_(values[:, None]).view(torch.uint8)
        spread = digits.to(torch.bfloat16).where((got.weights[:, None] == place)[:, :, None], 0)
        back = exchange.combine(spread.flatten(1), got.route, sms=sms)
        floats = back.to(torch.uint8).view(torch.float32).view(self.tokens, places, top_k).sum(1)
        # A failed combine gives NaN, which bytes cannot hold.
        return floats.masked_fill_(back[:, :1].isnan(), float("nan"))
