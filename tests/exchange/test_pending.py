"""Calls in two halves."""

import random
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import Batch, assert_dispatched, assert_same, echoed, exact_batch, owned
from support.ranks import on_exchanges
from tokenyard._threads import in_background

SHAPE = {"num_experts": 8, "top_k": 3, "hidden": 520, "max_tokens": 60}


def make_calls(count, size, device):
    return [
        [
            exact_batch(random.Random(call * 9 + rank).choice([0, 1, 60]), 8, 3, 520, device)
            for rank in range(size)
        ]
        for call in range(count)
    ]


def start_combine(ex, got):
    return ex.start_combine(got.rows, got.route, weights=got.weights)


def assert_all_exact(calls, results):
    for rank, (dispatched, outs) in enumerate(results):
        for batches, got, out in zip(calls, dispatched, outs, strict=True):
            assert_dispatched(got, batches, owned(8, rank, len(results)))
            assert_same(out, echoed(batches[rank]))


def finish_all(starts, in_flight, order, lazy):
    """Starts the calls in turn, and finishes them in a random order: when it must, and unless `lazy` sooner too."""
    pending, results = {}, {}

    def finish_one():
        index = order.choice(sorted(pending))
        results[index] = pending.pop(index).finish()

    for index, start in enumerate(starts):
        while len(pending) == in_flight or (pending and not lazy and order.random() < 0.5):
            finish_one()
        pending[index] = start()
    while pending:
        finish_one()
    return [results[index] for index in sorted(results)]


@given(size=st.integers(1, 5), in_flight=st.integers(1, 4), seed=st.integers(0, 999))
def test_calls_finish_in_any_order(size, in_flight, seed, device):
    calls = make_calls(20, size, device)

    def body(ex):
        # Dispatches finish in one order everywhere, and combines in each rank's own.
        starts = [lambda batches=batches: ex.start_dispatch(*batches[ex.rank]) for batches in calls]
        dispatched = finish_all(starts, in_flight, random.Random(seed), lazy=seed % 2)
        starts = [lambda got=got: start_combine(ex, got) for got in dispatched]
        return dispatched, finish_all(starts, in_flight, random.Random(seed + ex.rank), lazy=ex.rank % 2)

    assert_all_exact(calls, on_exchanges(size, device, body, in_flight=in_flight, **SHAPE))


@pytest.mark.memcheck
def test_ranks_may_finish_their_dispatches_in_different_orders(device):
    calls = make_calls(3, 3, device)

    def body(ex):
        def start(index):
            return ex.start_dispatch(*calls[index][ex.rank])

        first, second = start(0), start(1)
        got = {1: second.finish()}
        # Rank 0 frees the first buffer too, but the others hold it until after the third call.
        if ex.rank == 0:
            got[0] = first.finish()
        got[2] = start(2).finish()
        if ex.rank != 0:
            got[0] = first.finish()
        return [got[index] for index in range(3)], [
            start_combine(ex, got[index]).finish() for index in range(3)
        ]

    assert_all_exact(calls, on_exchanges(3, device, body, in_flight=2, **SHAPE))


def test_inputs_are_free_once_a_call_has_started(device):
    calls = make_calls(4, 2, device)
    copies = [[Batch(*(tensor.clone() for tensor in batch)) for batch in batches] for batches in calls]
    for tensor in exact_batch(60, 8, 3, 520, device):
        tensor.fill_(1)

    def body(ex):
        outs = []
        for batches in copies:
            pending = ex.start_dispatch(*batches[ex.rank])
            for tensor in batches[ex.rank]:
                tensor.fill_(1)
            got = pending.finish()
            pending = start_combine(ex, got)
            got.rows.fill_(1)
            got.weights.fill_(1)
            outs.append(pending.finish())
        return outs

    for rank, outs in enumerate(on_exchanges(2, device, body, **SHAPE)):
        for batches, out in zip(calls, outs, strict=True):
            assert_same(out, echoed(batches[rank]))


def test_finish_may_come_on_another_thread_and_stream(device):
    calls = make_calls(12, 2, device)
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(2)]

    def body(ex):
        def elsewhere(pending):
            def finish():
                with torch.cuda.stream(streams[ex.rank]):
                    return pending.finish()

            return in_background(finish).result()

        dispatched = [elsewhere(ex.start_dispatch(*batches[ex.rank])) for batches in calls]
        return dispatched, [elsewhere(start_combine(ex, got)) for got in dispatched]

    assert_all_exact(calls, on_exchanges(2, device, body, **SHAPE))


def test_results_may_be_reserved_before_they_are_filled(device):
    batch = exact_batch(9, 4, 2, 64, device)

    def body(ex):
        pending = ex.start_dispatch(*batch)
        got = pending.reserve()
        rows = got.rows[:]
        assert pending.reserve().rows.data_ptr() == pending.finish().rows.data_ptr() == rows.data_ptr()
        pending = ex.start_combine(rows, got.route, weights=got.weights)
        out = pending.reserve()
        pending.finish()
        pending = ex.start_dispatch(batch.x.detach().requires_grad_(), batch.ids)
        with pytest.raises(ValueError, match="need no gradient"):
            pending.reserve()
        pending.finish()
        return out

    for out in on_exchanges(2, device, body, num_experts=4, top_k=2, hidden=64, max_tokens=9):
        assert_same(out, echoed(batch))


@pytest.mark.one_host
def test_dispatch_of_unknown_size_cannot_be_reserved(device):
    batch = exact_batch(9, 4, 8, 4096, device, unused=0)
    with ty.Exchange(None, num_experts=4, top_k=8, hidden=4096, max_tokens=4096, device=device) as ex:
        pending = ex.start_dispatch(*batch)
        with pytest.raises(ValueError, match="Give this dispatch a capacity"):
            pending.reserve()
        assert len(pending.finish().rows) == 72


@pytest.mark.one_host
def test_start_waits_for_no_peer(device):
    (batches,) = calls = make_calls(1, 2, device)
    started = [threading.Event(), threading.Event()]

    def body(ex):
        def in_turn(event, start):
            if ex.rank == 1:
                assert event.wait(5)
            pending = start()
            if device == "cuda":
                torch.cuda.current_stream().synchronize()
            event.set()
            return pending.finish()

        got = in_turn(started[0], lambda: ex.start_dispatch(*batches[ex.rank]))
        return [got], [in_turn(started[1], lambda: start_combine(ex, got))]

    assert_all_exact(calls, on_exchanges(2, device, body, **SHAPE))


def test_too_many_pending_calls_and_a_second_finish_are_refused(device):
    batch = exact_batch(5, 8, 3, 520, device)
    with ty.Exchange(None, device=device, in_flight=2, **SHAPE) as ex:
        first, second = ex.start_dispatch(*batch), ex.start_dispatch(*batch)
        for call in (ex.start_dispatch, ex.dispatch):
            with pytest.raises(ValueError, match="in_flight is 2, and that many dispatches are pending"):
                call(*batch)
        got = second.finish()
        with pytest.raises(ValueError, match="already finished"):
            second.finish()
        out = torch.empty_like(batch.x)
        assert ex.start_combine(got.rows, got.route, weights=got.weights, out=out).finish() is out
        assert_same(out, echoed(batch))
    with pytest.raises(ValueError, match="closed"):
        first.finish()


@pytest.mark.gpu
def test_graph_replays_while_an_eager_call_is_pending(device):
    held, batch = exact_batch(60, 8, 3, 520, device), exact_batch(60, 8, 3, 520, device)
    with ty.Exchange(None, device=device, in_flight=2, timeout=5, **SHAPE) as ex:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = start_combine(ex, ex.start_dispatch(*batch).finish()).finish()
        for _ in range(3):
            pending = ex.start_dispatch(*held)
            graph.replay()
            pending = start_combine(ex, pending.finish())
            graph.replay()
            graph.replay()
            assert_same(pending.finish(), echoed(held))
            assert_same(out, echoed(batch))
        ex.check()
