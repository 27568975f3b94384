"""Lets ranks that run different programs agree on what they do together next.

An exchange needs the same calls on every rank, but ranks have their own prompts, are late or idle, or save on rank 0
alone. So all joint work is a *request*, and ranks agree on one in a *round*: an all-gather through a small exchange on
the CPU, which has a deadline and never waits for a GPU. Ranks that made the same request do it together. Any other
rank *serves* it, from its own call if it is in one, and otherwise from a background thread (server.py).

Serving never uses other weights than the requester expects. A request carries a *version* of its rank's state, and only
ranks with the same version serve it. And ranks meet before they change weights, so that none changes what a slower one
still needs.
"""

import contextlib
import hashlib
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from tokenyard.errors import PeerTimeout
from tokenyard.exchange import Exchange
from tokenyard.group import AnyGroup, as_rank_group

# After a round in which nothing could be done.
_PAUSE = 0.005
# A request that has been passed over this often goes first.
_FAIR_ROUNDS = 256
# One bit each in a vote.
_MOST_CANDIDATES = 62
# The part of a message that ranks fill in: rank, key and so on, as int64.
_WORDS = 12


def key_of(*parts: object) -> int:
    """A positive int64 that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little") + 1


class Request(NamedTuple):
    key: int = 0  # Of the task. Zero is no request.
    mode: int = 0  # Requests with the same key and mode are done together.
    size: int = 0  # Their largest counts.
    gradients: int = 0  # Whether any of them needs a backward pass.
    version: int = 0
    servable: int = 0  # Ranks that have not made it may do their part.
    order: int = 0  # The lowest goes first, so that a rank in an early layer catches up.


class Step(NamedTuple):
    """The request that a round chose, and the ranks that made it."""

    request: Request
    ranks: list[int]
    by_all: bool


class Task(Protocol):
    def can_serve(self, request: Request) -> bool: ...
    def serve(self, step: Step) -> None: ...


class Message(NamedTuple):
    rank: int
    calling: int  # It is not from the background thread.
    generating: int
    saving: int
    passed_over: int
    request: Request


class NotServed(PeerTimeout):
    """Living ranks did not do their part. Nothing has stopped, so the call can be repeated."""


class Coordinator:
    """One rank's end. Making it is collective."""

    def __init__(self, group: AnyGroup, timeout: float) -> None:
        self.process_group = group if isinstance(group, dist.ProcessGroup) else None
        self.group = as_rank_group(group, timeout)
        self.rank, self.size, self.timeout = self.group.rank, self.group.size, timeout
        self.tasks: weakref.WeakValueDictionary[int, Task] = weakref.WeakValueDictionary()
        self.exchange = Exchange(
            self.group,
            num_experts=self.size,
            top_k=1,
            hidden=2 * _WORDS,
            max_tokens=self.size,
            device="cpu",
            timeout=timeout,
        )
        self._everyone = torch.arange(self.size, device="cpu")[:, None]
        self.name = f"tokenyard/rounds/{self._all_gather([secrets.randbits(62)])[0][0]}"

        # It is held during a round and the work that follows, and while weights change.
        self.lock = threading.RLock()
        self.callers: list[None] = []  # An entry for each thread that wants the lock, or has it.
        self.count = 0
        self.waiting_since: float | None = None
        self.last_call = self.last_round = time.monotonic()
        # Whether some rank was not in a call in the last round, and whether all come to the next unprompted.
        self.any_idle = self.continues = False
        self.failed = False  # In the background thread.
        self.generating = 0
        self.saving = False  # It has gathered alone, and has made no other request since.
        # Why this rank cannot serve from the background thread.
        self.in_backward = self.captured = False

        self.changes = 0  # To weights, since all ranks last made the same request.
        self.written: tuple[torch.device, torch.cuda.Event] | None = None  # After the last change on a GPU.
        self._needs_barrier = False  # Before the next change.
        self._copies: Counter[int] = Counter()
        self._epoch = 0
        self._recoveries = 0
        self._recovered_unasked = False
        self._last_save: bytes | None = None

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
        """Serves other ranks until they all turn to `request`. The caller keeps `calling` until it has done it."""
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
        """Or until `timeout` has passed with nothing to serve, and with no rank saving."""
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
        """Tells the other ranks that more requests follow."""
        self.generating += 1
        try:
            yield
        finally:
            self.generating -= 1

    @contextlib.contextmanager
    def announcing_save(self) -> Iterator[None]:
        """Around one rank's writing of a checkpoint. The others may `wait_for_save`."""
        failure = ""
        try:
            yield
        except BaseException as error:
            failure = f"rank {self.rank} failed to save the model: {error!r}"
            raise
        finally:
            self.saving = False
            self.group.store_set(
                f"{self.name}/saved/{self._epoch}", f"{secrets.token_hex(8)} {failure}".encode()
            )

    def wait_for_save(self) -> None:
        """Serves until global rank 0 has written these weights, if it is in the group."""
        if self.process_group is None or 0 not in dist.get_process_group_ranks(self.process_group):
            return
        key, seen = f"{self.name}/saved/{self._epoch}", self._last_save

        def saved(messages: object) -> bool:
            self._last_save = self.group.store_get(key) or seen
            return self._last_save != seen

        if not saved(None):
            self.serve_until(saved)
        if self._last_save and self._last_save != seen and (failure := self._last_save.partition(b" ")[2]):
            raise RuntimeError(failure.decode())

    def recover(self, asked: bool = True) -> list[int]:
        """`Exchange.recover`. The background thread calls it unasked, when it sees that a peer has begun."""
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
        """Every rank's message, the step chosen, and if there is none the ranks that refuse `own`.

        It serves the step, unless that is `own`.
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

        alike: dict[tuple[int, int], list[Message]] = {}
        for message in sorted(messages, key=lambda m: (-(m.passed_over // _FAIR_ROUNDS), m.request.order)):
            if message.request.key:
                alike.setdefault((message.request.key, message.request.mode), []).append(message)
        candidates = list(alike.values())[:_MOST_CANDIDATES]
        if not candidates:
            return messages, None, []
        if len(candidates[0]) == len(messages):
            self.changes = 0
            return messages, self._begin(candidates[0], by_all=True), []

        tasks = [self.tasks.get(made[0].request.key) for made in candidates]
        able = sum(
            self._can_do(made, tasks[index], calling) << index for index, made in enumerate(candidates)
        )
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
                self._epoch += 1
                self._copies.clear()
            yield
            self.changes += values
            if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                self.written = device, torch.cuda.current_stream(device).record_event()

    def end_change(self) -> None:
        """After the last write of a step or a load. A slower rank may use those weights before the next."""
        self._needs_barrier = True

    def key_of_copy(self, key: int) -> int:
        """The same on ranks that copy the same weights, whenever they do."""
        self._copies[key] += 1
        return key_of(key, self._epoch, self._copies[key])

    def __deepcopy__(self, memo: object) -> "Coordinator":
        return self

    def _can_do(self, made: list[Message], task: Task | None, calling: bool) -> bool:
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
        """From each rank that is not excluded."""
        with torch.no_grad():
            row = torch.tensor([*words, *[0] * (_WORDS - len(words))], dtype=torch.int64, device="cpu")
            rows = row.view(torch.float32).expand(self.size, -1)
            got = self.exchange.dispatch(rows, self._everyone, capacity=self.size).rows
            found: list[list[int]] = got.view(torch.int64).tolist()
        return found[: self.size - len(self.exchange.excluded)]
