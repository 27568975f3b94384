"""The experts with a callable activation, as GEMMs that autograd and compilers can follow."""

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._ops.experts import Experts
from tokenyard._ops.gemm import GroupedGemm
from tokenyard._ops.gradients import inside_groups
from tokenyard._ops.operands import Operand


def weighs_in_experts(dtype: torch.dtype) -> bool:
    """Rather than in combine, as the native `moe` does. In float16, a result may fit only once it is weighted."""
    return dtype == torch.float16


def _check(intermediate: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> None:
    name = "the activation's result"
    _bridge.require_tensor(name, intermediate)
    if list(intermediate.shape) != shape or intermediate.device != device:
        raise ValueError(
            f"{name} has shape {list(intermediate.shape)} on {intermediate.device}, "
            f"but must be [capacity, inner] = {shape} on {device}."
        )
    if intermediate.dtype != dtype:
        raise TypeError(f"{name} is {intermediate.dtype}, but must be {dtype}.")


def run_unfused(call: Experts) -> Tensor:
    """The activation sees every row, and may have parameters of its own, so the rows in no group are cleared."""
    experts, groups, weights, dtype = call.experts, call.groups, call.weights, call.result_type
    assert experts.custom_activation is not None
    *first, down = experts.stacks
    whole_bias = experts.gate_up_bias
    biases = [None] * len(first) if whole_bias is None else whole_bias.chunk(len(first), 1)
    parts = [
        GroupedGemm(
            call.rows, w, groups, bias, experts.format, call.sms, dtype=dtype if w.format else w.dtype
        ).apply()[0]
        for w, bias in zip(first, biases, strict=True)
    ]
    intermediate = experts.custom_activation(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
    device, down_type = call.rows.data.device, dtype if down.format else down.dtype
    if torch.is_autocast_enabled(device.type) and isinstance(intermediate, Tensor):
        intermediate = intermediate.to(down_type)
    _check(intermediate, [call.rows.shape[0], down.shape[2]], down_type, device)

    second = GroupedGemm(Operand(intermediate), down, groups, experts.down_bias, experts.format, call.sms)
    if down_type == dtype and (weights is None or weighs_in_experts(dtype)):
        second.out, second.weights = call.out, weights
        y: Tensor = second.apply()[0]
        return y
    y = second.apply()[0]
    inside = inside_groups(groups, len(y))
    y = (y if weights is None else y * weights.where(inside, 0)[:, None]).to(dtype)
    return y if call.out is None else call.out.copy_(y.where(inside[:, None], call.out))
