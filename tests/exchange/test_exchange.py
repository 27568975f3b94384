"""Dispatch and combine put every row where it belongs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    Batch,
    assert_dispatched,
    assert_same,
    echoed,
    exact_batch,
    owned,
    round_trip,
    spans,
    value_types,
)
from support.ranks import on_exchanges, on_processes
from support.round_trips import check_round_trip
from tokenyard.models import MODELS


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden"),
    [
        pytest.param([70], 8, 2, 64, id="one rank", marks=pytest.mark.memcheck),
        pytest.param([0, 3, 900, 0], 16, 4, 136, id="ranks without tokens", marks=pytest.mark.memcheck),
        pytest.param([0, 0, 0], 6, 2, 8, id="no tokens at all"),
        pytest.param([33] * 4, 10, 3, 1032, id="10 experts on 4 ranks", marks=pytest.mark.memcheck),
        pytest.param([17] * 5, 2, 2, 16, id="2 experts on 5 ranks"),
        pytest.param(
            [300, 41],
            16384,
            64,
            24,
            id="most experts and slots",
            marks=[pytest.mark.memcheck, pytest.mark.one_host],
        ),
        pytest.param([5, 2, 9], 9, 2, 65536, id="widest rows"),
        pytest.param([50, 7, 1], 12, 5, 1, id="narrowest rows"),
        pytest.param([40, 9], 7, 3, 1031, id="odd width", marks=pytest.mark.memcheck),
        pytest.param([20000, 9000], 64, 8, 8, id="many tokens"),
    ],
)
def test_rows_arrive_in_order_and_come_back_summed(tokens, experts, top_k, hidden, invariant, device):
    batches = [exact_batch(count, experts, top_k, hidden, device) for count in tokens]
    check_round_trip(batches, experts, device, invariant=invariant)


@pytest.mark.one_host
@pytest.mark.parametrize("name", MODELS)
def test_exchange_takes_every_real_model(name, device):
    model = MODELS[name]
    batches = [exact_batch(count, model.experts, model.top_k, model.hidden, device) for count in (40, 1, 23)]
    check_round_trip(batches, model.experts, device)


@pytest.mark.parametrize("invariant", [False, True])
def test_kimi_k3_on_16_ranks(invariant, device):
    batches = [exact_batch(4 * rank, 896, 16, 3584, device) for rank in range(16)]
    check_round_trip(batches, 896, device, invariant=invariant)


@pytest.mark.parametrize("invariant", [False, True])
def test_48_ranks(invariant, device):
    check_round_trip(
        [exact_batch(rank % 5 * 9, 96, 8, 1032, device) for rank in range(48)],
        96,
        device,
        invariant=invariant,
    )


@pytest.mark.one_host
@pytest.mark.parametrize("portable", [False, True], ids=["as it comes", "plain loads"])
def test_every_tail_of_a_copy(portable, device, monkeypatch):
    """Widths on both sides of a lane's, a warp's, a batch's, a piece's and a stage's worth."""
    if portable:
        monkeypatch.setenv("TOKENYARD_PORTABLE", "1")
    for edge in (8, 128, 256, 1024, 4096, 8192, 16384):
        for hidden in (edge - 1, edge, edge + 1, edge + 8, 2 * edge - 8):
            check_round_trip([exact_batch(count, 4, 3, hidden, device) for count in (9, 2)], 4, device)


@given(
    tokens=st.lists(st.integers(0, 90), min_size=1, max_size=6),
    experts=st.integers(1, 40),
    top_k=st.integers(1, 40),
    hidden=st.one_of(st.integers(1, 50), st.integers(1, 300).map(lambda n: 8 * n)),
    align=st.sampled_from([1, 1, 3, 16]),
    sms=st.sampled_from([None, 1, 3]),
    invariant=st.booleans(),
    data=st.data(),
)
def test_any_shape_makes_the_round_trip(tokens, experts, top_k, hidden, align, sms, invariant, data, device):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    dtype = data.draw(st.sampled_from(value_types(device)))
    batches = [exact_batch(count, experts, top_k, hidden, device, dtype) for count in tokens]
    check_round_trip(batches, experts, device, invariant=invariant, align=align, sms=sms)


@pytest.mark.parametrize(("tokens", "stride"), [(9, 40), (600, 900), (9, 5)])
def test_groups_may_start_at_a_fixed_stride(tokens, stride, device):
    batches = [exact_batch(count, 7, 2, 64, device) for count in (tokens, 0, tokens)]

    def body(ex):
        return round_trip(ex, batches[ex.rank], group_stride=stride)

    shape = {"num_experts": 7, "top_k": 2, "hidden": 64, "max_tokens": tokens, "on_overflow": "drop"}
    found = on_exchanges(3, device, body, **shape)
    x, ids, weights = (torch.cat(parts) for parts in zip(*batches, strict=True))
    for rank, (got, _) in enumerate(found):
        slots = [torch.where(ids == expert) for expert in owned(7, rank, 3)]
        assert got.route.groups.starts.tolist() == list(range(0, len(got.rows), stride))
        assert got.route.groups.counts.tolist() == [min(len(rows), stride) for rows, _ in slots]
        assert got.route.rows_needed.item() == sum(max(len(rows), stride) for rows, _ in slots)
        for span, (rows, columns) in zip(spans(got.route.groups), slots, strict=True):
            assert_same(got.rows[span], x[rows[:stride]])
            ids[rows[stride:], columns[stride:]] = -1
    assert_same(torch.cat([out for _, out in found]), echoed(Batch(x, ids, weights)))


def test_every_slot_may_name_one_expert(device):
    batches = [exact_batch(200, 16, 4, 256, device) for _ in range(4)]
    for batch in batches:
        batch.ids.fill_(9)
    dispatched = check_round_trip(batches, 16, device)
    assert [int(got.route.remote_tokens) for got in dispatched] == [0, 0, 600, 0]


def test_unused_slots_give_zeros_and_repeated_ids_count_twice(device):
    ids = torch.tensor([[-1, -1], [4, 4], [-(2**40), 4]], device=device)
    weights = torch.tensor([[torch.nan, torch.inf], [1, 2], [torch.nan, 5]], device=device)
    batch = Batch(torch.ones(3, 8, dtype=torch.bfloat16, device=device), ids, weights)
    outs = on_exchanges(
        2, device, lambda ex: round_trip(ex, batch)[1], num_experts=6, top_k=2, hidden=8, max_tokens=3
    )
    for out in outs:
        assert out.tolist() == [[0] * 8, [3] * 8, [5] * 8]


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["wide rows", "shifted", "transposed"])
def test_inputs_may_be_strided(layout, device):
    def restride(tensor):
        if layout == "transposed":
            return tensor.T.contiguous().T
        shift = 1 if layout == "shifted" else 0
        return torch.nn.functional.pad(tensor, (shift, 8 - shift))[:, shift : shift + tensor.shape[1]]

    batches = [exact_batch(90, 6, 3, 1040, device) for _ in range(2)]
    batches = [
        Batch(restride(x), restride(ids.int()), restride(weights.to(x.dtype))) for x, ids, weights in batches
    ]
    outs = [restride(torch.zeros_like(batch.x)) for batch in batches]
    ys = [restride(got.rows) for got in check_round_trip(batches, 6, device)]

    def body(ex):
        route = ex.dispatch(*batches[ex.rank][:2]).route
        assert ex.combine(ys[ex.rank], route, out=outs[ex.rank]) is outs[ex.rank]
        return outs[ex.rank]

    results = on_exchanges(2, device, body, num_experts=6, top_k=3, hidden=1040, max_tokens=90)
    for out, batch in zip(results, batches, strict=True):
        assert_same(out, echoed(batch, weighted=False))


def test_capacity_is_the_worst_case_until_that_is_large(device):
    batch = exact_batch(10, 4, 2, 1024, device, unused=0)

    def body(ex):
        return [round_trip(ex, batch, **options) for options in ({}, {"max_tokens": 16}, {"capacity": 77})]

    for rank, results in enumerate(
        on_exchanges(2, device, body, num_experts=4, top_k=2, hidden=1024, max_tokens=32768)
    ):
        needed = 2 * int((batch.ids // 2 == rank).sum())
        assert [len(got.rows) for got, _ in results] == [needed, 2 * 16 * 2, 77]
        for got, out in results:
            assert_dispatched(got, [batch, batch], owned(4, rank, 2))
            assert_same(out, echoed(batch))


def test_route_and_results_outlive_later_calls(device):
    first = [exact_batch(30, 8, 3, 64, device) for _ in range(3)]
    other = [exact_batch(50, 8, 3, 64, device) for _ in range(3)]
    renewed = [Batch(-x, ids, 3 - weights) for x, ids, weights in first]

    def body(ex):
        got = ex.dispatch(*first[ex.rank], align=4)
        for _ in range(25):
            round_trip(ex, other[ex.rank])
        x, _, weights = renewed[ex.rank]
        again = ex.dispatch(x, topk_weights=weights, route=got.route)
        assert ex.dispatch(x, route=got.route).weights is None
        return got, again, ex.combine(got.rows, got.route, weights=got.weights)

    for rank, (got, again, out) in enumerate(
        on_exchanges(3, device, body, num_experts=8, top_k=3, hidden=64, max_tokens=50)
    ):
        assert_dispatched(got, first, owned(8, rank, 3), align=4)
        assert_dispatched(again, renewed, owned(8, rank, 3), align=4)
        assert_same(out, echoed(first[rank]))


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_invariant_combine_sums_rounded_rows_in_slot_order(size, device):
    x = torch.randn(96, 264, device=device).bfloat16()
    ids = torch.randint(-1, 24, (96, 6), device=device)
    weights = torch.randn(96, 6, device=device)
    expected = torch.zeros_like(x, dtype=torch.float32)
    for slot in range(6):
        expected += (x.float() * weights[:, slot, None]).bfloat16() * (ids[:, slot, None] >= 0)
    batches = [
        Batch(*parts) for parts in zip(x.chunk(size), ids.chunk(size), weights.chunk(size), strict=True)
    ]
    outs = on_exchanges(
        size,
        device,
        lambda ex: round_trip(ex, batches[ex.rank])[1],
        num_experts=24,
        top_k=6,
        hidden=264,
        max_tokens=96,
        invariant=True,
    )
    assert_same(torch.cat(outs), expected.bfloat16())


@pytest.mark.parametrize("hidden", [8, 3])
def test_own_share_is_rounded_like_one_that_travelled(hidden, device):
    """256 + 1 rounds to 256 in bfloat16, so the total is 256 on both ranks, and not 258 on the first."""
    weights = torch.tensor([[256.0, 1, 1]], device=device)
    batch = Batch(
        torch.ones(1, hidden, device=device).bfloat16(), torch.tensor([[0, 0, 1]], device=device), weights
    )
    outs = on_exchanges(
        2, device, lambda ex: round_trip(ex, batch)[1], num_experts=2, top_k=3, hidden=hidden, max_tokens=1
    )
    assert torch.cat(outs).tolist() == [[256] * hidden] * 2


@pytest.mark.one_host
def test_window_grows_with_neither_experts_nor_ranks_beyond_top_k(device):
    def window(size, experts):
        return on_exchanges(
            size,
            device,
            lambda ex: ex.window_bytes,
            num_experts=experts,
            top_k=4,
            hidden=7168,
            max_tokens=128,
        )[0]

    rows = (1 + 4) * 128 * 7168 * (4 if device == "cpu" else 2)
    # The mailboxes and the pushed weights.
    packets = 4 * 2**20
    assert rows < window(4, 8) <= window(12, 4096) < 1.01 * rows + packets


@pytest.mark.gpu
@pytest.mark.one_host
def test_threads_may_share_the_default_stream(device):
    check_round_trip([exact_batch(60, 8, 2, 128, device) for _ in range(4)], 8, device, own_streams=False)


def _round_trips_in_a_process(group, device):
    with ty.Exchange(
        group, num_experts=10, top_k=3, hidden=520, max_tokens=200, device=device, timeout=30
    ) as ex:
        for _ in range(4):
            batches = [exact_batch(count, 10, 3, 520, device) for count in (200, 0, 1, 77)]
            got, out = round_trip(ex, batches[ex.rank])
            ex.check()
            assert_dispatched(got, batches, owned(10, ex.rank, 4))
            assert_same(out, echoed(batches[ex.rank]))
        return ex.rank, ex.size


@pytest.mark.one_host
def test_ranks_may_be_processes(device):
    assert on_processes(4, _round_trips_in_a_process, device) == [(rank, 4) for rank in range(4)]
