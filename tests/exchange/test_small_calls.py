"""Calls of a few tokens go by packets if every rank's does, and otherwise take their four steps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    assert_dispatched,
    assert_same,
    echoed,
    exact_batch,
    owned,
    planes_of,
    random_batch,
    round_trip,
    value_types,
)
from support.ranks import on_exchanges
from tokenyard import engine

# A mailbox takes up to 32 narrow tokens from a rank, and 600 are too many for one kernel.
FEW = [(1, 2, 3), (0, 0, 0), (32, 32, 32), (5, 0, 1)]
MIXED = [(33, 1, 1), (2, 600, 0), (1, 1, 100), (32, 33, 32)]
SHAPE = {"num_experts": 7, "top_k": 3, "hidden": 136, "max_tokens": 600}


def batches_of(counts, device):
    return [exact_batch(count, 7, 3, 136, device) for count in counts]


def assert_round_trips(steps, results):
    for rank, own in enumerate(results):
        for batches, (got, out) in zip(steps, own, strict=True):
            assert_dispatched(got, batches, owned(7, rank, 3))
            assert_same(out, echoed(batches[rank]))


def in_halves(ex, batch):
    got = ex.start_dispatch(*batch).finish()
    return got, ex.start_combine(got.rows, got.route, weights=got.weights).finish()


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("at_source", [False, True])
def test_ranks_may_disagree_on_whether_a_call_is_small(at_source, in_flight, device):
    order = [*FEW, *MIXED, *(counts for pair in zip(FEW, MIXED, strict=True) for counts in pair), *FEW]
    steps = [batches_of(counts, device) for counts in order]

    def trip(ex, batch):
        got = ex.dispatch(*batch)
        weights = {"topk_weights": batch.weights} if at_source else {"weights": got.weights}
        return got, engine.Combine(ex, got.rows, got.route, **weights).launch()

    def body(ex):
        return [trip(ex, batches[ex.rank]) for batches in steps]

    assert_round_trips(steps, on_exchanges(3, device, body, in_flight=in_flight, **SHAPE))


def test_one_rank_may_make_a_small_call_in_halves(device):
    steps = [batches_of(counts, device) for counts in FEW * 4]

    def body(ex):
        ways = [in_halves if step % 5 == ex.rank else round_trip for step in range(len(steps))]
        return [way(ex, batches[ex.rank]) for way, batches in zip(ways, steps, strict=True)]

    assert_round_trips(steps, on_exchanges(3, device, body, **SHAPE))


def test_small_calls_pass_a_call_that_one_rank_keeps_pending(device):
    """Rank 0 holds a buffer of every outbox meanwhile, so the others' calls must all take the other one."""
    steps = [batches_of(counts, device) for counts in FEW * 2]

    def body(ex):
        pending = ex.start_dispatch(*steps[0][ex.rank])
        first = pending.finish() if ex.rank else None
        later = [round_trip(ex, batches[ex.rank]) for batches in steps[1:5]]
        first = first if ex.rank else pending.finish()
        out = ex.combine(first.rows, first.route, weights=first.weights)
        return [(first, out), *later, *(round_trip(ex, batches[ex.rank]) for batches in steps[5:])]

    assert_round_trips(steps, on_exchanges(3, device, body, in_flight=2, **SHAPE))


def check_formats(tokens, hidden, top_k, format, ready, device, **options):
    batches = [random_batch(count, 41, top_k, hidden, device) for count in tokens]
    quantized = [ty.quantize(batch.x, format) for batch in batches]

    @torch.no_grad()
    def body(ex):
        x, ids, weights = batches[ex.rank]
        return ex.dispatch(quantized[ex.rank] if ready else x, ids, weights, format=format, **options)

    shape = {"num_experts": 41, "top_k": top_k, "hidden": hidden, "max_tokens": max(tokens)}
    sent = [
        batch._replace(x=torch.cat(planes_of(values), 1))
        for values, batch in zip(quantized, batches, strict=True)
    ]
    for rank, got in enumerate(on_exchanges(len(tokens), device, body, **shape)):
        as_bytes = ty.Dispatched(torch.cat(planes_of(got.rows), 1), got.weights, got.route)
        assert_dispatched(as_bytes, sent, owned(41, rank, len(tokens)), options.get("align", 1))


@pytest.mark.parametrize("ready", [False, True], ids=["quantising", "ready"])
@pytest.mark.parametrize("format", ["fp8", "fp8_row", "mxfp8", "mxfp4", "nvfp4"])
def test_few_tokens_travel_in_any_format(format, ready, device):
    check_formats((9, 0, 2), 7168, 8, format, ready, device, align=4, column_scales=ready)
    check_formats((32, 17), 96, 40, format, ready, device, sms=3)


@given(
    tokens=st.lists(st.integers(0, 12), min_size=1, max_size=5),
    hidden=st.integers(1, 400).map(lambda n: 8 * n),
    top_k=st.sampled_from([1, 3, 8, 40]),
    invariant=st.booleans(),
    biases=st.integers(0, 2),
    at_source=st.booleans(),
    sms=st.sampled_from([None, 1, 5]),
    data=st.data(),
)
def test_bits_do_not_depend_on_how_a_call_went(
    tokens, hidden, top_k, invariant, biases, at_source, sms, data, device
):
    """Calls in halves never go by packets. Either kind of combine follows either kind of route."""
    dtype = data.draw(st.sampled_from(value_types(device)))
    batches = [random_batch(count, 41, top_k, hidden, device, dtype) for count in tokens]
    added = [[torch.randn_like(batch.x) for _ in range(biases)] for batch in batches]

    def body(ex):
        batch, outs = batches[ex.rank], []
        whole = ex.dispatch(*batch, sms=sms)
        for got in whole, ex.start_dispatch(*batch).finish():
            weights = {"topk_weights": batch.weights} if at_source else {"weights": got.weights}
            for split in False, True:
                ready = engine.Combine(ex, got.rows, got.route, biases=added[ex.rank], sms=sms, **weights)
                outs.append(ready.start().finish() if split else ready.launch())
        return whole, outs

    shape = {"num_experts": 41, "top_k": top_k, "hidden": hidden, "max_tokens": 12, "invariant": invariant}
    for rank, (got, outs) in enumerate(on_exchanges(len(tokens), device, body, **shape)):
        assert_dispatched(got, batches, owned(41, rank, len(tokens)))
        exact = batches[rank].x.double() + sum(bias.double() for bias in added[rank])
        torch.testing.assert_close(outs[0].double(), exact, rtol=0.02, atol=0.1)
        for out in outs[1:]:
            assert torch.equal(out.view(torch.uint8), outs[0].view(torch.uint8))


def test_packets_of_an_earlier_call_are_never_taken(device):
    """Calls of one kind follow each other, so each mailbox has old packets just where the new ones go."""
    first = batches_of((8, 8, 8), device)
    steps = [[batch._replace(x=batch.x.roll(step, 1)) for batch in first] for step in range(8)]

    def body(ex):
        dispatched = [ex.dispatch(*batches[ex.rank]) for batches in steps]
        return [(got, ex.combine(got.rows, got.route, weights=got.weights)) for got in dispatched]

    assert_round_trips(steps, on_exchanges(3, device, body, **SHAPE))
