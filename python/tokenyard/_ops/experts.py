"""The operators behind `experts`. `dtype` and `clear` are as for `grouped_gemm`."""

from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops import gradients
from tokenyard._ops.operands import (
    EXPERT_INPUTS,
    EXPERTS,
    GROUPS,
    dense,
    device_of,
    like,
    native_experts,
    native_groups,
    native_values,
)
from tokenyard._ops.operator import Arguments, Gradients, Operator, Results

_OPERANDS = f"Tensor?[] rows, int rows_format, {EXPERTS}, {GROUPS}, Tensor? weights"


def _native(a: Arguments, out: Tensor | None, product: Tensor | None) -> _C.ExpertsCall:
    return _C.ExpertsCall(
        native_values("rows", a.rows, a.rows_format),
        native_experts(a),
        native_groups(a),
        _bridge.optional_view("weights", a.weights),
        a.format,
        _bridge.optional_view("out", out),
        _bridge.optional_view("product", product),
    )


def keeping_is_free(a: Arguments) -> bool:
    """Whether the first product's kernel can store its result on the way. If not, backward works it out again."""
    if a.format or any(a.weight_formats):
        return False
    w, down = a.gate_up[0], a.down[0]
    gated = bool(a.up) or w.shape[1] != down.shape[2]
    return bool(w.is_cpu or (gated and w.stride(2) == 1 and not a.activation[4]))


class Experts(Operator):
    """With `keep`, the second result is the first product."""

    schema = (
        f"experts({_OPERANDS}, Tensor? out, ScalarType? dtype, bool keep, bool clear, SymInt? sms) "
        "-> (Tensor, Tensor)"
    )
    inputs = ("rows", "weights", *EXPERT_INPUTS, "out")

    def check(self, a: Arguments) -> None:
        _native(a, a.out, None).check(_bridge.context(device_of(a.rows), a.sms))

    def run(self, a: Arguments) -> Results:
        out, product = self.shapes(a) if a.dtype or a.keep else (None, None)
        out = out if a.out is None else a.out
        result = _native(a, out, product).forward(_bridge.context(device_of(a.rows), a.sms))
        result = result if out is None else out
        if a.clear:
            gradients.clear_unused(result if a.out is None else None, a)
            gradients.clear_unused(product, a)
        return result, product

    def shapes(self, a: Arguments) -> Results:
        rows = like(a.rows, a.rows_format)
        width = like(a.gate_up, a.weight_formats[0]).shape[1] * (2 if a.up else 1)
        out = rows.empty(*rows.shape, dtype=a.dtype if a.out is None else a.out.dtype)
        return out, out.new_empty(rows.shape[0], width) if a.keep else None

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any]]:
        keep = not a.rows_format and keeping_is_free(a)
        out, product = self.call(a, keep=keep or a.keep)
        results = (out, product if a.keep else out.new_empty(0, dtype=torch.float32))
        return results, vars(a) | {"out": None, "product": product if keep else None}

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        if (grad := grads[0]) is None:
            return {}
        found = experts_backward.call(
            a,
            grad=dense(gradients.as_weights_type(grad, a.rows, a.gate_up, a.down)),
            wanted=gradients.wanted_of(needed, "rows", "weights"),
        )
        out = gradients.outside_groups(grad, a) if "out" in needed else None
        return dict(zip(self.inputs, (*found, out), strict=True))


class ExpertsBackward(Operator):
    schema = (
        f"experts_backward(Tensor grad, {_OPERANDS}, Tensor? product, bool[] wanted, bool clear, SymInt? sms) "
        f"-> {gradients.RESULTS}"
    )
    inputs = ("grad", "rows", "weights", *EXPERT_INPUTS)
    outputs = 7

    def run(self, a: Arguments) -> Results:
        found = _native(a, None, a.product).backward(
            _bridge.view("grad", a.grad), tuple(a.wanted), _bridge.context(a.grad.device, a.sms)
        )
        gradients.clear_unused(found[0] if a.clear else None, a)
        gradients.clear_unused(found[1], a)
        return found

    def shapes(self, a: Arguments) -> Results:
        rows = a.grad.new_empty(a.grad.shape) if a.wanted[0] else None
        weights = a.weights.new_empty(a.weights.shape) if a.wanted[1] and a.weights is not None else None
        return rows, weights, *gradients.empty_experts(a)


experts = Experts()
experts_backward = ExpertsBackward()
