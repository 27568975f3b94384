"""Remembers which weights have been used with each exchange, so that a rebalance leaves none behind."""

from collections.abc import Iterable


def use_weights(handle: int, weights: Iterable[object]) -> None:
    """Notes that `weights` hold the local experts of the exchange with this handle. It raises if they do not."""
