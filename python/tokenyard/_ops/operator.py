"""An operator is a dataclass: its fields are the arguments, and its methods the kernel, the shapes and the derivative.

A public function makes one and calls `apply`. That goes straight to `run`, unless autograd, a compiler or a
dispatch mode has to see the call. Then the fields go through PyTorch's dispatcher, which hands them to `forward`,
`fake` or `run` of a new instance.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._ops.autograd import Derivative, Needs, Node, Tensors, need_gradients, replace_all
from tokenyard._ops.schema import Names, Schema, flatten
from tokenyard._transforms import intercepted, refuse_tangents, refuse_unsupported, traced

# Tensors. `run` and `fake` may give None for one, which comes out of the dispatcher as an empty tensor.
Results: TypeAlias = tuple[Any, ...]
Forward: TypeAlias = tuple[Results, Derivative | None]

_LIBRARY = torch.library.Library("tokenyard", "DEF")


@dataclass
class Operator:
    """Past the dispatcher, one that has results only reads a field `out`, and returns what that should become."""

    op: ClassVar[Any]
    _schema: ClassVar[Schema]
    _names: ClassVar[Names]
    _results: ClassVar[int]
    _differentiable: ClassVar[int]
    _node: ClassVar[Any]
    recorded = False  # Whether this instance came from the dispatcher.

    def inputs(self) -> Tensors:
        """The tensors that take gradients, in the order of the derivative's results."""
        return ()

    def native(self) -> object:
        """The arguments as the binding takes them. It raises for a bad one, by name."""
        return None

    def check(self) -> None:
        self.native()

    def run(self) -> Results:
        raise NotImplementedError

    def fake(self) -> Results:
        """Empty tensors with the results' shapes, strides and types."""
        return ()

    def forward(self) -> Forward:
        """Under autograd. By default the derivative is the operator itself, which need not keep `out`."""
        dropped: dict[str, Any] = {"out": None} if hasattr(self, "out") else {}
        return self.through_dispatcher(), replace(self, **dropped)

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        raise NotImplementedError(f"{self.op} has no derivative: tokenyard gives no gradients of gradients.")

    def apply(self) -> Results:
        out = getattr(self, "out", None)
        if intercepted() or (torch.is_grad_enabled() and need_gradients(*self.inputs())):
            self.check_early()
            results = self.through_dispatcher()
            return results if out is None or not results else (out.copy_(results[0]), *results[1:])
        results = self._run_resolved()
        if out is None:
            return results
        torch.autograd.graph.increment_version(out)
        return out, *results[1:]

    def check_early(self) -> None:
        """Raises for a bad argument before the dispatcher sees it, whose own error would be less clear."""
        if torch.compiler.is_compiling():
            return
        refuse_unsupported()
        with contextlib.suppress(_bridge.WrapperError, _bridge.LazyError):
            if not traced():
                _bridge.optional_integer("sms", getattr(self, "sms", None), 32)
                self.check()
        # The kernel gets a dense copy of `out`, so it cannot tell.
        out = getattr(self, "out", None)
        if isinstance(out, Tensor) and out.numel() > 0:
            for dim, (size, stride) in enumerate(zip(out.shape, out.stride(), strict=True)):
                if size > 1 and stride == 0:
                    raise ValueError(
                        f"out has stride 0 in dimension {dim}, but each element needs its own memory."
                    )

    def through_dispatcher(self) -> Results:
        results = self.op(*flatten(self, self._names))
        return results if self._results > 1 else (results,) if self._results else ()

    def _run_resolved(self) -> Results:
        """A call takes its views before it does anything, so looking for lazy tensors costs the others nothing."""
        try:
            return self.run()
        except _bridge.LazyError:
            read = {name: value for name, value in vars(self).items() if name != "out"}
        vars(self).update({name: replace_all(value, Tensor, _bridge.resolve) for name, value in read.items()})
        return self.run()

    # The rest is what the dispatcher calls.

    @classmethod
    def _from_dispatcher(cls, values: Results) -> Any:
        call = cls._schema.unflatten(iter(values))
        call.recorded = True
        return call

    @classmethod
    def _autograd(cls, *values: Any) -> Any:
        refuse_tangents(values)
        call = cls._from_dispatcher(values) if torch.is_grad_enabled() else None
        if call is None or not need_gradients(*call.inputs()):
            return cls._below_autograd(values)
        results = cls._node.apply(call.forward, cls._differentiable, *call.inputs())
        return results if len(results) > 1 else results[0]

    @classmethod
    def _below_autograd(cls, values: Results) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return cls.op(*values)

    @classmethod
    def _kernel(cls, *values: Any) -> Any:
        call = cls._from_dispatcher(values)
        if not cls._results or getattr(call, "out", None) is None:
            return _filled(call._run_resolved(), values[0])
        call.out = call.out.clone(memory_format=torch.contiguous_format)
        return _filled((call.out, *call._run_resolved()[1:]), values[0])

    @classmethod
    def _fake(cls, *values: Any) -> Any:
        return _filled(cls._from_dispatcher(values).fake(), values[0])


def _filled(results: Results, first: Tensor) -> Any:
    """The results as the dispatcher takes them."""
    filled = [first.new_empty(0, dtype=torch.float32) if result is None else result for result in results]
    return tuple(filled) if len(filled) > 1 else next(iter(filled), None)


_Class = TypeVar("_Class", bound=type[Operator])


def register(name: str, results: int = 1, differentiable: int = 1) -> Callable[[_Class], _Class]:
    """Defines `torch.ops.tokenyard.<name>`. It has `results` tensors, the first `differentiable` with gradients."""

    def define(cls: _Class) -> _Class:
        schema = cls._schema = Schema(cls)
        _LIBRARY.define(
            f"{name}({', '.join(schema.arguments)}) -> ({', '.join(['Tensor'] * results)})",
            tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
        )
        cls.op = getattr(torch.ops.tokenyard, name).default
        cls._names, cls._results, cls._differentiable = schema.names, results, differentiable
        # Its name is what profiles and `grad_fn` show.
        cls._node = type(f"Tokenyard{cls.__name__}", (Node,), {})
        _LIBRARY.impl(name, cls._kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, cls._autograd, "Autograd")
        torch.library.register_fake(cls.op, cls._fake, lib=_LIBRARY)
        return cls

    return define
