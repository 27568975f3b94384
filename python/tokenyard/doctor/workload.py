"""The tokens, routing and weights of `doctor --cluster`, and the exact results that they must give.

All values are small integers, so no sum is rounded, whatever its order.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import tokenyard as ty
from tokenyard.doctor.checks import payload
from tokenyard.group import default_experts

# Each step is checked with two sets of inputs, so that rows left from an earlier call do not pass.
TURNS = 2

# SiLU leaves this as it is, to within a rounding.
_GATE = 32


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int

    @staticmethod
    def of(device: torch.device, ranks: int) -> "Shape":
        """DeepSeek-V3's on a GPU, with at most 32 experts a rank."""
        if device.type == "cuda":
            return Shape(7168, 2048, ranks * min(32, -(-256 // ranks)), 8)
        return Shape(256, 128, ranks * 4, 4)


class Weights:
    """Expert `e` gives `x[(h % inner + e) % hidden]` in column `h`. Its gate reads column 0, which holds 1."""

    def __init__(self, shape: Shape, experts: range, device: torch.device) -> None:
        self._shape, self._experts = shape, experts
        hidden, inner = shape.hidden, shape.inner
        self.gate_up = torch.empty(len(experts), 2 * inner, hidden, dtype=torch.bfloat16, device=device)
        self.down = self.gate_up.new_empty(len(experts), hidden, inner)

    def make_exact(self) -> None:
        hidden, inner = self._shape.hidden, self._shape.inner
        columns = torch.arange(hidden, device=self.down.device)
        self.gate_up.zero_()[:, :inner, 0] = _GATE
        self.down.zero_()[:, columns, columns % inner] = 1 / _GATE
        for gate_up, expert in zip(self.gate_up, self._experts, strict=True):
            gate_up[inner + columns[:inner], (columns[:inner] + expert) % hidden] = 1

    def make_random(self) -> None:
        """For timing, since a GPU multiplies zeros at a higher clock."""
        self.gate_up.normal_(std=0.02)
        self.down.normal_(std=0.02)


class Workload:
    """One rank's inputs. `load` changes them in place, as a graph's replays need. Making it is collective."""

    def __init__(self, shape: Shape, tokens: int, weights: Weights, group: dist.ProcessGroup) -> None:
        self.shape, self.tokens, self.weights = shape, tokens, weights
        self._rank, self._device = group.rank(), weights.down.device
        random = torch.Generator().manual_seed(self._rank)
        own = torch.rand(TURNS, tokens, shape.experts, generator=random).topk(shape.top_k).indices.int()
        everyone = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(everyone, own, group)
        experts = default_experts(shape.experts, self._rank, group.size())
        self._ids = own.to(self._device)
        # For each turn, the number of the token in each row that this rank should get.
        self._arrivals = [
            torch.cat([torch.where(ids == expert)[0] for expert in experts])
            for ids in torch.cat(everyone, 1).to(self._device)
        ]
        self.capacity = max(map(len, self._arrivals))
        self.x = self._rows(torch.arange(tokens, device=self._device), 0)
        self.fp8 = ty.quantize(self.x, "fp8")
        self.ids = self._ids[0].long()
        self.topk_weights = self.ids.float()
        self.load(0)

    def _rows(self, numbers: Tensor, turn: int) -> Tensor:
        rows = payload(numbers, turn, self.shape.hidden)
        rows[:, 0] = 1
        return rows

    def load(self, turn: int) -> None:
        self._turn = turn
        own = self._rank * self.tokens + torch.arange(self.tokens, device=self._device)
        self.x.copy_(self._rows(own, turn))
        fp8 = ty.quantize(self.x, "fp8")
        self.fp8.data.copy_(fp8.data)
        self.fp8.scales.copy_(fp8.scales)
        self.ids.copy_(self._ids[turn])
        self.topk_weights.copy_(1 + (self.ids + own[:, None]) % 2)

    def has_arrived(self, rows: Tensor | ty.Quantized) -> bool:
        expected = self._rows(self._arrivals[self._turn], self._turn)
        count = len(expected)
        if isinstance(rows, Tensor):
            return torch.equal(rows[:count], expected)
        fp8 = ty.quantize(expected, "fp8")
        same_data = torch.equal(rows.data[:count].view(torch.uint8), fp8.data.view(torch.uint8))
        return same_data and torch.equal(rows.scales[:count], fp8.scales)

    def is_echo(self, out: Tensor, factors: Tensor | int) -> bool:
        """Whether each token came back multiplied by its factor."""
        return torch.equal(out.float(), self.x.float() * factors)

    def is_weighted_echo(self, out: Tensor) -> bool:
        return self.is_echo(out, self.topk_weights.sum(1, keepdim=True))

    def is_layer_output(self, out: Tensor) -> bool:
        columns = torch.arange(self.shape.hidden, device=self._device) % self.shape.inner
        expected = torch.zeros_like(self.x, dtype=torch.float32)
        for ids, weights in zip(self.ids.T, self.topk_weights.T, strict=True):
            expected += weights[:, None] * self.x.gather(1, (columns + ids[:, None]) % self.shape.hidden)
        return torch.equal(out.float(), expected)
