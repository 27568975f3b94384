"""The layer for a few tokens on one rank, which a GPU runs on kernels of its own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import ACTIVATIONS, Batch, assert_rows_close, assert_same, random_batch, random_weight
from tokenyard import _reference
from tokenyard.models import MODELS


def three_steps(batch, gate_up, down, **options):
    tokens, top_k = batch.ids.shape
    with ty.Exchange(
        None, num_experts=len(down), top_k=top_k, hidden=down.shape[1], max_tokens=tokens, device=down.device
    ) as ex:
        got = ex.dispatch(*batch)
        early, late = (got.weights, None) if batch.x.dtype == torch.float16 else (None, got.weights)
        y = ty.experts(got.rows, gate_up, down, got.route.groups, weights=early, **options)
        return ex.combine(y, got.route, weights=late)


def check(batch, gate_up, down, activation, **biases):
    found = ty.moe(*batch, gate_up, down, activation=activation, **biases)
    exact = _reference.moe(batch.x.double(), *batch[1:], gate_up, down, activation=activation, **biases)
    assert _reference.worst_gradient_error(found, exact) < (0.03 if found.dtype == torch.bfloat16 else 0.004)
    assert_same(found, three_steps(batch, gate_up, down, activation=activation, **biases))


@pytest.mark.portable_too
@pytest.mark.memcheck
def test_any_few_slots_give_the_bits_of_the_three_steps(device):
    @settings(max_examples=10 if device == "cpu" else 150)
    @given(
        tokens=st.integers(1, 9),
        top_k=st.sampled_from([1, 2, 7, 8, 33, 64]),
        experts=st.sampled_from([1, 3, 40]),
        hidden=st.sampled_from([64, 72, 136, 1032]),
        inner=st.sampled_from([64, 88, 384, 520]),
        activation=st.sampled_from(ACTIVATIONS),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        biased=st.booleans(),
    )
    def run(tokens, top_k, experts, hidden, inner, activation, dtype, biased):
        n = 2 * inner if activation.gated else inner
        gate_up = 3 * random_weight(experts, n, hidden, device, dtype)
        down = random_weight(experts, hidden, inner, device, dtype)
        # Ids repeat, some are unused, and no tensor is dense.
        ids = torch.randint(-1, experts, (top_k, tokens), device=device).T
        x = torch.randn(tokens, hidden + 8, device=device).to(dtype)[:, 8:]
        batch = Batch(x, ids.int() if biased else ids, torch.rand(tokens, 2 * top_k, device=device)[:, ::2])
        biases = {
            "gate_up_bias": torch.randn(experts, n, device=device),
            "down_bias": torch.randn(experts, hidden, device=device).to(dtype),
        }
        check(batch, gate_up, down, activation, **(biases if biased else {}))

    run()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3-30b", "gpt-oss-20b", "deepseek-v3"])
@pytest.mark.parametrize("tokens", [1, 8])
def test_real_model_decodes_with_the_bits_of_the_three_steps(name, tokens, device):
    model = MODELS[name]
    experts = 8 if name == "qwen3-30b" else 4
    gate_up = random_weight(experts, model.gate_up_rows, model.hidden, device)
    down = random_weight(experts, model.hidden, model.inner, device)
    batch = random_batch(tokens, model.experts, model.top_k, model.hidden, device)
    check(batch._replace(ids=batch.ids % experts), gate_up, down, model.activation)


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
        expected = three_steps(batch._replace(x=expected), gate_up, down)
    for _ in range(3):
        ty.moe(*batch, gate_up, down, out=batch.x)
    assert_same(batch.x, expected)
