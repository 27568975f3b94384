"""One dispatch or combine, whole or in halves: its operator's arguments, and its result from the operator's."""

from typing import Any, TypeAlias

from torch import Tensor

from tokenyard import _bridge
from tokenyard._autocast import for_the_wire
from tokenyard._formats import FORMATS, native_format
from tokenyard._ops import exchange, halves
from tokenyard._ops.endpoint import Endpoint, Sizes
from tokenyard._ops.halves import Receive
from tokenyard._ops.operands import like
from tokenyard._ops.operator import Results, tracked
from tokenyard._transforms import traced
from tokenyard.quantized import Quantized, from_operand, to_operand
from tokenyard.route import Dispatched, Route

Bias: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None


def _biases(bias: Bias, out: Tensor | None) -> dict[str, Tensor | None]:
    if bias is None:
        return {"bias": None, "second_bias": None}
    pair = bias if isinstance(bias, tuple | list) else (bias, None)
    if len(pair) != 2:
        raise ValueError(f"bias has {len(pair)} items, but must be a tensor or a pair of them.")
    first, second = (for_the_wire(one, None, out)[0] for one in pair)
    return {"bias": first, "second_bias": second}


def along_route(endpoint: Endpoint, route: Route) -> dict[str, Any]:
    if not isinstance(route, Route):
        raise TypeError(f"route is a {type(route).__name__}, but must be the route of a dispatch.")
    if route._exchange[0] != endpoint.sizes[0]:
        raise ValueError(
            "route comes from another Exchange, or from before exclude() or rebalance(), "
            "but must be one of this one's present routes."
        )
    return {"plan": route._plan, "route": route._numbers}


def compiled_capacity(
    endpoint: Endpoint, capacity: int | None, max_tokens: int | None, align: int = 1
) -> int | None:
    """A compiled graph cannot wait for the counts, so it takes the worst case."""
    if capacity is None and traced():
        return Sizes(*endpoint.sizes).worst_case(max_tokens, align)
    return capacity


def dispatch(
    endpoint: Endpoint,
    x: Tensor | Quantized,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    route: Route | None = None,
    format: str | None = None,
    round_scale: bool = False,
    column_scales: bool = False,
    align: int = 1,
    max_tokens: int | None = None,
    capacity: int | None = None,
    sms: int | None = None,
    group_stride: int | None = None,
    *,
    split: bool = False,
    needed: bool = False,
) -> Receive[Dispatched[Any]]:
    """Returns what finishes the call. `needed` has autograd follow it whatever its inputs."""
    if route is None and topk_ids is None:
        raise TypeError("topk_ids is None, but dispatch needs it or a route.")
    if route is not None and topk_ids is not None:
        raise ValueError("route fixes topk_ids, so give only one of them.")
    x, topk_weights = for_the_wire(x, topk_weights)
    operand, x_format = to_operand(x, as_rows=True)
    if route is None and group_stride is None:
        capacity = compiled_capacity(endpoint, capacity, max_tokens, align)
    own = tracked(operand, topk_weights)
    named = {
        "x": operand,
        "x_format": x_format,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        **({"plan": None, "route": ()} if route is None else along_route(endpoint, route)),
        "format": native_format(format),
        "round_scale": bool(round_scale),
        "column_scales": bool(column_scales),
        "align": align,
        "max_tokens": max_tokens,
        "capacity": capacity,
        "group_stride": group_stride,
        **endpoint.arguments("dispatch", own or needed, sms, endpoint.anchor if needed and not own else None),
    }
    receive = _begin(exchange.dispatch, halves.start_dispatch, endpoint, named, split)
    tokens, weighted = like(operand, x_format).shape[0], topk_weights is not None
    travels_as = FORMATS[x_format] or format

    def finish(reserving: bool = False) -> Any:
        rows, weights, anchor, plan, data, scales, outer_scale, _ = receive(reserving)
        if travels_as:
            rows = from_operand(travels_as, rows, data, scales, outer_scale)
        along = route
        if along is None:
            bound = (
                max_tokens if max_tokens is None or traced() else _bridge.integer("max_tokens", max_tokens)
            )
            along = Route(plan, endpoint.sizes, Sizes(*endpoint.sizes).route(tokens, rows.shape[0], bound))
        if anchor is not None and anchor.requires_grad:
            along._anchor = anchor
        return Dispatched(rows, weights if weighted else None, along)

    return finish


def combine(
    endpoint: Endpoint,
    y: Tensor,
    route: Route,
    weights: Tensor | None,
    format: str | None,
    out: Tensor | None,
    sms: int | None,
    *,
    bias: Bias = None,
    split: bool = False,
) -> Receive[Tensor]:
    """Returns what finishes the call."""
    y, weights = for_the_wire(y, weights, out)
    named = {
        "y": y,
        **along_route(endpoint, route),
        "weights": weights,
        "format": native_format(format),
        "out": out,
        **_biases(bias, out),
        **endpoint.arguments("combine", tracked(y, weights, route._anchor), sms, route._anchor),
    }
    if out is not None and not split and endpoint.order is not None and not traced():
        receive = halves.start_combine(endpoint, named, whole=True)
    else:
        receive = _begin(exchange.combine, halves.start_combine, endpoint, named, split)
    return lambda reserving=False: receive(reserving)[0]


def _begin(
    whole: Any, start: Any, endpoint: Endpoint, named: dict[str, Any], split: bool
) -> Receive[Results]:
    """In a traced graph, the start makes the whole call."""
    if split and not traced():
        receive: Receive[Results] = start(endpoint, named)
        return receive
    results: Results = whole(**named)
    return lambda reserving=False: results
