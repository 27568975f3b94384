"""The exchange's tests pass with their ranks on several hosts, over every link."""

import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.hosts import NAMES, Hosts, assert_tests_pass, namespaces
from support.plain import assert_same, echoed, exact_batch, random_batch, round_trip
from support.ranks import on_exchanges, on_processes, on_threads
from support.round_trips import check_round_trip
from support.training import WAYS, Case
from tokenyard.bench.network_model import COMBINE, DISPATCH, STAND_IN_COMBINE, Cluster, tables

TESTS = [
    f"{Path(__file__).parents[1]}/{name}"
    for name in (
        "exchange/spread.py",
        "exchange/test_exchange.py",
        "exchange/test_pending.py",
        "exchange/test_wire_formats.py",
        "exchange/test_bias.py::test_biases_are_added_in_every_kind_of_combine",
        "exchange/test_engine.py::test_dispatch_fills_its_outputs",
        "exchange/test_replicas.py::test_groups_follow_the_order_of_the_placement",
        "exchange/test_replicas.py::test_rebalance_moves_every_bit_of_every_kind_of_weight",
        "exchange/test_replicas.py::test_replicas_sums_are_exact",
        "exchange/test_sequencing.py::test_two_exchanges_may_be_alive_at_once",
        "exchange/test_mistakes.py::test_bad_id_poisons_its_token_and_is_raised_once_by_check",
        "exchange/test_mistakes.py::test_overflow_poisons_the_tokens_that_did_not_fit",
        "exchange/test_check.py::test_each_rank_that_lost_tokens_to_an_overflow_is_told_whose",
        "exchange/test_mistakes.py::test_dropped_slots_count_as_unused",
        "layer/test_gradients.py::test_ranks_without_tokens_or_experts_take_part_in_backward",
        "layer/test_gradients.py::test_rank_with_frozen_inputs_still_serves_its_peers",
        "layer/test_gradients.py::test_gradient_of_each_top_k_weight_arrives_bit_for_bit",
        "layer/test_gradients.py::test_dropped_slots_have_no_gradient",
        "layer/test_gradients.py::test_pending_calls_go_backward_in_step_whatever_order_they_finish_in",
        "layer/test_gradients.py::test_gradients_pass_straight_through_the_wire",
    )
]


@pytest.mark.timeout(600)
def test_cpu_ranks_in_network_namespaces_pass_the_exchanges_tests():
    with namespaces(NAMES) as hosts:
        assert_tests_pass(hosts, "--device=cpu", *TESTS, at_least=110, seconds=590)


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("link", "size"), [("nccl", 4), ("nvshmem", 4), ("nvshmem", 3), ("nvshmem", 2)])
def test_gpu_processes_pass_the_exchanges_tests(link, size, device):
    assert_tests_pass(Hosts(NAMES[:size], link), "--device=cuda", *TESTS, at_least=20, seconds=590)


@pytest.mark.usefixtures("each_link")
@given(
    ranks=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=2, max_size=9),
    experts=st.integers(1, 40),
    top_k=st.integers(1, 64),
    hidden=st.integers(1, 70),
    invariant=st.booleans(),
)
def test_any_ranks_may_be_on_any_hosts(ranks, experts, top_k, hidden, invariant):
    hosts, tokens = zip(*ranks, strict=True)
    batches = [exact_batch(count, experts, top_k, hidden, "cpu") for count in tokens]
    check_round_trip(batches, experts, "cpu", invariant=invariant, hosts=hosts)


@pytest.mark.parametrize("layer", WAYS)
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.usefixtures("each_link")
def test_backward_with_more_ranks_than_slots(layer, invariant):
    case = Case([9, 0, 30, 4, 17, 8, 1], 11, "cpu", top_k=3)
    case.assert_right(case.on_ranks(layer, {2: ("x", "down")}, hosts="abbcbab", invariant=invariant))


@pytest.mark.parametrize("format", [None, "fp8", "logfmt"])
@pytest.mark.usefixtures("each_link")
def test_invariant_bits_do_not_depend_on_the_hosts(format):
    batches = [random_batch(20, 12, 4, 264, "cpu") for _ in range(5)]

    def body(ex):
        got = ex.dispatch(*batches[ex.rank])
        return ex.combine(got.rows, got.route, weights=got.weights, format=format)

    shape = {"num_experts": 12, "top_k": 4, "hidden": 264, "max_tokens": 20, "invariant": True}
    one, *others = (
        torch.cat(on_exchanges(5, "cpu", body, hosts=names, **shape)) for names in ("aaaaa", "abbab", "abcde")
    )
    for out in others:
        assert_same(out, one)


@pytest.mark.parametrize(("hosts", "combine"), [(2, COMBINE), (4, COMBINE), (2, STAND_IN_COMBINE)])
def test_model_of_the_network_predicts_the_bytes_that_are_counted(hosts, combine):
    cluster, tokens = Cluster(hosts, hidden=512), 128
    batches = [random_batch(tokens, 256, 8, 512, "cpu") for _ in range(8 * hosts)]

    def body(ex):
        got = ex.dispatch(*batches[ex.rank], format="fp8")
        dispatched = ex.network_bytes
        ex.combine(got.rows.dequantize(torch.bfloat16), got.route)
        return dispatched, ex.network_bytes - dispatched

    shape = {
        "num_experts": 256,
        "top_k": 8,
        "hidden": 512,
        "max_tokens": tokens,
        "invariant": combine.row_per_slot,
    }
    counted = on_exchanges(8 * hosts, "cpu", body, hosts=[rank // 8 for rank in range(8 * hosts)], **shape)
    expected = [cluster.network_bytes(tokens, call) for call in (DISPATCH, combine)]
    assert torch.tensor(counted).double().mean(0).tolist() == pytest.approx(expected, rel=0.01)


def test_docs_show_the_tables_that_the_model_prints():
    page = (Path(__file__).parents[2] / "docs/reference/links.md").read_text()
    assert all(table in page for table in tables())


@pytest.mark.usefixtures("each_link")
def test_soak_on_three_hosts():
    pools = [[exact_batch(count, 10, 3, 24, "cpu") for count in (0, 1, 31, 33, 64)] for _ in range(5)]

    def body(ex):
        chance = random.Random(ex.rank)
        for _ in range(200):
            batches = chance.choices(pools[ex.rank], k=2)
            pending = [ex.start_dispatch(*batch) for batch in batches]
            got = [call.finish() for call in pending]
            pending = [ex.start_combine(one.rows, one.route, weights=one.weights) for one in got]
            for index in chance.sample(range(2), 2):
                assert_same(pending[index].finish(), echoed(batches[index]))

    on_exchanges(
        5, "cpu", body, hosts="abcab", num_experts=10, top_k=3, hidden=24, max_tokens=64, in_flight=2
    )


SHAPE = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 4, "device": "cpu"}


def _on_a_group_for_gpus(_group):
    batch = exact_batch(4, 4, 2, 8, "cpu")
    group = dist.new_group(backend="cuda:gloo")
    for _ in range(2):
        with ty.Exchange(group, **SHAPE) as ex:
            assert_same(round_trip(ex, batch)[1], echoed(batch))
            assert ex.network_bytes > 0
    return ex.hosts


def test_cpu_ranks_cross_hosts_even_if_their_group_takes_only_gpu_tensors():
    """As a sharded transformers model needs, with NCCL as its only back end."""
    assert on_processes(3, _on_a_group_for_gpus, hosts=Hosts("aba")) == [[0, 1, 0]] * 3


def test_bad_links_and_hosts_are_named(monkeypatch):
    with pytest.raises(ValueError, match="link is 'mpi', but must be"):
        ty.Exchange(None, link="mpi", **SHAPE)
    with pytest.raises(ValueError, match="link is 'nccl' on rank 0 and 'nvshmem' on rank 1"):
        on_threads(
            2, "cpu", lambda member: ty.Exchange(member, link=("nccl", "nvshmem")[member.rank], **SHAPE)
        )
    with pytest.raises(ValueError, match="hosts has 2 names"):
        ty.local_group(3, hosts="ab")
    monkeypatch.setenv("TOKENYARD_LINK", "ucx")
    with pytest.raises(ValueError, match="TOKENYARD_LINK is 'ucx', but must be"):
        ty.Exchange(None, **SHAPE)
