"""The errors that the caller has no Exchange to ask for."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from tokenyard import _C
from tokenyard.exchange import Exchange

_MOST_ERRORS = 32


class ExchangeOwner(Protocol):
    """It has exchanges that its own caller cannot reach."""

    def all(self) -> Iterable[Exchange]:
        """Those that are open."""


class _OfThread(threading.local):
    """Another thread may be another rank, whose exchange is waiting for this one."""

    def __init__(self) -> None:
        self.owners: weakref.WeakSet[ExchangeOwner] = weakref.WeakSet()


_this_thread = _OfThread()


def include_in_check(owner: ExchangeOwner) -> None:
    """From now on, `tokenyard.check` on this thread covers the exchanges of `owner`. It is not kept alive."""
    _this_thread.owners.add(owner)


def check() -> None:
    """Waits for the current stream of each GPU in use, and raises what no `Exchange.check` of yours would.

    That is a bad id in a call with no exchange, bad groups, or an error in a `deep_ep` buffer that this thread set up.
    If there are several, the others are the first one's `__context__`.
    """
    if torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            raise ValueError("check() waits for the GPU, so a graph cannot capture it.")
        for index in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
                torch.cuda.current_stream(index).synchronize()
    exchanges = [exchange for owner in _this_thread.owners for exchange in owner.all()]
    errors = [error for exchange in exchanges if (error := _error_of(exchange.check)) is not None]
    while len(errors) < _MOST_ERRORS and (error := _error_of(_C.check)) is not None:
        errors.append(error)
    for error, following in itertools.pairwise(errors):
        error.__context__ = following
    if errors:
        raise errors[0]


def _error_of(call: Callable[[], None]) -> Exception | None:
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return error
    return None
