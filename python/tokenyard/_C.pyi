from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, overload

from torch import Tensor

_Capsule: TypeAlias = Any
_Context: TypeAlias = tuple[int, int | None, Callable[[list[int], int], tuple[Tensor, int]]]
_Groups: TypeAlias = tuple[_Capsule, _Capsule, int]
_Values: TypeAlias = tuple[int, _Capsule, _Capsule | None, _Capsule | None]
_Experts: TypeAlias = tuple[
    _Values,
    _Values | None,
    _Values,
    _Capsule | None,
    _Capsule | None,
    tuple[int, float, float, float, bool],
    Callable[[Tensor], tuple[Tensor, _Capsule]] | None,
]
_DispatchOptions: TypeAlias = tuple[int, int | None, int | None, int, bool, bool]
_Dispatched: TypeAlias = tuple[tuple[Tensor, Tensor | None, Tensor | None], Tensor | None, Route]

class _Store(Protocol):
    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...

class RankGroup:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, rank: int, size: int, store: _Store, /) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

class Route:
    plan: Tensor
    starts: Tensor
    counts: Tensor
    expected_rows: int
    rows_needed: Tensor
    remote_tokens: Tensor

class PendingDispatch:
    def finish(self, context: _Context, /) -> _Dispatched: ...

class PendingCombine:
    def finish(self, context: _Context, /) -> Tensor: ...

class Exchange:
    local_experts: list[int]
    window_bytes: int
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
        /,
    ) -> None: ...
    def dispatch(
        self,
        x: _Values,
        routing: _Capsule | Route,
        weights: _Capsule | None,
        options: _DispatchOptions,
        context: _Context,
        /,
    ) -> _Dispatched: ...
    def start_dispatch(
        self,
        x: _Values,
        routing: _Capsule | Route,
        weights: _Capsule | None,
        options: _DispatchOptions,
        context: _Context,
        /,
    ) -> PendingDispatch: ...
    def combine(
        self,
        y: _Capsule,
        route: Route,
        weights: _Capsule | None,
        out: _Capsule | None,
        format: int,
        context: _Context,
        /,
    ) -> Tensor: ...
    def start_combine(
        self,
        y: _Capsule,
        route: Route,
        weights: _Capsule | None,
        out: _Capsule | None,
        format: int,
        context: _Context,
        /,
    ) -> PendingCombine: ...
    def check(self, context: _Context, /) -> None: ...
    def close(self) -> None: ...
    def set_sms(self, sms: int | None, /) -> None: ...

def local_group(size: int, /) -> list[RankGroup]: ...
def grouped_gemm(
    rows: _Values,
    w: _Values,
    groups: _Groups,
    bias: _Capsule | None,
    out: _Capsule | None,
    context: _Context,
    /,
) -> Tensor: ...
def experts(
    rows: _Values,
    experts: _Experts,
    groups: _Groups,
    weights: _Capsule | None,
    format: int,
    out: _Capsule | None,
    context: _Context,
    /,
) -> Tensor: ...
def moe(
    x: _Capsule,
    ids: _Capsule,
    weights: _Capsule,
    experts: _Experts,
    exchange: Exchange | None,
    max_tokens: int | None,
    capacity: int | None,
    format: int,
    out: _Capsule | None,
    context: _Context,
    /,
) -> Tensor: ...
def default_experts(num_experts: int, rank: int, size: int, /) -> tuple[int, int]: ...
def why_unsupported(gpu: int, /) -> str | None: ...
def quantize(
    x: _Capsule,
    format: int,
    round_scale: bool,
    outer_scale: _Capsule | None,
    matrix_rows: int,
    context: _Context,
    /,
) -> tuple[Tensor, Tensor, Tensor | None]: ...
