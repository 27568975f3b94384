"""What the backward operators of the GEMMs share. Each gives the seven results of the native Gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._groups import Groups
from tokenyard._ops.autograd import Needs, Tensors
from tokenyard._ops.operands import ExpertWeights, Operand, native_groups


class Wanted(NamedTuple):
    """As the native Wanted."""

    rows: bool
    weights: bool
    gate_up: bool
    down: bool
    biases: bool


def wanted_of(needs: Needs) -> Wanted:
    """From those of inputs that begin in the order of the native Gradients."""
    rows, weights, gate_up, up, down, gate_up_bias, down_bias, *_ = needs
    return Wanted(rows, weights, gate_up or up, down, gate_up_bias or down_bias)


def dense(grad: Tensor) -> Tensor:
    """A sum's gradient has no strides, and the kernels read rows much faster than that."""
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def as_weights_type(grad: Tensor, *operands: Operand) -> Tensor:
    """Quantised rows may give another type than their plain weights have, which is that of a backward pass."""
    return dense(grad.to(next((operand.dtype for operand in operands if not operand.format), grad.dtype)))


def clear_unused(rows: Tensor | None, groups: Groups, sms: int | None) -> None:
    if rows is not None:
        _C.clear_unused_rows(
            _bridge.view("rows", rows), native_groups(groups), _bridge.context(rows.device, sms)
        )


def inside_groups(groups: Groups, capacity: int) -> Tensor:
    """Whether each row is in a group."""
    starts, ones = groups.starts, torch.ones_like(groups.starts)
    edges = torch.cat([starts, starts + groups.counts]).clamp(0, capacity)
    return starts.new_zeros(capacity + 1).index_add_(0, edges, torch.cat([ones, -ones])).cumsum(0)[:-1] > 0


def outside_groups(grad: Tensor, groups: Groups) -> Tensor:
    """The gradient of what `out` held before: only its rows in no group are still there."""
    return grad.masked_fill(inside_groups(groups, grad.shape[0])[:, None], 0)


def empty_for_stack(grad: Tensor, w: Operand | None, wanted: bool) -> Tensor | None:
    if w is None or not wanted:
        return None
    groups, n, k = w.shape
    transposed = not w.format and w.data.stride(1) < w.data.stride(2)
    return grad.new_empty(groups, k, n).mT if transposed else grad.new_empty(groups, n, k)


def empty_for(tensor: Tensor | None, wanted: bool) -> Tensor | None:
    return tensor.new_empty(tensor.shape) if tensor is not None and wanted else None


def empty_for_experts(grad: Tensor, experts: ExpertWeights, wanted: Wanted) -> Tensors:
    """The last five results."""
    return (
        empty_for_stack(grad, experts.gate_up, wanted.gate_up),
        empty_for_stack(grad, experts.up, wanted.gate_up),
        empty_for_stack(grad, experts.down, wanted.down),
        empty_for(experts.gate_up_bias, wanted.biases),
        empty_for(experts.down_bias, wanted.biases),
    )
