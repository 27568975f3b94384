"""A placement lists each rank's experts. `balance` plans one from the experts' loads."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tokenyard import _C, _bridge

Placement: TypeAlias = Iterable[Iterable[int]]


def as_lists(placement: Placement) -> list[list[int]]:
    if not isinstance(placement, Iterable):
        raise TypeError(f"placement is {placement!r}, but must have a list of experts for each rank.")
    return [_bridge.integers(f"placement[{rank}]", own) for rank, own in enumerate(placement)]


def balance(
    loads: Tensor | ArrayLike, ranks: int, *, spare: int = 0, hosts: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Chooses each rank's experts so that the ranks have about the same load. Every rank computes the same plan.

    Args:
        loads: `[experts]` numbers of any type, such as the rows that each expert got on all ranks.
        ranks: int, the number of ranks.
        spare: int, how many experts a rank holds beyond its default number. Those are replicas of the busiest
            experts, and an expert's replicas share its load evenly.
        hosts: `[ranks]` names or numbers, such as `Exchange.hosts`. An expert's replicas are spread over them.

    Returns:
        A placement: for each rank, the list of its experts' ids.
    """
    try:
        values = torch.as_tensor(loads, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise TypeError(f"loads must have a number for each expert: {error}") from error
    if values.ndim != 1:
        raise ValueError(f"loads has shape {list(values.shape)}, but must be [experts].")
    ranks = _bridge.integer("ranks", ranks, 32)
    numbers: dict[Hashable, int] = {}
    try:
        # A tensor's elements hash by identity.
        names = hosts.tolist() if isinstance(hosts, Tensor) else hosts
        numbered = [] if names is None else [numbers.setdefault(host, len(numbers)) for host in names]
    except TypeError:
        raise TypeError(f"hosts is {hosts!r}, but must have a name or a number for each rank.") from None
    if hosts is not None and not numbered:
        raise ValueError(f"hosts is empty, but must have an entry for each of the {ranks} ranks.")
    return _C.balance(values.tolist(), ranks, _bridge.integer("spare", spare), numbered)
