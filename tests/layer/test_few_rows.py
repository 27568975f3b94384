"""The layer on one rank with a few rows an expert, as in decoding. Hopper runs it on wide `split_k` kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    ACTIVATIONS,
    Batch,
    assert_layer,
    assert_same,
    make_weights,
    random_batch,
    widened,
)

FORMATS = [
    (None, None),
    ("fp8_block", "fp8"),
    ("fp8_row", "fp8_row"),
    ("fp8", "fp8"),
    ("mxfp8", "fp8"),
    ("mxfp8", "fp8_row"),
]


def check(batch, stored, activation, rows, **biases):
    arguments = (*batch, *stored)
    options = {"activation": activation, "format": rows, **biases}
    choice = ty.explain(ty.moe, *arguments, device="H100", **options).kernels[0]
    assert (choice.kernel, choice.tile[0]) == ("hopper_split_k", 16)
    found = ty.moe(*arguments, **options)
    assert_layer(found, batch, *stored, activation, rows, **biases)
    assert_same(ty.moe(*arguments, **options), found)


@pytest.mark.memcheck
@pytest.mark.parametrize(("format", "rows"), FORMATS)
def test_any_routing_matches_the_reference(format, rows, device):
    @settings(max_examples=2 if device == "cpu" else 12)
    @given(
        tokens=st.sampled_from([9, 12, 16]),
        top_k=st.sampled_from([1, 4, 7]),
        used=st.sampled_from([1, 3, 40]),
        hidden=st.sampled_from([128, 640, 1152] if format else [64, 200, 1032]),
        inner=st.sampled_from([128, 384] if format else [88, 384]),
        activation=st.sampled_from(ACTIVATIONS),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    )
    def run(tokens, top_k, used, hidden, inner, activation, dtype):
        stored = make_weights(format, device, 40, hidden, inner, activation.gated, dtype)
        # Ids repeat, so that an expert has several batches, and some are unused.
        ids = torch.randint(-1, used, (top_k, tokens), device=device).T
        x = torch.randn(tokens, hidden + 8, device=device).to(dtype)[:, 8:]
        biases = {
            "gate_up_bias": torch.randn(stored[0].shape[:2], device=device),
            "down_bias": torch.randn(40, hidden, device=device),
        }
        check(Batch(x, ids, 2 * torch.rand(ids.shape, device=device)), stored, activation, rows, **biases)

    run()


@pytest.mark.memcheck
@pytest.mark.parametrize(("format", "rows"), FORMATS[:2])
@pytest.mark.parametrize("routing", ["even", "skewed", "unused"])
def test_most_slots_and_experts(format, rows, routing, device):
    stored = make_weights(format, device, 512, 256, 128)
    batch = random_batch(16, 512, 64, 256, device)
    if routing == "skewed":
        batch.ids[:, 0], batch.ids[-9:, -2:] = 511, 0
    elif routing == "unused":
        batch.ids[:] = -1
    check(batch, stored, ty.Activation("swiglu"), rows)


@pytest.mark.parametrize(("format", "rows"), FORMATS[:3])
def test_gate_and_up_may_be_apart(format, rows, device):
    both, down = make_weights(format, device, 20, 96, 160, gated=False)
    batch = random_batch(13, 10, 3, 96, device)
    arguments = (*batch, (both[10:], both[:10]), down[:10])
    assert ty.explain(ty.moe, *arguments, device="H100").kernels[0].kernel == "hopper_split_k"
    gate_up = torch.cat([widened(both[10:]), widened(both[:10])], 1)
    assert_layer(ty.moe(*arguments), batch, gate_up, down[:10], ty.Activation("swiglu"), rows)
