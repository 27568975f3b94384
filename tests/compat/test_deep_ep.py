"""The stand-in for DeepEP: `Buffer`'s normal calls."""

import itertools

import deep_ep
import pytest
import torch

import tokenyard as ty
from support.deep_ep_layers import (
    HIDDEN,
    LOCAL,
    TOKENS,
    TOP_K,
    World,
    check_layer,
    check_replays,
    closing,
    dispatch,
    on_ranks,
    same,
)
from support.ranks import on_processes, on_threads


def check_layer_without_rank_1(buffer, world, worst):
    """`is_token_in_rank` keeps tokens from a rank that their ids name."""
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(world.own.ids, world.experts)
    per_rank[1] = per_expert[LOCAL : 2 * LOCAL] = in_rank[:, 1] = 0
    rows, ids, weights, _, handle, _ = buffer.dispatch(
        world.own.x,
        num_tokens_per_rank=per_rank,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=world.own.ids,
        topk_weights=world.own.weights,
        num_worst_tokens=worst,
    )
    assert len(rows) == (worst or (0 if world.rank == 1 else len(world.local_ids)))
    same(buffer.combine(world.experts_by_rank(rows, ids, weights), handle)[0], world.layer(lost=[1]))


def check_layer_with_a_broadcast(buffer, world):
    """`is_token_in_rank` sends rank 0's tokens to every rank, whatever their ids name."""
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(world.own.ids, world.experts)
    in_rank |= world.rank == 0
    rows, ids, weights, counts, handle, _ = buffer.dispatch(
        world.own.x,
        num_tokens_per_rank=in_rank.sum(0).int(),
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=world.own.ids,
        topk_weights=world.own.weights,
    )
    here, received = world.all.ids // LOCAL == world.rank, world.received | (world.sources == 0)
    assert counts == world.counts
    assert ids.is_contiguous()
    same(rows, world.all.x[received])
    same(ids, (world.all.ids % LOCAL).where(here, -1)[received])
    same(weights, (world.all.weights * here)[received])
    same(buffer.dispatch(-world.own.x, handle)[0], -world.all.x[received])
    out, summed, _ = buffer.combine(rows, handle, weights)
    same(out, world.mine.x * in_rank.sum(1, keepdim=True).cpu())
    same(summed, world.mine.weights * (world.mine.ids >= 0))


def layers(group, device):
    world, buffer = World(group, device), deep_ep.Buffer(group)
    with closing(buffer):
        per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(world.own.ids, world.experts)
        assert per_host is None
        same(in_rank, world.in_rank)
        same(per_rank, world.in_rank.sum(0).int())
        same(per_expert, world.mine.ids[world.mine.ids >= 0].bincount(minlength=world.experts).int())
        for asynchronous, worst in itertools.product((False, True), (0, sum(TOKENS))):
            check_layer(buffer, world, asynchronous, worst)

        for worst in (0, sum(TOKENS)):
            check_layer_without_rank_1(buffer, world, worst)
        check_layer_with_a_broadcast(buffer, world)

        rows, ids, weights, counts, handle = dispatch(buffer, world, slots=False)
        assert (ids, weights, counts) == (None, None, world.counts)
        same(rows, world.all.x[world.received])
        summed = buffer.combine(rows, handle, rows[:, :5].float())[1]
        same(summed, world.mine.x[:, :5].float() * world.in_rank.sum(1, keepdim=True))


@pytest.mark.parametrize("size", [2, 4])
def test_layer_matches_the_reference(size, device):
    on_ranks(size, device, layers)


def test_ranks_may_be_processes():
    on_processes(2, layers, "cpu")


def test_ranks_may_be_on_several_hosts():
    on_threads(4, "cpu", lambda member: layers(member, "cpu"), hosts="aabb")


def crowded_slots(group, device):
    x, buffer = torch.ones(1, HIDDEN, dtype=torch.bfloat16, device=device), deep_ep.Buffer(group)

    def broadcast(top_k):
        """Each rank's token names rank 0's expert, and goes to all three."""
        ids = torch.full((1, top_k), -1, device=device)
        ids[0, 0] = 0
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 3)
        return buffer.dispatch(
            x, is_token_in_rank=in_rank | True, num_tokens_per_expert=per_expert, topk_idx=ids
        )

    with closing(buffer):
        with pytest.raises(ValueError, match=r"2 ranks that have none of its experts.* the most is 1"):
            broadcast(63)
        same(broadcast(62)[0], x.cpu().expand(3, -1))


def test_slots_and_ranks_without_a_slot_may_number_64(device):
    on_ranks(3, device, crowded_slots)


def scales_weights_and_biases(group, device):
    world, buffer = World(group, device), deep_ep.Buffer(group)
    with closing(buffer):
        rng, own = torch.Generator().manual_seed(1), world.sources == world.rank
        data = world.all.x.to(torch.float8_e4m3fn)
        words = torch.randint(-(2**31), 2**31, (len(data), HIDDEN // 128), generator=rng).int()
        floats = torch.rand(words.shape, generator=rng)
        for scales in (floats, floats[:, 0], words, words[:, :1]):
            x = (data[own].to(device), scales[own].to(device).t().contiguous().t())
            rows, ids, _, _, handle = dispatch(buffer, world, x)
            for got in (rows, buffer.dispatch(x, handle)[0]):
                same(got[0], data[world.received])
                same(got[1], scales[world.received])

        # All 32 bits come back, and entries that several ranks fill are summed.
        precise = torch.randn(len(data), TOP_K, generator=rng) * 1e-20
        sent = precise[world.received].to(device).where(ids >= 0, 0)
        y, x = world.all.x[world.received].to(device), world.own.x
        copies = world.in_rank.sum(1, keepdim=True)
        out, weights, _ = buffer.combine(y, handle, sent, bias=x)
        same(weights, precise[own] * (world.mine.ids >= 0))
        same(out, (world.mine.x * (copies + 1)).bfloat16())
        out, weights, _ = buffer.combine(y, handle, torch.full_like(sent, 1001.5), bias=(x, 2 * x))
        same(weights, (copies * 1001.5).expand(-1, TOP_K))
        same(out, (world.mine.x * (copies + 3)).bfloat16())


def test_scales_and_weights_keep_their_bits_and_biases_are_added(device):
    on_ranks(4, device, scales_weights_and_biases)


def outgrow(group, device):
    small, large = World(group, device), World(group, device, (3, 300))
    buffer = deep_ep.Buffer(group)
    with closing(buffer):
        rows, ids, weights, _, handle = dispatch(buffer, small)
        if small.rank == 1:
            with pytest.raises(ValueError, match="300 tokens, but this Buffer has room for 128"):
                dispatch(buffer, large, num_worst_tokens=303)
        check_layer(buffer, large, False, 0)
        check_layer(buffer, large, False, 303)
        same(buffer.combine(small.experts_by_rank(rows, ids, weights), handle)[0], small.layer())
        check_layer(buffer, World(group, device, (0, 0)), False, 0)


def test_buffer_grows_for_one_rank_and_earlier_handles_stay_valid(device):
    on_ranks(2, device, outgrow)


@pytest.mark.gpu
@pytest.mark.parametrize("asynchronous", [False, True])
def test_graph_replays_with_new_routing(asynchronous, device):
    (group,) = ty.local_group(1)
    world, buffer = World(group, device), deep_ep.Buffer(group)

    def layer():
        rows, ids, weights, _, handle = dispatch(
            buffer, world, num_worst_tokens=40, async_finish=asynchronous
        )
        out, _, event = buffer.combine(
            world.experts_by_rank(rows, ids, weights), handle, async_finish=asynchronous
        )
        event.current_stream_wait()
        return out

    with closing(buffer):
        check_replays(group, world, layer)


def test_bad_calls_name_their_cause_and_change_nothing():
    (group,) = ty.local_group(1)
    world, buffer = World(group, "cpu"), deep_ep.Buffer(group)
    x, ids, weights = world.own
    rows, _, _, _, handle = dispatch(buffer, world)
    fp8 = x.to(torch.float8_e4m3fn)
    for error, message, call in [
        (TypeError, "group is None", lambda: deep_ep.Buffer(None)),
        (NotImplementedError, "MPI", lambda: deep_ep.Buffer(None, comm=object())),
        (ValueError, "num_experts is 0", lambda: buffer.get_dispatch_layout(ids, 0)),
        (TypeError, "is_token_in_rank is None", lambda: buffer.dispatch(x)),
        (TypeError, "x is a list", lambda: buffer.dispatch([x])),
        (TypeError, "x is torch.float32", lambda: dispatch(buffer, world, x.float())),
        (ValueError, "16 scales", lambda: dispatch(buffer, world, (fp8, torch.ones(len(x), 16)))),
        (TypeError, "topk_idx is None", lambda: dispatch(buffer, world, slots=False, topk_weights=weights)),
        (ValueError, "handle fixes", lambda: buffer.dispatch(x, handle, topk_idx=ids)),
        (TypeError, "handle is a tuple", lambda: buffer.combine(rows, ())),
        (ValueError, "x has shape", lambda: buffer.combine(rows[1:], handle)),
        (ValueError, "bias has shape", lambda: buffer.combine(rows, handle, bias=x[1:])),
        (TypeError, "previous_event", lambda: buffer.combine(rows, handle, previous_event=3)),
        (NotImplementedError, r"handle\[3\]", lambda: handle[3]),
        (NotImplementedError, "get_local_buffer_tensor", lambda: buffer.get_local_buffer_tensor(torch.int8)),
    ]:
        with pytest.raises(error, match=message):
            call()
    check_layer(buffer, world, False, 0)
    buffer.destroy()
    with pytest.raises(ValueError, match="destroyed"):
        dispatch(buffer, world)


def test_event_runs_its_hook_once_and_can_be_released():
    event, runs = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: runs.append(1))
    event.current_stream_wait()
    with event(release_handle=True):
        assert isinstance(event.event, deep_ep.utils.EventHandle)
    assert (runs, event.event) == ([1], None)
