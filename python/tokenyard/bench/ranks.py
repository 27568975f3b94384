"""Ranks as streams of one GPU, timed together in CUDA graphs."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import tokenyard as ty
from tokenyard._reference import worst_row_error
from tokenyard._threads import in_background
from tokenyard.bench.measure import capture, require_close, time_graphs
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

    def dispatch_bf16(self) -> None:
        self.got = self.exchange.dispatch(self.x, self.ids, self.weights, capacity=self.capacity)

    def dispatch_fp8(self) -> None:
        self.got_quantized = self.exchange.dispatch(self.fp8, self.ids, self.weights, capacity=self.capacity)

    def quantise_and_dispatch(self) -> None:
        self.got_quantized = self.exchange.dispatch(
            self.x, self.ids, self.weights, format="fp8", capacity=self.capacity
        )

    def combine(self, format: str | None = None) -> None:
        self.out = self.exchange.combine(
            self.got.rows, self.got.route, weights=self.got.weights, format=format
        )

    def two_empty_kernels(self) -> None:
        """What a half costs in a graph of this many streams, before it does anything."""
        torch.cuda._sleep(1)
        torch.cuda._sleep(1)

    def send_nvfp4(self) -> None:
        self.pending = self.exchange.start_dispatch(
            self.x, self.ids, self.weights, format="nvfp4", capacity=self.capacity
        )

    def receive_nvfp4(self) -> None:
        self.got_quantized = self.pending.finish()

    def send_sums(self) -> None:
        self.pending = self.exchange.start_combine(self.got.rows, self.got.route, weights=self.got.weights)

    def receive_sums(self) -> None:
        self.out = self.pending.finish()


Step = Callable[[Rank], None]


class Ranks:
    def __init__(self, case: Case, counters: bool = True) -> None:
        self.case = case
        make = functools.partial(
            ty.Exchange,
            num_experts=case.experts,
            top_k=case.top_k,
            hidden=case.hidden,
            max_tokens=case.tokens,
            device="cuda",
            timeout=5,
            counters=counters,
        )
        # Each rank's SMs stand for a GPU of its own, and nothing else runs on them.
        with mock.patch.dict(os.environ, TOKENYARD_HOLD_SMS="1"):
            making = [in_background(functools.partial(make, member)) for member in ty.local_group(case.ranks)]
            exchanges = [made.result() for made in making]
        popularity = -case.skew * (torch.randperm(case.experts, device="cuda") + 1).log()
        self.all = [Rank(case, exchange, popularity) for exchange in exchanges]

        # What must cross between ranks, counted here from the ids alone.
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
        pending = [
            rank.exchange.start_dispatch(rank.x, rank.ids, rank.weights, capacity=rank.capacity)
            for rank in self.all
        ]
        for rank, call in zip(self.all, pending, strict=True):
            rank.got = call.finish()

    def time(self, steps: dict[str, Step], *, calls: int = 1, sms: int | None = None) -> dict[str, float]:
        """Microseconds for all ranks to finish each step, in the order given. A graph holds `calls` of one."""
        for rank in self.all:
            rank.exchange.sms = sms
        graphs = {name: capture(functools.partial(self._on_all, step, calls)) for name, step in steps.items()}
        return {name: time / calls for name, time in time_graphs(graphs, flush=False, in_order=True).items()}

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
            require_close("The round trip", worst_row_error(rank.out, rank.x.float()), tolerance)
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
