"""Planning a placement from the experts' loads."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.ranks import on_exchanges


def rank_loads(loads, placement):
    copies = Counter(itertools.chain(*placement))
    return [sum(float(loads[expert]) / copies[expert] for expert in experts) for experts in placement]


def imbalance(loads, placement):
    totals = rank_loads(loads, placement)
    return max(totals) * len(totals) / sum(totals)


def zipf(experts):
    return 1 / (1 + torch.randperm(experts, dtype=torch.float64))


@pytest.mark.parametrize("hosts", [None, "aaaabbbb", "abcdabcd", "aaaaabbc"])
def test_zipf_loads_come_within_5_percent_of_the_mean(hosts):
    loads = zipf(256)
    assert imbalance(loads, ty.balance(loads, 8, hosts=hosts)) > 1.3  # One expert outweighs a rank's share.
    assert imbalance(loads, ty.balance(loads, 8, spare=2, hosts=hosts)) <= 1.05


def test_plan_evens_out_the_rows_that_arrive():
    """The recipe in docs/guides/balance.md, with a plan made from one batch and applied to the next."""
    popularity = zipf(256)
    earlier, ids = torch.multinomial(popularity, 2 * 8 * 2048 * 4, replacement=True).view(2, 8, 2048, 4)
    placement = ty.balance(earlier.flatten().bincount(minlength=256), 8, spare=2)

    expert_at = torch.tensor([expert for experts in placement for expert in experts])
    places, copies = expert_at.argsort(stable=True), expert_at.bincount()
    first = copies.cumsum(0) - copies

    def body(ex):
        topk_ids = ids[ex.rank]
        turn = torch.arange(len(topk_ids))[:, None] + ex.rank
        place_ids = torch.where(topk_ids < 0, -1, places[first[topk_ids] + turn % copies[topk_ids]])
        assert torch.equal(expert_at[place_ids], topk_ids)
        assert expert_at[ex.local_experts].tolist() == placement[ex.rank]
        return int(ex.dispatch(torch.zeros(2048, 1), place_ids).route.groups.counts.sum())

    rows = on_exchanges(8, "cpu", body, num_experts=len(expert_at), top_k=4, hidden=1, max_tokens=2048)
    assert sum(rows) == ids.numel()
    assert max(rows) <= 1.05 * sum(rows) / 8


@settings(max_examples=300)
@given(
    st.lists(st.one_of(st.integers(0, 5), st.floats(0, 1e308)), min_size=1, max_size=24),
    st.lists(st.integers(0, 3), min_size=1, max_size=9),
    st.data(),
)
def test_every_place_is_filled_and_every_expert_placed(loads, hosts, data):
    experts, ranks = len(loads), len(hosts)
    spare = data.draw(st.integers(0, experts - math.ceil(experts / ranks)))
    placement = ty.balance(loads, ranks, spare=spare, hosts=hosts)
    assert [len(held) for held in placement] == [
        len(usual) + spare for usual in np.array_split(range(experts), ranks)
    ]
    assert all(held == sorted(set(held)) for held in placement)
    assert set(itertools.chain(*placement)) == set(range(experts))
    assert placement == ty.balance(np.array(loads, float), ranks, spare=spare, hosts=torch.tensor(hosts))


@given(st.lists(st.integers(1, 100), min_size=8, max_size=8))
def test_plan_is_near_the_best_there_is(loads):
    best = min(max(sum(half), sum(loads) - sum(half)) for half in itertools.combinations(loads, 4))
    assert max(rank_loads(loads, ty.balance(loads, 2))) <= 1.05 * best


@pytest.mark.parametrize("hosts", ["aaaabbbb", "abababab", "aabbccdd", "aaaaabbb"])
def test_replicas_are_on_as_many_hosts_as_they_can_be(hosts):
    placement = ty.balance(zipf(64), 8, spare=2, hosts=hosts)
    for expert in range(64):
        holders = [host for host, held in zip(hosts, placement, strict=True) if expert in held]
        assert len(set(holders)) == min(len(holders), len(set(hosts)))


@pytest.mark.parametrize(("experts", "ranks", "spare"), [(16384, 2, 0), (8192, 1024, 8), (16, 1024, 15)])
def test_largest_plans_are_even(experts, ranks, spare):
    loads = zipf(experts)
    assert imbalance(loads, ty.balance(loads, ranks, spare=spare, hosts=np.arange(ranks) // 8)) <= 1.05


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loads": []}, ValueError, "the number of loads is 0"),
        ({"loads": [1] * 16385}, ValueError, "loads is 16385, but the limit is 16384"),
        ({"loads": [1, -1]}, ValueError, r"loads\[1\] is -1"),
        ({"loads": [math.nan, 1]}, ValueError, r"loads\[0\] is nan"),
        ({"loads": [1, math.inf]}, ValueError, r"loads\[1\] is inf"),
        ({"loads": [[1, 2]]}, ValueError, r"loads has shape \[1, 2\]"),
        ({"loads": "many"}, TypeError, "loads must have a number"),
        ({"ranks": 0}, ValueError, "ranks is 0"),
        ({"ranks": 2.0}, TypeError, "ranks is 2.0"),
        ({"spare": -1}, ValueError, "spare is -1"),
        ({"spare": 3}, ValueError, "only once, is 3, but the limit is 2"),
        ({"loads": [1] * 16384, "spare": 1}, ValueError, "ranks × spare is 16386"),
        ({"hosts": "abc"}, ValueError, "hosts has 3 entries"),
        ({"hosts": []}, ValueError, "hosts is empty"),
        ({"hosts": 2}, TypeError, "hosts is 2"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        ty.balance(**{"loads": [1, 2, 3, 4], "ranks": 2, **change})
