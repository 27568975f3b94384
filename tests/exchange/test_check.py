"""Every rank that got NaN, or a GEMM that was cut short, can learn why."""

import contextlib

import deep_ep
import pytest
import torch

import tokenyard as ty
from support.plain import Batch, assert_same, echoed, exact_batch, random_batch, random_weight, round_trip
from support.ranks import on_exchanges, on_threads

pytestmark = pytest.mark.usefixtures("no_earlier_errors")


@contextlib.contextmanager
def found(error, message, device):
    """The CPU raises in the call. A GPU leaves it to check(), which raises it once."""
    with pytest.raises(error, match=message) if device == "cpu" else contextlib.nullcontext():
        yield
    if device == "cuda":
        with pytest.raises(error, match=message):
            ty.check()
    ty.check()


@pytest.mark.parametrize("tokens", [4, 40])
@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize("bad", [3, 2**32 + 1])
def test_bad_id_without_an_exchange_is_an_error(tokens, followed, bad, device):
    gate_up, down = random_weight(3, 16, 8, device).requires_grad_(followed), random_weight(3, 8, 8, device)
    batch = random_batch(tokens, 3, 2, 8, device)
    batch.ids[2, 0] = bad
    with found(ty.RoutingError, f"held {bad} .* 3 experts", device):
        out = ty.moe(*batch, gate_up, down)
    if device == "cuda":
        assert out.isnan().any(1).nonzero().tolist() == [[2]]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 40])
def test_bad_id_in_a_replay_reaches_check(tokens, device):
    gate_up, down = random_weight(3, 16, 8, device), random_weight(3, 8, 8, device)
    batch, graph = random_batch(tokens, 3, 2, 8, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ty.moe(*batch, gate_up, down)
        with pytest.raises(ValueError, match="cannot capture"):
            ty.check()
    graph.replay()
    ty.check()
    batch.ids[1, 1] = 7
    with found(ty.RoutingError, "held 7", device):
        graph.replay()


def groups_of(starts, counts, device):
    return ty.Groups(*torch.tensor([starts, counts], dtype=torch.int32, device=device))


@pytest.mark.portable_too
@pytest.mark.parametrize(("start", "count"), [(10, 7), (-1, 3), (16, 1)])
def test_group_outside_the_rows_is_an_error(start, count, device):
    rows, w = torch.randn(16, 64, device=device).bfloat16(), random_weight(2, 64, 64, device)
    for call in (
        lambda groups: ty.grouped_gemm(rows, w, groups),
        lambda groups: ty.experts(rows, w, w, groups, activation="relu"),
        lambda groups: ty.grouped_gemm_wgrad(rows, rows, groups),
    ):
        call(groups_of([0, start], [16, 0], device))
        ty.check()
        with found(ValueError, "within the 16 rows|outside the rows", device):
            call(groups_of([4, start], [2, count], device))


@pytest.mark.portable_too
def test_groups_that_overlap_are_right_or_an_error(device):
    rows = torch.randint(-2, 3, (300, 64), device=device).bfloat16()
    groups = groups_of([200, 50, 0], [100, 0, 201], device)
    expected = torch.stack([part.float().T @ part.float() for part in (rows[200:], rows[:0], rows[:201])])
    assert_same(ty.grouped_gemm_wgrad(rows, rows, groups, out=torch.empty_like(expected)), expected)
    with found(ValueError, "rows of its own", device):
        ty.grouped_gemm_wgrad(rows, rows, groups, format="fp8")
    ty.grouped_gemm_wgrad(rows, rows, groups_of([200, 50, 0], [100, 0, 200], device), format="fp8")
    ty.check()
    if device == "cpu":
        with pytest.raises(ValueError, match="groups 2 and 0 both have row 200"):
            ty.grouped_gemm(rows, random_weight(3, 8, 64, device), groups)


def outcome(ex):
    """The status, and what check() raises."""
    if ex.device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    status = ex.status.item()
    try:
        ex.check()
    except ty.CapacityError as error:
        assert ex.status.item() == 0
        return status, str(error), error.rows_needed
    return status, None, None


COMBINES = ("whole", "invariant", "halves", "fp8")


@pytest.mark.parametrize("way", COMBINES)
def test_each_rank_that_lost_tokens_to_an_overflow_is_told_whose(way, device):
    check_overflow(way, device)


@pytest.mark.parametrize("hosts", ["aabb", "abab"])
@pytest.mark.parametrize("way", COMBINES)
@pytest.mark.usefixtures("each_link")
def test_so_is_a_rank_on_another_host(hosts, way):
    check_overflow(way, "cpu", hosts)


def check_overflow(way, device, hosts=None):
    batch = exact_batch(8, 4, 1, 128, device)
    batch = Batch(batch.x.sign(), torch.ones_like(batch.ids), torch.ones_like(batch.weights))
    idle = batch._replace(ids=batch.ids - 2)

    def trip(ex, capacity):
        got = ex.dispatch(*(idle if ex.rank == 1 else batch), capacity=capacity)
        if way == "halves":
            return ex.start_combine(got.rows, got.route).finish()
        return ex.combine(got.rows, got.route, format="fp8" if way == "fp8" else None)

    def body(ex):
        # Rank 1 has room for the tokens of rank 0, and for some of those of rank 2.
        first = trip(ex, 11), outcome(ex)
        return first, *((trip(ex, 24), outcome(ex)) for _ in range(2))

    options = {"invariant": way == "invariant", "in_flight": 2 if way == "halves" else 1, "hosts": hosts}
    results = on_exchanges(4, device, body, num_experts=4, top_k=1, hidden=128, max_tokens=8, **options)
    for rank, ((out, (status, message, needed)), *later) in enumerate(results):
        assert out.isnan().any(1).sum() == (0, 0, 5, 8)[rank]
        assert (status, needed) == ((0, None) if rank == 0 else (1, 24))
        assert rank == 0 or "on rank 1" in message
        for out, told in later:
            assert_same(out, echoed(idle if rank == 1 else batch))
            assert told == (0, None, None)


def test_rank_whose_peer_passed_only_its_own_count_as_max_tokens_is_told(device):
    batches = [exact_batch(tokens, 4, 2, 16, device, unused=0) for tokens in (1, 64)]

    def body(ex):
        batch = batches[ex.rank]
        return round_trip(ex, batch, max_tokens=len(batch.x))[1], outcome(ex)

    out, (status, message, _) = on_exchanges(
        2, device, body, num_experts=4, top_k=2, hidden=16, max_tokens=64
    )[1]
    assert out.isnan().any()
    assert status == 1
    assert "on rank 0" in message
    assert "max_tokens" in message


def test_bad_id_in_a_stand_in_reaches_check_on_its_own_rank(device):
    batches = [random_batch(4, 4, 2, 128, device) for _ in range(2)]
    batches[1].ids[2, 0] = 9

    def body(member):
        x, ids, weights = batches[member.rank]
        buffer = deep_ep.Buffer(member, low_latency_mode=True)
        rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, 4, 4, use_fp8=False)
        out = buffer.low_latency_combine(rows, ids, weights, handle)[0]
        with pytest.raises(ty.RoutingError, match="held 9") if member.rank else contextlib.nullcontext():
            ty.check()
        ty.check()
        buffer.destroy()
        ty.check()
        return out

    outs = on_threads(2, device, body, own_streams=False)
    assert [out.isnan().any(1).nonzero().tolist() for out in outs] == [[], [[2]]]
