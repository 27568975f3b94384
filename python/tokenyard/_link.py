"""The transport between hosts for CPU ranks: point-to-point messages over the caller's process group, through gloo.

The native exchange calls it, with a channel of its own for each exchange.
"""

import contextlib
import threading
from collections import defaultdict
from concurrent import futures
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import PrefixStore

from tokenyard._threads import in_background

# Far from the tags that programs choose for themselves.
_FIRST_TAG = 0x746B0000


class GroupLink:
    """A message is its length, then its bytes.

    Other threads do the waiting, and are left to it at a deadline: a wait that times out would break the whole group.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._backends: dict[int, futures.Future[Any]] = {}
        self._members: dict[int, list[int]] = {}
        self._sending: dict[int, list[futures.Future[object]]] = defaultdict(list)

    def open(self, channel: int, seconds: float, present: list[int] | None = None) -> None:
        """Connects `channel`, over the group itself if that takes CPU tensors, or else over a new gloo back end.

        The ranks that are `present` after a failure always get a new one. A wait for the lost rank is still running on
        the old back end, and will break it when it times out.
        """
        group = self._group
        members = self._members[channel] = present or list(range(group.size()))

        def connect() -> Any:
            if present is None and torch.device("cpu") in group._device_types:
                return group
            store = PrefixStore(f"tokenyard/{channel}/gloo", group.get_group_store())
            rank = members.index(group.rank())
            return dist.ProcessGroupGloo(store, rank, len(members), dist.default_pg_timeout)

        self._backends[channel] = in_background(connect)
        # If a peer is missing, the set-up that follows names it.
        with contextlib.suppress(futures.TimeoutError):
            self._backends[channel].result(min(seconds, threading.TIMEOUT_MAX))

    def send(self, channel: int, peer: int, message: NDArray[np.uint8]) -> None:
        parts = (torch.tensor([len(message)], device="cpu"), torch.from_numpy(message))
        with contextlib.suppress(futures.TimeoutError, RuntimeError):
            backend, member = self._backends[channel].result(0), self._members[channel].index(peer)
            works = [backend.send([part], member, _FIRST_TAG + channel) for part in parts]
            unfinished = [sent for sent in self._sending[channel] if not sent.done()]
            self._sending[channel] = [*unfinished, in_background(lambda: [work.wait() for work in works])]

    def receive(self, channel: int, peer: int, seconds: float) -> NDArray[np.uint8] | None:
        backend, member = self._backends[channel], self._members[channel].index(peer)

        def take(count: int, dtype: torch.dtype) -> torch.Tensor:
            tensor = torch.empty(count, dtype=dtype, device="cpu")
            backend.result().recv([tensor], member, _FIRST_TAG + channel).wait()
            return tensor

        arriving = in_background(lambda: take(int(take(1, torch.int64)), torch.uint8).numpy())
        try:
            return arriving.result(min(seconds, threading.TIMEOUT_MAX))
        except (futures.TimeoutError, RuntimeError):
            return None

    def flush(self, channel: int, seconds: float) -> None:
        futures.wait(self._sending.pop(channel, []), min(seconds, threading.TIMEOUT_MAX))
        del self._backends[channel], self._members[channel]
