"""The errors that kernels find. Bad arguments raise ValueError or TypeError instead, before anything is sent."""

from collections.abc import Iterable


class RoutingError(RuntimeError):
    """An id was `num_experts` or more. Its token came back as NaN, and the exchange still works."""


class CapacityError(RuntimeError):
    """More rows arrived than `capacity`. Their tokens came back as NaN, and the exchange still works.

    Args:
        message: str, the error's text.
        rows_needed: int, the capacity that would have been enough. It is also an attribute.
    """

    def __init__(self, message: str, rows_needed: int = 0) -> None:
        super().__init__(message)
        self.rows_needed = rows_needed


class MismatchError(RuntimeError):
    """Ranks made calls of another kind, type, format or route, and the exchange has stopped."""


class PeerTimeout(RuntimeError):
    """Peers missed the deadline, and the exchange has stopped.

    Args:
        message: str, the error's text.
        ranks: ints, the peers that were waited for. It is also an attribute, as a list.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
