"""A shared expert beside the routed ones."""

import pytest
import torch

import tokenyard as ty
from support.plain import assert_rows_close, assert_same, random_batch, random_weight
from support.ranks import on_exchanges
from tokenyard import _reference

SWIGLU = ty.Activation("swiglu")
EXPERTS, HIDDEN = 6, 128


def make_weights(device):
    """The routed gate_up and down, then the shared ones, which have a width of their own."""
    routed = [random_weight(EXPERTS, 64, HIDDEN, device), random_weight(EXPERTS, HIDDEN, 32, device)]
    return [*routed, random_weight(1, 256, HIDDEN, device)[0], random_weight(1, HIDDEN, 128, device)[0]]


def expected(x, ids, weights, gate_up, down, shared_gate_up, shared_down):
    x = x.double()
    shared = _reference.activate(x @ shared_gate_up.double().T, SWIGLU) @ shared_down.double().T
    return shared + _reference.moe(x, ids, weights, gate_up, down, activation=SWIGLU)


def on_ranks(batches, device, body):
    return on_exchanges(
        len(batches), device, body, num_experts=EXPERTS, top_k=2, hidden=HIDDEN, max_tokens=200
    )


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", [0, 3, 200])
def test_invariant_call_gives_the_same_bits_with_and_without_autograd(tokens, device):
    weights, batch = make_weights(device), random_batch(tokens, EXPERTS, 2, HIDDEN, device)
    batch.ids[:1] = -1
    for invariant in (False, True):
        found = ty.moe(*batch, *weights[:2], shared=(weights[2].chunk(2), weights[3]), invariant=invariant)
        assert_rows_close(found, expected(*batch, *weights))
    batch.x.requires_grad_()
    assert_same(ty.moe(*batch, *weights[:2], shared=weights[2:], invariant=True), found)


@pytest.mark.parametrize("format", [None, "fp8_block", "mxfp4"])
def test_layer_has_the_bits_of_its_steps(format, device):
    weights = make_weights(device)
    stacks = [w if w.ndim == 3 else w[None] for w in weights]
    if format:
        weights, stacks = ([ty.quantize(w, format) for w in some] for some in (weights, stacks))
    batches = [random_batch(tokens, EXPERTS, 2, HIDDEN, device) for tokens in (200, 0, 5)]
    bounds = [torch.tensor([0, len(batch.x)], dtype=torch.int32, device=device) for batch in batches]

    @torch.no_grad()
    def body(ex):
        batch, own = batches[ex.rank], [w[2 * ex.rank : 2 * ex.rank + 2] for w in weights[:2]]
        got = ex.dispatch(*batch, format="fp8" if format == "fp8_block" else None)
        shared = ty.experts(batch.x, *stacks[2:], ty.Groups(*bounds[ex.rank].chunk(2)))
        y = ty.experts(got.rows, *own, got.route.groups)
        steps = ex.combine(y, got.route, weights=got.weights, bias=shared)
        return ty.moe(*batch, *own, exchange=ex, shared=weights[2:]), steps

    for batch, (found, steps) in zip(batches, on_ranks(batches, device, body), strict=True):
        assert_same(found, steps)
        plain = [w.dequantize() for w in weights] if format else weights
        assert _reference.worst_row_error(found, expected(*batch, *plain)) < (
            0.1 if format == "fp8_block" else 0.015
        )


@pytest.mark.parametrize("how", ["fused", "callable", "compiled"])
def test_gradients_reach_the_tokens_and_both_kinds_of_weights(how, device):
    x, ids, weights = random_batch(50, EXPERTS, 2, HIDDEN, device)
    leaves = [leaf.requires_grad_() for leaf in (x, weights, *make_weights(device))]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    activation = (
        (lambda preactivation: _reference.activate(preactivation, SWIGLU)) if how == "callable" else SWIGLU
    )

    def layer(x, weights, gate_up, down, *shared):
        return ty.moe(x, ids, weights, gate_up, down, shared=shared, activation=activation)

    if how == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    grad = torch.randn_like(x)
    found = torch.autograd.grad(layer(*leaves), leaves, grad)
    right = torch.autograd.grad(expected(exact[0], ids, *exact[1:]), exact, grad.double())
    assert max(map(_reference.worst_gradient_error, found, right)) < 0.05


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_bad_shared_expert_is_refused_before_anything_is_sent(mode, device):
    gate_up, down, *shared = make_weights(device)
    batches = [random_batch(4, EXPERTS, 2, HIDDEN, device) for _ in range(2)]
    mistakes = [
        (TypeError, "must be a pair", shared[0]),
        (TypeError, "shared has a NoneType", (shared[0], None)),
        (ValueError, "each must be one matrix", (gate_up, down)),
        (ValueError, "In the shared expert, gate_up has shape", (shared[0][:8], shared[1])),
        (TypeError, "In the shared expert, down is float16", (shared[0], shared[1].half())),
    ]

    @mode()
    def body(ex):
        arguments = (*batches[ex.rank], gate_up.chunk(2)[ex.rank], down.chunk(2)[ex.rank])
        for kind, message, bad in mistakes if ex.rank == 0 else []:
            with pytest.raises(kind, match=message):
                ty.moe(*arguments, exchange=ex, shared=bad)
        return ty.moe(*arguments, exchange=ex, shared=shared)

    for batch, found in zip(batches, on_ranks(batches, device, body), strict=True):
        assert_rows_close(found, expected(*batch, gate_up, down, *shared))
