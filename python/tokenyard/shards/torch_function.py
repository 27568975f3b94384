"""What an ExpertShard does above autograd: it meets DTensors, lists of mixed tensors and replicated parameters."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenyard.shards.tensor import ExpertShard

# How adapters such as LoRA join a weight.
_BY_EXPERT = {"add", "sub", "mul", "baddbmm", "__add__", "__radd__", "__sub__", "__mul__", "__rmul__"}


class _FromReplicated(torch.autograd.Function):
    """The gradient is zero for other ranks' experts, and the mean over ranks is right, as DDP takes it."""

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


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(value, module.DTensor)


def replicated(tensor: Any) -> Tensor:
    """A DTensor's whole value, or any other tensor as it is."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) and isinstance(args[0], list | tuple):
        return _in_two_lists(function, args, kwargs)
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
    return _below(function, args, kwargs)


def _below(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) + len(kwargs) > 1 and "torch.distributed.tensor" in sys.modules and _computes(function):
        args, kwargs = tree_map_only(Tensor, replicated, (args, kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _computes(function: Callable[..., Any]) -> bool:
    """Autograd's own functions take tensors by identity."""
    return not (getattr(function, "__module__", None) or "").startswith("torch.autograd")


def _in_two_lists(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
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
        found = _below(function, *picked) if wanted else function(*picked[0], **picked[1])
        for index, result in zip(indices, found or (), strict=False):
            results[index] = result
    return tuple(results)
