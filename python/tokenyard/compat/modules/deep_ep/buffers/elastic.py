"""`ElasticBuffer`: dispatch, combine and the barrier."""

import functools

import torch
from torch import Tensor

from deep_ep._arguments import (
    INT32,
    Bias,
    Payload,
    Rows,
    absent,
    device_of,
    experts_per_rank,
    require,
    require_handle,
    require_positive,
    require_room,
    require_slots,
)
from deep_ep._config import Config, bytes_per_token
from deep_ep._counts import trade_counts
from deep_ep._elastic_handle import EPHandle
from deep_ep._exchanges import Group, Shape, blank_words, rank_and_size
from deep_ep._streams import AnyEvent
from deep_ep.buffers.allocator import get_num_allocation_alignment
from deep_ep.buffers.base import BufferBase
from deep_ep.comm import get_physical_domain_size
from deep_ep.utils.event import EventHandle, EventOverlap
from tokenyard import engine

__all__ = ["EPHandle", "ElasticBuffer"]

_ABSENT = (
    "engram_write", "engram_fetch", "get_engram_storage_size_hint",
    "pp_set_config", "pp_send", "pp_recv", "get_pp_buffer_size_hint",
    "create_agrs_session", "destroy_agrs_session", "agrs_new_session", "agrs_set_config", "agrs_get_inplace_tensor",
    "all_gather", "get_agrs_num_max_session_bytes", "get_agrs_buffer_size_hint",
)  # fmt: skip


class ElasticBuffer(BufferBase):
    """Results are always deterministic. The byte counts and the network options have no effect."""

    def __init__(
        self,
        group: Group,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        super().__init__(group, num_gpu_timeout_secs, explicitly_destroy)
        self.rank_idx = self.scaleup_rank_idx = self._exchanges.rank
        self.num_ranks = self.num_scaleup_ranks = self.num_nvlink_ranks = self._exchanges.size
        self.scaleout_rank_idx, self.num_scaleout_ranks, self.num_rdma_ranks = 0, 1, 1
        self.num_bytes = num_bytes or self.get_buffer_size_hint(
            group, num_max_tokens_per_rank, hidden, num_topk
        )
        self.num_max_tokens_per_rank, self.num_allocated_qps = num_max_tokens_per_rank, num_allocated_qps
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute

    @staticmethod
    def get_buffer_size_hint(
        group: Group,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """About what one layout's calls will allocate."""
        size = num_max_tokens_per_rank * bytes_per_token(2 * hidden, rank_and_size(group)[1], num_topk)
        return size + -size % get_num_allocation_alignment()

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return get_physical_domain_size(self.group)

    get_logical_domain_size = get_physical_domain_size

    def _device(self) -> torch.device:
        """That of the calls so far, or else the current GPU if there is one."""
        if made := self._exchanges.all():
            return made[0].device
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *rates: float, **named_rates: float
    ) -> int:
        """`Config`'s default when overlapping with compute, and otherwise the whole GPU. There is no model."""
        device = self._device()
        if self.prefer_overlap_with_compute or device.type != "cuda":
            return Config.num_sms
        return int(torch.cuda.get_device_properties(device).multi_processor_count)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 0

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """The current stream goes on once every rank's has got here. With `with_cpu_sync` the host waits too."""
        device = self._device()
        with self._streams.call(device, False):
            _, exchange = self._exchanges.all_to_all(blank_words(self.num_ranks, 1, device))
            if with_cpu_sync:
                exchange.check()

    def dispatch(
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
        previous_event_before_epilogue: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Gives a row for each token that has a slot here, or with `do_expand` for each slot, expert by expert.

        With `handle` or `do_cpu_sync=False` it does not wait on the host. Alignment gaps are always zeros.

        Args:
            x, topk_idx, topk_weights: As for `Buffer.dispatch`.
            cumulative_local_expert_recv_stats: `[local experts]` int32, to which each one's count is added.

        Returns:
            `[rows, hidden]` in the form of `x`, their `[rows, top_k]` local ids and weights, the handle and the event.
            With `do_expand` there are no ids, and the weights are `[rows]`.
        """
        totals, exchanges = cumulative_local_expert_recv_stats, self._exchanges
        if handle is not None:
            given = {"num_experts": num_experts, "num_max_tokens_per_rank": num_max_tokens_per_rank}
            given |= {"expert_alignment": expert_alignment, "do_expand": bool(do_expand)}
            _require_same_routing(handle, given, topk_idx, do_cpu_sync)
            topk_idx, num_experts = handle.topk_idx, handle.num_experts
        local_experts = experts_per_rank(num_experts, self.num_ranks)
        inputs, events = [x, topk_idx, topk_weights, totals], (previous_event, previous_event_before_epilogue)

        with self._streams.call(device_of(x), async_with_compute_stream, inputs, *events) as call:
            payload = Payload(x)
            ids = require_slots(payload, topk_idx, topk_weights)
            columns = bool(use_tma_aligned_col_major_sf) and isinstance(x, tuple)
            if totals is not None:
                require("cumulative_local_expert_recv_stats", totals, (local_experts,), INT32, ids.device)
            if handle is not None:
                got = handle.dispatch_again(payload, topk_weights, columns, _sms(num_sms, handle.num_sms))
                if totals is not None:
                    totals.add_(handle.num_unaligned_recv_tokens_per_expert)
            else:
                experts, room = local_experts * self.num_ranks, self.num_max_tokens_per_rank
                align = require_positive(
                    "expert_alignment", 1 if expert_alignment is None else expert_alignment
                )
                max_tokens = room if num_max_tokens_per_rank is None else num_max_tokens_per_rank
                require_room(payload.tokens, max_tokens)
                sms, count = _sms(num_sms, self.get_theoretical_num_sms(experts, ids.shape[1])), None
                if do_cpu_sync or do_cpu_sync is None:
                    per_rank, per_expert, _ = engine.destinations(ids, experts, self.num_ranks)
                    count = functools.partial(
                        trade_counts, exchanges, payload.tokens, per_rank, per_expert, align
                    )
                invariant = bool(do_expand) and not self.allow_multiple_reduction
                shape = Shape("rows", experts, ids.shape[1], payload.hidden, ids.device, invariant=invariant)
                exchange = exchanges.get(shape, max(room, max_tokens))
                kept_ids = torch.empty_like(ids) if do_handle_copy else ids
                handle = EPHandle(exchange, kept_ids, align, max_tokens, sms, bool(do_expand))
                got = handle.dispatch(payload, ids, topk_weights, columns, totals, count)
            call.share(got, handle.tensors())
        return *got, handle, call.event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        previous_event_before_epilogue: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """The plain sum of each token's rows, and each slot's entry of `topk_weights` from its expert's rank.

        Shapes and types are as for `Buffer.combine`, but after `do_expand`, `topk_weights` is `[rows]`.
        """
        require_handle(handle, EPHandle, "ElasticBuffer.dispatch")
        inputs = [x, topk_weights, bias, handle.tensors()]
        events = previous_event, previous_event_before_epilogue
        with self._streams.call(device_of(x), async_with_compute_stream, inputs, *events) as call:
            out, weights = handle.combine(x, topk_weights, bias, _sms(num_sms, handle.num_sms))
            call.share(out, weights)
        return out, weights, call.event


for _name in _ABSENT:
    setattr(ElasticBuffer, _name, staticmethod(absent(_name, "it has only the calls for MoE layers")))


def _sms(given: int, default: int) -> int:
    return require_positive("num_sms", given or default)


def _require_same_routing(
    handle: EPHandle, given: dict[str, int | None], topk_idx: Tensor | None, do_cpu_sync: bool | None
) -> None:
    require_handle(handle, EPHandle, "ElasticBuffer.dispatch")
    if topk_idx is not None or do_cpu_sync:
        raise ValueError("handle fixes the routing and the counts, so leave out topk_idx and do_cpu_sync.")
    for name, value in given.items():
        if value not in (None, getattr(handle, name)):
            raise ValueError(f"{name} is {value}, but the handle's dispatch had {getattr(handle, name)}.")
