"""Gradient clipping for a model whose parameters are sharded in several ways, each kind with a norm of its own."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tokenyard.shards.dtensor import gather_dtensor


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of plain tensors, ExpertShards and DTensors. Every rank calls it.

    Args:
        parameters: tensors of any shapes and on any meshes, whose `.grad`s are scaled in place. A plain tensor
            counts as the same on all ranks.
        max_norm: float, the largest norm that the gradients may have together.
        norm_type: float, the order of the norm, or `inf`.
        error_if_nonfinite: bool, whether to raise if the norm is NaN or infinite.

    Returns:
        A scalar tensor, the same on every rank: the norm of the whole model's gradient before clipping.
    """
    kinds: dict[object, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := parameter.grad) is not None:
            kinds.setdefault((type(grad), getattr(grad, "device_mesh", None)), []).append(grad)
    if not kinds:
        return torch.tensor(0.0)
    norms = [gather_dtensor(torch.nn.utils.get_total_norm(grads, norm_type)) for grads in kinds.values()]
    norms = [norm.to(norms[0].device) for norm in norms]
    total = torch.nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grads in kinds.values():
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return total
