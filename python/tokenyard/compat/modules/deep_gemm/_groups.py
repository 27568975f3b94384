"""DeepGEMM's layouts, as tokenyard's GEMMs read them. Their values are checked only on the CPU."""

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm import _settings
from tokenyard._ops.layouts import ENDS, INDICES, MASK, GemmByLayout, ListGroups, RowLayout
from tokenyard.quantized import to_operand


def multiply(rows: Tensor | ty.Quantized, w: Tensor | ty.Quantized, layout: RowLayout, d: Tensor) -> None:
    """With a mask, `rows` has a leading dimension of groups. Their scales keep it, and so may have any strides."""
    left = to_operand(rows)
    if layout.kind == MASK:
        left.data = left.data.flatten(0, 1)
    GemmByLayout(left, to_operand(w), layout, _settings.sms(), d).apply()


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


def by_indices(indices: Tensor, count: int) -> RowLayout:
    """Padding is always zeroed: DeepGEMM writes whole blocks here, whatever `ensure_zero_padding` says."""
    alignment = _settings.get_mk_alignment_for_contiguous_layout()
    if indices.is_cpu:
        _check_indices(indices, count, alignment)
    return RowLayout(INDICES, indices, alignment, zero_padding=True)


def by_ends(ends: Tensor, rows: int, zero_padding: bool, expected_rows: int | None) -> RowLayout:
    alignment = _settings.get_mk_alignment_for_contiguous_layout()
    if ends.is_cpu:
        _check_ends(ends, rows, alignment)
    return RowLayout(ENDS, ends, alignment, bool(zero_padding), expected_rows or 0)


def by_mask(counts: Tensor, max_rows: int, expected_rows: int | None) -> RowLayout:
    if counts.is_cpu and ((counts < 0) | (counts > max_rows)).any():
        raise ValueError(f"masked_m is {counts.tolist()}, but each group has from 0 to {max_rows} rows.")
    return RowLayout(MASK, counts, max_rows, expected_rows=expected_rows or 0)


def from_ends(ends: Tensor, rows: int, alignment: int | None = None) -> ty.Groups:
    """A group starts at the first multiple of the alignment from the end of the last."""
    alignment = alignment or _settings.get_mk_alignment_for_contiguous_layout()
    if ends.is_cpu:
        _check_ends(ends, rows, alignment)
    return ty.Groups(*ListGroups(ends, alignment, rows).apply())


def from_counts(counts: Tensor) -> ty.Groups:
    return ty.Groups(*ListGroups(counts, None, 0).apply())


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
