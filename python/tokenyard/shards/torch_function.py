"""`ExpertShard.__torch_function__`: what has to happen above autograd, before an operator reaches torch_dispatch.py.

It gathers DTensor operands, splits a multi-tensor call into its shards and its other tensors, and takes this rank's
part of a plain parameter that has all the experts, so that the parameter gets its gradient.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenyard.shards.dtensor import gather_dtensor
from tokenyard.shards.tensor import MULTI_TENSOR_PREFIXES, ExpertShard

# The functions by which adapters such as LoRA are added to a weight.
_BY_EXPERT = {"add", "sub", "mul", "baddbmm", "__add__", "__radd__", "__sub__", "__mul__", "__rmul__"}


class _FromReplicated(torch.autograd.Function):
    """This rank's experts of a plain tensor, as a shard.

    The gradient is zero for the other experts, and is scaled so that DDP's mean over the ranks is the whole gradient.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, like: ExpertShard) -> ExpertShard:
        return like._wrap(like._part_of(whole.detach()))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if not isinstance(grad, ExpertShard):
            return grad, None
        whole = grad._local.new_zeros(grad.shape)
        torch.mul(grad._local, grad._coordinator.size, out=grad._part_of(whole))
        return whole, None


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name.startswith(MULTI_TENSOR_PREFIXES) and isinstance(args[0], list | tuple):
        return _multi_tensor(function, args, kwargs)
    if name == "__setitem__" and isinstance(args[0], ExpertShard):
        whole = args[0].full_tensor()
        whole[args[1]] = args[2]
        args[0].copy_(whole)
        return None
    if name in _BY_EXPERT and torch.is_grad_enabled():
        like = next(value for value in tree_leaves((args, kwargs)) if isinstance(value, ExpertShard))

        def shard(tensor: Tensor) -> Any:
            by_expert = tensor.ndim == like.ndim and len(tensor) == len(like)
            plain = type(tensor) in (Tensor, torch.nn.Parameter)
            return _FromReplicated.apply(tensor, like) if plain and by_expert else tensor  # type: ignore[no-untyped-call]

        args, kwargs = tree_map_only(Tensor, shard, (args, kwargs))
    return _redispatch(function, args, kwargs)


def _redispatch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) + len(kwargs) > 1 and "torch.distributed.tensor" in sys.modules and _takes_values(function):
        args, kwargs = tree_map_only(Tensor, gather_dtensor, (args, kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _takes_values(function: Callable[..., Any]) -> bool:
    """False for autograd's own functions, which know a tensor by its identity."""
    return not (getattr(function, "__module__", None) or "").startswith("torch.autograd")


def _multi_tensor(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A multi-tensor operator, once for the entries that have a shard and once for the rest."""
    count = len(args[0])

    def is_list(value: object) -> bool:
        return isinstance(value, list | tuple) and len(value) == count

    lists = [value for value in (*args, *kwargs.values()) if is_list(value)]
    sharded = [any(isinstance(entries[index], ExpertShard) for entries in lists) for index in range(count)]
    results = list(args[0])
    for wanted in (True, False):
        if not (indices := [index for index in range(count) if sharded[index] == wanted]):
            continue

        def pick(value: Any, indices: list[int] = indices) -> Any:
            return [value[index] for index in indices] if is_list(value) else value

        picked = [pick(value) for value in args], {name: pick(value) for name, value in kwargs.items()}
        found = _redispatch(function, *picked) if wanted else function(*picked[0], **picked[1])
        for index, result in zip(indices, found or (), strict=False):
            results[index] = result
    return tuple(results)
