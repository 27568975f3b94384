"""The operator behind `quantize`."""

from typing import Any

from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._formats import FORMATS, LAYOUTS
from tokenyard._ops.operands import empty_planes, like, make_carrier
from tokenyard._ops.operator import Arguments, Gradients, Operator, Results


class Quantize(Operator):
    """Gives an operand."""

    schema = (
        "quantize(Tensor x, int format, bool round_scale, Tensor? outer_scale, SymInt? sms) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )
    inputs = ("x",)

    def check(self, a: Arguments) -> object:
        return _bridge.optional_integer("sms", a.sms, 32)

    def run(self, a: Arguments) -> Results:
        leading = a.x.shape[:-1]
        rows = a.x.reshape(leading.numel(), a.x.shape[-1])
        given = None if a.outer_scale is None else a.outer_scale.reshape(-1)
        data, scales, outer = _C.quantize(
            _bridge.view("x", rows),
            a.format,
            a.round_scale,
            _bridge.optional_view("outer_scale", given),
            leading[-1] if leading else 1,
            _bridge.context(a.x.device, a.sms),
        )
        return (
            make_carrier(like([a.x], 0)) if a.recorded else None,
            data.view(*leading, data.shape[1]),
            scales.view(LAYOUTS[FORMATS[a.format]].scales_shape(a.x.shape)),
            None if outer is None else outer.view(leading),
        )

    def shapes(self, a: Arguments) -> Results:
        values = like([a.x], 0)
        return make_carrier(values), *empty_planes(values, a.format)

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any]]:
        return self.call(a), {}

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        return {"x": grads[0]}


quantize = Quantize()
