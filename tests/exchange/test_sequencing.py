"""Calls stay exact however the ranks drift apart. Call numbers wrap around after the first 16 of each kind."""

import random
import threading
import time

import pytest
import torch

import tokenyard as ty
from support.plain import (
    Batch,
    assert_dispatched,
    assert_rows_close,
    assert_same,
    echoed,
    exact_batch,
    owned,
    random_batch,
    random_weight,
    round_trip,
)
from support.ranks import on_exchanges, on_threads
from tokenyard import _reference

SHAPE = {"num_experts": 8, "top_k": 3, "hidden": 1024, "max_tokens": 128}


def batches_for(calls, size, device):
    """Sizes alternate between 1 and the most, and no two payloads are the same."""
    return [
        [exact_batch(128 if (call + rank) % 2 else 1, 8, 3, 1024, device) for rank in range(size)]
        for call in range(calls)
    ]


@pytest.mark.parametrize("order", ["alternating", "back to back"])
def test_fast_rank_never_overwrites_a_slow_one(order, device):
    calls = batches_for(40, 4, device)

    def body(ex):
        delays = random.Random(ex.rank)
        # Rank 1 is slow on the host, and rank 2 is slow within its kernels.
        ex.sms = 1 if ex.rank == 2 else None

        def late(call, *args, **kwargs):
            time.sleep(delays.random() * 2e-3 if ex.rank == 1 else 0)
            return call(*args, **kwargs)

        if order == "alternating":
            return [late(round_trip, ex, batches[ex.rank]) for batches in calls]
        dispatched = [late(ex.dispatch, *batches[ex.rank]) for batches in calls]
        return [
            (got, late(ex.combine, got.rows, got.route, weights=got.weights)) for got in dispatched[::-1]
        ][::-1]

    for rank, results in enumerate(on_exchanges(4, device, body, **SHAPE)):
        for batches, (got, out) in zip(calls, results, strict=True):
            assert_dispatched(got, batches, owned(8, rank, 4))
            assert_same(out, echoed(batches[rank]))


def test_two_exchanges_may_be_alive_at_once(device):
    ones, others = batches_for(2, 3, device)

    def body(member):
        with (
            ty.Exchange(member, device=device, timeout=10, **SHAPE) as a,
            ty.Exchange(member, device=device, timeout=10, **SHAPE) as b,
        ):
            first, second = a.dispatch(*ones[a.rank]), b.dispatch(*others[b.rank])
            with pytest.raises(ValueError, match="route comes from another Exchange"):
                a.combine(second.rows, second.route)
            outs = b.combine(second.rows, second.route), a.combine(first.rows, first.route)
            a.check()
            b.check()
        return outs

    for rank, (second, first) in enumerate(on_threads(3, device, body)):
        assert_same(first, echoed(ones[rank], weighted=False))
        assert_same(second, echoed(others[rank], weighted=False))


@pytest.mark.gpu
def test_calls_keep_their_order_across_streams(device):
    calls = batches_for(20, 2, device)
    streams = [[torch.cuda.Stream(), torch.cuda.Stream()] for _ in range(2)]
    torch.cuda._sleep(1)

    def body(ex):
        outs = []
        for index, batches in enumerate(calls):
            with torch.cuda.stream(streams[ex.rank][index % 2]):
                torch.cuda._sleep(2_000_000 if index % 2 == ex.rank else 1)
                outs.append(round_trip(ex, batches[ex.rank])[1])
        return outs

    for rank, outs in enumerate(on_exchanges(2, device, body, **SHAPE)):
        for batches, out in zip(calls, outs, strict=True):
            assert_same(out, echoed(batches[rank]))


@pytest.mark.gpu
def test_long_kernel_on_another_stream_only_delays_the_exchange(device):
    (batches,) = batches_for(1, 4, device)
    big = torch.randn(16384, 16384, dtype=torch.bfloat16, device=device)
    product = big @ big
    hog = torch.cuda.Stream()
    with torch.cuda.stream(hog):
        torch.mm(big, big, out=product)

    def body(ex):
        outs = []
        for _ in range(5):
            if ex.rank == 0:
                with torch.cuda.stream(hog):
                    torch.mm(big, big, out=product)
            outs.append(round_trip(ex, batches[ex.rank], sms=1000)[1])
        return outs

    for rank, outs in enumerate(on_exchanges(4, device, body, **SHAPE)):
        for out in outs:
            assert_same(out, echoed(batches[rank]))


@pytest.mark.gpu
@pytest.mark.parametrize("grad_mode", [False, True])
def test_capacity_never_waits_on_the_host(grad_mode, device):
    """In grad mode the first call does, but gives up in time."""
    (batches,) = batches_for(1, 2, device)
    queued = threading.Event()

    def body(ex):
        if ex.rank == 1:
            assert queued.wait(15 if grad_mode else 2)
        with torch.set_grad_enabled(grad_mode):
            out = round_trip(ex, batches[ex.rank], capacity=1000)[1]
        queued.set()
        return out.detach()

    for rank, out in enumerate(on_exchanges(2, device, body, **SHAPE | {"max_tokens": 100_000}, timeout=20)):
        assert_same(out, echoed(batches[rank]))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [0, 1, 4], ids=["no exchange", "one rank", "four ranks"])
def test_two_graphs_share_an_exchange_and_replay_with_new_routing(size, device):
    gate_up, down = random_weight(8, 256, 1024, device), random_weight(8, 1024, 128, device)
    ranks = max(size, 1)
    exchanges = (
        on_threads(size, device, lambda member: ty.Exchange(member, device=device, timeout=10, **SHAPE))
        if size
        else [None]
    )
    streams = [torch.cuda.Stream() for _ in range(ranks)]

    def layer(rank, batch):
        return ty.moe(*batch, gate_up.chunk(ranks)[rank], down.chunk(ranks)[rank], exchange=exchanges[rank])

    def capture(rank, tokens):
        graph, batch = torch.cuda.CUDAGraph(), random_batch(tokens, 8, 3, 1024, device)
        with torch.cuda.graph(graph, stream=streams[rank]):
            out = layer(rank, batch)
        return graph, batch, out

    graphs = [[capture(rank, tokens) for rank in range(ranks)] for tokens in (1, 128)]
    for step in range(30):
        chosen = graphs[step % 2]
        for _, batch, _ in chosen:
            for tensor, fresh in zip(batch, random_batch(len(batch.x), 8, 3, 1024, device), strict=True):
                tensor.copy_(fresh)
        torch.cuda.synchronize()
        outs = []
        for rank, (graph, batch, out) in enumerate(chosen):
            with torch.cuda.stream(streams[rank]):
                # Eager calls between replays advance the same call numbers.
                outs.append(layer(rank, batch) if step % 5 == 4 else graph.replay() or out)
        torch.cuda.synchronize()
        for out, (_, batch, _) in zip(outs, chosen, strict=True):
            wide = Batch(batch.x.double(), batch.ids, batch.weights)
            assert_rows_close(out, _reference.moe(*wide, gate_up, down, activation=ty.Activation("swiglu")))
    for exchange in filter(None, exchanges):
        exchange.check()
        exchange.close()
