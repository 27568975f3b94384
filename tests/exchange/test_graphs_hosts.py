"""CUDA graphs whose calls cross hosts."""

import os
import signal

import pytest
import torch.distributed as dist

import tokenyard as ty
from support.graphs import SHAPE, STALE, captured, captured_trip, new_batch
from support.hosts import Hosts
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_processes

pytestmark = pytest.mark.gpu


def _replay_after_exclude(group):
    ex, batch = ty.Exchange(group, timeout=10, **SHAPE), exact_batch(8, 6, 3, 64, "cuda")
    graph, out = captured_trip(ex, batch)
    graph.replay(), ex.check()
    dist.barrier()
    if ex.rank == 2:
        return
    ex.exclude([2])
    for _ in range(3):
        graph.replay()
    assert out.isnan().all()
    with pytest.raises(ty.MismatchError, match=STALE):
        ex.check()
    ex.exclude([])
    fresh, out = captured_trip(ex, batch)
    fresh.replay(), ex.check()
    assert_same(out, echoed(batch))
    ex.close()
    fresh.replay()
    assert out.isnan().all()


@pytest.mark.parametrize(("hosts", "link"), [("aba", "nccl"), ("aab", "nccl"), ("aba", "nvshmem")])
def test_graph_is_stale_after_exclude_across_hosts(hosts, link, device):
    on_processes(3, _replay_after_exclude, hosts=Hosts(hosts, link))


def _replay_on_one_rank(group, tokens):
    batch = exact_batch(8, 8, 3, 64, "cuda")
    with ty.Exchange(group, timeout=2, **SHAPE | {"max_tokens": tokens}) as ex:
        graph, got = captured(lambda: ex.dispatch(*batch))
        # So that NCCL's buffers hold whole messages from before.
        for _ in range(20):
            graph.replay()
        ex.check()
        with pytest.raises((ty.MismatchError, ty.PeerTimeout)):
            graph.replay() if ex.rank else ex.dispatch(*batch), ex.check()
        assert not ex.rank or got.rows.isnan().all()
        dist.barrier()
        ex.exclude([])
        assert_same(round_trip(ex, batch)[1], echoed(batch))


@pytest.mark.parametrize("tokens", [8, 200])
def test_replay_that_meets_an_eager_call_over_nccl_is_an_error(tokens, device):
    on_processes(2, _replay_on_one_rank, tokens, hosts=Hosts("ab"))


def _split_a_call(group):
    batch = new_batch()
    with ty.Exchange(group, timeout=5, **SHAPE) as ex:
        pending = ex.start_dispatch(*batch)
        with pytest.raises(ValueError, match="both halves"):
            captured(pending.finish)
        got = pending.finish()
        assert_same(ex.combine(got.rows, got.route, weights=got.weights), echoed(batch))
        with pytest.raises(RuntimeError, match="unjoined"):
            captured(lambda: ex.start_dispatch(*batch))


def test_call_across_hosts_cannot_straddle_a_graph(device):
    on_processes(2, _split_a_call, hosts=Hosts("ab"))


def _lose_a_peer_in_a_long_graph(group, how):
    ex, batch = ty.Exchange(group, timeout=2, **SHAPE), exact_batch(8, 4, 3, 64, "cuda")
    # Each round trip has four sends and four receives.
    graph, out = captured(lambda: [round_trip(ex, batch)[1] for _ in range(400)][-1])
    dist.barrier()
    if ex.rank == 1:
        os.kill(os.getpid(), how)
    graph.replay()
    assert out.isnan().all()
    with pytest.raises(ty.PeerTimeout, match="rank 1"):
        ex.check()
    ex.exclude([1])
    assert_same(round_trip(ex, batch)[1], echoed(batch))
    ex.close()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_graph_with_more_transfers_than_nccl_can_queue_ends_after_a_failure(how, device):
    on_processes(2, _lose_a_peer_in_a_long_graph, how, hosts=Hosts("ab"), doomed=[1], seconds=90)
