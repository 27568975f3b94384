"""Block-scaled number formats. A value is its element times its block's scale. The last block may be short."""

from typing import Any

import torch
from torch import Tensor

from tokenyard import _bridge, _pytrees
from tokenyard._formats import LAYOUTS, layout_of, native_format
from tokenyard._ops import quantize as operators
from tokenyard._transforms import refuse_tangents, traced_without_guards

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

# PyTorch's own names for what is stored as uint8.
_AS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


def _typed(name: str, tensor: Tensor, dtype: torch.dtype, format: str) -> Tensor:
    _bridge.require_tensor(name, tensor)
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is {tensor.layout}, but must be dense.")
    if tensor.dtype in _AS_BYTES and dtype == torch.uint8:
        return tensor.view(dtype)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but for {format!r} it must be {dtype}.")
    return tensor


def _per_row(outer_scale: Tensor | float, data: Tensor) -> Tensor:
    """A view of `outer_scale` with one entry for each row of `data`."""
    if not isinstance(outer_scale, Tensor):
        outer_scale = torch.full((), outer_scale, dtype=torch.float32, device=data.device)
    _typed("outer_scale", outer_scale, torch.float32, "nvfp4")
    try:
        return (outer_scale.squeeze(-1) if outer_scale.ndim == data.ndim else outer_scale).expand(
            data.shape[:-1]
        )
    except RuntimeError:
        raise ValueError(
            f"outer_scale has shape {list(outer_scale.shape)}, but must broadcast to the rows, {list(data.shape[:-1])}."
        ) from None


class Quantized:
    """`[..., n, k]` values in a block-scaled `format`. It wraps its tensors without copying them.

    `outer_scale` is for `"nvfp4"` alone: float32, one for each row or any shape that broadcasts to that.
    """

    # Takes the gradient, if the values came from a tensor that needs one. See _ops/operands.py.
    _carrier: Tensor | None = None

    def __init__(
        self, data: Tensor, scales: Tensor, format: str, outer_scale: Tensor | float | None = None
    ) -> None:
        layout = layout_of(format)
        refuse_tangents((data, scales))
        self.format = format
        self.data = _typed("data", data, layout.data, format)
        self.scales = _typed("scales", scales, layout.scales, format)
        if data.ndim < (2 if layout.block_rows > 1 else 1):
            raise ValueError(
                f"data has shape {list(data.shape)}, which is too few dimensions for {format!r}."
            )
        expected = layout.scales_shape(self.shape)
        if list(scales.shape) != expected or scales.device != data.device:
            raise ValueError(
                f"scales has shape {list(scales.shape)} on {scales.device}, but {format!r} data of shape "
                f"{list(data.shape)} needs {expected} on {data.device}."
            )
        if outer_scale is not None and format != "nvfp4":
            raise ValueError(f"outer_scale is given, but format is {format!r}, and only 'nvfp4' has one.")
        self.outer_scale = None if outer_scale is None else _per_row(outer_scale, data)

    @property
    def shape(self) -> torch.Size:
        """Of the values, however many of them an element of `data` packs."""
        return torch.Size([*self.data.shape[:-1], self.data.shape[-1] * LAYOUTS[self.format].per_element])

    @property
    def device(self) -> torch.device:
        return self.data.device

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Quantized":
        """Some of the first dimension, such as a rank's share of the experts. A slice copies nothing."""
        if isinstance(index, tuple) or self.data.ndim < (3 if LAYOUTS[self.format].block_rows > 1 else 2):
            raise IndexError(f"{self!r} can be indexed only along a first dimension that no block spans.")
        return self._indexed(index)

    def _indexed(self, index: Any) -> "Quantized":
        outer_scale = None if self.outer_scale is None else self.outer_scale[index]
        some = Quantized(self.data[index], self.scales[index], self.format, outer_scale)
        some._carrier = None if self._carrier is None else self._carrier[index]
        return some

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        layout = LAYOUTS[self.format]
        if layout.per_element == 2:
            codes = torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2)
            elements = torch.tensor(_E2M1, dtype=torch.float32, device=self.data.device)[codes.int()]
        else:
            elements = self.data.float()
        scales = (
            self.scales.view(torch.float8_e8m0fnu) if layout.scales == torch.uint8 else self.scales
        ).float()
        if self.outer_scale is not None:
            scales = scales * self.outer_scale[..., None]
        if layout.block_rows > 1:
            scales = scales.repeat_interleave(layout.block_rows, -2)[..., : self.shape[-2], :]
        values = elements * scales.repeat_interleave(layout.block, -1)[..., : self.shape[-1]]
        return (values if self._carrier is None else values + self._carrier).to(dtype)

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, format={self.format!r}, device='{self.device}')"


_pytrees.register(Quantized, ("data", "scales", "outer_scale", "_carrier"), ("format",))


def as_stack(matrix: Quantized) -> Quantized:
    """A view with a first dimension of 1."""
    return matrix._indexed(None)


def to_operand(values: Tensor | Quantized, as_rows: bool = False) -> tuple[list[Any], int]:
    """As an operator takes them, with their format's code. Unlike weights, NVFP4 rows always have an outer scale."""
    if not isinstance(values, Quantized):
        return [values], 0
    scales = values.scales if values.scales.dtype == torch.float32 else values.scales.view(torch.uint8)
    outer_scale = values.outer_scale
    if as_rows and values.format == "nvfp4" and outer_scale is None:
        outer_scale = _per_row(1.0, values.data)
    return [values._carrier, values.data.view(torch.uint8), scales, outer_scale], native_format(values.format)


def from_operand(
    format: str, carrier: Tensor | None, data: Tensor, scales: Tensor, outer_scale: Tensor | None
) -> Quantized:
    layout = LAYOUTS[format]
    values = Quantized(
        data.view(layout.data), scales.view(layout.scales), format, outer_scale if format == "nvfp4" else None
    )
    if carrier is not None and (carrier.requires_grad or traced_without_guards()):
        values._carrier = carrier
    return values


def quantize(
    x: Tensor,
    format: str,
    *,
    round_scale: bool = False,
    outer_scale: Tensor | float | None = None,
    sms: int | None = None,
) -> Quantized:
    """Quantises `[..., n, k]` values along `k`. A block that holds a NaN or an infinity comes back as NaN.

    `round_scale` rounds FP8's float32 scales up to powers of two. `outer_scale` replaces NVFP4's own for each row.
    """
    layout = layout_of(format)
    _bridge.require_tensor("x", x)
    if x.ndim < (2 if layout.block_rows > 1 else 1):
        raise ValueError(f"x has shape {list(x.shape)}, which is too few dimensions for {format!r}.")
    given = None if outer_scale is None else _per_row(outer_scale, x)
    operand = operators.quantize(
        x=x, format=native_format(format), round_scale=bool(round_scale), outer_scale=given, sms=sms
    )
    return from_operand(format, *operand)
