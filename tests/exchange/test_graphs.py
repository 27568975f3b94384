"""A CUDA graph keeps alive what it uses, keeps its turn, and gives NaN and an error once it is stale."""

import functools
import gc
import itertools
import subprocess
import sys
import time

import deep_ep
import pytest
import torch

import tokenyard as ty
from support.graphs import SHAPE, STALE, BareGraph, both_kinds, captured, captured_trip, new_batch, renew
from support.hosts import Hosts
from support.plain import assert_same, echoed, exact_batch, random_weight, round_trip
from support.ranks import device_windows_only, on_processes, on_threads
from tokenyard._reference import worst_row_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_earlier_errors")]


def on_each(exchanges, body):
    return on_threads(len(exchanges), "cuda", lambda member: body(exchanges[member.rank]))


def make(size, **arguments):
    return on_threads(size, "cuda", lambda member: ty.Exchange(member, timeout=5, **SHAPE, **arguments))


def zeros_in_freed_memory():
    gc.collect()
    return [torch.zeros((), dtype=torch.int32, device="cuda") for _ in range(2000)]


@both_kinds
@pytest.mark.parametrize("size", [1, 2])
def test_graph_keeps_a_collected_exchange_running(size, kind, device):
    batch = new_batch()
    graphs, outs = zip(*[captured_trip(ex, batch, kind) for ex in make(size)], strict=True)
    bystanders = zeros_in_freed_memory()
    for _ in range(3):
        renew(batch)
        on_each(graphs, torch.cuda.CUDAGraph.replay)
        for out in outs:
            assert_same(out, echoed(batch))
    batch.ids[0, 0] = 8
    on_each(graphs, torch.cuda.CUDAGraph.replay)
    with pytest.raises(ty.RoutingError):
        ty.check()
    ty.check()
    assert not torch.stack(bystanders).any()


@both_kinds
@pytest.mark.parametrize("in_flight", [1, 2])
def test_graph_of_a_closed_exchange_gives_nan_and_an_error(in_flight, kind, device):
    ex, batch = ty.Exchange(None, in_flight=in_flight, **SHAPE), new_batch()
    weights = [torch.ones(8, n, k, dtype=torch.bfloat16, device=device) for n, k in ((128, 64), (64, 64))]
    graph, out = captured(lambda: ty.moe(*batch, *weights, exchange=ex), kind)
    ex.close()
    ty.check()
    graph.replay()
    assert out.isnan().all()
    assert ex.status
    with pytest.raises(ty.MismatchError, match=STALE):
        ty.check()
    ex = None
    bystanders = zeros_in_freed_memory()
    graph.replay()
    assert not torch.stack(bystanders).any()
    del graph
    with pytest.raises(ty.MismatchError, match=STALE):
        ty.check(), time.sleep(0.5), ty.check()
    ty.check()


def deep_ep_graph(batch):
    buffer, (x, ids, weights) = deep_ep.Buffer(ty.local_group(1)[0]), batch

    def layer():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 8, 8, use_fp8=False)
        buffer.low_latency_query_mask_buffer(masked := torch.ones(1, dtype=torch.int32, device="cuda"))
        return buffer.low_latency_combine(rows, ids, weights, handle)[0], masked

    layer()
    return buffer, *captured(layer)


def test_graph_keeps_a_collected_deep_ep_buffer_running(device):
    batch = exact_batch(8, 8, 3, 512, device)
    graph, (out, masked) = deep_ep_graph(batch)[1:]
    torch._foreach_add_(bystanders := zeros_in_freed_memory(), 7)
    graph.replay()
    assert_same(out, echoed(batch))
    assert not masked
    assert (torch.stack(bystanders) == 7).all()


def test_graph_of_a_destroyed_deep_ep_buffer_gives_nan_and_an_error(device):
    batch = exact_batch(8, 8, 3, 512, device)
    buffer, graph, (out, _) = deep_ep_graph(batch)
    buffer.destroy()
    graph.replay()
    assert out.isnan().all()
    with pytest.raises(ty.MismatchError, match=STALE):
        ty.check()


@pytest.mark.parametrize("placement", [[[0, 1], [2, 3, 4, 5, 6, 7]], [[0, 1, 2, 3, 4, 5, 6], [7]]])
def test_graph_is_stale_once_a_rank_has_another_number_of_experts(placement, device):
    exchanges, batch = make(2, placement=[[0, 1, 2, 3, 4, 5], [6, 7]]), new_batch()
    graphs, outs = zip(*[captured_trip(ex, batch) for ex in exchanges], strict=True)
    on_each(exchanges, lambda ex: ex.rebalance(placement))
    for ex, graph, out in zip(exchanges, graphs, outs, strict=True):
        graph.replay()
        assert out.isnan().all()
        assert ex.status
        with pytest.raises(ty.MismatchError, match=STALE):
            ex.check()
    on_each(exchanges, lambda ex: ex.exclude([]))
    graphs, outs = zip(*[captured_trip(ex, batch) for ex in exchanges], strict=True)
    on_each(exchanges, lambda ex: (graphs[ex.rank].replay(), ex.check()))
    for out in outs:
        assert_same(out, echoed(batch))


def _replay_after_the_weights_have_moved(group):
    ex, batch = (
        ty.Exchange(group, timeout=10, **SHAPE | {"hidden": 2048, "max_tokens": 2048}),
        exact_batch(8, 8, 3, 2048, "cuda"),
    )
    # Large enough for empty_cache() to unmap.
    weights = [random_weight(4, n, k, "cuda") for n, k in ((2048, 2048), (2048, 1024))]
    expected = ty.moe(*batch, *weights, exchange=ex)
    graph, out = captured(functools.partial(ty.moe, *batch, *weights, exchange=ex))
    weights = ex.rebalance([[0, 1, 2], [3, 4, 5, 6, 7]], weights)
    gc.collect(), torch.cuda.empty_cache()
    graph.replay()
    assert out.isnan().all()
    with pytest.raises(ty.MismatchError, match=STALE):
        ex.check()
    ex.exclude([])
    assert worst_row_error(ty.moe(*batch, *weights, exchange=ex), expected.float()) < 0.01


def test_stale_graph_does_not_read_the_weights_that_a_rebalance_replaced(device):
    on_processes(2, _replay_after_the_weights_have_moved)


def test_graph_keeps_what_an_eager_first_half_left_for_it(device):
    ex, batch = ty.Exchange(None, **SHAPE), new_batch()
    got = ex.dispatch(*batch)
    graph, out = captured(ex.start_combine(got.rows, got.route, weights=got.weights).finish)
    torch._foreach_add_(bystanders := zeros_in_freed_memory(), 7)
    graph.replay()
    ex.check()
    assert_same(out, echoed(batch))
    assert (torch.stack(bystanders) == 7).all()


def _memory_held_by_a_graph(_group, closed, kind):
    batch = exact_batch(8, 8, 3, 4096, "cuda")
    ex = ty.Exchange(None, **SHAPE | {"hidden": 4096, "max_tokens": 32768})
    graph, _ = captured(lambda ex=ex: round_trip(ex, batch, max_tokens=8), kind)
    graph.replay(), ex.check()
    window, free = ex.window_bytes, torch.cuda.mem_get_info()[0]
    if closed:
        ex.close()
    del ex
    gc.collect()
    # The replay ends during another capture, which freeing the memory must not spoil.
    torch.cuda._sleep(500_000_000)
    graph.replay(), graph.reset()
    with torch.cuda.stream(torch.cuda.Stream()):
        (other := torch.cuda.CUDAGraph()).capture_begin()
        batch.x.neg_()
        time.sleep(1.5)
        other.capture_end()
    other.replay()
    return (torch.cuda.mem_get_info()[0] - free) / window


@both_kinds
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.alone
@device_windows_only
def test_memory_comes_back_with_the_last_graph(closed, kind, device):
    assert on_processes(1, _memory_held_by_a_graph, closed, kind) == [pytest.approx(1, abs=0.1)]


@pytest.mark.parametrize("ending", ["", "del ex", "ex.close()", "del ex, graph"])
def test_program_may_exit_with_a_graph(ending, device):
    program = f"""
import torch, tokenyard as ty
ex = ty.Exchange(None, **{SHAPE})
x, ids = torch.ones(8, 64, dtype=torch.bfloat16, device="cuda"), torch.ones(8, 3, dtype=torch.int64, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    ex.dispatch(x, ids)
graph.replay()
{ending}
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def _race_replays_and_eager_calls(group, kinds):
    """Each rank delays another of its streams, so left to themselves the calls would meet crosswise."""
    batches, streams = [new_batch() for _ in range(3)], [torch.cuda.Stream() for _ in range(3)]
    with ty.Exchange(group, timeout=5, **SHAPE) as ex:

        def trip(which):
            got = ex.dispatch(*batches[which])
            return ex.combine(got.rows * (-1, 1, 0.5)[which], got.route, weights=got.weights)

        trip(0), torch.cuda._sleep(1)
        graphs, outs = map(
            list, zip(*[captured(lambda i=i: trip(i), kinds[i]) for i in range(2)], strict=True)
        )
        for step in range(6):
            for batch in batches:
                renew(batch)
            torch.cuda.synchronize()
            for which in ((0, 2, 1), (2, 1, 0))[step % 2]:
                with torch.cuda.stream(streams[which]):
                    torch.cuda._sleep(20_000_000 * ((which + ex.rank + step) % 3))
                    graphs[which].replay() if which < 2 else outs.append(trip(2))
            ex.check()
            eager = outs.pop()
            for out, batch, scale in zip([*outs, eager], batches, (-1, 1, 0.5), strict=True):
                assert_same(out, echoed(batch) * scale)


def _race_each_kind(group):
    for kinds in itertools.combinations_with_replacement([torch.cuda.CUDAGraph, BareGraph], 2):
        _race_replays_and_eager_calls(group, kinds)


@pytest.mark.parametrize(
    ("hosts", "link"), [("a", "nccl"), ("aa", "nccl"), ("ab", "nccl"), ("ab", "nvshmem")]
)
def test_replays_and_eager_calls_run_in_the_order_issued_whatever_their_streams(hosts, link, device):
    on_processes(len(hosts), _race_each_kind, hosts=Hosts(hosts, link))


@both_kinds
def test_close_waits_for_a_replay_whose_graph_has_gone(kind, device):
    ex, batch, out = (
        ty.Exchange(None, **SHAPE),
        new_batch(),
        torch.zeros(8, 64, dtype=torch.bfloat16, device=device),
    )
    graph, _ = captured(lambda: out.copy_(round_trip(ex, batch)[1]), kind)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        graph.replay()
    del graph
    ex.close()
    torch.cuda.synchronize()
    assert_same(out, echoed(batch))


def test_graphs_with_calls_of_every_rank_keep_their_turn_too(device):
    exchanges, batches = make(2), [new_batch() for _ in range(3)]
    streams = [torch.cuda.Stream() for _ in range(3)]

    def trips(batch):
        """In halves, so that one thread can make both ranks' calls."""
        sent = [ex.start_dispatch(*batch) for ex in exchanges]
        got = [call.finish() for call in sent]
        sent = [
            ex.start_combine(g.rows, g.route, weights=g.weights) for ex, g in zip(exchanges, got, strict=True)
        ]
        torch.cuda._sleep(2_000_000)
        return [call.finish() for call in sent]

    trips(batches[0])
    graphs, outs = zip(*[captured(lambda batch=batch: trips(batch)) for batch in batches[:2]], strict=True)
    for order in itertools.permutations(range(3)):
        for batch in batches:
            renew(batch)
        torch.cuda.synchronize()
        for which in order:
            with torch.cuda.stream(streams[which]):
                graphs[which].replay() if which < 2 else (eager := trips(batches[2]))
        for ex in exchanges:
            ex.check()
        for pair, batch in zip([*outs, eager], batches, strict=True):
            assert_same(torch.cat(pair), echoed(batch).repeat(2, 1))
