"""`overlap=True`: a combine that is queued on a side stream, while the GEMM that writes its rows is still running.

In DeepEP's forks the combine's kernel polls counters, the signals, which that GEMM raises as it finishes tiles.
tokenyard's kernels poll none. So the side stream waits for the stream of the dispatch, where engines run their experts,
and the signals are then checked, in case the GEMM ran somewhere else.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._arguments import INT32, require, require_positive

_TOO_EARLY = (
    "The signals of a combine with overlap say that its rows are not ready. Queue the GEMM before the combine, "
    "on the stream that low_latency_dispatch was called on."
)


def _require_signals(name: str, signals: Tensor, needed: int, device: torch.device) -> None:
    """There may be more. After an NVFP4 dispatch, SGLang takes the number of rows for that of the experts."""
    if len(require(name, signals, (None,), (torch.int32, torch.uint32), device)) < needed:
        raise ValueError(f"{name} has {len(signals)} entries, but these rows need {needed}.")


class Signals(NamedTuple):
    """Hopper's form has a signal for each `block_m` rows of each expert. Blackwell's has one for each expert."""

    packed_recv_count: Tensor | None
    comp_signal: Tensor | None
    block_m: int
    threshold: int
    src_signals: Tensor | None
    src_signal_expect_value: int

    def require_valid(self, overlap: bool, y: Tensor) -> None:
        if not overlap and (self.comp_signal is not None or self.src_signals is not None):
            raise ValueError("comp_signal or src_signals is given, but overlap is not set.")
        if self.src_signals is not None:
            _require_signals("src_signals", self.src_signals, len(y), y.device)
        if self.comp_signal is not None:
            require("packed_recv_count", self.packed_recv_count, (len(y),), INT32, y.device)
            blocks = -(-y.shape[1] // require_positive("block_m", self.block_m))
            _require_signals("comp_signal", self.comp_signal, len(y) * blocks, y.device)

    def check(self, y: Tensor) -> None:
        """The CPU raises. A GPU fails an assertion on the current stream, before any unfinished row is sent."""
        if self.src_signals is not None:
            ready = self.src_signals[: len(y)].view(torch.int32) == self.src_signal_expect_value
            torch._assert_async(ready.all(), _TOO_EARLY)
        if self.comp_signal is not None and self.packed_recv_count is not None:
            starts = torch.arange(0, y.shape[1], self.block_m, device=y.device)
            signals = self.comp_signal[: len(y) * len(starts)].view(torch.int32).view(len(y), -1)
            ready = (signals == self.threshold) | (starts >= self.packed_recv_count[:, None])
            torch._assert_async(ready.all(), _TOO_EARLY)
