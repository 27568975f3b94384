"""What ranks tell each other in a round of the coordinator, and the order in which their requests are considered."""

import hashlib
from typing import NamedTuple, Protocol

# A request that has been passed over in this many rounds goes first.
_FAIR_ROUNDS = 256
# A vote is an int64 with a bit for each candidate.
_MOST_CANDIDATES = 62


def key_of(*parts: object) -> int:
    """A positive int64 that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little") + 1


class Request(NamedTuple):
    """Collective work that a rank wants done, such as running a layer or gathering a tensor."""

    key: int = 0  # Names the task. Zero is no request.
    mode: int = 0  # Requests with the same key and mode are done together.
    size: int = 0  # Such as a number of tokens. A step has the largest of its requests' sizes.
    gradients: int = 0  # Whether it needs a backward pass. A step does if any of its requests does.
    version: int = 0  # Of the requesting rank's weights.
    servable: int = 0  # Whether ranks that have not made this request may do their part of it.
    order: int = 0  # The lowest goes first, so that a rank in an early layer catches up.


class Step(NamedTuple):
    """The request that a round chose, the ranks that made it, and whether those are all the ranks."""

    request: Request
    ranks: list[int]
    by_all: bool


class Task(Protocol):
    """This rank's part of the requests that have one key."""

    def can_serve(self, request: Request) -> bool: ...
    def serve(self, step: Step) -> None: ...


class Message(NamedTuple):
    rank: int
    calling: int  # Whether it is from a call of the program, and not from the background thread.
    generating: int  # Whether the rank is inside generate(), so that more requests will follow.
    saving: int  # Whether the rank is probably writing a checkpoint.
    passed_over: int  # How many other steps have been chosen while its request waited.
    request: Request


def candidates_in(messages: list[Message]) -> list[list[Message]]:
    """The messages that have requests, in lists that can be done together, the most urgent first."""
    alike: dict[tuple[int, int], list[Message]] = {}
    for message in sorted(messages, key=lambda m: (-(m.passed_over // _FAIR_ROUNDS), m.request.order)):
        if message.request.key:
            alike.setdefault((message.request.key, message.request.mode), []).append(message)
    return list(alike.values())[:_MOST_CANDIDATES]
