"""Dispatch sends tokens to the ranks that own their experts. Combine brings the weighted results back."""

import numbers
import sys
from collections.abc import Iterable
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from tokenyard import _C, _bridge, _calls
from tokenyard._ops.endpoint import Endpoint, Sizes
from tokenyard._ops.halves import Receive
from tokenyard._rebalance.rebalance import Rebalance
from tokenyard._rebalance.transfers import Mover
from tokenyard.group import AnyGroup, as_rank_group, checking_set_up, usable_timeout
from tokenyard.placement import Placement, as_lists
from tokenyard.quantized import Quantized
from tokenyard.route import Dispatched, Route
from tokenyard.stats import Stats

Link: TypeAlias = Literal["nccl", "nvshmem"]

_Result = TypeVar("_Result")


class Pending(Generic[_Result]):
    """A call whose sending half is done. It holds no SM, and its inputs are free in stream order."""

    def __init__(self, receive: Receive[_Result]) -> None:
        self._receive: Receive[_Result] | None = receive

    def _unfinished(self) -> Receive[_Result]:
        if self._receive is None:
            raise ValueError("This call has already finished.")
        return self._receive

    def reserve(self) -> _Result:
        """Allocates the results now. They hold anything until `finish`, which returns the same memory."""
        return self._unfinished()(reserving=True)

    def finish(self) -> _Result:
        """Does the receiving half on the current stream. Call it once, in any order and from any thread."""
        result = self._unfinished()()
        self._receive = None
        return result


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


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is {timeout!r}, but must be a number of seconds.")
    if isinstance(timeout, int) and abs(timeout) > sys.float_info.max:
        raise ValueError(f"timeout is {timeout}, which is far past its limit.")
    return float(timeout)


class Exchange:
    """One rank's end of an exchange. Making it is collective, and every rank makes the same calls in the same order.

    `group` is a `torch.distributed` process group, one member of `local_group(n)`, or `None` for a single rank.
    `timeout` is the seconds that any one wait for a peer may take. With `invariant`, combine's bits depend neither
    on the number of ranks nor on the rest of the batch. `in_flight` calls of each kind may be pending. With
    `on_overflow="drop"`, slots past a dispatch's capacity count as unused. With `training`, autograd follows
    every call, even where this rank's own inputs need no gradient. `link` carries rows between GPUs that share no
    memory: by default what TOKENYARD_LINK names, or else NCCL. `placement` lists each rank's experts, and an expert
    on several ranks is replicated. Without `counters`, `stats()` has only zeros. The `excluded` ranks, as
    `recover()` gave them, take no part from the start.

    `status` is a tensor on the device, which becomes non-zero once kernels find something that `check()` would raise.
    """

    rank: int
    size: int
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    device: torch.device
    status: Tensor
    _sms: int | None
    _endpoint: Endpoint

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
        in_flight: int = 1,
        sms: int | None = None,
        invariant: bool = False,
        placement: Placement | None = None,
        on_overflow: Literal["raise", "drop"] = "raise",
        training: bool = False,
        link: Link | None = None,
        counters: bool = True,
        excluded: Iterable[int] = (),
    ) -> None:
        members = as_rank_group(group, usable_timeout(timeout))
        self.rank = members.rank
        self.size = members.size
        with checking_set_up(members, usable_timeout(timeout)):
            _bridge.require_choice("on_overflow", on_overflow, ("raise", "drop"))
            _bridge.require_choice("link", link, ("nccl", "nvshmem", None))
            self.num_experts = _bridge.integer("num_experts", num_experts)
            self.top_k = _bridge.integer("top_k", top_k)
            self.hidden = _bridge.integer("hidden", hidden)
            self.max_tokens = _bridge.integer("max_tokens", max_tokens)
            self.device = _resolve(device)
            self._sms = _bridge.optional_integer("sms", sms, 32)
            options = (
                _seconds(timeout),
                self._sms,
                bool(invariant),
                _bridge.integer("in_flight", in_flight),
                on_overflow == "drop",
                link == "nvshmem" if link else None,
                None if placement is None else as_lists(placement),
                bool(counters),
                bool(training),
                _bridge.integers("excluded", excluded),
            )
        native = _C.Exchange(
            members, self.num_experts, self.top_k, self.hidden, self.max_tokens, self.device.index, *options
        )
        with torch.inference_mode(False):
            self.status = torch.zeros((), dtype=torch.int32, device=self.device)
        native.set_status(_bridge.view("status", self.status[None]), self.status.detach())
        sizes = Sizes(0, self.size, 0, 0, self.top_k, self.max_tokens, 1)
        self._endpoint = Endpoint(sizes, training=bool(training))
        self._endpoint.connect(native, self.device, members, float(timeout))

    @property
    def local_experts(self) -> list[int]:
        """The global ids of this rank's experts, in the order of the groups."""
        return self._endpoint.native.local_experts

    @property
    def placement(self) -> list[list[int]]:
        """Each rank's `local_experts`. An excluded rank has none."""
        return self._endpoint.native.placement

    @property
    def excluded(self) -> list[int]:
        return self._endpoint.native.excluded

    @property
    def window_bytes(self) -> int:
        """The size of the memory that this rank shares with its peers, with what it holds for other hosts."""
        return self._endpoint.native.window_bytes

    @property
    def hosts(self) -> list[int]:
        """Each rank's host, numbered from 0, or -1 if it is excluded. A host's ranks share memory."""
        return self._endpoint.native.hosts

    @property
    def network_bytes(self) -> int:
        """What this rank has sent to other hosts so far, for itself and as their ranks' relay."""
        return self._endpoint.native.network_bytes

    @property
    def sms(self) -> int | None:
        """The most SMs, or CPU threads, for calls that name none."""
        return self._sms

    @sms.setter
    def sms(self, sms: int | None) -> None:
        sms = _bridge.optional_integer("sms", sms, 32)
        self._endpoint.native.set_sms(sms)
        self._sms = sms
        self._endpoint.sms = self._endpoint.native.default_sms

    def dispatch(
        self,
        x: Tensor | Quantized,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        route: Route | None = None,
        format: str | None = None,
        round_scale: bool = False,
        column_scales: bool = False,
        align: int = 1,
        max_tokens: int | None = None,
        capacity: int | None = None,
        group_stride: int | None = None,
        sms: int | None = None,
    ) -> Dispatched[Any]:
        """Sends each token to its experts' ranks, and returns one row for each slot that was routed here.

        Give `topk_ids`, or the `route` of an earlier dispatch. `format` quantises on the way, and the rows are then a
        `Quantized`, as they are if `x` is one. Each group starts at a multiple of `align`. `max_tokens` bounds this
        call's tokens on every rank. With `capacity`, the host never waits for the counts. `group_stride` puts
        group `g` at row `g × group_stride`, in place of `align` and `capacity`.
        """
        options = (format, round_scale, column_scales, align, max_tokens, capacity, sms, group_stride)
        return _calls.dispatch(self._endpoint, x, topk_ids, topk_weights, route, *options)()

    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None = None,
        format: str | None = None,
        out: Tensor | None = None,
        sms: int | None = None,
        bias: _calls.Bias = None,
    ) -> Tensor:
        """Sums each token's rows of `y`, times their `weights`, back on its own rank: `[tokens, hidden]`.

        `format`, `"fp8"` or `"logfmt"`, compresses the rows that travel. Each sum starts, in float32, from `bias`:
        a `[tokens, hidden]` tensor or a pair of them. `out` may be one of those.
        """
        return _calls.combine(self._endpoint, y, route, weights, format, out, sms, bias=bias)()

    def start_dispatch(
        self,
        x: Tensor | Quantized,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        route: Route | None = None,
        format: str | None = None,
        round_scale: bool = False,
        column_scales: bool = False,
        align: int = 1,
        max_tokens: int | None = None,
        capacity: int | None = None,
        group_stride: int | None = None,
        sms: int | None = None,
    ) -> Pending[Dispatched[Any]]:
        """The sending half of `dispatch`."""
        options = (format, round_scale, column_scales, align, max_tokens, capacity, sms, group_stride)
        return Pending(
            _calls.dispatch(self._endpoint, x, topk_ids, topk_weights, route, *options, split=True)
        )

    def start_combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None = None,
        format: str | None = None,
        out: Tensor | None = None,
        sms: int | None = None,
        bias: _calls.Bias = None,
    ) -> Pending[Tensor]:
        """The sending half of `combine`. It copies a bias, unless that is `out`, which `finish` then reads."""
        return Pending(
            _calls.combine(self._endpoint, y, route, weights, format, out, sms, bias=bias, split=True)
        )

    def describe_links(self) -> str:
        """Why the ranks are on these `hosts`, and what joins them, for people to read."""
        return self._endpoint.native.describe_links()

    def check(self) -> None:
        """Waits for this exchange's calls and for the current stream, and raises what the kernels found."""
        self._endpoint.native.check(_bridge.context(self.device, None))

    def stats(self, *, reset: bool = False) -> Stats:
        """What this rank has counted. It waits like `check()`, and works on a stopped exchange too."""
        return Stats(self.rank, *self._endpoint.native.stats(bool(reset), _bridge.context(self.device, None)))

    def exclude(self, ranks: Iterable[int]) -> None:
        """Goes on without `ranks`, and any that a peer names. All the other ranks call it.

        A lost expert's slots go to a replica, or else count as unused. Pending calls and routes are void. CUDA graphs
        stay valid if there is one host.
        """
        try:
            self._endpoint.native.exclude(
                _bridge.integers("ranks", ranks), _bridge.context(self.device, None)
            )
        finally:
            self._endpoint.catch_up()

    def recover(self, timeout: float | None = None) -> list[int]:
        """Goes on after any failure, and returns the ranks that are excluded. Every living rank calls it.

        One call does so for all of this rank's exchanges on the group. Ranks that come within `timeout`, by default
        the exchange's, are kept, whoever was blamed. The rest is as for `exclude`. Any thread may call it, and a
        repeat with no call in between returns at once.
        """
        seconds = None if timeout is None else _seconds(timeout)
        try:
            return self._endpoint.native.recover(seconds, _bridge.context(self.device, None))
        finally:
            for endpoint in self._endpoint.siblings():
                endpoint.catch_up()

    def rebalance(self, placement: Placement, weights: Any = None) -> Any:
        """Moves `weights` to `placement`, switches to it, and returns them. Every rank calls it, between steps.

        `weights` are tensors or `Quantized` that start with this rank's experts, in any lists, tuples or dicts. Other
        layers that have used the exchange, gradients and optimisers' state move with them. All change in place, or
        none does. Routes are void, and CUDA graphs stay valid if every rank keeps its number of experts. With no
        `weights` it only switches.
        """
        return Rebalance(self._endpoint, self.rank, self.hidden, weights).run(placement)

    def sum_replicas(self, gradients: Any) -> None:
        """Replaces each replica's `gradients`, in place, by their sum over its expert's replicas. Every rank calls it.

        They are tensors that start with this rank's experts, in any lists, tuples or dicts.
        """
        Mover(self._endpoint, self.rank, self.hidden, self.placement).sum_replicas(gradients)

    def close(self) -> None:
        """Frees the exchange once its queued calls have finished. It is not collective.

        It then raises an error that nobody has collected, or logs it while another exception is being handled.
        """
        self._endpoint.native.close(sys.exc_info()[1] is None)

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._endpoint.native.close(kind is None)
