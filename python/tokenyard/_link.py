"""Carries CPU ranks' messages between hosts, over the caller's process group."""

import contextlib
import threading
from collections import defaultdict
from concurrent import futures

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tokenyard._threads import in_background

# Far from the tags that programs choose for themselves.
_FIRST_TAG = 0x746B0000


class GroupLink:
    """A message is its length, then its bytes.

    Other threads do the waiting, and are left to it at a deadline: a wait that times out would break the whole group.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._leaving: dict[int, list[futures.Future[object]]] = defaultdict(list)

    def send(self, channel: int, peer: int, message: NDArray[np.uint8]) -> None:
        parts = (torch.tensor([len(message)], device="cpu"), torch.from_numpy(message))
        with contextlib.suppress(RuntimeError):
            works = [self._group.send([part], peer, _FIRST_TAG + channel) for part in parts]
            unfinished = [sent for sent in self._leaving[channel] if not sent.done()]
            self._leaving[channel] = [*unfinished, in_background(lambda: [work.wait() for work in works])]

    def receive(self, channel: int, peer: int, seconds: float) -> NDArray[np.uint8] | None:
        def take(count: int, dtype: torch.dtype) -> torch.Tensor:
            tensor = torch.empty(count, dtype=dtype, device="cpu")
            self._group.recv([tensor], peer, _FIRST_TAG + channel).wait()
            return tensor

        arriving = in_background(lambda: take(int(take(1, torch.int64)), torch.uint8).numpy())
        try:
            return arriving.result(min(seconds, threading.TIMEOUT_MAX))
        except (futures.TimeoutError, RuntimeError):
            return None

    def flush(self, channel: int, seconds: float) -> None:
        futures.wait(self._leaving.pop(channel, []), min(seconds, threading.TIMEOUT_MAX))
