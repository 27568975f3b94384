"""The exchanges that the layers of a model share while it trains, since each has a large window."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tokenyard._check import include_in_check
from tokenyard.exchange import Exchange
from tokenyard.group import all_gather, as_rank_group

_Made = TypeVar("_Made")
_open: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()


class Shape(NamedTuple):
    """Layers share an exchange if they agree on all of this, and on the device."""

    group: dist.ProcessGroup
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int | None  # None stands for the most that any rank brings to the first call.
    timeout: float

    def gather(self, own: int) -> list[int]:
        members = as_rank_group(self.group, self.timeout)
        return [int(one) for one in all_gather(members, self.timeout, lambda: str(own))]


def reused(key: object, shape: Shape, make: Callable[[], _Made]) -> _Made:
    """What was made for `key`, if any layer still has it. It is collective.

    The ranks vote, because each collects its old layers at another time.
    """
    found: _Made = _open.get(key)  # type: ignore[assignment]
    if not all(shape.gather(int(found is not None))):
        found = _open[key] = make()
    return found


class SharedExchange:
    """It lasts as long as any of its layers. A deep copy of a layer shares it too."""

    def __init__(self, shape: Shape, device: torch.device, tokens: int) -> None:
        options = shape._asdict()
        options["max_tokens"] = shape.max_tokens or max(1, *shape.gather(tokens))
        self.exchange = Exchange(**options, device=device, training=True, counters=False)
        include_in_check(self)

    @classmethod
    def get(cls, shape: Shape, device: torch.device, tokens: int = 0) -> "SharedExchange":
        """It is collective."""
        return reused((shape, device), shape, lambda: cls(shape, device, tokens))

    def all(self) -> list[Exchange]:
        return [self.exchange]

    def __deepcopy__(self, memo: object) -> "SharedExchange":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A layer with sharded experts cannot be pickled. Save its state_dict().")


def require_trainable_format(format: str | None) -> None:
    if format not in (None, "fp8"):
        raise ValueError(f"format is {format!r}, but experts can be trained only with None or 'fp8'.")
