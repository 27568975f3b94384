"""The exchanges that the layers of a model share while it trains, since each has a large window."""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tokenyard._check import include_in_check
from tokenyard.exchange import Exchange
from tokenyard.group import all_gather, as_rank_group


class Shape(NamedTuple):
    """Layers share an exchange if they agree on all of this, and on the device."""

    group: dist.ProcessGroup
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int | None  # None stands for the most that any rank brings to the first call.
    timeout: float


class SharedExchange:
    """It lasts as long as any of its layers. A deep copy of a layer shares it too."""

    _open: "weakref.WeakValueDictionary[tuple[Shape, torch.device], SharedExchange]" = weakref.WeakValueDictionary()

    def __init__(self, shape: Shape, device: torch.device, tokens: int) -> None:
        options = shape._asdict()
        if shape.max_tokens is None:
            brought = all_gather(as_rank_group(shape.group, shape.timeout), shape.timeout, lambda: str(tokens))
            options["max_tokens"] = max(1, *map(int, brought))
        self.exchange = Exchange(**options, device=device, training=True, counters=False)
        include_in_check(self)

    @classmethod
    def get(cls, shape: Shape, device: torch.device, tokens: int = 0) -> "SharedExchange":
        """It is collective, unless another layer has this one already."""
        if (found := cls._open.get((shape, device))) is None:
            found = cls._open[shape, device] = cls(shape, device, tokens)
        return found

    def all(self) -> list[Exchange]:
        return [self.exchange]

    def __deepcopy__(self, memo: object) -> "SharedExchange":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A layer with sharded experts cannot be pickled. Save its state_dict().")


def require_trainable_format(format: str | None) -> None:
    if format not in (None, "fp8"):
        raise ValueError(f"format is {format!r}, but experts can be trained only with None or 'fp8'.")
