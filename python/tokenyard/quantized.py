"""Block-scaled number formats. A value is its element times its block's scale. The last block may be short."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard import _C, _bridge

# In the order of the native Format.
_NATIVE_FORMATS = (None, "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "logfmt")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class _Layout(NamedTuple):
    data: torch.dtype
    scales: torch.dtype
    block: int  # Values along k that share a scale.
    block_rows: int = 1

    @property
    def per_element(self) -> int:
        return 2 if self.data == torch.uint8 else 1


_LAYOUTS = {
    "fp8": _Layout(torch.float8_e4m3fn, torch.float32, 128),
    "fp8_block": _Layout(torch.float8_e4m3fn, torch.float32, 128, block_rows=128),
    "mxfp8": _Layout(torch.float8_e4m3fn, torch.uint8, 32),
    "mxfp4": _Layout(torch.uint8, torch.uint8, 32),
    "nvfp4": _Layout(torch.uint8, torch.float8_e4m3fn, 16),
}

# PyTorch's own names for what is stored as uint8.
_AS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


def native_format(format: str | None) -> int:
    if format not in _NATIVE_FORMATS:
        raise ValueError(f"format is {format!r}, but must be one of {', '.join(map(repr, _NATIVE_FORMATS))}.")
    return _NATIVE_FORMATS.index(format)


def _layout(format: str) -> _Layout:
    if format not in _LAYOUTS:
        raise ValueError(f"format is {format!r}, but must be one of {', '.join(map(repr, _LAYOUTS))}.")
    return _LAYOUTS[format]


def _typed(name: str, tensor: Tensor, dtype: torch.dtype, format: str) -> Tensor:
    _bridge.require_tensor(name, tensor)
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

    def __init__(
        self, data: Tensor, scales: Tensor, format: str, outer_scale: Tensor | float | None = None
    ) -> None:
        layout = _layout(format)
        self.format = format
        self.data = _typed("data", data, layout.data, format)
        self.scales = _typed("scales", scales, layout.scales, format)
        if data.ndim < (2 if layout.block_rows > 1 else 1):
            raise ValueError(
                f"data has shape {list(data.shape)}, which is too few dimensions for {format!r}."
            )
        expected = [*data.shape[:-1], math.ceil(self.shape[-1] / layout.block)]
        if layout.block_rows > 1:
            expected[-2] = math.ceil(expected[-2] / layout.block_rows)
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
        return torch.Size([*self.data.shape[:-1], self.data.shape[-1] * _LAYOUTS[self.format].per_element])

    @property
    def device(self) -> torch.device:
        return self.data.device

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Quantized":
        """Some of the first dimension, such as a rank's share of the experts. A slice copies nothing."""
        if isinstance(index, tuple) or self.data.ndim < (3 if _LAYOUTS[self.format].block_rows > 1 else 2):
            raise IndexError(f"{self!r} can be indexed only along a first dimension that no block spans.")
        outer_scale = None if self.outer_scale is None else self.outer_scale[index]
        return Quantized(self.data[index], self.scales[index], self.format, outer_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        layout = _LAYOUTS[self.format]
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
        return (elements * scales.repeat_interleave(layout.block, -1)[..., : self.shape[-1]]).to(dtype)

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, format={self.format!r}, device='{self.device}')"


def native_weights(name: str, values: Tensor | Quantized) -> tuple[int, Any, Any, Any]:
    if not isinstance(values, Quantized):
        return 0, _bridge.view(name, values), None, None
    scales = values.scales if values.scales.dtype == torch.float32 else values.scales.view(torch.uint8)
    return (
        native_format(values.format),
        _bridge.view(f"{name}.data", values.data.view(torch.uint8)),
        _bridge.view(f"{name}.scales", scales),
        _bridge.optional_view(f"{name}.outer_scale", values.outer_scale),
    )


def native_rows(name: str, rows: Tensor | Quantized) -> tuple[int, Any, Any, Any]:
    """Unlike weights, NVFP4 rows always carry an outer scale."""
    if isinstance(rows, Quantized) and rows.format == "nvfp4" and rows.outer_scale is None:
        rows = Quantized(rows.data, rows.scales, rows.format, 1.0)
    return native_weights(name, rows)


def from_native(format: str, data: Tensor, scales: Tensor, outer_scale: Tensor | None) -> Quantized:
    layout = _LAYOUTS[format]
    return Quantized(data.view(layout.data), scales.view(layout.scales), format, outer_scale)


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
    layout = _layout(format)
    _bridge.require_tensor("x", x)
    if x.ndim < (2 if layout.block_rows > 1 else 1):
        raise ValueError(f"x has shape {list(x.shape)}, which is too few dimensions for {format!r}.")
    leading = x.shape[:-1]
    rows = x.reshape(leading.numel(), x.shape[-1])
    given = None if outer_scale is None else _per_row(outer_scale, x).reshape(-1)
    data, scales, outer = _C.quantize(
        _bridge.view("x", rows),
        native_format(format),
        bool(round_scale),
        _bridge.optional_view("outer_scale", given),
        leading[-1] if leading else 1,
        _bridge.context(x.device, sms),
    )
    scale_rows = (*leading[:-1], math.ceil(leading[-1] / layout.block_rows)) if leading else ()
    return from_native(
        format,
        data.view(*leading, data.shape[1]),
        scales.view(*scale_rows, scales.shape[1]),
        None if outer is None else outer.view(leading),
    )
