"""The layout with one row for each token and rank, ordered by source rank and token."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, VALUES, Bias, Payload, Rows, biases, require
from tokenyard import engine

# The rows, and their slots' ids and weights.
Received: TypeAlias = tuple[Rows, Tensor | None, Tensor | None]
Launch: TypeAlias = Callable[[engine.DispatchOptions], Received]


def plain_sum(
    exchange: ty.Exchange,
    y: Tensor,
    route: ty.Route,
    values: Tensor | None,
    terms: list[Tensor],
    sms: int | None,
) -> tuple[Tensor, Tensor | None]:
    if values is None:
        return engine.Combine(exchange, y, route, biases=terms, sms=sms).launch(), None
    return engine.combine_with_values(exchange, y, route, values, biases=terms, sms=sms)


class Routing:
    """One routing."""

    route: ty.Route
    _capacity: int

    def __init__(self, exchange: ty.Exchange, tokens: int) -> None:
        self._exchange, self._tokens = exchange, tokens

    def prepare(
        self,
        x: Payload,
        routing: Tensor | ty.Route,
        weights: Tensor | None,
        sms: int | None,
        id_type: torch.dtype | None = None,
        outputs: engine.DispatchOutputs | None = None,
    ) -> Launch:
        """What launches a dispatch. With `id_type` it gives local ids. A new route's options need a capacity."""
        exchange = self._exchange
        ready = engine.Dispatch(
            exchange, x.values, routing, weights, outputs, by_token=True, skip_bad_ids=True, sms=sms
        )

        def launch(options: engine.DispatchOptions) -> Received:
            if options.capacity is not None:
                self._capacity = options.capacity
            shape = (self._capacity, exchange.top_k)
            ids = None if id_type is None else torch.empty(shape, dtype=id_type, device=x.device)
            found = None if weights is None else weights.new_empty(shape)
            got = ready.launch(options, engine.DispatchOutputs(slot_experts=ids, slot_weights=found))
            self.route = got.route
            return x.received(got, options.column_scales), ids, found

        return launch

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """The plain sums of each token's rows, and of its rows of `weights`."""
        exchange, capacity = self._exchange, self._capacity
        require("x", y, (capacity, exchange.hidden), VALUES, exchange.device)
        terms = biases(bias, self._tokens, y)
        if weights is not None:
            require("topk_weights", weights, (capacity, None), FLOAT32, y.device)
        if weights is None or weights.shape[1] == exchange.top_k:
            return plain_sum(exchange, y, self.route, weights, terms, sms)

        # After a dispatch without ids the weights may have any width, so they go `top_k` columns at a time.
        width, top_k = weights.shape[1], exchange.top_k
        parts = torch.nn.functional.pad(weights, (0, -width % top_k if width else top_k)).split(top_k, 1)
        sums = [
            engine.combine_with_values(exchange, y, self.route, part, biases=terms, sms=sms) for part in parts
        ]
        return sums[0][0], torch.cat([part for _, part in sums], 1)[:, :width].contiguous()
