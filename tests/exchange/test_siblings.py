"""The exchanges that a rank has made on one group stop together, so a lost peer costs one timeout."""

import pytest
import torch
import torch.distributed as dist

import tokenyard as ty
from support.hosts import Hosts
from support.plain import assert_same, echoed, exact_batch, round_trip
from support.ranks import on_processes, on_threads

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 64, "max_tokens": 8}
LAYERS = 4


def layers_of(group, device, timeout=2):
    """Waiting out the timeout of any but the first takes longer than a test may."""
    return [
        ty.Exchange(group, device=device, timeout=600 if layer else timeout, **SHAPE)
        for layer in range(LAYERS)
    ]


def blamed_by_each(layers, batch):
    blamed = []
    for ex in layers:
        with pytest.raises(ty.PeerTimeout) as caught:
            round_trip(ex, batch), ex.check()
        blamed.append(caught.value.ranks)
    return blamed


def _lose_rank_2(group, device):
    layers = layers_of(group, device)
    elsewhere = ty.Exchange(dist.new_group(), device=device, **SHAPE)
    batch = exact_batch(8, 6, 2, 64, device)
    if group.rank() != 2:
        assert blamed_by_each(layers, batch) == [[2]] * LAYERS
    dist.barrier()
    assert_same(round_trip(elsewhere, batch)[1], echoed(batch))
    for ex in layers:
        ex.close()


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_lost_peer_costs_one_timeout_and_other_groups_go_on(hosts, device):
    on_processes(3, _lose_rank_2, device, hosts=Hosts(hosts))


def test_each_sibling_runs_again_once_it_has_excluded_the_peer(device):
    layers = on_threads(3, device, lambda member: layers_of(member, device))
    batch = exact_batch(8, 4, 2, 64, device)

    def body(member):
        own = layers[member.rank]
        assert blamed_by_each(own[:1], batch) == [[2]]
        outs = []
        for ex in own:
            ex.exclude([2])
            outs += [round_trip(done, batch)[1] for done in (own[0], ex)]
            own[0].check(), ex.check()
        return outs

    for outs in on_threads(2, device, body):
        for out in outs:
            assert_same(out, echoed(batch))


def test_peer_that_waits_in_another_sibling_blames_only_the_lost_rank():
    layers = on_threads(3, "cpu", lambda member: layers_of(member, "cpu"))
    batch = exact_batch(8, 6, 2, 64, "cpu")
    _ahead = layers[1][0].start_dispatch(*batch)
    blamed = on_threads(2, "cpu", lambda member: blamed_by_each([layers[member.rank][member.rank]], batch))
    assert blamed == [[[2]], [[2]]]


def test_exchange_made_after_a_failure_runs(device):
    members, batch = ty.local_group(2), exact_batch(8, 6, 2, 64, device)
    old = on_threads(2, device, lambda member: layers_of(members[member.rank], device))
    assert on_threads(1, device, lambda _: blamed_by_each(old[0], batch)) == [[[1]] * LAYERS]

    def body(member):
        with ty.Exchange(members[member.rank], device=device, **SHAPE) as ex:
            with pytest.raises(ty.PeerTimeout):
                old[0][member.rank].check()
            return round_trip(ex, batch)[1]

    for out in on_threads(2, device, body):
        assert_same(out, echoed(batch))


def _lose_rank_2_in_one_step(group, captured):
    layers, batch = layers_of(group, "cuda"), exact_batch(8, 6, 2, 64, "cuda")
    on_cpu = ty.Exchange(group, device="cpu", timeout=600, **SHAPE)

    def step():
        return [round_trip(ex, batch)[1] for ex in layers]

    outs = step()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = step()
    torch.cuda.synchronize()
    dist.barrier()
    if group.rank() != 2:
        outs = graph.replay() or outs if captured else step()
        # No call of tokenyard's, which could pass the news on.
        torch.cuda.synchronize()
        assert all(out.isnan().all() for out in outs)
        assert blamed_by_each(layers[::-1], batch) == [[2]] * LAYERS
        assert blamed_by_each([on_cpu], exact_batch(8, 6, 2, 64, "cpu")) == [[2]]
    dist.barrier()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hosts", "link", "captured"),
    [("aaa", "nccl", False), ("aaa", "nccl", True), ("aba", "nccl", True), ("aba", "nvshmem", True)],
)
def test_calls_that_are_already_queued_on_siblings_stop_too(hosts, link, captured, device):
    on_processes(3, _lose_rank_2_in_one_step, captured, hosts=Hosts(hosts, link))
