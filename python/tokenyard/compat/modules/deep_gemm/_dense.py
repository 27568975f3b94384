"""The dense products, `d = a @ b.T + c`, as a single group. A name's last two letters say how `a` and `b` lie."""

from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm import _groups, _settings
from deep_gemm._checks import require, require_shape, start_from
from deep_gemm._operands import (
    Operand,
    Pair,
    Recipe,
    dequantized,
    native,
    plain,
    scaled,
    transposed,
    transposed_tensor,
)

# Of tokenyard's operands. A vocabulary may be wider.
_MAX_WIDTH = 65536


def _as_weight_gradient(a: Tensor, b: Tensor, d: Tensor, accumulate: bool) -> None:
    """That product alone gives float32, adds to its result, and takes any `k`."""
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
            _groups.multiply(rows, _some_rows(w, first), _groups.Layout(), out)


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
    _multiply(*scaled(a, b, recipe, recipe_a, recipe_b), d, c)


def fp8_gemm_nn(a: Pair, b: Pair, *args: Any, **kwargs: Any) -> None:
    fp8_gemm_nt(a, transposed("b", b), *args, **kwargs)


def fp8_gemm_tn(a: Pair, b: Pair, *args: Any, **kwargs: Any) -> None:
    fp8_gemm_nt(transposed("a", a), transposed("b", b), *args, **kwargs)


def fp8_gemm_tt(a: Pair, b: Pair, *args: Any, **kwargs: Any) -> None:
    fp8_gemm_nt(transposed("a", a), b, *args, **kwargs)


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    _multiply(*plain(a, b), d, c)


def bf16_gemm_nn(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> None:
    bf16_gemm_nt(a, transposed_tensor("b", b), *args, **kwargs)


def bf16_gemm_tn(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> None:
    bf16_gemm_nt(transposed_tensor("a", a), transposed_tensor("b", b), *args, **kwargs)


def bf16_gemm_tt(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> None:
    bf16_gemm_nt(transposed_tensor("a", a), b, *args, **kwargs)
