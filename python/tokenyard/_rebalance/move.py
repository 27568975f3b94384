"""The tensors that one rebalance changes on this rank.

Arriving experts are held apart until every rank has its own. `commit` then changes the tensors in place, in size too,
so that modules and optimisers keep them. It cannot fail for lack of memory, so either all change or none does.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenyard._rebalance.memory import Span, base_of, is_plain, span_of, tensors_of
from tokenyard._rebalance.tracking import Use, UsedWeights
from tokenyard._rebalance.transfers import Transfer
from tokenyard.quantized import Quantized, parts_of


class _Stack:
    """One `[local experts, ...]` block of memory, and all the tensors that view exactly it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensors = [tensor]
        self.data = tensor.detach()
        self.resized: Tensor | None = None  # If the number of experts changes.
        self.arrived: list[tuple[Transfer, Tensor]] = []

    def allocate_resized(self, groups: int) -> None:
        """For a new number of experts, each laid out as it is now."""
        data = self.data
        order = (0, *sorted(range(1, data.ndim), key=data.stride, reverse=True))
        with torch.inference_mode(False):
            shape = (groups, *data.shape[1:])
            self.resized = torch.empty_permuted(shape, order, dtype=data.dtype, device=data.device)

    def fill(self, target: Tensor) -> None:
        with torch.inference_mode(target.is_inference()):
            for one, values in self.arrived:
                target[one.target_group].copy_(values)
        self.arrived = []

    def commit(self) -> None:
        if self.resized is None:
            self.fill(self.data)
            return
        for tensor in filter(_can_resize, self.tensors):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.set_(self.resized)  # type: ignore[call-overload]


def _can_resize(tensor: Tensor) -> bool:
    of_parameter = tensor._base is not None and tensor._base.requires_grad
    lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.is_leaf and base_of(tensor) is tensor and not (of_parameter or lazy)


def geometry_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that read the same memory in the same way."""
    if not is_plain(tensor):
        return (id(tensor),)
    return span_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.is_conj()


class Move:
    """All that one rebalance changes on this rank."""

    def __init__(self, used: UsedWeights, experts: list[int]) -> None:
        self.experts = experts
        self.stacks: dict[object, _Stack] = {}
        self.uses: dict[int, Use] = {}  # Of the tensors that calls have used, by their ids.
        self.quantized: dict[Quantized, list[_Stack]] = {}
        self._used = used

    def add(self, weight: Tensor | Quantized) -> None:
        stacks = []
        for data in tensors_of(weight):
            stack = self.stacks.setdefault(geometry_of(data), _Stack(data))
            if not any(data is known for known in stack.tensors):
                stack.tensors.append(data)
            stacks.append(stack)
        if isinstance(weight, Quantized):
            self.quantized[weight] = stacks

    def spans(self) -> list[Span]:
        return [span_of(stack.data) for stack in self.stacks.values()]

    def tensors(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(stack.tensors for stack in self.stacks.values())

    def commit(self) -> None:
        """It needs no new memory, and may be repeated."""
        for stack in self.stacks.values():
            stack.commit()
        for weight, stacks in self.quantized.items():
            if parts := [stack.resized for stack in stacks if stack.resized is not None]:
                new = weight._with_parts(dict(zip(parts_of(weight), parts, strict=True)))
                vars(weight).update(vars(new), _grad_proxy=None)

    def note(self) -> None:
        """Records the new experts in the tracker, once the endpoint has the new placement."""
        self._used.note_moved(list(self.tensors()), self.uses)

    def result(self, leaf: Any) -> Any:
        """A tensor whose size has changed comes back as a new one, unless an optimiser may know it by its identity."""
        if not isinstance(leaf, Tensor):
            return leaf
        if (leaf.requires_grad or isinstance(leaf, torch.nn.Parameter)) and _can_resize(leaf):
            return leaf
        for stack in self.stacks.values():
            if stack.resized is not None and any(leaf is tensor for tensor in stack.tensors):
                return stack.resized.detach().requires_grad_(leaf.requires_grad)
        return leaf
