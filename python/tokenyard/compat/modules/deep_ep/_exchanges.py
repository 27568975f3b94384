"""The exchanges behind one buffer. A buffer learns its shapes from its calls, so each is made by its first call."""

import contextlib
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

import tokenyard as ty
from tokenyard import engine

Group: TypeAlias = dist.ProcessGroup | ty.RankGroup

# Rows of 16 bytes run on the tuned path.
_WORDS_PER_VECTOR = 4


def rank_and_size(group: object) -> tuple[int, int]:
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if isinstance(group, ty.RankGroup):
        return group.rank, group.size
    raise TypeError(
        f"group is {group!r}, but must be a torch.distributed process group that this rank is in, "
        "or one member of tokenyard.local_group()."
    )


def blank_words(rows: int, words: int, device: torch.device) -> Tensor:
    """int32 rows of at least `words`. Viewed as bfloat16, a dispatch copies them bit for bit."""
    return torch.zeros(rows, words + -words % _WORDS_PER_VECTOR, dtype=torch.int32, device=device)


class Shape(NamedTuple):
    """Calls share an exchange if they agree on all of this."""

    purpose: str
    num_experts: int
    top_k: int
    hidden: int
    device: torch.device
    in_flight: int = 1
    invariant: bool = False


class Exchanges:
    def __init__(self, group: Group, timeout: float) -> None:
        self.rank, self.size = rank_and_size(group)
        self.masked: set[int] = set()
        self.allow_mnnvl = True
        self._group = group
        self._timeout = timeout
        self._closed = False
        # The last of each list is in use. Handles and graphs may still need those that it outgrew.
        self._made: dict[Shape, list[ty.Exchange]] = {}

    def all(self) -> list[ty.Exchange]:
        return [exchange for made in self._made.values() for exchange in made]

    def most_tokens(self, shape: Shape) -> int:
        return self._made[shape][-1].max_tokens if shape in self._made else 0

    def get(self, shape: Shape, max_tokens: int) -> ty.Exchange:
        """One with room for `max_tokens`. Making it is collective, so every rank must ask for the same."""
        if self._closed:
            raise ValueError("This buffer has been destroyed.")
        present = self.most_tokens(shape)
        if present < max_tokens:
            self._require_free_to_make(shape)
            exchange = ty.Exchange(
                self._group,
                num_experts=shape.num_experts,
                top_k=shape.top_k,
                hidden=shape.hidden,
                max_tokens=max(max_tokens, 2 * present),
                device=shape.device,
                timeout=self._timeout,
                in_flight=shape.in_flight,
                invariant=shape.invariant,
                allow_mnnvl=self.allow_mnnvl,
            )
            engine.include_in_check(self)
            self._made.setdefault(shape, []).append(exchange)
        return self._made[shape][-1]

    def _require_free_to_make(self, shape: Shape) -> None:
        if self.masked:
            raise RuntimeError(
                f"This call has a new shape, whose set-up needs every rank, but {sorted(self.masked)} are masked."
            )
        if shape.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "The first call with a shape sets up its memory, which a CUDA graph cannot capture. "
                "Make this call once on every rank before capturing it."
            )

    def all_to_all(self, words: Tensor) -> tuple[Tensor, ty.Exchange]:
        """Row `r` of `blank_words` goes to rank `r`. Gives a row from each rank, and the exchange to check.

        A masked rank's row is zeros.
        """
        rows = words.view(torch.bfloat16)
        exchange = self.get(Shape("all to all", self.size, 1, rows.shape[1], rows.device), self.size)
        ranks = torch.arange(self.size, dtype=torch.int32, device=rows.device)[:, None]
        got = exchange.dispatch(rows, ranks, capacity=self.size).rows.view(torch.int32)
        if self.masked:
            came, zeros = iter(got), torch.zeros_like(got[0])
            got = torch.stack([zeros if rank in self.masked else next(came) for rank in range(self.size)])
        return got, exchange

    def close(self) -> None:
        self._closed = True
        # All close, even if one has an error to raise.
        with contextlib.ExitStack() as closing:
            for exchange in self.all():
                closing.callback(exchange.close)
            self._made.clear()
