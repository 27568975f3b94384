"""Identifies a weight by its memory, since programs pass a fresh view or cast of the same weight in each call."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard.quantized import Quantized, parts_of

# The autograd nodes of a cast and of a clone.
_COPIES = ("ToCopyBackward0", "CloneBackward0")


class Span(NamedTuple):
    """The bytes of a storage that a tensor spans."""

    storage: int
    begin: int
    end: int


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are all in its own storage."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and torch._C._has_storage(tensor)
    )


def span_of(tensor: Tensor) -> Span:
    if not is_plain(tensor):
        return Span(id(tensor), 0, 0)
    begin = int(tensor.storage_offset())
    last = begin + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = last + 1 if tensor.numel() else begin
    return Span(id(tensor.untyped_storage()), begin * tensor.itemsize, end * tensor.itemsize)


def is_within(span: Span, others: list[Span]) -> bool:
    """Whether `others` together cover all of `span`."""
    reached, found = span.begin, False
    for other in sorted(other for other in others if other.storage == span.storage):
        if other.begin <= reached <= other.end:
            reached, found = other.end, True
    return found and reached >= span.end


def tensors_of(weight: Tensor | Quantized) -> list[Tensor]:
    """The tensors that hold a weight: itself, or its elements and its scales."""
    return [weight] if isinstance(weight, Tensor) else list(parts_of(weight).values())


def base_of(weight: Tensor) -> Tensor:
    """The tensor with the same experts that `weight` is a view or a cast of, or else itself."""
    base = weight._base
    if base is not None and base.shape[:1] == weight.shape[:1] and base.stride()[:1] == weight.stride()[:1]:
        shared = torch._C._has_storage(weight) and base.untyped_storage() is weight.untyped_storage()
        weight = base if shared else weight
    node = weight.grad_fn
    while node is not None and node.name() in _COPIES:
        node = node.next_functions[0][0]
    return getattr(node, "variable", weight)
