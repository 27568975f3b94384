"""One rank's calls in each of DeepEP's layouts: through the stand-in, and through the exchange itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.exchange import SMS
from tokenyard.bench.measure import stand_in
from tokenyard.bench.ranks import Case, Rank


@dataclass(eq=False)
class Caller(ABC):
    """One rank's calls in one layout. Each dispatch keeps its rows, and the experts return them as they came."""

    steps: ClassVar[tuple[str, ...]] = ("dispatch FP8", "dispatch BF16", "combine")
    case: Case
    rank: Rank
    group: Any
    waits: bool = False  # On the host, for the counts.
    split: bool = False  # Each call is a send and then a receive, as with DeepEP's hook.
    in_flight: int = 1  # Of a native exchange.

    def __post_init__(self) -> None:
        self.got: dict[str, Any] = {}  # The last dispatch in each format.
        self.open()

    @abstractmethod
    def open(self) -> None: ...
    @abstractmethod
    def close(self) -> None: ...
    @abstractmethod
    def dispatch(self, format: str) -> Any: ...
    @abstractmethod
    def combine(self, with_weights: bool) -> Any: ...

    @abstractmethod
    def arrived(self, format: str) -> list[Tensor]:
        """The real rows, and their scales in float32 if they have any."""

    def run(self, step: str) -> None:
        if step.startswith("dispatch"):
            format = step.split()[1]
            self.got.pop(format, None)
            self.got[format] = self.dispatch(format)
        else:
            self.out = self.combine(step != "combine")


def _real(counts: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """The first `counts` rows of each expert, from `[experts, rows, width]` tensors."""
    mask = torch.arange(tensors[0].shape[1], device=counts.device) < counts[:, None]
    return [tensor.view(torch.uint8)[mask] if tensor.itemsize == 1 else tensor[mask] for tensor in tensors]


def tensors_of(rows: Any) -> list[Tensor]:
    if isinstance(rows, ty.Quantized):
        return [rows.data, rows.scales]
    return list(rows) if isinstance(rows, tuple) else [rows]


class _Native(Caller):
    """A row for each slot, with its weight. Combine is a plain sum."""

    def open(self) -> None:
        self.ids, experts = self.routing()
        options = {"num_experts": experts, "top_k": self.ids.shape[1], "in_flight": self.in_flight}
        self.exchange = self.case.make_exchange(self.group, sms=SMS, timeout=5, **options)

    def routing(self) -> tuple[Tensor, int]:
        return self.rank.ids, self.case.experts

    def dispatch(self, format: str) -> Any:
        rank, capacity = self.rank, None if self.waits else self.rank.capacity
        x = rank.fp8 if format == "FP8" else rank.x
        return self.exchange.dispatch(x, rank.ids, rank.weights, capacity=capacity)

    def combine(self, with_weights: bool) -> Any:
        return self.exchange.combine(self.got["BF16"].rows, self.got["BF16"].route)

    def arrived(self, format: str) -> list[Tensor]:
        got = self.got[format]
        return _real(got.route.groups.counts.sum()[None], [tensor[None] for tensor in tensors_of(got.rows)])

    def close(self) -> None:
        self.exchange.close()


def ranks_wanted(case: Case, ids: Tensor) -> Tensor:
    """bool `[tokens, ranks]`."""
    owners = ids // (case.experts // case.ranks)
    return (owners[:, :, None] == torch.arange(case.ranks, device=ids.device)).any(1)


class _NativeByRank(_Native):
    """Each rank is one expert. The routing is ready-made, and no id or weight travels."""

    steps = (*_Native.steps, "combine with weights")

    def routing(self) -> tuple[Tensor, int]:
        ranks = torch.arange(self.case.ranks, device=self.rank.x.device)
        return ranks.where(ranks_wanted(self.case, self.rank.ids), -1), self.case.ranks

    def dispatch(self, format: str) -> Any:
        x = self.rank.fp8 if format == "FP8" else self.rank.x
        return self.exchange.dispatch(x, self.ids, capacity=self.case.ranks * self.case.tokens)


class _NativeStrided(_Native):
    """It quantises on the way. The weights go with the BF16 rows, so combine finds them there."""

    steps = ("dispatch FP8", "dispatch UE8M0", "dispatch BF16", "combine")

    def call(self, name: str, *given: Any, **named: Any) -> Any:
        if self.split:
            return getattr(self.exchange, f"start_{name}")(*given, **named).finish()
        return getattr(self.exchange, name)(*given, **named)

    def dispatch(self, format: str) -> Any:
        rank, stride = self.rank, self.case.ranks * self.case.tokens
        if format == "BF16":
            return self.call("dispatch", rank.x, rank.ids, rank.weights, group_stride=stride)
        options = {"format": "fp8", "round_scale": format == "UE8M0", "column_scales": True}
        return self.call("dispatch", rank.x, rank.ids, group_stride=stride, **options)

    def combine(self, with_weights: bool) -> Any:
        got = self.got["BF16"]
        return self.call("combine", got.rows, got.route, weights=got.weights)

    def arrived(self, format: str) -> list[Tensor]:
        got = self.got[format]
        counts = got.route.groups.counts
        return _real(counts, [tensor.unflatten(0, (len(counts), -1)) for tensor in tensors_of(got.rows)])


class _StandIn(Caller):
    buffer: Any

    def x(self, format: str) -> Any:
        return (self.rank.fp8.data, self.rank.fp8.scales) if format == "FP8" else self.rank.x

    def close(self) -> None:
        for exchange in self.buffer._exchanges.all():
            exchange.check()
        self.buffer.destroy()


class _LowLatency(_StandIn):
    """It takes no number of SMs, so it has the ranks' fair share, which on an H100 is the same."""

    steps = _NativeStrided.steps

    def open(self) -> None:
        self.buffer = stand_in("deep_ep").Buffer(self.group, low_latency_mode=True)

    def call(self, method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        *results, _, hook = method(*given, **named, return_recv_hook=self.split)
        if hook:
            hook()
        return results

    def dispatch(self, format: str) -> Any:
        given = (self.rank.x, self.rank.ids, self.case.tokens, self.case.experts)
        ue8m0 = format == "UE8M0"
        options = {"use_fp8": format != "BF16", "round_scale": ue8m0, "use_ue8m0": ue8m0}
        return self.call(self.buffer.low_latency_dispatch, *given, **options)

    def combine(self, with_weights: bool) -> Any:
        rows, _, handle = self.got["BF16"]
        return self.call(self.buffer.low_latency_combine, rows, self.rank.ids, self.rank.weights, handle)[0]

    def arrived(self, format: str) -> list[Tensor]:
        rows, counts, _ = self.got[format]
        tensors = _real(counts, tensors_of(rows))
        if format == "UE8M0":
            tensors[1] = (tensors[1].contiguous().view(torch.uint8).int() << 23).view(torch.float32)
        return tensors


class _Normal(_StandIn):
    """Dispatch includes `get_dispatch_layout`."""

    steps = _NativeByRank.steps

    def open(self) -> None:
        module = stand_in("deep_ep")
        self.config = module.Config(SMS)
        nvl_bytes = self.config.get_nvl_buffer_size_hint(2 * self.case.hidden, self.group.size)
        self.buffer = module.Buffer(self.group, nvl_bytes)

    def dispatch(self, format: str) -> Any:
        layout = self.buffer.get_dispatch_layout(self.rank.ids, self.case.experts)
        per_rank, _, per_expert, in_rank, _ = layout
        rows, ids, weights, _, handle, _ = self.buffer.dispatch(
            self.x(format),
            num_tokens_per_rank=per_rank,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=self.rank.ids,
            topk_weights=self.rank.weights,
            num_worst_tokens=0 if self.waits else self.case.ranks * self.case.tokens,
            config=self.config,
        )
        return rows, ids, weights, handle

    def sum(self, *given: Any) -> Any:
        return self.buffer.combine(*given, config=self.config)

    def combine(self, with_weights: bool) -> Any:
        rows, _, weights, handle = self.got["BF16"]
        out, self.weights, _ = self.sum(rows, handle, weights if with_weights else None)
        return out

    def rows(self, ids: Tensor, handle: Any) -> Any:
        return ids.ge(0).any(1).sum()

    def arrived(self, format: str) -> list[Tensor]:
        rows, ids, _, handle = self.got[format]
        if self.weights is not None and not torch.equal(self.weights, self.rank.weights):
            raise SystemExit("The weights that combine brought back are wrong.")
        return _real(self.rows(ids, handle)[None], [tensor[None] for tensor in tensors_of(rows)])


class _Elastic(_Normal):
    expand = False

    def open(self) -> None:
        self.buffer = stand_in("deep_ep").ElasticBuffer(self.group, num_max_tokens_per_rank=self.case.tokens)

    def dispatch(self, format: str) -> Any:
        options = {"num_sms": SMS, "do_cpu_sync": self.waits, "do_expand": self.expand}
        given = (self.x(format), self.rank.ids, self.rank.weights)
        return self.buffer.dispatch(*given, num_experts=self.case.experts, **options)[:4]

    def sum(self, *given: Any) -> Any:
        return self.buffer.combine(*given)


class _Expanded(_Elastic):
    steps = _Native.steps
    expand = True

    def rows(self, ids: Tensor, handle: Any) -> Any:
        return handle.psum_num_recv_tokens_per_expert[-1]


MakeCaller = Callable[[Case, Rank, Any], Caller]
_two_batches = partial(_NativeStrided, in_flight=2)

# Each with its tokens, its calls through the stand-in, and the native calls to compare them with.
LAYOUTS: list[tuple[str, int, MakeCaller, dict[str, MakeCaller]]] = [
    ("low-latency, hook", 128, partial(_LowLatency, split=True), {"": partial(_two_batches, split=True)}),
    ("low-latency", 128, _LowLatency, {"": _two_batches, " with in_flight=1": _NativeStrided}),
    ("Buffer", 4096, _Normal, {"": _NativeByRank}),
    ("ElasticBuffer", 4096, _Elastic, {"": _NativeByRank}),
    ("expanded", 4096, _Expanded, {"": _Native}),
    ("expanded", 128, _Expanded, {"": _Native}),
]

# The layouts whose dispatch can wait on the host.
WAITING: dict[str, type[Caller]] = {"native": _Native, "Buffer": _Normal, "ElasticBuffer": _Elastic}
