"""Across hosts too, nothing hangs and the right rank is named."""

import gc
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.hosts import Hosts, namespaces
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_processes, on_threads
from tokenyard.bench.measure import capture

SHAPE = {"num_experts": 8, "top_k": 3, "hidden": 64, "max_tokens": 8}


def time_out(ex, work):
    """Returns who was blamed."""
    start = time.monotonic()
    with pytest.raises(ty.PeerTimeout) as caught:
        work(), ex.check()
    taken = time.monotonic() - start
    assert taken < 2 + 2, taken
    return caught.value.ranks


@pytest.mark.parametrize("before", ["dispatch", "combine"])
@pytest.mark.parametrize(("hosts", "silent"), [("aabb", 3), ("abaa", 1), ("abaca", 4)])
@pytest.mark.usefixtures("each_link")
def test_silent_rank_is_named_and_learns_of_it(hosts, silent, before):
    batch = exact_batch(8, 8, 3, 64, "cpu")
    exchanges = on_threads(
        len(hosts), "cpu", lambda member: ty.Exchange(member, device="cpu", timeout=0.5, **SHAPE), hosts=hosts
    )

    def rounds(ex):
        return lambda: [round_trip(ex, batch) for _ in range(3)]

    def body(member):
        ex = exchanges[member.rank]
        if ex.rank != silent:
            return time_out(ex, rounds(ex))
        round_trip(ex, batch)
        return ex.dispatch(*batch) if before == "combine" else None

    blamed = on_threads(len(hosts), "cpu", body)
    got = blamed.pop(silent)
    assert blamed == [[silent]] * (len(hosts) - 1)
    late = exchanges[silent]
    assert time_out(late, lambda: (got and late.combine(got.rows, got.route), rounds(late)())) == [silent]


def test_ctrl_c_works_while_a_reply_is_awaited():
    batch = exact_batch(8, 8, 3, 64, "cpu")

    def start(member):
        ex = ty.Exchange(member, device="cpu", timeout=2, **SHAPE)
        return ex, ex.dispatch(*batch)

    (ex, got), _silent = on_threads(2, "cpu", start, hosts="ab")
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ex.combine(got.rows, got.route)
    with pytest.raises(RuntimeError, match="interrupted"):
        ex.dispatch(*batch)


def _churn_and_leave(group):
    """The last exchange is never closed, and rank 0 exits while the others have yet to finish their call."""
    batch = exact_batch(8, 8, 3, 64, "cpu")
    in_use = []
    for index in range(21):
        ex = ty.Exchange(group, device="cpu", timeout=20, **SHAPE)
        round_trip(ex, batch)
        if index % 2:
            ex.close()
        del ex
        if index in (1, 20):
            gc.collect()
            time.sleep(0.1)
            in_use.append((len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))))
    assert in_use[0] == in_use[1]
    ex = ty.Exchange(group, device="cpu", timeout=20, **SHAPE)
    got = ex.dispatch(*batch)
    pending = ex.start_combine(got.rows, got.route, weights=got.weights)
    time.sleep(0.5 * ex.rank)
    return torch.equal(pending.finish(), echoed(batch))


def test_exchanges_across_hosts_leave_nothing_behind():
    assert on_processes(3, _churn_and_leave, hosts=Hosts("aba")) == [True] * 3


def _lose_rank_3(group, device, how, captured):
    batch = exact_batch(8, 8, 3, 64, device)
    ex = ty.Exchange(group, device=device, timeout=2, **SHAPE)
    out = round_trip(ex, batch)[1]
    graph = torch.cuda.CUDAGraph() if captured else None
    if graph:
        with torch.cuda.graph(graph):
            out = round_trip(ex, batch)[1]
        graph.replay()
    assert_same(out, echoed(batch))
    dist.barrier()
    if group.rank() == 3:
        time.sleep(0.2)
        os.kill(os.getpid(), how)

    def work():
        for _ in range(5):
            graph.replay() if graph else round_trip(ex, batch)
        # More than a launch queue holds.
        for _ in range(3000 if device == "cuda" else 0):
            batch.x.neg_()

    batch.x.neg_()
    blamed = time_out(ex, work)
    assert not graph or out.isnan().all()
    ex.close()
    return blamed


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_or_stalled_cpu_process_is_named(how):
    assert (
        on_processes(4, _lose_rank_3, "cpu", how, False, hosts=Hosts("abab"), doomed=[3], seconds=60)
        == [[3]] * 3
    )


@pytest.mark.gpu
@pytest.mark.alone  # Its timeout bounds the set-up too.
@pytest.mark.parametrize("link", ["nccl", "nvshmem"])
@pytest.mark.parametrize(("how", "captured"), [(signal.SIGKILL, True), (signal.SIGSTOP, False)])
def test_dead_or_stalled_gpu_process_is_named(how, captured, link, device):
    hosts = Hosts("abab", link)
    assert (
        on_processes(4, _lose_rank_3, device, how, captured, hosts=hosts, doomed=[3], seconds=60) == [[3]] * 3
    )


def _call_behind_a_stuck_replay(group):
    batch = exact_batch(8, 8, 3, 64, "cuda")
    with ty.Exchange(group, device="cuda", timeout=2, **SHAPE) as ex:
        round_trip(ex, batch)
        graph = capture(lambda: round_trip(ex, batch))
        graph.replay(), ex.check()
        dist.barrier()
        if ex.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1)
        # During the sleep NCCL finds the dead rank's socket closed, so the eager call gets an error at once.
        return time_out(ex, lambda: (graph.replay(), time.sleep(0.3), round_trip(ex, batch)))


@pytest.mark.gpu
def test_living_peers_are_not_blamed_if_nccl_reports_a_death_early(device):
    blamed = on_processes(4, _call_behind_a_stuck_replay, hosts=Hosts("abbb"), doomed=[3], seconds=60)
    assert blamed == [[3]] * 3


def _cut_the_link(group, hosts):
    batch = exact_batch(8, 8, 3, 64, "cpu")
    with ty.Exchange(group, device="cpu", timeout=2, **SHAPE) as ex:
        assert_same(round_trip(ex, batch)[1], echoed(batch))
        dist.barrier()
        time.sleep(0.2)
        if ex.rank == 0:
            hosts.cut("b")
        time.sleep(0.3)
        blamed = time_out(ex, lambda: round_trip(ex, batch))
    # Rank 0 serves the store.
    time.sleep(0.5)
    return blamed


def test_cut_link_times_out_and_each_side_names_the_other():
    with namespaces("aab") as hosts:
        assert on_processes(3, _cut_the_link, hosts, hosts=hosts, seconds=60) == [[2], [2], [0, 1]]
