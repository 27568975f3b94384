"""The stand-in for DeepEP: `ElasticBuffer`, and the same calls of `EPBuffer`."""

import itertools
import time

import deep_ep
import pytest
import torch

import tokenyard as ty
from support.deep_ep_layers import LOCAL, World, check_replays, closing, on_ranks, same
from support.ranks import on_threads

MOST, ALIGN = 40, 8


def make(group, kind=deep_ep.ElasticBuffer, **options):
    return kind(group, num_max_tokens_per_rank=64, **options)


def waited(*results):
    results[-1].current_stream_wait()
    return results[:-1]


def dispatch(buffer, world, x=None, **options):
    options |= {"num_experts": world.experts, "num_max_tokens_per_rank": MOST, "expert_alignment": ALIGN}
    return waited(*buffer.dispatch(world.own.x if x is None else x, *world.own[1:], **options))


def check_handle(handle, world, sync, one_host):
    aligned = [-(-count // ALIGN) * ALIGN for count in world.counts]
    sources = world.sources[world.received]
    assert handle.num_recv_tokens_per_expert_list == (aligned if sync else [])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == world.counts
    assert handle.num_recv_tokens == (len(sources) if sync else world.size * MOST)
    same(handle.psum_num_recv_tokens_per_scaleup_rank, sources.bincount(minlength=world.size).cumsum(0).int())
    if one_host:
        same(
            handle.recv_src_metadata[: len(sources), 0].long(), sources * MOST + world.numbers[world.received]
        )
    else:
        with pytest.raises(NotImplementedError, match="only on one host"):
            _ = handle.recv_src_metadata
    return list(itertools.accumulate(aligned))


def by_rank(group, device, kind=deep_ep.ElasticBuffer, one_host=True):
    world, buffer = World(group, device), make(group, kind)
    count, totals = len(world.local_ids), torch.zeros(LOCAL, dtype=torch.int32, device=device)
    with closing(buffer):
        for sync, asynchronous in itertools.product((True, False), repeat=2):
            way = {"async_with_compute_stream": asynchronous}
            rows, ids, weights, handle = dispatch(
                buffer, world, do_cpu_sync=sync, cumulative_local_expert_recv_stats=totals, **way
            )
            assert handle.psum_num_recv_tokens_per_expert.tolist() == check_handle(
                handle, world, sync, one_host
            )
            assert len(rows) == handle.num_recv_tokens
            same(rows[:count], world.all.x[world.received])
            same(weights[:count], world.all.weights[world.received])
            assert (ids[count:] == -1).all()

            y = world.experts_by_rank(rows, ids, weights)
            ids.fill_(7)
            out, back = waited(*buffer.combine(y, handle, weights, previous_event=buffer.capture(), **way))
            same(out, world.layer())
            same(back, world.mine.weights * (world.mine.ids >= 0))

            x, _, weights = world.own
            rows, ids, weights, cached = waited(*buffer.dispatch(-x, None, -weights, handle=handle, **way))
            assert cached is handle
            same(rows[:count], -world.all.x[world.received])
            same(ids[:count], world.local_ids)
            same(weights[:count], -world.all.weights[world.received])
        assert totals.tolist() == [4 * count for count in world.counts]
        buffer.barrier(with_cpu_sync=True)


def expanded(group, device, kind=deep_ep.ElasticBuffer, one_host=True):
    world = World(group, device)
    quantized = ty.quantize(world.all.x, "fp8")
    own = quantized[world.sources == world.rank]
    for sync in (True, False):
        buffer = make(group, kind, allow_multiple_reduction=sync)
        way = {"do_expand": True, "async_with_compute_stream": sync}
        with closing(buffer):
            rows, ids, weights, handle = dispatch(buffer, world, do_cpu_sync=sync, **way)
            x = (own.data.to(device), own.scales.to(device))
            data, scales = waited(
                *buffer.dispatch(x, handle=handle, use_tma_aligned_col_major_sf=True, **way)
            )[0]
            ends = check_handle(handle, world, sync, one_host)
            assert (ids, scales.stride(0)) == (None, 1)
            assert len(rows) == ends[-1] if sync else len(rows) >= ends[-1]

            places = torch.full(world.all.ids.shape, -1, dtype=torch.int32)
            for expert, (slots, start, end) in enumerate(zip(world.slots, [0, *ends], ends, strict=False)):
                tokens, stop = slots[0], start + len(slots[0])
                assert handle.psum_num_recv_tokens_per_expert[expert] == stop
                same(rows[start:stop], world.all.x[tokens])
                same(weights[start:stop], world.all.weights[slots])
                same(data[start:stop], quantized.data[tokens])
                same(scales[start:stop], quantized.scales[tokens])
                assert not any(gap[stop:end].float().any() for gap in (rows, weights, data))
                places[slots] = torch.arange(start, stop, dtype=torch.int32)
                rows[start:stop] *= (world.rank * LOCAL + expert) % 3 + 1
            if one_host:
                same(handle.recv_src_metadata[: len(world.local_ids), 2:], places[world.received])

            out, back = waited(
                *buffer.combine(rows, handle, bias=world.own.x, async_with_compute_stream=sync)
            )
            assert back is None
            same(out, world.layer(weighted=False) + world.mine.x)
            out, back = waited(*buffer.combine(rows, handle, weights, async_with_compute_stream=sync))
            same(out, world.layer(weighted=False))
            same(back, world.mine.weights * (world.mine.ids >= 0))


@pytest.mark.parametrize("layout", [by_rank, expanded])
@pytest.mark.parametrize("kind", [deep_ep.ElasticBuffer, deep_ep.EPBuffer])
def test_layout_matches_the_reference(layout, kind, device):
    on_ranks(4, device, layout, kind)


@pytest.mark.parametrize("layout", [by_rank, expanded])
def test_ranks_may_be_on_several_hosts(layout):
    on_threads(4, "cpu", lambda member: layout(member, "cpu", one_host=False), hosts="abab")


@pytest.mark.gpu
@pytest.mark.parametrize("expand", [False, True])
def test_graph_replays_with_new_routing(expand, device):
    (group,) = ty.local_group(1)
    world, buffer = World(group, device), make(group)

    def layer():
        rows, ids, weights, handle = dispatch(buffer, world, do_cpu_sync=False, do_expand=expand)
        if expand:
            second = torch.arange(len(rows), device=device) >= handle.psum_num_recv_tokens_per_expert[0]
            ids, weights = second.long()[:, None], weights[:, None]
        y = world.experts_by_rank(rows, ids, weights)
        return waited(*buffer.combine(y, handle, async_with_compute_stream=True))[0]

    with closing(buffer):
        check_replays(group, world, layer)


def deferred_layer(buffer, world, biases, sync):
    """The biases are written only after the combine has been queued, as a shared expert's result is."""
    way = {"async_with_compute_stream": True, "defer_epilogue": True}
    event = buffer.dispatch(*world.own, num_experts=world.experts, do_cpu_sync=sync, **way)
    rows, ids, weights, handle = event.wait()
    late = tuple(torch.full_like(world.own.x, torch.nan) for _ in range(biases))
    event = buffer.combine(world.experts_by_rank(rows, ids, weights), handle, weights, late, **way)
    for bias in late:
        bias.copy_(world.own.x)
    return *event.current_stream_wait(), event


def deferred(group, device):
    world, buffer = World(group, device), make(group, deep_ep.EPBuffer)
    with closing(buffer):
        for biases, sync in itertools.product((0, 1, 2), (True, False)):
            out, back, event = deferred_layer(buffer, world, biases, sync)
            same(out, world.layer() + biases * world.mine.x)
            same(back, world.mine.weights * (world.mine.ids >= 0))
            assert event.wait() is None
        with pytest.raises(ValueError, match="needs async_with_compute_stream"):
            buffer.dispatch(*world.own, num_experts=world.experts, defer_epilogue=True)
        deep_ep.comm.barrier(buffer, wait_comm_stream=True, with_cpu_sync=True)
        assert deep_ep.get_logical_domain_size(buffer) == (1, world.size)


def test_deferred_results_come_from_the_wait_which_reads_the_bias(device):
    on_ranks(3, device, deferred)


@pytest.mark.gpu
def test_graph_replays_deferred_calls(device):
    (group,) = ty.local_group(1)
    world, buffer = World(group, device), make(group, deep_ep.EPBuffer)
    with closing(buffer):
        check_replays(group, world, lambda: deferred_layer(buffer, world, 1, False)[0] - world.own.x)


def test_barrier_waits_for_the_last_rank():
    arrived = []

    def body(member):
        buffer = make(member)
        dispatch(buffer, World(member, "cpu"))
        buffer.barrier()
        time.sleep(0.05 * member.rank)
        arrived.append(member.rank)
        buffer.barrier()
        return len(arrived)

    assert on_threads(2, "cpu", body) == [2, 2]


def test_bad_calls_name_their_cause_and_change_nothing():
    (group,) = ty.local_group(1)
    world, buffer = World(group, "cpu"), make(group)
    x, ids, _ = world.own
    rows, _, weights, handle = dispatch(buffer, world)
    for error, message, call in [
        (ValueError, "num_experts is None", lambda: buffer.dispatch(x, ids)),
        (TypeError, "topk_idx is None", lambda: buffer.dispatch(x, num_experts=2)),
        (ValueError, "is 8", lambda: buffer.dispatch(x, ids, num_experts=2, num_max_tokens_per_rank=8)),
        (ValueError, "expert_alignment", lambda: buffer.dispatch(x, ids, num_experts=2, expert_alignment=0)),
        (ValueError, "handle fixes", lambda: buffer.dispatch(x, ids, handle=handle)),
        (ValueError, "do_expand is True", lambda: buffer.dispatch(x, handle=handle, do_expand=True)),
        (ValueError, "topk_weights has shape", lambda: buffer.combine(rows, handle, weights[:, 0])),
        (TypeError, "handle is a NoneType", lambda: buffer.combine(rows, None)),
        (NotImplementedError, "pp_send", lambda: buffer.pp_send(x, 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    same(dispatch(buffer, world)[0], rows)
