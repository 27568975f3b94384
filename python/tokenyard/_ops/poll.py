"""How GPU ranks find out whether any of them needs gradients.

A GPU call cannot wait to hear from its peers, as a CPU call does. So their hosts tell each other once, through the
group's store, in the first call of each kind in grad mode. The answer holds for every later call, so that a
checkpoint's second forward pass is like its first. Once one kind's answer is yes, so is that of any kind still to ask.

A peer that runs without autograd says nothing. To tell it from one that is late, a rank listens after it has launched
its call: once that has ended, every peer that will answer has done so.
"""

import time
import weakref
from collections.abc import Callable

import torch

from tokenyard import _C
from tokenyard.errors import PeerTimeout

# Of the exchange's timeout: how long a rank listens for peers that have not made the call.
_PATIENCE = 0.25


class Poll:
    """For one kind of call. `answer` is None until the ranks know."""

    def __init__(
        self, kind: str, group: _C.RankGroup, native: _C.Exchange, device: torch.device, timeout: float
    ) -> None:
        self.answer: bool | None = None
        self.of_all_kinds: weakref.WeakSet[Poll] = weakref.WeakSet()
        self._group = group
        self._native = native
        self._device = device
        self._prefix = f"tokenyard/{native.setup}/gradients/{kind}"
        self._patience = timeout * _PATIENCE
        self._told = False
        self._met_silence = False

    def tell(self, own: bool, traced: bool) -> None:
        """Before a call in grad mode, whose `own` inputs need gradients or not."""
        needed = own or any(poll.answer for poll in self.of_all_kinds)
        if self.answer is None and (needed or not self._told):
            self._publish(needed)
        if self.answer is None and (traced or self._capturing()):
            self._settle_without_a_call()

    # What assume_constant_result does, so that a compiler runs it as it traces, without importing the compiler.
    tell._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def hear(self) -> bool:
        """After the call has been launched on the current stream."""
        if self.answer is None:
            streams = torch.get_device_module(self._device)
            end = streams.Event()
            end.record(streams.current_stream(self._device))
            self._listen_patiently(end.query)
        return bool(self.answer)

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _settle_without_a_call(self) -> None:
        # One thread may capture the calls of all the ranks that share its GPU, so their silence says nothing.
        if self._met_silence or (self._capturing() and self._native.neighbours > 1):
            self._listen(lambda: True)
            self.answer = bool(self.answer)
            return
        self._listen_patiently(lambda: False)

    def _listen_patiently(self, has_ended: Callable[[], bool]) -> None:
        """A peer that has not made the call is late, or is waiting for this host. So every rank is told to follow."""
        deadline = time.monotonic() + self._patience
        self._listen(lambda: has_ended() or time.monotonic() > deadline)
        if self.answer is None and not has_ended():
            self._publish(True)

    def _publish(self, needed: bool) -> None:
        self._told = True
        if needed:
            self.answer = True
        try:
            self._group.store_set(f"{self._prefix}/{self._group.rank}", b"%d" % needed)
        except PeerTimeout:
            # Calls go on without the store, and each rank then goes by its own inputs.
            self.answer = needed

    def _listen(self, is_over: Callable[[], bool]) -> None:
        silent = set(range(self._group.size)) - {self._group.rank, *self._native.excluded}
        while True:
            last = is_over()
            try:
                said = {peer: self._group.store_get(f"{self._prefix}/{peer}") for peer in silent}
            except PeerTimeout:
                said = {}
            silent = {peer for peer, word in said.items() if word is None}
            if (needed := b"1" in said.values()) or not silent:
                self.answer = needed
                return
            if last:
                self._met_silence = True
                return
            time.sleep(0.001)
