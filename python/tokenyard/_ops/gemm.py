"""The operators behind `grouped_gemm` and `grouped_gemm_wgrad`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._formats import CODES
from tokenyard._groups import Groups
from tokenyard._ops import gradients
from tokenyard._ops.autograd import Needs, Tensors
from tokenyard._ops.operands import Operand, native_groups
from tokenyard._ops.operator import Operator, Results, register
from tokenyard._ops.schema import Mutated


@register("grouped_gemm")
@dataclass
class GroupedGemm(Operator):
    rows: Operand
    w: Operand
    groups: Groups
    bias: Tensor | None
    format: str | None
    sms: int | None
    out: Tensor | None = None
    clear: bool = True  # Whether rows in no group are zeros, in the result and in the rows' gradient.
    dtype: torch.dtype | None = None  # Of the result, where quantised rows leave it open.
    weights: Tensor | None = None  # They scale each row's result before it is rounded.

    def inputs(self) -> Tensors:
        return self.rows.differentiable, self.w.differentiable, self.bias, self.out, self.weights

    def native(self) -> _C.GemmCall:
        return _C.GemmCall(
            self.rows.native("rows"),
            self.w.native("w"),
            native_groups(self.groups),
            _bridge.optional_view("bias", self.bias),
            CODES[self.format],
            _bridge.optional_view("out", self.out),
            _bridge.optional_view("weights", self.weights),
        )

    def run(self) -> Results:
        call = replace(self, out=self.fake()[0]) if self.dtype and self.out is None else self
        result = call.native().forward(_bridge.context(self.rows.data.device, self.sms))
        result = result if call.out is None else call.out
        if self.clear and self.out is None:
            gradients.clear_unused(result, self.groups, self.sms)
        return (result,)

    def fake(self) -> Results:
        dtype = (self.dtype or self.rows.dtype) if self.out is None else self.out.dtype
        return (self.rows.data.new_empty(self.rows.shape[0], self.w.shape[1], dtype=dtype),)

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        if (grad := grads[0]) is None:
            return ()
        of_rows, of_w, of_bias, of_out, of_weights = needs
        scaled = grad if self.weights is None else (grad * self.weights[:, None]).to(grad.dtype)
        rows, _, w, _, _, bias, _ = GroupedGemmBackward(
            gradients.as_weights_type(scaled, self.rows, self.w),
            replace(self, weights=None),
            gradients.Wanted(of_rows, False, of_w, False, of_bias),
        ).through_dispatcher()
        out = gradients.outside_groups(grad, self.groups) if of_out else None
        if self.weights is None or not of_weights:
            return rows, w, bias, out
        # The unweighted results may not fit their type, so they are worked out again at the weights' size.
        scales = self.weights.detach().abs().clamp(2**-10, 1)
        (y,) = replace(self, weights=scales, dtype=grad.dtype).through_dispatcher()
        weights = (y.float() * grad).sum(1) / scales
        return rows, w, bias, out, weights.where(gradients.inside_groups(self.groups, len(y)), 0)


@register("grouped_gemm_backward", results=7, differentiable=7)
@dataclass
class GroupedGemmBackward(Operator):
    grad: Tensor
    call: GroupedGemm
    wanted: gradients.Wanted

    def inputs(self) -> Tensors:
        return self.grad, *self.call.inputs()[:2]

    def run(self) -> Results:
        call, context = self.call, _bridge.context(self.grad.device, self.call.sms)
        found = call.native().backward(_bridge.view("grad", self.grad), self.wanted, context)
        gradients.clear_unused(found[0] if call.clear else None, call.groups, call.sms)
        return found

    def fake(self) -> Results:
        rows = self.grad.new_empty(self.call.rows.shape) if self.wanted.rows else None
        w = gradients.empty_for_stack(self.grad, self.call.w, self.wanted.gate_up)
        return rows, None, w, None, None, gradients.empty_for(self.call.bias, self.wanted.biases), None


@register("grouped_gemm_wgrad")
@dataclass
class GroupedGemmWgrad(Operator):
    grad: Tensor
    rows: Operand
    groups: Groups
    accumulate: bool
    format: str | None
    sms: int | None
    out: Tensor | None

    def inputs(self) -> Tensors:
        return self.grad, self.rows.differentiable, self.out

    def native(self) -> tuple[Any, Any, Any, Any, bool, int]:
        return (
            _bridge.view("grad", self.grad),
            self.rows.native("rows"),
            native_groups(self.groups),
            _bridge.optional_view("out", self.out),
            self.accumulate,
            CODES[self.format],
        )

    def run(self) -> Results:
        return (_C.grouped_gemm_wgrad(*self.native(), _bridge.context(self.grad.device, self.sms)),)

    def fake(self) -> Results:
        shape = (self.groups.counts.shape[0], self.grad.shape[1], self.rows.shape[1])
        return ((self.grad if self.out is None else self.out).new_empty(shape),)

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        if grads[0] is None:
            return ()
        w = grads[0].to(self.grad.dtype)

        def multiply(rows: Operand, w: Tensor) -> Any:
            call = GroupedGemm(rows, Operand(w), self.groups, None, None, self.sms, dtype=w.dtype)
            return call.through_dispatcher()[0]

        return (
            multiply(self.rows, w) if needs[0] else None,
            multiply(Operand(self.grad), w.mT) if needs[1] else None,
            grads[0] if self.accumulate else None,
        )


@register("grouped_gemm_wgrad_into", results=0)
@dataclass
class GroupedGemmWgradInto(GroupedGemmWgrad):
    """In place, so that a compiled graph need not copy the gradients that it adds to. It has no derivative."""

    out: Mutated

    inputs, fake = Operator.inputs, Operator.fake

    def run(self) -> Results:
        super().run()
        return ()
