"""`ExpertShard.__torch_dispatch__`: each of PyTorch's operators gives what it would give on the whole tensor.

One that treats each expert separately runs on the local ones. A reduction gathers one value from each rank. Any other
gathers its operands.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenyard.shards.gathering import Copied, gather
from tokenyard.shards.tensor import MULTI_TENSOR_PREFIXES, ExpertShard

_COPIES = {"clone", "_to_copy"}
# These treat each expert separately, as do those that are tagged as pointwise.
_BY_EXPERT = _COPIES | {
    *("detach", "alias", "copy_", "fill_", "zero_", "bmm", "baddbmm", "baddbmm_", "_conj", "_neg_view"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
# These treat each expert separately, unless one of their dimensions is 0.
_ALONG_DIMS = {"transpose", "slice", "select", "split", "unsqueeze", "sum", "mean", "linalg_vector_norm"}
_FACTORIES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
# Applying one of these to the ranks' results gives its result.
_REDUCTIONS = {"sum", "max", "min", "all", "any", "linalg_vector_norm"}
_LIST_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}


class _GatheredView(Tensor):
    """A view of a gathered copy. Writing to it would change no rank's experts."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        in_place = name == "__setitem__" or (name[:3] == "__i" and hasattr(Tensor, "__" + name[3:]))
        in_place = in_place or (name.endswith("_") and not name.endswith("__"))
        written = tree_leaves((args[:1] or list(kwargs.values()) if in_place else (), kwargs.get("out")))
        if any(isinstance(value, cls) for value in written):
            raise RuntimeError(
                "This view of an ExpertShard is a gathered copy, so writing to it would be lost. Write to the "
                "ExpertShard itself, as in weight[index] = value, or to its to_local()."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            if name == "__get__" and function != Tensor.data.__get__:  # type: ignore[attr-defined]
                return result
            memory = {v.untyped_storage().data_ptr() for v in tree_leaves(args) if isinstance(v, cls)}
            return tree_map_only(
                lambda value: type(value) is Tensor and value.untyped_storage().data_ptr() in memory,
                lambda view: view.as_subclass(cls),
                result,
            )


def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name == "set_" and args[1:] and args[1] is args[0]:  # As a new parametrization does.
        return args[0]
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    written = [
        tensor
        for argument in operator._schema.arguments
        if argument.alias_info and argument.alias_info.is_write and argument.name != "found_inf"
        for tensor in tree_leaves(named.get(argument.name))
        if tensor is not None
    ]
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    shards = [tensor for tensor in tensors if isinstance(tensor, ExpertShard)]
    first = shards[0]
    alike = len({(one._coordinator.rank, one._coordinator.size) for one in shards}) == 1
    if alike and all(isinstance(tensor, ExpertShard) for tensor in written):
        if name == "_foreach_norm" and named.get("ord", 2) > 0:
            return _norms(args[0], named.get("ord", 2), named.get("dtype"))
        if name.startswith(MULTI_TENSOR_PREFIXES) and name not in _LIST_REDUCTIONS:
            return _on_lists(operator, args, kwargs, written)
        if name in _FACTORIES:
            return _new_tensor(operator, first, args[1:], kwargs)
        if _is_per_expert(operator, name, named, tensors, shards):
            return _on_local(operator, name, args, kwargs, first, written)
        whole = named.get("dim") is None and not named.get("keepdim") and named.get("ord", 2) > 0
        if name in _REDUCTIONS and len(tensors) == 1 and whole:
            return _reduce(first, lambda values: operator(values, *args[1:], **kwargs))
    return _on_whole(operator, args, kwargs, written)


def _is_per_expert(
    operator: Any, name: str, named: dict[str, Any], tensors: list[Tensor], shards: list[ExpertShard]
) -> bool:
    experts, ndim = len(shards[0]), max(tensor.ndim for tensor in tensors)
    if any(len(shard) != experts or shard.ndim != ndim for shard in shards):
        return False
    if any(tensor.ndim == ndim and len(tensor) not in (1, experts) for tensor in tensors):
        return False
    if name in _ALONG_DIMS:
        dims = tree_leaves([named[key] for key in ("dim", "dim0", "dim1") if named.get(key) is not None])
        return bool(dims) and all(dim % (ndim + (name == "unsqueeze")) for dim in dims)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    return name in _BY_EXPERT or torch.Tag.pointwise in operator.tags or operator is torch.ops.aten.view.dtype


def _part(tensor: Tensor, like: ExpertShard) -> Tensor:
    """This rank's part of an operand. One that is broadcast over the experts stays as it is."""
    if isinstance(tensor, ExpertShard):
        return tensor._local
    return like._part_of(tensor) if tensor.ndim == like.ndim and len(tensor) == len(like) else tensor


@contextlib.contextmanager
def _changing(written: list[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for tensor in written:
            if isinstance(tensor, ExpertShard) and tensor._origin:
                stack.enter_context(tensor._origin.changing(tensor.device))
        yield


def _returned(result: Any, written: list[Tensor]) -> Any:
    """An operator that writes returns what it wrote to."""
    if not written or result is None:
        return result
    return written[0] if isinstance(result, Tensor) else tuple(written)


def _on_local(
    operator: Any, name: str, args: Any, kwargs: dict[str, Any], first: ExpertShard, written: list[Tensor]
) -> Any:
    local_args, local_kwargs = tree_map_only(Tensor, lambda tensor: _part(tensor, first), (args, kwargs))
    with _changing(written):
        result = operator(*local_args, **local_kwargs)
    if written:
        return _returned(result, written)
    origin = first._origin if operator.is_view else None
    registered = first._origin and first._origin.source_of(first._local)
    if name in _COPIES and registered and result.dtype == first.dtype and not result.is_meta:
        origin = Copied(registered, result)
    return tree_map_only(Tensor, lambda local: first._wrap(local, origin), result)


def _on_lists(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    lists = [value for value in args if isinstance(value, list) and len(value) == len(args[0])]
    likes = [
        next(one for one in entries if isinstance(one, ExpertShard)) for entries in zip(*lists, strict=True)
    ]

    def parts(value: Any) -> Any:
        if not any(value is entries for entries in lists):
            return value
        return [
            _part(one, like) if isinstance(one, Tensor) else one
            for one, like in zip(value, likes, strict=True)
        ]

    with _changing(written):
        results = operator(*map(parts, args), **kwargs)
    if operator.overloadpacket.__name__.startswith("_amp_"):
        # Every rank skips the step if any has found an overflow.
        found_inf = args[1]
        found_inf.copy_(gather(likes[0]._coordinator, found_inf.reshape(1), likes[0]._coordinator.size).max())
    return results and [like._wrap(result) for like, result in zip(likes, results, strict=True)]


def _new_tensor(operator: Any, like: ExpertShard, args: Any, kwargs: dict[str, Any]) -> Tensor:
    size, *rest = args
    if len(size) != like.ndim or size[0] != len(like):
        plain: Tensor = operator(like._local, *args, **kwargs)
        return plain
    return like._wrap(operator(like._local, [len(like._local), *size[1:]], *rest, **kwargs))


def _reduce(shard: ExpertShard, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Gathers a value from each rank that has experts. Those are the first ranks."""
    coordinator, local = shard._coordinator, shard._local
    row = reduce(local)[None] if len(local) else reduce(local.new_zeros(1))[None][:0]
    return reduce(gather(coordinator, row, min(len(shard), coordinator.size)).to(shard.device))


def _norms(shards: list[ExpertShard], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    """`_foreach_norm`, with one gather for the whole list."""
    held = [shard._local if shard._local.numel() else shard._local.new_zeros(1) for shard in shards]
    norms = torch._foreach_norm(held, order, dtype)
    coordinator = shards[0]._coordinator
    rows = gather(coordinator, torch.stack(norms)[None], coordinator.size)
    totals = torch.linalg.vector_norm(rows, order, dim=0).to(shards[0].device)
    return [total.to(norm.dtype) for total, norm in zip(totals, norms, strict=True)]


def _on_whole(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    if torch.Tag.inplace_view in operator.tags:
        raise RuntimeError(
            f"{operator} would reshape an ExpertShard in place. Use its full_tensor() or to_local()."
        )
    if operator.namespace == "c10d":
        raise RuntimeError(
            "A collective cannot take an ExpertShard, whose ranks hold different experts. Its gradient is already "
            "the mean over those ranks, so leave it out. To send it elsewhere, use its full_tensor()."
        )
    wholes: dict[int, Tensor] = {}

    def whole(shard: ExpertShard) -> Tensor:
        if id(shard) not in wholes:
            wholes[id(shard)] = shard.full_tensor()
        return wholes[id(shard)]

    whole_args, whole_kwargs = tree_map_only(ExpertShard, whole, (args, kwargs))
    result = operator(*whole_args, **whole_kwargs)
    with _changing(written):
        for tensor in written:
            if isinstance(tensor, ExpertShard):
                tensor._local.copy_(tensor._part_of(wholes[id(tensor)]))
    if operator.is_view:
        return tree_map_only(Tensor, lambda view: view.as_subclass(_GatheredView), result)
    return _returned(result, written)
