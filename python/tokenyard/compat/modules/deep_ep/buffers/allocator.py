"""Tensors that are declared before the buffer that holds them, and DeepEP's alignments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep._arguments import require


def get_num_allocation_alignment() -> int:
    return 2 << 20


def get_num_rdma_alignment() -> int:
    return 64


def get_num_tma_alignment() -> int:
    return 32


class BufferAllocator:
    """A plan of tensors. Each is a meta tensor until an `EPBuffer` is made with the plan, and then becomes real."""

    def __init__(self) -> None:
        self.alignment = get_num_allocation_alignment()
        self.num_bytes = 0
        self.materialized = False
        self._planned: list[tuple[slice, Tensor]] = []

    def _require_unused(self) -> None:
        if self.materialized:
            raise ValueError("This plan's tensors already have their memory. Make a new BufferAllocator.")

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._require_unused()
        planned = torch.empty(shape, dtype=dtype, device="meta")
        end = self.num_bytes + planned.nbytes
        self._planned.append((slice(self.num_bytes, end), planned))
        self.num_bytes = end + -end % self.alignment
        return planned

    def materialize(self, storage: Tensor) -> None:
        """Turns each tensor, in place, into its part of `storage`, which is `[num_bytes]` uint8."""
        self._require_unused()
        require("storage", storage, (self.num_bytes,), (torch.uint8,))
        for span, planned in self._planned:
            torch.utils.swap_tensors(planned, storage[span].view(planned.dtype).view(planned.shape))
        self.materialized = True
