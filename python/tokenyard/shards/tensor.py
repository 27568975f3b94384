"""A tensor with the shape of all the experts, which holds only this rank's."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tokenyard.group import default_experts
from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.gathering import Copied, Registered, gather

# Of the operators that take lists of tensors, as optimisers use them.
MULTI_TENSOR_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")


class ExpertShard(Tensor):
    """A sharded expert weight, its gradient or its optimiser state. `MoE` and `shard_experts` make these.

    Its first dimension is spread over the ranks, as by DTensor's `Shard(0)`. Unlike a DTensor it mixes with plain
    tensors, which count as the same on every rank, so DDP, clipping and fused optimisers take a model that has both.

    Args:
        local: `[local experts, ...]` of any type, this rank's part.
        experts: int, the size of the whole tensor's first dimension.
        coordinator: the model's `Coordinator`, through which the ranks agree to gather or change the tensor.
        origin: what lets one rank gather it alone (see gathering.py), or None if all ranks must take part.
    """

    _local: Tensor
    _coordinator: Coordinator
    _origin: Registered | Copied | None

    def __new__(
        cls, local: Tensor, experts: int, coordinator: Coordinator, origin: Registered | Copied | None = None
    ) -> "ExpertShard":
        # A view shares its base's version counter, which an inference tensor lacks.
        with torch.inference_mode(local.is_inference()):
            shard = Tensor._make_wrapper_subclass(
                cls, (experts, *local.shape[1:]), local.stride(), dtype=local.dtype, device=local.device
            )
        shard._local, shard._coordinator, shard._origin = local, coordinator, origin
        return shard

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def _of(cls, name: str, values: Tensor, experts: int, coordinator: Coordinator) -> "ExpertShard":
        """Makes a shard from another shard, from all the experts, or from this rank's. `name` is for errors."""
        share = default_experts(experts, coordinator.rank, coordinator.size)
        if isinstance(values, ExpertShard) and values.local_experts == share:
            values = values._local
        elif len(values) == experts:
            whole = values.full_tensor() if isinstance(values, ExpertShard) else values
            values = whole[share.start : share.stop].clone()
        elif len(values) != len(share):
            raise ValueError(f"{name} has {len(values)} experts, but the layer has {experts}.")
        return cls(values, experts, coordinator)

    @property
    def local_experts(self) -> range:
        """The part of the first dimension that this rank holds."""
        return default_experts(self.shape[0], self._coordinator.rank, self._coordinator.size)

    def to_local(self) -> Tensor:
        """Returns `[local experts, ...]`, a plain tensor that shares this one's memory. It is differentiable."""
        return local(self)

    def full_tensor(self, device: torch.device | str | None = None) -> Tensor:
        """Gathers a copy of all the experts. It is not differentiable.

        Any rank can ask alone for a parameter or optimiser state. For anything else, every rank makes the call.

        Args:
            device: a `torch.device` or str for the result. By default it is this tensor's.

        Returns:
            `[experts, ...]`, a plain tensor of this one's type.
        """
        registered = self._origin.source_of(self._local) if self._origin else None
        whole = gather(self._coordinator, self._local, self.shape[0], registered)
        return whole.to(device or self._local.device)

    def _part_of(self, whole: Tensor) -> Tensor:
        """This rank's experts of a plain tensor that has them all."""
        experts = self.local_experts
        return whole[experts.start : experts.stop]

    def _wrap(self, local: Tensor, origin: Registered | Copied | None = None) -> "ExpertShard":
        """A shard of as many experts as this one, whose local part is `local`."""
        return type(self)(local, self.shape[0], self._coordinator, origin)

    def _register(self, key: int) -> None:
        """Lets the other ranks ask for this tensor, which has the same `key` on each."""
        self._origin = Registered(self._coordinator, key, self._local, self.shape[0])

    @property
    def data(self) -> Tensor:
        """As `Tensor.data`. It can be set to another shard, or to a plain `[experts, ...]` tensor."""
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if new.shape[:1] != self.shape[:1]:
            raise ValueError(
                f"data has shape {list(new.shape)}, but must start with all {len(self)} experts."
            )
        values = new._local if isinstance(new, ExpertShard) else self._part_of(new.detach()).clone()
        origin = self._origin
        if not isinstance(origin, Registered):
            self._hold(values)
            self._origin = None
        elif origin.source_of(values) is None:
            moved = isinstance(new, ExpertShard) and new._origin and new._origin.source_of(values) is origin
            with origin.changing(values.device, values=not moved):
                if origin.local is self._local:
                    origin.local = values
                self._hold(values)

    def _hold(self, values: Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, self._wrap(values))  # type: ignore[attr-defined]
        self._local = values

    def data_ptr(self) -> int:
        """Raises, so that no kernel takes this rank's experts for all of them. Use `to_local().data_ptr()`."""
        # How PyTorch 2.11's async_save tells that a tensor's memory is in its attributes.
        if sys._getframe(1).f_code.co_name == "_offload_tensor":
            return 0
        raise RuntimeError(
            "An ExpertShard holds only this rank's experts, so other libraries' kernels cannot take it. Give them "
            "to_local(), or use the optimisers of torch.optim."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"ExpertShard(shape={list(self.shape)}, local_experts={self.local_experts}, local={self._local})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.no_grad():
            other = self.clone()
        if isinstance(self, nn.Parameter):
            other = nn.Parameter(other, self.requires_grad)
            if isinstance(self._origin, Registered) and isinstance(other, ExpertShard):
                with self._coordinator.changing(self._local.device, values=False):
                    other._register(self._coordinator.key_of_copy(self._origin.key))
        else:
            other.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved is the whole tensor, so it opens on any number of ranks and without tokenyard."""
        whole = self.full_tensor("cpu")
        if isinstance(self, nn.Parameter):
            whole = nn.Parameter(whole, self.requires_grad)
        return whole.__reduce_ex__(protocol)

    # The next three are how torch.distributed.checkpoint finds a tensor's parts.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size([self.local_experts.start] + [0] * (self.ndim - 1))
        return [ChunkStorageMetadata(offsets, self._local.shape)] if self.local_experts else []

    def __create_write_items__(self, fqn: str, value: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties.create_from_tensor(self._local)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self._local

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ == "__get__":
                return function(*args)
        from tokenyard.shards import torch_function

        return torch_function.call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from tokenyard.shards import torch_dispatch

        with torch._C.DisableTorchFunctionSubclass():
            return torch_dispatch.call(operator, args, kwargs or {})


class _ToLocal(torch.autograd.Function):
    """A local gradient sums every rank's tokens. Data parallelism takes the mean of the ranks' losses."""

    @staticmethod
    def forward(ctx: Any, shard: ExpertShard) -> Tensor:
        ctx.kind, ctx.experts, ctx.coordinator = type(shard), shard.shape[0], shard._coordinator
        # So that autograd notices a change between the two passes.
        ctx.save_for_backward(shard)
        return shard._local.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        _ = ctx.saved_tensors
        return ctx.kind(grad / ctx.coordinator.size, ctx.experts, ctx.coordinator)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of an ExpertShard, or any other tensor as it is."""
    if not isinstance(tensor, ExpertShard):
        return tensor
    if torch.is_grad_enabled() and tensor.requires_grad:
        part: Tensor = _ToLocal.apply(tensor)  # type: ignore[no-untyped-call]
        return part
    return tensor._local


# As DTensor does. Otherwise one shard would take the whole model off the optimisers' fast path.
optimizer._foreach_supported_types.append(ExpertShard)
_foreach_utils._foreach_supported_types.append(ExpertShard)  # type: ignore[arg-type]
