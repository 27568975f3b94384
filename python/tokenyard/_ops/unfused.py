"""The experts with a callable activation, as products that autograd and compilers can follow."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._ops.gradients import inside_groups
from tokenyard._ops.moe import weighs_in_experts
from tokenyard.gemm import Groups, multiply
from tokenyard.quantized import Quantized


def _type_beside(w: Tensor | Quantized, result: torch.dtype) -> torch.dtype:
    return result if isinstance(w, Quantized) else w.dtype


def _check(middle: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> None:
    name = "the activation's result"
    _bridge.require_tensor(name, middle)
    if list(middle.shape) != shape or middle.device != device:
        raise ValueError(
            f"{name} has shape {list(middle.shape)} on {middle.device}, "
            f"but must be [capacity, inner] = {shape} on {device}."
        )
    if middle.dtype != dtype:
        raise TypeError(f"{name} is {middle.dtype}, but must be {dtype}.")


def experts(
    rows: Tensor | Quantized,
    stacks: list[Tensor | Quantized],
    biases: list[Tensor | None],
    groups: Groups,
    activation: Callable[[Tensor], Tensor],
    weights: Tensor | None,
    format: str | None,
    out: Tensor | None,
    dtype: torch.dtype,
    sms: int | None,
) -> Tensor:
    """`stacks` are the one or two of the first product, then `down`. The result has type `dtype`.

    The activation sees every row, and may have parameters of its own, so the rows in no group are cleared.
    """
    *first, down = stacks
    gate_up_bias, down_bias = biases
    first_biases = [None] * len(first) if gate_up_bias is None else gate_up_bias.chunk(len(first), 1)
    parts = [
        multiply(rows, w, groups, bias, format, sms, dtype=_type_beside(w, dtype), clear=True)
        for w, bias in zip(first, first_biases, strict=True)
    ]
    middle = activation(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
    if torch.is_autocast_enabled(rows.device.type) and isinstance(middle, Tensor):
        middle = middle.to(_type_beside(down, dtype))
    _check(middle, [rows.shape[0], down.shape[2]], _type_beside(down, dtype), rows.device)
    if middle.dtype == dtype and (weights is None or weighs_in_experts(dtype)):
        return multiply(middle, down, groups, down_bias, format, sms, out=out, clear=True, weights=weights)
    y = multiply(middle, down, groups, down_bias, format, sms, clear=True)
    inside = inside_groups(groups.starts, groups.counts, len(y))
    y = (y if weights is None else y * weights.where(inside, 0)[:, None]).to(dtype)
    return y if out is None else out.copy_(y.where(inside[:, None], out))
