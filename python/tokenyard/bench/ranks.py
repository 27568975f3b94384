"""Ranks as streams of one GPU, timed together in CUDA graphs."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest import mock

import torch

import tokenyard as ty
from tokenyard._threads import on_threads
from tokenyard.bench.measure import ROUNDS, capture, require_close, time_in_turns
from tokenyard.group import default_experts

SHARED_GPU = "The ranks share this GPU, so these are not a cluster's times."

ONE_EXPERT = -1.0  # As a skew: every slot names the same expert.


class Case(NamedTuple):
    tokens: int
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8
    ranks: int = 8
    skew: float = 0.0  # The exponent of a Zipf distribution over the experts.

    def make_exchange(self, group: Any, **options: Any) -> ty.Exchange:
        sizes: dict[str, Any] = {"num_experts": self.experts, "top_k": self.top_k, "hidden": self.hidden}
        return ty.Exchange(group, **sizes | options, max_tokens=self.tokens, device="cuda")

    @property
    def calls(self) -> int:
        """How many go in one graph. Small calls go many, so that launching it and its streams does not count."""
        return 20 if self.tokens < 500 else 1


class Rank:
    """One rank's inputs, and the latest result of each step."""

    got: ty.Dispatched[Any]
    got_quantized: ty.Dispatched[Any]
    out: torch.Tensor
    pending: ty.Pending[Any]

    def __init__(self, case: Case, exchange: ty.Exchange, popularity: torch.Tensor) -> None:
        self.exchange = exchange
        # PyTorch has 32 streams of each priority.
        self.stream = torch.cuda.Stream(priority=-(exchange.rank // 32))
        self.x = torch.randn(case.tokens, case.hidden, dtype=torch.bfloat16, device="cuda")
        self.fp8 = ty.quantize(self.x, "fp8")
        gumbel = -torch.empty(case.tokens, case.experts, device="cuda").exponential_().log()
        self.ids = (gumbel + popularity).topk(case.top_k).indices
        if case.skew == ONE_EXPERT:
            self.ids.zero_()
        self.weights = torch.randn(self.ids.shape, device="cuda").softmax(-1)
        self.capacity = 0

    def dispatch(self, x: torch.Tensor | ty.Quantized, format: str | None = None) -> ty.Dispatched[Any]:
        return self.exchange.dispatch(x, self.ids, self.weights, format=format, capacity=self.capacity)

    def start_dispatch(self, format: str | None = None) -> None:
        self.pending = self.exchange.start_dispatch(
            self.x, self.ids, self.weights, format=format, capacity=self.capacity
        )

    def dispatch_bf16(self) -> None:
        self.got = self.dispatch(self.x)

    def dispatch_fp8(self) -> None:
        self.got_quantized = self.dispatch(self.fp8)

    def quantise_and_dispatch(self) -> None:
        self.got_quantized = self.dispatch(self.x, "fp8")

    def combine(self, format: str | None = None) -> None:
        got = self.got
        self.out = self.exchange.combine(got.rows, got.route, weights=got.weights, format=format)

    def two_empty_kernels(self) -> None:
        """What a half costs in a graph of this many streams, before it does anything."""
        torch.cuda._sleep(1)
        torch.cuda._sleep(1)

    def receive_nvfp4(self) -> None:
        self.got_quantized = self.pending.finish()

    def send_sums(self) -> None:
        self.pending = self.exchange.start_combine(self.got.rows, self.got.route, weights=self.got.weights)

    def receive_sums(self) -> None:
        self.out = self.pending.finish()


Step = Callable[[Rank], None]


def on_held_sms(call: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """`on_threads`, where the exchanges that are made keep their SMs, which stand for a GPU of their own."""
    with mock.patch.dict(os.environ, TOKENYARD_HOLD_SMS="1"):
        return on_threads(call, *arguments)


class Ranks:
    """All the ranks of one case, with a first dispatch done."""

    def __init__(self, case: Case, counters: bool = True, training: bool = False) -> None:
        self.case = case
        make = functools.partial(case.make_exchange, timeout=5, counters=counters, training=training)
        exchanges = on_held_sms(make, ty.local_group(case.ranks))
        popularity = -case.skew * (torch.randperm(case.experts, device="cuda") + 1).log()
        self.all = [Rank(case, exchange, popularity) for exchange in exchanges]

        # Counted from the ids alone: pairs of a token and a rank that needs it, those where that is another rank,
        # and the slots whose expert is on another rank.
        self.received_tokens = self.remote_tokens = self.remote_slots = 0
        ids = torch.stack([rank.ids for rank in self.all])
        for index, rank in enumerate(self.all):
            experts = default_experts(case.experts, index, case.ranks)
            here = (ids >= experts.start) & (ids < experts.stop)
            rank.capacity = int(here.sum())
            self.received_tokens += int(here.any(-1).sum())
            here[index] = False
            self.remote_tokens += int(here.any(-1).sum())
            self.remote_slots += int(here.sum())

        # In halves, so that one thread can make every rank's call.
        for rank in self.all:
            rank.start_dispatch()
        for rank in self.all:
            rank.got = rank.pending.finish()

    def time(
        self, steps: dict[str, Step], *, calls: int = 1, sms: int | None = None, rounds: int = ROUNDS
    ) -> dict[str, float]:
        """Microseconds for all ranks to finish each step, in the order given. A graph holds `calls` of one."""
        for rank in self.all:
            rank.exchange.sms = sms
        works = {name: functools.partial(self._on_all, step, calls) for name, step in steps.items()}
        replays = {name: capture(work).replay for name, work in works.items()}
        times = time_in_turns(replays, flush=False, in_order=True, rounds=rounds)
        return {name: time / calls for name, time in times.items()}

    def _on_all(self, step: Step, calls: int) -> None:
        for rank in self.all:
            rank.stream.wait_stream(torch.cuda.current_stream())
        for rank in self.all:
            with torch.cuda.stream(rank.stream):
                for _ in range(calls):
                    step(rank)
        for rank in self.all:
            torch.cuda.current_stream().wait_stream(rank.stream)

    def check(self, tolerance: float = 5e-3) -> None:
        """The weights sum to one and the experts return their rows as they came, so a round trip gives `x`."""
        for rank in self.all:
            rank.exchange.check()
            require_close("The round trip", rank.out, rank.x.float(), tolerance)
            if hasattr(rank, "got_quantized"):
                found = rank.got_quantized.rows
                expected = ty.quantize(rank.got.rows, found.format)
                pairs = ((found.data, expected.data), (found.scales, expected.scales))
                if not all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs):
                    raise SystemExit(f"The rows dispatched as {found.format} are wrong.")
                del rank.got_quantized

    def close(self) -> None:
        for rank in self.all:
            rank.exchange.close()
        self.all.clear()
        torch.cuda.empty_cache()
