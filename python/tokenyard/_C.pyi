from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from torch import Tensor

_Result = TypeVar("_Result", covariant=True)
_Capsule: TypeAlias = Any
_Context: TypeAlias = tuple[int, int | None, Callable[[list[int], int], tuple[Tensor, int]]]
_Groups: TypeAlias = tuple[_Capsule, _Capsule, int]
_Values: TypeAlias = tuple[int, _Capsule, _Capsule | None, _Capsule | None, _Capsule | None, str | None]
_Experts: TypeAlias = tuple[
    _Values,
    _Values | None,
    _Values,
    _Capsule | None,
    _Capsule | None,
    tuple[int, float, float, float, int],
    Callable[[Tensor], tuple[Tensor, _Capsule]] | None,
]
_DispatchOptions: TypeAlias = tuple[int, int | None, int | None, int, bool, bool, int | None]
_Route: TypeAlias = tuple[_Capsule, int, int, int, int | None]
_Dispatched: TypeAlias = tuple[tuple[Tensor, Tensor | None, Tensor | None], Tensor | None, Tensor | None]
_Wanted: TypeAlias = tuple[bool, ...]
_Kept: TypeAlias = tuple[_Values | None, _Capsule | None]
_Gradients: TypeAlias = tuple[Tensor | None, ...]

class _Store(Protocol):
    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def limit_waits(self, seconds: float) -> None: ...

class RankGroup:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, rank: int, size: int, store: _Store, link: object = None) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def identity(self) -> int: ...
    def store_set(self, key: str, value: bytes, /) -> None: ...
    def store_get(self, key: str, /) -> bytes | None: ...

class Vote:
    any: bool
    def __init__(self, own: bool, /) -> None: ...

class PlanLayout:
    words: int
    rows_needed: int
    remote_tokens: int
    received: int
    groups: int
    sources: int
    indices: int
    stride: int
    rows: int
    def __init__(
        self, ranks: int, local_experts: int, top_k: int, max_tokens: int, relayed: bool, tokens: int, /
    ) -> None: ...

class PendingDispatch:
    def finish(self, context: _Context, /) -> _Dispatched: ...
    def reserve(self, context: _Context, /) -> _Dispatched: ...

class PendingCombine:
    def finish(self, context: _Context, /) -> Tensor: ...
    def reserve(self, context: _Context, /) -> Tensor: ...

class _Dispatch(Protocol[_Result]):
    def __call__(
        self,
        x: _Values,
        routing: _Capsule | _Route,
        weights: _Capsule | None,
        options: _DispatchOptions,
        vote: Vote | None,
        context: _Context,
        layout: dict[str, _Capsule | bool] | None,
        /,
    ) -> _Result: ...

class _Combine(Protocol[_Result]):
    def __call__(
        self,
        y: _Capsule,
        route: _Route,
        weights: _Capsule | None,
        out: _Capsule | None,
        format: int,
        biases: list[_Capsule],
        vote: Vote | None,
        context: _Context,
        slots: tuple[_Capsule, _Capsule | None] | None,
        /,
    ) -> _Result: ...

class AnyExchange:
    default_sms: int | None
    dispatch: _Dispatch[_Dispatched]
    combine: _Combine[Tensor]
    def dispatch_backward(
        self, rows: _Capsule, weights: _Capsule | None, route: _Route, context: _Context, /
    ) -> tuple[Tensor, Tensor]: ...
    def combine_backward(
        self,
        grad: _Capsule,
        route: _Route,
        weights: _Capsule | None,
        y: _Capsule | None,
        context: _Context,
        /,
    ) -> tuple[Tensor, Tensor | None]: ...

class Exchange(AnyExchange):
    local_experts: list[int]
    window_bytes: int
    placement: list[list[int]]
    excluded: list[int]
    hosts: list[int]
    network_bytes: int
    setup: int
    epoch: int
    neighbours: int
    start_dispatch: _Dispatch[PendingDispatch]
    start_combine: _Combine[PendingCombine]
    def __init__(
        self,
        group: RankGroup,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        gpu: int | None,
        timeout: float,
        sms: int | None,
        invariant: bool,
        in_flight: int,
        drop: bool,
        nvshmem: bool | None,
        placement: list[list[int]] | None,
        counters: bool,
        training: bool,
        excluded: list[int],
        allow_mnnvl: bool,
        /,
    ) -> None: ...
    def combine_with_values(
        self, y: _Capsule, values: _Capsule, route: _Route, biases: list[_Capsule], context: _Context, /
    ) -> tuple[Tensor, Tensor]: ...
    def check(self, context: _Context, /) -> None: ...
    def set_status(self, status: _Capsule, owner: Tensor, /) -> None: ...
    def stats(
        self, reset: bool, context: _Context, /
    ) -> tuple[list[int], list[int], list[int], list[float]]: ...
    def exclude(self, ranks: list[int], context: _Context, /) -> None: ...
    def recover(self, timeout: float | None, context: _Context, /) -> list[int]: ...
    def rebalance(
        self,
        placement: list[list[int]],
        prepare: Callable[[], str],
        move: Callable[[], None],
        context: _Context,
        /,
    ) -> None: ...
    def send_to_ranks(self, x: _Capsule, ranks: _Capsule, capacity: int, context: _Context, /) -> Tensor: ...
    def describe_links(self) -> str: ...
    def close(self, throws: bool, /) -> None: ...
    def release(self) -> None: ...
    def set_sms(self, sms: int | None, /) -> None: ...

class GraphLauncher:
    def __init__(self, gpu: int, stream: int, /) -> None: ...
    @property
    def empty(self) -> bool: ...
    def run(self, launch: Callable[[], object], stream: int, /) -> object: ...

class GemmCall:
    def __init__(
        self,
        rows: _Values,
        w: _Values,
        groups: _Groups,
        bias: _Capsule | None,
        format: int,
        out: _Capsule | None,
        weights: _Capsule | None,
        /,
    ) -> None: ...
    def forward(self, context: _Context, /) -> Tensor: ...
    def backward(self, grad: _Capsule, wanted: _Wanted, context: _Context, /) -> _Gradients: ...

class ExpertsCall:
    def __init__(
        self,
        rows: _Values,
        experts: _Experts,
        groups: _Groups,
        weights: _Capsule | None,
        format: int,
        out: _Capsule | None,
        preactivation: _Capsule | None,
        /,
    ) -> None: ...
    def check(self, context: _Context, /) -> None: ...
    def forward(self, context: _Context, /) -> Tensor: ...
    def forward_along(self, route: _Route, context: _Context, /) -> Tensor: ...
    def backward(self, grad: _Capsule, wanted: _Wanted, context: _Context, /) -> _Gradients: ...

class MoeCall:
    def __init__(
        self,
        x: _Capsule,
        experts: _Experts,
        exchange: Exchange | None,
        max_tokens: int | None,
        capacity: int | None,
        format: int,
        out: _Capsule | None,
        bias: _Capsule | None,
        shared: _Experts | None,
        invariant: bool,
        /,
    ) -> None: ...
    def check(self, ids: _Capsule, /) -> None: ...
    def forward(self, ids: _Capsule, weights: _Capsule, context: _Context, /) -> Tensor: ...
    def backward(
        self,
        grad: _Capsule,
        exchange: AnyExchange,
        route: _Route,
        top_k: int,
        weights: _Capsule,
        preactivation: _Capsule | None,
        wanted: _Wanted,
        gate_up: _Kept,
        up: _Kept,
        down: _Kept,
        context: _Context,
        /,
    ) -> _Gradients: ...

def quantize_for_training(w: _Capsule, context: _Context, /) -> tuple[tuple[Tensor, Tensor, None], ...]: ...
def local_route(
    x: _Capsule, topk_ids: _Capsule, topk_weights: _Capsule, num_experts: int, context: _Context, /
) -> tuple[Tensor, Tensor]: ...
def all_gather(
    group: RankGroup, timeout: float, step: Callable[[], str], excluded: list[int], /
) -> list[str]: ...
def refuse_set_up(group: RankGroup, timeout: float, refuse: Callable[[], None], /) -> None: ...
def local_group(size: int, /) -> list[RankGroup]: ...
def local_hosts(hosts: list[str], /) -> list[RankGroup]: ...
def destinations(
    topk_ids: _Capsule, num_experts: int, ranks: int, context: _Context, /
) -> tuple[Tensor, Tensor, Tensor]: ...
def local_exchange(
    num_experts: int, top_k: int, hidden: int, tokens: int, gpu: int | None, /
) -> AnyExchange: ...
def grouped_gemm_wgrad(
    grad: _Capsule,
    rows: _Values,
    groups: _Groups,
    out: _Capsule | None,
    accumulate: bool,
    format: int,
    context: _Context,
    /,
) -> Tensor: ...
def check() -> None: ...
def clear_unused_rows(rows: _Capsule, groups: _Groups, context: _Context, /) -> None: ...
def grouped_gemm_by_layout(
    rows: _Values,
    w: _Values,
    layout: tuple[int, _Capsule | None, int, bool, int],
    out: _Capsule,
    context: _Context,
    /,
) -> None: ...
def list_groups(
    values: _Capsule, block: int | None, capacity: int, context: _Context, /
) -> tuple[Tensor, Tensor]: ...
def route(
    logits: _Capsule,
    top_k: int,
    options: tuple[int, _Capsule | None, int | None, int | None, int, bool, float],
    context: _Context,
    /,
) -> tuple[Tensor, Tensor]: ...
def default_experts(num_experts: int, rank: int, size: int, /) -> tuple[int, int]: ...
def balance(loads: list[float], ranks: int, spare: int, hosts: list[int], /) -> list[list[int]]: ...
def repack(stack: _Values, row_format: int, where: _Context, /) -> tuple[Tensor, str] | None: ...
def unpack(repacked: _Values, where: _Context, /) -> tuple[Tensor, Tensor, Tensor | None]: ...
def check_layout(layout: str, bytes: int, /) -> None: ...
def describe_kernels(gpu: int | None, /) -> str: ...
def why_unsupported(gpu: int, /) -> str | None: ...
def quantize(
    x: _Capsule,
    format: int,
    round_scale: bool,
    outer_scale: _Capsule | None,
    matrix_rows: int,
    zero_points: bool,
    context: _Context,
    /,
) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor | None]: ...

class Explainer:
    def __init__(self, device: int | str, sms: int | None, log: bool, /) -> None: ...
    @property
    def capability(self) -> int: ...
    @property
    def sms(self) -> int: ...
    def grouped_gemm(
        self, rows: Any, w: Any, groups: Any, bias: Any, format: int, out: Any, /
    ) -> list[Any]: ...
    def grouped_gemm_wgrad(
        self, grad: Any, rows: Any, groups: Any, out: Any, accumulate: bool, format: int, /
    ) -> list[Any]: ...
    def experts(
        self, rows: Any, experts: Any, groups: Any, weights: Any, format: int, out: Any, /
    ) -> list[Any]: ...
    def moe(
        self,
        x: Any,
        topk_ids: Any,
        topk_weights: Any,
        experts: Any,
        shared: Any,
        exchange_slots: int | None,
        capacity: int | None,
        format: int,
        saves_for_backward: bool,
        invariant: bool,
        recompute: bool,
        /,
    ) -> list[Any]: ...

def preactivation_is_free(
    gpu: int, first: Sequence[tuple[Sequence[int], Sequence[int], Any]], gated: bool, interleaved: bool, /
) -> bool: ...
