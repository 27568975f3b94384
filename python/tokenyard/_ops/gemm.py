"""The operators behind `grouped_gemm` and `grouped_gemm_wgrad`.

`dtype` is that of the result, where quantised rows leave it open. With `clear`, rows in no group are zeros in the
result and in the rows' gradient. `weights` scale each row's result before it is rounded.
"""

from typing import Any

from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops import gradients
from tokenyard._ops.operands import GROUPS, dense, device_of, like, native_groups, native_values
from tokenyard._ops.operator import Arguments, Gradients, Operator, Results

_OPERANDS = f"Tensor?[] rows, int rows_format, Tensor?[] w, int w_format, {GROUPS}, Tensor? bias, int format"
_WGRAD = f"Tensor grad, Tensor?[] rows, int rows_format, {GROUPS}, bool accumulate, int format, SymInt? sms"


def _native(a: Arguments, out: Tensor | None, weights: Tensor | None) -> _C.GemmCall:
    return _C.GemmCall(
        native_values("rows", a.rows, a.rows_format),
        native_values("w", a.w, a.w_format),
        native_groups(a),
        _bridge.optional_view("bias", a.bias),
        a.format,
        _bridge.optional_view("out", out),
        _bridge.optional_view("weights", weights),
    )


class GroupedGemm(Operator):
    schema = (
        f"grouped_gemm({_OPERANDS}, Tensor? out, ScalarType? dtype, bool clear, SymInt? sms, "
        "Tensor? weights=None) -> Tensor"
    )
    inputs = ("rows", "w", "bias", "out", "weights")

    def check(self, a: Arguments) -> object:
        return _native(a, a.out, a.weights), _bridge.optional_integer("sms", a.sms, 32)

    def run(self, a: Arguments) -> Results:
        out = self.shapes(a)[0] if a.dtype and a.out is None else a.out
        result = _native(a, out, a.weights).forward(_bridge.context(device_of(a.rows), a.sms))
        result = result if out is None else out
        if a.clear and a.out is None:
            gradients.clear_unused(result, a)
        return (result,)

    def shapes(self, a: Arguments) -> Results:
        rows = like(a.rows, a.rows_format)
        dtype = a.dtype if a.out is None else a.out.dtype
        return (rows.empty(rows.shape[0], like(a.w, a.w_format).shape[1], dtype=dtype),)

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any]]:
        return self.call(a), vars(a) | {"out": None}

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        if (grad := grads[0]) is None:
            return {}
        wanted = ["rows" in needed, False, "w" in needed, False, "bias" in needed]
        scaled = grad if a.weights is None else (grad * a.weights[:, None]).to(grad.dtype)
        rows, _, w, _, _, bias, _ = grouped_gemm_backward.call(
            a, grad=dense(gradients.as_weights_type(scaled, a.rows, a.w)), wanted=wanted
        )
        out = gradients.outside_groups(grad, a) if "out" in needed else None
        weights = self._weights_gradient(a, grad) if "weights" in needed else None
        return {"rows": rows, "w": w, "bias": bias, "out": out, "weights": weights}

    def _weights_gradient(self, a: Arguments, grad: Tensor) -> Tensor:
        """The unweighted results may not fit their type, so they are worked out again at the weights' size."""
        scales = a.weights.detach().abs().clamp(2**-10, 1)
        (y,) = self.call(a, weights=scales, dtype=grad.dtype)
        found: Tensor = (y.float() * grad).sum(1) / scales
        return found.where(gradients.inside_groups(a.starts, a.counts, len(y)), 0)


class GroupedGemmBackward(Operator):
    schema = (
        f"grouped_gemm_backward(Tensor grad, {_OPERANDS}, bool[] wanted, bool clear, SymInt? sms) "
        f"-> {gradients.RESULTS}"
    )
    inputs = ("grad", "rows", "w")
    outputs = 7

    def run(self, a: Arguments) -> Results:
        found = _native(a, None, None).backward(
            _bridge.view("grad", a.grad), tuple(a.wanted), _bridge.context(a.grad.device, a.sms)
        )
        if a.clear:
            gradients.clear_unused(found[0], a)
        return found

    def shapes(self, a: Arguments) -> Results:
        rows = a.grad.new_empty(like(a.rows, a.rows_format).shape) if a.wanted[0] else None
        w = gradients.empty_weights(a.grad, a.w, a.w_format) if a.wanted[2] else None
        bias = a.bias.new_empty(a.bias.shape) if a.wanted[4] and a.bias is not None else None
        return rows, None, w, None, None, bias, None


def _native_wgrad(a: Arguments, out: Tensor | None) -> tuple[Any, Any, Any, Any, bool, int, Any]:
    return (
        _bridge.view("grad", a.grad),
        native_values("rows", a.rows, a.rows_format),
        native_groups(a),
        _bridge.optional_view("out", out),
        a.accumulate,
        a.format,
        _bridge.context(a.grad.device, a.sms),
    )


class GroupedGemmWgrad(Operator):
    schema = f"grouped_gemm_wgrad({_WGRAD}, Tensor? out) -> Tensor"
    inputs = ("grad", "rows", "out")

    def check(self, a: Arguments) -> object:
        return _native_wgrad(a, a.out)

    def run(self, a: Arguments) -> Results:
        return (_C.grouped_gemm_wgrad(*_native_wgrad(a, a.out)),)

    def shapes(self, a: Arguments) -> Results:
        shape = (a.counts.shape[0], a.grad.shape[1], like(a.rows, a.rows_format).shape[1])
        return ((a.grad if a.out is None else a.out).new_empty(shape),)

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any]]:
        return self.call(a), vars(a) | {"out": None}

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        if (whole := grads[0]) is None:
            return {}
        w = whole.to(a.grad.dtype)

        def product(**operands: Any) -> Tensor:
            options = {
                "w_format": 0,
                "bias": None,
                "format": 0,
                "dtype": w.dtype,
                "clear": True,
                "weights": None,
            }
            result: Tensor = grouped_gemm.call(a, **operands, **options)[0]
            return result

        return {
            "grad": product(w=[w]) if "grad" in needed else None,
            "rows": product(rows=[a.grad], rows_format=0, w=[w.mT]) if "rows" in needed else None,
            "out": whole if a.accumulate else None,
        }


class GroupedGemmWgradInto(Operator):
    """In place, so that a compiled graph need not copy the gradients that it adds to."""

    schema = f"grouped_gemm_wgrad_into({_WGRAD}, Tensor(a!) total) -> ()"
    inputs = ()

    def run(self, a: Arguments) -> Results:
        _C.grouped_gemm_wgrad(*_native_wgrad(a, a.total))
        return ()

    def shapes(self, a: Arguments) -> Results:
        return ()


grouped_gemm = GroupedGemm()
grouped_gemm_backward = GroupedGemmBackward()
grouped_gemm_wgrad = GroupedGemmWgrad()
grouped_gemm_wgrad_into = GroupedGemmWgradInto()
