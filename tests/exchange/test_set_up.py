"""A set-up that fails says why on every rank, and leaves the group as it was."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_exchanges, on_processes, on_threads
from tokenyard._threads import in_background
from tokenyard.group import all_gather

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 64, "max_tokens": 8}


def assert_works(ex, batch, **options):
    out = round_trip(ex, batch, **options)[1]
    ex.check()
    assert_same(out.cpu(), echoed(type(batch)(*(tensor.cpu() for tensor in batch))))


@pytest.mark.parametrize("attempts", [(1, 0, 0), (2, 0, 1), (0, 3, 0)])
def test_missed_set_ups_can_be_repeated(attempts, device):
    members, batch = ty.local_group(3), exact_batch(8, 6, 2, 64, device)
    for member, count in zip(members, attempts, strict=True):
        for _ in range(count):
            with pytest.raises(ty.PeerTimeout):
                ty.Exchange(member, device=device, timeout=0.1, **SHAPE)

    def body(member):
        with ty.Exchange(members[member.rank], device=device, timeout=20, **SHAPE) as ex:
            assert_works(ex, batch)

    on_threads(3, device, body)


def _repeat(group):
    if group.rank() == 0:
        with pytest.raises(ty.PeerTimeout):
            ty.Exchange(group, device="cpu", timeout=0.2, **SHAPE)
    dist.barrier()
    with ty.Exchange(group, device="cpu", timeout=20, **SHAPE) as ex:
        assert_works(ex, exact_batch(8, 6, 2, 64, "cpu"))


def test_process_group_survives_a_missed_set_up():
    on_processes(2, _repeat)


def test_only_the_absent_rank_is_blamed_even_by_itself():
    members = ty.local_group(3)

    def blamed(rank, timeout):
        with pytest.raises(ty.PeerTimeout) as caught:
            ty.Exchange(members[rank], device="cpu", timeout=timeout, **SHAPE)
        return caught.value.ranks

    patient = in_background(lambda: blamed(0, 100))
    while members[0].store_get("tokenyard/1/0/0") is None:
        assert not patient.done()
    assert blamed(1, 0.2) == patient.result(30) == [2]
    assert blamed(2, 0.2) == [2]


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        ({"hidden": "64"}, TypeError, "hidden is '64'"),
        ({"timeout": None}, TypeError, "timeout is None"),
        ({"timeout": -1}, ValueError, "timeout is -1"),
        ({"device": "tpu:x"}, ValueError, "device is 'tpu:x'"),
        ({"on_overflow": "wrap"}, ValueError, "on_overflow is 'wrap'"),
        ({"placement": 7}, TypeError, "placement is 7"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"training": True}, ValueError, "training is False on rank 0 and True on rank 1"),
        ({"counters": False}, ValueError, "counters is True on rank 0 and False on rank 1"),
        ({"allow_mnnvl": False}, ValueError, "allow_mnnvl is True on rank 0 and False on rank 1"),
    ],
    ids=str,
)
def test_one_ranks_argument_raises_on_all(odd, error, message, device):
    batch, usual = exact_batch(8, 6, 2, 64, device), SHAPE | {"device": device, "timeout": 20}

    def body(member):
        with pytest.raises(error, match=message):
            ty.Exchange(member, **usual | (odd if member.rank == 1 else {}))
        with ty.Exchange(member, **usual) as ex:
            assert_works(ex, batch)

    on_threads(3, device, body)


def test_unknown_kind_of_window_is_refused(device, monkeypatch):
    monkeypatch.setenv("TOKENYARD_WINDOWS", "pinned")
    with pytest.raises(
        ValueError, match="TOKENYARD_WINDOWS is 'pinned', but must be 'auto', 'device' or 'host'"
    ):
        ty.Exchange(None, device=device, **SHAPE)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("windows", ["auto", "device", "host"])
def test_windows_are_where_the_ranks_choose(windows, device, monkeypatch):
    monkeypatch.setenv("TOKENYARD_WINDOWS", windows)
    batch, shape = exact_batch(8, 6, 2, 64, device), SHAPE | {"max_tokens": 500_000}

    def body(member):
        return ty.Exchange(member, device=device, timeout=10, **shape)

    exchanges = on_threads(2, device, body)
    on_threads(2, device, lambda member: assert_works(exchanges[member.rank], batch, max_tokens=8))
    assert ("pinned host memory" in exchanges[0].describe_links()) == (windows == "host")
    free, size = torch.cuda.mem_get_info()[0], 2 * exchanges[0].window_bytes
    for ex in exchanges:
        ex.close()
    assert (torch.cuda.mem_get_info()[0] - free) / size == pytest.approx(int(windows != "host"), abs=0.1)


CALLS = {
    "set-up": lambda member, *_: ty.Exchange(member, device="cpu", timeout=20, **SHAPE),
    "all_gather": lambda member, *_: all_gather(member, 20, str),
    "exclude first": lambda _, first, __: first.exclude([]),
    "exclude second": lambda _, __, second: second.exclude([]),
    "rebalance first": lambda _, first, __: first.rebalance(first.placement),
    "rebalance second": lambda _, __, second: second.rebalance(second.placement),
}


@pytest.mark.parametrize(
    "calls",
    [
        ("exclude first", "exclude second"),
        ("rebalance first", "rebalance second"),
        ("rebalance first", "exclude first"),
        ("set-up", "exclude second"),
        ("set-up", "all_gather"),
    ],
    ids=" and ".join,
)
def test_ranks_in_different_collectives_are_told_so(calls, device):
    batch = exact_batch(8, 6, 2, 64, device)

    def body(member):
        both = [ty.Exchange(member, device=device, timeout=20, **SHAPE) for _ in range(2)]
        with pytest.raises(ty.MismatchError, match=f"rank {member.rank} is in .* but rank . is in") as caught:
            CALLS[calls[member.rank == 1]](member, *both)
        assert all(call.split()[0] in str(caught.value) for call in calls)
        assert both[0].recover() == []
        for ex in both:
            assert_works(ex, batch)

    on_threads(3, device, body)


@pytest.mark.parametrize("call", ["set-up", "exclude first", "rebalance first", "rebalance second"])
def test_collective_against_a_dispatch_blames_no_living_rank(call, device):
    batch = exact_batch(8, 6, 2, 64, device)

    def body(member):
        both = [ty.Exchange(member, device=device, timeout=4, **SHAPE) for _ in range(2)]
        with pytest.raises(ty.MismatchError, match=r"rank 0 (was|is) in"):
            assert_works(both[0], batch) if member.rank else CALLS[call](member, *both)
        assert both[0].recover() == []
        assert_works(both[0], batch)

    on_threads(2, device, body)


def test_rank_that_sat_out_some_meetings_joins_the_next():
    batch = exact_batch(8, 6, 2, 64, "cpu")

    def body(member):
        old = ty.Exchange(member, device="cpu", timeout=20, **SHAPE)
        if member.rank != 1:
            old.exclude([1])
            old.rebalance(old.placement)
            assert all_gather(member, 20, lambda: "here", excluded=[1]) == ["here", "", "here"]
        with ty.Exchange(member, device="cpu", timeout=20, **SHAPE) as ex:
            assert_works(ex, batch)

    on_threads(3, "cpu", body)


def first_calls_of_threads(group, device):
    del os.environ["TOKENYARD_HOLD_SMS"]
    batch = exact_batch(8, 6, 2, 64, device)
    # Enough rounds for every one of PyTorch's streams to be new once.
    for _ in range(8):
        outs = on_exchanges(4, device, lambda ex: round_trip(ex, batch)[1], in_flight=2, **SHAPE)
        assert_same(outs, [echoed(batch)] * 4)


def test_threads_of_a_new_process_may_call_as_soon_as_they_are_set_up(device):
    on_processes(1, first_calls_of_threads, device)


@pytest.mark.gpu
def test_late_thread_may_wait_for_the_whole_device(device, monkeypatch):
    monkeypatch.delenv("TOKENYARD_HOLD_SMS")
    batch = exact_batch(8, 6, 2, 64, device)

    def body(ex):
        if ex.rank == 1:
            time.sleep(0.2)
            torch.cuda.synchronize()
        return round_trip(ex, batch)[1]

    assert_same(on_exchanges(2, device, body, timeout=5, **SHAPE), [echoed(batch)] * 2)
