"""The package's one autograd function.

A forward pass gives its results and a *derivative*: a dataclass that holds what the backward pass needs, and has
that pass as its method. Its tensors are saved through autograd, so that checkpointing and version checks see them.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

Tensors: TypeAlias = tuple[Tensor | None, ...]
Needs: TypeAlias = tuple[bool, ...]


class Derivative(Protocol):
    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        """The inputs' gradients from the results'. `needs` says which are wanted. Missing last ones are None."""


@dataclass
class StraightThrough:
    """Each input from the one numbered `first` on gets the gradient of the first result."""

    first: int = 0

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        return (None,) * self.first + grads[:1] * (len(needs) - self.first)


def need_gradients(*values: object) -> bool:
    for value in values:  # noqa: SIM110 (a generator would take twice as long)
        if value is not None and isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def tracked(*values: object) -> bool:
    """Whether autograd follows any of these."""
    return torch.is_grad_enabled() and need_gradients(*values)


def replace_all(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value`, with each `kind` in it replaced. It looks inside dataclasses, but not tuples, lists or callables."""
    if isinstance(value, kind):
        return replace(value)
    if not hasattr(value, "__dataclass_fields__") or callable(value):
        return value
    return type(value)(*[replace_all(getattr(value, name), kind, replace) for name in value.__match_args__])


class _Saved:
    """Stands for a tensor that autograd holds."""


class Node(torch.autograd.Function):
    """`Node.apply(forward, count, *inputs)` gives the results of `forward()`, the first `count` with gradients.

    If `forward` gives None as its derivative, no result needs a gradient after all.
    """

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[[], tuple[Tensors, Derivative | None]], count: int, *inputs: Tensor | None
    ) -> Tensors:
        results, derivative = forward()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[0 if derivative is None else count :])
        if results[0] is inputs[0]:
            ctx.mark_dirty(results[0])
        tensors: list[Tensor] = []

        def save(tensor: Tensor) -> _Saved:
            tensors.append(tensor)
            return _Saved()

        ctx.derivative = replace_all(derivative, Tensor, save)
        ctx.save_for_backward(*tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        tensors, needs = iter(ctx.saved_tensors), ctx.needs_input_grad[2:]
        found = replace_all(ctx.derivative, _Saved, lambda _: next(tensors)).backward(needs, grads)
        return None, None, *(grad if need else None for need, grad in itertools.zip_longest(needs, found))
