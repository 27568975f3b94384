"""What the operators that every rank of an exchange calls have in common."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from tokenyard import _C
from tokenyard._ops.endpoint import ExchangeArgs
from tokenyard._ops.gradients import dense
from tokenyard._ops.operator import Operator, Results
from tokenyard._ops.plan import Plan


class Collective(Operator):
    """An operator that a compiled graph never runs again, even inside a checkpoint: its peers might not."""

    @classmethod
    def _below_autograd(cls, values: Results) -> Any:
        mode = get_proxy_mode()
        if mode is None:
            return super()._below_autograd(values)
        last = next(iter(reversed(mode.tracer.graph.nodes)), None)
        results = super()._below_autograd(values)
        for node in itertools.takewhile(lambda node: node is not last, reversed(mode.tracer.graph.nodes)):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return results


def votes_of(vote: _C.Vote, device: torch.device) -> Tensor | None:
    """The last result of a dispatch or a combine. On the CPU it says whether any rank needs gradients."""
    return torch.tensor([vote.any], device=device) if device.type == "cpu" else None


def empty_votes(beside: Tensor) -> Tensor | None:
    return beside.new_empty(1, dtype=torch.bool) if beside.is_cpu else None


@dataclass
class ExchangeDerivative:
    """What the backward pass of a dispatch or a combine needs. `hidden` and `dtype` are those of its result."""

    plan: Plan
    exchange: ExchangeArgs
    sms: int | None
    hidden: int
    dtype: torch.dtype

    def dense_or_zeros(self, grad: Tensor | None, rows: int) -> Tensor:
        """A result that this rank never used has no gradient, but its peers may have used theirs."""
        if grad is not None:
            return dense(grad)
        return self.plan.words.new_zeros(1, self.hidden, dtype=self.dtype).expand(rows, self.hidden)
