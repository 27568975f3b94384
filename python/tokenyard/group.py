"""Groups of ranks. Set-up goes through a key-value store, so it works on any back end and can name who is missing."""

import contextlib
import functools
import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import TypeAlias, TypeVar

import torch.distributed as dist

from tokenyard import _C, _bridge
from tokenyard._link import GroupLink
from tokenyard._threads import Worker
from tokenyard.errors import PeerTimeout

RankGroup = _C.RankGroup
AnyGroup: TypeAlias = dist.ProcessGroup | RankGroup | None

DEFAULT_TIMEOUT = 60.0

_T = TypeVar("_T")


def local_group(n: int, *, hosts: Sequence[object] | None = None) -> list[RankGroup]:
    """Makes a group of ranks that are threads of this process.

    Args:
        n: int, the number of ranks.
        hosts: `n` host names, one for each rank. The ranks then behave as if they were on those hosts, which is for
            trying out an exchange that crosses hosts.

    Returns:
        A list of `n` `RankGroup`s. Each thread gives its own to `Exchange`.
    """
    if hosts is None:
        return _C.local_group(_bridge.integer("n", n, 32))
    if len(hosts) != n:
        raise ValueError(f"hosts has {len(hosts)} names, but must have one for each of the {n} ranks.")
    return _C.local_hosts([repr(host) for host in hosts])


class _GroupStore:
    """A process group's store, with a deadline on the store itself, which rank 0 usually serves."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self._store = group.get_group_store()
        self._server = [rank for rank, world in enumerate(dist.get_process_group_ranks(group)) if world == 0]
        self._timeout = min(max(timeout, 1.0), threading.TIMEOUT_MAX)
        self._worker = Worker()

    def set(self, key: str, value: bytes) -> None:
        self._ask(lambda: self._store.set(key, value))  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return self._ask(lambda: self._store.get(key) if self._store.check([key]) else None)

    def limit_waits(self, seconds: float) -> None:
        self._timeout = min(seconds, threading.TIMEOUT_MAX)

    def _ask(self, request: Callable[[], _T]) -> _T:
        try:
            return self._worker.run(request, self._timeout)
        except (futures.TimeoutError, dist.DistError) as error:
            message = (
                "The process group's store did not answer, and ranks can neither set up nor recover without it. "
                "Check that whoever serves it is alive: with tcp:// or env://, global rank 0. To outlive that "
                "rank, use a FileStore, or a TCPStore that another process serves."
            )
            raise PeerTimeout(message, self._server) from error


def as_rank_group(group: AnyGroup, timeout: float) -> RankGroup:
    if group is None:
        return RankGroup()
    if isinstance(group, RankGroup):
        return group
    if isinstance(group, dist.ProcessGroup):
        return RankGroup(group.rank(), group.size(), _GroupStore(group, timeout), GroupLink(group))
    raise TypeError(
        f"group is {group!r}, but must be a torch.distributed process group that this rank is in, "
        "one member of local_group(), or None."
    )


def usable_timeout(timeout: object) -> float:
    """A rank whose timeout is itself the bad argument still has to tell its peers."""
    usable = isinstance(timeout, numbers.Real) and 0 < timeout <= sys.float_info.max  # type: ignore[operator]
    return float(timeout) if usable else DEFAULT_TIMEOUT  # type: ignore[arg-type]


def _raise(error: Exception) -> None:
    raise error


@contextlib.contextmanager
def checking_set_up(group: RankGroup, timeout: float) -> Iterator[None]:
    """For what a rank does on its own before it makes an Exchange. If that raises, so do the peers' set-ups."""
    try:
        yield
    except Exception as error:
        _C.refuse_set_up(group, timeout, functools.partial(_raise, error))


def all_gather(
    group: RankGroup, timeout: float, step: Callable[[], str], excluded: Iterable[int] = ()
) -> list[str]:
    """Runs `step`, and returns its result on each rank. If it raises on one rank, every rank raises.

    Peers get a ValueError or a TypeError as such, and anything else as a RuntimeError, with the rank and the message.
    The step may take any time: `timeout` bounds how much later than this rank a peer may start it, or finish it.
    The `excluded` ranks take no part, and their results are empty.
    """
    return _C.all_gather(group, float(timeout), step, _bridge.integers("excluded", excluded))


def default_experts(num_experts: int, rank: int, size: int) -> range:
    """The experts that an Exchange gives `rank`, for those who need them before it exists."""
    return range(*_C.default_experts(num_experts, rank, size))
