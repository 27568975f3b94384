"""How values, groups and experts cross an operator: as tensors and numbers alone.

An operand is a list. Plain values are `[tensor]`. Quantised ones are `[carrier, data, scales, outer_scale]`, with
anything narrower than 16 bits as uint8, and the code of their format beside the list. The carrier, if there is
one, has the values' shape and no memory. It takes their gradient, which so passes straight through.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._formats import FORMATS, LAYOUTS
from tokenyard._ops.operator import Arguments

Operand: TypeAlias = list[Any]

GROUPS = "Tensor starts, Tensor counts, SymInt expected_rows"
EXPERTS = (
    "Tensor?[] gate_up, Tensor?[] up, Tensor?[] down, int[] weight_formats, "
    "Tensor? gate_up_bias, Tensor? down_bias, float[] activation, int format"
)
EXPERT_INPUTS = ("gate_up", "up", "down", "gate_up_bias", "down_bias")


class Like(NamedTuple):
    """What is known of an operand without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # Of a product's result, by default.
    tensor: Tensor

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor.new_empty(shape, dtype=dtype or self.dtype)


def like(operand: Operand, format: int) -> Like:
    if not format:
        return Like(tuple(operand[0].shape), operand[0].dtype, operand[0])
    *leading, width = operand[1].shape
    return Like((*leading, width * LAYOUTS[FORMATS[format]].per_element), torch.bfloat16, operand[1])


def device_of(operand: Operand) -> torch.device:
    device: torch.device = operand[0 if len(operand) == 1 else 1].device
    return device


def make_carrier(values: Like) -> Tensor:
    """Negative zeros, which change no value that they are added to."""
    return values.tensor.new_full((), -0.0, dtype=values.dtype).expand(values.shape)


def empty_planes(
    values: Like, format: int, column_scales: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The data, scales and outer scale that the library allocates for `values` in `format`."""
    layout = LAYOUTS[FORMATS[format]]
    *leading, width = values.shape
    data = values.empty(*leading, width // layout.per_element, dtype=torch.uint8)
    shape = layout.scales_shape(values.shape)
    scales = values.empty(*shape, dtype=torch.float32 if layout.scales == torch.float32 else torch.uint8)
    if column_scales:
        unit = 16 // scales.itemsize
        scales = scales.new_empty_strided(shape, (1, (shape[0] + unit - 1) // unit * unit))
    return data, scales, values.empty(*leading, dtype=torch.float32) if FORMATS[format] == "nvfp4" else None


def dense(grad: Tensor) -> Tensor:
    """A sum's gradient has no strides, and the kernels read rows much faster than that."""
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def native_values(name: str, operand: Operand, format: int) -> tuple[int, Any, Any, Any]:
    if not format:
        return 0, _bridge.view(name, operand[0]), None, None
    _, data, scales, outer_scale = operand
    return (
        format,
        _bridge.view(f"{name}.data", data),
        _bridge.view(f"{name}.scales", scales),
        _bridge.optional_view(f"{name}.outer_scale", outer_scale),
    )


def native_groups(a: Arguments) -> tuple[Any, Any, int]:
    return (
        _bridge.view("groups.starts", a.starts),
        _bridge.view("groups.counts", a.counts),
        _bridge.integer("groups.expected_rows", a.expected_rows),
    )


def _native_callable(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], tuple[Tensor, Any]]:
    def run(product: Tensor) -> tuple[Tensor, Any]:
        result = _bridge.resolved(activation(product))
        return result, _bridge.view("the activation's result", result)

    return run


def native_experts(a: Arguments) -> Any:
    """`a.activation` is the numbers of the native Activation, or, if no operator is to see it, a callable."""
    custom = callable(a.activation)
    kind, alpha, limit, up_offset, interleaved = (0, 1, 1, 0, 0) if custom else a.activation
    return (
        native_values("gate_up", a.gate_up, a.weight_formats[0]),
        native_values("gate_up[1]", a.up, a.weight_formats[1]) if a.up else None,
        native_values("down", a.down, a.weight_formats[2]),
        _bridge.optional_view("gate_up_bias", a.gate_up_bias),
        _bridge.optional_view("down_bias", a.down_bias),
        (int(kind), float(alpha), float(limit), float(up_offset), bool(interleaved)),
        _native_callable(a.activation) if custom else None,
    )
