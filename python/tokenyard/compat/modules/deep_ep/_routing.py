"""The normal calls of both buffers, in their two layouts."""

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


class Routing:
    """One routing. It has a row for each token that has a slot here, ordered by source rank and token.

    If `expanded`, it has the exchange's own layout instead: a row for each slot, with one weight and no ids.
    """

    route: ty.Route
    _capacity: int

    def __init__(self, exchange: ty.Exchange, tokens: int, expanded: bool = False) -> None:
        self._exchange, self._tokens, self._expanded = exchange, tokens, expanded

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
        exchange, by_token = self._exchange, not self._expanded
        ready = engine.Dispatch(
            exchange, x.values, routing, weights, outputs, by_token=by_token, skip_bad_ids=by_token, sms=sms
        )

        def launch(options: engine.DispatchOptions) -> Received:
            if options.capacity is not None:
                self._capacity = options.capacity
            if by_token:
                shape = (self._capacity, exchange.top_k)
                ids = None if id_type is None else torch.empty(shape, dtype=id_type, device=x.device)
                found = None if weights is None else weights.new_empty(shape)
                got = ready.launch(options, engine.DispatchOutputs(slot_experts=ids, slot_weights=found))
            else:
                got = ready.launch(options)
                ids, found = None, got.weights
            self.route = got.route
            return x.received(got, options.column_scales), ids, found

        return launch

    def dispatch_again(self, x: Payload, weights: Tensor | None, columns: bool, sms: int | None) -> Received:
        """It gives no ids. `columns` asks for column-major scales."""
        return self.prepare(x, self.route, weights, sms)(engine.DispatchOptions(column_scales=columns))

    def combine(
        self, y: Tensor, weights: Tensor | None, bias: Bias, sms: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """The plain sums of each token's rows, and of its rows of `weights`."""
        exchange, capacity = self._exchange, self._capacity
        require("x", y, (capacity, exchange.hidden), VALUES, exchange.device)
        terms = biases(bias, self._tokens, y)
        if weights is None:
            return engine.Combine(exchange, y, self.route, biases=terms, sms=sms).launch(), None
        require(
            "topk_weights", weights, (capacity,) if self._expanded else (capacity, None), FLOAT32, y.device
        )
        if self._expanded or weights.shape[1] == exchange.top_k:
            return engine.combine_with_values(exchange, y, self.route, weights, biases=terms, sms=sms)

        # After a dispatch without ids the weights may have any width, so they go `top_k` columns at a time.
        width, top_k = weights.shape[1], exchange.top_k
        parts = torch.nn.functional.pad(weights, (0, -width % top_k if width else top_k)).split(top_k, 1)
        sums = [
            engine.combine_with_values(exchange, y, self.route, part, biases=terms, sms=sms) for part in parts
        ]
        return sums[0][0], torch.cat([part for _, part in sums], 1)[:, :width].contiguous()
