"""The records that the operators' arguments are made of: values in any format, and the experts' weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._formats import CODES, LAYOUTS, ROW_FORMATS, RepackedLayout
from tokenyard._groups import Groups
from tokenyard._ops.autograd import Tensors, replace_all
from tokenyard._ops.schema import EagerOnly
from tokenyard._transforms import intercepted, traced_without_guards
from tokenyard.activation import NativeActivation

# Turns a named tensor into what the binding takes. `explain` has its own, which reads no memory.
View: TypeAlias = Callable[[str, Any], Any]


@dataclass
class Operand:
    """Plain values, or quantised ones with anything narrower than 16 bits viewed as uint8.

    Quantised data cannot need a gradient. `grad_proxy` takes it instead: it has the values' shape, and no memory.
    """

    data: Tensor
    format: str | None = None
    scales: Tensor | None = None
    outer_scale: Tensor | None = None
    grad_proxy: Tensor | None = None
    zero_points: Tensor | None = None
    layout: str | None = None  # Of repacked weights, whose `data` has their scales and zero points too.

    @property
    def differentiable(self) -> Tensor | None:
        return self.grad_proxy if self.format else self.data

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout:
            return RepackedLayout.named(self.layout).values_shape(self.data.shape)
        *leading, width = self.data.shape
        return *leading, width * LAYOUTS[self.format].per_element if self.format else width

    @property
    def row_format(self) -> str | None:
        """In which rows meet these weights, unless the caller asks for another."""
        return RepackedLayout.named(self.layout).row_format if self.layout else ROW_FORMATS.get(self.format)

    @property
    def dtype(self) -> torch.dtype:
        """Of a GEMM's result, by default."""
        return torch.bfloat16 if self.format else self.data.dtype

    def native(self, name: str, view: View = _bridge.view) -> tuple[int, Any, Any, Any, Any, str | None]:
        if not self.format:
            return 0, view(name, self.data), None, None, None, None
        data = view(f"{name}.data", self.data)
        scales = None if self.layout else view(f"{name}.scales", self.scales)
        outer_scale = None if self.outer_scale is None else view(f"{name}.outer_scale", self.outer_scale)
        zero_points = None if self.zero_points is None else view(f"{name}.zero_points", self.zero_points)
        return CODES[self.format], data, scales, outer_scale, zero_points, self.layout


def operand_of(format: str | None, values: Any, data: Any, scales: Any, outer_scale: Any) -> Operand:
    """From the four results in which an operator gives one. `values` are plain, or else the gradient proxy."""
    if not format:
        return Operand(values)
    followed = values is not None and (values.requires_grad or traced_without_guards())
    return Operand(
        data, format, scales, outer_scale if format == "nvfp4" else None, values if followed else None
    )


def make_grad_proxy(values: Operand, dtype: torch.dtype) -> Tensor:
    """Negative zeros, which change no value that they are added to."""
    return values.data.new_full((), -0.0, dtype=dtype).expand(values.shape)


def empty_quantized(values: Tensor, format: str, column_scales: bool = False) -> Tensors:
    """The four results, as the library allocates them for the fake tensor `values`."""
    layout, (*leading, width) = LAYOUTS[format], values.shape
    data = values.new_empty(*leading, width // layout.per_element, dtype=torch.uint8)
    shape = layout.scales_shape(values.shape)
    dtype = layout.scales_type(values.dtype)
    scales = values.new_empty(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype)
    if column_scales:
        unit = 16 // scales.itemsize
        scales = scales.new_empty_strided(shape, (1, (shape[0] + unit - 1) // unit * unit))
    outer_scale = values.new_empty(leading, dtype=torch.float32) if format == "nvfp4" else None
    return make_grad_proxy(Operand(values), values.dtype), data, scales, outer_scale


def native_groups(groups: Groups, view: View = _bridge.view) -> tuple[Any, Any, int]:
    starts, counts = view("groups.starts", groups.starts), view("groups.counts", groups.counts)
    return starts, counts, _bridge.optional_integer("groups.expected_rows", groups.expected_rows) or 0


class Kept(NamedTuple):
    """Handles of what a layer keeps for `gate_up` and `down` while it trains. See _ops/kept.py."""

    copies: int = 0
    sums: int = 0


NOTHING_KEPT = Kept()


@dataclass
class ExpertWeights:
    """One rank's experts. With `up`, `gate_up` has only the gate. `format` is that of each GEMM's rows."""

    gate_up: Operand
    up: Operand | None
    down: Operand
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: NativeActivation
    format: str | None
    kept: Kept
    custom_activation: EagerOnly[Callable[[Tensor], Tensor] | None] = None

    @property
    def stacks(self) -> list[Operand]:
        return [self.gate_up, self.down] if self.up is None else [self.gate_up, self.up, self.down]

    @property
    def unfused(self) -> bool:
        """Whether PyTorch has to see the activation. A callable may have parameters, so no argument says that."""
        return self.custom_activation is not None and (torch.is_grad_enabled() or intercepted())

    def inputs(self) -> Tensors:
        up = None if self.up is None else self.up.differentiable
        return self.gate_up.differentiable, up, self.down.differentiable, self.gate_up_bias, self.down_bias

    def native(self) -> Any:
        return (
            self.gate_up.native("gate_up"),
            None if self.up is None else self.up.native("gate_up[1]"),
            self.down.native("down"),
            _bridge.optional_view("gate_up_bias", self.gate_up_bias),
            _bridge.optional_view("down_bias", self.down_bias),
            self.activation,
            None if self.custom_activation is None else _native_callable(self.custom_activation),
        )


def _native_callable(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], tuple[Tensor, Any]]:
    def run(preactivation: Tensor) -> tuple[Tensor, Any]:
        result = replace_all(activation(preactivation), Tensor, _bridge.resolve)
        return result, _bridge.view("the activation's result", result)

    return run
