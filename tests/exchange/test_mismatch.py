"""Ranks that make different calls stop at once, and say how the calls differed."""

import threading
import time

import pytest
import torch

import tokenyard as ty
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_threads

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 128, "max_tokens": 8}

# What the odd rank does in place of the others' call, and what both then say.
CASES = {
    "kind": (
        ("combine", {}),
        ("dispatch", {}),
        "made a dispatch.* where rank . made a combine|made a combine.* made a dispatch",
    ),
    "dispatch type": (("dispatch", {}), ("dispatch", {"half": True}), "a dispatch of float16"),
    "dispatch format": (
        ("dispatch", {"format": "fp8"}),
        ("dispatch", {"format": "mxfp8"}),
        "a dispatch of '?mxfp8",
    ),
    "new route": (("dispatch", {}), ("again", {}), "along the route of dispatch 1"),
    "dispatch route": (("again", {}), ("again", {"route": 1}), "along the route of dispatch 2"),
    "combine type": (("combine", {}), ("combine", {"half": True}), "a combine of float16"),
    "combine format": (("combine", {}), ("combine", {"format": "logfmt"}), "bfloat16 as '?logfmt"),
    "combine route": (("combine", {}), ("combine", {"route": 1}), "along the route of dispatch 2"),
}


def differ(case, device, own_streams=True, hosts=None, timeout=20, **arguments):
    batch = exact_batch(8, 6, 2, 128, device)
    rows = torch.ones(48, 128, dtype=torch.bfloat16, device=device)
    halves = batch.x.half(), rows.half()
    *calls, message = CASES[case]
    together = threading.Barrier(3, timeout=20)

    def call(ex, routes, kind, half=False, route=0, format=None):
        x, y = halves if half else (batch.x, rows)
        if kind == "combine":
            return ex.combine(y, routes[route], format=format)
        if kind == "again":
            return ex.dispatch(x, route=routes[route]).rows
        return ex.dispatch(x, batch.ids, format=format).rows

    def body(member):
        with ty.Exchange(member, device=device, timeout=timeout, **SHAPE, **arguments) as ex:
            routes = [ex.dispatch(*batch).route for _ in range(2)]
            # Across hosts, a rank that is still in the call before would get the error there.
            together.wait()
            kind, options = calls[ex.rank == 1]
            start, results = time.monotonic(), []
            with pytest.raises(ty.MismatchError, match=message):
                results.append(call(ex, routes, kind, **options)), ex.check()
            assert time.monotonic() - start < 5
            assert ex.status.item()
            with pytest.raises(ty.MismatchError, match="same calls"):
                ex.dispatch(*batch)
            ex.exclude([])
            out = round_trip(ex, batch)[1]
            ex.check()
            assert not ex.status.item()
            return results, out

    for results, out in on_threads(3, device, body, own_streams, hosts):
        assert all(
            (found.dequantize() if isinstance(found, ty.Quantized) else found).isnan().all()
            for found in results
        )
        assert_same(out, echoed(batch))


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_different_calls_stop_every_rank_and_exclude_starts_them_again(case, in_flight, device):
    differ(case, device, in_flight=in_flight)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["kind", "combine route"])
def test_ranks_on_the_default_stream_notice_too(case, device):
    differ(case, device, own_streams=False)


@pytest.mark.parametrize(
    ("case", "hosts"), [("kind", "aba"), ("dispatch format", "aab"), ("combine route", "abc")]
)
@pytest.mark.usefixtures("each_link")
def test_different_calls_across_hosts(case, hosts):
    """A rank that is waiting on the network hears of it only at its deadline."""
    differ(case, "cpu", hosts=hosts, timeout=1)


@pytest.mark.memcheck
@pytest.mark.parametrize("error", [ty.RoutingError, ty.CapacityError])
def test_status_shows_a_mistake_until_check_has_raised_it(error, device):
    batch = exact_batch(8, 6, 2, 128, device, unused=0)
    wrong = batch._replace(ids=batch.ids + 5) if error is ty.RoutingError else batch
    with ty.Exchange(None, device=device, **SHAPE) as ex:
        round_trip(ex, batch)
        assert ex.status.device == ex.device
        assert not ex.status
        round_trip(ex, wrong, capacity=15 if error is ty.CapacityError else None)
        assert ex.status
        with pytest.raises(error):
            ex.check()
        assert not ex.status


@pytest.mark.gpu
@pytest.mark.one_host
def test_rank_that_is_a_call_ahead_is_told_and_blames_no_peer(device):
    batch = exact_batch(4, SHAPE["num_experts"], SHAPE["top_k"], SHAPE["hidden"], device)

    def differ(ex, formats, cycles):
        torch.cuda._sleep(cycles)
        for format in formats:
            ex.dispatch(*batch, format=format, capacity=64)
        ex.check()

    def body(member):
        with ty.Exchange(member, device=device, timeout=10, **SHAPE) as ex:
            # Loading a kernel can wait for the device.
            differ(ex, (None, "fp8"), 1)
            with pytest.raises(ty.MismatchError):
                differ(ex, ("fp8",) if ex.rank else (None, None), 500_000_000)

    on_threads(2, device, body, own_streams=False)
