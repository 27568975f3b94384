"""Registers an operator with its kernel, its shapes and its derivative, and decides when a call needs all that."""

import contextlib
import itertools
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree

from tokenyard._bridge import LazyError, WrapperError, resolved
from tokenyard._transforms import intercepted, refuse_tangents, refuse_unsupported, traced

Arguments: TypeAlias = SimpleNamespace
Results: TypeAlias = tuple[Any, ...]
Gradients: TypeAlias = dict[str, Tensor | None]

_LIBRARY = torch.library.Library("tokenyard", "DEF")


def carrier(value: Any) -> Any:
    """The tensor that takes an argument's gradient. An operand's is the first in its list."""
    return (value[0] if value else None) if isinstance(value, list) else value


def tracked(*values: Any) -> bool:
    """Whether autograd follows any of these arguments."""
    if torch.is_grad_enabled():
        for value in values:
            # As `carrier`, which would cost a call for each.
            tensor = value[0] if type(value) is list and value else value
            if tensor is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def save(ctx: Any, kept: dict[str, Any]) -> None:
    """Tensors go through autograd, so that checkpointing sees them. `back` does not: backward passes change it."""
    kept = dict(kept)
    ctx.back = kept.pop("back", None)
    leaves, ctx.structure = _pytree.tree_flatten(kept)
    ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def restore(ctx: Any) -> dict[str, Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    leaves = [constant if tensor is None else tensor for tensor, constant in pairs]
    return {**_pytree.tree_unflatten(leaves, ctx.structure), "back": ctx.back}


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: "Operator", a: Arguments, *inputs: Tensor | None) -> Results:
        results, kept = operator.forward(a)
        ctx.operator = operator
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[0 if kept is None else operator.outputs :])
        save(ctx, kept or {})
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        return None, None, *ctx.operator.differentiate(restore(ctx), ctx.needs_input_grad[2:], grads)


class Operator:
    """Methods take the arguments as `a`. `run` may give None for a result, which the operator makes empty.

    An operator only reads an argument called `out`, and returns what that should become.
    """

    schema: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]  # The arguments that may need gradients.
    outputs: ClassVar[int] = 1  # How many of the first results have them.

    def __init__(self) -> None:
        name = _LIBRARY.define(self.schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self.op = getattr(torch.ops.tokenyard, name).default
        self._names = [argument.name for argument in self.op._schema.arguments]
        self._written = {
            "out",
            *(argument.name for argument in self.op._schema.arguments if argument.is_write),
        }
        self._derivative: Any = type(f"Tokenyard{type(self).__name__}", (_Derivative,), {})
        _LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._autograd, "Autograd")
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)

    def check(self, a: Arguments) -> object:
        """Raises for a bad argument, where the dispatcher's own error would be less clear."""
        return None

    def check_early(self, a: Arguments) -> None:
        """`check`, for arguments that will go through the dispatcher."""
        refuse_unsupported()
        with contextlib.suppress(WrapperError, LazyError):
            if not traced():
                self.check(a)
        # The kernel gets a dense copy of `out`, so it cannot tell.
        out = getattr(a, "out", None)
        if isinstance(out, Tensor) and out.numel() > 0:
            for dim, (size, stride) in enumerate(zip(out.shape, out.stride(), strict=True)):
                if size > 1 and stride == 0:
                    raise ValueError(
                        f"out has stride 0 in dimension {dim}, but each element needs its own memory."
                    )

    def run(self, a: Arguments) -> Results:
        raise NotImplementedError

    def shapes(self, a: Arguments) -> Results:
        raise NotImplementedError

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any] | None]:
        """The results, and what `backward` will have as `a`. If that is None, they need no gradient after all."""
        return self.call(a), vars(a)

    def backward(self, a: Arguments, needed: set[str], *grads: Any) -> Gradients:
        raise NotImplementedError(f"{self.op} has no derivative: tokenyard gives no gradients of gradients.")

    def __call__(self, **named: Any) -> Results:
        """Goes straight to the kernel unless autograd, a compiler or a dispatch mode has to see the call."""
        if not (intercepted() or (torch.is_grad_enabled() and tracked(*map(named.get, self.inputs)))):
            named["recorded"] = False
            results = self._run_resolved(Arguments(**named))
            if (out := named.get("out")) is None:
                return results
            torch.autograd.graph.increment_version(out)
            return out, *results[1:]
        if not torch.compiler.is_compiling():
            self.check_early(Arguments(**named, recorded=False))
        results = _several(self.op(**named))
        if named.get("out") is None:
            return results
        return named["out"].copy_(results[0]), *results[1:]

    def call(self, a: Arguments, **changes: Any) -> Results:
        """The operator, with the arguments of those names in `a`."""
        named = vars(a) | changes
        return _several(self.op(*(named[name] for name in self._names)))

    def differentiate(self, kept: dict[str, Any], needs: tuple[bool, ...], grads: Results) -> Results:
        """The gradient of each of `inputs`."""
        needed = {name for name, need in zip(self.inputs, needs, strict=True) if need}
        found = self.backward(Arguments(**kept), needed, *grads[: self.outputs])
        return tuple(found.get(name) if name in needed else None for name in self.inputs)

    def below_autograd(self, values: Results) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op(*values)

    def _run_resolved(self, a: Arguments) -> Results:
        """A call takes its views before it does anything, so looking for lazy tensors costs the others nothing."""
        try:
            return self.run(a)
        except LazyError:
            read = {name: value for name, value in vars(a).items() if name not in self._written}
        return self.run(Arguments(**vars(a) | resolved(read)))

    def _arguments(self, values: Results) -> Arguments:
        """The dispatcher leaves out the last ones if they have their default, which is always None."""
        return Arguments(**dict(itertools.zip_longest(self._names, values)), recorded=True)

    def _kernel(self, *values: Any) -> Any:
        a = self._arguments(values)
        if getattr(a, "out", None) is not None:
            a.out = a.out.clone(memory_format=torch.contiguous_format)
            return _filled((a.out, *self._run_resolved(a)[1:]), values)
        return _filled(self._run_resolved(a), values)

    def _fake(self, *values: Any) -> Any:
        return _filled(self.shapes(self._arguments(values)), values)

    def _autograd(self, *values: Any) -> Any:
        refuse_tangents(values)
        a = self._arguments(values)
        inputs = [carrier(getattr(a, name)) for name in self.inputs]
        if not tracked(*inputs):
            return self.below_autograd(values)
        results = self._derivative.apply(self, a, *inputs)
        return results if len(results) > 1 else results[0]


def _several(results: Any) -> Results:
    return results if isinstance(results, tuple) else (results,)


def _filled(results: Results, values: Results) -> Any:
    """The results as the dispatcher takes them."""
    first = values[0][1 if values[0][0] is None else 0] if isinstance(values[0], list) else values[0]
    filled = [first.new_empty(0, dtype=torch.float32) if result is None else result for result in results]
    return tuple(filled) if len(filled) > 1 else next(iter(filled), None)
