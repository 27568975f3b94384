"""Rounding, E8M0 scales, and casts to FP8 by DeepGEMM's rule, which puts a floor under each block's scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_gemm import _handover, _real
from deep_gemm._checks import require, require_shape

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
    "unpack_ue8m0_from_int",
]

_MANTISSA_BITS = 23
_NAN_CODE = 255
_LEAST_MAGNITUDE = 1e-4


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return x + -x % y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least power of two that is at least `|x|`, within float32's normal range."""
    bounded = x.float().abs().nan_to_num(torch.inf).clamp(2.0**-126, 2.0**127)
    step = 1 << _MANTISSA_BITS
    return ((bounded.view(torch.int32) + (step - 1)) & -step).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Four scales to an int32, the first in its low byte. One that is neither 0 nor a power of two becomes NaN."""
    require("x", x, [torch.float32])
    if x.ndim == 0 or x.shape[-1] % 4:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be a multiple of 4.")
    bits = x.view(torch.int32)
    codes = (bits >> _MANTISSA_BITS).to(torch.uint8)
    codes.masked_fill_(codes.int() << _MANTISSA_BITS != bits, _NAN_CODE)
    return codes.flatten().view(torch.int32).view(*x.shape[:-1], x.shape[-1] // 4)


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """From int32 `[..., n]` to the float32 `[..., 4 × n]` scales that it packs."""
    require("packed_sf", packed_sf, [torch.int32])
    codes = packed_sf.contiguous().flatten().view(torch.uint8)
    scales = codes.view(torch.float8_e8m0fnu).float().masked_fill_(codes == 0, 0)
    return scales.view(*packed_sf.shape[:-1], 4 * packed_sf.shape[-1])


def _cast(x: Tensor, height: int, width: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    require_shape("x", x.shape, rows=None, columns=None)
    rows, columns = x.shape
    padded = pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(ceil_div(rows, height), height, ceil_div(columns, width), width)
    scales = blocks.abs().amax((1, 3)).clamp(min=_LEAST_MAGNITUDE) / torch.finfo(torch.float8_e4m3fn).max
    if use_ue8m0:
        scales = ceil_to_ue8m0(scales)
    elements = (blocks * scales.reciprocal()[:, None, :, None]).reshape(padded.shape)[:rows, :columns]
    return elements.to(torch.float8_e4m3fn).contiguous(), scales


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """FP8 data for an `[m, k]` tensor, and a scale for each `1 × gran_k` block: a power of two if `use_ue8m0`."""
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is set, but only scales made with use_ue8m0 can be packed.")
    data, scales = _cast(x, 1, gran_k, use_ue8m0)
    return data, pack_ue8m0_to_int(pad(scales, (0, -scales.shape[1] % 4))) if use_packed_ue8m0 else scales


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, in blocks of `gran_k × 1`."""
    return _cast(x, gran_k, 1, use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, in blocks of `gran_k × gran_k`."""
    return _cast(x, gran_k, gran_k, use_ue8m0)


_handover.hand_over(globals(), set(__all__) - {"align", "ceil_div"})

__getattr__ = _real.fallback(__name__)
