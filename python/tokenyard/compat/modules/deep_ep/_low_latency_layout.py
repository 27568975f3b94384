"""The layout `[local experts, ranks × max tokens, hidden]`: its handle, its scales and its results' stand-ins."""

from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FP8_BLOCK
from deep_ep._visits import Visits

SCALES_PER_WORD = 4
_MANTISSA_BITS = 23


class LowLatencyHandle:
    """`narrow` carries the weights in combine. It indexes like DeepEP's tuple, and works items 0 and 1 out if asked."""

    def __init__(self, wide: ty.Exchange, narrow: ty.Exchange, topk_idx: Tensor, max_tokens: int) -> None:
        self.wide, self.narrow = wide, narrow
        self.topk_idx = topk_idx
        self.max_tokens = max_tokens
        self.shape = (wide.num_experts // wide.size, wide.size * max_tokens, wide.hidden)
        self.staged: Tensor | None = None
        self.arrived: ty.Route | None = None

    @property
    def route(self) -> ty.Route:
        if self.arrived is None:
            raise ValueError("This handle's dispatch has not received its rows yet. Call its hook first.")
        return self.arrived

    def __getitem__(self, index: int) -> Any:
        if index in (0, 1):
            return self._origins()[index]
        return (None, None, self.max_tokens, self.wide.hidden, self.wide.num_experts)[index]

    def _origins(self) -> tuple[Tensor, Tensor]:
        """Each row's token, and for each expert and source its first row and its count, in 32 bits each."""
        experts, stride, _ = self.shape
        sources, tokens, rows = Visits(self.route, self.max_tokens).in_order()
        # Slots that are not here land in a last, spare row.
        origins = rows.new_full((2, experts * stride + 1), -1)
        origins[:, rows] = torch.stack([sources, tokens])[:, :, None]
        source, token = origins[:, :-1].view(2, experts, stride)
        counts = (source[:, :, None] == torch.arange(self.wide.size, device=rows.device)).sum(1)
        return token, (counts.cumsum(1) - counts) << 32 | counts

    def results(self, got: ty.Dispatched[Any], packed: bool) -> list[Tensor]:
        """The counts, the rows and any scales."""
        self.arrived = got.route
        # Combine reads the route's own counts, which the caller must not be able to change.
        counts = got.route.groups.counts.clone()
        if isinstance(got.rows, Tensor):
            return [counts, got.rows.view(self.shape)]
        scales = got.rows.scales.unflatten(0, self.shape[:2])
        return [counts, got.rows.data.view(self.shape), _pack_exponents(scales) if packed else scales]

    def stand_ins(self, dtype: torch.dtype, fp8: bool, packed: bool) -> list[Tensor]:
        """Of the same shapes and types as `results`, with one element of memory each.

        A dispatch allocates its results in its receiving half, so the hook points these at them.
        """
        experts, stride, hidden = self.shape
        wanted: list[tuple[tuple[int, ...], torch.dtype]] = [
            ((experts,), torch.int32),
            (self.shape, torch.float8_e4m3fn if fp8 else dtype),
        ]
        if fp8:
            columns = -(-hidden // FP8_BLOCK) // (SCALES_PER_WORD if packed else 1)
            wanted.append(((experts, stride, columns), torch.int32 if packed else torch.float32))
        return [
            torch.empty_strided(shape, [0] * len(shape), dtype=kind, device=self.wide.device)
            for shape, kind in wanted
        ]


def point_at(stand_ins: list[Any], results: list[Tensor]) -> None:
    for stand_in, result in zip(stand_ins, results, strict=True):
        stand_in.set_(result)


def _pack_exponents(scales: Tensor) -> Tensor:
    """UE8M0: the exponents of four powers of two in each int32, and an expert's words contiguous down its rows."""
    experts, rows, columns = scales.shape
    exponents = (scales.view(torch.int32) >> _MANTISSA_BITS).unflatten(2, (-1, SCALES_PER_WORD))
    words = scales.new_empty(experts, columns // SCALES_PER_WORD, rows, 1, dtype=torch.int32)
    words.view(torch.uint8).copy_(exponents.transpose(1, 2))
    return words.squeeze(3).transpose(1, 2)
