"""The experts and the whole layer, row by row against plain PyTorch."""

import pytest
import torch

import tokenyard as ty
from support.plain import (
    ACTIVATIONS,
    Batch,
    assert_rows_close,
    assert_same,
    random_batch,
    random_weight,
    value_types,
)
from support.ranks import on_exchanges
from tokenyard import _reference
from tokenyard.models import MODELS

SWIGLU = ty.Activation("swiglu")


def expected(batch, gate_up, down, activation=SWIGLU, dtype=torch.float64, **biases):
    return _reference.moe(
        batch.x.to(dtype), batch.ids, batch.weights, gate_up, down, activation=activation, **biases
    )


def share(weight, ex):
    return weight.tensor_split(ex.size)[ex.rank]


def sharded_moe(batches, gate_up, down, device, activation=SWIGLU, **arguments):
    return on_exchanges(
        len(batches),
        device,
        lambda ex: ty.moe(
            *batches[ex.rank], share(gate_up, ex), share(down, ex), exchange=ex, activation=activation
        ),
        num_experts=len(down),
        top_k=batches[0].ids.shape[1],
        hidden=down.shape[1],
        max_tokens=max(len(batch.x) for batch in batches),
        **arguments,
    )


def overlapping_experts(experts, n, k, device):
    """Each expert starts 8 elements after the last, so all differ and hundreds take the memory of one."""
    memory = (torch.randn(n * k + 8 * experts, device=device) * k**-0.5).bfloat16()
    return memory.as_strided((experts, n, k), (8, k, 1))


@pytest.mark.parametrize("name", MODELS)
def test_layer_of_every_real_model(name, device):
    model = MODELS[name]
    gate_up = overlapping_experts(model.experts, model.gate_up_rows, model.hidden, device)
    down = overlapping_experts(model.experts, model.hidden, model.inner, device)
    batches = [
        random_batch(1 if device == "cpu" else 150, model.experts, model.top_k, model.hidden, device)
        for _ in range(2)
    ]
    outs = sharded_moe(batches, gate_up, down, device, model.activation)
    whole = Batch(*map(torch.cat, zip(*batches, strict=True)))
    assert_rows_close(torch.cat(outs), expected(whole, gate_up, down, model.activation, torch.float32))


@pytest.mark.parametrize(("tokens", "experts"), [([0, 3, 900, 0], 10), ([5] * 5, 2), ([0, 0], 4)])
def test_rank_without_tokens_or_experts_still_takes_part(tokens, experts, device):
    for dtype in value_types(device):
        gate_up, down = (
            random_weight(experts, 144, 136, device, dtype),
            random_weight(experts, 136, 72, device, dtype),
        )
        batches = [random_batch(count, experts, 2, 136, device, dtype) for count in tokens]
        for batch, out in zip(batches, sharded_moe(batches, gate_up, down, device), strict=True):
            assert_rows_close(out, expected(batch, gate_up, down))


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "layout", ["plain", "transposed", "pair", "reversed pair", "unlike pair", "odd widths"]
)
@pytest.mark.parametrize("tokens", [0, 3, 400])
def test_layer_without_an_exchange_takes_any_weight_layout(tokens, layout, device):
    hidden, inner = (67, 21) if layout == "odd widths" else (200, 136)
    gate_up, down = random_weight(5, 2 * inner, hidden, device), random_weight(5, hidden, inner, device)
    biases = {
        "gate_up_bias": torch.randn(5, 2 * inner, device=device),
        "down_bias": torch.randn(5, hidden, device=device).bfloat16(),
    }
    gate, up = gate_up.chunk(2, 1)
    given = {
        "transposed": (gate_up.mT.contiguous().mT, down.mT.contiguous().mT),
        "pair": (torch.stack([gate, up]).unbind(), down),
        "reversed pair": (torch.stack([up, gate]).unbind()[::-1], down),
        "unlike pair": ((gate, up.mT.contiguous().mT), down),
    }.get(layout, (gate_up, down))
    batch = random_batch(tokens, 5, 2, hidden, device)
    assert_rows_close(ty.moe(*batch, *given, **biases), expected(batch, gate_up, down, **biases))


@pytest.mark.portable_too
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activation_fused_or_as_a_callable(activation, transposed, device):
    n = 176 if activation.gated else 88
    # Large enough to reach the clamps and the bends of tanh.
    gate_up, down = (
        5 * random_weight(4, n, 128, device, torch.float16),
        random_weight(4, 128, 88, device, torch.float16),
    )
    gate_up = gate_up.mT.contiguous().mT if transposed else gate_up
    bias = torch.randn(4, n, device=device)
    batch = random_batch(170, 4, 2, 128, device, torch.float16)
    right = expected(batch, gate_up, down, activation, gate_up_bias=bias)
    for given in (
        activation,
        lambda preactivation: _reference.activate(preactivation.float(), activation).half(),
    ):
        assert_rows_close(ty.moe(*batch, gate_up, down, activation=given, gate_up_bias=bias), right)


def test_layer_has_the_bits_of_its_three_steps(device):
    gate_up, down = random_weight(9, 256, 320, device), random_weight(9, 320, 128, device)
    batches = [random_batch(count, 9, 4, 320, device) for count in (300, 2, 51)]

    def body(ex):
        got = ex.dispatch(*batches[ex.rank])
        y = ty.experts(got.rows, share(gate_up, ex), share(down, ex), got.route.groups)
        return ex.combine(y, got.route, weights=got.weights)

    steps = on_exchanges(3, device, body, num_experts=9, top_k=4, hidden=320, max_tokens=300)
    assert_same(torch.cat(sharded_moe(batches, gate_up, down, device)), torch.cat(steps))


@pytest.mark.portable_too
@pytest.mark.memcheck
def test_experts_may_apply_the_weights_and_ignore_padding(device):
    gate_up, down = random_weight(4, 64, 72, device), random_weight(4, 72, 32, device)
    bias = torch.randn(4, 72, device=device)
    batch = random_batch(90, 4, 2, 72, device)
    with ty.Exchange(None, num_experts=4, top_k=2, hidden=72, max_tokens=90, device=device) as ex:
        got = ex.dispatch(*batch, align=32, capacity=1000)
        padding = torch.ones(1000, dtype=torch.bool, device=device)
        for start, count in zip(
            got.route.groups.starts.tolist(), got.route.groups.counts.tolist(), strict=True
        ):
            padding[start : start + count] = False
        got.rows[padding] = torch.nan
        got.weights[padding] = torch.inf
        y = torch.full_like(got.rows, torch.nan)
        ty.experts(got.rows, gate_up, down, got.route.groups, down_bias=bias, weights=got.weights, out=y)
        assert y[padding].isnan().all()
        assert_rows_close(ex.combine(y, got.route), expected(batch, gate_up, down, down_bias=bias))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_token_affects_only_its_own_result(value, device):
    gate_up, down = random_weight(6, 64, 128, device), random_weight(6, 128, 32, device)
    batches = [random_batch(40, 6, 3, 128, device) for _ in range(2)]
    clean = torch.cat(sharded_moe(batches, gate_up, down, device))
    batches[0].x[17, 5] = value
    spoiled = torch.cat(sharded_moe(batches, gate_up, down, device))
    assert not spoiled[17].isfinite().any()
    spoiled[17] = clean[17]
    assert_same(spoiled, clean)


@pytest.mark.portable_too
@pytest.mark.gpu
def test_invariant_layer_has_the_same_bits_on_any_number_of_ranks(device):
    gate_up, down = random_weight(24, 256, 512, device), random_weight(24, 512, 128, device)
    whole = random_batch(720, 24, 6, 512, device)

    def run(size, tokens=720):
        batches = [
            Batch(*parts) for parts in zip(*(tensor[:tokens].chunk(size) for tensor in whole), strict=True)
        ]
        return torch.cat(sharded_moe(batches, gate_up, down, device, invariant=True))

    alone = run(1)
    for size in (2, 3, 8):
        assert_same(run(size), alone)
    assert_same(run(2, tokens=2), alone[:2])
