"""The background thread through which a rank serves its experts while its own program does something else."""

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Iterator

import torch

from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.requests import Request

# Seconds that a rank waits in a round before it wakes idle peers. Ranks that are nearly in step then stay so.
_WAKE_AFTER = 1.0
# Seconds after the program's last call before this thread takes its place, since another call often follows at once.
_IDLE_AFTER = 0.05
# Seconds between polls of the store: just after serving, and otherwise for each 25 ranks.
_QUICK_POLL, _POLL = 0.001, 0.025


class Server:
    """The thread runs while any model is kept, which is until every rank has dropped that model or has ended."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._kept: dict[int, object] = {}
        self._dropped: dict[int, float] = {}  # When this rank dropped each model.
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
            recently = time.monotonic() - self._last_served < _WAKE_AFTER
            time.sleep(_QUICK_POLL if recently else _POLL * max(self._coordinator.size // 25, 1))

    def _join_rounds(self) -> bool:
        """Serves, if the program is idle and a peer wants it to. Returns whether it did."""
        coordinator, now = self._coordinator, time.monotonic()
        interval = min(_WAKE_AFTER, coordinator.timeout / 4)
        if (since := coordinator.waiting_since) and now - max(since, self._last_woken) > interval:
            self._last_woken = now
            coordinator.wake_peers()
        if coordinator.callers or now - coordinator.last_call < _IDLE_AFTER:
            return False
        if now - self._last_asked > interval:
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
        """Lets go of the models that no rank needs any more. Returns whether any is left."""
        coordinator, ended = self._coordinator, not threading.main_thread().is_alive()
        if ended:
            for key in list(self._kept):
                self._drop(key)
        # A launcher ends the other ranks only when it sees this one fail.
        crashed = ended and hasattr(sys, "last_value")
        if coordinator.continues and not (coordinator.failed or crashed):
            return True  # The others are waiting in the next round.
        for key, since in list(self._dropped.items()):
            quiet = time.monotonic() - max(since, coordinator.last_round) > coordinator.timeout
            gave_up = quiet or crashed or (ended and coordinator.failed)
            if key not in self._kept or self._dropped_by_all(key) or gave_up:
                self._kept.pop(key, None)
                self._still_using.pop(key, None)
                del self._dropped[key]
        if self._kept:
            return True
        with coordinator.lock:
            if not self._kept:
                self._thread = None
            return bool(self._kept)

    def _dropped_by_all(self, key: int) -> bool:
        coordinator = self._coordinator
        name = f"{coordinator.name}/dropped/{key}/"
        try:
            if key not in self._still_using:
                coordinator.group.store_set(f"{name}{coordinator.rank}", b"yes")
                excluded = coordinator.exchange.excluded
                self._still_using[key] = [rank for rank in range(coordinator.size) if rank not in excluded]
            waiting_for = self._still_using[key]
            while waiting_for and coordinator.group.store_get(f"{name}{waiting_for[-1]}"):
                waiting_for.pop()
        except RuntimeError:  # Whoever served the store has ended.
            return True
        return not waiting_for
