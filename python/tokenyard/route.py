"""What a dispatch returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from torch import Tensor

from tokenyard import _C
from tokenyard.gemm import Groups
from tokenyard.quantized import Quantized

_Rows = TypeVar("_Rows", bound=Tensor | Quantized, covariant=True)


class Route:
    """Where one dispatch put each slot. It stays valid through any number of later calls, on any stream."""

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
class Dispatched(Generic[_Rows]):
    """`rows` is `[capacity, hidden]`, by expert, then source rank, token and slot. `weights` is each row's."""

    rows: _Rows
    weights: Tensor | None
    route: Route
