"""The operator that quantises a weight for FP8 training: for the forward GEMM and the input gradient's, in one pass."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.operands import ExpertWeights, Operand
from tokenyard._ops.operator import Operator, Results, register

_BLOCK, _ROW_BYTES = 128, 16


def quantize_both_ways(w: Tensor, context: Any) -> Results:
    """The elements and the scales of `w`, and then those of its transpose."""
    made = _C.quantize_for_training(_bridge.view("w", w), context)
    return tuple(part for data, scales, _ in made for part in (data, scales))


@dataclass
class Blocks:
    """An `"fp8_block"` weight, in fewer of an operator's arguments than an Operand takes."""

    data: Tensor
    scales: Tensor

    def operand(self) -> Operand:
        return Operand(self.data, "fp8_block", self.scales)


def _empty_blocks(w: Tensor) -> tuple[Tensor, Tensor]:
    experts, n, k = w.shape
    step = (k + _ROW_BYTES - 1) // _ROW_BYTES * _ROW_BYTES
    blocks = [(size + _BLOCK - 1) // _BLOCK for size in (n, k)]
    data = w.new_empty_strided(w.shape, (n * step, step, 1), dtype=torch.uint8)
    return data, w.new_empty(experts, *blocks, dtype=torch.float32)


@register("quantize_for_training", results=4, differentiable=0)
@dataclass
class QuantizeForTraining(Operator):
    w: Tensor
    sms: int | None

    def run(self) -> Results:
        return quantize_both_ways(self.w, _bridge.context(self.w.device, self.sms))

    def fake(self) -> Results:
        return *_empty_blocks(self.w), *_empty_blocks(self.w.mT)


@dataclass
class Transposed:
    """The weights of the input gradients' GEMMs."""

    gate_up: Blocks
    up: Blocks | None
    down: Blocks


def quantize_experts(experts: ExpertWeights, sms: int | None) -> tuple[ExpertWeights, Transposed]:
    """From plain weights."""

    def both_ways(w: Operand) -> tuple[Operand, Blocks]:
        made = QuantizeForTraining(w.data, sms).through_dispatcher()
        return Blocks(*made[:2]).operand(), Blocks(*made[2:])

    gate_up, down = both_ways(experts.gate_up), both_ways(experts.down)
    up = (None, None) if experts.up is None else both_ways(experts.up)
    return replace(experts, gate_up=gate_up[0], up=up[0], down=down[0]), Transposed(
        gate_up[1], up[1], down[1]
    )
