"""A layer whose experts run in waves, beside its exchange, gives the bits of one whose steps run in a row."""

import os
import random
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.echo import EchoExperts
from support.graphs import both_kinds, captured
from support.plain import (
    assert_layer,
    assert_same,
    default_row_format,
    make_weights,
    owned,
    random_batch,
    scaled,
    small_batch,
)
from support.ranks import on_exchanges, on_threads
from support.training import SWIGLU

each_memory = pytest.mark.parametrize("windows", ["device", "host"])


def in_waves(count, windows="device"):
    return mock.patch.dict(os.environ, TOKENYARD_WAVES=str(count), TOKENYARD_WINDOWS=windows)


def skip_second_memory(windows, device):
    if (windows, device) == ("host", "cpu"):
        pytest.skip("the CPU has only one kind")


def echo_on_ranks(batches, placement, device, call=(), **options):
    """Returns each rank's result, and what check() raised."""
    hidden = batches[0].x.shape[1]
    experts = [EchoExperts(own, hidden, device) for own in placement]

    def body(ex):
        out = experts[ex.rank](ex, batches[ex.rank], **dict(call))
        errors = []
        while True:
            try:
                ex.check()
            except (ty.CapacityError, ty.RoutingError) as error:
                errors.append(type(error))
            else:
                return out, errors

    sizes = {"top_k": batches[0].ids.shape[1], "max_tokens": max(1, *(len(batch.x) for batch in batches))}
    sizes["num_experts"] = 1 + max(expert for own in placement for expert in own)
    return on_exchanges(len(batches), device, body, hidden=hidden, placement=placement, **sizes, **options)


@pytest.mark.portable_too
@given(
    ranks=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 150)), min_size=1, max_size=5),
    top_k=st.integers(1, 3),
    hidden=st.sampled_from([5, 64, 136]),
    waves=st.integers(2, 9),
    windows=st.sampled_from(["device", "host"]),
    invariant=st.booleans(),
    in_flight=st.integers(1, 2),
)
def test_any_ranks_give_exact_sums(ranks, top_k, hidden, waves, windows, invariant, in_flight, device):
    """Some experts have replicas. A rank with fewer than two experts runs its steps in a row, beside the others."""
    experts = max(1, *(count for count, _ in ranks))
    chance = random.Random(experts)
    placement = [chance.sample(range(experts), count) for count, _ in ranks]
    placement[0] += sorted(set(range(experts)).difference(*placement))
    batches = [small_batch(tokens, experts, top_k, hidden, device) for _, tokens in ranks]
    with in_waves(waves, windows):
        found = echo_on_ranks(batches, placement, device, invariant=invariant, in_flight=in_flight)
    for (out, errors), batch in zip(found, batches, strict=True):
        assert not errors
        assert_same(out.cpu(), scaled(batch, placement))


@each_memory
@pytest.mark.parametrize(
    ("format", "repacked", "dtype"),
    [
        (None, False, torch.bfloat16),
        (None, False, torch.float16),
        *((format, False, torch.bfloat16) for format in ("fp8_block", "fp8_row", "nvfp4", "int4_g128")),
        ("mxfp4", True, torch.bfloat16),
    ],
)
def test_waves_change_no_bit(format, repacked, dtype, windows, device):
    skip_second_memory(windows, device)
    weights = make_weights(format, device, 21, 256, 128, dtype=dtype)
    biases = {"gate_up_bias": torch.randn(21, 256), "down_bias": torch.randn(21, 256)}
    biases = {name: bias.to(device, dtype) for name, bias in biases.items()}
    batches = [random_batch(tokens, 21, 6, 256, device, dtype) for tokens in (300, 0, 77)]
    shares = [slice(7 * rank, 7 * rank + 7) for rank in range(3)]
    own = [[ty.repack(w[share]) if repacked else w[share] for w in weights] for share in shares]

    @torch.no_grad()
    def body(ex):
        own_biases = {name: bias[shares[ex.rank]] for name, bias in biases.items()}
        return ty.moe(*batches[ex.rank], *own[ex.rank], exchange=ex, **own_biases)

    def run(waves):
        with in_waves(waves, windows):
            return on_exchanges(3, device, body, num_experts=21, top_k=6, hidden=256, max_tokens=300)

    found = run(4)
    assert_same(found, run(1))
    assert_layer(found[0], batches[0], *weights, SWIGLU, default_row_format(format), **biases)


@pytest.mark.memcheck
@each_memory
def test_shared_expert_and_out(windows, device):
    skip_second_memory(windows, device)
    batches = [small_batch(tokens, 8, 3, 64, device) for tokens in (40, 9)]
    experts = [EchoExperts(owned(8, rank, 2), 64, device) for rank in range(2)]
    shared, outs = EchoExperts([0], 64, device), [torch.empty_like(batch.x) for batch in batches]

    def body(ex):
        experts[ex.rank](ex, batches[ex.rank], shared=(shared.up[0], shared.down[0]), out=outs[ex.rank])

    with in_waves(3, windows):
        on_exchanges(2, device, body, num_experts=8, top_k=3, hidden=64, max_tokens=40)
    for out, batch in zip(outs, batches, strict=True):
        assert_same(out.cpu(), scaled(batch, [range(8)]) + batch.x.cpu())


@each_memory
@pytest.mark.parametrize("on_overflow", ["raise", "drop"])
def test_overflows_and_bad_ids_do_what_they_do_without_waves(on_overflow, windows, device):
    skip_second_memory(windows, device)
    batches = [small_batch(50, 12, 3, 64, device) for _ in range(3)]
    batches[1].ids[4, 1] = 12
    placement = [owned(12, rank, 3) for rank in range(3)]

    def run(waves):
        with in_waves(waves, windows):
            found = echo_on_ranks(batches, placement, device, {"capacity": 90}, on_overflow=on_overflow)
        return zip(*found, strict=True)

    (outs, errors), (in_a_row, their_errors) = run(4), run(1)
    assert_same(outs, in_a_row)
    assert errors == their_errors
    assert outs[1][4].isnan().all()
    assert outs[0].isnan().any() == (on_overflow == "raise")


def test_rows_are_allocated_once_the_host_has_the_counts(device):
    """The worst case is too large to allocate."""
    batches = [small_batch(20, 8, 3, 512, device) for _ in range(2)]
    experts = [EchoExperts(owned(8, rank, 2), 512, device) for rank in range(2)]
    shape = {"num_experts": 8, "top_k": 3, "hidden": 512, "max_tokens": 44_000}
    with in_waves(4):
        outs = on_exchanges(2, device, lambda ex: experts[ex.rank](ex, batches[ex.rank]), **shape)
    assert_same([out.cpu() for out in outs], [scaled(batch, [range(8)]) for batch in batches])


@each_memory
@pytest.mark.parametrize("dispatches", [False, True])
def test_rank_that_does_not_come_is_named(dispatches, windows, device):
    """It misses the whole round, or only the combine."""
    skip_second_memory(windows, device)
    batch, experts = small_batch(30, 8, 3, 64, device), EchoExperts(range(4), 64, device)
    out, over = torch.zeros_like(batch.x), threading.Barrier(2, timeout=20)

    def body(member):
        with ty.Exchange(
            member, num_experts=8, top_k=3, hidden=64, max_tokens=30, device=device, timeout=0.5
        ) as ex:
            if ex.rank == 0:
                with pytest.raises(ty.PeerTimeout) as raised:
                    [experts(ex, batch, out=out), ex.check()]
                assert raised.value.ranks == [1]
            elif dispatches:
                ex.dispatch(*batch)
            over.wait()

    with in_waves(3, windows):
        on_threads(2, device, body)
    assert out.isnan().all() or not out.any()


@each_memory
@pytest.mark.parametrize("groups", [1, 4], ids=["in a row", "in waves"])
def test_peer_that_sends_another_type_is_refused(groups, windows, device):
    """The first waves may have taken its tokens before its signature comes."""
    skip_second_memory(windows, device)
    placement = [range(4), range(4, 4 + groups)]
    batches = [small_batch(30, 4 + groups, 3, 64, device) for _ in range(2)]
    experts = [EchoExperts(own, 64, device) for own in placement]
    batches[1] = batches[1]._replace(x=batches[1].x.half())
    experts[1].up, experts[1].down = experts[1].up.half(), experts[1].down.half()
    outs = [torch.zeros_like(batch.x) for batch in batches]

    def body(member):
        shape = {"num_experts": 4 + groups, "top_k": 3, "hidden": 64, "max_tokens": 30}
        with (
            ty.Exchange(member, placement=placement, device=device, **shape) as ex,
            pytest.raises(ty.MismatchError, match="a dispatch of float16"),
        ):
            [experts[ex.rank](ex, batches[ex.rank], out=outs[ex.rank]), ex.check()]

    with in_waves(4, windows):
        on_threads(2, device, body)
    assert all(out.isnan().all() or not out.any() for out in outs)


@pytest.mark.parametrize("value", ["0", "33", "4x", "many"])
def test_bad_number_of_waves_is_refused_before_anything_is_sent(value, device):
    batch = small_batch(5, 4, 2, 64, device)
    experts = [EchoExperts(owned(4, rank, 2), 64, device) for rank in range(2)]
    shape = {"num_experts": 4, "top_k": 2, "hidden": 64, "max_tokens": 5, "device": device}
    exchanges = on_threads(2, device, lambda member: ty.Exchange(member, **shape))
    with in_waves(value), pytest.raises(ValueError, match=f"TOKENYARD_WAVES is '{value}'.* 1 to 32"):
        experts[0](exchanges[0], batch)

    def body(member):
        with exchanges[member.rank] as ex:
            return experts[ex.rank](ex, batch)

    assert_same(on_threads(2, device, body)[0].cpu(), scaled(batch, [range(4)]))


@pytest.mark.gpu
@each_memory
@both_kinds
def test_graph_replays_with_new_routing_between_eager_calls(kind, windows, device):
    batch, experts = small_batch(200, 9, 3, 128, device), EchoExperts(range(9), 128, device)
    shape = {"num_experts": 9, "top_k": 3, "hidden": 128, "max_tokens": 200, "invariant": True}
    with in_waves(4, windows), ty.Exchange(None, device=device, **shape) as ex:
        graph, out = captured(lambda: experts(ex, batch), kind)
        for _ in range(5):
            torch._foreach_copy_(list(batch), list(small_batch(200, 9, 3, 128, device)))
            graph.replay()
            assert_same(experts(ex, batch), out)
            assert_same(out.cpu(), scaled(batch, [range(9)]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("windows", "tokens", "pipelined"), [("host", 4096, True), ("host", 4, False), ("device", 4096, False)]
)
def test_default_is_to_pipeline_where_a_link_takes_long(windows, tokens, pipelined, device, monkeypatch):
    monkeypatch.setenv("TOKENYARD_WINDOWS", windows)
    monkeypatch.delenv("TOKENYARD_WAVES", raising=False)
    weights, batch = make_weights(None, device, 8, 2048, 2048), random_batch(tokens, 16, 4, 2048, device)
    shape = {"num_experts": 16, "top_k": 4, "hidden": 2048, "max_tokens": tokens}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        on_exchanges(2, device, torch.no_grad()(lambda ex: ty.moe(*batch, *weights, exchange=ex)), **shape)
    assert any("waves_place" in event.name for event in profile.events()) == pipelined


@pytest.mark.gpu
@pytest.mark.parametrize(("windows", "prefetches"), [("host", True), ("device", False)])
def test_decoding_graph_loads_weights_while_it_waits_for_a_link(windows, prefetches, device, monkeypatch):
    monkeypatch.setenv("TOKENYARD_WINDOWS", windows)
    monkeypatch.delenv("TOKENYARD_WAVES", raising=False)
    batches = [small_batch(tokens, 8, 3, 256, device) for tokens in (5, 2)]
    experts = [EchoExperts(owned(8, rank, 2), 256, device) for rank in range(2)]
    shape = {"num_experts": 8, "top_k": 3, "hidden": 256, "max_tokens": 5, "device": device}
    exchanges = on_threads(2, device, lambda member: ty.Exchange(member, **shape))
    recorded = [captured(lambda ex=ex: experts[ex.rank](ex, batches[ex.rank])) for ex in exchanges]

    def body(member):
        with exchanges[member.rank] as ex:
            recorded[ex.rank][0].replay()
            ex.check()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        on_threads(2, device, body)
    assert any("prefetch_to_l2" in event.name for event in profile.events()) == prefetches
    assert_same([out.cpu() for _, out in recorded], [scaled(batch, [range(8)]) for batch in batches])


@pytest.mark.alone
@each_memory
def test_soak(windows, device, request):
    """Each rank has its own waves, SMs and delays in each round, and its own order of batches."""
    skip_second_memory(windows, device)
    ranks, pool, sizes = 4, 23, [0, 1, 2, 31, 32, 33, 96]
    batches = [small_batch(sizes[index % 7], 18, 3, 64, device) for index in range(pool)]
    right = [scaled(batch, [range(18)]).to(device) for batch in batches]
    experts = [EchoExperts(owned(18, rank, ranks), 64, device) for rank in range(ranks)]
    wrong = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(ranks)]
    chances = [random.Random(rank) for rank in range(ranks)]
    # Loads PyTorch's kernels now, while no rank is waiting.
    for expected in right:
        wrong[0] += (expected != expected).sum()

    def play(ex, pick):
        if device == "cuda":
            torch.cuda._sleep(chances[ex.rank].choice([1, 1, 1, 100_000]))
        out = experts[ex.rank](ex, batches[pick], sms=chances[ex.rank].choice([6, 9, 16]))
        wrong[ex.rank] += (out != right[pick]).sum()

    def record(ex, pick, pool):
        with in_waves(chances[ex.rank].randint(1, 4)), torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin(pool=pool)
            play(ex, pick)
            graph.capture_end()
        return graph

    def body(member):
        with exchanges[member.rank] as ex:
            for step in range(request.config.getoption("--soak-rounds")):
                pick = chances[ex.rank].randrange(pool)
                graphs[ex.rank][pick].replay() if graphs else play(ex, pick)
                # A thread that fills its launch queue could block the others' launches.
                if step % 8 == 0:
                    ex.check()

    shape = {"num_experts": 18, "top_k": 3, "hidden": 64, "max_tokens": 96, "timeout": 10}
    with in_waves(3, windows):
        exchanges = on_threads(ranks, device, lambda member: ty.Exchange(member, device=device, **shape))
        graphs = []
        if device == "cuda":
            torch.cuda._sleep(1)
            for ex in exchanges:
                memory = torch.cuda.graph_pool_handle()
                graphs.append([record(ex, pick, memory) for pick in range(pool)])
        on_threads(ranks, device, body)
    assert [int(count) for count in wrong] == [0] * ranks
