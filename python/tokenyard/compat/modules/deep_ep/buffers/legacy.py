"""`Buffer` and its normal calls."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from deep_ep._arguments import (
    IDS,
    Bias,
    Payload,
    Rows,
    absent,
    device_of,
    experts_per_rank,
    require,
    require_handle,
    require_positive,
    require_slots,
)
from deep_ep._config import Config, tokens_in
from deep_ep._counts import trade_counts
from deep_ep._exchanges import Group, Shape
from deep_ep._low_latency import LowLatencyCalls
from deep_ep._routing import Launch, Routing
from deep_ep._slots import ranks_as_slots, slots_in_ranks, with_extra_ranks
from deep_ep._streams import AnyEvent
from deep_ep.utils.event import EventHandle, EventOverlap
from tokenyard import engine

_TIMEOUT = 100.0
_LOCAL_WEIGHTS = engine.DispatchOutputs(local_weights=True)


@dataclass(frozen=True, eq=False)
class Handle:
    """Of DeepEP's tuple it has item 0, the running sums of the tokens from each rank to each rank."""

    routing: Routing
    between_ranks: Tensor | None

    def __getitem__(self, index: int) -> Tensor:
        if index != 0 or self.between_ranks is None:
            raise NotImplementedError(
                f"tokenyard's deep_ep has no handle[{index}] here. It has only handle[0], without num_worst_tokens."
            )
        return self.between_ranks.cumsum(0, dtype=torch.int32)


class Buffer(LowLatencyCalls):
    """The byte counts set how many tokens the normal calls start with room for.

    As in DeepEP, NVLink is used across machines only with `allow_mnnvl` or `use_fabric`. The other network options
    have no effect.
    """

    num_sms = 20

    def __init__(
        self,
        group: Group,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
        *,
        use_fabric: bool | None = None,
    ) -> None:
        if group is None and comm is not None:
            raise NotImplementedError("tokenyard's deep_ep takes no MPI comm. Pass a process group.")
        super().__init__(group, _TIMEOUT, explicitly_destroy)
        self._exchanges.allow_mnnvl = bool(allow_mnnvl or use_fabric)
        self.rank, self.group_size = self._exchanges.rank, self._exchanges.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        if enable_shrink:
            warnings.warn(
                "tokenyard's deep_ep does not mask a late rank by itself. Calls raise tokenyard.PeerTimeout until "
                "the other ranks call low_latency_update_mask_buffer(rank, True).",
                stacklevel=2,
            )

    get_local_buffer_tensor = absent("get_local_buffer_tensor", "an exchange's window is private")
    internode_dispatch = absent("internode_dispatch", "dispatch crosses hosts too")
    internode_combine = absent("internode_combine", "combine crosses hosts too")

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this before they send FP8, which works on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = Config(new_num_sms).num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: AnyEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Where the tokens would go. `topk_idx` is `[tokens, top_k]`, int64 or int32.

        Returns:
            The tokens for each rank, `[ranks]` int32. None. The slots for each expert, `[num_experts]` int32. Whether
            each token goes to each rank, `[tokens, ranks]` bool. The event.
        """
        require("topk_idx", topk_idx, (None, None), IDS)
        experts_per_rank(num_experts, self.group_size)
        with self._streams.call(topk_idx.device, async_finish, [topk_idx], previous_event) as call:
            per_rank, per_expert, in_rank = engine.destinations(topk_idx, num_experts, self.group_size)
            call.share(per_rank, per_expert, in_rank)
        return per_rank, None, per_expert, in_rank, call.event

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: AnyEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Gives a row for each token that has a slot here. With `handle` or `num_worst_tokens` the host never waits.

        Args:
            x: `[tokens, hidden]` bfloat16 or float16, or float8_e4m3fn with its `[tokens, hidden / 128]` scales.
            is_token_in_rank, num_tokens_per_expert: As `get_dispatch_layout` gives them.
            topk_idx, topk_weights: `[tokens, top_k]`, in int64 or int32 and in float32.

        Returns:
            `[received, hidden]` rows in the form of `x`, their `[received, top_k]` local ids and weights, each
            expert's count, the handle and the event.
        """
        device, sms, exchanges = device_of(x), _sms(config), self._exchanges
        inputs = [x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights]
        with self._streams.call(device, async_finish, inputs, previous_event) as call:
            payload = Payload(x)
            if handle is not None:
                require_handle(handle, Handle, "Buffer.dispatch")
                if topk_idx is not None or topk_weights is not None:
                    raise ValueError("handle fixes the routing, so topk_idx and topk_weights must be None.")
                rows, _, _ = handle.routing.dispatch_again(payload, None, columns=False, sms=sms)
                call.share(rows)
                return rows, None, None, None, None, call.event

            wanted = (payload.tokens, self.group_size)
            in_rank = require("is_token_in_rank", is_token_in_rank, wanted, (torch.bool,), device)
            per_expert = require("num_tokens_per_expert", num_tokens_per_expert, (None,), IDS, device)
            local_experts = experts_per_rank(len(per_expert), self.group_size)
            require_positive("expert_alignment", expert_alignment)
            if topk_idx is None and topk_weights is None:
                slots = ranks_as_slots(in_rank, local_experts)
            else:
                slots = slots_in_ranks(require_slots(payload, topk_idx, topk_weights), in_rank, local_experts)

            top_k, counts = slots.shape[1], None
            shape = Shape("rows", len(per_expert), top_k, payload.hidden, device)
            room = tokens_in(self.num_nvl_bytes or self.num_rdma_bytes, payload.hidden, self.group_size)
            present = exchanges.most_tokens(shape)

            def prepare(slots: Tensor, max_tokens: int) -> tuple[Routing, Launch]:
                exchange = exchanges.get(shape._replace(top_k=slots.shape[1]), max(room, max_tokens))
                routing, weights = (
                    Routing(exchange, payload.tokens),
                    _with_width(topk_weights, exchange.top_k),
                )
                id_type = None if topk_idx is None else topk_idx.dtype
                return routing, routing.prepare(payload, slots, weights, sms, id_type, _LOCAL_WEIGHTS)

            if num_worst_tokens:
                capacity = require_positive("num_worst_tokens", num_worst_tokens)
                max_tokens = max(room, present)
                _require_room_without_growing(payload.tokens, max_tokens)
                routing, launch = prepare(slots, max_tokens)
            else:
                extra_ranks = in_rank ^ engine.destinations(slots, len(per_expert), self.group_size)[2]
                # Unless the counts call for another exchange, only the launch is left once they arrive.
                ready = prepare(slots, present) if present else None
                counts = trade_counts(
                    exchanges, payload.tokens, in_rank.sum(0), per_expert, expert_alignment, extra_ranks
                )
                capacity, max_tokens = counts.tokens, max(counts.most_tokens, 1)
                if counts.most_extra_ranks:
                    slots = with_extra_ranks(slots, extra_ranks, counts.most_extra_ranks, local_experts)
                    ready = None
                routing, launch = ready if ready and max_tokens <= present else prepare(slots, max_tokens)

            rows, ids, weights = launch(engine.DispatchOptions(max_tokens=max_tokens, capacity=capacity))
            ids, weights = _with_width(ids, top_k), _with_width(weights, top_k)
            handle = Handle(routing, counts.between_ranks if counts else None)
            call.share(rows, ids, weights, handle.between_ranks)
        return rows, ids, weights, counts.per_expert if counts else [], handle, call.event

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: AnyEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """The plain sums of each token's rows of `x` and of `topk_weights`. The weights do not scale `x`.

        Args:
            x, topk_weights: `[received, hidden]` bfloat16 or float16, and `[received, top_k]` float32.
            bias: `[tokens, hidden]` of the type of `x`, or a pair of them.

        Returns:
            `[tokens, hidden]` and `[tokens, top_k]` of the same types, and the event.
        """
        require_handle(handle, Handle, "Buffer.dispatch")
        inputs = [x, topk_weights, bias]
        with self._streams.call(device_of(x), async_finish, inputs, previous_event) as call:
            out, weights = handle.routing.combine(x, topk_weights, bias, _sms(config))
            call.share(out, weights)
        return out, weights, call.event


def _require_room_without_growing(tokens: int, room: int) -> None:
    if tokens > room:
        raise ValueError(
            f"x has {tokens} tokens, but this Buffer has room for {room}, and cannot grow "
            "in a call with num_worst_tokens. Dispatch the largest batch once without that."
        )


def _with_width(columns: Tensor | None, width: int) -> Tensor | None:
    """Cut, or filled up with zeros."""
    if columns is None or columns.shape[1] == width:
        return columns
    return torch.nn.functional.pad(columns, (0, width - columns.shape[1])).contiguous()


def _sms(config: Config | None) -> int | None:
    return (Buffer.num_sms if config is None else config.num_sms) or None
