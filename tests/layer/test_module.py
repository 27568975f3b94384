"""`ty.MoE` on one rank."""

import copy

import pytest
import torch

import tokenyard as ty
from support.modules import EXPERTS, HIDDEN, INNER, TOKENS, TOP_K, batch, make_layer, plain_layer, whole_state
from support.training import assert_gradient_close


def value_type(device):
    return torch.float32 if device == "cpu" else torch.float16


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_result_loss_gradients_and_bias_are_those_of_plain_pytorch(scoring, device):
    layer, x = make_layer(scoring=scoring, device=device), batch(0, 0, device, value_type(device))
    layer.router.bias.normal_(std=0.05)
    state = {name: value.requires_grad_() for name, value in whole_state(layer).items()}
    exact_x, grad = x.detach().cpu().double().requires_grad_(), torch.randn(TOKENS, HIDDEN)
    exact, exact_loss, counts = plain_layer(exact_x, state, scoring)
    ((exact * grad).sum() + 100 * exact_loss).backward()

    out, loss = layer(x.view(2, -1, HIDDEN))
    assert out.shape == (2, TOKENS // 2, HIDDEN)
    ((out.flatten(0, 1) * grad.to(device)).sum() + 100 * loss).backward()
    tolerance = 1e-4 if device == "cpu" else 1e-2
    assert_gradient_close(out.detach().flatten(0, 1).cpu(), exact.detach(), tolerance)
    assert loss.item() == pytest.approx(exact_loss.item(), rel=1e-5)
    assert_gradient_close(x.grad.cpu(), exact_x.grad, tolerance)
    for name, parameter in layer.named_parameters():
        assert_gradient_close(parameter.grad.cpu(), state[name].grad, tolerance, name)

    assert ty.update_router_biases(layer, None)[""].tolist() == counts.tolist()
    moved = layer.router.bias.cpu() - state["router.bias"].detach().float()
    torch.testing.assert_close(moved, 0.01 * (TOKENS * TOP_K / EXPERTS - counts).sign())


def test_masked_tokens_count_for_nothing_even_if_they_are_nan(device):
    layer, x = make_layer(device=device), batch(0, 0, device, value_type(device)).detach()
    other, mask = copy.deepcopy(layer), torch.arange(TOKENS, device=device) % 3 > 0
    out, loss = layer(x.where(mask[:, None], torch.nan), mask)
    expected, expected_loss = other(x[mask])
    (out.sum() + loss + expected.sum() + expected_loss).backward()
    assert not out[~mask].any()
    torch.testing.assert_close((out[mask], loss), (expected, expected_loss))
    grads = [[parameter.grad for parameter in one.parameters()] for one in (layer, other)]
    torch.testing.assert_close(*grads, rtol=1e-2, atol=1e-3)
    torch.testing.assert_close(ty.update_router_biases(layer, None), ty.update_router_biases(other, None))


def test_no_tokens_give_a_loss_of_zero(device):
    out, loss = make_layer(device=device)(torch.empty(0, HIDDEN, device=device, dtype=torch.bfloat16))
    (out.sum() + loss).backward()
    assert (out.shape, loss.item()) == ((0, HIDDEN), 0)


def test_only_training_passes_are_counted_and_no_loss_scale_affects_them(device):
    layer, x = make_layer(device=device), batch(0, 0, device, torch.bfloat16)
    with torch.no_grad():
        layer(x)
    layer.eval()(x)[0].sum().backward()
    for _ in range(3):
        (1024 * layer.train()(x)[0].sum()).backward()
        layer.zero_grad()
    assert ty.update_router_biases(layer, None)[""].sum() == 3 * TOKENS * TOP_K
    before = layer.router.bias.clone()
    assert ty.update_router_biases(layer, None)[""].sum() == 0
    assert torch.equal(layer.router.bias, before)


def test_bias_evens_out_a_skewed_router(device):
    layer, spreads = make_layer(device=device), []
    x = torch.randn(600, HIDDEN, device=device).bfloat16() + 2
    for _ in range(80):
        layer(x)[0].sum().backward()
        load = ty.update_router_biases(layer, None)[""]
        spreads.append(load.max() / load.float().mean())
    assert spreads[0] > 2 > 1.4 > spreads[-1]


def test_casting_the_layer_keeps_the_bias_in_float32(device):
    layer = make_layer()
    bias = layer.router.bias.normal_().clone()
    layer.to(device, torch.bfloat16)
    assert layer.router.weight.dtype == torch.bfloat16
    torch.testing.assert_close(layer.router.bias.cpu(), bias, rtol=0, atol=0)


def test_fp8_is_near_bfloat16_and_an_overflow_is_not_clamped_away(device):
    layer, x = make_layer(device=device, format="fp8"), batch(0, 0, device, torch.bfloat16)
    wide = make_layer(device=device)
    wide.load_state_dict(layer.state_dict())
    out, expected = layer(x)[0], wide(x)[0]
    assert 0 < (out - expected).norm() < 0.1 * expected.norm()
    grad = torch.ones_like(out)
    grad[3, 5] = torch.inf
    out.backward(grad)
    assert not layer.experts.down.grad.isfinite().all()
    assert not layer.experts.gate_up.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 0}, "hidden is 0"),
        ({"hidden": 65537}, "65536"),
        ({"inner": 65537}, "65536"),
        ({"shared_inner": -1}, "shared_inner is -1"),
        ({"inner": 1.5}, "inner"),
        ({"top_k": EXPERTS + 1}, "top_k"),
        ({"num_experts": 16385}, "16384"),
        ({"groups": 4, "top_groups": 2}, "groups"),
        ({"scoring": "tanh"}, "scoring"),
        ({"activation": "swish"}, "activation"),
        ({"format": "mxfp4"}, "can be trained only with"),
        ({"dtype": torch.float8_e4m3fn}, "dtype"),
        ({"balance_loss": -1}, "balance_loss"),
        ({"bias_rate": float("nan")}, "bias_rate"),
        ({"group": "world"}, "process group"),
    ],
    ids=str,
)
def test_what_cannot_be_trained_is_refused_when_the_layer_is_made(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ty.MoE(**{"hidden": HIDDEN, "inner": INNER, "num_experts": EXPERTS, "top_k": TOP_K} | options)


def test_bad_calls_name_their_cause():
    with pytest.raises(ValueError, match=r"must be \[..., 32\]"):
        make_layer()(torch.zeros(4, 2 * HIDDEN))
    with pytest.raises(ValueError, match=r"must be bool \[4\]"):
        make_layer()(torch.zeros(4, HIDDEN), torch.ones(4))
    with pytest.raises(ValueError, match="no MoE with a bias_rate"):
        ty.update_router_biases(make_layer(bias_rate=None), None)
