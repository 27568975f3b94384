"""`EPBuffer`: `ElasticBuffer`'s calls with DeepEP 2.5's arguments, deferred results and redundant experts."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from deep_ep._arguments import FLOAT32, VALUES, Bias, Rows, biases, require, require_handle, require_positive
from deep_ep._config import Config
from deep_ep._elastic_handle import EPHandle
from deep_ep._exchanges import Group
from deep_ep._redundant import Redundancy, as_list
from deep_ep._streams import AnyEvent, keep_for_current_stream
from deep_ep.buffers.allocator import BufferAllocator
from deep_ep.buffers.elastic import ElasticBuffer
from deep_ep.utils.event import EventOverlap

__all__ = ["EPBuffer", "EPHandle"]


def _require_asynchronous(defer_epilogue: bool, asynchronous: bool) -> None:
    if defer_epilogue and not asynchronous:
        raise ValueError("defer_epilogue is set, but it needs async_with_compute_stream too.")


def _deferred(event: EventOverlap, epilogue: Callable[[], object], *tensors: object) -> EventOverlap:
    """The wait gives what `epilogue` does. It may be on any stream, which then uses `tensors`."""

    def hook() -> object:
        keep_for_current_stream(tensors)
        with torch.no_grad():
            return epilogue()

    event.register_hook_after_wait(hook)
    return event


def _plus(out: Tensor, terms: list[Tensor]) -> Tensor:
    """In float32, with one rounding. That is how PyTorch adds two 16-bit tensors."""
    return functools.reduce(torch.add, terms, out.float() if len(terms) > 1 else out).to(out.dtype)


class EPBuffer(ElasticBuffer):
    """The region for redundant experts is ordinary memory: the current GPU's, or the CPU's if there is none."""

    def __init__(
        self,
        group: Group,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        sizes = num_bytes, 0, num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
        modes = deterministic, allow_hybrid_mode, allow_multiple_reduction, prefer_overlap_with_compute
        timeouts = num_cpu_timeout_secs, num_gpu_timeout_secs
        super().__init__(group, *sizes, *modes, sl_idx or 0, num_allocated_qps, *timeouts, explicitly_destroy)

        plan = lb_allocation_plan_or_num_bytes
        self.num_lb_bytes = plan.num_bytes if isinstance(plan, BufferAllocator) else plan
        if not isinstance(self.num_lb_bytes, int) or self.num_lb_bytes < 0:
            raise ValueError(
                f"lb_allocation_plan_or_num_bytes is {plan!r}, but must be a BufferAllocator or a number of bytes."
            )
        device = self._device() if self.num_lb_bytes else "cpu"
        self.runtime = SimpleNamespace(
            lb_storage=torch.empty(self.num_lb_bytes, dtype=torch.uint8, device=device)
        )
        if isinstance(plan, BufferAllocator):
            plan.materialize(self.runtime.lb_storage)

    def destroy(self) -> None:
        """Tensors in the region for redundant experts stay valid."""
        self.runtime.lb_storage = None
        super().destroy()

    def print_memory_usage(self) -> None:
        windows = sum(exchange.window_bytes for exchange in self._exchanges.all())
        print(
            f"Rank {self.rank_idx} has {windows} bytes of windows, and {self.num_lb_bytes} for redundant experts."
        )

    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        super().barrier(wait_comm_stream, with_cpu_sync, sequential)

    def dispatch(  # type: ignore[override]
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """As `ElasticBuffer`'s. With `defer_epilogue` it returns only the event, whose wait gives the other results."""
        _require_asynchronous(defer_epilogue, async_with_compute_stream)
        tensors = x, topk_idx, topk_weights, cumulative_local_expert_recv_stats
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment, num_sms, num_qps
        streams = previous_event, None, async_with_compute_stream, allocate_on_comm_stream
        layout = do_handle_copy, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf
        results = super().dispatch(*(*tensors, *sizes, *streams, handle, *layout))
        if not defer_epilogue:
            return results
        got = results[:4]
        return _deferred(results[4], lambda: got, got, results[3].tensors())

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """As `ElasticBuffer`'s. With `defer_epilogue` it returns only the event, whose wait gives the other results.

        It is the wait that then reads `bias`, so a shared expert may still be writing it while the rows travel.
        """
        _require_asynchronous(defer_epilogue, async_with_compute_stream)
        options = num_sms, num_qps, previous_event, None, async_with_compute_stream, allocate_on_comm_stream
        if not defer_epilogue:
            return super().combine(x, handle, topk_weights, bias, *options)
        require_handle(handle, EPHandle, "EPBuffer.dispatch")
        terms = biases(bias, len(handle.topk_idx), require("x", x, (None, None), VALUES))
        out, weights, event = super().combine(x, handle, topk_weights, None, *options)
        return _deferred(event, lambda: (_plus(out, terms), weights), out, weights, terms)

    def lb_get_theoretical_num_sms(self) -> int:
        return Config.num_sms

    def _redundancy(self, mapping: Tensor, local_experts: int, num_sms: int) -> Redundancy:
        sms = require_positive("num_sms", num_sms or self.lb_get_theoretical_num_sms())
        return Redundancy(self._exchanges, mapping, local_experts, sms)

    @torch.inference_mode()
    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Sequence[Tensor] | Tensor,
        expert_weights: Sequence[Tensor] | Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: AnyEvent = None,
    ) -> EventOverlap:
        """Fills this rank's spare slots from the experts' own ranks. It is collective and asynchronous.

        Args:
            redundant_expert_weights: Contiguous `[slots, ...]` tensors of any type. An empty slot keeps its bytes.
            expert_weights: For each of those, a contiguous `[local experts, ...]` with as many bytes an expert.
            redundancy_mapping: `[ranks, slots]` int32, the same on every rank: each slot's expert, or -1.
        """
        spare = as_list("redundant_expert_weights", redundant_expert_weights)
        own = as_list("expert_weights", expert_weights)
        redundancy = self._redundancy(redundancy_mapping, len(own[0]), num_sms)
        inputs = [spare, own, redundancy_mapping]
        with self._streams.call(redundancy_mapping.device, True, inputs, previous_event) as call:
            redundancy.prefetch(spare, own)
        return call.event

    @torch.inference_mode()
    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: AnyEvent = None,
    ) -> EventOverlap:
        """Adds each spare slot's gradient to its expert's. It is collective and asynchronous.

        Args:
            redundant_expert_grads, expert_grads: `[slots, width]` and `[local experts, width]` float32.
            redundancy_mapping: As for `lb_prefetch_weights`.
        """
        require("expert_grads", expert_grads, (None, None), FLOAT32)
        redundancy = self._redundancy(redundancy_mapping, len(expert_grads), num_sms)
        inputs = [redundant_expert_grads, expert_grads, redundancy_mapping]
        with self._streams.call(redundancy_mapping.device, True, inputs, previous_event) as call:
            redundancy.reduce(redundant_expert_grads, expert_grads)
        return call.event
