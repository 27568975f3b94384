"""Experts whose scales are laid out as checkpoints store them, against float64."""

import io

import pytest
import torch
from torch.utils import _pytree

import tokenyard as ty
from support.plain import assert_same, assert_same_quantized, random_batch, random_weight, uneven
from support.ranks import on_exchanges
from tokenyard import _reference

EXPERTS, HIDDEN = 4, 384
E4M3 = torch.float8_e4m3fn


def unlike(n, k, device, size=1.0):
    """Each expert has a size of its own, so that another's scale shows."""
    sizes = size * torch.tensor([0.5, 1, 2, 0.25], device=device)[:, None, None]
    return uneven(random_weight(EXPERTS, n, k, device, torch.float32)) * sizes


def fp8_by(dims, w):
    """With one scale across `dims`. Returns the weights, and their values in float64."""
    scales = w.abs().amax(dims, keepdim=True) / 448
    data = (w / scales).clamp(-448, 448).to(E4M3)
    return ty.Quantized(data, scales, "fp8_row"), data.double() * scales


def check_layer(gate_up, down, values, tolerance, device):
    """`values` are those of the gate, the up projection and down."""
    gate, up, plain_down = values
    for tokens in (1, 9, 300):
        batch = random_batch(tokens, EXPERTS, 2, HIDDEN, device)
        right = _reference.moe(
            batch.x.double(),
            *batch[1:],
            torch.cat([gate, up], 1),
            plain_down,
            activation=ty.Activation("swiglu"),
        )
        assert _reference.worst_row_error(ty.moe(*batch, gate_up, down), right) < tolerance


@pytest.mark.portable_too
@pytest.mark.parametrize("dims", [(2,), (1, 2), (0, 1, 2)], ids=["row", "expert", "stack"])
def test_fp8_may_have_a_scale_for_each(dims, device):
    plain = unlike(256, HIDDEN, device), unlike(256, HIDDEN, device, 3), unlike(HIDDEN, 256, device)
    (gate, up, down), values = zip(*(fp8_by(dims, w) for w in plain), strict=True)
    check_layer((gate, up), down, values, 0.09, device)
    both, values_of_both = fp8_by(dims, torch.cat(plain[:2], 1))
    check_layer(both, down, (*values_of_both.chunk(2, 1), values[2]), 0.09, device)


@pytest.mark.portable_too
@pytest.mark.parametrize("apart", [False, True])
def test_nvfp4_gate_and_up_may_have_their_own_outer_scales(apart, device):
    plain = unlike(256, HIDDEN, device), unlike(256, HIDDEN, device, 5), unlike(HIDDEN, 256, device)
    outer = [w.abs().amax((1, 2))[:, None] / (448 * 6) for w in plain]
    gate, up, down = (
        ty.quantize(w, "nvfp4", outer_scale=scale) for w, scale in zip(plain, outer, strict=True)
    )
    gate, up = (
        ty.Quantized(w.data, w.scales, "nvfp4", scale) for w, scale in ((gate, outer[0]), (up, outer[1]))
    )
    both = ty.Quantized(
        torch.cat([gate.data, up.data], 1),
        torch.cat([gate.scales, up.scales], 1),
        "nvfp4",
        torch.cat(outer[:2], 1).repeat_interleave(256, 1),
    )
    values = [w.dequantize(torch.float64) for w in (gate, up, down)]
    check_layer((gate, up) if apart else both, down, values, 0.015, device)


@pytest.mark.portable_too
@pytest.mark.parametrize("inner", [320, 704, 200])
def test_fp8_gate_and_up_may_each_start_their_own_blocks(inner, device):
    plain = unlike(inner, HIDDEN, device), unlike(inner, HIDDEN, device, 5), unlike(HIDDEN, inner, device)
    gate, up, down = (ty.quantize(w, "fp8_block") for w in plain)
    data, scales = torch.cat([gate.data, up.data], 1), torch.cat([gate.scales, up.scales], 1)
    halves = zip(data.chunk(2, 1), scales.chunk(2, 1), strict=True)
    pair = tuple(ty.Quantized(*half, "fp8_block") for half in halves)
    check_layer(pair, down, [w.dequantize(torch.float64) for w in (gate, up, down)], 0.09, device)
    if inner % 128 <= 64:
        with pytest.raises(ValueError, match="wrap each half, and pass the pair"):
            ty.Quantized(data, scales, "fp8_block")


@pytest.mark.portable_too
@pytest.mark.parametrize("format", ["mxfp8", "int4_g32", "int4_g128"])
def test_weights_that_meet_16_bit_rows_lose_nothing_more(format, device):
    plain = unlike(320, HIDDEN, device), unlike(320, HIDDEN, device, 3), unlike(HIDDEN, 320, device)
    gate, up, down = (ty.quantize(w, format, zero_points=format == "int4_g128") for w in plain)
    check_layer((gate, up), down, [w.dequantize(torch.float64) for w in (gate, up, down)], 0.015, device)


def test_fp8_scales_broadcast_without_copying(device):
    data = torch.ones(3, 3, 8, device=device).to(E4M3)
    for shape in ((), (1,), (1, 1, 1), (3, 1, 1), (1, 3, 1), (3, 3, 1)):
        scales = torch.ones(shape, device=device)
        w = ty.Quantized(data, scales, "fp8_row")
        some = w[1:]
        scales.uniform_(1, 2)
        assert_same(w.dequantize(), scales.expand(3, 3, 8))
        assert_same(some.dequantize(), scales.expand(3, 3, 8)[1:])
        assert_same(w[[2, 0]].dequantize(), scales.expand(3, 3, 8)[[2, 0]])
        assert_same(w[2].dequantize(), scales.expand(3, 3, 8)[2])
    assert (ty.Quantized(data, 0.5, "fp8_row").dequantize() == 0.5).all()
    # Either could be meant for the experts or for the rows.
    for shape in ((3,), (3, 1), (3, 3), (3, 3, 8), (2, 1, 1)):
        with pytest.raises(ValueError, match=r"needs \[3, 3, 1\], or that with 1 wherever"):
            ty.Quantized(data, torch.ones(shape, device=device), "fp8_row")


def with_extras(device):
    """gate_up with zero points, and down with one scale for each expert."""
    gate_up = ty.quantize(unlike(128, HIDDEN, device) + 0.02, "int4_g64", zero_points=True)
    return gate_up, fp8_by((1, 2), unlike(HIDDEN, 64, device))[0]


def saved_and_loaded(weights):
    torch.save(weights, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([ty.Quantized]):
        return torch.load(file)


def test_zero_points_and_shared_scales_survive_copying_and_saving(device):
    weights = with_extras(device)
    for copy in (_pytree.tree_map(torch.clone, weights), saved_and_loaded(weights)):
        for found, expected in zip(copy, weights, strict=True):
            assert_same_quantized(found, expected)


def test_they_reach_compiled_calls_and_the_shared_expert(device):
    gate_up, down = with_extras(device)
    x, ids, weights = random_batch(20, EXPERTS, 2, HIDDEN, device)

    def layer(x, gate_up, down):
        again = ty.quantize(gate_up.dequantize(torch.float16), "int4_g32", zero_points=True)
        return ty.moe(x, ids, weights, again, down, shared=(gate_up[1], down[1]))

    torch.compiler.reset()
    out = layer(x, gate_up, down)
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, gate_up, down), out)
    ones = torch.ones_like(ids[:, :1])
    alone = ty.moe(x, ones, ones.float(), gate_up, down)
    only_shared = ty.moe(x, -ones, ones.float(), gate_up, down, shared=(gate_up[1], down[1]))
    assert _reference.worst_row_error(only_shared, alone.double()) < 0.03


@pytest.mark.parametrize("placement", [[[3, 0], [1, 2]], [[2], [0, 3, 1]], [[0, 1, 2], [2, 3, 0]]], ids=str)
def test_they_move_with_their_experts(placement, device):
    whole, batch = with_extras(device), random_batch(16, EXPERTS, 2, HIDDEN, device)

    def body(ex):
        own = [w[ex.local_experts] for w in whole]
        before = ty.moe(*batch, *own, exchange=ex)
        own = ex.rebalance(placement, own)
        for found, expected in zip(own, whole, strict=True):
            assert_same_quantized(found, expected[placement[ex.rank]])
        assert own[1].scales.stride(1) == 0
        assert_same(ty.moe(*batch, *own, exchange=ex), before)

    sizes = {"num_experts": EXPERTS, "top_k": 2, "hidden": HIDDEN, "max_tokens": 16}
    on_exchanges(2, device, body, own_streams=False, invariant=True, **sizes)


def test_one_scale_for_all_experts_cannot_be_rebalanced(device):
    w = fp8_by((0, 1, 2), unlike(8, HIDDEN, device))[0]
    with (
        ty.Exchange(None, num_experts=EXPERTS, top_k=2, hidden=HIDDEN, max_tokens=4, device=device) as ex,
        pytest.raises(ValueError, match="give each expert a scale of its own"),
    ):
        ex.rebalance([[3, 2, 1, 0]], w)
