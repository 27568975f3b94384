"""The stand-ins: what SGLang passes to the low-latency calls of DeepEP's forks, and to the GEMM between them."""

import contextlib
import itertools
from unittest import mock

import deep_ep
import deep_gemm
import pytest
import torch
from deep_ep import _nvfp4

import tokenyard as ty
from support.deep_ep_layers import (
    HIDDEN,
    LOCAL,
    WAYS_TO_WAIT,
    World,
    check_replays,
    closing,
    finished,
    on_ranks,
    same,
)
from support.graphs import captured
from support.ranks import on_threads

MOST, GLOBAL_SCALE = 48, 64.0
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def plain_nvfp4(x):
    """The elements and the scales, by NVIDIA's recipe."""
    blocks = x.double().unflatten(1, (-1, 16)) * GLOBAL_SCALE
    scales = (blocks.abs().amax(2) / 6).clamp(max=448).to(torch.float8_e4m3fn).double()
    wanted = (blocks / scales[..., None]).flatten(1)
    # A tie goes to the even code.
    codes = ((wanted.abs()[..., None] - LEVELS).abs() + 1e-9 * (torch.arange(8) % 2)).argmin(2)
    return LEVELS[codes] * wanted.sign(), scales


def check_nvfp4(got, world, x, most):
    """Reads both tensors as FlashInfer's GEMM does: by their addresses."""
    (rows, scales), stride = got, world.size * most
    tiles, columns = -(-stride // 128), HIDDEN // 64
    assert (rows.shape, rows.dtype) == ((stride, HIDDEN // 2, LOCAL), torch.uint8)
    assert (scales.shape, scales.dtype) == ((32, 4, tiles, 4, columns, LOCAL), torch.float8_e4m3fn)
    rows = rows.permute(2, 0, 1).view(LOCAL, -1).cpu().long().view(LOCAL, stride, -1)
    memory = scales.permute(5, 2, 4, 0, 1, 3).view(LOCAL, -1).cpu().double()
    elements, block_scales = plain_nvfp4(x)
    for expert, (tokens, _) in enumerate(world.slots):
        row, block = torch.arange(len(tokens))[:, None], torch.arange(HIDDEN // 16)
        places = (row // 128 * columns + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        same(memory[expert, places], block_scales[tokens])
        pairs = rows[expert, : len(tokens)]
        codes = torch.stack([pairs % 16, pairs // 16], 2).flatten(1)
        same(LEVELS[codes % 8] * (1 - codes // 8 * 2), elements[tokens])


def random_tokens(count, seed=0):
    """One value is too large for the scale."""
    x = torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(seed)).bfloat16()
    x[:, 5] = -100
    return x


def nvfp4(group, device):
    world = World(group, device, (150, 0, 190, 170))
    x, buffer = (
        random_tokens(len(world.sources)),
        deep_ep.Buffer(group, low_latency_mode=True, use_fabric=True),
    )
    assert max(world.counts) > 128
    with closing(buffer):
        for way, (most, copies) in itertools.product(WAYS_TO_WAIT, [(256, ()), (190, (LOCAL,))]):
            own, scale = (
                x[world.sources == world.rank].to(device),
                torch.full(copies, GLOBAL_SCALE, device=device),
            )
            options = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": scale, **way}
            got, counts, handle = finished(
                *buffer.low_latency_dispatch(own, world.own.ids, most, world.experts, **options)
            )
            assert counts.tolist() == world.counts
            check_nvfp4(got, world, x, most)
            ones = torch.ones(LOCAL, world.size * most, HIDDEN, dtype=torch.bfloat16, device=device)
            (out,) = finished(*buffer.low_latency_combine(ones, *world.own[1:], handle, **way))
            same(out[:, 0].float(), (world.mine.weights * (world.mine.ids >= 0)).sum(1))


def test_nvfp4_rows_have_the_layout_that_flashinfer_reads(device):
    on_ranks(3, device, nvfp4)


def test_nvfp4_crosses_hosts():
    on_threads(4, "cpu", lambda member: nvfp4(member, "cpu"), hosts="aabb")


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS_TO_WAIT, ids=str)
def test_graph_replays_nvfp4_with_new_tokens_and_scale(way, device):
    (group,) = ty.local_group(1)
    world, buffer, scale = World(group, device), deep_ep.Buffer(group), torch.ones(LOCAL, device=device)
    options = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": scale, **way}

    def dispatch():
        return finished(*buffer.low_latency_dispatch(*world.own[:2], MOST, world.experts, **options))[0]

    with closing(buffer):
        dispatch()
        graph, got = captured(dispatch)
        world.own.x.copy_(x := random_tokens(len(world.sources)))
        scale.fill_(GLOBAL_SCALE)
        graph.replay()
        check_nvfp4(got, world, x, MOST)


def test_copies_of_the_scale_that_differ_give_nan(device):
    """The CPU's dispatch raises before it gets this far."""
    got = _nvfp4.quantized(random_tokens(3).to(device), torch.tensor([1.0, 2.0], device=device))
    assert got.scales.cpu().float().isnan().all()


def overlapped_layer(buffer, world, hopper, way):
    """As in SGLang, the combine's stream waits only for the start of the GEMM. Here that is long before its end."""
    device = world.own.x.device
    rows, counts, handle = finished(
        *buffer.low_latency_dispatch(*world.own[:2], MOST, world.experts, round_scale=True, **way)
    )
    w = torch.eye(HIDDEN, device=device).repeat(LOCAL, 1, 1).to(torch.float8_e4m3fn)
    factors = (torch.arange(LOCAL, device=device) + world.rank * LOCAL) % 3 + 1.0
    gemm = [rows, (w, factors[:, None, None].repeat(1, HIDDEN // 128, HIDDEN // 128))]
    y = torch.full(rows[0].shape, torch.nan, dtype=torch.bfloat16, device=device)
    signal = counts.new_zeros(LOCAL * -(-y.shape[1] // 64) if hopper else LOCAL)

    side = torch.cuda.Stream() if y.is_cuda else None
    if side:
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(50_000_000)
    if hopper:
        block_m, threshold = deep_gemm.fp8_m_grouped_gemm_nt_masked(
            *gemm, y, counts, 8, enable_overlap=True, max_block_n=160, signal=signal
        )
        signals = {
            "packed_recv_count": counts,
            "comp_signal": signal,
            "block_m": block_m,
            "threshold": threshold,
        }
        signals["num_sms"] = 3
    else:
        assert deep_gemm.fp8_m_grouped_gemm_nt_masked(*gemm, y, counts, 8) is None
        signals = {"src_signals": signal.fill_(100).view(torch.uint32), "src_signal_expect_value": 100}

    with torch.cuda.stream(side) if side else contextlib.nullcontext():
        results = buffer.low_latency_combine(y, *world.own[1:], handle, overlap=True, **signals, **way)
    (out,) = finished(*results)
    if side:
        torch.cuda.current_stream().wait_stream(side)
    return out


def overlap(group, device):
    world, buffer = World(group, device), deep_ep.Buffer(group, low_latency_mode=True)
    with closing(buffer):
        for hopper, way in itertools.product((True, False), WAYS_TO_WAIT):
            same(overlapped_layer(buffer, world, hopper, way), world.layer())


def test_overlapped_combine_waits_for_its_gemm(device):
    on_ranks(3, device, overlap)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [True, False])
@pytest.mark.parametrize("way", WAYS_TO_WAIT, ids=str)
def test_graph_replays_an_overlapped_combine(hopper, way, device):
    (group,) = ty.local_group(1)
    world, buffer = World(group, device), deep_ep.Buffer(group, low_latency_mode=True)
    with closing(buffer):
        check_replays(group, world, lambda: overlapped_layer(buffer, world, hopper, way))


def test_bad_calls_name_their_cause_and_change_nothing():
    (group,) = ty.local_group(1)
    world, buffer = World(group, "cpu"), deep_ep.Buffer(group)
    (x, ids, weights), one, zeros = world.own, torch.ones(()), torch.zeros(LOCAL, dtype=torch.int32)

    def dispatch(x=x, **options):
        options = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": one, **options}
        return buffer.low_latency_dispatch(x, ids, 128, LOCAL, **options)

    y, counts, handle, *_ = dispatch(use_nvfp4=False, x_global_scale=None)

    def combine(**options):
        return buffer.low_latency_combine(y, ids, weights, handle, **{"overlap": True, **options})[0]

    hopper = {"packed_recv_count": counts, "threshold": 1}
    for error, message, call in [
        (ValueError, "use_nvfp4 and use_fp8", lambda: dispatch(use_fp8=True)),
        (ValueError, "use_nvfp4 and use_ue8m0", lambda: dispatch(use_ue8m0=True)),
        (ValueError, "use_nvfp4 is not set", lambda: dispatch(use_nvfp4=False)),
        (TypeError, "x_global_scale is None", lambda: dispatch(x_global_scale=None)),
        (ValueError, "copies of one", lambda: dispatch(x_global_scale=torch.tensor([1.0, 2.0]))),
        (ValueError, "multiple of 64", lambda: dispatch(x[:, :48])),
        (ValueError, "overlap is not set", lambda: combine(overlap=False, src_signals=zeros)),
        (TypeError, "packed_recv_count is None", lambda: combine(comp_signal=zeros)),
        (ValueError, "2 entries, but these rows need 4", lambda: combine(comp_signal=zeros, **hopper)),
        (RuntimeError, "not ready", lambda: combine(src_signals=zeros, src_signal_expect_value=1)),
        (RuntimeError, "not ready", lambda: combine(comp_signal=zeros.new_tensor([1, 1, 0, 1]), **hopper)),
    ]:
        with pytest.raises(error, match=message):
            call()
    # SGLang makes more signals than there are experts, and those stay 0.
    same(combine(src_signals=zeros.new_tensor([7, 7, 0]), src_signal_expect_value=7), combine(overlap=False))
    # Blocks with no rows get no signal from DeepGEMM.
    same(combine(comp_signal=zeros.new_tensor([1, 0, 1, 0]), **hopper), combine(overlap=False))


@pytest.mark.parametrize(
    ("options", "allowed"), [({}, False), ({"allow_mnnvl": True}, True), ({"use_fabric": True}, True)]
)
def test_nvlink_crosses_machines_only_if_the_buffer_allows_it(options, allowed):
    x, ids = random_tokens(2), torch.zeros(2, 1, dtype=torch.int64)
    buffer = deep_ep.Buffer(ty.local_group(1)[0], low_latency_mode=True, **options)
    with closing(buffer), mock.patch.object(ty, "Exchange", wraps=ty.Exchange) as making:
        buffer.low_latency_dispatch(x, ids, 2, 1)
    assert making.call_args.kwargs["allow_mnnvl"] is allowed
