"""The stand-in for DeepEP: `Buffer`'s low-latency calls."""

import itertools

import deep_ep
import pytest
import torch

import tokenyard as ty
from support.deep_ep_layers import (
    HIDDEN,
    LOCAL,
    WAYS_TO_WAIT,
    World,
    check_layer,
    check_replays,
    closing,
    dispatch,
    finished,
    on_ranks,
    same,
)
from support.ranks import on_threads

MOST = 40


def start(buffer, world, use_fp8=False, **options):
    return buffer.low_latency_dispatch(
        world.own.x, world.own.ids, MOST, world.experts, use_fp8=use_fp8, **options
    )


def experts(world, rows):
    ids = torch.arange(LOCAL, device=rows.device) + world.rank * LOCAL
    return rows * (ids % 3 + 1)[:, None, None]


def layer(buffer, world, **options):
    rows, _, handle = finished(*start(buffer, world, **options))
    return finished(*buffer.low_latency_combine(experts(world, rows), *world.own[1:], handle, **options))[0]


def layouts(group, device):
    world, buffer = World(group, device), deep_ep.Buffer(group, low_latency_mode=True)
    totals = torch.zeros(LOCAL, dtype=torch.int32, device=device)
    forms = [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]
    with closing(buffer):
        for way, (fp8, rounded, packed) in itertools.product(WAYS_TO_WAIT, forms):
            options = {
                "round_scale": rounded,
                "use_ue8m0": packed,
                "cumulative_local_expert_recv_stats": totals,
            }
            got, counts, handle = finished(*start(buffer, world, fp8, **options, **way))
            rows, scales = got if fp8 else (got, None)
            assert rows.shape == (LOCAL, world.size * MOST, HIDDEN)
            assert counts.tolist() == world.counts
            expected = ty.quantize(world.all.x, "fp8", round_scale=rounded)
            if fp8:
                assert scales.stride(1) == 1
            if packed:
                assert scales.dtype == torch.int32
                scales = scales.new_empty(scales.shape).copy_(scales).view(torch.float8_e8m0fnu).cpu().float()
            for expert, (tokens, _) in enumerate(world.slots):
                same(rows[expert, : len(tokens)], (expected.data if fp8 else world.all.x)[tokens])
                if fp8:
                    same(scales[expert, : len(tokens)], expected.scales[tokens])
        assert totals.tolist() == [12 * count for count in world.counts]

        for expert, (tokens, _) in enumerate(world.slots):
            same(handle[0][expert, : len(tokens)].long(), world.numbers[tokens])
            per_source = world.sources[tokens].bincount(minlength=world.size)
            same(handle[1][expert], (per_source.cumsum(0) - per_source) * 2**32 + per_source)
        assert [handle[index] for index in (2, 3, 4)] == [MOST, HIDDEN, world.experts]


def test_each_expert_gets_its_rows_in_every_format(device):
    on_ranks(3, device, layouts)


def combines(group, device):
    world, buffer = World(group, device), deep_ep.Buffer(group, low_latency_mode=True)
    _, ids, weights = world.own
    with closing(buffer):
        for way in WAYS_TO_WAIT:
            same(layer(buffer, world, **way), world.layer())

        waits = torch.zeros(world.size, world.size, dtype=torch.int64, device=device)
        rows, counts, handle = finished(*start(buffer, world, dispatch_wait_recv_cost_stats=waits))
        counts.zero_()
        y, out = experts(world, rows), torch.empty_like(world.own.x)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        options = {"zero_copy": True, "out": out, "combine_wait_recv_cost_stats": waits[world.rank]}
        assert buffer.low_latency_combine(-y, ids, weights, handle, **options)[0] is out
        same(out, world.layer())
        assert waits.sum() == waits[world.rank].sum() >= 0

        out = buffer.low_latency_combine(y, ids, weights, handle, use_logfmt=True)[0]
        torch.testing.assert_close(out.cpu(), world.layer(), rtol=0.02, atol=0)
        same(buffer.low_latency_combine(y, torch.full_like(ids, -1), weights, handle)[0], 0 * world.mine.x)

        # Two batches in flight, whose hooks run outside the mode that started them.
        worlds = [world, World(group, device, seed=1)]
        with torch.inference_mode():
            started = [start(buffer, batch, return_recv_hook=True) for batch in worlds]
        combining = []
        for batch, results in zip(worlds, started, strict=True):
            rows, _, handle = finished(*results)
            arguments = (experts(batch, rows), *batch.own[1:], handle)
            combining.append(buffer.low_latency_combine(*arguments, return_recv_hook=True))
        for batch, results in zip(worlds, combining, strict=True):
            same(finished(*results)[0], batch.layer())


def test_combine_weights_each_slot(device):
    on_ranks(3, device, combines)


@pytest.mark.usefixtures("each_link")
def test_ranks_may_be_on_several_hosts():
    on_threads(4, "cpu", lambda member: combines(member, "cpu"), hosts="aabb")


def lose_a_rank(group, device):
    world, buffer = World(group, device), deep_ep.Buffer(group, low_latency_mode=True)
    mask = torch.ones(world.size, dtype=torch.int32, device=device)
    with closing(buffer):
        buffer.low_latency_query_mask_buffer(mask)
        assert mask.tolist() == [0, 0, 0]
        same(layer(buffer, world), world.layer())
        buffer.low_latency_clean_mask_buffer()
        if world.rank == 1:
            return
        buffer.low_latency_update_mask_buffer(1, True)
        buffer.low_latency_query_mask_buffer(mask)
        assert mask.tolist() == [0, 1, 0]
        same(layer(buffer, world), world.layer(lost=[1]))
        with pytest.raises(NotImplementedError, match="cannot unmask rank 1"):
            buffer.low_latency_clean_mask_buffer()
        with pytest.raises(RuntimeError, match=r"\[1\] are masked"):
            buffer.low_latency_dispatch(*world.own[:2], 2 * MOST, world.experts)


def test_others_go_on_without_a_masked_rank(device):
    on_ranks(3, device, lose_a_rank)


def normal_calls_without_a_rank(group, device):
    world, buffer = World(group, device, (37, 5, 9)), deep_ep.Buffer(group)
    with closing(buffer):
        layer(buffer, world)
        check_layer(buffer, world, False, 0)
        if world.rank == 1:
            return
        buffer.low_latency_update_mask_buffer(1, True)
        alive = world.sources != 1
        came = world.received & alive
        for worst in (60, 0):
            rows, ids, weights, counts, handle = dispatch(buffer, world, num_worst_tokens=worst)
            assert len(rows) == (worst or came.sum())
            same(rows[: came.sum()], world.all.x[came])
            same(buffer.combine(world.experts_by_rank(rows, ids, weights), handle)[0], world.layer(lost=[1]))
        assert counts == [alive[tokens].sum() for tokens, _ in world.slots]
        same(handle[0][:, world.rank].long(), world.sources[came].bincount(minlength=3).cumsum(0))


def test_a_masked_rank_counts_as_having_no_tokens(device):
    on_ranks(3, device, normal_calls_without_a_rank)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS_TO_WAIT, ids=str)
def test_graph_replays_with_new_routing(way, device):
    (group,) = ty.local_group(1)
    world, buffer = World(group, device), deep_ep.Buffer(group, low_latency_mode=True)

    def layers():
        finished(*start(buffer, world, True, round_scale=True, use_ue8m0=True, **way))
        return layer(buffer, world, **way)

    with closing(buffer):
        check_replays(group, world, layers)


def test_bad_calls_name_their_cause_and_change_nothing():
    (group,) = ty.local_group(1)
    with pytest.warns(UserWarning, match="does not mask a late rank"):
        world, buffer = World(group, "cpu"), deep_ep.Buffer(group, enable_shrink=True)
    x, ids, weights = world.own
    with pytest.raises(RuntimeError, match="only after a first"):
        buffer.low_latency_update_mask_buffer(0, True)
    rows, _, handle, _, hook = start(buffer, world, return_recv_hook=True)
    with pytest.raises(ValueError, match="Call its hook first"):
        buffer.low_latency_combine(rows, ids, weights, handle)
    hook()
    for message, call in [
        ("already finished", hook),
        ("37 tokens, but the most per rank is 8", lambda: buffer.low_latency_dispatch(x, ids, 8, 2)),
        ("use_ue8m0 needs round_scale", lambda: start(buffer, world, True, use_ue8m0=True)),
        ("only one", lambda: start(buffer, world, async_finish=True, return_recv_hook=True)),
        ("x has shape", lambda: buffer.low_latency_combine(rows[0], ids, weights, handle)),
        ("topk_weights has shape", lambda: buffer.low_latency_combine(rows, ids, weights[1:], handle)),
        ("zero_copy is set", lambda: buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)),
        ("rank_to_mask is 1", lambda: buffer.low_latency_update_mask_buffer(1, True)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    same(layer(buffer, world), world.layer())
