"""Block-scaled number formats. A value is its element times its block's scale. The last block may be short."""

from typing import Any

import torch
from torch import Tensor

from tokenyard import _bridge, _pytrees
from tokenyard._formats import LAYOUTS, layout_of
from tokenyard._ops.operands import Operand, operand_of
from tokenyard._ops.quantize import Quantize
from tokenyard._transforms import refuse_tangents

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
    squeezed = outer_scale.squeeze(-1) if outer_scale.ndim == data.ndim else outer_scale
    try:
        return squeezed.expand(data.shape[:-1])
    except RuntimeError:
        raise ValueError(
            f"outer_scale has shape {list(outer_scale.shape)}, but must broadcast to the rows, {list(data.shape[:-1])}."
        ) from None


class Quantized:
    """`[..., n, k]` values in a block-scaled `format`. It wraps its tensors without copying them.

    Args:
        data: `[..., n, k]` float8_e4m3fn, or for the 4-bit formats `[..., n, k / 2]` uint8.
        scales: `[..., n, blocks along k]`: float32 for `"fp8"`, float8_e4m3fn for `"nvfp4"`, and uint8 exponents
            for the MX formats. For `"fp8_block"` they are float32 `[..., blocks along n, blocks along k]`.
        format: `"fp8"`, `"fp8_block"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"`. See docs/reference/formats.md.
        outer_scale: For `"nvfp4"` alone: a number, or float32 that broadcasts to `[..., n]`.
    """

    # Takes the gradient, if the values came from a tensor that needs one. See _ops/operands.py.
    _grad_proxy: Tensor | None = None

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
        """That of `data`."""
        return self.data.device

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Quantized":
        """Some of the first dimension, such as a rank's share of the experts. A slice copies nothing."""
        if isinstance(index, tuple) or self.data.ndim < (3 if LAYOUTS[self.format].block_rows > 1 else 2):
            raise IndexError(f"{self!r} can be indexed only along a first dimension that no block spans.")
        return self._indexed(index)

    def _indexed(self, index: Any) -> "Quantized":
        outer_scale = None if self.outer_scale is None else self.outer_scale[index]
        some = Quantized(self.data[index], self.scales[index], self.format, outer_scale)
        some._grad_proxy = None if self._grad_proxy is None else self._grad_proxy[index]
        return some

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[..., n, k]` values, as a tensor of type `dtype`."""
        layout = LAYOUTS[self.format]
        if layout.per_element == 2:
            codes = torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2)
            elements = torch.tensor(_E2M1, dtype=torch.float32, device=self.data.device)[codes.int()]
        else:
            elements = self.data.float()
        stored = self.scales.view(torch.float8_e8m0fnu) if layout.scales == torch.uint8 else self.scales
        scales = stored.float()
        if self.outer_scale is not None:
            scales = scales * self.outer_scale[..., None]
        if layout.block_rows > 1:
            scales = scales.repeat_interleave(layout.block_rows, -2)[..., : self.shape[-2], :]
        values = elements * scales.repeat_interleave(layout.block, -1)[..., : self.shape[-1]]
        return (values if self._grad_proxy is None else values + self._grad_proxy).to(dtype)

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, format={self.format!r}, device='{self.device}')"


_pytrees.register(Quantized, ("data", "scales", "outer_scale", "_grad_proxy"), ("format",))


def as_stack(matrix: Quantized) -> Quantized:
    """A view with a first dimension of 1."""
    return matrix._indexed(None)


def to_operand(values: Tensor | Quantized, as_rows: bool = False) -> Operand:
    """As an operator takes them. Unlike weights, NVFP4 rows always have an outer scale."""
    if not isinstance(values, Quantized):
        return Operand(values)
    scales = values.scales if values.scales.dtype == torch.float32 else values.scales.view(torch.uint8)
    outer_scale = values.outer_scale
    if as_rows and values.format == "nvfp4" and outer_scale is None:
        outer_scale = _per_row(1.0, values.data)
    return Operand(values.data.view(torch.uint8), values.format, scales, outer_scale, values._grad_proxy)


def from_operand(operand: Operand) -> Any:
    """The reverse of `to_operand`."""
    if operand.format is None or operand.scales is None:
        return operand.data
    layout = LAYOUTS[operand.format]
    data, scales = operand.data.view(layout.data), operand.scales.view(layout.scales)
    values = Quantized(data, scales, operand.format, operand.outer_scale)
    values._grad_proxy = operand.grad_proxy
    return values


def quantize(
    x: Tensor,
    format: str,
    *,
    round_scale: bool = False,
    outer_scale: Tensor | float | None = None,
    sms: int | None = None,
) -> Quantized:
    """Quantises values along their last dimension. A block that holds a NaN or an infinity comes back as NaN.

    Args:
        x: `[..., n, k]` bfloat16, float16 or float32.
        format: As for `Quantized`.
        round_scale: Whether to round FP8's float32 scales up to powers of two.
        outer_scale: In place of NVFP4's own for each row: a number, or float32 that broadcasts to `[..., n]`.
        sms: The most SMs, or CPU threads, to use.

    Returns:
        The same `[..., n, k]` values in `format`.
    """
    layout = layout_of(format)
    _bridge.require_tensor("x", x)
    if x.ndim < (2 if layout.block_rows > 1 else 1):
        raise ValueError(f"x has shape {list(x.shape)}, which is too few dimensions for {format!r}.")
    given = None if outer_scale is None else _per_row(outer_scale, x)
    results = Quantize(x, format, bool(round_scale), given, sms).apply()
    values: Quantized = from_operand(operand_of(format, *results))
    return values
