"""What the backward operators of the products share. Each gives the seven results of the native Gradients."""

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.operands import Operand, like, native_groups
from tokenyard._ops.operator import Arguments, Results

RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"


def clear_unused(rows: Tensor | None, a: Arguments) -> None:
    if rows is not None:
        _C.clear_unused_rows(
            _bridge.view("rows", rows), native_groups(a), _bridge.context(rows.device, a.sms)
        )


def inside_groups(starts: Tensor, counts: Tensor, capacity: int) -> Tensor:
    """Whether each row is in a group."""
    ones = torch.ones_like(starts)
    edges = torch.cat([starts, starts + counts]).clamp(0, capacity)
    return starts.new_zeros(capacity + 1).index_add_(0, edges, torch.cat([ones, -ones])).cumsum(0)[:-1] > 0


def outside_groups(grad: Tensor, a: Arguments) -> Tensor:
    """The gradient of what `out` held before: only its rows in no group are still there."""
    return grad.masked_fill(inside_groups(a.starts, a.counts, grad.shape[0])[:, None], 0)


def as_weights_type(grad: Tensor, *operands: Operand) -> Tensor:
    """Quantised rows may give another type than their plain weights have, which is that of a backward pass."""
    return grad.to(next((operand[0].dtype for operand in operands if len(operand) == 1), grad.dtype))


def empty_weights(grad: Tensor, operand: Operand, format: int) -> Tensor:
    groups, n, k = like(operand, format).shape
    transposed = not format and operand[0].stride(1) < operand[0].stride(2)
    return grad.new_empty(groups, k, n).mT if transposed else grad.new_empty(groups, n, k)


def empty_experts(a: Arguments) -> Results:
    """The last five results."""
    _, _, gate_up, down, biases = a.wanted
    stacks = zip((a.gate_up, a.up, a.down), a.weight_formats, (gate_up, gate_up, down), strict=True)
    return (
        *(empty_weights(a.grad, w, format) if w and wanted else None for w, format, wanted in stacks),
        *(b.new_empty(b.shape) if b is not None and biases else None for b in (a.gate_up_bias, a.down_bias)),
    )


def wanted_of(needed: set[str], rows: str, weights: str) -> list[bool]:
    """In the order of the native Wanted."""
    kinds = ({rows}, {weights}, {"gate_up", "up"}, {"down"}, {"gate_up_bias", "down_bias"})
    return [bool(needed & names) for names in kinds]
