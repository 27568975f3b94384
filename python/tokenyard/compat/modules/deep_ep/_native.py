"""The calls of the C++ exchange that write DeepEP's layouts. Neither autograd nor a compiler follows them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _C, _bridge
from tokenyard._calls import along_route
from tokenyard._formats import native_format
from tokenyard._ops.endpoint import Sizes, native_route
from tokenyard._ops.operands import native_values
from tokenyard._ops.operator import Arguments
from tokenyard._transforms import require_untraced
from tokenyard.quantized import to_operand

Layout: TypeAlias = Tensor | bool | None


class Arrived(NamedTuple):
    rows: Tensor
    scales: Tensor | None
    weights: Tensor | None
    route: ty.Route


class Options(NamedTuple):
    """Those of `Exchange.dispatch`."""

    align: int = 1
    max_tokens: int | None = None
    capacity: int | None = None
    format: str | None = None
    round_scale: bool = False
    column_scales: bool = False
    group_stride: int | None = None

    def native(self) -> Any:
        return (
            _bridge.integer("expert_alignment", self.align),
            _bridge.optional_integer("the most tokens per rank", self.max_tokens),
            _bridge.optional_integer("the number of rows", self.capacity),
            native_format(self.format),
            bool(self.round_scale),
            bool(self.column_scales),
            _bridge.optional_integer("an expert's rows", self.group_stride),
        )


def _route(exchange: ty.Exchange, route: ty.Route) -> Any:
    return native_route(Arguments(**along_route(exchange._endpoint, route)))


def _finisher(exchange: ty.Exchange, pending: Any, needed: list[Tensor]) -> Callable[[], None]:
    def finish() -> None:
        _bridge.keep_for_current_stream(*needed)
        pending.finish(_bridge.context(exchange.device, None))

    return finish


def _viewed(layout: dict[str, Layout]) -> dict[str, Any]:
    return {name: _bridge.view(name, it) if isinstance(it, Tensor) else it for name, it in layout.items()}


class Dispatch:
    """A call that is ready but for its options, which may have to wait for counts while the GPU idles.

    `layout` has `by_token`, `skip_bad_ids` and the members of the C++ DispatchOutputs.
    """

    def __init__(
        self,
        exchange: ty.Exchange,
        x: Tensor | ty.Quantized,
        routing: Tensor | ty.Route,
        weights: Tensor | None,
        sms: int | None = None,
        **layout: Layout,
    ) -> None:
        require_untraced("deep_ep's dispatch")
        self._exchange, self._routing, self._layout = exchange, routing, _viewed(layout)
        self._made = [value for value in layout.values() if isinstance(value, Tensor)]
        self._context = _bridge.context(exchange.device, sms, self._made)
        self._inputs = (
            native_values("x", *to_operand(x)),
            _bridge.view("topk_idx", routing) if isinstance(routing, Tensor) else _route(exchange, routing),
            _bridge.optional_view("topk_weights", weights),
        )

    def launch(self, options: Options, **more_layout: Layout) -> Arrived:
        native, layout = self._exchange._endpoint.native, self._layout | _viewed(more_layout)
        return self._arrived(
            native.dispatch(*self._inputs, options.native(), None, self._context, layout), options
        )

    def start(self, options: Options) -> tuple[Arrived, Callable[[], None]]:
        """The results are filled only by the function that comes with them."""
        native, context = self._exchange._endpoint.native, self._context
        pending = native.start_dispatch(*self._inputs, options.native(), None, context, self._layout)
        return self._arrived(pending.reserve(context), options), _finisher(
            self._exchange, pending, self._made
        )

    def _arrived(self, results: Any, options: Options) -> Arrived:
        (rows, scales, _), weights, plan = results
        route, sizes = self._routing, self._exchange._endpoint.sizes
        if isinstance(route, Tensor):
            route = ty.Route(plan, sizes, Sizes(*sizes).route(len(route), len(rows), options.max_tokens))
        rows = rows.view(torch.float8_e4m3fn) if rows.dtype == torch.uint8 else rows
        return Arrived(rows, scales, weights, route)


def combine(
    exchange: ty.Exchange,
    y: Tensor,
    route: ty.Route,
    values: Tensor | None,
    biases: list[Tensor],
    sms: int | None,
) -> tuple[Tensor, Tensor | None]:
    """A plain sum. From one of `values` a row, each slot gets its own, and from `top_k` each token their sum."""
    require_untraced("deep_ep's combine")
    native, rows, along = exchange._endpoint.native, _bridge.view("x", y), _route(exchange, route)
    terms, context = [_bridge.view("bias", bias) for bias in biases], _bridge.context(y.device, sms)
    if values is None:
        return native.combine(rows, along, None, None, 0, terms, None, context, None), None
    return native.combine_with_values(rows, _bridge.view("topk_weights", values), along, terms, context)


def weighted_combine(
    exchange: ty.Exchange,
    y: Tensor,
    route: ty.Route,
    weights: Tensor | tuple[Tensor, Tensor],
    format: str | None,
    out: Tensor,
    *,
    split: bool,
) -> Callable[[], None] | None:
    """`weights` are the rows', or on one host the tokens' with their ids. If `split`, gives what finishes the call."""
    require_untraced("deep_ep's combine")
    native, by_row = exchange._endpoint.native, isinstance(weights, Tensor)
    needed = [route._plan, out]
    started = (native.start_combine if split else native.combine)(
        _bridge.view("x", y),
        _route(exchange, route),
        _bridge.view("weights", weights) if isinstance(weights, Tensor) else None,
        _bridge.view("out", out),
        native_format(format),
        [],
        None,
        _bridge.context(y.device, None, needed),
        None if by_row else (_bridge.view("topk_weights", weights[0]), _bridge.view("topk_idx", weights[1])),
    )
    torch.autograd.graph.increment_version(out)
    return _finisher(exchange, started, needed) if split else None


def destinations(topk_idx: Tensor, num_experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens for each rank, the slots for each expert, and which ranks each token goes to."""
    require_untraced("deep_ep's get_dispatch_layout")
    tokens, slots, wanted = _C.destinations(
        _bridge.view("topk_idx", topk_idx),
        _bridge.integer("num_experts", num_experts, 32),
        ranks,
        _bridge.context(topk_idx.device, None),
    )
    return tokens, slots, wanted.view(torch.bool)
