"""The layout with one row for each token and rank, ordered by source rank and token."""

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep import _native
from deep_ep._arguments import FLOAT32, VALUES, Bias, Payload, Rows, biases, require


class ByRank:
    """One routing, with room for `capacity` rows."""

    route: ty.Route

    def __init__(self, exchange: ty.Exchange, tokens: int, capacity: int) -> None:
        self._exchange, self._tokens, self._capacity = exchange, tokens, capacity

    def new_slots(self, dtype: torch.dtype) -> Tensor:
        """Room for an entry for each slot of each row's token."""
        return torch.empty(self._capacity, self._exchange.top_k, dtype=dtype, device=self._exchange.device)

    def dispatch(
        self,
        x: Payload,
        ids: Tensor | None,
        weights: Tensor | None,
        options: _native.Options,
        sms: int | None,
        **outputs: Tensor | bool | None,
    ) -> tuple[Rows, Tensor | None]:
        """The rows, and their tokens' weights. With no `ids` it goes along the route."""
        found = None if weights is None else self.new_slots(torch.float32)
        got, _ = _native.dispatch(
            self._exchange,
            x.values,
            self.route if ids is None else ids,
            weights,
            options if ids is None else options._replace(capacity=self._capacity),
            sms,
            split=False,
            by_token=True,
            skip_bad_ids=True,
            slot_weights=found,
            **outputs,
        )
        self.route = got.route
        return x.received(got, options.column_scales), found

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """The plain sums of each token's rows, and of its rows of `weights`."""
        exchange = self._exchange
        require("x", y, (self._capacity, exchange.hidden), VALUES, exchange.device)
        terms = biases(bias, self._tokens, y)
        if weights is not None:
            require("topk_weights", weights, (self._capacity, None), FLOAT32, y.device)
        if weights is None or weights.shape[1] == exchange.top_k:
            return _native.combine(exchange, y, self.route, weights, terms, sms)

        # After a dispatch without ids the weights may have any width, so they go `top_k` columns at a time.
        width, top_k = weights.shape[1], exchange.top_k
        parts = torch.nn.functional.pad(weights, (0, -width % top_k if width else top_k)).split(top_k, 1)
        sums = [_native.combine(exchange, y, self.route, part, terms, sms) for part in parts]
        return sums[0][0], torch.cat([part for _, part in sums if part is not None], 1)[
            :, :width
        ].contiguous()
