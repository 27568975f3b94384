"""BF16 dispatch and weighted combine, with 8 ranks as 8 streams of one GPU. Times are for all 8 to finish.

DeepEP's packaged build needs several GPUs, so its figures here are recorded ones: see docs/speed.md. One GPU's
memory is not NVLink, so the bytes that crossed between ranks are printed too.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

import tokenyard as ty
from measure import capture, copy_speed, meets, require_close, time_graphs
from tokenyard._reference import worst_row_error
from tokenyard._threads import in_background

RANKS, SMS = 8, 16


class Case(NamedTuple):
    tokens: int
    hidden: int
    experts: int
    top_k: int
    deep_ep_dispatch: float
    deep_ep_combine: float


CASES = [
    Case(4096, 7168, 256, 8, 3319, 3410),
    Case(4096, 2048, 128, 8, 996, 1032),
    Case(4096, 3584, 896, 16, 2774, 2778),
    Case(128, 7168, 256, 8, 109, 125),
    Case(128, 3584, 896, 16, 90.8, 133),
    Case(8, 7168, 256, 8, 16.0, 23.5),
]


class Rank:
    def __init__(self, case: Case, exchange: ty.Exchange) -> None:
        self.exchange = exchange
        self.stream = torch.cuda.Stream()
        self.x = torch.randn(case.tokens, case.hidden, dtype=torch.bfloat16, device="cuda")
        scores, self.ids = torch.randn(case.tokens, case.experts, device="cuda").topk(case.top_k)
        self.weights = scores.softmax(-1)
        self.capacity = 2 * self.ids.numel()

    def dispatch(self) -> None:
        self.got = self.exchange.dispatch(self.x, self.ids, self.weights, capacity=self.capacity)

    def combine(self) -> None:
        self.out = self.exchange.combine(self.got.rows, self.got.route, weights=self.got.weights)


def on_all(ranks: list[Rank], step: Callable[[Rank], None], calls: int) -> None:
    for rank in ranks:
        rank.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(rank.stream):
            for _ in range(calls):
                step(rank)
    for rank in ranks:
        torch.cuda.current_stream().wait_stream(rank.stream)


def run(case: Case) -> tuple[float, float]:
    make = functools.partial(
        ty.Exchange,
        num_experts=case.experts,
        top_k=case.top_k,
        hidden=case.hidden,
        max_tokens=case.tokens,
        device="cuda",
        sms=SMS,
        timeout=5,
    )
    making = [in_background(functools.partial(make, member)) for member in ty.local_group(RANKS)]
    ranks = [Rank(case, made.result()) for made in making]
    calls = 1 if case.tokens > 1000 else 20
    graphs = {
        step.__name__: capture(functools.partial(on_all, ranks, step, calls))
        for step in (Rank.dispatch, Rank.combine)
    }
    times = time_graphs(graphs, flush=False)
    for rank in ranks:
        rank.exchange.check()
        # The weights sum to one, and the experts return their rows as they came.
        require_close("The round trip", worst_row_error(rank.out, rank.x.float()), 5e-3)
        rank.exchange.close()
    dispatch, combine = times["dispatch"] / calls, times["combine"] / calls
    crossed = sum(int(rank.got.route.remote_tokens) for rank in ranks) * case.hidden * 2
    print(
        f"{case.tokens:6} {case.hidden:6} {case.experts:7} {case.top_k:5} {dispatch:9.1f} {case.deep_ep_dispatch:7.1f}"
        f" {combine:9.1f} {case.deep_ep_combine:7.1f} {crossed / 1e6:11.1f}"
    )
    return case.deep_ep_dispatch / dispatch, case.deep_ep_combine / combine


def main() -> bool:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, device copy {copy_speed():.0f} GB/s. Times in µs.")
    print("tokens hidden experts top-k  dispatch  DeepEP   combine  DeepEP  MB crossed")
    ratios = {case: run(case) for case in CASES}
    slowest = min(min(pair) for case, pair in ratios.items() if case.tokens == 4096)
    return meets("The slowest 4096-token case against DeepEP V2", slowest, 1.0)


if __name__ == "__main__":
    sys.exit(not main())
