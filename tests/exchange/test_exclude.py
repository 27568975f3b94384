"""The survivors of a failure go on, and the rank that they left behind harms nobody."""

import threading

import pytest
import torch

import tokenyard as ty
from support.plain import Batch, assert_same, echoed, round_trip, scaled, scaled_round_trip, small_batch
from support.ranks import on_threads

SHAPE = {"num_experts": 8, "top_k": 3, "hidden": 64, "max_tokens": 40}


def make(device, size=4, hosts=None, timeout=0.5, **arguments):
    return on_threads(
        size,
        device,
        lambda member: ty.Exchange(member, device=device, timeout=timeout, **SHAPE, **arguments),
        hosts=hosts,
    )


def among(exchanges, ranks, device, body, own_streams=True):
    return on_threads(len(ranks), device, lambda member: body(exchanges[ranks[member.rank]]), own_streams)


def blamed(ex, work):
    with pytest.raises(ty.PeerTimeout) as caught:
        work(), ex.check()
    return caught.value.ranks


def lose_one_by_one(device, own_streams=True, **arguments):
    exchanges, batches = (
        make(device, **arguments),
        [small_batch(tokens, 8, 3, 64, device) for tokens in (40, 7, 33, 1)],
    )
    alive, expected = [0, 1, 2, 3], exchanges[0].placement
    for lost in (0, 2, 3):
        alive.remove(lost)
        expected[lost] = []

        def body(ex, lost=lost):
            assert blamed(ex, lambda: round_trip(ex, batches[ex.rank])) == [lost]
            assert ex.status.item()
            ex.exclude([lost])
            outs = [scaled_round_trip(ex, batches[ex.rank]) for _ in range(20)]
            ex.check()
            assert not ex.status.item()
            assert (ex.placement, ex.excluded) == (expected, sorted({0, 1, 2, 3} - set(alive)))
            return outs

        for rank, outs in zip(alive, among(exchanges, alive, device, body, own_streams), strict=True):
            for out in outs:
                assert_same(out.cpu(), scaled(batches[rank], expected))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"in_flight": 2, "invariant": True}, {"placement": [[0, 1, 2], [3, 4, 0], [5, 1], [6, 7, 1, 3]]}],
    ids=str,
)
def test_lost_experts_slots_go_to_a_replica_or_count_as_unused(arguments, device):
    lose_one_by_one(device, **arguments)


@pytest.mark.gpu
def test_ranks_on_the_default_stream_go_on(device):
    lose_one_by_one(device, own_streams=False)


def test_survivors_find_new_relays():
    lose_one_by_one("cpu", hosts="abab", placement=[[0, 1, 2], [3, 4, 0], [5, 1], [6, 7, 1, 3]])


def test_rank_that_wakes_harms_nobody_and_fails_for_good(device):
    exchanges, batch = make(device, in_flight=2), small_batch(40, 8, 3, 64, device)
    other = Batch(batch.x + 1, *batch[1:])
    stalled = among(exchanges, [0, 1, 2, 3], device, lambda ex: ex.dispatch(*batch))[2]
    going_on = threading.Barrier(4)

    def body(ex):
        if ex.rank == 2:
            going_on.wait(20)
            assert blamed(ex, lambda: ex.combine(stalled.rows, stalled.route)) == [2]
            assert blamed(ex, lambda: ex.dispatch(*other)) == [2]
            assert blamed(ex, lambda: ex.exclude([0, 1, 3])) == [2]
            return []
        # Without having waited for it.
        ex.exclude([2])
        going_on.wait(20)
        outs = [scaled_round_trip(ex, batch) for _ in range(50)]
        ex.check()
        return outs

    for outs in among(exchanges, [0, 1, 2, 3], device, body):
        for out in outs:
            assert_same(out.cpu(), scaled(batch, exchanges[0].placement))


def test_survivors_agree_on_all_that_any_of_them_names(device):
    exchanges, batch = make(device, 5), small_batch(9, 8, 3, 64, device)
    among(exchanges, [0, 2, 4], device, lambda ex: ex.exclude({0: [1], 2: [3], 4: []}[ex.rank]))
    for out in among(exchanges, [0, 2, 4], device, lambda ex: scaled_round_trip(ex, batch)):
        assert_same(out.cpu(), scaled(batch, [[0, 1], [4, 5], [7]]))


def test_rank_that_is_lost_during_exclude_is_named_and_can_be_excluded_too():
    exchanges, batch = make("cpu", timeout=0.2), small_batch(9, 8, 3, 64, "cpu")

    def body(ex):
        ex.exclude(blamed(ex, lambda: ex.exclude([1])))
        return scaled_round_trip(ex, batch)

    for out in among(exchanges, [0, 2], "cpu", body):
        assert_same(out, scaled(batch, [[0, 1], [4, 5]]))


def test_pending_calls_routes_and_backward_passes_are_void(device):
    exchanges, batch = make(device, 2), small_batch(9, 8, 3, 64, device)
    x = batch.x.clone().requires_grad_()

    def before(ex):
        got, out = round_trip(ex, Batch(x, *batch[1:]))
        return got, out, ex.start_dispatch(*batch)

    (got, out, pending), _ = among(exchanges, [0, 1], device, before)
    ex = exchanges[0]
    ex.exclude([1])
    for void in (pending.finish, lambda: ex.combine(got.rows, got.route), lambda: out.backward(batch.x)):
        with pytest.raises(ValueError, match=r"exclude\(\)"):
            void()
    assert_same(scaled_round_trip(ex, batch).cpu(), scaled(batch, [range(4)]))


@pytest.mark.parametrize(
    ("ranks", "error", "message"),
    [
        ([2], ValueError, "each of ranks is 2"),
        ([0], ValueError, "this rank"),
        (1, TypeError, "ranks is 1"),
        ([0.5], TypeError, "0.5"),
    ],
)
def test_bad_ranks_lose_nothing(ranks, error, message):
    exchanges, batch = make("cpu", 2, timeout=20), small_batch(9, 8, 3, 64, "cpu")
    with pytest.raises(error, match=message):
        exchanges[0].exclude(ranks)
    for _, out in among(exchanges, [0, 1], "cpu", lambda ex: round_trip(ex, batch)):
        assert_same(out, echoed(batch))


def capture(exchanges, body):
    graphs = [torch.cuda.CUDAGraph() for _ in exchanges]
    results = []
    for graph, ex in zip(graphs, exchanges, strict=True):
        with torch.cuda.graph(graph):
            results.append(body(ex))
    return graphs, results


@pytest.mark.gpu
@pytest.mark.parametrize("in_flight", [1, 2])
def test_graphs_stay_valid(in_flight, device):
    exchanges = make(
        device, in_flight=in_flight, placement=[[0, 1], [2, 3, 0], [4, 5], [6, 7]] if in_flight > 1 else None
    )
    batch = small_batch(40, 8, 3, 64, device)
    graphs, outs = capture(exchanges, lambda ex: round_trip(ex, batch)[1])
    for alive, lost in (([0, 1, 2, 3], None), ([1, 2, 3], 0), ([1, 3], 2)):

        def recover(ex, lost=lost):
            ex.exclude(blamed(ex, graphs[ex.rank].replay))
            assert lost in ex.excluded

        if lost is not None:
            among(exchanges, alive, device, recover)
            assert all(outs[rank].isnan().all() for rank in alive)
            graphs[lost].replay()
            assert outs[lost].isnan().all()
        held = torch.tensor([expert for own in exchanges[1].placement for expert in own], device=device)
        for _ in range(3):
            torch._foreach_copy_(list(batch), list(small_batch(40, 8, 3, 64, device)))
            among(exchanges, alive, device, lambda ex: (graphs[ex.rank].replay(), ex.check()))
            for rank in alive:
                assert_same(
                    outs[rank], echoed(batch._replace(ids=batch.ids.where(torch.isin(batch.ids, held), -1)))
                )


@pytest.mark.gpu
@pytest.mark.parametrize("in_flight", [1, 2])
def test_graph_along_a_void_route_stops_the_exchange(in_flight, device):
    exchanges, batch = make(device, 2, in_flight=in_flight), small_batch(40, 8, 3, 64, device)
    got, _ = among(exchanges, [0, 1], device, lambda ex: ex.dispatch(*batch))
    (graph,), (out,) = capture(exchanges[:1], lambda ex: ex.combine(got.rows, got.route))
    exchanges[0].exclude([1])
    graph.replay()
    with pytest.raises(ty.MismatchError, match="route from before exclude"):
        exchanges[0].check()
    assert out.isnan().all()
