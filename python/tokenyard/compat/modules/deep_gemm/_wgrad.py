"""The weight gradients, whose groups are runs along `k`: `d[g] = a[rows of g].T @ b[rows of g] + c[g]`.

FP8 operands have a scale for each column and each block of a group's rows. That is none of tokenyard's formats, so
they are dequantised to bfloat16 first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm import _groups, _settings
from deep_gemm._checks import require, require_layout, require_shape, split_pair, start_from
from deep_gemm._operands import Pair, plain
from deep_gemm.utils.math import ceil_div, unpack_ue8m0_from_int

_FLAT_BLOCK = 128


def _groups_of(d: Tensor, ks_cpu: Sequence[int] | None, layout: Tensor, psum: bool, rows: int) -> ty.Groups:
    require("d", d, [torch.float32, torch.bfloat16], groups=None, m=None, n=None)
    require_layout("grouped_layout", layout, d, groups=len(d))
    if ks_cpu and (len(ks_cpu) != len(d) or sum(ks_cpu) != rows):
        raise ValueError(f"ks_cpu is {list(ks_cpu)}, but must be {len(d)} sizes that add up to {rows}.")
    return _groups.from_ends(layout, rows) if psum else _groups.from_counts(layout)


def _multiply(a: Tensor, b: Tensor, d: Tensor, groups: ty.Groups, c: Tensor | None) -> None:
    require_shape("a", a.shape, k=None, m=d.shape[1])
    require_shape("b", b.shape, k=len(a), n=d.shape[2])
    accumulate = start_from(c, d)
    if d.numel():
        ty.grouped_gemm_wgrad(a, b, groups, out=d, accumulate=accumulate, sms=_settings.sms())


def _split(name: str, pair: Pair) -> tuple[Tensor, Tensor]:
    data, scales = split_pair(name, pair)
    require(f"{name}'s data", data, [torch.float8_e4m3fn])
    return data, scales


def _block_of(recipe: Sequence[int]) -> int:
    if len(recipe) != 3 or tuple(recipe[:2]) != (1, 1) or recipe[2] < 1:
        raise ValueError(f"recipe is {recipe}, but a weight gradient takes (1, 1, rows in a block).")
    return recipe[2]


def _dequantize_columns(name: str, pair: Pair, groups: ty.Groups, block: int) -> Tensor:
    """`[k, width]` data. Each group's scales start a new row of them, and int32 holds four rows."""
    data, scales = _split(name, pair)
    require_shape(name, data.shape, k=None, width=None)
    require_shape(f"{name}'s scales", scales.shape, blocks=None, width=data.shape[1])
    blocks = (groups.counts + (block - 1)) // block
    if scales.dtype == torch.int32:
        blocks = (blocks + 3) & -4
        scales = unpack_ue8m0_from_int(scales.T).T
    if data.is_cpu and (needed := int(blocks.sum())) > len(scales):
        raise ValueError(
            f"{name} has scales for {len(scales)} blocks of {block} rows, but its groups have {needed}."
        )
    if len(scales) == 0 or len(blocks) == 0:
        return data.bfloat16()
    rows = torch.arange(len(data), dtype=torch.int32, device=data.device)
    group = torch.searchsorted(groups.starts, rows, right=True) - 1
    # Rows in no group take any scale.
    index = (blocks.cumsum(0) - blocks)[group] + (rows - groups.starts[group]) // block
    return data.bfloat16().mul_(scales[index.clamp_(0, len(scales) - 1)])


def _dequantize_flat(name: str, pair: Pair, width: int, groups: ty.Groups) -> Tensor:
    """Each group's `[width, its k]` matrix follows the last. The scales are `[width, blocks]`."""
    data, scales = _split(name, pair)
    blocks = ceil_div(data.numel(), max(width, 1) * _FLAT_BLOCK)
    require_shape(name, [data.numel()], elements=blocks * width * _FLAT_BLOCK)
    require(f"{name}'s scales", scales, [torch.float32], width=width, blocks=blocks)
    sizes = groups.counts // _FLAT_BLOCK
    group, place = _groups.locate(sizes, blocks)
    first = (groups.starts // _FLAT_BLOCK)[group].long() * width + place
    index = first[:, None] + sizes[group, None] * torch.arange(width, device=data.device)
    pieces = data.view(torch.uint8).reshape(-1, _FLAT_BLOCK)[index.clamp_(0, max(blocks * width - 1, 0))]
    values = data.new_empty(blocks, _FLAT_BLOCK, width, dtype=torch.bfloat16)
    values.copy_(pieces.view(data.dtype).mT)
    return values.mul_(scales.T[:, None]).flatten(0, 1)


@torch.no_grad()
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """Each group's weight gradient. `compiled_dims` has no effect.

    Args:
        a, b: bfloat16 `[k, m]` and `[k, n]`.
        d: `[groups, m, n]` float32 or bfloat16, the result.
        ks_cpu: `groups` ints, each group's rows, or None. It is only checked.
        grouped_layout: int32 `[groups]`: each group's rows, or with `use_psum_layout` its end.
        c: None, or a tensor like `d` to add to. It may be `d`.
    """
    a, b = plain(a, b)
    _multiply(a, b, d, _groups_of(d, ks_cpu, grouped_layout, use_psum_layout, len(a)), c)


@torch.no_grad()
def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """As the BF16 function, but `a` and `b` are pairs: FP8 `[k, width]`, and `[blocks, width]` scales by `recipe`."""
    block = _block_of(recipe)
    groups = _groups_of(d, ks_cpu, grouped_layout, use_psum_layout, len(_split("a", a)[0]))
    left, right = _dequantize_columns("a", a, groups, block), _dequantize_columns("b", b, groups, block)
    _multiply(left, right, d, groups, c)


@torch.no_grad()
def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """As the "tn" function, but the data is each group's `[width, its k]` in turn, and scales are `[width, blocks]`."""
    supported = _block_of(recipe) == _FLAT_BLOCK and not use_psum_layout
    if not supported or not ks_cpu or any(k % _FLAT_BLOCK for k in ks_cpu):
        raise ValueError(
            f"recipe is {recipe}, use_psum_layout {use_psum_layout} and ks_cpu {ks_cpu}, but this layout takes "
            f"only (1, 1, {_FLAT_BLOCK}), no prefix sums, and sizes that are multiples of {_FLAT_BLOCK}."
        )
    groups = _groups_of(d, ks_cpu, grouped_layout, False, sum(ks_cpu))
    left, right = _dequantize_flat("a", a, d.shape[1], groups), _dequantize_flat("b", b, d.shape[2], groups)
    require_shape("a", left.shape, k=sum(ks_cpu), m=None)
    _multiply(left, right, d, groups, c)
