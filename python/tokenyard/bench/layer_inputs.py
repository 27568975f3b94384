"""Random experts and tokens for the table of whole layers, and the float64 results that it checks against."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench.gemm_inputs import random_bf16, random_experts
from tokenyard.layer import Weight
from tokenyard.models import Model
from tokenyard.quantized import parts_of

ZERO_POINTS = "_zp"  # Ends the table's name for INT4 weights that have them.
_SAMPLE = 32  # How many tokens of a batch are checked.


class Tokens(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


def sample(rows: Tensor) -> Tensor:
    """A copy of the rows that are checked, which are spread evenly from the first to the last."""
    count = min(len(rows), _SAMPLE)
    return rows[torch.linspace(0, len(rows) - 1, count, device=rows.device).round().long()]


class _Dequantized:
    """A stack's experts in float64, one at a time, since all of them would not fit."""

    def __init__(self, stack: ty.Quantized) -> None:
        self.stack = stack

    def __len__(self) -> int:
        return self.stack.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        return self.stack[expert].dequantize(torch.float64)


def stored_tensors(stack: Weight) -> dict[str, Tensor]:
    """By their names in `Quantized`."""
    return {"data": stack} if isinstance(stack, Tensor) else parts_of(stack)


class Experts(NamedTuple):
    """A layer's weights as a checkpoint has them. tokenyard and every peer load the same ones."""

    model: Model
    format: str
    gate_up: Weight
    down: Weight
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def options(self) -> dict[str, Any]:
        """For `moe`."""
        biases = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        return {"activation": self.model.activation, **biases}

    @property
    def expert_bytes(self) -> float:
        parts = (part for stack in (self.gate_up, self.down) for part in stored_tensors(stack).values())
        return sum(part.nbytes for part in parts) / self.model.experts

    def exact(self, batches: Sequence[Tokens]) -> Sequence[Tensor]:
        """The results of each batch's sample, in float64. All at once, so that an expert is dequantised once."""
        samples = [Tokens(*map(sample, batch)) for batch in batches]
        x, ids, weights = map(torch.cat, zip(*samples, strict=True))
        stacks: list[Any] = [
            stack if isinstance(stack, Tensor) else _Dequantized(stack) for stack in (self.gate_up, self.down)
        ]
        out = _reference.moe(x.double(), ids, weights, *stacks, **self.options)
        return torch.split(out, [len(one.x) for one in samples])


def _stored(stack: Tensor, format: str) -> Weight:
    if format == "bf16":
        return stack
    values = ty.quantize(stack, format.removesuffix(ZERO_POINTS))
    if not format.endswith(ZERO_POINTS):
        return values
    zero_points = torch.randint_like(values.scales, 7, 10, dtype=torch.uint8)
    return ty.Quantized(values.data, values.scales, values.format, zero_points=zero_points)


def random_layer(model: Model, format: str) -> Experts:
    """gpt-oss has biases."""
    stacks = random_experts(model, ranks=1)
    has_biases = model.activation.kind == "gpt_oss"
    biases = [random_bf16(*stack.shape[:2], std=0.1) if has_biases else None for stack in stacks]
    gate_up, down = (_stored(stack, format) for stack in stacks)
    return Experts(model, format, gate_up, down, *biases)
