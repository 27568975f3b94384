"""Lets `moe` take sharded weights, DTensors or ExpertShards, by giving it this rank's experts as a plain tensor."""

import operator
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokenyard._ops.endpoint import _live
from tokenyard.shards.tensor import ExpertShard, local

if TYPE_CHECKING:
    from tokenyard.exchange import Exchange


class _MeanGradient(torch.autograd.Function):
    """The identity, whose gradient is divided by the number of ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(value, module.DTensor)


def gather_dtensor(tensor: Any) -> Tensor:
    """A DTensor's whole value, or any other tensor as it is."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def is_sharded(weight: object) -> bool:
    if type(weight) in (Tensor, torch.nn.Parameter):
        return False
    return isinstance(weight, ExpertShard) or is_dtensor(weight)


def local_experts(name: str, weight: Any, exchange: "Exchange | None") -> Any:
    """The exchange's local experts of a DTensor or an ExpertShard. Anything else is returned as it is.

    The gradient is that of the mean loss over the ranks of the tensor's mesh, as DDP and FSDP give other parameters.
    """
    if isinstance(weight, ExpertShard):
        if exchange is None or exchange.local_experts != list(weight.local_experts):
            raise ValueError(
                f"{name} holds experts {list(weight.local_experts)}, so it needs their exchange."
            )
        return local(weight)
    if not is_dtensor(weight):
        return weight
    from torch.distributed import tensor as dtensors

    mesh, size, rank = weight.device_mesh, exchange.size if exchange else 1, exchange.rank if exchange else 0
    by_expert = [dim for dim, placement in enumerate(weight.placements) if placement.is_shard(0)]
    # Any other sharding, such as FSDP's, is gathered.
    dim = next((dim for dim in reversed(by_expert) if mesh.size(dim) == size), None)
    if size > 1 and (dim is None or mesh.get_local_rank(dim) != rank):
        raise ValueError(
            f"{name} is a DTensor with placements {weight.placements} on a mesh of shape {list(mesh.shape)}, but "
            f"must have Shard(0) on the mesh dimension that holds the exchange's {size} ranks."
        )
    if exchange is not None:
        _require_chunks(name, operator.index(len(weight)), operator.index(exchange._endpoint.sizes[0]))
    held = [dtensors.Shard(0) if other == dim else dtensors.Replicate() for other in range(mesh.ndim)]
    gradients = [dtensors.Shard(0) if other == dim else dtensors.Partial() for other in range(mesh.ndim)]
    part = weight.redistribute(placements=held).to_local(grad_placements=gradients)
    if isinstance(part, torch.distributed._functional_collectives.AsyncCollectiveTensor):
        part = part.wait()
    return _MeanGradient.apply(part, mesh.size()) if part.requires_grad else part  # type: ignore[no-untyped-call]


def _require_chunks(name: str, experts: int, handle: int) -> bool:
    """A DTensor splits as torch.chunk does, which is not an exchange's default if the experts do not divide evenly."""
    exchange = _live[handle].native
    placement = exchange.placement
    step = -(-experts // len(placement))
    chunks = [list(range(experts)[rank * step : (rank + 1) * step]) for rank in range(len(placement))]
    lost = exchange.excluded
    if any(own != chunks[rank] for rank, own in enumerate(placement) if rank not in lost):
        raise ValueError(
            f"{name} is a DTensor, which gives the ranks other experts than the exchange does. "
            f"Make the exchange with placement={chunks}."
        )
    return True


# What assume_constant_result does, without importing the compiler.
_require_chunks._dynamo_marked_constant = True  # type: ignore[attr-defined]
