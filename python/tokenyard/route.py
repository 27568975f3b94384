"""What a dispatch returns."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from tokenyard import _pytrees
from tokenyard._groups import Groups
from tokenyard._ops.plan import REMOTE_TOKENS, ROWS_NEEDED, Plan, Sizes
from tokenyard.quantized import Quantized

_Rows = TypeVar("_Rows", bound=Tensor | Quantized, covariant=True)


class Route:
    """Where one dispatch put each slot. It stays valid through any number of later calls, on any stream.

    Only a dispatch makes one, from its `plan` and the exchange's `sizes`.
    """

    def __init__(self, plan: Plan, sizes: Sizes) -> None:
        self._plan = plan
        self._sizes = sizes
        # Of the latest dispatch along it that autograd followed. See _ops/endpoint.py.
        self._anchor: Tensor | None = None

    @property
    def groups(self) -> Groups:
        """The rows of each local expert."""
        return self._sizes.groups_in(self._plan)

    @property
    def rows_needed(self) -> Tensor:
        """An int32 scalar on the device: the least capacity that holds every row."""
        return self._plan.words[ROWS_NEEDED]

    @property
    def remote_tokens(self) -> Tensor:
        """An int32 scalar on the device: how many tokens this rank read from other ranks."""
        return self._plan.words[REMOTE_TOKENS]


def plan_of(route: Route, exchange: Sizes) -> Plan:
    """It raises unless `route` is one of that exchange's."""
    if not isinstance(route, Route):
        raise TypeError(f"route is a {type(route).__name__}, but must be the route of a dispatch.")
    if route._sizes.handle != exchange.handle:
        raise ValueError(
            "route comes from another Exchange, or from before exclude() or rebalance(), "
            "but must be one of this one's present routes."
        )
    return route._plan


@dataclass(frozen=True, eq=False)
class Dispatched(Generic[_Rows]):
    """The results of a dispatch.

    Attributes:
        rows: `[capacity, hidden]`, a tensor or a `Quantized`, by expert, then source rank, token and slot.
        weights: `[capacity]` float32, each row's top-k weight, or None if none were given.
        route: What `combine` takes. Its `groups` say which rows are whose.
    """

    rows: _Rows
    weights: Tensor | None
    route: Route


_pytrees.register(Route, ("_plan", "_anchor"), ("_sizes",))
_pytrees.register(Dispatched, ("rows", "weights", "route"))
