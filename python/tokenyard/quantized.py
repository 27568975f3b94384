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

# Of INT4 weights that have no zero points of their own.
_DEFAULT_ZERO_POINT = 8

# PyTorch's own names for what is stored as uint8.
_AS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


def _typed(name: str, tensor: Tensor, format: str, *dtypes: torch.dtype) -> Tensor:
    _bridge.require_tensor(name, tensor)
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is {tensor.layout}, but must be dense.")
    if tensor.dtype in _AS_BYTES and torch.uint8 in dtypes:
        return tensor.view(torch.uint8)
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} is {tensor.dtype}, but for {format!r} it must be {' or '.join(str(dtype) for dtype in dtypes)}."
        )
    return tensor


def _per_row(outer_scale: Tensor | float, data: Tensor) -> Tensor:
    """A view of `outer_scale` with one entry for each row of `data`."""
    if not isinstance(outer_scale, Tensor):
        outer_scale = torch.full((), outer_scale, dtype=torch.float32, device=data.device)
    _typed("outer_scale", outer_scale, "nvfp4", torch.float32)
    squeezed = outer_scale.squeeze(-1) if outer_scale.ndim == data.ndim else outer_scale
    try:
        return squeezed.expand(data.shape[:-1])
    except RuntimeError:
        raise ValueError(
            f"outer_scale has shape {list(outer_scale.shape)}, but must broadcast to the rows, {list(data.shape[:-1])}."
        ) from None


def _broadcast_scales(scales: Tensor | float, data: Tensor) -> Tensor:
    """A view of `"fp8_row"` scales with one entry for each row of `data`."""
    if isinstance(scales, (int, float)):
        scales = torch.full((), scales, dtype=torch.float32, device=data.device)
    _typed("scales", scales, "fp8_row", torch.float32)
    rows = [*data.shape[:-1], 1]
    # With fewer dimensions, a scale for each expert could pass for a scale for each row.
    if scales.ndim == data.ndim:
        fits = all(size in (1, wanted) for size, wanted in zip(scales.shape, rows, strict=True))
    else:
        fits = scales.ndim < data.ndim and scales.numel() == 1
    if not fits:
        raise ValueError(
            f"scales has shape {list(scales.shape)}, but 'fp8_row' data of shape {list(data.shape)} needs {rows}, "
            "or that with 1 wherever a scale is shared, or a single scale."
        )
    return scales if list(scales.shape) == rows else scales.expand(rows)


def _for_each_block(name: str, tensor: Tensor, values: "Quantized") -> Tensor:
    layout, data = LAYOUTS[values.format], values.data
    expected = layout.scales_shape(values.shape)
    if list(tensor.shape) == expected and tensor.device == data.device:
        return tensor
    message = (
        f"{name} has shape {list(tensor.shape)} on {tensor.device}, but {values.format!r} data of shape "
        f"{list(data.shape)} needs {expected} on {data.device}."
    )
    if layout.block_rows > 1 and list(tensor.shape) == [*expected[:-2], expected[-2] + 1, expected[-1]]:
        message += (
            " If gate and up each start their own blocks, wrap each half, and pass the pair as gate_up."
        )
    raise ValueError(message)


class Quantized:
    """`[..., n, k]` values in a block-scaled `format`. It wraps its tensors without copying them.

    Args:
        data: `[..., n, k]` float8_e4m3fn, or for the 4-bit formats `[..., n, k / 2]` uint8.
        scales: `[..., n, blocks along k]`: float32 for `"fp8"`, float8_e4m3fn for `"nvfp4"`, uint8 exponents
            for the MX formats, and bfloat16 or float16 for INT4. For `"fp8_block"` they are float32
            `[..., blocks along n, blocks along k]`. For `"fp8_row"` they are float32 `[..., n, 1]`, with 1 in any
            dimension that shares a scale, or else a single scale.
        format: `"fp8"`, `"fp8_row"`, `"fp8_block"`, `"mxfp8"`, `"mxfp4"`, `"nvfp4"`, `"int4_g32"`, `"int4_g64"` or
            `"int4_g128"`. See docs/reference/formats.md.
        outer_scale: For `"nvfp4"` alone: a number, or float32 that broadcasts to `[..., n]`.
        zero_points: For INT4 alone: uint8 from 0 to 16, of the shape of `scales`. Without them, each is 8.
    """

    zero_points: Tensor | None = None
    # Takes the gradient, if the values came from a tensor that needs one. See _ops/operands.py.
    _grad_proxy: Tensor | None = None

    def __init__(
        self,
        data: Tensor,
        scales: Tensor | float,
        format: str,
        outer_scale: Tensor | float | None = None,
        *,
        zero_points: Tensor | None = None,
    ) -> None:
        layout = layout_of(format)
        refuse_tangents((data, scales))
        self.format = format
        self.data = _typed("data", data, format, layout.data)
        if data.ndim < (2 if layout.block_rows > 1 else 1):
            raise ValueError(
                f"data has shape {list(data.shape)}, which is too few dimensions for {format!r}."
            )
        given: Any = _broadcast_scales(scales, data) if format == "fp8_row" else scales
        dtypes = (layout.scales, torch.float16) if layout.is_int4 else (layout.scales,)
        self.scales = _for_each_block("scales", _typed("scales", given, format, *dtypes), self)
        if outer_scale is not None and format != "nvfp4":
            raise ValueError(f"outer_scale is given, but format is {format!r}, and only 'nvfp4' has one.")
        self.outer_scale = None if outer_scale is None else _per_row(outer_scale, data)
        if zero_points is None:
            return
        if not layout.is_int4:
            raise ValueError(f"zero_points is given, but format is {format!r}, and only INT4 has them.")
        self.zero_points = _for_each_block(
            "zero_points", _typed("zero_points", zero_points, format, torch.uint8), self
        )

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
        some = self._with_parts({name: part[index] for name, part in self._parts().items()})
        some._grad_proxy = None if self._grad_proxy is None else self._grad_proxy[index]
        return some

    def _parts(self) -> dict[str, Tensor]:
        """Its tensors, by name. In a stack, a scale that all the rows of a matrix share is there only once."""
        scales = self.scales
        if self.format == "fp8_row" and self.data.ndim > 2 and scales.stride(-2) == 0:
            scales = scales[..., :1, :]
        zero_points = {} if self.zero_points is None else {"zero_points": self.zero_points}
        return {"data": self.data, "scales": scales, **self._outer_part(), **zero_points}

    def _outer_part(self) -> dict[str, Tensor]:
        if (scale := self.outer_scale) is None:
            return {}
        return {"outer_scale": scale[..., :1] if self.data.ndim > 2 and scale.stride(-1) == 0 else scale}

    def _with_parts(self, parts: dict[str, Tensor]) -> "Quantized":
        return from_parts(self.format, parts)

    def _operand(self, as_rows: bool) -> Operand:
        scales = self.scales.view(torch.uint8) if self.scales.itemsize == 1 else self.scales
        outer_scale = self.outer_scale
        if as_rows and self.format == "nvfp4" and outer_scale is None:
            outer_scale = _per_row(1.0, self.data)
        data = self.data.view(torch.uint8)
        return Operand(data, self.format, scales, outer_scale, self._grad_proxy, self.zero_points)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[..., n, k]` values, as a tensor of type `dtype`."""
        layout = LAYOUTS[self.format]
        stored = self.scales.view(torch.float8_e8m0fnu) if layout.scales == torch.uint8 else self.scales
        scales = stored.float()
        if self.outer_scale is not None:
            scales = scales * self.outer_scale[..., None]
        if layout.block_rows > 1:
            scales = scales.repeat_interleave(layout.block_rows, -2)[..., : self.shape[-2], :]
        values = self._elements() * self._for_each_value(scales)
        return (values if self._grad_proxy is None else values + self._grad_proxy).to(dtype)

    def _for_each_value(self, of_blocks: Tensor) -> Tensor:
        block = LAYOUTS[self.format].block
        return of_blocks if block is None else of_blocks.repeat_interleave(block, -1)[..., : self.shape[-1]]

    def _elements(self) -> Tensor:
        """In float32, less their zero points."""
        layout = LAYOUTS[self.format]
        if layout.per_element == 1:
            return self.data.float()
        codes = torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2)
        if not layout.is_int4:
            return torch.tensor(_E2M1, dtype=torch.float32, device=self.data.device)[codes.int()]
        zero_points = self.zero_points
        return codes.float() - (
            _DEFAULT_ZERO_POINT if zero_points is None else self._for_each_value(zero_points)
        )

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, format={self.format!r}, device='{self.device}')"


_pytrees.register(Quantized, ("data", "scales", "outer_scale", "zero_points", "_grad_proxy"), ("format",))


def parts_of(values: Quantized) -> dict[str, Tensor]:
    """Its tensors, by name."""
    return values._parts()


def from_parts(format: str, parts: dict[str, Tensor]) -> Quantized:
    """The reverse of `parts_of`."""
    return Quantized(
        parts["data"], parts["scales"], format, parts.get("outer_scale"), zero_points=parts.get("zero_points")
    )


def as_stack(matrix: Quantized) -> Quantized:
    """A view with a first dimension of 1."""
    return matrix._indexed(None)


def to_operand(values: Tensor | Quantized, as_rows: bool = False) -> Operand:
    """As an operator takes them. Unlike weights, NVFP4 rows always have an outer scale."""
    return values._operand(as_rows) if isinstance(values, Quantized) else Operand(values)


def from_operand(operand: Operand) -> Any:
    """The reverse of `to_operand`."""
    if operand.format is None or operand.scales is None:
        return operand.data
    layout = LAYOUTS[operand.format]
    data, scales = operand.data.view(layout.data), operand.scales
    scales = scales.view(layout.scales) if scales.itemsize == 1 else scales
    values = Quantized(data, scales, operand.format, operand.outer_scale, zero_points=operand.zero_points)
    values._grad_proxy = operand.grad_proxy
    return values


def quantize(
    x: Tensor,
    format: str,
    *,
    round_scale: bool = False,
    outer_scale: Tensor | float | None = None,
    zero_points: bool = False,
    sms: int | None = None,
) -> Quantized:
    """Quantises values along their last dimension. A block that holds a NaN or an infinity comes back as NaN.

    Args:
        x: `[..., n, k]` bfloat16, float16 or float32.
        format: As for `Quantized`.
        round_scale: Whether to round FP8's float32 scales up to powers of two.
        outer_scale: In place of NVFP4's own for each row: a number, or float32 that broadcasts to `[..., n]`.
        zero_points: For INT4: whether each block's levels span its own range, rather than a symmetric one.
        sms: The most SMs, or CPU threads, to use.

    Returns:
        The same `[..., n, k]` values in `format`. INT4's scales are float16 if `x` is, and otherwise bfloat16.
    """
    layout = layout_of(format)
    _bridge.require_tensor("x", x)
    if x.ndim < (2 if layout.block_rows > 1 else 1):
        raise ValueError(f"x has shape {list(x.shape)}, which is too few dimensions for {format!r}.")
    given = None if outer_scale is None else _per_row(outer_scale, x)
    if not isinstance(zero_points, bool):
        raise TypeError(
            f"zero_points is a {type(zero_points).__name__}, but must be True or False. Quantized wraps existing ones."
        )
    *results, found = Quantize(x, format, bool(round_scale), given, zero_points, sms).apply()
    operand = operand_of(format, *results)
    operand.zero_points = found if zero_points else None
    values: Quantized = from_operand(operand)
    return values
