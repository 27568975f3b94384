"""Keeps ranks with different prompts in step.

Every rank must make the same exchange calls, but their prompts differ in length and finish at different times.
So before each layer the ranks tell each other how many tokens they have, and a rank that has finished serves its
experts until all have. The messages go through a small exchange on the CPU, which has a deadline and never waits
for a GPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.group import AnyGroup, as_rank_group
from tokenyard.integrations.transformers.modules import hidden_size, run_moe, value_type


class _Step(NamedTuple):
    layer: int
    tokens: int
    top_k: int


_FINISHED = _Step(-1, 0, 0)


class ShardedLayers:
    """One rank's share of a model's expert layers."""

    def __init__(
        self, modules: Sequence[Any], group: AnyGroup, *, max_tokens: int, timeout: float, **options: Any
    ) -> None:
        if max_tokens < 1:
            raise ValueError(f"max_tokens is {max_tokens}, but must be at least 1.")
        self._modules = modules
        self._group = as_rank_group(group, timeout)
        self._max_tokens = max_tokens
        self._options = {"max_tokens": max_tokens, "timeout": timeout, **options}
        self._exchanges: dict[tuple[int, int, int, torch.device], ty.Exchange] = {}
        size = self._group.size
        self._everyone = torch.arange(size, device="cpu")[:, None]
        self._messages = ty.Exchange(
            self._group,
            num_experts=size,
            top_k=1,
            hidden=len(_FINISHED),
            max_tokens=size,
            device="cpu",
            timeout=timeout,
        )

    def forward(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return self._capture(layer, x, ids, weights)
        return self._run(self._agree(_Step(layer, *ids.shape)), x, ids, weights)

    def serve_until_all_finish(self) -> None:
        while (step := self._agree(_FINISHED)) != _FINISHED:
            module = self._modules[step.layer]
            x = module.down_proj.new_empty(0, hidden_size(module), dtype=value_type(module))
            slots = x.new_empty(0, step.top_k)
            with torch.no_grad():
                self._run(step, x, slots.long(), slots)

    def check(self) -> None:
        for exchange in self._exchanges.values():
            exchange.check()

    def _agree(self, own: _Step) -> _Step:
        """The step of the unfinished rank that has the most tokens."""
        size = self._group.size
        message = torch.tensor(own, dtype=torch.int32, device="cpu").view(torch.float32)
        rows = self._messages.dispatch(message.expand(size, -1), self._everyone, capacity=size).rows
        steps = [_Step(*row) for row in rows.view(torch.int32).tolist()]
        if len({step.layer for step in steps} - {_FINISHED.layer}) > 1:
            raise RuntimeError(
                f"The ranks are at expert layers {[step.layer for step in steps]}, "
                "but must run the same ones in the same order."
            )
        return max(steps)

    def _exchange(self, module: Any, top_k: int, make: bool = True) -> ty.Exchange:
        """Layers of one shape share an exchange. It is made on first use, so the model may move after sharding."""
        experts, hidden, device = module.tokenyard_experts, hidden_size(module), module.down_proj.device
        key = (experts, top_k, hidden, device)
        if key not in self._exchanges:
            if not make:
                raise RuntimeError("Run the sharded model once on every rank before capturing it in a graph.")
            self._exchanges[key] = ty.Exchange(
                self._group, num_experts=experts, top_k=top_k, hidden=hidden, device=device, **self._options
            )
        return self._exchanges[key]

    def _run(self, step: _Step, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        module = self._modules[step.layer]
        exchange = self._exchange(module, step.top_k)
        parts = []
        for first in range(0, max(step.tokens, 1), self._max_tokens):
            bound = min(self._max_tokens, step.tokens - first)
            part = slice(first, first + bound)
            parts.append(
                run_moe(module, x[part], ids[part], weights[part], exchange=exchange, max_tokens=bound)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _capture(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A replay cannot agree on anything, so a graph has one round a layer, and every rank replays it."""
        module = self._modules[layer]
        return run_moe(module, x, ids, weights, exchange=self._exchange(module, ids.shape[1], make=False))
