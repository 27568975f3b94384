"""Lets ranks that run different programs agree on which collective work they do next.

An exchange needs the same calls on every rank, but ranks have their own prompts, are late or idle, or save on rank 0
alone. So all collective work is a *request*, and ranks choose one in a *round*: an all-gather through a small exchange
on the CPU, which has a deadline and never waits for a GPU. Ranks that made the same request do it together. Any other
rank *serves* it, from its own call if it is in one, and otherwise from a background thread (server.py).

Serving never uses other weights than the requester expects. A request carries the version of its rank's weights, and
only ranks with the same version serve it. And ranks pass a barrier before they change weights, so that none changes
what a slower one still needs.
"""

import contextlib
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tokenyard.errors import PeerTimeout
from tokenyard.exchange import Exchange
from tokenyard.group import AnyGroup, as_rank_group
from tokenyard.shards.requests import Message, Request, Step, Task, candidates_in, key_of

# Seconds to sleep after a round in which nothing could be done.
_PAUSE = 0.005
# The int64s in a Message.
_WORDS = 12


class NotServed(PeerTimeout):
    """Living ranks did not do their part. Nothing has stopped, so the call can be repeated."""


class Coordinator:
    """One rank's end of the agreement. Making it is collective."""

    def __init__(self, group: AnyGroup, timeout: float) -> None:
        self.process_group = group if isinstance(group, dist.ProcessGroup) else None
        self.group = as_rank_group(group, timeout)
        self.rank, self.size, self.timeout = self.group.rank, self.group.size, timeout
        self.tasks: weakref.WeakValueDictionary[int, Task] = weakref.WeakValueDictionary()
        self.exchange = self.make_exchange(hidden=2 * _WORDS, max_tokens=self.size)
        self.gather_exchange: Exchange | None = None  # gathering.py makes it on first use.
        self._everyone = torch.arange(self.size, device="cpu")[:, None]
        self.name = f"tokenyard/rounds/{self._all_gather([secrets.randbits(62)])[0][0]}"

        # Held during a round and the work that follows it, and while weights change.
        self.lock = threading.RLock()
        self.callers: list[None] = []  # An entry for each call that wants the lock, or has it.
        self.count = 0  # Rounds since the last recovery.
        self.waiting_since: float | None = None  # When this rank entered the round that it is in.
        self.last_call = self.last_round = time.monotonic()
        self.any_idle = False  # In the last round, some rank was not in a call.
        self.continues = False  # Idle ranks will come to the next round without being woken.
        self.failed = False  # The background thread has met an error.
        self.generating = 0  # Calls of generate() in progress.
        self.saving = False  # This rank has gathered a tensor alone, and has made no other request since.
        # In a backward pass, or after capturing a CUDA graph, a rank cannot serve from the background thread.
        self.in_backward = self.captured = False

        self.changes = 0  # Writes to weights since all ranks last made the same request.
        self.written: tuple[torch.device, torch.cuda.Event] | None = None  # Follows the last write on a GPU.
        self.epoch = 0  # The barriers before changes that all ranks have passed.
        self.last_save: bytes | None = None  # The last announcement of a checkpoint that this rank has read.
        self._needs_barrier = False  # Before the next change.
        self._copies: Counter[int] = Counter()  # Deep copies in this epoch, by their original's key.
        self._recoveries = 0
        self._recovered_unasked = False

    def make_exchange(self, **options: Any) -> Exchange:
        """A CPU exchange with one "expert" for each rank, so that dispatch is an all-to-all. It is collective."""
        return Exchange(
            self.group, num_experts=self.size, top_k=1, device="cpu", timeout=self.timeout, **options
        )

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Takes the lock, ahead of the background thread."""
        self.callers.append(None)
        try:
            with self.lock:
                yield
        finally:
            self.last_call = time.monotonic()
            self.callers.pop()

    def agree(self, request: Request, what: str) -> Step:
        """Serves other ranks until all agree to `request`. The caller stays in `calling` until it has done the work.

        `what` completes the message of a timeout, which starts "rank 0 waited 60 s for ranks [1], which are alive,".
        """
        self.saving = self._recovered_unasked = False
        self.in_backward = torch._C._current_graph_task_id() != -1
        if self.in_backward:
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        progress, passed_over = time.monotonic(), 0
        while True:
            messages, step, refusing = self.round(request, passed_over)
            if step and self.rank in step.ranks:
                return step
            if step:
                progress, passed_over = time.monotonic(), passed_over + 1
                continue
            # Writing a large checkpoint takes longer than any layer.
            saving = any(message.saving for message in messages if message.rank in refusing)
            patience = max(self.timeout, dist.default_pg_timeout.total_seconds() if saving else 0)
            if time.monotonic() - progress > patience:
                raise NotServed(
                    f"rank {self.rank} waited {patience:g} s for ranks {refusing}, which are alive, {what} "
                    "The model is intact, and the call can be repeated.",
                    refusing,
                )
            time.sleep(_PAUSE)

    def barrier(self, name: object, what: str) -> None:
        with self.calling():
            self.agree(Request(key_of("meet", name)), what)

    def serve_until(self, done: Callable[[list[Message]], bool]) -> None:
        """Serves until `done`, or until `timeout` has passed with nothing to serve and no rank saving."""
        with self.calling():
            progress = time.monotonic()
            while True:
                messages, step, _ = self.round(Request())
                if done(messages):
                    return
                if step or any(message.saving for message in messages):
                    progress = time.monotonic()
                elif time.monotonic() - progress > self.timeout:
                    return
                if not step:
                    time.sleep(_PAUSE)

    @contextlib.contextmanager
    def generation(self) -> Iterator[None]:
        """Around `generate()`. It tells the other ranks that more requests will follow."""
        self.generating += 1
        try:
            yield
        finally:
            self.generating -= 1

    def recover(self, asked: bool = True) -> list[int]:
        """`Exchange.recover`. Without `asked`, the background thread joins a recovery that a peer has begun."""
        with self.calling():
            if asked and self._recovered_unasked:
                return self.exchange.excluded
            if asked:
                self.group.store_set(f"{self.name}/recover/{self._recoveries}", b"yes")
            elif not self.is_recovery_wanted():
                return self.exchange.excluded
            excluded = self.exchange.recover()
            self._recoveries += 1
            self._recovered_unasked = not asked
            self.count = 0
            self.any_idle = self.continues = self.in_backward = self.failed = False
            return excluded

    def is_recovery_wanted(self) -> bool:
        return self.group.store_get(f"{self.name}/recover/{self._recoveries}") is not None

    def round(
        self, own: Request, passed_over: int = 0, calling: bool = True
    ) -> tuple[list[Message], Step | None, list[int]]:
        """Takes part in one round, and serves the step that it chooses, unless that is `own`.

        Returns every rank's message, the step if there is one, and otherwise the ranks that cannot serve `own`.
        """
        if self.any_idle and calling and not self.continues:
            self.wake_peers()
        self.waiting_since = time.monotonic()
        try:
            rows = self._all_gather([self.rank, calling, self.generating, self.saving, passed_over, *own])
        finally:
            self.waiting_since = None
        self.count += 1
        self.last_round = time.monotonic()
        messages = [Message._make([*row[:5], Request(*row[5:])]) for row in rows]
        self.any_idle = not all(message.calling for message in messages)
        self.continues = self.any_idle and any(one.request.key or one.generating for one in messages)

        candidates = candidates_in(messages)
        if not candidates:
            return messages, None, []
        if len(candidates[0]) == len(messages):
            self.changes = 0
            return messages, self._begin(candidates[0], by_all=True), []

        # The ranks differ, so each votes on which candidates it can do. The first that all can do is chosen.
        tasks = [self.tasks.get(made[0].request.key) for made in candidates]
        able = sum(self._can_do(made, tasks[bit], calling) << bit for bit, made in enumerate(candidates))
        votes = self._all_gather([self.rank, able])
        refusing: list[int] = []
        for index, made in enumerate(candidates):
            unable = [rank for rank, bits, *_ in votes if not bits >> index & 1]
            if not unable:
                step = self._begin(made, by_all=False)
                if self.rank not in step.ranks and (task := tasks[index]):
                    with torch.no_grad():
                        task.serve(step)
                return messages, step, []
            if any(message.rank == self.rank for message in made):
                refusing = unable
        return messages, None, refusing

    def wake_peers(self) -> None:
        """Calls the background threads of ranks that are in no call to the next round."""
        self.group.store_set(self.name + "/wanted", self._next_round())

    def is_wanted(self) -> bool:
        return self.group.store_get(self.name + "/wanted") == self._next_round()

    @contextlib.contextmanager
    def changing(self, device: torch.device, values: bool = True) -> Iterator[None]:
        """Around a change to sharded weights. Without `values`, they only move to `device`."""
        with self.calling():
            if values and self._needs_barrier:
                self.barrier(
                    "change",
                    "to change their sharded weights too. Every rank makes the same changes, as in a step of an "
                    "optimiser or load_state_dict. Nothing was changed.",
                )
                self._needs_barrier = False
                self.epoch += 1
                self._copies.clear()
            yield
            self.changes += values
            if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                self.written = device, torch.cuda.current_stream(device).record_event()

    def end_change(self) -> None:
        """After the last write of a step or a load. The next change waits for ranks that still use these weights."""
        self._needs_barrier = True

    def key_of_copy(self, key: int) -> int:
        """The key for a deep copy of the task `key`: the same on all ranks that copy the same weights."""
        self._copies[key] += 1
        return key_of(key, self.epoch, self._copies[key])

    def __deepcopy__(self, memo: object) -> "Coordinator":
        return self

    def _can_do(self, made: list[Message], task: Task | None, calling: bool) -> bool:
        """Whether this rank can take part in the request that the ranks in `made` have in common."""
        if any(message.rank == self.rank for message in made):
            return True
        if not calling and (self.in_backward or self.captured):
            return False
        return task is not None and all(m.request.servable and task.can_serve(m.request) for m in made)

    def _begin(self, made: list[Message], by_all: bool) -> Step:
        self._needs_barrier = True
        request = made[0].request._replace(
            size=max(message.request.size for message in made),
            gradients=any(message.request.gradients for message in made),
        )
        return Step(request, sorted(message.rank for message in made), by_all)

    def _next_round(self) -> bytes:
        return f"{self._recoveries}/{self.count + 1}".encode()

    def _end_backward(self) -> None:
        self.in_backward = False

    def _all_gather(self, words: Sequence[int]) -> list[list[int]]:
        """Returns the `words` of each rank that is not excluded."""
        with torch.no_grad():
            row = torch.tensor([*words, *[0] * (_WORDS - len(words))], dtype=torch.int64, device="cpu")
            rows = row.view(torch.float32).expand(self.size, -1)
            got = self.exchange.dispatch(rows, self._everyone, capacity=self.size).rows
            found: list[list[int]] = got.view(torch.int64).tolist()
        return found[: self.size - len(self.exchange.excluded)]
