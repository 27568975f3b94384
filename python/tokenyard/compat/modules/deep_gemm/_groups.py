"""DeepGEMM's layouts as `ty.Groups`, worked out on the device. Their values are checked only on the CPU."""

import torch
from torch import Tensor

import tokenyard as ty
from deep_gemm._settings import get_mk_alignment_for_contiguous_layout


def _within(groups: ty.Groups, rows: int) -> ty.Groups:
    """Cuts short a last block that reaches past the rows, as the GPU's kernels do themselves."""
    if not groups.starts.is_cpu:
        return groups
    starts = groups.starts.clamp(max=rows)
    return ty.Groups(starts, groups.counts.minimum(rows - starts), groups.expected_rows)


def _check_indices(indices: Tensor, count: int, alignment: int) -> None:
    if (largest := int(indices.max())) >= count:
        raise ValueError(f"grouped_layout names group {largest}, but b has only {count} groups.")
    heads = indices[::alignment].repeat_interleave(alignment)[: len(indices)]
    if len(strays := ((indices >= 0) & (indices != heads)).nonzero()):
        row = int(strays[0])
        raise ValueError(
            f"grouped_layout has group {int(indices[row])} at row {row}, in a block that starts with "
            f"{int(heads[row])}. Each group must start at a multiple of the alignment, {alignment}."
        )


def from_indices(indices: Tensor, count: int) -> tuple[ty.Groups, Tensor]:
    """As in DeepGEMM, a block of rows belongs to the group of its first, and no other index is read.

    A group has one span. So the second result is 0 for each group whose blocks are adjacent, and NaN for any other.
    """
    alignment = get_mk_alignment_for_contiguous_layout()
    if indices.is_cpu:
        _check_indices(indices, count, alignment)
    heads = indices[::alignment]
    # Which blocks are each group's, and how many of them there are up to each block.
    table = indices.new_empty(2, count, len(heads), dtype=torch.int64)
    so_far, own = table
    torch.eq(heads, torch.arange(count, dtype=torch.int32, device=indices.device)[:, None], out=own)
    torch.cumsum(own, 1, out=so_far)
    # Their maxima are its number of blocks and whether it has any, and are first met at its last and first block.
    found = table.new_empty(2, 2, count)
    torch.max(table, 2, out=(found[0], found[1]))
    (counts, _), (_, starts) = torch.mul(found, alignment, out=indices.new_empty(found.shape))
    # blocks - last = any - first, unless there are holes, which make the difference negative.
    left, right = found[0] - found[1]
    holes = torch.sub(left, right, out=indices.new_empty(count, dtype=torch.bfloat16))
    return _within(ty.Groups(starts, counts), len(indices)), holes.sqrt_()


def from_ends(
    ends: Tensor,
    rows: int,
    whole_blocks: bool,
    expected_rows: int | None = None,
    alignment: int | None = None,
) -> ty.Groups:
    """A group starts at the first multiple of the alignment from the end of the last. It may take in its padding."""
    alignment = alignment or get_mk_alignment_for_contiguous_layout()
    bounds = ends.new_zeros(len(ends) + 1)
    starts, padded_ends = bounds[:-1], bounds[1:]
    torch.add(ends, alignment - 1, out=padded_ends)
    if alignment & (alignment - 1):
        padded_ends -= padded_ends % alignment
    else:
        padded_ends &= -alignment
    # An empty group may end where the last did, before its own start. Whole blocks make its count 0.
    counts = padded_ends - starts if whole_blocks else (ends - starts).clamp_(min=0)
    if ends.is_cpu and ((padded_ends < starts) | (ends > rows)).any():
        raise ValueError(
            f"grouped_layout is {ends.tolist()}, but prefix sums must rise from 0 to {rows} at most."
        )
    return _within(ty.Groups(starts, counts, expected_rows), rows)


def from_mask(counts: Tensor, room: int, expected_rows: int) -> ty.Groups:
    if counts.is_cpu and ((counts < 0) | (counts > room)).any():
        raise ValueError(f"masked_m is {counts.tolist()}, but each group has from 0 to {room} rows.")
    starts = torch.arange(0, len(counts) * room, room, dtype=torch.int32, device=counts.device)
    return ty.Groups(starts, counts, expected_rows)


def from_counts(counts: Tensor) -> ty.Groups:
    return ty.Groups(counts.cumsum(0, dtype=torch.int32) - counts, counts)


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
