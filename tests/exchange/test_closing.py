"""close() works at any moment, loses no error, and gives all the memory back."""

import contextlib
import gc
import signal
import threading
import time

import deep_ep
import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.hosts import Hosts
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_processes, on_threads
from tokenyard._threads import in_background

SHAPE = {"num_experts": 4, "top_k": 2, "hidden": 64, "max_tokens": 8}


def pair(device, timeout=600, hosts=None):
    """By default, waiting out the timeout takes longer than a test may."""
    batch = exact_batch(8, 4, 2, 64, device)

    def make(member):
        ex = ty.Exchange(member, device=device, timeout=timeout, **SHAPE)
        # So that the next call starts to wait at once.
        round_trip(ex, batch), ex.check()
        return ex

    return on_threads(2, device, make, hosts=hosts)


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def wait_for_peer(ex, batch):
    with own_stream(ex.device.type):
        got = ex.dispatch(*batch)
        ex.check()
    return got


@contextlib.contextmanager
def signalled(handler):
    last = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, last)


@pytest.mark.parametrize("closer", ["handler", "handler that raises", "thread"])
def test_close_ends_a_call_that_is_waiting(closer, device):
    (ex, _silent), batch = pair(device), exact_batch(8, 4, 2, 64, device)
    closed = threading.Event()

    def close():
        ex.close()
        closed.set()
        if closer == "handler that raises":
            raise InterruptedError

    expected = InterruptedError if closer == "handler that raises" else ValueError
    with signalled((lambda: in_background(close)) if closer == "thread" else close), pytest.raises(expected):
        wait_for_peer(ex, batch)
    assert closed.wait(100)
    with pytest.raises(ValueError, match="closed"):
        ex.dispatch(*batch)


def test_close_ends_a_call_that_is_waiting_for_another_host():
    (ex, _silent), batch = pair("cpu", timeout=3, hosts="ab"), exact_batch(8, 4, 2, 64, "cpu")
    with signalled(ex.close), pytest.raises(ValueError, match="closed"):
        ex.dispatch(*batch)


def test_signal_handler_may_look_at_a_waiting_exchange_but_not_call_it(device):
    (ex, peer), batch = pair(device), exact_batch(8, 4, 2, 64, device)
    peers_call = []

    def handler():
        ex.sms = 4
        for call in (lambda: ex.dispatch(*batch), lambda: ex.exclude([])):
            with pytest.raises(ValueError, match="already in a call"):
                call()
        peers_call.append(in_background(lambda: wait_for_peer(peer, batch)))
        ex.check(), ex.stats()
        assert ex.network_bytes == 0

    with signalled(handler):
        got = wait_for_peer(ex, batch)
    peers_call[0].result(20)
    assert got.route.groups.counts.tolist() == [2 * int((batch.ids == expert).sum()) for expert in (0, 1)]


def with_bad_id(device):
    ex, batch = ty.Exchange(None, device=device, **SHAPE), exact_batch(8, 4, 2, 64, device)
    batch.ids[0, 0] = 9
    ex.dispatch(*batch)
    return ex


def test_close_raises_what_nobody_collected_and_still_closes(device):
    with pytest.raises(ty.RoutingError, match="held 9"), with_bad_id(device) as ex:
        pass
    with pytest.raises(ValueError, match="closed"):
        ex.check()
    ex.close()
    with with_bad_id(device) as ex, pytest.raises(ty.RoutingError):
        ex.check()


@pytest.mark.parametrize("how", ["with", "finally", "collected"])
def test_uncollected_error_is_logged_where_raising_would_mask_or_be_lost(how, device, caplog):
    def fail():
        if how == "with":
            with with_bad_id(device):
                raise KeyError
        ex = with_bad_id(device)
        try:
            raise KeyError
        finally:
            if how == "finally":
                ex.close()
            del ex

    with pytest.raises(KeyError):
        fail()
    gc.collect()
    assert "nobody collected: topk_ids on rank 0 held 9" in caplog.text


def test_deep_ep_buffer_raises_what_nobody_collected_and_still_closes(device):
    buffer, handles = deep_ep.Buffer(ty.local_group(1)[0]), []
    for hidden in (512, 1024):
        x, ids, _ = exact_batch(8, 4, 2, hidden, device)
        ids[0, 0] = 9
        handles.append(buffer.low_latency_dispatch(x, ids, 8, 4)[2])
    with pytest.raises(ty.RoutingError, match="held 9"):
        buffer.destroy()
    for handle in handles:
        with pytest.raises(ValueError, match="closed"):
            handle.exchange.check()


@pytest.mark.gpu
def test_close_raises_a_timeout_that_nobody_collected(device):
    ex, _silent = pair(device, timeout=1)
    with own_stream(device):
        ex.dispatch(*exact_batch(8, 4, 2, 64, device))
    with pytest.raises(ty.PeerTimeout, match="gave up on rank 1"):
        ex.close()


def _free_after_each_cycle(group, captured):
    batch, free = exact_batch(8, 4, 2, 4096, "cuda"), []
    # PyTorch makes all its streams at once, and they take 70 MiB.
    torch.cuda.Stream()
    for _ in range(8):
        with ty.Exchange(group, device="cuda", **SHAPE | {"hidden": 4096, "max_tokens": 2048}) as ex:
            assert_same(round_trip(ex, batch, max_tokens=8)[1], echoed(batch))
            if captured:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    round_trip(ex, batch, max_tokens=8)
                graph.replay(), ex.check()
                del graph
        torch.cuda.empty_cache()
        # A window lives until every rank has let go of it, and a graph lets go in the background.
        time.sleep(0.2)
        dist.barrier()
        free.append(torch.cuda.mem_get_info()[0] >> 20)
        dist.barrier()
    return free


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.alone
def test_remaking_an_exchange_loses_no_memory(hosts, captured, device):
    free, _ = on_processes(2, _free_after_each_cycle, captured, hosts=Hosts(hosts))
    # The last communicator, of 18 MiB, may be waiting for the next set-up.
    assert free[0] - max(free[-2:]) < 24, free
