"""Every kernel that applies an activation can first round gate and up, as an unfused layer stores them."""

import pytest
import torch

import tokenyard as ty
from support.plain import assert_layer, make_weights, plain_layer, random_batch
from support.training import Case, whole_layer

ROUNDING = ty.Activation("swiglu", bfloat16_inputs=True)


@pytest.mark.portable_too
@pytest.mark.parametrize("tokens", [2, 14, 90, 700])
@pytest.mark.parametrize(("format", "repacked"), [(None, False), ("mxfp4", False), ("mxfp4", True)])
@pytest.mark.parametrize("kind", ["swiglu", "situ"])
def test_result_is_nearer_the_reference_that_rounds_alike(kind, format, repacked, tokens, device):
    weights = make_weights(format, device, experts=6, hidden=1024, inner=256)
    batch = random_batch(tokens, 6, 2, 1024, device)
    given = [ty.repack(w) for w in weights] if repacked else weights
    activations = [ty.Activation(kind, bfloat16_inputs=rounds) for rounds in (False, True)]
    exact = [plain_layer(batch, *weights, activation, None) for activation in activations]
    for index, activation in enumerate(activations):
        found = ty.moe(*batch, *given, activation=activation)
        assert (found - exact[index]).norm() < 0.9 * (found - exact[1 - index]).norm()


@pytest.mark.parametrize("tokens", [2, 700])
def test_fp8_takes_it_too(tokens, device):
    weights, batch = make_weights("fp8_block", device), random_batch(tokens, 3, 2, 384, device)
    assert_layer(ty.moe(*batch, *weights, activation=ROUNDING), batch, *weights, ROUNDING, "fp8")


def test_gradients_pass_straight_through_the_rounding(device):
    case = Case([300], 3, device, activation=ROUNDING)
    case.assert_right([case.step(whole_layer, None, case.leaves(0))])


def test_nan_stays_nan(device):
    gate_up, down = make_weights(None, device, experts=1)
    gate_up[0, 3, 0] = torch.nan
    assert ty.moe(*random_batch(5, 1, 1, 384, device), gate_up, down, activation=ROUNDING).isnan().all()


def test_activation_with_no_gate_is_refused():
    with pytest.raises(ValueError, match="'relu' has no gate, so it takes no bfloat16_inputs"):
        ty.Activation("relu", bfloat16_inputs=True)
