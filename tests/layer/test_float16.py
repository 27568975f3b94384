"""In float16, an expert's result need fit only once it has its top-k weight."""

import os

import pytest
import torch

import tokenyard as ty
from support.plain import TOLERANCE, Batch, assert_same, make_groups, random_batch, random_weight, widened
from support.ranks import on_exchanges
from support.training import SWIGLU, Case, assert_gradient_close, weighed_in_experts, whole_layer
from tokenyard import _reference

pytestmark = pytest.mark.portable_too

EXPERTS, HIDDEN, INNER = 4, 128, 128

# The preactivation's values, the entries of `down`, its bias, and the weight of each of a token's two slots.
SIZES = {
    "the result": (32, 1, 0, 1 / 8),
    "the bias": (1, 1, 2**17, 1 / 8),
    "the activation": (512, 2**-10, 0, 1 / 16),
    "the weighted activation": (128, 2**-10, 100, 8),
}


def unfused(preactivation):
    return _reference.activate(preactivation, SWIGLU)


def large_case(name, tokens, device):
    """What `name` says is past 65504, and the layer's result is not. Every format holds the weights exactly."""
    preactivation, entry, bias, weight = SIZES[name]
    x = torch.full((tokens, HIDDEN), preactivation / HIDDEN, device=device).half()
    ids = torch.randint(EXPERTS, (tokens, 2), device=device)
    gate_up = torch.ones(EXPERTS, 2 * INNER, HIDDEN, device=device).half()
    down = torch.full((EXPERTS, HIDDEN, INNER), entry, device=device).half()
    down_bias = torch.full((EXPERTS, HIDDEN), float(bias), device=device)
    return Batch(x, ids, weight * (0.75 + torch.rand(tokens, 2, device=device) / 4)), gate_up, down, down_bias


def assert_right(found, batch, gate_up, down, down_bias, tolerance=2e-3):
    x, ids, weights = batch
    exact = _reference.moe(
        x.double(), ids, weights, widened(gate_up), widened(down), activation=SWIGLU, down_bias=down_bias
    )
    assert exact.max() < 65504
    assert _reference.worst_row_error(found, exact.detach()) < tolerance


def has_fp8_kernels():
    return torch.cuda.get_device_capability() == (9, 0) and "TOKENYARD_PORTABLE" not in os.environ


FORMS = {
    "plain": lambda w: w,
    "transposed": lambda w: w.mT.contiguous().mT,
    **{format: lambda w, format=format: ty.quantize(w, format) for format in ("fp8_block", "mxfp4", "mxfp8")},
}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_layer_is_right_if_its_weighted_result_fits(name, form, device):
    # Without FP8 kernels, the preactivation is rounded to bfloat16, and the second GEMM widens its rows to float16.
    widened_fp8 = form == "fp8_block" and device == "cuda" and not has_fp8_kernels()
    if widened_fp8 and name == "the weighted activation":
        pytest.skip("these rows have had all of their weight")
    for tokens in (2, 70):
        batch, gate_up, down, bias = large_case(name, tokens, device)
        gate_up, down = FORMS[form](gate_up), FORMS[form](down)
        for followed in (False, True):
            out = ty.moe(batch.x.requires_grad_(followed), *batch[1:], gate_up, down, down_bias=bias)
            assert_right(out.detach(), batch, gate_up, down, bias, 2**-7 if widened_fp8 else 2e-3)


@pytest.mark.parametrize("name", ["the result", "the bias", "the weighted activation"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_so_is_one_with_a_callable_activation(name, mode, device):
    batch, gate_up, down, bias = large_case(name, 20, device)
    with mode():
        out = ty.moe(*batch, gate_up, down, down_bias=bias, activation=unfused)
    assert_right(out, batch, gate_up, down, bias)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("invariant", [False, True])
def test_so_is_one_with_an_exchange(name, invariant, device):
    batch, gate_up, down, bias = large_case(name, 20, device)
    own = gate_up[:2], down[:2]
    sizes = {"num_experts": EXPERTS, "top_k": 2, "hidden": HIDDEN, "max_tokens": 20, "invariant": invariant}
    for out in on_exchanges(
        2, device, lambda ex: ty.moe(*batch, *own, exchange=ex, down_bias=bias[:2]), **sizes
    ):
        assert_right(out, batch, gate_up, down, bias)


@pytest.mark.parametrize("activation", [SWIGLU, unfused])
def test_gradients_are_right_where_only_the_weighted_result_fits(activation, device):
    (x, ids, weights), gate_up, down, bias = large_case("the result", 5, device)
    weights[0, 0] = 0
    grad = (torch.rand_like(x) + 1) * 2**-10

    def gradients(layer, *values):
        leaves = [value.clone().requires_grad_() for value in values]
        out = layer(leaves[0], ids, *leaves[1:4], down_bias=leaves[4])
        return torch.autograd.grad(out, leaves, grad.to(out.dtype))

    values = x, weights, gate_up, down, bias
    found = gradients(lambda *given, **named: ty.moe(*given, **named, activation=activation), *values)
    exact = gradients(
        lambda *given, **named: _reference.moe(*given, **named, activation=SWIGLU), *map(widened, values)
    )
    for ours, theirs in zip(found, exact, strict=True):
        assert_gradient_close(ours, theirs, 4e-3)


@pytest.mark.parametrize("form", ["plain", "transposed", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_row_of_a_long_group_gets_its_own_weight(form, dtype, device):
    """Most tiles have no weight above 1, and a few have one."""
    gate_up, down = (FORMS[form](random_weight(3, n, 128, device, dtype)) for n in (256, 128))
    x, bias = torch.randn(1300, 128, device=device).to(dtype), torch.randn(3, 128, device=device)
    ids = torch.tensor([0] * 1024 + [1] * 243 + [2] * 33, device=device)[:, None]
    weights = 0.1 + 0.9 * torch.rand(1300, device=device)
    weights[[255, 700, 1299]] = torch.tensor([5.0, -3.0, 2.0], device=device)
    groups = make_groups([1024, 243, 33], device)
    found = ty.experts(x, gate_up, down, groups, weights=weights, down_bias=bias)
    exact = _reference.moe(
        x.double(), ids, weights[:, None], widened(gate_up), widened(down), activation=SWIGLU, down_bias=bias
    )
    assert _reference.worst_row_error(found, exact) < TOLERANCE[dtype]


def test_callable_activation_trains_with_ordinary_values(device):
    def layer(ex, activation, **rest):
        return whole_layer(ex, activation=unfused, **rest)

    case = Case([30, 20], 4, device, torch.float16, biases=True)
    case.assert_right(case.on_ranks(layer))


@pytest.mark.parametrize("tokens", [3, 100])
def test_layer_has_the_bits_of_three_steps_that_weigh_in_the_experts(tokens, device):
    gate_up, down = (random_weight(5, n, k, device, torch.float16) for n, k in ((144, 136), (136, 72)))
    x, ids, weights = random_batch(tokens, 5, 3, 136, device, torch.float16)
    inputs, bias = (ids, 3 * weights, gate_up, down), torch.randn(5, 136, device=device)
    with ty.Exchange(None, num_experts=5, top_k=3, hidden=136, max_tokens=tokens, device=device) as ex:
        steps = weighed_in_experts(ex, x, *inputs, down_bias=bias)
        for exchange in (None, ex):
            for followed in (False, True):
                options = {"down_bias": bias, "invariant": exchange is None}
                assert_same(whole_layer(exchange, x.requires_grad_(followed), *inputs, **options), steps)
