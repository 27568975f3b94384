"""Dispatch sends tokens to the ranks that own their experts. Combine brings the weighted results back."""

import numbers
import weakref
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard.gemm import Groups
from tokenyard.group import AnyGroup, as_rank_group


class Route:
    """Where one dispatch put each slot. It stays valid through any number of later calls."""

    def __init__(self, native: _C.Route) -> None:
        self._native = native

    @cached_property
    def groups(self) -> Groups:
        """The rows of each local expert."""
        return Groups(self._native.starts, self._native.counts, self._native.expected_rows)

    @property
    def rows_needed(self) -> Tensor:
        """On the device: the least capacity that holds every row."""
        return self._native.rows_needed[0]

    @property
    def remote_tokens(self) -> Tensor:
        """On the device: how many tokens this rank read from other ranks."""
        return self._native.remote_tokens[0]


@dataclass(frozen=True, eq=False)
class Dispatched:
    """`rows` is `[capacity, hidden]`, by expert, then source rank, token and slot. `weights` is each row's."""

    rows: Tensor
    weights: Tensor | None
    route: Route


def _native_route(route: Route) -> _C.Route:
    if not isinstance(route, Route):
        raise TypeError(f"route is a {type(route).__name__}, but must be the route of a dispatch.")
    return route._native


def _resolve(device: torch.device | str | int) -> torch.device:
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device is {device!r}, but must be 'cpu' or a CUDA device.") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device is {device!r}, but must be 'cpu' or a CUDA device.")
    if resolved.index is not None:
        return resolved
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)


class Exchange:
    """One rank's end of an exchange. Making it is collective, and every rank makes the same calls in the same order.

    `group` is a `torch.distributed` process group, one member of `local_group(n)`, or `None` for a single rank.
    `timeout` is the seconds that any one wait for a peer may take. With `invariant`, combine's bits depend neither
    on the number of ranks nor on the rest of the batch.
    """

    def __init__(
        self,
        group: AnyGroup,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        device: torch.device | str | int,
        timeout: float = 60.0,
        sms: int | None = None,
        invariant: bool = False,
    ) -> None:
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout is {timeout!r}, but must be a number of seconds.")
        members = as_rank_group(group, timeout)
        self.rank = members.rank
        self.size = members.size
        self.num_experts = _bridge.integer("num_experts", num_experts)
        self.top_k = _bridge.integer("top_k", top_k)
        self.hidden = _bridge.integer("hidden", hidden)
        self.max_tokens = _bridge.integer("max_tokens", max_tokens)
        self.device = _resolve(device)
        self._sms = _bridge.optional_integer("sms", sms, 32)
        self._native = _C.Exchange(
            members,
            self.num_experts,
            self.top_k,
            self.hidden,
            self.max_tokens,
            self.device.index,
            float(timeout),
            self._sms,
            bool(invariant),
        )
        # The native destructor would wait for queued kernels with the GIL held.
        self._close = weakref.finalize(self, self._native.close)

    @property
    def local_experts(self) -> list[int]:
        """The global ids of this rank's experts, in the order of the groups."""
        return self._native.local_experts

    @property
    def window_bytes(self) -> int:
        """The size of the memory that this rank shares with its peers."""
        return self._native.window_bytes

    @property
    def sms(self) -> int | None:
        """The most SMs, or CPU threads, for calls that name none."""
        return self._sms

    @sms.setter
    def sms(self, sms: int | None) -> None:
        sms = _bridge.optional_integer("sms", sms, 32)
        self._native.set_sms(sms)
        self._sms = sms

    def dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        route: Route | None = None,
        align: int = 1,
        max_tokens: int | None = None,
        capacity: int | None = None,
        sms: int | None = None,
    ) -> Dispatched:
        """Sends each token to its experts' ranks, and returns one row for each slot that was routed here.

        Give `topk_ids`, or the `route` of an earlier dispatch. Each group starts at a multiple of `align`.
        `max_tokens` bounds this call's tokens on every rank. With `capacity`, the host never waits for the counts.
        """
        tokens = _bridge.view("x", x)
        weights = _bridge.optional_view("topk_weights", topk_weights)
        context = _bridge.context(self.device, sms)
        if route is not None:
            if topk_ids is not None or align != 1 or max_tokens is not None or capacity is not None:
                raise ValueError(
                    "route fixes topk_ids, align, max_tokens and capacity, so give it without them."
                )
            rows, row_weights, _ = self._native.dispatch_along(tokens, _native_route(route), weights, context)
        elif topk_ids is not None:
            rows, row_weights, planned = self._native.dispatch(
                tokens,
                _bridge.view("topk_ids", topk_ids),
                weights,
                _bridge.integer("align", align),
                _bridge.optional_integer("max_tokens", max_tokens),
                _bridge.optional_integer("capacity", capacity),
                context,
            )
            route = Route(planned)
        else:
            raise TypeError("topk_ids is None, but dispatch needs it or a route.")
        if row_weights is not None:
            row_weights = _bridge.forward_only(row_weights, topk_weights)
        return Dispatched(_bridge.forward_only(rows, x), row_weights, route)

    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None = None,
        out: Tensor | None = None,
        sms: int | None = None,
    ) -> Tensor:
        """Sums each token's rows of `y`, times their `weights`, back on its own rank: `[tokens, hidden]`."""
        result = self._native.combine(
            _bridge.view("y", y),
            _native_route(route),
            _bridge.optional_view("weights", weights),
            _bridge.optional_view("out", out),
            _bridge.context(self.device, sms),
        )
        return _bridge.forward_only(result if out is None else out, y, weights)

    def check(self) -> None:
        """Waits for this exchange's calls and for the current stream, and raises what the kernels found."""
        self._native.check(_bridge.context(self.device, None))

    def close(self) -> None:
        """Frees the exchange once its queued calls have finished. It is not collective."""
        self._close()

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
