"""Scales laid out as DeepGEMM's kernels want them.

tokenyard's GEMMs take any strides. But engines rely on these, and pass the results to the real library too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_gemm import _groups, _handover, _real
from deep_gemm._checks import require, require_layout, require_scales
from deep_gemm._settings import (
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)
from deep_gemm.utils.math import align, ceil_div, pack_ue8m0_to_int

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]

get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout

_TMA_BYTES = 16


def get_tma_aligned_size(x: int, element_size: int) -> int:
    if element_size < 1 or _TMA_BYTES % element_size:
        raise ValueError(f"element_size is {element_size}, but must divide {_TMA_BYTES}.")
    return align(x, _TMA_BYTES // element_size)


def _require_matrices(sf: Tensor) -> None:
    require("sf", sf, [torch.float32])
    if sf.ndim not in (2, 3):
        raise ValueError(f"sf has shape {list(sf.shape)}, but must be [mn, blocks] or [groups, mn, blocks].")


def _by_column(sf: Tensor) -> Tensor:
    step = get_tma_aligned_size(sf.shape[-2], sf.itemsize)
    strides = (step * sf.shape[-1], 1, step)[-sf.ndim :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Float32 `[..., mn, blocks]` scales, laid out with each column contiguous and starting on 16 bytes."""
    _require_matrices(sf)
    return _by_column(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Tensor:
    """Likewise, packed as by `pack_ue8m0_to_int`. Padding may hold anything, so `psum_layout` is not needed."""
    _require_matrices(sf)
    return _by_column(pack_ue8m0_to_int(pad(sf, (0, -sf.shape[-1] % 4))))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks_cpu: Sequence[int] | None,
    gran_k: int,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
) -> Tensor:
    """Packs a weight gradient's `[blocks, mn]` scales four rows into one, starting afresh at each group."""
    require("sf", sf, [torch.float32], blocks=None, mn=None)
    require_layout("grouped_layout", grouped_layout, sf, groups=None)
    sizes = grouped_layout
    if use_psum_layout:
        sizes = _groups.from_ends(grouped_layout, 2**31 - 1, k_alignment).counts
    rows = sum(ceil_div(k, 4 * gran_k) for k in ks_cpu) if ks_cpu else (len(sf) + 3 * len(sizes)) // 4
    if len(sf) == 0 or len(sizes) == 0:
        return sf.new_zeros(rows, sf.shape[1], dtype=torch.int32)
    blocks = (sizes + (gran_k - 1)) // gran_k
    group, place = _groups.locate((blocks + 3) & -4, 4 * rows)
    index = ((blocks.cumsum(0) - blocks)[group] + place).clamp_(max=len(sf) - 1)
    spread = sf[index].masked_fill_((place >= blocks[group])[:, None], 0)
    return pack_ue8m0_to_int(spread.T).T.contiguous()


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """As DeepGEMM does on the GPU that holds `sf`. Before Blackwell, blocks of 128 along `k` stay in float32."""
    if len(recipe) != (2 if is_sfa is None else 3):
        raise ValueError(
            f"recipe is {recipe}, but must have three sizes if is_sfa is given, and otherwise two."
        )
    block_mn, block_k = recipe[1 if is_sfa is False else 0], recipe[-1]
    require("sf", sf, [torch.float32, torch.int32])
    shape = [mn, k] if num_groups is None else [num_groups, mn, k]
    require_scales("the scales in sf", sf, shape, block_mn, block_k)
    if sf.dtype == torch.int32:
        return _by_column(sf)
    blackwell = sf.is_cuda and torch.cuda.get_device_capability(sf.device)[0] >= 10
    if disable_ue8m0_cast or (block_k == 128 and not blackwell):
        return _by_column(sf) if block_mn == 1 else sf
    return get_mn_major_tma_aligned_packed_ue8m0_tensor(sf.repeat_interleave(block_mn, -2)[..., :mn, :])


_GETTERS = [name for name in __all__ if name.startswith("get_") and name != "get_tma_aligned_size"]
_handover.hand_over(globals(), [*_GETTERS, "transform_sf_into_required_layout"])

__getattr__ = _real.fallback(__name__)
