"""Tests for ranks on several hosts. test_hosts.py runs them, in a process for each rank."""

import pytest
import torch

import tokenyard as ty
from support.hosts import NAMES
from support.plain import (
    Batch,
    assert_dispatched,
    assert_same,
    echoed,
    exact_batch,
    owned,
    random_batch,
    round_trip,
)
from support.ranks import on_exchanges


@pytest.mark.parametrize("invariant", [False, True])
def test_large_calls_go_in_several_passes(invariant, device):
    """A pass has 256 of these tokens. Ranks and messages need unlike numbers of passes."""
    batches = [exact_batch(count, 8, 2, 16384, device) for count in (700, 512, 3, 0)]
    batches[1].ids[:, 0] = 0

    def body(ex):
        x, ids, weights = batches[ex.rank]
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weights)]
        got = ex.dispatch(leaves[0], ids, leaves[1], align=8)
        out = ex.combine(got.rows, got.route, weights=got.weights)
        out.backward(x.sign() * (torch.arange(16384, device=device) < 2))
        assert_dispatched(
            ty.Dispatched(got.rows.detach(), got.weights.detach(), got.route),
            batches,
            owned(8, ex.rank, 4),
            8,
        )
        assert_same(out.detach(), echoed(batches[ex.rank]))
        assert_same(leaves[0].grad[:, :2], echoed(Batch(x[:, :2].sign(), ids, weights)))
        assert_same(leaves[1].grad, x[:, :2].abs().sum(1, keepdim=True, dtype=torch.float32) * (ids >= 0))
        return ex.hosts

    shape = {"num_experts": 8, "top_k": 2, "hidden": 16384, "max_tokens": 700, "invariant": invariant}
    assert on_exchanges(4, device, body, **shape) == [[0, 1, 0, 2]] * 4


def test_token_crosses_the_network_once_for_each_host_that_needs_it(device):
    batches = [random_batch(count, 16, 6, 7168, device) for count in (90, 60, 0, 33)]

    def body(ex):
        round_trip(ex, batches[ex.rank])
        ex.check()
        return ex.network_bytes

    crossings = sum(
        len({NAMES[expert // 4] for expert in ids} - {NAMES[rank]})
        for rank, batch in enumerate(batches)
        for ids in batch.ids.tolist()
    )
    counted = sum(on_exchanges(4, device, body, num_experts=16, top_k=6, hidden=7168, max_tokens=200))
    assert 1 < counted / (2 * crossings * 7168 * 2) < 1.01


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8"])
def test_graphs_replay_with_new_routing_between_eager_calls(format, device):
    steps = [
        [[exact_batch(count * rank % 41, 8, 3, 520, device) for rank in (1, 0, 2, 3)] for count in (1, 13)]
        for _ in range(8)
    ]

    def overlapped(ex, batches):
        pending = [ex.start_dispatch(*batch) for batch in batches]
        got = [call.finish() for call in pending[::-1]][::-1]
        pending = [ex.start_combine(one.rows, one.route, weights=one.weights, format=format) for one in got]
        return [call.finish() for call in pending]

    def body(ex):
        fixed = [Batch(*(tensor.clone() for tensor in batches[ex.rank])) for batches in steps[0]]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outs = overlapped(ex, fixed)
        for step in steps:
            fresh = [batches[ex.rank] for batches in step]
            torch._foreach_copy_([*fixed[0], *fixed[1]], [*fresh[0], *fresh[1]])
            got = ex.dispatch(*fresh[1])
            held = ex.start_combine(got.rows, got.route, weights=got.weights)
            graph.replay()
            assert_same(held.finish(), echoed(fresh[1]))
            for out, eager, batch in zip(outs, overlapped(ex, fresh), fresh, strict=True):
                assert_same(out, eager if format else echoed(batch))

    on_exchanges(4, device, body, num_experts=8, top_k=3, hidden=520, max_tokens=40, in_flight=3)
