"""Which rows belong to which expert."""

from dataclasses import dataclass

from torch import Tensor

from tokenyard import _pytrees


@dataclass(frozen=True, eq=False)
class Groups:
    """Group `g` has rows `starts[g] : starts[g] + counts[g]`.

    Args:
        starts, counts: `[groups]` int32, on the rows' device.
        expected_rows: The rows in a typical group. It is a hint for choosing tiles. A hint of 1 allows a kernel
            whose last bits depend on the other rows, and no other changes any bits.
    """

    starts: Tensor
    counts: Tensor
    expected_rows: int | None = None


@dataclass(frozen=True, eq=False)
class DispatchedGroups(Groups):
    """A route's. The exchange never reads the rows outside them, so autograd need not have zeros there."""

    handle: int = 0  # Of that exchange.


_pytrees.register(Groups, ("starts", "counts"), ("expected_rows",))
_pytrees.register(DispatchedGroups, ("starts", "counts"), ("expected_rows", "handle"))
