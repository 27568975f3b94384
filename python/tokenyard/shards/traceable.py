"""An `ExpertShard` that `torch.compile` can take as the input of a graph."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.tensor import ExpertShard, local


class TraceableShard(ExpertShard):
    """It is a class apart because `nn.Module.to` swaps such tensors, which drops their origin and their hooks.

    So its module has to convert it itself.
    """

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, Coordinator]]:
        return ["_local"], (self.shape[0], self._coordinator)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[int, Coordinator], size: object, stride: object
    ) -> ExpertShard:
        return TraceableShard(parts["_local"], *context)

    def _stable_hash_for_caching(self) -> str:
        """What a cached graph depends on."""
        return repr(
            (
                self.shape,
                self.dtype,
                self.device,
                self.requires_grad,
                self._local.shape,
                self._coordinator.size,
            )
        )


def traced_local(tensor: Tensor) -> Tensor:
    """`local`, which Dynamo leaves for AOTAutograd to trace."""
    return local(tensor)


def allow_tracing() -> None:
    """It imports the compiler, which takes a second or two. An optimiser does that anyway."""
    torch.compiler.allow_in_graph(traced_local)


_kind: Any = TraceableShard
optimizer._foreach_supported_types.append(_kind)
_foreach_utils._foreach_supported_types.append(_kind)
