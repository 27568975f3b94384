"""`Buffer`'s low-latency calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep import _nvfp4
from deep_ep._arguments import (
    FLOAT32,
    FP8_BLOCK,
    IDS,
    INT32,
    VALUES,
    Payload,
    Rows,
    experts_per_rank,
    require,
    require_handle,
    require_room,
    require_slots,
)
from deep_ep._config import bytes_per_token
from deep_ep._exchanges import Shape
from deep_ep._low_latency_layout import LowLatencyHandle, exchanges_for
from deep_ep._signals import Signals
from deep_ep._streams import wait_for
from deep_ep.buffers.base import BufferBase
from deep_ep.utils.event import EventOverlap
from tokenyard import engine

Hook: TypeAlias = Callable[[], None] | None

# Engines overlap two batches.
_IN_FLIGHT = 2
_PACKED_WIDTH = 4 * FP8_BLOCK  # The values whose UE8M0 scales share an int32.

# A graph may outlive the buffer whose mask it reads.
_captured_masks: dict[int, Tensor] = {}


def _require_one_way_to_wait(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook are both set, but a call can have only one.")


def _as_hook(finish: Callable[[], object], exchange: ty.Exchange, waits: Tensor | None) -> Hook:
    """The hook writes to the call's tensors, so it runs in the call's mode, on whatever thread."""
    inference = torch.is_inference_mode_enabled()

    def hook() -> None:
        with torch.inference_mode(inference), torch.no_grad(), _counting_waits(exchange, waits):
            finish()

    return hook


def _counting_waits(exchange: ty.Exchange, totals: Tensor | None) -> contextlib.AbstractContextManager[None]:
    """Most calls count nothing, and a generator would cost them microseconds."""
    return contextlib.nullcontext() if totals is None else _adding_waits(exchange, totals)


@contextlib.contextmanager
def _adding_waits(exchange: ty.Exchange, totals: Tensor) -> Iterator[None]:
    """Adds the nanoseconds that the block waits for each peer, to this rank's row if `totals` has rows."""
    exchange.stats(reset=True)
    yield
    waited = [round(seconds * 1e9) for seconds in exchange.stats().seconds_waited]
    (totals[exchange.rank] if totals.ndim == 2 else totals).add_(totals.new_tensor(waited))


class LowLatencyCalls(BufferBase):
    # On the device, so that a captured query sees later changes.
    _mask: Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """About what the calls will allocate. They do not depend on it."""
        return _IN_FLIGHT * num_max_dispatch_tokens_per_rank * bytes_per_token(2 * hidden, num_ranks)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The normal calls have memory of their own, so there is nothing to clean."""

    def _require_wait_totals(self, name: str, totals: Tensor | None, device: torch.device) -> None:
        if totals is None:
            return
        dimensions = 2 if isinstance(totals, Tensor) and totals.ndim == 2 else 1
        require(name, totals, [self._exchanges.size] * dimensions, (torch.int64,), device)
        if totals.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{name} is read through the host, which a CUDA graph cannot capture. Leave it out."
            )

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Gives a row for each slot, in a fixed place for each expert.

        Args:
            x, topk_idx: `[tokens, hidden]` bfloat16 or float16, and `[tokens, top_k]` int64 or int32.
            cumulative_local_expert_recv_stats: `[local experts]` int32, to which each one's count is added.
            dispatch_wait_recv_cost_stats: `[ranks]` or `[ranks, ranks]` int64, to which the waits are added.
            x_global_scale: With `use_nvfp4`, one float32, by which `x` is multiplied before it is quantised.

        Returns:
            `[local experts, ranks × max tokens, hidden]` rows, with `use_fp8` beside their scales. Their
            `[local experts]` int32 counts, the handle, the event and the hook. With `use_nvfp4` the rows are
            `[ranks × max tokens, hidden / 2, local experts]` uint8, beside their tiled scales.
        """
        payload, max_tokens = Payload(require("x", x, (None, None), VALUES)), num_max_dispatch_tokens_per_rank
        totals, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        require_slots(payload, topk_idx, None)
        require_room(len(x), max_tokens)
        local_experts = experts_per_rank(num_experts, self._exchanges.size)
        if totals is not None:
            require("cumulative_local_expert_recv_stats", totals, (local_experts,), INT32, x.device)
        self._require_wait_totals("dispatch_wait_recv_cost_stats", waits, x.device)
        _require_one_way_to_wait(async_finish, return_recv_hook)
        _nvfp4.require_options(
            x, use_nvfp4, x_global_scale, use_fp8=use_fp8, round_scale=round_scale, use_ue8m0=use_ue8m0
        )
        packed = use_fp8 and use_ue8m0
        if packed and (not round_scale or payload.hidden % _PACKED_WIDTH):
            raise ValueError(
                f"use_ue8m0 needs round_scale and a hidden size that is a multiple of {_PACKED_WIDTH}, "
                f"but they are {round_scale} and {payload.hidden}."
            )

        shape = Shape(
            "low-latency rows", num_experts, topk_idx.shape[1], payload.hidden, x.device, _IN_FLIGHT
        )
        exchange, for_weights = exchanges_for(self._exchanges, shape, max_tokens)
        if self._mask is None:
            with torch.inference_mode(False):
                self._mask = torch.zeros(exchange.size, dtype=torch.int32, device=x.device)

        with self._streams.call(x.device, async_finish, [x, topk_idx, totals, waits, x_global_scale]) as call:
            handle = LowLatencyHandle(exchange, for_weights, topk_idx, max_tokens)
            handle.stream = call.caller
            experts, stride, hidden = handle.shape
            options = engine.DispatchOptions(max_tokens=max_tokens, group_stride=stride)
            if use_fp8:
                options = options._replace(format="fp8", round_scale=round_scale, column_scales=True)
            counts = x.new_empty(experts, dtype=torch.int32)
            scales = counts.new_empty(experts, hidden // _PACKED_WIDTH, stride).mT if packed else None
            outputs = engine.DispatchOutputs(counts, totals, topk_ids=handle.topk_idx, exponents=scales)
            tokens = x if x_global_scale is None else _nvfp4.quantized(x, x_global_scale)
            ready = engine.Dispatch(exchange, tokens, topk_idx, None, outputs)
            with _counting_waits(exchange, None if return_recv_hook else waits):
                pending = ready.start(options) if return_recv_hook else None
                got = pending.reserve() if pending else ready.launch(options)
            nvfp4 = None
            if use_nvfp4 and got.scales is not None:
                nvfp4 = _nvfp4.Nvfp4Rows(got.rows, got.scales, experts)
                rows, scales = nvfp4.rows, nvfp4.scales
            else:
                rows = got.rows.view(handle.shape)
                scales = scales if got.scales is None else got.scales.unflatten(0, (experts, stride))

            def receive() -> None:
                handle.received = (pending.finish() if pending else got).route
                if nvfp4:
                    nvfp4.tile_scales()

            if not pending:
                receive()
            call.share(counts, rows, scales, handle.topk_idx)

        hook = _as_hook(receive, exchange, waits) if pending else None
        return rows if scales is None else (rows, scales), counts, handle, call.event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Gives each token's weighted sum.

        Args:
            x: `[local experts, ranks × max tokens, hidden]` bfloat16 or float16.
            topk_idx: The dispatch's. A slot that has been set to -1 since gets no weight.
            topk_weights: `[tokens, top_k]` float32.
            overlap: Whether a GEMM on the dispatch's stream may still be writing `x`. The call then starts after it,
                and so does without `num_sms`, which would leave that GEMM its SMs.
            packed_recv_count, comp_signal, block_m, threshold: The dispatch's counts, and an int32 for each `block_m`
                rows of each expert, which that GEMM raises to `threshold`.
            src_signals, src_signal_expect_value: Or a uint32 for each expert, which it raises to that value.

        Returns:
            `out`, or `[tokens, hidden]` of the type of `x`. The event and the hook.
        """
        require_handle(handle, LowLatencyHandle, "low_latency_dispatch")
        exchange, route, waits = handle.exchange, handle.route, combine_wait_recv_cost_stats
        if zero_copy and handle.staged is None:
            raise ValueError(
                "zero_copy is set, but get_next_low_latency_combine_buffer has not had this handle."
            )
        y = require("x", handle.staged if zero_copy else x, handle.shape, VALUES, exchange.device)
        require("topk_idx", topk_idx, handle.slots, IDS, y.device)
        require("topk_weights", topk_weights, handle.slots, FLOAT32, y.device)
        if out is not None:
            require("out", out, (len(topk_idx), exchange.hidden), (y.dtype,), y.device)
        self._require_wait_totals("combine_wait_recv_cost_stats", waits, y.device)
        _require_one_way_to_wait(async_finish, return_recv_hook)
        signals = Signals(
            packed_recv_count, comp_signal, block_m, threshold, src_signals, src_signal_expect_value
        )
        signals.require_valid(overlap, y)

        inputs = [y, handle.topk_idx, topk_idx, topk_weights, waits, signals]
        with self._streams.call(y.device, async_finish, inputs) as call:
            if overlap:
                wait_for(handle.stream)
                signals.check(y)
            out = y.new_empty(len(topk_idx), exchange.hidden) if out is None else out
            format = "logfmt" if use_logfmt else None
            ready = handle.combine(y.flatten(0, 1), route, topk_weights, topk_idx, format, out)
            with _counting_waits(exchange, waits):
                pending = ready.start() if return_recv_hook else None
                call.share(out if pending else ready.launch())

        def receive(pending: ty.Pending[Tensor]) -> None:
            pending.finish()
            # Only now may their own stream reuse their memory, if the sending half ran on a side stream.
            inputs.clear()

        hook = _as_hook(functools.partial(receive, pending), exchange, waits) if pending else None
        return out, call.event, hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """What a `zero_copy` combine of `handle` reads in place of `x`. No combine copies its input."""
        require_handle(handle, LowLatencyHandle, "low_latency_dispatch")
        if handle.staged is None:
            handle.staged = torch.empty(handle.shape, dtype=torch.bfloat16, device=handle.exchange.device)
        return handle.staged

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masking is collective among the other ranks. It voids handles, and cannot be undone."""
        exchanges = self._exchanges
        if not 0 <= rank_to_mask < exchanges.size:
            raise ValueError(f"rank_to_mask is {rank_to_mask}, but must be from 0 to {exchanges.size - 1}.")
        if bool(mask) == (rank_to_mask in exchanges.masked):
            return
        if not mask:
            raise NotImplementedError(
                f"tokenyard's deep_ep cannot unmask rank {rank_to_mask}. Make a new Buffer on every rank."
            )
        if self._mask is None:
            raise RuntimeError(
                "A rank can be masked only after a first low_latency_dispatch with every rank."
            )
        for exchange in exchanges.all():
            exchange.exclude([rank_to_mask, *exchanges.masked])
            exchanges.masked.update(exchange.excluded)
        for rank in exchanges.masked:
            self._mask[rank].fill_(1)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank, and 0 for the others."""
        require("mask_status", mask_status, (self._exchanges.size,), INT32)
        if self._mask is None:
            mask_status.zero_()
            return
        if self._mask.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured_masks[id(self._mask)] = self._mask
        mask_status.copy_(self._mask)

    def low_latency_clean_mask_buffer(self) -> None:
        for rank in self._exchanges.masked:
            self.low_latency_update_mask_buffer(rank, False)
