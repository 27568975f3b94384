"""Arithmetic on the parts of quantised matrices: their shapes, their values, and the elements for given values.

Parts are as `Quantized` takes them, with one dimension before the matrices', except that INT4's scales may be of any
float type.
"""

import functools

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _formats
from tokenyard.integrations.layouts import LAYOUTS, Layout, Parts

_E4M3 = torch.float8_e4m3fn
_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# Rows that are dequantised at a time, since each takes several times its size in float32. They are whole blocks.
_ROWS = 512


def is_int4(layout: Layout) -> bool:
    return (layout.format or "").startswith("int4")


def meta_parts(layout: Layout, n: int, k: int) -> Parts:
    """The shapes and types of one `[n, k]` matrix's parts."""
    with torch.device("meta"):
        if layout.format is None:
            return {"data": torch.empty(1, n, k, dtype=torch.float32)}
        format = _formats.LAYOUTS[layout.format]
        blocks = format.scales_shape([1, n, k])
        parts = {
            "data": torch.empty(1, n, k // format.per_element, dtype=format.data),
            "scales": torch.empty(blocks, dtype=format.scales),
            "zero_points": torch.empty(blocks, dtype=torch.uint8),
            "outer_scale": torch.empty(1, n, dtype=torch.float32),
        }
    return {part: parts[part] for part in layout.names}


@functools.cache
def stored_parts(layout_name: str, n: int, k: int) -> Parts:
    """The same, as the layout stores them."""
    layout = LAYOUTS[layout_name]
    parts = meta_parts(layout, n, k)
    return parts | layout.restore(parts)


def _wrap(layout: Layout, parts: Parts) -> ty.Quantized:
    scales = parts["scales"]
    weight = layout.wrap(parts | {"scales": scales.bfloat16()} if is_int4(layout) else parts)
    assert isinstance(weight, ty.Quantized)
    if is_int4(layout):
        weight.scales = scales
    return weight


def dequantize(layout: Layout, parts: Parts, dtype: torch.dtype) -> Tensor:
    weight = _wrap(layout, parts)
    values = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for first in range(0, values.shape[1], _ROWS):
        rows = {part: tensor[:, first : first + _ROWS] for part, tensor in parts.items()}
        if layout.format == "fp8_block":
            rows["scales"] = parts["scales"][:, first // 128 : (first + _ROWS) // 128]
        values[:, first : first + _ROWS] = _wrap(layout, rows).dequantize(dtype)
    return values


def nearest_elements(layout: Layout, values: Tensor, parts: Parts) -> Tensor:
    """The `data` that comes closest to `values`, given the other parts."""
    shape = [*values.shape[:-1], values.shape[-1] // (2 if layout.has_4_bits else 1)]

    def level(element: int) -> Tensor:
        dtype = torch.uint8 if layout.has_4_bits else _E4M3
        data = torch.full(shape, element, dtype=dtype, device=values.device)
        return dequantize(layout, parts | {"data": data}, torch.float32)

    if not layout.has_4_bits:
        return (values / level(1)).nan_to_num().clamp(-_E4M3_MAX, _E4M3_MAX).to(_E4M3)
    if is_int4(layout):
        lowest = level(0x00)
        codes = ((values - lowest) / (level(0x11) - lowest)).nan_to_num().round().clamp(0, 15)
    else:
        # E2M1 has 2 for 1.0, and its sign in the highest bit.
        midpoints = torch.tensor(_E2M1_MIDPOINTS, dtype=torch.float32, device=values.device)
        codes = torch.bucketize((values / level(0x22)).nan_to_num().abs(), midpoints) + 8 * values.signbit()
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def quantize(layout_name: str, values: Tensor, scale_type: torch.dtype, round_scale: bool) -> Parts:
    """Parts that the layout can store without loss, if its scales are of `scale_type`."""
    layout, values = LAYOUTS[layout_name], values.contiguous()
    assert layout.format is not None
    if layout.format == "nvfp4":
        largest = values.abs().amax((1, 2)).float().clamp(min=2.0**-100)[:, None]
        weight = ty.quantize(values, "nvfp4", outer_scale=largest / (_E4M3_MAX * _E2M1_MAX))
    elif is_int4(layout):
        narrow = values.half() if scale_type == torch.float16 else values
        weight = ty.quantize(narrow, layout.format, zero_points="zero_points" in layout.names)
    else:
        powers = layout.format.startswith("fp8") and (round_scale or scale_type.itemsize == 1)
        weight = ty.quantize(values, layout.format, round_scale=powers)
    parts = {part: getattr(weight, part) for part in layout.names}
    scales = weight.scales
    if layout_name == "fp8_tensor":
        scales = scales.amax(1, keepdim=True).expand_as(scales)
    if scales.itemsize > 1 and scale_type.itemsize > 1:
        scales = scales.to(scale_type).to(scales.dtype)
    if scales is not weight.scales:
        parts["scales"] = scales
        parts["data"] = nearest_elements(layout, values, parts)
    return parts
