"""What a dispatch returns."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from tokenyard import _pytrees
from tokenyard._ops.endpoint import REMOTE_TOKENS, ROWS_NEEDED, Sizes
from tokenyard.gemm import DispatchedGroups, Groups
from tokenyard.quantized import Quantized

_Rows = TypeVar("_Rows", bound=Tensor | Quantized, covariant=True)


class Route:
    """Where one dispatch put each slot. It stays valid through any number of later calls, on any stream."""

    def __init__(self, plan: Tensor, exchange: tuple[int, ...], numbers: tuple[int, int, int]) -> None:
        self._plan = plan
        self._exchange = exchange
        self._numbers = numbers
        # Of the latest dispatch along it that autograd followed. See _ops/endpoint.py.
        self._anchor: Tensor | None = None

    @property
    def groups(self) -> Groups:
        """The rows of each local expert."""
        return DispatchedGroups(
            *Sizes(*self._exchange).groups_in(self._plan), self._numbers[2], self._exchange[0]
        )

    @property
    def rows_needed(self) -> Tensor:
        """On the device: the least capacity that holds every row."""
        return self._plan[ROWS_NEEDED]

    @property
    def remote_tokens(self) -> Tensor:
        """On the device: how many tokens this rank read from other ranks."""
        return self._plan[REMOTE_TOKENS]


@dataclass(frozen=True, eq=False)
class Dispatched(Generic[_Rows]):
    """`rows` is `[capacity, hidden]`, by expert, then source rank, token and slot. `weights` is each row's."""

    rows: _Rows
    weights: Tensor | None
    route: Route


_pytrees.register(Route, ("_plan", "_anchor"), ("_exchange", "_numbers"))
_pytrees.register(Dispatched, ("rows", "weights", "route"))
