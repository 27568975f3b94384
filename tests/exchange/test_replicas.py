"""Any placement works, replicas share their expert's tokens, and weights follow a new placement."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    assert_dispatched,
    assert_rows_close,
    assert_same,
    assert_same_quantized,
    exact_batch,
    random_batch,
    random_weight,
    scaled,
    scaled_round_trip,
    small_batch,
)
from support.ranks import on_exchanges, on_threads
from tokenyard import _reference
from tokenyard._rebalance.transfers import Mover

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 64, "max_tokens": 16}
SIZES = st.integers(2, 4)
SWIGLU = ty.Activation("swiglu")
REPLICATED = [[0, 1, 2], [3, 0], [4, 5, 0, 3], []]


@st.composite
def placements(draw, experts=9, ranks=4):
    holders = [draw(st.sets(st.integers(0, ranks - 1), min_size=1)) for _ in range(experts)]
    return [draw(st.permutations([e for e in range(experts) if rank in holders[e]])) for rank in range(ranks)]


@given(
    placement=placements(),
    tokens=st.lists(st.integers(0, 600), min_size=4, max_size=4),
    invariant=st.booleans(),
)
def test_any_placement_gives_exact_results(placement, tokens, invariant, device):
    batches = [small_batch(count, 9, 3, 24, device) for count in tokens]
    shape = {"num_experts": 9, "top_k": 3, "hidden": 24, "max_tokens": max(tokens), "invariant": invariant}

    def body(ex):
        assert (ex.local_experts, ex.placement) == (placement[ex.rank], placement)
        return scaled_round_trip(ex, batches[ex.rank], align=4)

    for batch, out in zip(batches, on_exchanges(4, device, body, placement=placement, **shape), strict=True):
        assert_same(out.cpu(), scaled(batch, placement))


@pytest.mark.memcheck
@pytest.mark.portable_too
def test_groups_follow_the_order_of_the_placement(device):
    placement, batches = [[5, 0], [], [2], [4, 1, 3]], [exact_batch(16, 6, 2, 64, device) for _ in range(4)]
    found = on_exchanges(
        4, device, lambda ex: ex.dispatch(*batches[ex.rank], align=8), placement=placement, **SHAPE
    )
    for got, own in zip(found, placement, strict=True):
        assert_dispatched(got, batches, own, 8)


@pytest.mark.parametrize("every", [1, 2, 3, 6])
def test_replicas_share_tokens_evenly_and_alike_each_time(every, device):
    x, ids, _ = exact_batch(1200, 1, 1, 8, device, unused=0)
    ids[torch.arange(1200) % every != 0] = -1

    def body(ex):
        return [ex.dispatch(x, ids) for _ in range(2)]

    shape = {"num_experts": 1, "top_k": 1, "hidden": 8, "max_tokens": 1200}
    for first, second in on_exchanges(4, device, body, placement=[[0], [], [0], [0]], **shape):
        for count in first.route.groups.counts.tolist():
            assert count == pytest.approx(1600 / every, abs=12)
            assert_same(first.rows[:count], second.rows[:count])


def test_balanced_zipf_routing_loads_the_ranks_evenly(device):
    chances = 1 / (torch.randperm(256) + 1)
    ids = torch.multinomial(chances, 8 * 4096 * 8, replacement=True).view(8, 4096, 8).to(device)
    x = torch.zeros(4096, 8, dtype=torch.bfloat16, device=device)
    shape = {"num_experts": 256, "top_k": 8, "hidden": 8, "max_tokens": 4096}

    def loads(placement):
        def body(ex):
            ex.dispatch(x, ids[ex.rank])
            return ex.stats().rows

        return torch.tensor(on_exchanges(8, device, body, placement=placement, **shape), dtype=torch.float64)

    before = loads(None)
    after = loads(ty.balance(before.sum(0), 8, spare=2))
    assert_same(after.sum(0), before.sum(0))
    assert after.sum(1).max() <= 1.05 * after.sum(1).mean() < before.sum(1).max() / 1.2


def test_id_past_the_last_expert_is_caught_though_there_are_more_physical_experts(device):
    batch = exact_batch(4, 6, 2, 64, device)
    batch.ids[2, 1] = 6

    def body(ex):
        out = scaled_round_trip(ex, batch)
        with pytest.raises(ty.RoutingError, match="held 6, but ids must be below num_experts=6"):
            ex.check()
        return out

    for out in on_exchanges(4, device, body, placement=REPLICATED, **SHAPE):
        assert out.isnan().all(1).tolist() == [False, False, True, False]


def test_one_call_sums_the_replicas_gradients(device):
    batches = [random_batch(16, 6, 2, 64, device) for _ in range(4)]
    whole = [random_weight(6, 48, 64, device), random_weight(6, 64, 24, device)]
    shares = [[weight[own].requires_grad_() for weight in whole] for own in REPLICATED]

    def body(ex):
        batch, own = batches[ex.rank], shares[ex.rank]
        ty.moe(*batch, *own, exchange=ex).backward(batch.x)
        ex.sum_replicas([weight.grad for weight in own])
        return [weight.grad for weight in own]

    found = on_exchanges(4, device, body, own_streams=False, placement=REPLICATED, training=True, **SHAPE)
    exact = [weight.double().requires_grad_() for weight in whole]
    for x, ids, weights in batches:
        _reference.moe(x.double(), ids, weights.double(), *exact, activation=SWIGLU).backward(x.double())
    for index, weight in enumerate(exact):
        for own, gradients in zip(REPLICATED[:3], found, strict=False):
            assert_rows_close(gradients[index].flatten(1), weight.grad[own].flatten(1))
        assert_same(found[0][index][0], found[1][index][1])
        assert_same(found[0][index][0], found[2][index][2])


@given(placement=SIZES.flatmap(lambda size: placements(ranks=size)), max_tokens=st.integers(1, 40))
def test_replicas_sums_are_exact(placement, max_tokens, device):
    gradients = [torch.randint(-999, 999, (len(own), 7, 5), device=device).float().mT for own in placement]
    expected = torch.zeros(9, 5, 7, device=device)
    for own, part in zip(placement, gradients, strict=True):
        expected[own] += part
    shape = {"num_experts": 9, "top_k": 2, "hidden": 3, "max_tokens": max_tokens, "placement": placement}

    def body(ex):
        ex.sum_replicas(gradients[ex.rank])
        return gradients[ex.rank]

    for own, found in zip(
        placement, on_exchanges(len(placement), device, body, own_streams=False, **shape), strict=True
    ):
        assert_same(found, expected[own])


@settings(max_examples=6)
@given(
    steps=SIZES.flatmap(lambda size: st.lists(placements(ranks=size), min_size=2, max_size=3)),
    max_tokens=st.integers(20, 60),
)
def test_rebalance_moves_every_bit_of_every_kind_of_weight(steps, max_tokens, device):
    bits = torch.randint(-(2**15), 2**15, (9, 11, 13), dtype=torch.int16, device=device)
    quantized = ty.quantize(random_weight(9, 3, 32, device), "nvfp4")
    bias, batch = torch.randn(9, device=device), small_batch(20, 9, 3, 24, device)
    shape = {"num_experts": 9, "top_k": 3, "hidden": 24, "max_tokens": max_tokens}
    # The last keeps each rank's number of experts.
    steps = [*steps, [[(expert + 1) % 9 for expert in own] for own in steps[-1]]]

    def share(own):
        return {"pair": (bits.view(torch.bfloat16)[own].mT, quantized[own]), "bias": bias[own], "none": None}

    def body(ex):
        weights = share(steps[0][ex.rank])
        for last, placement in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            own, before = placement[ex.rank], weights["bias"]
            weights = ex.rebalance(placement, weights)
            assert ex.local_experts == own
            assert (weights["bias"] is before) == (len(own) == len(last[ex.rank]))
            assert_same(weights["pair"][0].mT.view(torch.int16), bits[own])
            assert weights["pair"][0].mT.is_contiguous()
            assert_same_quantized(weights["pair"][1], quantized[own])
            assert_same(weights["bias"], bias[own])
            assert_same(scaled_round_trip(ex, batch).cpu(), scaled(batch, placement))

    on_exchanges(len(steps[0]), device, body, own_streams=False, placement=steps[0], **shape)


@pytest.mark.gpu
@pytest.mark.one_host
def test_graphs_follow_a_rebalance(device):
    batch = random_batch(16, 6, 2, 64, device)
    whole = [random_weight(6, 48, 64, device), random_weight(6, 64, 24, device)]
    exchanges = on_threads(2, device, lambda member: ty.Exchange(member, device=device, timeout=5, **SHAPE))
    shares = [[weight[ex.local_experts] for weight in whole] for ex in exchanges]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in exchanges], []
    for graph, ex, own in zip(graphs, exchanges, shares, strict=True):
        with torch.cuda.graph(graph):
            outs.append(ty.moe(*batch, *own, exchange=ex))
    for placement in ([[5, 1, 3], [0, 4, 2]], [[0, 1, 2], [3, 4, 5]]):
        on_threads(
            2,
            device,
            lambda member, to=placement: exchanges[member.rank].rebalance(to, shares[member.rank]),
            False,
        )
        torch._foreach_copy_(list(batch), list(random_batch(16, 6, 2, 64, device)))
        on_threads(2, device, lambda member: (graphs[member.rank].replay(), exchanges[member.rank].check()))
        for out in outs:
            assert_rows_close(out, _reference.moe(*batch, *whole, activation=SWIGLU))


@pytest.mark.one_host
@pytest.mark.parametrize(
    ("placement", "error", "message"),
    [
        ([[0, 1, 2, 3, 4, 5]], ValueError, "placement has 1 lists of experts"),
        ([[0, 1, 2], [3, 4]], ValueError, "leaves out expert 5"),
        ([[0, 1, 2], [3, 4, 5, 6]], ValueError, r"placement\[1\] is 6"),
        ([[0, 1, 2, -1], [3, 4, 5]], ValueError, r"placement\[0\] is -1"),
        ([[0, 1, 2, 0], [3, 4, 5]], ValueError, "expert 0 twice"),
        ([[0] * 9000, []], ValueError, "longest list in placement is 18000"),
        ([[0, 1, 2], 3], TypeError, r"placement\[1\] is 3"),
        ([[0, 1, 2], [3, 4, 5.0]], TypeError, "5.0"),
        (7, TypeError, "placement is 7"),
        ("by rank", ValueError, "placement is #.* on rank 0 and #.* on rank 1"),
    ],
)
def test_bad_placement_is_refused_and_loses_nothing(placement, error, message):
    batch = small_batch(4, 6, 2, 64, "cpu")

    def body(member):
        given = [[0, 1, 2], [3, 4, 5]][:: 1 - 2 * member.rank] if placement == "by rank" else placement
        with pytest.raises(error, match=message):
            ty.Exchange(member, device="cpu", placement=given, **SHAPE)
        with ty.Exchange(member, device="cpu", **SHAPE) as ex:
            weights = torch.tensor(ex.local_experts)
            with pytest.raises(error, match=message):
                ex.rebalance(given, weights)
            assert weights.tolist() == ex.local_experts
            assert_same(scaled_round_trip(ex, batch), scaled(batch, ex.placement))

    on_threads(2, "cpu", body)


@pytest.mark.one_host
def test_bad_weights_and_moments_are_refused():
    batch, swapped = small_batch(4, 6, 2, 64, "cpu"), [[3, 4, 5], [0, 1, 2]]

    def body(ex):
        for weights, error, message in (
            (torch.zeros(4, 2), ValueError, "this rank's 3 experts"),
            (torch.zeros(2).expand(3, 2), ValueError, "expanded"),
            (["w"], TypeError, "has a str"),
            (torch.zeros(3, 2 + ex.rank), ValueError, "bytes_per_expert is 8 on rank 0 and 12"),
        ):
            with pytest.raises(error, match=message):
                ex.rebalance(swapped, weights)
        with pytest.raises(TypeError, match="floating-point"):
            ex.sum_replicas(torch.zeros(3, dtype=torch.int32))
        pending = ex.start_dispatch(*batch)
        with pytest.raises(ValueError, match="pending"):
            ex.rebalance(swapped)
        got = pending.finish()
        ex.rebalance(swapped)
        with pytest.raises(ValueError, match=r"rebalance\(\)"):
            ex.combine(got.rows, got.route)

    on_exchanges(2, "cpu", body, **SHAPE)


@pytest.mark.one_host
def test_survivors_rebalance_and_keep_their_weights_if_a_peer_is_lost_in_it(monkeypatch):
    batch, all_to_all, excluded = small_batch(4, 6, 2, 64, "cpu"), Mover.all_to_all, threading.Event()

    def stalling(mover, *arguments):
        assert mover._rank != 1 or excluded.wait(20)
        return all_to_all(mover, *arguments)

    monkeypatch.setattr(Mover, "all_to_all", stalling)

    def body(member):
        with ty.Exchange(member, device="cpu", timeout=0.5, **SHAPE) as ex:
            weights = torch.tensor(ex.local_experts)
            with pytest.raises(ty.PeerTimeout) as caught:
                ex.rebalance([[2, 3], [4, 5], [0, 1]], weights)
            assert weights.tolist() == ex.local_experts
            assert caught.value.ranks == [1]
            if ex.rank == 1:
                return
            ex.exclude([1])
            excluded.set()
            with pytest.raises(ValueError, match="expert 2, whose weights were lost"):
                ex.rebalance([[0, 1, 2], [], [3, 4, 5]], weights)
            with pytest.raises(ValueError, match="that rank is excluded"):
                ex.rebalance([[0], [1], [4, 5]], weights)
            assert ex.rebalance([[5, 0, 1], [], [4, 0]], weights).tolist() == ex.local_experts
            ex.rebalance([[0, 1, 2], [], [3, 4, 5]])
            assert_same(scaled_round_trip(ex, batch), scaled(batch, [range(6)]))

    on_threads(3, "cpu", body)
