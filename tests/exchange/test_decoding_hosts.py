"""What a decoding call costs across hosts: its crossings of the network, its kernels and its bytes."""

import contextlib
import re

import deep_ep
import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.deep_ep_layers import LOCAL, World, closing, finished, same
from support.graphs import captured, nodes_so_far
from support.hosts import Hosts
from support.plain import assert_dispatched, assert_same, echoed, exact_batch, owned, round_trip
from support.ranks import on_exchanges, on_processes
from tokenyard import engine
from tokenyard._link import GroupLink

SHAPE = {"num_experts": 12, "top_k": 3, "hidden": 2176, "max_tokens": 40}


def _batches(group, device, seed):
    torch.manual_seed(seed)
    return [exact_batch((40 + 13 * seed * rank) % 41, 12, 3, 2176, device) for rank in range(group.size())]


def _native_round(ex, batch, halves, counting):
    with counting():
        got = ex.start_dispatch(*batch).finish() if halves else ex.dispatch(*batch)
    with counting():
        if halves:
            return got, ex.start_combine(got.rows, got.route, weights=got.weights).finish()
        return got, ex.combine(got.rows, got.route, weights=got.weights)


def _stand_in_round(buffer, world, halves, counting):
    x, ids, weights = world.own
    with counting():
        rows, _, handle = finished(
            *buffer.low_latency_dispatch(x, ids, 40, world.experts, use_fp8=False, return_recv_hook=halves)
        )
    y = rows * ((torch.arange(LOCAL, device=x.device) + world.rank * LOCAL) % 3 + 1)[:, None, None]
    with counting():
        return finished(*buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=halves))[0]


def _count_crossings(group):
    """Of each call: how often this rank sends and then has to wait for a message."""
    events, crossings = [], []

    def logged(method, letter):
        return lambda *arguments: (events.append(letter), method(*arguments))[1]

    GroupLink.send, GroupLink.receive = logged(GroupLink.send, "s"), logged(GroupLink.receive, "r")

    @contextlib.contextmanager
    def counting():
        events.clear()
        yield
        crossings.append(len(re.findall("s+r+", "".join(events))))

    batch, world = _batches(group, "cpu", 1)[group.rank()], World(group, "cpu", (37, 20, 9, 40))
    buffer = deep_ep.Buffer(group, low_latency_mode=True)
    with ty.Exchange(group, device="cpu", **SHAPE) as ex, closing(buffer):
        for halves in (False, True):
            assert_same(_native_round(ex, batch, halves, counting)[1], echoed(batch))
            same(_stand_in_round(buffer, world, halves, counting), world.layer())
    return crossings


@pytest.mark.parametrize(("link", "expected"), [("nvshmem", [1, 1, 1, 1]), ("nccl", [2, 2, 2, 4])])
def test_crossings_of_a_dispatch_and_a_combine_natively_and_through_the_stand_in(link, expected):
    """The protocol of an eager call over NCCL sends the sizes first."""
    assert on_processes(4, _count_crossings, hosts=Hosts("abab", link)) == [expected * 2] * 4


def _count_nodes(group):
    """Of each call in a graph, which is then replayed with new routing."""
    counts, rank = [], group.rank()

    @contextlib.contextmanager
    def counting():
        before = nodes_so_far()
        yield
        counts.append(dict(nodes_so_far() - before))

    batch, world = _batches(group, "cuda", 0)[rank], World(group, "cuda")
    buffer = deep_ep.Buffer(group, low_latency_mode=True)
    with ty.Exchange(group, device="cuda", timeout=10, **SHAPE) as ex, closing(buffer):

        def rounds(counting):
            return [
                (
                    *_native_round(ex, batch, halves, counting),
                    _stand_in_round(buffer, world, halves, counting),
                )
                for halves in (False, True)
            ]

        results = rounds(contextlib.nullcontext)
        assert_same(results[0][1], echoed(batch))
        same(results[0][2], world.layer())
        graph, results = captured(lambda: rounds(counting))
        for seed in (41, 82):
            batches, other = _batches(group, "cuda", seed), World(group, "cuda", seed=seed)
            torch._foreach_copy_([*batch, *world.own], [*batches[rank], *other.own])
            graph.replay(), ex.check()
            for got, out, of_stand_in in results:
                assert_dispatched(got, batches, owned(12, rank, group.size()))
                assert_same(out, echoed(batch))
                same(of_stand_in, other.layer())
    return counts


@pytest.mark.gpu
@pytest.mark.parametrize("hosts", ["abab", "abcd"])
def test_call_over_nvshmem_is_four_kernels_and_one_wait_for_the_network(hosts, device):
    counts = on_processes(4, _count_nodes, hosts=Hosts(hosts, "nvshmem"))
    assert counts == [[{"kernels": 4, "waits": 1}] * 8] * 4


def _bound_the_transfers(group):
    batch = exact_batch(5 + group.rank(), 12, 3, 2176, "cuda")
    with ty.Exchange(group, device="cuda", timeout=2, **SHAPE) as ex:
        assert_same(round_trip(ex, batch)[1], echoed(batch))
        sent = []
        for bound in (None, 8):
            graph, (_, out) = captured(lambda bound=bound: round_trip(ex, batch, max_tokens=bound))
            before = ex.network_bytes
            graph.replay(), ex.check()
            assert_same(out, echoed(batch))
            sent.append(ex.network_bytes - before)
        graph, (_, out) = captured(lambda: round_trip(ex, batch, max_tokens=8 + 8 * (ex.rank == 1)))
        dist.barrier()
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(ty.MismatchError, match=r"max_tokens=(8|16) where rank . had max_tokens=(16|8)"):
            ex.check()
    return sent


@pytest.mark.gpu
def test_calls_own_max_tokens_bounds_a_captured_transfer_over_nccl(device):
    sent = torch.tensor(on_processes(3, _bound_the_transfers, hosts=Hosts("aba"))).sum(0)
    # Each of the three ranks has one message, which goes there and back.
    assert sent.tolist() == pytest.approx([3 * 2 * tokens * 2176 * 2 for tokens in (40, 8)], rel=0.01)


@pytest.mark.usefixtures("each_link")
@pytest.mark.parametrize("format", [None, "fp8", "logfmt"])
def test_weights_at_the_source_are_read_at_the_start_and_routes_serve_again(format):
    batches = [exact_batch(count, 12, 3, 2176, "cpu") for count in (40, 0, 7, 33, 1)]

    def body(ex):
        x, ids, weights = batches[ex.rank]
        routes = [ex.dispatch(x * sign, ids) for sign in (1, -1)]
        pending = []
        for got in routes:
            given = weights.clone()
            pending.append(engine.Combine(ex, got.rows, got.route, topk_weights=given, format=format).start())
            given.zero_()
        outs = {index: pending[index].finish() for index in (ex.rank % 2, 1 - ex.rank % 2)}
        unweighted = ex.combine(routes[0].rows, routes[0].route, format=format)
        return outs[0], -outs[1], unweighted

    results = on_exchanges(5, "cpu", body, hosts="abcab", invariant=True, in_flight=2, **SHAPE)
    tolerance = {None: 0, "fp8": 0.13, "logfmt": 0.02}[format]
    for batch, outs in zip(batches, results, strict=True):
        for out, weighted in zip(outs, (True, True, False), strict=True):
            torch.testing.assert_close(out, echoed(batch, weighted), rtol=tolerance, atol=0)


def test_weights_at_the_source_need_a_row_for_each_slot_across_hosts():
    batch = exact_batch(4, 12, 3, 2176, "cpu")

    def body(ex):
        got = ex.dispatch(*batch)
        with pytest.raises(ValueError, match="on one host, or an invariant one"):
            engine.Combine(ex, got.rows, got.route, topk_weights=batch.weights).launch()

    on_exchanges(2, "cpu", body, hosts="ab", **SHAPE)
