"""Nothing hangs and nothing is left behind, whatever a peer does."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import tokenyard as ty
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_processes, on_threads, shared_memory_files
from tokenyard import group as groups

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 64, "max_tokens": 8}


@pytest.mark.parametrize("own_streams", [True, False])
def test_peer_that_never_calls_is_named_and_the_exchange_stops(own_streams, device):
    batch = exact_batch(8, 6, 2, 64, device)
    exchanges = on_threads(4, device, lambda member: ty.Exchange(member, device=device, timeout=1, **SHAPE))

    def body(member):
        ex = exchanges[member.rank]
        round_trip(ex, batch)
        if ex.rank == 2:
            return None
        with pytest.raises(ty.PeerTimeout, match=f"rank {ex.rank} gave up on rank 2 in") as caught:
            round_trip(ex, batch), ex.check()
        with pytest.raises(ty.PeerTimeout):
            ex.dispatch(*batch)
        return caught.value.ranks

    assert on_threads(4, device, body, own_streams) == [[2], [2], None, [2]]
    with ty.Exchange(None, device=device, **SHAPE) as fresh:
        assert_same(round_trip(fresh, batch)[1], echoed(batch))


@pytest.mark.gpu
def test_calls_queued_behind_a_timeout_give_nan_at_once(device):
    batch = exact_batch(8, 6, 2, 64, device)
    ex, _silent = on_threads(2, device, lambda member: ty.Exchange(member, device=device, timeout=1, **SHAPE))
    start = time.monotonic()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        results = [round_trip(ex, batch) for _ in range(20)]
        with pytest.raises(ty.PeerTimeout, match="rank 1 in dispatch 1"):
            ex.check()
    assert time.monotonic() - start < 10
    for got, out in results:
        assert got.rows.isnan().all()
        assert out.isnan().all()
        assert not got.route.groups.counts.any()


def _lose_rank_1(group, device, how, step):
    """Rank 1 signals itself before its `step`th write to the store, or before a named call."""
    batch = exact_batch(8, 6, 2, 64, device)
    torch.distributed.barrier()
    writes = iter(range(100))
    write = groups._GroupStore.set

    def reach(name):
        if group.rank() == 1 and name == step:
            os.kill(os.getpid(), how)

    def counted_write(store, key, value):
        reach(next(writes))
        write(store, key, value)
        reach(f"after {key.split('/')[2]}" if key.count("/") == 3 else None)

    def run():
        with ty.Exchange(group, device=device, timeout=2, **SHAPE) as ex:
            round_trip(ex, batch)
            reach("dispatch")
            got = ex.dispatch(*batch)
            reach("combine")
            ex.combine(got.rows, got.route)
            ex.check()

    groups._GroupStore.set = counted_write
    with pytest.raises(ty.PeerTimeout) as caught:
        run()
    return caught.value.ranks


@pytest.mark.parametrize(
    ("how", "step"),
    [
        (signal.SIGKILL, 0),
        (signal.SIGSTOP, 2),
        (signal.SIGKILL, "after 2"),
        (signal.SIGSTOP, 3),
        (signal.SIGKILL, "dispatch"),
        (signal.SIGSTOP, "dispatch"),
        (signal.SIGKILL, "combine"),
    ],
)
@pytest.mark.alone
def test_dead_or_stalled_process_is_named(how, step, device):
    before = shared_memory_files()
    assert on_processes(3, _lose_rank_1, device, how, step, doomed=[1], seconds=60) == [[1], [1]]
    assert shared_memory_files() <= before


def _leave_early(group, device):
    """Rank 0 exits without close(), while the others still hold results that they have not looked at."""
    batch = exact_batch(8, 6, 2, 64, device)
    ex = ty.Exchange(group, device=device, timeout=20, **SHAPE)
    out = round_trip(ex, batch)[1]
    if ex.rank != 0:
        time.sleep(0.5)
        ex.check()
    return torch.equal(out, echoed(batch))


def test_rank_may_exit_without_closing(device):
    assert on_processes(3, _leave_early, device) == [True] * 3


@pytest.mark.alone
def test_200_exchanges_leave_nothing_behind(device):
    batch = exact_batch(8, 6, 2, 64, device)

    def churn(member, count):
        for index in range(count):
            ex = ty.Exchange(member, device=device, timeout=20, **SHAPE)
            round_trip(ex, batch)
            ex.check()
            if index % 2:
                ex.close()

    def in_use():
        gc.collect()
        windows = Path("/proc/self/maps").read_text().count("memfd:tokenyard")
        return (
            len(os.listdir("/proc/self/fd")),
            windows,
            torch.cuda.mem_get_info()[0] if device == "cuda" else 0,
        )

    on_threads(2, device, lambda member: churn(member, 2))
    files, windows, free = in_use()
    on_threads(2, device, lambda member: churn(member, 200))
    assert in_use()[:2] == (files, windows)
    # Leaked windows would take at least 800 MiB.
    assert free - in_use()[2] < 100 << 20


def test_closing_one_exchange_does_not_wait_for_a_peers_call_on_another(device):
    batch = exact_batch(8, 6, 2, 64, device)
    waiting = threading.Event()

    def body(member):
        old, new = (ty.Exchange(member, device=device, timeout=3, **SHAPE) for _ in range(2))
        if member.rank == 0:
            assert waiting.wait(10)
            time.sleep(0.2)
        old.close()
        waiting.set()
        with new:
            out = round_trip(new, batch)[1]
            new.check()
        return out

    for out in on_threads(2, device, body):
        assert_same(out, echoed(batch))


def test_late_rank_learns_that_it_is_to_blame(device):
    batch = exact_batch(8, 6, 2, 64, device)
    exchanges = on_threads(2, device, lambda member: ty.Exchange(member, device=device, timeout=0.2, **SHAPE))
    for ex, message in zip(exchanges, ("gave up on rank 1", "rank 1 was given up on"), strict=True):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            with pytest.raises(ty.PeerTimeout, match=message) as caught:
                round_trip(ex, batch), ex.check()
            assert caught.value.ranks == [1]


def test_window_takes_nothing_from_dev_shm():
    """So a container's small /dev/shm cannot end in SIGBUS."""
    batch = exact_batch(4096, 6, 2, 4096, "cpu", torch.float32)

    def body(member):
        with ty.Exchange(member, device="cpu", **SHAPE | {"hidden": 4096, "max_tokens": 4096}) as ex:
            round_trip(ex, batch)
            return ex.window_bytes, os.statvfs("/dev/shm").f_bfree

    before = os.statvfs("/dev/shm")
    for window, free in on_threads(2, "cpu", body):
        assert window > 64 << 20
        assert (before.f_bfree - free) * before.f_frsize < 1 << 20


def test_other_threads_run_and_ctrl_c_works_while_a_call_waits(device):
    batch = exact_batch(8, 6, 2, 64, device)
    ex, peer = on_threads(2, device, lambda member: ty.Exchange(member, device=device, timeout=20, **SHAPE))
    # The timer is Python code, so it fires only if the waiting call has let go of the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(2)]
    with pytest.raises(KeyboardInterrupt), torch.cuda.stream(streams[0]):
        ex.dispatch(*batch), ex.check()
    assert time.monotonic() - start < 10
    if device == "cpu":
        with pytest.raises(RuntimeError, match="interrupted"):
            ex.dispatch(*batch)
    else:
        # Only check() was interrupted, and the call itself is still queued.
        with torch.cuda.stream(streams[1]):
            peer.dispatch(*batch)
        ex.check()
