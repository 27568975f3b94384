"""DeepGEMM's pairs of data and scales, as values that tokenyard multiplies.

A recipe that is one of tokenyard's formats is wrapped without a copy. Any other is dequantised to bfloat16, which is
exact for scales that are powers of two. Nothing is ever quantised again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm._checks import require, require_scales, split_pair
from deep_gemm.utils.math import ceil_div

Pair = Sequence[Tensor]
Recipe = Sequence[int] | None


class Scaled(NamedTuple):
    """`[..., mn, k]` values, with a scale for each `block_mn × block_k` of them."""

    data: Tensor
    scales: Tensor
    block_mn: int
    block_k: int

    @property
    def packed_dim(self) -> int | None:
        """The dimension along which two 4-bit values share a byte."""
        if self.data.dtype != torch.int8:
            return None
        return -1 if self.data.stride(-1) == 1 else -2

    @property
    def shape(self) -> torch.Size:
        shape = list(self.data.shape)
        if self.packed_dim:
            shape[self.packed_dim] *= 2
        return torch.Size(shape)

    def exponents(self) -> Tensor:
        """Of int32 scales: one byte a block."""
        words = self.scales.clone(memory_format=torch.contiguous_format).flatten()
        codes = words.view(torch.uint8).view(*self.scales.shape[:-1], 4 * self.scales.shape[-1])
        return codes[..., : ceil_div(self.shape[-1], self.block_k)]

    def float_scales(self) -> Tensor:
        if self.scales.dtype == torch.float32:
            return self.scales
        return self.exponents().view(torch.float8_e8m0fnu).float()

    def by_row(self) -> "Scaled":
        if self.block_mn == 1:
            return self
        scales = self.scales.repeat_interleave(self.block_mn, -2)[..., : self.shape[-2], :]
        return self._replace(scales=scales, block_mn=1)


Operand = Tensor | Scaled


def _checked(name: str, data: Tensor, scales: Tensor, block_mn: int, block_k: int) -> Scaled:
    if data.ndim < 2:
        raise ValueError(f"{name} has shape {list(data.shape)}, which is too few dimensions.")
    scaled = Scaled(data, scales, block_mn, block_k)
    require_scales(f"{name}'s scales", scales, scaled.shape, block_mn, block_k)
    return scaled


def scaled(a: Pair, b: Pair, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[Scaled, Scaled]:
    a, b = split_pair("a", a), split_pair("b", b)
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            recipe = (1, 128 if b[1].dtype == torch.float32 else 1, 128)
        if len(recipe) != 3:
            raise ValueError(f"recipe is {recipe}, but must be a block's sizes along m, n and k.")
        recipe_a, recipe_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    elif recipe is not None or recipe_a is None or recipe_b is None or {len(recipe_a), len(recipe_b)} != {2}:
        raise ValueError(
            f"recipe is {recipe}, recipe_a {recipe_a} and recipe_b {recipe_b}, but a call takes either the first "
            "or both of the others, which are pairs."
        )
    return _checked("a", a[0], a[1], *recipe_a), _checked("b", b[0], b[1], *recipe_b)


def plain(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    require("a", a, [torch.bfloat16])
    require("b", b, [torch.bfloat16])
    return a, b


def _transposed(name: str, operand: Any, is_pair: bool) -> Any:
    if is_pair:
        return [_transposed(name, tensor, False) for tensor in split_pair(name, operand)]
    if isinstance(operand, Tensor) and operand.ndim < 2:
        raise ValueError(f"{name} has shape {list(operand.shape)}, which is too few dimensions.")
    return operand.mT if isinstance(operand, Tensor) else operand


def transposing(gemm: Callable[..., None], layout: str) -> Callable[..., None]:
    """The function that has `layout`, such as "tn", in its name where `gemm` has "nt"."""
    is_pair = "fp8" in gemm.__name__

    def variant(a: Any, b: Any, *args: Any, **kwargs: Any) -> None:
        a = _transposed("a", a, is_pair) if layout[0] == "t" else a
        gemm(a, _transposed("b", b, is_pair) if layout[1] == "n" else b, *args, **kwargs)

    shapes = "[k, m]" if layout[0] == "t" else "[m, k]", "[k, n]" if layout[1] == "n" else "[n, k]"
    variant.__doc__ = f"As `{gemm.__name__}`, but the matrices of `a` are {shapes[0]} and of `b` {shapes[1]}."
    variant.__name__ = variant.__qualname__ = gemm.__name__.replace("_nt", f"_{layout}")
    variant.__module__ = gemm.__module__
    return variant


def _from_4_bits(data: Tensor) -> Tensor:
    """An E2M1 code's bits, in their places in an E4M3 code, give a 64th of its value."""
    pairs = data.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).bfloat16() * 64


def dequantized(values: Operand) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if values.packed_dim:
        elements = _from_4_bits(values.data) if values.packed_dim == -1 else _from_4_bits(values.data.mT).mT
    else:
        elements = values.data.bfloat16()
    scales, block = values.by_row().float_scales(), values.block_k
    whole = values.shape[-1] // block
    elements[..., : whole * block].unflatten(-1, (whole, block)).mul_(scales[..., :whole, None])
    if whole < scales.shape[-1]:
        elements[..., whole * block :].mul_(scales[..., whole:])
    return elements


def _by_row(values: Operand) -> Tensor | ty.Quantized:
    if isinstance(values, Tensor):
        return values
    if values.block_k == 128 and not values.packed_dim:
        return ty.Quantized(values.data, values.by_row().float_scales(), "fp8")
    if values.block_k == 32 and values.scales.dtype == torch.int32 and values.packed_dim != -2:
        data = values.data.view(torch.uint8) if values.packed_dim else values.data
        return ty.Quantized(data, values.by_row().exponents(), "mxfp4" if values.packed_dim else "mxfp8")
    return dequantized(values)


def native(a: Operand, b: Operand) -> tuple[Tensor | ty.Quantized, Tensor | ty.Quantized]:
    """The rows and weights of `ty.grouped_gemm`."""
    rows = _by_row(a)
    # Against "fp8_block" weights, rows in any other format would be quantised again.
    in_fp8 = isinstance(rows, ty.Quantized) and rows.format == "fp8"
    if in_fp8 and isinstance(b, Scaled) and (b.block_mn, b.block_k, b.packed_dim) == (128, 128, None):
        return rows, ty.Quantized(b.data, b.float_scales(), "fp8_block")
    return rows, _by_row(b)
