"""The low-level interface, for inference engines and stand-ins. docs/reference/engine.md has a whole example.

These are an `Exchange`'s calls with the layouts and side outputs that engines need. They go straight to the library:
autograd ignores them, autocast casts nothing, and torch.compile runs them outside its graphs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._check import ExchangeOwner, include_in_check
from tokenyard._formats import CODES, LAYOUTS, checked_format
from tokenyard._ops.dispatch import DispatchOptions, native_options
from tokenyard._ops.plan import Sizes
from tokenyard._transforms import require_untraced
from tokenyard.exchange import Exchange, Pending
from tokenyard.quantized import Quantized, to_operand
from tokenyard.route import Route, plan_of

__all__ = [
    "Combine",
    "Dispatch",
    "DispatchOptions",
    "DispatchOutputs",
    "DispatchResult",
    "ExchangeOwner",
    "combine_with_values",
    "destinations",
    "include_in_check",
    "origins",
]

_Result = TypeVar("_Result")


class DispatchOutputs(NamedTuple):
    """Tensors of the caller's that a dispatch fills on its way. All but `slot_weights` need a new route.

    Args:
        counts: `[local experts]` int32: each one's slots.
        totals: `[local experts]` int32, to which the counts are added.
        ends: `[local experts]` int32: where each group ends. With `by_token`, running sums of the aligned counts.
        source_ends: `[ranks]` int32: running sums of the tokens that came from each rank.
        topk_ids: `[tokens, top_k]`: a copy of this rank's ids, of their type.
        slot_experts: With `by_token`, `[capacity, top_k]` int32 or int64: each slot's local expert, or -1.
        slot_weights: With `by_token`, `[capacity, top_k]` float32: each slot's weight, or 0 past the last row.
        local_weights: If set, `slot_weights` is also 0 for the slots whose expert is elsewhere.
        exponents: With `group_stride` and `"fp8"` scales that are powers of two, in place of those scales:
            `[local experts, group_stride, hidden / 512]` int32, each with four exponents from its lowest byte.
    """

    counts: Tensor | None = None
    totals: Tensor | None = None
    ends: Tensor | None = None
    source_ends: Tensor | None = None
    topk_ids: Tensor | None = None
    slot_experts: Tensor | None = None
    slot_weights: Tensor | None = None
    local_weights: bool = False
    exponents: Tensor | None = None


class DispatchResult(NamedTuple):
    """The results of a `Dispatch`.

    Attributes:
        rows: `[capacity, hidden]`, of the type of `x`. In a format, they are what a `Quantized` has as `data`.
        scales, outer_scale: As a `Quantized` has them, or None.
        weights: `[capacity]` float32, if `topk_weights` were given without `by_token`.
        route: For a combine, or for another dispatch.
    """

    rows: Tensor
    scales: Tensor | None
    outer_scale: Tensor | None
    weights: Tensor | None
    route: Route


class _Prepared:
    """A call that runs once. Its DLPack capsules are spent then, and `inputs` keep their memory alive."""

    _arguments: tuple[Any, ...] | None

    def __init__(self, exchange: Exchange, sms: int | None, inputs: object) -> None:
        require_untraced("tokenyard.engine's calls")
        self._endpoint, self._inputs = exchange._endpoint, inputs
        self._used: list[Any] = []  # The tensors that the second half needs, perhaps on another stream.
        self._context = _bridge.context(exchange.device, sms, self._used)

    def _take_arguments(self) -> tuple[Any, ...]:
        arguments, self._arguments = self._arguments, None
        if arguments is None:
            raise ValueError("This call has been launched or started before. Prepare a new one.")
        return arguments

    def _pending(self, started: Any, convert: Callable[[Any], _Result]) -> Pending[_Result]:
        device, context, used = self._endpoint.device, self._context, self._used
        results: list[_Result] = []

        def second_half(reserving: bool) -> _Result:
            if reserving:
                found = started.reserve(context)
            else:
                _bridge.keep_for_current_stream(*used)
                found = started.finish(_bridge.context(device, context[1]))
            if not results:
                results.append(convert(found))
            return results[0]

        return Pending(second_half)


class Dispatch(_Prepared):
    """A dispatch on the current stream, ready but for its options. Those may have to wait for counts from the device.

    Args:
        exchange: This rank's.
        x, topk_weights, sms: As for `Exchange.dispatch`.
        routing: `[tokens, top_k]` int32 or int64 ids, or the route of an earlier dispatch.
        outputs: Tensors to fill on the way.
        by_token: Gives one row for each token that has a slot here, by source rank and token, in place of one for
            each slot. It needs a capacity, and an exchange that is not `invariant`. The route's groups are empty.
        skip_bad_ids: Counts an id past the last expert as an unused slot, rather than as an error.
    """

    def __init__(
        self,
        exchange: Exchange,
        x: Tensor | Quantized,
        routing: Tensor | Route,
        topk_weights: Tensor | None = None,
        outputs: DispatchOutputs | None = None,
        *,
        by_token: bool = False,
        skip_bad_ids: bool = False,
        sms: int | None = None,
    ) -> None:
        operand = to_operand(x, as_rows=True)
        super().__init__(exchange, sms, (operand, routing, topk_weights))
        self._format = operand.format
        self._layout = {"by_token": bool(by_token), "skip_bad_ids": bool(skip_bad_ids)}
        self._add(outputs)
        if isinstance(routing, Route):
            plan = plan_of(routing, self._endpoint.sizes)
            by = plan.native()
            self._used.append(plan.words)
        else:
            by = _bridge.view("topk_ids", routing)
        self._arguments = operand.native("x"), by, _bridge.optional_view("topk_weights", topk_weights)
        self._route_or_tokens = routing if isinstance(routing, Route) else operand.data.shape[:1]

    def _add(self, outputs: DispatchOutputs | None) -> None:
        for name, value in zip(DispatchOutputs._fields, outputs or (), strict=False):
            if value is True:
                self._layout[name] = True
            elif value is not None and value is not False:
                self._layout[name] = _bridge.view(name, value)
                self._used.append(value)

    def launch(self, options: DispatchOptions, outputs: DispatchOutputs | None = None) -> DispatchResult:
        """Makes the whole call, with these `options`. `outputs` are further ones, whose sizes waited for those."""
        found = self._send(self._endpoint.native.dispatch, options, outputs)
        return _result_of(self._endpoint.sizes, self._route_or_tokens, self._format, options, found)

    def start(
        self, options: DispatchOptions, outputs: DispatchOutputs | None = None
    ) -> Pending[DispatchResult]:
        """The sending half of `launch`, with the same `options` and `outputs`. Only `finish` fills the outputs."""
        started = self._send(self._endpoint.native.start_dispatch, options, outputs)
        convert = functools.partial(
            _result_of, self._endpoint.sizes, self._route_or_tokens, self._format, options
        )
        return self._pending(started, convert)

    def _send(self, call: Any, options: DispatchOptions, outputs: DispatchOutputs | None) -> Any:
        self._add(outputs)
        return call(*self._take_arguments(), native_options(options), None, self._context, self._layout)


def _result_of(
    sizes: Sizes, route: Route | torch.Size, format: str | None, options: DispatchOptions, found: Any
) -> DispatchResult:
    (rows, scales, outer_scale), weights, words = found
    if not isinstance(route, Route):
        route = Route(sizes.new_plan(words, route[0], rows.shape[0], options.max_tokens), sizes)
    if format := format or options.format:
        layout = LAYOUTS[format]
        rows = rows.view(layout.data)
        scales = scales if scales is None or scales.dtype == layout.scales else scales.view(layout.scales)
    return DispatchResult(rows, scales, outer_scale, weights, route)


class Combine(_Prepared):
    """A combine on the current stream.

    Args:
        exchange: This rank's.
        y, route, weights, format, out, sms: As for `Exchange.combine`.
        topk_weights: `[tokens, top_k]` float32, this rank's own, in place of `weights`. The exchange must be on one
            host. Every rank gives them or none does, and the sending half waits for the peers' to begin.
        topk_ids: With those, `[tokens, top_k]` int32 or int64. A slot that is negative here has weight 0.
        biases: At most two `[tokens, hidden]` tensors of the type of `y`, from which each sum starts.
    """

    def __init__(
        self,
        exchange: Exchange,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None = None,
        topk_weights: Tensor | None = None,
        topk_ids: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        format: str | None = None,
        out: Tensor | None = None,
        sms: int | None = None,
    ) -> None:
        super().__init__(exchange, sms, (y, weights, topk_weights, topk_ids, *biases))
        plan, slots, self._out = plan_of(route, self._endpoint.sizes), None, out
        if topk_weights is not None or topk_ids is not None:
            slots = _bridge.view("topk_weights", topk_weights), _bridge.optional_view("topk_ids", topk_ids)
        self._used += plan.words, out
        self._arguments = (
            _bridge.view("y", y),
            plan.native(),
            _bridge.optional_view("weights", weights),
            _bridge.optional_view("out", out),
            CODES[checked_format(format)],
            [_bridge.view("bias", bias) for bias in biases],
            None,
            self._context,
            slots,
        )

    def launch(self) -> Tensor:
        """Makes the whole call. Returns `out`, or `[tokens, hidden]` of the type of `y`."""
        return _written(self._out, self._endpoint.native.combine(*self._take_arguments()))

    def start(self) -> Pending[Tensor]:
        """The sending half of `launch`."""
        started = self._endpoint.native.start_combine(*self._take_arguments())
        return self._pending(started, functools.partial(_written, self._out))


def _written(out: Tensor | None, allocated: Tensor) -> Tensor:
    if out is None:
        return allocated
    torch.autograd.graph.increment_version(out)
    return out


def combine_with_values(
    exchange: Exchange,
    y: Tensor,
    route: Route,
    values: Tensor,
    *,
    biases: Sequence[Tensor] = (),
    sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A plain combine that also brings float32 values back, such as the gradients of the top-k weights.

    Args:
        exchange, y, route, biases, sms: As for `Combine`.
        values: float32. From `[capacity]`, each slot gets its row's, bit for bit. From `[capacity, top_k]`, each
            token gets the sum of its rows', which an `invariant` exchange does not offer.

    Returns:
        The `[tokens, hidden]` sums, of the type of `y`, and the `[tokens, top_k]` float32 values.
    """
    require_untraced("tokenyard.engine's calls")
    return exchange._endpoint.native.combine_with_values(
        _bridge.view("y", y),
        _bridge.view("values", values),
        plan_of(route, exchange._endpoint.sizes).native(),
        [_bridge.view("bias", bias) for bias in biases],
        _bridge.context(exchange.device, sms),
    )


def destinations(topk_ids: Tensor, num_experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where this rank's tokens would go, with the default placement. It concerns no other rank.

    Args:
        topk_ids: `[tokens, top_k]` int32 or int64. An id that names no expert is an unused slot.
        num_experts, ranks: How many there are of each.

    Returns:
        The tokens for each rank, `[ranks]` int32. The slots for each expert, `[num_experts]` int32. Whether each
        token goes to each rank, `[tokens, ranks]` bool.
    """
    require_untraced("tokenyard.engine's calls")
    tokens, slots, wanted = _C.destinations(
        _bridge.view("topk_ids", topk_ids),
        _bridge.integer("num_experts", num_experts, 32),
        _bridge.integer("ranks", ranks, 32),
        _bridge.context(topk_ids.device, None),
    )
    return tokens, slots, wanted.view(torch.bool)


def origins(route: Route, max_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where the tokens that a dispatch received came from. The exchange must be on one host.

    Args:
        route: That dispatch's.
        max_tokens: At most the exchange's, and no fewer than the tokens that any rank brought to the dispatch.

    Returns:
        Each token's source rank and its index there, both `[ranks × max_tokens]` int32, in that order. The row of
        each of its slots, `[ranks × max_tokens, top_k]` int32. Slots with no row here, and entries past the last
        token, are -1.
    """
    plan, sizes = route._plan, route._sizes
    if sizes.hosts > 1:
        raise NotImplementedError(
            "tokenyard knows each row's source token only on one host: relays renumber tokens."
        )
    if not 0 <= max_tokens <= sizes.max_tokens:
        raise ValueError(
            f"max_tokens is {max_tokens}, but must be from 0 to the exchange's {sizes.max_tokens}."
        )
    _bridge.keep_for_current_stream(words := plan.words)
    at = _C.PlanLayout(sizes.ranks, sizes.local_experts, sizes.top_k, sizes.max_tokens, False, plan.tokens)
    most = sizes.ranks * max_tokens
    real = torch.arange(most, device=words.device) < words[at.received]
    sources, tokens = (words[first :: at.stride][:most] for first in (at.sources, at.indices))
    keys = (sources * max_tokens + tokens).where(real, most).sort().values.where(real, 0)
    sources, tokens = keys // max_tokens, keys % max_tokens
    rows = words[at.rows : at.words].view(sizes.ranks, sizes.max_tokens, sizes.top_k)[sources, tokens]
    return sources.where(real, -1), tokens.where(real, -1), rows.clamp_(min=-1).where(real[:, None], -1)
