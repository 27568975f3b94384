"""After any failure, one call on each living rank lets all its exchanges go on."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.hosts import Hosts
from support.plain import assert_same, round_trip, scaled, scaled_round_trip, small_batch
from support.ranks import on_processes, on_threads
from tokenyard._threads import in_background

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 64, "max_tokens": 8}
WHOLE = [range(6)]


def make(device, size=3, layers=3, hosts=None, timeout=0.5):
    """Each rank's exchanges."""
    return on_threads(
        size,
        device,
        lambda member: [ty.Exchange(member, device=device, timeout=timeout, **SHAPE) for _ in range(layers)],
        hosts=hosts,
    )


def among(made, ranks, device, body):
    return on_threads(len(ranks), device, lambda member: body(made[ranks[member.rank]]))


def fail(ex, batch, error=ty.PeerTimeout):
    with pytest.raises(error) as caught:
        round_trip(ex, batch), ex.check()
    return caught.value


def step(layers, batch):
    outs = [scaled_round_trip(ex, batch) for ex in layers]
    for ex in layers:
        ex.check()
    return [out.cpu() for out in outs]


def assert_all(results, batch, placement):
    for outs in results:
        for out in outs:
            assert_same(out, scaled(batch, placement))


def keep_a_slow_rank(device, hosts=None):
    made, batch = make(device, hosts=hosts), small_batch(8, 6, 2, 64, device)
    blamed = threading.Barrier(3)

    def body(layers):
        ex = layers[1]
        if ex.rank != 2:
            assert fail(ex, batch).ranks == [2]
        blamed.wait(30)
        if ex.rank == 2:
            assert fail(ex, batch).ranks == [2]
        # Each has its own exchange to hand.
        assert layers[ex.rank].recover(timeout=30) == []
        return step(layers, batch)

    assert_all(among(made, [0, 1, 2], device, body), batch, WHOLE)


def test_rank_that_was_only_slow_is_kept(device):
    keep_a_slow_rank(device)


def test_slow_rank_on_another_host_is_kept():
    keep_a_slow_rank("cpu", "aab")


def test_rank_that_does_not_come_is_excluded_from_every_exchange_and_learns_of_it(device):
    made, batch = make(device), small_batch(8, 6, 2, 64, device)

    def body(layers):
        fail(layers[0], batch)
        # The first waits for the lost rank. The others are repeats.
        assert [ex.recover() for ex in layers] == [[1]] * 3
        assert [ex.excluded for ex in layers] == [[1]] * 3
        return step(layers, batch)

    assert_all(among(made, [0, 2], device, body), batch, [[0, 1, 4, 5]])
    for ex in made[1]:
        with pytest.raises(ty.PeerTimeout) as caught:
            ex.recover()
        assert caught.value.ranks == [1]
    assert_all(among(made, [0, 2], device, lambda layers: step(layers, batch)), batch, [[0, 1, 4, 5]])


@pytest.mark.parametrize("placement", [None, [[0, 1, 2], [], [3, 4, 5]]], ids=str)
def test_survivors_make_a_new_exchange(placement, device):
    members, batch = ty.local_group(3), small_batch(8, 6, 2, 64, device)

    def body(member):
        arguments = SHAPE | {"device": device, "timeout": 20, "placement": placement}
        with pytest.raises(ValueError, match="each of excluded is 3"):
            ty.Exchange(member, excluded=[1, 3], **arguments)
        with ty.Exchange(member, excluded=[1], **arguments) as ex:
            assert ex.recover() == ex.excluded == [1]
            return step([ex], batch)

    assert_all(among(members, [0, 2], device, body), batch, placement or [[0, 1, 4, 5]])


def test_repeat_needs_no_peer_and_any_thread_may_call(device):
    made, batch = make(device, timeout=20), small_batch(8, 6, 2, 64, device)
    calls = [in_background(ex.recover) for layers in made for ex in layers]
    assert [call.result(60) for call in calls] == [[]] * 9
    assert made[1][0].recover() == []
    assert_all(among(made, [0, 1, 2], device, lambda layers: step(layers, batch)), batch, WHOLE)


def test_repeat_joins_peers_that_have_failed_since():
    made, batch = make("cpu", 2, 1), small_batch(8, 6, 2, 64, "cpu")
    among(made, [0, 1], "cpu", lambda layers: layers[0].recover())
    fail(made[0][0], batch)
    waiting = in_background(lambda: made[0][0].recover(timeout=30))
    while not waiting.done():
        assert made[1][0].recover() == []
    assert waiting.result() == []
    assert_all(among(made, [0, 1], "cpu", lambda layers: step(layers, batch)), batch, WHOLE)


def test_peers_in_a_call_learn_that_a_rank_is_recovering(device):
    made, batch = make(device, timeout=20), small_batch(8, 6, 2, 64, device)

    def body(layers):
        if layers[0].rank != 0:
            assert "rank 0 was in" in str(fail(layers[2], batch, ty.MismatchError))
        assert layers[0].recover() == []
        return step(layers, batch)

    assert_all(among(made, [0, 1, 2], device, body), batch, WHOLE)


def test_peer_in_another_collective_is_told_and_kept():
    made, batch = make("cpu", timeout=20), small_batch(8, 6, 2, 64, "cpu")

    def body(layers):
        if layers[0].rank == 1:
            with pytest.raises(ty.MismatchError, match=r"is in recover\(\)|was in"):
                layers[1].rebalance(layers[1].placement)
        assert layers[0].recover() == []
        return step(layers, batch)

    assert_all(among(made, [0, 1, 2], "cpu", body), batch, WHOLE)


def test_exchange_that_one_rank_has_closed_does_not_hold_up_the_others():
    made, batch = make("cpu", timeout=20), small_batch(8, 6, 2, 64, "cpu")
    made[1][1].close()

    def body(layers):
        if layers[0].rank == 2:
            with pytest.raises(ValueError, match="Another rank has closed"):
                layers[1].recover()
        assert layers[0].recover() == []
        return step(layers[::2], batch)

    assert_all(among(made, [0, 1, 2], "cpu", body), batch, WHOLE)


@pytest.mark.parametrize(
    ("timeout", "error"), [(0, ValueError), (float("nan"), ValueError), ("1", TypeError)]
)
def test_bad_timeout_is_refused(timeout, error):
    with ty.Exchange(None, device="cpu", **SHAPE) as ex:
        with pytest.raises(error, match="timeout is"):
            ex.recover(timeout)
        assert ex.recover() == []


def _lose_two(group, device):
    """Rank 3 dies, and rank 1 dies half way through the recovery from that."""
    layers = [ty.Exchange(group, device=device, timeout=2, **SHAPE) for _ in range(2)]
    batch = small_batch(8, 6, 2, 64, device)
    step(layers, batch)
    dist.barrier()
    if group.rank() == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if group.rank() == 1:
        write = ty.group._GroupStore.set

        def dying(store, key, value):
            if b"recover() on" in value:
                os.kill(os.getpid(), signal.SIGKILL)
            write(store, key, value)

        ty.group._GroupStore.set = dying
    fail(layers[0], batch)
    assert layers[1].recover(timeout=0.5) == [1, 3]
    assert_all([step(layers, batch)], batch, [[0, 1, 4]])


def test_rank_that_dies_during_the_recovery_is_excluded_too(device):
    on_processes(4, _lose_two, device, doomed=[1, 3], seconds=90)


def _slow_across_hosts(group, device):
    layers = [ty.Exchange(group, device=device, timeout=2, **SHAPE) for _ in range(2)]
    batch = small_batch(8, 6, 2, 64, device)
    step(layers, batch)
    if group.rank() != 1:
        assert fail(layers[0], batch).ranks == [1]
    dist.barrier()
    assert layers[0].recover(timeout=30) == []
    assert_all([step(layers, batch)], batch, WHOLE)
    dist.barrier()


def test_processes_on_two_hosts_keep_a_slow_rank(device):
    on_processes(3, _slow_across_hosts, device, hosts=Hosts("aba"), seconds=90)


@pytest.mark.gpu
def test_graphs_stay_valid_and_their_replays_count_as_calls(device):
    made, batch = make(device, 2, 1), small_batch(8, 6, 2, 64, device)
    graphs, outs = [torch.cuda.CUDAGraph() for _ in made], []
    for graph, (ex,) in zip(graphs, made, strict=True):
        with torch.cuda.graph(graph):
            outs.append(round_trip(ex, batch)[1])
    expected = among(made, [0, 1], device, lambda layers: round_trip(layers[0], batch)[1])
    for _ in range(2):
        graphs[0].replay()
        torch.cuda.synchronize()
        assert outs[0].isnan().all()
        assert among(made, [0, 1], device, lambda layers: layers[0].recover(timeout=30)) == [[], []]
        among(made, [0, 1], device, lambda layers: (graphs[layers[0].rank].replay(), layers[0].check()))
        for out, right in zip(outs, expected, strict=True):
            assert_same(out, right)
