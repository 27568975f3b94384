"""Dispatch sends tokens to the ranks that own their experts. Combine brings the weighted results back."""

import numbers
import sys
from collections.abc import Iterable
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._autocast import for_exchange
from tokenyard._formats import checked_format
from tokenyard._ops.autograd import tracked
from tokenyard._ops.combine import Combine
from tokenyard._ops.dispatch import Dispatch, DispatchOptions, Received
from tokenyard._ops.endpoint import Endpoint
from tokenyard._ops.halves import SecondHalf
from tokenyard._ops.plan import Sizes
from tokenyard._rebalance.rebalance import Rebalance
from tokenyard._rebalance.transfers import Mover
from tokenyard._transforms import traced
from tokenyard.group import AnyGroup, as_rank_group, checking_set_up, usable_timeout
from tokenyard.placement import Placement, as_lists
from tokenyard.quantized import Quantized, from_operand, to_operand
from tokenyard.route import Dispatched, Route, plan_of
from tokenyard.stats import Stats

Link: TypeAlias = Literal["nccl", "nvshmem"]
Bias: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None

_Result = TypeVar("_Result")


class Pending(Generic[_Result]):
    """A call whose sending half is done. It holds no SM, and its inputs are free in stream order.

    Only the `start_*` calls make one, from their `second_half`.
    """

    def __init__(self, second_half: SecondHalf[_Result]) -> None:
        self._second_half: SecondHalf[_Result] | None = second_half

    def _unfinished(self) -> SecondHalf[_Result]:
        if self._second_half is None:
            raise ValueError("This call has already finished.")
        return self._second_half

    def reserve(self) -> _Result:
        """Allocates the whole call's results now. They hold anything until `finish`, which returns the same memory."""
        return self._unfinished()(True)

    def finish(self) -> _Result:
        """Does the receiving half on the current stream, and returns the whole call's results.

        Call it once, in any order and from any thread.
        """
        result = self._unfinished()(False)
        self._second_half = None
        return result


def _dispatch_call(
    endpoint: Endpoint,
    x: Tensor | Quantized,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    route: Route | None,
    options: DispatchOptions,
    sms: int | None,
) -> Dispatch:
    if route is None and topk_ids is None:
        raise TypeError("topk_ids is None, but dispatch needs it or a route.")
    if route is not None and topk_ids is not None:
        raise ValueError("route fixes topk_ids, so give only one of them.")
    x, topk_weights = for_exchange(x, topk_weights)
    operand, plan = to_operand(x, as_rows=True), None if route is None else plan_of(route, endpoint.sizes)
    checked_format(options.format)
    if route is None and options.group_stride is None and options.capacity is None and traced():
        # A graph cannot wait for the counts.
        options = options._replace(capacity=endpoint.sizes.worst_case(options.max_tokens, options.align))
    arguments = endpoint.arguments("dispatch", tracked(operand.differentiable, topk_weights))
    return Dispatch(operand, topk_ids, topk_weights, plan, options, arguments, sms)


def _dispatched(got: Received, route: Route | None, sizes: Sizes) -> Dispatched[Any]:
    route = Route(got.plan, sizes) if route is None else route
    if got.anchor is not None:
        route._anchor = got.anchor
    return Dispatched(from_operand(got.rows), got.weights, route)


def _combine_call(
    endpoint: Endpoint,
    y: Tensor,
    route: Route,
    weights: Tensor | None,
    format: str | None,
    out: Tensor | None,
    sms: int | None,
    bias: Bias,
) -> Combine:
    y, weights = for_exchange(y, weights, out)
    plan, format, biases = plan_of(route, endpoint.sizes), checked_format(format), []
    if bias is not None:
        pair = bias if isinstance(bias, tuple | list) else (bias, None)
        if len(pair) != 2:
            raise ValueError(f"bias has {len(pair)} items, but must be a tensor or a pair of them.")
        biases = [for_exchange(one, None, out)[0] for one in pair]
    arguments = endpoint.arguments("combine", tracked(y, weights, route._anchor), route._anchor)
    return Combine(y, plan, weights, format, out, arguments, sms, *biases)


def _resolve(device: torch.device | str | int) -> torch.device:
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device is {device!r}, but must be 'cpu' or a CUDA device.") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device is {device!r}, but must be 'cpu' or a CUDA device.")
    if resolved.index is None:
        resolved = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    if problem := _C.why_unsupported(resolved.index):
        raise ValueError(f"The device is {resolved}, but {problem}.")
    return resolved


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is {timeout!r}, but must be a number of seconds.")
    if isinstance(timeout, int) and abs(timeout) > sys.float_info.max:
        raise ValueError(f"timeout is {timeout}, which is far past its limit.")
    return float(timeout)


class Exchange:
    """One rank's end of an exchange. Making it is collective, and every rank makes the same calls in the same order.

    Args:
        group: A `torch.distributed` process group, one member of `local_group(n)`, or None for a single rank.
        num_experts, top_k, hidden: The layer's experts over all ranks, a token's slots, and its values.
        max_tokens: The most tokens that one rank brings to one call.
        device: `"cpu"` or a CUDA device.
        timeout: The seconds that any one wait for a peer may take.
        in_flight: How many calls of each kind may be pending.
        sms: The most SMs, or CPU threads, for calls that name none.
        invariant: If set, combine's bits depend neither on the number of ranks nor on the rest of the batch.
        placement: A list of expert ids for each rank. An expert on several ranks is replicated.
        on_overflow: `"raise"`, or `"drop"` to count the slots past a dispatch's capacity as unused.
        training: If set, autograd follows every call, even where this rank's own inputs need no gradient.
        link: `"nccl"` or `"nvshmem"`, between GPUs that share no memory. By default TOKENYARD_LINK's, or NCCL.
        counters: Without them, `stats()` has only zeros.
        excluded: Ranks that take no part from the start, as `recover()` gave them.
        allow_mnnvl: Whether the machines of one NVLink domain may map each other's memory, and so be one host.

    Attributes:
        status: An int32 scalar on the device. It is non-zero once there is a device error for `check()` to raise.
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
        allow_mnnvl: bool = True,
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
                bool(allow_mnnvl),
            )
            # Once set-up ends, a thread that shares this GPU may be waiting there for this rank. The first launch
            # of one of PyTorch's kernels would then wait for that thread.
            with torch.inference_mode(False):
                self.status = torch.zeros((), dtype=torch.int32, device=self.device)
            sizes = Sizes(0, self.size, 0, 0, self.top_k, self.max_tokens, 1, bool(invariant))
            self._endpoint = Endpoint(sizes, training=bool(training))
            self._endpoint.make_tensors(self.device)
        native = _C.Exchange(
            members, self.num_experts, self.top_k, self.hidden, self.max_tokens, self.device.index, *options
        )
        native.set_status(_bridge.view("status", self.status[None]), self.status.detach())
        self._endpoint.connect(native, members, float(timeout))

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
        """The ranks that take no part."""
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

        Args:
            x: `[tokens, hidden]` bfloat16 or float16, float32 on the CPU, or `Quantized`.
            topk_ids: `[tokens, top_k]` int32 or int64. A negative id is an unused slot.
            topk_weights: `[tokens, top_k]`, float32 or of the type of `x`.
            route: That of an earlier dispatch, in place of `topk_ids`.
            format, round_scale: They quantise `x` on the way, as for `quantize`.
            column_scales: Whether each block's scales are contiguous down the rows.
            align: Each group starts at a multiple of this many rows.
            max_tokens: A bound on this call's tokens, on every rank.
            capacity: The rows to allocate. With it, the host never waits for the counts.
            group_stride: Group `g` starts at row `g × group_stride`, in place of `align` and `capacity`.
            sms: The most SMs, or CPU threads, to use.

        Returns:
            `[capacity, hidden]` rows, which are `Quantized` with `format` or if `x` is, their weights and the route.
        """
        options = DispatchOptions(
            align, max_tokens, capacity, format, bool(round_scale), bool(column_scales), group_stride
        )
        call = _dispatch_call(self._endpoint, x, topk_ids, topk_weights, route, options, sms)
        return _dispatched(call.received(call.apply()), route, call.exchange.sizes)

    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None = None,
        format: str | None = None,
        out: Tensor | None = None,
        sms: int | None = None,
        bias: Bias = None,
    ) -> Tensor:
        """Sums each token's rows, back on its own rank.

        Args:
            y: `[capacity, hidden]` bfloat16 or float16, or float32 on the CPU.
            route: That of the dispatch which gave the rows.
            weights: `[capacity]` float32, a factor for each row. Without them the sum is plain.
            format: `"fp8"` or `"logfmt"` compresses the rows that travel.
            out: `[tokens, hidden]`, of the type of `y`. It may be a bias.
            sms: The most SMs, or CPU threads, to use.
            bias: A `[tokens, hidden]` tensor of the type of `y`, or a pair of them. Each float32 sum starts from it.

        Returns:
            `out`, or `[tokens, hidden]` of the type of `y`.
        """
        result: Tensor = _combine_call(self._endpoint, y, route, weights, format, out, sms, bias).apply()[0]
        return result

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
        """The sending half of `dispatch`, whose results the pending call's `finish` returns.

        Args:
            x, topk_ids, topk_weights, route, format, round_scale, column_scales, align, max_tokens, capacity,
                group_stride, sms: As for `dispatch`.
        """
        options = DispatchOptions(
            align, max_tokens, capacity, format, bool(round_scale), bool(column_scales), group_stride
        )
        call = _dispatch_call(self._endpoint, x, topk_ids, topk_weights, route, options, sms)
        second_half, sizes = call.start(), call.exchange.sizes
        return Pending(lambda reserving: _dispatched(second_half(reserving), route, sizes))

    def start_combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None = None,
        format: str | None = None,
        out: Tensor | None = None,
        sms: int | None = None,
        bias: Bias = None,
    ) -> Pending[Tensor]:
        """The sending half of `combine`, whose result the pending call's `finish` returns.

        Args:
            y, route, weights, format, out, sms: As for `combine`.
            bias: Likewise. It is copied, unless it is `out`, which `finish` then reads.
        """
        return Pending(_combine_call(self._endpoint, y, route, weights, format, out, sms, bias).start())

    def describe_links(self) -> str:
        """Why the ranks are on these `hosts`, and what joins them, for people to read."""
        return self._endpoint.native.describe_links()

    def check(self) -> None:
        """Waits for this exchange's calls and for the current stream, and raises any device error."""
        self._endpoint.native.check(_bridge.context(self.device, None))

    def stats(self, *, reset: bool = False) -> Stats:
        """What this rank has counted. With `reset`, the counts then start again.

        It waits like `check()`, and works on a stopped exchange too.
        """
        return Stats(self.rank, *self._endpoint.native.stats(bool(reset), _bridge.context(self.device, None)))

    def exclude(self, ranks: Iterable[int]) -> None:
        """Goes on without `ranks`, a list of integers, and any that a peer names. All the other ranks call it.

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

        One call does so for all of this rank's exchanges on the group. Ranks that come within `timeout` seconds, by
        default the exchange's, are kept, whoever was blamed. The rest is as for `exclude`. Any thread may call it,
        and a repeat with no call in between returns at once.
        """
        seconds = None if timeout is None else _seconds(timeout)
        try:
            return self._endpoint.native.recover(seconds, _bridge.context(self.device, None))
        finally:
            for endpoint in self._endpoint.siblings():
                endpoint.catch_up()

    def rebalance(self, placement: Placement, weights: Any = None) -> Any:
        """Moves `weights` to `placement`, switches to it, and returns them. Every rank calls it, between steps.

        Other layers that have used the exchange, gradients and optimisers' state move too. All change in place, or
        none does. Routes are void, and CUDA graphs stay valid if every rank keeps its number of experts.

        Args:
            placement: A list of expert ids for each rank.
            weights: `[local experts, ...]` tensors or `Quantized`, in any lists, tuples or dicts. With none, it only
                switches.
        """
        return Rebalance(self._endpoint, self.rank, self.hidden, weights).run(placement)

    def sum_replicas(self, gradients: Any) -> None:
        """Replaces each replica's `gradients`, in place, by their sum over its expert's replicas. Every rank calls it.

        They are `[local experts, ...]` tensors of floats, in any lists, tuples or dicts.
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
