"""The background thread through which a rank serves its experts while its own program does something else."""

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Iterator

import torch

from tokenyard.shards.coordinator import Coordinator, Request

# How long a rank waits before it calls on idle peers' threads. Ranks that are nearly in step then stay so.
_GRACE = 1.0
# While some rank is idle, how long the others wait for this one's next call.
_LINGER = 0.05
# Between looks at the store: soon after serving, and otherwise for each 25 ranks.
_QUICK_POLL, _POLL = 0.001, 0.025


class Server:
    """It runs while any model is kept. A model is kept until every rank has dropped it or has ended."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._kept: dict[int, object] = {}
        self._dropped: dict[int, float] = {}
        self._still_using: dict[int, list[int]] = {}  # The ranks that may still use a dropped model.
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._last_served = self._last_woken = self._last_asked = 0.0

    def keep(self, key: int, owner: object, parts: object) -> None:
        """Keeps `parts` alive for the other ranks, once this one has dropped `owner`."""
        if self._coordinator.size == 1:
            return
        weakref.finalize(owner, self._drop, key).atexit = False
        with self._coordinator.calling():
            self._kept[key] = parts
            if self._thread is None:
                # No daemon, so that a rank whose program has ended still serves the others.
                self._thread = threading.Thread(target=self._run, name="tokenyard-serve", daemon=False)
                self._thread.start()

    def _drop(self, key: int) -> None:
        self._dropped.setdefault(key, time.monotonic())

    def _run(self) -> None:
        while self._release():
            try:
                if self._join_rounds():
                    continue
            except Exception as error:
                # The exchange has stopped, here or on a peer, so this rank's next call raises.
                if not self._coordinator.failed:
                    logging.getLogger("tokenyard").warning("Serving the other ranks failed: %s", error)
                self._coordinator.failed = True
            recently = time.monotonic() - self._last_served < _GRACE
            time.sleep(_QUICK_POLL if recently else _POLL * max(self._coordinator.size // 25, 1))

    def _join_rounds(self) -> bool:
        """Takes part in rounds if it is this thread's turn to."""
        coordinator, now = self._coordinator, time.monotonic()
        if (since := coordinator.waiting_since) and now - max(since, self._last_woken) > min(
            _GRACE, coordinator.timeout / 4
        ):
            self._last_woken = now
            coordinator.wake_peers()
        if coordinator.callers or now - coordinator.last_call < _LINGER:
            return False
        if now - self._last_asked > min(_GRACE, coordinator.timeout / 4):
            self._last_asked = now
            if coordinator.is_recovery_wanted():
                coordinator.recover(asked=False)
        if coordinator.failed:
            return False
        count = coordinator.count
        if not (coordinator.continues or coordinator.is_wanted()):
            return False
        with coordinator.lock:
            if count != coordinator.count:
                return False
            with self._own_stream():
                while not coordinator.callers:
                    coordinator.round(Request(), calling=False)
                    if not coordinator.continues:
                        break
        self._last_served = time.monotonic()
        return True

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """The program's stream may be held up by a collective that waits for the very rank being served."""
        if self._coordinator.written is None or self._coordinator.captured:
            yield
            return
        device, written = self._coordinator.written
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream = self._streams[device]
        with torch.cuda.device(device), torch.cuda.stream(stream):
            stream.wait_event(written)
            yield
            stream.synchronize()

    def _release(self) -> bool:
        """Lets go of what no rank needs any more. False once nothing is left."""
        ended = not threading.main_thread().is_alive()
        if ended:
            for key in list(self._kept):
                self._drop(key)
        # A launcher ends the other ranks only when it sees this one fail.
        crashed = ended and hasattr(sys, "last_value")
        if self._coordinator.continues and not (self._coordinator.failed or crashed):
            return True  # The others are waiting in the next round.
        for key, since in list(self._dropped.items()):
            quiet = time.monotonic() - max(since, self._coordinator.last_round) > self._coordinator.timeout
            if (
                key not in self._kept
                or self._dropped_by_all(key)
                or quiet
                or crashed
                or (ended and self._coordinator.failed)
            ):
                self._kept.pop(key, None)
                self._still_using.pop(key, None)
                del self._dropped[key]
        if self._kept:
            return True
        with self._coordinator.lock:
            if not self._kept:
                self._thread = None
            return bool(self._kept)

    def _dropped_by_all(self, key: int) -> bool:
        coordinator = self._coordinator
        name = f"{coordinator.name}/dropped/{key}/"
        try:
            if key not in self._still_using:
                coordinator.group.store_set(f"{name}{coordinator.rank}", b"yes")
                self._still_using[key] = sorted(
                    set(range(coordinator.size)) - set(coordinator.exchange.excluded)
                )
            unheard = self._still_using[key]
            while unheard and coordinator.group.store_get(f"{name}{unheard[-1]}"):
                unheard.pop()
        except RuntimeError:  # Whoever served the store has ended.
            return True
        return not unheard
