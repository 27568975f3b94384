"""The layer for a few tokens on one rank, which a GPU runs on kernels of its own."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    ACTIVATIONS,
    Batch,
    assert_layer,
    assert_rows_close,
    assert_same,
    default_row_format,
    make_weights,
    random_batch,
    random_weight,
    widened,
)
from tokenyard import _reference
from tokenyard.models import MODELS

FORMATS = [
    None,
    "fp8",
    "fp8_block",
    "fp8_row",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int4_g32",
    "int4_g64",
    "int4_g128",
]


def three_steps(batch, gate_up, down, **options):
    tokens, top_k = batch.ids.shape
    with ty.Exchange(
        None,
        num_experts=down.shape[0],
        top_k=top_k,
        hidden=down.shape[1],
        max_tokens=tokens,
        device=down.device,
    ) as ex:
        got = ex.dispatch(*batch)
        early, late = (got.weights, None) if batch.x.dtype == torch.float16 else (None, got.weights)
        groups = ty.Groups(got.route.groups.starts, got.route.groups.counts)  # A hint of 1 may change bits.
        y = ty.experts(got.rows, gate_up, down, groups, weights=early, **options)
        return ex.combine(y, got.route, weights=late)


def check(batch, gate_up, down, activation, format=None, **biases):
    call = functools.partial(ty.moe, *batch, gate_up, down, activation=activation, format=format, **biases)
    found = call()
    entering = format or default_row_format(getattr(down, "format", None))
    assert_layer(found, batch, gate_up, down, activation, entering, **biases)
    assert_same(call(), found)
    if not isinstance(down, ty.Quantized):
        assert_same(call(invariant=True), three_steps(batch, gate_up, down, activation=activation, **biases))


@pytest.mark.memcheck
@pytest.mark.parametrize("format", FORMATS)
def test_any_few_slots_match_the_reference(format, device):
    @settings(max_examples=3 if device == "cpu" else 30)
    @given(
        tokens=st.sampled_from([1, 2, 7, 9, 16, 31]),
        top_k=st.sampled_from([1, 2, 7, 33, 64]),
        experts=st.sampled_from([1, 3, 40]),
        hidden=st.sampled_from([64, 96, 160, 1056] if format else [64, 72, 136, 1032]),
        inner=st.sampled_from([64, 96, 384, 544] if format else [64, 88, 384, 520]),
        activation=st.sampled_from(ACTIVATIONS),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        rows=st.sampled_from([None, None, "fp8", "fp8_row"] if format else [None]),
        biased=st.booleans(),
    )
    def run(tokens, top_k, experts, hidden, inner, activation, dtype, rows, biased):
        gate_up, down = make_weights(
            format, device, experts, hidden, inner, gated=activation.gated, dtype=dtype
        )
        # Ids repeat, some are unused, and no tensor is dense.
        ids = torch.randint(-1, experts, (top_k, tokens), device=device).T
        x = (2 * torch.randn(tokens, hidden + 8, device=device)).to(dtype)[:, 8:]
        batch = Batch(x, ids.int() if biased else ids, torch.rand(tokens, 2 * top_k, device=device)[:, ::2])
        biases = {
            "gate_up_bias": torch.randn(gate_up.shape[:2], device=device),
            "down_bias": torch.randn(experts, hidden, device=device).to(dtype),
        }
        check(batch, gate_up, down, activation, rows, **(biases if biased else {}))

    run()


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize(("format", "rows"), [("mxfp8", "fp8"), ("mxfp4", "fp8"), ("nvfp4", "fp8_row")])
def test_rows_that_the_sort_rounds_have_the_bits_of_quantised_ones(format, rows, tokens, dtype, device):
    layer = make_weights(format, device, 3, 352, 160, dtype=dtype)
    batch = random_batch(tokens, 3, 2, 352, device, dtype)
    found = ty.moe(*batch, *layer, format=rows, invariant=True)
    assert_layer(found, batch, *layer, ty.Activation("swiglu"), rows)
    assert_same(found, three_steps(batch, *layer, format=rows))


@pytest.mark.portable_too
@pytest.mark.parametrize("format", FORMATS)
def test_gate_and_up_may_be_apart_and_one_expert_may_take_most_slots(format, device):
    both, down = make_weights(format, device, 200, 96, 160, gated=False)
    down = down[:100]
    batch = random_batch(200, 100, 3, 96, device)
    batch.ids[:, 1] = 77
    explained = ty.explain(ty.moe, *batch, (both[100:], both[:100]), down, device="H100")
    assert explained.kernels[0].kernel == "stream_k"
    found = ty.moe(*batch, (both[100:], both[:100]), down)
    gate_up = torch.cat([widened(both[100:]), widened(both[:100])], 1)
    assert_layer(found, batch, gate_up, down, ty.Activation("swiglu"), default_row_format(format))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3-30b", None),
        ("gpt-oss-20b", "mxfp4"),
        ("deepseek-v3", "fp8_block"),
        ("deepseek-v3", "int4_g32"),
    ],
)
@pytest.mark.parametrize("tokens", [1, 8])
def test_real_model_decodes(name, format, tokens, device):
    model = MODELS[name]
    gate_up, down = make_weights(format, device, 4, model.hidden, model.inner)
    batch = random_batch(tokens, model.experts, model.top_k, model.hidden, device)
    check(batch._replace(ids=batch.ids % 4), gate_up, down, model.activation)


@pytest.mark.portable_too
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", [None, "fp8_block", "mxfp4"])
def test_invariant_call_has_the_bits_of_the_three_steps_whatever_the_batch(format, dtype, device):
    gate_up, down = make_weights(format, device, 5, 1056, 384, dtype=dtype)
    batch = random_batch(300, 5, 3, 1056, device, dtype)
    whole = ty.moe(*batch, gate_up, down, invariant=True)
    for tokens in (1, 8):
        few = Batch(*(tensor[:tokens] for tensor in batch))
        found = ty.moe(*few, gate_up, down, invariant=True)
        assert_same(found, three_steps(few, gate_up, down))
        if device == "cuda":
            assert_same(found, whole[:tokens])


def test_invariant_call_refuses_an_exchange_that_is_not(device):
    gate_up, down = make_weights(None, device, 3, 64, 16)
    batch = random_batch(3, 3, 2, 64, device)
    with ty.Exchange(None, num_experts=3, top_k=2, hidden=64, max_tokens=3, device=device) as ex:
        for x in (batch.x, batch.x.clone().requires_grad_()):
            with pytest.raises(ValueError, match="Make the Exchange with invariant=True"):
                ty.moe(x, *batch[1:], gate_up, down, exchange=ex, invariant=True)


def test_unused_slots_count_for_nothing_whatever_their_weights(device):
    gate_up, down = random_weight(3, 32, 64, device), random_weight(3, 64, 16, device)
    batch = random_batch(3, 3, 2, 64, device)
    batch.ids[0], batch.ids[1, 0] = -1, -(2**40)
    batch.weights[batch.ids < 0] = torch.nan
    exact = _reference.moe(batch.x.double(), *batch[1:], gate_up, down, activation=ty.Activation("swiglu"))
    assert_rows_close(ty.moe(*batch, gate_up, down), exact)


def test_layers_in_a_row_may_each_write_over_their_tokens(device):
    gate_up, down = random_weight(16, 512, 1024, device), 8 * random_weight(16, 1024, 256, device)
    batch = random_batch(2, 16, 4, 1024, device)
    expected = batch.x
    for _ in range(3):
        expected = ty.moe(expected, *batch[1:], gate_up, down)
    for _ in range(3):
        ty.moe(*batch, gate_up, down, out=batch.x)
    assert_same(batch.x, expected)
