"""The dense GEMMs, `d = a @ b.T + c`, as grouped GEMMs of one group. "nt" and the like say what is transposed."""

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm import _groups, _settings
from deep_gemm._checks import require, require_shape, start_from
from deep_gemm._operands import Operand, Pair, Recipe, dequantized, native, plain, scaled, transposing
from tokenyard._ops.layouts import RowLayout

# The largest n or k that tokenyard's GEMMs take. A vocabulary may be wider, so it is split.
_MAX_WIDTH = 65536


def _as_weight_gradient(a: Tensor, b: Tensor, d: Tensor, accumulate: bool) -> None:
    """Only that GEMM gives float32, adds to its result, and takes any `k`."""
    groups = _groups.single(a.shape[1], d.device)
    for left, band in zip(a.split(_MAX_WIDTH), d.split(_MAX_WIDTH), strict=True):
        for right, out in zip(b.split(_MAX_WIDTH), band.split(_MAX_WIDTH, 1), strict=True):
            ty.grouped_gemm_wgrad(
                left.T, right.T, groups, out=out[None], accumulate=accumulate, sms=_settings.sms()
            )


@torch.no_grad()
def _multiply(a: Operand, b: Operand, d: Tensor, c: Tensor | None) -> None:
    require_shape("a", a.shape, m=None, k=None)
    m, k = a.shape
    require_shape("b", b.shape, n=None, k=k)
    require("d", d, [torch.bfloat16, torch.float32], m=m, n=b.shape[0])
    accumulate = start_from(c, d)
    if d.numel() == 0 or k == 0:
        if not accumulate:
            d.zero_()
    elif accumulate or d.dtype == torch.float32 or k > _MAX_WIDTH:
        _as_weight_gradient(dequantized(a), dequantized(b), d, accumulate)
    else:
        stacked = b[None] if isinstance(b, Tensor) else b._replace(data=b.data[None], scales=b.scales[None])
        rows, w = native(a, stacked)
        for first in range(0, d.shape[1], _MAX_WIDTH):
            out = d[:, first : first + _MAX_WIDTH]
            _groups.multiply(rows, _some_rows(w, first), RowLayout(), out)


def _some_rows(w: Tensor | ty.Quantized, first: int) -> Tensor | ty.Quantized:
    if w.shape[1] <= _MAX_WIDTH:
        return w
    last = first + _MAX_WIDTH
    if isinstance(w, Tensor):
        return w[:, first:last]
    block = 128 if w.format == "fp8_block" else 1
    return ty.Quantized(w.data[:, first:last], w.scales[:, first // block : last // block], w.format)


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T + c` for quantised operands. `compiled_dims` and `disable_ue8m0_cast` have no effect.

    Args:
        a: a pair of `[m, k]` data and its scales, one for each block. Data is float8_e4m3fn, or int8 that packs two
            E2M1 values. Scales are float32, or int32 that packs four E8M0 scales along `k`.
        b: such a pair with `[n, k]` data.
        d: `[m, n]` bfloat16 or float32, the result.
        c: None, or `[m, n]` of the type of `d`. It may be `d`.
        recipe: three ints, a block's sizes along m, n and k. By default (1, 128, 128), or (1, 1, 128) for int32 scales.
        recipe_a, recipe_b: in place of `recipe`, two ints each: the sizes of that operand's blocks.
    """
    _multiply(*scaled(a, b, recipe, recipe_a, recipe_b), d, c)


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """As `fp8_gemm_nt`, but `a` is a bfloat16 `[m, k]` tensor and `b` a bfloat16 `[n, k]` one."""
    _multiply(*plain(a, b), d, c)


fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = (transposing(fp8_gemm_nt, name) for name in ("nn", "tn", "tt"))
bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (transposing(bf16_gemm_nt, name) for name in ("nn", "tn", "tt"))
