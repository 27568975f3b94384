"""The operator behind `quantize`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._formats import CODES, LAYOUTS
from tokenyard._ops.autograd import StraightThrough, Tensors
from tokenyard._ops.operands import Operand, empty_quantized, make_grad_proxy
from tokenyard._ops.operator import Forward, Operator, Results, register


@register("quantize", results=5)
@dataclass
class Quantize(Operator):
    """Its results are those that `operand_of` takes, and then the zero points."""

    x: Tensor
    format: str
    round_scale: bool
    outer_scale: Tensor | None
    zero_points: bool
    sms: int | None

    def inputs(self) -> Tensors:
        return (self.x,)

    def run(self) -> Results:
        x, leading = self.x, self.x.shape[:-1]
        rows = x.reshape(leading.numel(), x.shape[-1])
        given = None if self.outer_scale is None else self.outer_scale.reshape(-1)
        (data, scales, outer_scale), zero_points = _C.quantize(
            _bridge.view("x", rows),
            CODES[self.format],
            self.round_scale,
            _bridge.optional_view("outer_scale", given),
            leading[-1] if leading else 1,
            self.zero_points,
            _bridge.context(x.device, self.sms),
        )
        blocks = LAYOUTS[self.format].scales_shape(x.shape)
        return (
            make_grad_proxy(Operand(x), x.dtype) if self.recorded else None,
            data.view(*leading, data.shape[1]),
            scales.view(blocks),
            None if outer_scale is None else outer_scale.view(leading),
            None if zero_points is None else zero_points.view(blocks),
        )

    def fake(self) -> Results:
        blocks = LAYOUTS[self.format].scales_shape(self.x.shape)
        zero_points = self.x.new_empty(blocks, dtype=torch.uint8) if self.zero_points else None
        return *empty_quantized(self.x, self.format), zero_points

    def forward(self) -> Forward:
        return self.through_dispatcher(), StraightThrough()
