"""4-bit weights in the order in which Hopper's kernels read them fastest."""

from typing import TypeVar

import torch
from torch import Tensor

from tokenyard import _C, _bridge, _pytrees
from tokenyard._formats import CODES, RepackedLayout, checked_format
from tokenyard._ops.operands import Operand
from tokenyard.quantized import Quantized, _per_row, _typed, as_stack, to_operand

_Weight = TypeVar("_Weight", Tensor, Quantized, Tensor | Quantized)


class Repacked(Quantized):
    """`[experts, n, k]` or `[n, k]` weights, as `repack` leaves them. It wraps its tensors without copying them.

    Its three arguments are all that there is to save. It has no `scales` or `zero_points`: `unpack` gives them.

    Args:
        data: uint8 `[experts, n / 64, bytes]` or `[n / 64, bytes]`, with the scales and any zero points in it.
        layout: The `layout` that `data` had.
        outer_scale: For `"nvfp4"` alone: a number, or float32 that broadcasts to `[..., n]`.
    """

    def __init__(self, data: Tensor, layout: str, outer_scale: Tensor | float | None = None) -> None:
        if not isinstance(layout, str):
            raise TypeError(f"layout is a {type(layout).__name__}, but must be the str that a Repacked had.")
        self.data, self.layout = _typed("data", data, layout, torch.uint8), layout
        if data.ndim not in (2, 3):
            raise ValueError(
                f"data has shape {list(data.shape)}, but repacked weights have 2 or 3 dimensions."
            )
        if not torch.compiler.is_compiling():
            _C.check_layout(layout, data.shape[-1])
        self.format = RepackedLayout.named(layout).format
        if outer_scale is not None and self.format != "nvfp4":
            raise ValueError(
                f"outer_scale is given, but format is {self.format!r}, and only 'nvfp4' has one."
            )
        values = data.new_empty(()).expand(self.shape)
        self.outer_scale = None if outer_scale is None else _per_row(outer_scale, values)

    @property
    def shape(self) -> torch.Size:
        """Of the values."""
        return torch.Size(RepackedLayout.named(self.layout).values_shape(self.data.shape))

    @property
    def row_format(self) -> str | None:
        """`"fp8_row"` or `"fp8"` if it takes only such rows, or None if it is multiplied in 16 bits."""
        return RepackedLayout.named(self.layout).row_format

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> Quantized:
        """Some of the experts. A slice copies nothing."""
        if isinstance(index, tuple) or self.data.ndim < 3:
            raise IndexError(f"{self!r} can be indexed only along its experts.")
        return self._indexed(index)

    def unpack(self) -> Quantized:
        """The same values as checkpoints store them, in new memory."""
        if self.data.ndim == 2:
            return _unpacked(as_stack(self))[0]
        return _unpacked(self)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[..., n, k]` values, as a tensor of type `dtype`."""
        return self.unpack().dequantize(dtype)

    def copy_(self, w: Quantized) -> "Repacked":
        """Takes new weights in place, so that captured graphs see them. If it raises, nothing has changed.

        Args:
            w: Of the same shape, format and device, as a checkpoint stores them or in this layout.
        """
        if not isinstance(w, Quantized):
            raise TypeError(f"w is a {type(w).__name__}, but must be a Quantized.")
        if (w.shape, w.format, w.device) != (self.shape, self.format, self.device):
            raise ValueError(f"w is {w!r}, but must have the shape, format and device of {self!r}.")
        new = w if isinstance(w, Repacked) else _repacked(w, self.row_format)
        if not isinstance(new, Repacked) or new.layout != self.layout:
            raise ValueError(
                f"w repacks to {getattr(new, 'layout', None)!r}, but these weights have the layout {self.layout!r}. "
                "Its scales must have the same type, and zero points if these do. If they are too far apart for "
                "FP8 rows, repack the layer with no format."
            )
        scale, new_scale = self._outer_part().get("outer_scale"), new._outer_part().get("outer_scale")
        if scale is not None and new_scale is not None and scale.stride().count(0) == 0:
            if new_scale.shape[-1] > scale.shape[-1]:
                raise ValueError(
                    "w has an outer_scale for each row, but these weights have one for each expert."
                )
            scale.copy_(new_scale)
        elif scale is not None or new_scale is not None:
            raise ValueError(
                "outer_scale cannot change in place. Both weights need one, and these must have one for each expert "
                "or each row."
            )
        self.data.copy_(new.data)
        return self

    def _parts(self) -> dict[str, Tensor]:
        return {"data": self.data, **self._outer_part()}

    def _with_parts(self, parts: dict[str, Tensor]) -> Quantized:
        return Repacked(parts["data"], self.layout, parts.get("outer_scale"))

    def _operand(self, as_rows: bool) -> Operand:
        if as_rows:
            raise TypeError("The rows are Repacked, but only weights can be.")
        return Operand(self.data, self.format, outer_scale=self.outer_scale, layout=self.layout)

    def __repr__(self) -> str:
        return f"Repacked(shape={list(self.shape)}, layout={self.layout!r}, device='{self.device}')"


_pytrees.register(Repacked, ("data", "outer_scale"), ("format", "layout"))


def _unpacked(stack: Quantized) -> Quantized:
    data, scales, zero_points = _C.unpack(to_operand(stack).native("w"), _bridge.context(stack.device, None))
    scales = scales.view(torch.float8_e4m3fn) if stack.format == "nvfp4" else scales
    return Quantized(data, scales, stack.format, stack.outer_scale, zero_points=zero_points)


def _repacked(w: Quantized, format: str | None) -> Quantized:
    stack = as_stack(w) if w.data.ndim == 2 else w
    found = _C.repack(to_operand(stack).native("w"), CODES[format], _bridge.context(w.device, None))
    if found is None:
        return w
    data, layout = found
    return Repacked(data[0] if w.data.ndim == 2 else data, layout, w.outer_scale)


def repack(w: _Weight, format: str | None = None) -> _Weight:
    """Lays weights out for the fastest kernels, once, as a model loads. No value changes. It waits for the GPU.

    Args:
        w: `[experts, n, k]` weights, or a shared expert's `[n, k]`, in any format.
        format: That of the rows that they will meet, as in `moe`.

    Returns:
        A `Repacked` of as many bytes, if `w` has 4 bits, `n` and `k` are multiples of 64, and the device is Hopper or
        the CPU. Otherwise `w` itself, which is then in its fastest layout already.
    """
    checked_format(format)
    if isinstance(w, Tensor):
        return w
    if not isinstance(w, Quantized):
        raise TypeError(f"w is a {type(w).__name__}, but must be a tensor or a Quantized.")
    if w._grad_proxy is not None:
        raise ValueError(
            "w needs a gradient, but repacked weights get none. Quantise it under torch.no_grad()."
        )
    if w.device.type == "cuda" and torch.cuda.get_device_capability(w.device) != (9, 0):
        return w
    return _repacked(w, format)
