"""One rank's calls in each of DeepEP's layouts: through the stand-in, and through the exchange itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.exchange import SMS
from tokenyard.bench.measure import stand_in
from tokenyard.bench.ranks import Case, Rank


class Caller:
    """One rank's calls in one layout. Each dispatch keeps its rows, and the experts return them as they came."""

    steps: tuple[str, ...] = ("dispatch FP8", "dispatch BF16", "combine")
    waits = False  # On the host, for the counts.
    out: Tensor

    def __init__(self, case: Case, rank: Rank, group: Any) -> None:
        self.case, self.rank = case, rank
        self.got: dict[str, Any] = {}
        self.open(group)

    def open(self, group: Any) -> None:
        raise NotImplementedError

    def dispatch(self, form: str) -> Any:
        raise NotImplementedError

    def combine(self, with_weights: bool) -> Tensor:
        raise NotImplementedError

    def arrived(self, form: str) -> list[Tensor]:
        """The real rows, and their scales in float32 if they have any."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def run(self, step: str) -> None:
        if step.startswith("dispatch"):
            form = step.split()[1]
            self.got.pop(form, None)
            self.got[form] = self.dispatch(form)
        else:
            self.out = self.combine(step != "combine")


def _real(counts: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """From `[experts, room, width]`."""
    mask = torch.arange(tensors[0].shape[1], device=counts.device) < counts[:, None]
    return [tensor.view(torch.uint8)[mask] if tensor.itemsize == 1 else tensor[mask] for tensor in tensors]


def tensors_of(rows: Any) -> list[Tensor]:
    if isinstance(rows, ty.Quantized):
        return [rows.data, rows.scales]
    return list(rows) if isinstance(rows, tuple) else [rows]


class _Native(Caller):
    """A row for each slot, with its weight. Combine is a plain sum."""

    in_flight = 1

    def open(self, group: Any) -> None:
        self.ids, experts = self.routing()
        self.exchange = ty.Exchange(
            group,
            num_experts=experts,
            top_k=self.ids.shape[1],
            hidden=self.case.hidden,
            max_tokens=self.case.tokens,
            device=self.rank.x.device,
            in_flight=self.in_flight,
            sms=SMS,
            timeout=5,
        )

    def routing(self) -> tuple[Tensor, int]:
        return self.rank.ids, self.case.experts

    def dispatch(self, form: str) -> Any:
        rank = self.rank
        x = rank.fp8 if form == "FP8" else rank.x
        return self.exchange.dispatch(
            x, rank.ids, rank.weights, capacity=None if self.waits else rank.capacity
        )

    def combine(self, with_weights: bool) -> Tensor:
        return self.exchange.combine(self.got["BF16"].rows, self.got["BF16"].route)

    def arrived(self, form: str) -> list[Tensor]:
        got = self.got[form]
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

    def dispatch(self, form: str) -> Any:
        x = self.rank.fp8 if form == "FP8" else self.rank.x
        return self.exchange.dispatch(x, self.ids, capacity=self.case.ranks * self.case.tokens)


class _NativeStrided(_Native):
    """It quantises on the way. The weights go with the BF16 rows, so combine finds them there."""

    steps = ("dispatch FP8", "dispatch UE8M0", "dispatch BF16", "combine")

    def call(self, name: str, *given: Any, **named: Any) -> Any:
        return getattr(self.exchange, name)(*given, **named)

    def dispatch(self, form: str) -> Any:
        rank, stride = self.rank, self.case.ranks * self.case.tokens
        if form == "BF16":
            return self.call("dispatch", rank.x, rank.ids, rank.weights, group_stride=stride)
        options = {"format": "fp8", "round_scale": form == "UE8M0", "column_scales": True}
        return self.call("dispatch", rank.x, rank.ids, group_stride=stride, **options)

    def combine(self, with_weights: bool) -> Tensor:
        got = self.got["BF16"]
        out: Tensor = self.call("combine", got.rows, got.route, weights=got.weights)
        return out

    def arrived(self, form: str) -> list[Tensor]:
        counts = self.got[form].route.groups.counts
        return _real(
            counts, [tensor.unflatten(0, (len(counts), -1)) for tensor in tensors_of(self.got[form].rows)]
        )


class _NativeTwoBatches(_NativeStrided):
    in_flight = 2


class _NativeHalves(_NativeTwoBatches):
    def call(self, name: str, *given: Any, **named: Any) -> Any:
        return super().call(f"start_{name}", *given, **named).finish()


class _StandIn(Caller):
    buffer: Any

    def x(self, form: str) -> Any:
        return (self.rank.fp8.data, self.rank.fp8.scales) if form == "FP8" else self.rank.x

    def close(self) -> None:
        for exchange in self.buffer._exchanges.all():
            exchange.check()
        self.buffer.destroy()


class _LowLatency(_StandIn):
    """It takes no number of SMs, so it has the ranks' fair share, which on an H100 is the same."""

    steps = _NativeStrided.steps
    hook = False

    def open(self, group: Any) -> None:
        self.buffer = stand_in("deep_ep").Buffer(group, low_latency_mode=True)

    def call(self, method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        *results, _, hook = method(*given, **named, return_recv_hook=self.hook)
        if hook:
            hook()
        return results

    def dispatch(self, form: str) -> Any:
        given = (self.rank.x, self.rank.ids, self.case.tokens, self.case.experts)
        options = {"use_fp8": form != "BF16", "round_scale": form == "UE8M0", "use_ue8m0": form == "UE8M0"}
        return self.call(self.buffer.low_latency_dispatch, *given, **options)

    def combine(self, with_weights: bool) -> Tensor:
        rows, _, handle = self.got["BF16"]
        out: Tensor = self.call(
            self.buffer.low_latency_combine, rows, self.rank.ids, self.rank.weights, handle
        )[0]
        return out

    def arrived(self, form: str) -> list[Tensor]:
        rows, counts, _ = self.got[form]
        tensors = _real(counts, tensors_of(rows))
        if form == "UE8M0":
            tensors[1] = (tensors[1].contiguous().view(torch.uint8).int() << 23).view(torch.float32)
        return tensors


class _LowLatencyHook(_LowLatency):
    hook = True


class _Normal(_StandIn):
    """Dispatch includes `get_dispatch_layout`."""

    steps = _NativeByRank.steps

    def open(self, group: Any) -> None:
        module = stand_in("deep_ep")
        self.config = module.Config(SMS)
        self.buffer = module.Buffer(
            group, self.config.get_nvl_buffer_size_hint(2 * self.case.hidden, group.size)
        )

    def dispatch(self, form: str) -> Any:
        per_rank, _, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(
            self.rank.ids, self.case.experts
        )
        rows, ids, weights, _, handle, _ = self.buffer.dispatch(
            self.x(form),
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

    def combine(self, with_weights: bool) -> Tensor:
        rows, _, weights, handle = self.got["BF16"]
        summed: tuple[Tensor, Tensor | None, object] = self.sum(
            rows, handle, weights if with_weights else None
        )
        self.weights = summed[1]
        return summed[0]

    def rows(self, ids: Tensor, handle: Any) -> Tensor:
        return ids.ge(0).any(1).sum()

    def arrived(self, form: str) -> list[Tensor]:
        rows, ids, _, handle = self.got[form]
        if self.weights is not None and not torch.equal(self.weights, self.rank.weights):
            raise SystemExit("The weights that combine brought back are wrong.")
        return _real(self.rows(ids, handle)[None], [tensor[None] for tensor in tensors_of(rows)])


class _Elastic(_Normal):
    expand = False

    def open(self, group: Any) -> None:
        self.buffer = stand_in("deep_ep").ElasticBuffer(group, num_max_tokens_per_rank=self.case.tokens)

    def dispatch(self, form: str) -> Any:
        options = {
            "num_experts": self.case.experts,
            "num_sms": SMS,
            "do_cpu_sync": self.waits,
            "do_expand": self.expand,
        }
        return self.buffer.dispatch(self.x(form), self.rank.ids, self.rank.weights, **options)[:4]

    def sum(self, *given: Any) -> Any:
        return self.buffer.combine(*given)


class _Expanded(_Elastic):
    steps = _Native.steps
    expand = True

    def rows(self, ids: Tensor, handle: Any) -> Tensor:
        ends: Tensor = handle.psum_num_recv_tokens_per_expert
        return ends[-1]


class _NativeWaiting(_Native):
    waits = True


class _NormalWaiting(_Normal):
    waits = True


class _ElasticWaiting(_Elastic):
    waits = True


# Each with its tokens, its calls through the stand-in, and the native calls to compare them with.
LAYOUTS: list[tuple[str, int, type[Caller], dict[str, type[Caller]]]] = [
    ("low-latency, hook", 128, _LowLatencyHook, {"": _NativeHalves}),
    ("low-latency", 128, _LowLatency, {"": _NativeTwoBatches, " with in_flight=1": _NativeStrided}),
    ("Buffer", 4096, _Normal, {"": _NativeByRank}),
    ("ElasticBuffer", 4096, _Elastic, {"": _NativeByRank}),
    ("expanded", 4096, _Expanded, {"": _Native}),
    ("expanded", 128, _Expanded, {"": _Native}),
]

# Each layout's calls that wait on the host, and those that do not.
WAITING: dict[str, tuple[type[Caller], type[Caller]]] = {
    "native": (_NativeWaiting, _Native),
    "Buffer": (_NormalWaiting, _Normal),
    "ElasticBuffer": (_ElasticWaiting, _Elastic),
}
