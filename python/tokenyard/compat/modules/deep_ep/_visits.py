"""Where a route's rows came from, read from its plan on the device. A *visit* is a token that has a slot here."""

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard._bridge import keep_for_current_stream
from tokenyard._ops.endpoint import VISITS, Sizes


class Visits:
    """Of a call with at most `max_tokens` tokens on each rank."""

    def __init__(self, route: ty.Route, max_tokens: int) -> None:
        plan, sizes = route._plan, Sizes(*route._exchange)
        keep_for_current_stream(plan)
        listed, self._rows = sizes.visits_in(plan, route._numbers[0])
        listed = listed[: sizes.ranks * max_tokens]
        self._ranks, self._hosts, self._max_tokens = sizes.ranks, sizes.hosts, max_tokens
        self._real = torch.arange(len(listed), device=plan.device) < plan[VISITS]
        self._sources, self._tokens = listed[:, 0], listed[:, 1]

    def in_order(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each visit's source, its token and its slots' rows, by source and token. What is not here is -1."""
        if self._hosts > 1:
            raise NotImplementedError(
                "tokenyard's deep_ep knows each row's source token only on one host: relays renumber tokens."
            )
        past_all = self._ranks * self._max_tokens
        keys = (self._sources * self._max_tokens + self._tokens).where(self._real, past_all).sort().values
        keys = keys.where(self._real, 0)
        sources, tokens = keys // self._max_tokens, keys % self._max_tokens
        rows = self._rows[sources, tokens].clamp_(min=-1).where(self._real[:, None], -1)
        return sources.where(self._real, -1), tokens.where(self._real, -1), rows
