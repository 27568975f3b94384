"""DeepGEMM's layouts, as tokenyard's GEMMs read them. Their values are checked only on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm import _settings
from tokenyard._ops import layouts
from tokenyard.quantized import to_operand

# As in the native RowLayout.
_INDICES, _ENDS, _MASK, _WHOLE = range(4)


class Layout(NamedTuple):
    """By default, one group has every row."""

    kind: int = _WHOLE
    values: Tensor | None = None
    block: int = 1
    zero_padding: bool = False
    expected_rows: int = 0


def multiply(rows: Tensor | ty.Quantized, w: Tensor | ty.Quantized, layout: Layout, d: Tensor) -> None:
    """With a mask, `rows` has a leading dimension of groups. Their scales keep it, and so may have any strides."""
    (left, rows_format), (right, w_format) = to_operand(rows), to_operand(w)
    if layout.kind == _MASK:
        data = 1 if rows_format else 0
        left[data] = left[data].flatten(0, 1)
    layouts.gemm_by_layout(
        rows=left,
        rows_format=rows_format,
        w=right,
        w_format=w_format,
        **layout._asdict(),
        sms=_settings.sms(),
        d=d,
    )


def _check_indices(indices: Tensor, count: int, alignment: int) -> None:
    if (largest := int(indices.max())) >= count:
        raise ValueError(f"grouped_layout names group {largest}, but b has only {count} groups.")
    heads = indices[::alignment].repeat_interleave(alignment)[: len(indices)]
    if len(misplaced := ((indices >= 0) & (indices != heads)).nonzero()):
        row = int(misplaced[0])
        raise ValueError(
            f"grouped_layout has group {int(indices[row])} at row {row}, in a block that starts with "
            f"{int(heads[row])}. Each group must start at a multiple of the alignment, {alignment}."
        )


def _check_ends(ends: Tensor, rows: int, alignment: int) -> None:
    # An empty group may end where the last did, before its own start.
    blocks = -(-ends.long() // alignment)
    if ((blocks.diff(prepend=blocks.new_zeros(1)) < 0) | (ends > rows)).any():
        raise ValueError(
            f"grouped_layout is {ends.tolist()}, but prefix sums must rise from 0 to {rows} at most."
        )


def by_indices(indices: Tensor, count: int) -> Layout:
    """Padding is always zeroed: DeepGEMM writes whole blocks here, whatever `ensure_zero_padding` says."""
    alignment = _settings.get_mk_alignment_for_contiguous_layout()
    if indices.is_cpu:
        _check_indices(indices, count, alignment)
    return Layout(_INDICES, indices, alignment, zero_padding=True)


def by_ends(ends: Tensor, rows: int, zero_padding: bool, expected_rows: int | None) -> Layout:
    alignment = _settings.get_mk_alignment_for_contiguous_layout()
    if ends.is_cpu:
        _check_ends(ends, rows, alignment)
    return Layout(_ENDS, ends, alignment, bool(zero_padding), expected_rows or 0)


def by_mask(counts: Tensor, max_rows: int, expected_rows: int | None) -> Layout:
    if counts.is_cpu and ((counts < 0) | (counts > max_rows)).any():
        raise ValueError(f"masked_m is {counts.tolist()}, but each group has from 0 to {max_rows} rows.")
    return Layout(_MASK, counts, max_rows, expected_rows=expected_rows or 0)


def from_ends(ends: Tensor, rows: int, alignment: int | None = None) -> ty.Groups:
    """A group starts at the first multiple of the alignment from the end of the last."""
    alignment = alignment or _settings.get_mk_alignment_for_contiguous_layout()
    if ends.is_cpu:
        _check_ends(ends, rows, alignment)
    return ty.Groups(*layouts.list_groups(values=ends, block=alignment, rows=rows))


def from_counts(counts: Tensor) -> ty.Groups:
    return ty.Groups(*layouts.list_groups(values=counts, block=None, rows=0))


def single(rows: int, device: torch.device) -> ty.Groups:
    """`rows` is positive."""
    bounds = torch.arange(0, 2 * rows, rows, dtype=torch.int32, device=device)
    return ty.Groups(bounds[:1], bounds[1:])


def locate(counts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The group of each of `size` items packed by `counts`, and its place there. The last group takes any excess."""
    ends = counts.cumsum(0)
    items = torch.arange(size, device=counts.device)
    group = torch.searchsorted(ends, items, right=True).clamp_(max=len(counts) - 1)
    return group, items - (ends - counts)[group]
