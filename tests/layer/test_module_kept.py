"""What a layer keeps while it trains: FP8 copies of its experts, and float32 sums of their gradients."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tokenyard as ty
from support.graphs import captured
from support.modules import batch, make_layer, whole
from support.plain import assert_same, make_weights, random_batch
from support.ranks import device_mesh, on_processes
from tokenyard import _C
from tokenyard._ops.kept import GradientSums
from tokenyard._ops.operands import Kept
from tokenyard.training.copies import CopyKeeper

_SAVING_EXPERTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.tokenyard.experts.default]
)
CALLS = {
    "plain": lambda layer, x: layer(x),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "recomputed": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=_SAVING_EXPERTS),
}


def counting():
    return mock.patch.object(_C, "quantize_for_training", wraps=_C.quantize_for_training)


def one_pass(layer, device, call="plain"):
    """The result and the gradients. It leaves the latter in the parameters."""
    layer.zero_grad()
    x = batch(0, 0, device, torch.bfloat16)
    out = CALLS[call](layer, x)[0]
    out.backward(x.detach())
    return [whole(one) for one in (out, x.grad, *(parameter.grad for parameter in layer.parameters()))]


def trained_once(device, layer=None):
    layer = layer or make_layer(format="fp8", device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.05)
    one_pass(layer, device)
    optimizer.step()
    return layer, optimizer


@pytest.mark.parametrize("call", CALLS)
def test_each_weight_is_quantised_once_a_step(call, device):
    layer, optimizer = trained_once(device)
    for _ in range(2):
        expected = one_pass(copy.deepcopy(layer), device)
        with counting() as made:
            for _ in range(3):
                assert_same(one_pass(layer, device, call), expected)
        assert made.call_count == 2
        optimizer.step()


@torch.no_grad()
def _evaluate_other_weights(layer, optimizer, device):
    saved = layer.experts.down.clone()
    layer.experts.down.data.zero_()
    layer(batch(0, 0, device, torch.bfloat16))
    layer.experts.down.data.copy_(saved)


def _step_through_data(layer, optimizer, device):
    """As Megatron's optimiser does."""
    optimizer.step(lambda: layer.experts.gate_up.data.mul_(1.5))


CHANGES = {
    "nothing": lambda *_: None,
    "step": lambda layer, optimizer, device: optimizer.step(),
    "step through data": _step_through_data,
    "one weight": torch.no_grad()(lambda layer, *_: layer.experts.down[1, 1, 1].add_(1)),
    "load": lambda layer, *_: layer.load_state_dict(make_layer().state_dict()),
    "assign": lambda layer, _, device: layer.load_state_dict(
        make_layer(device=device).state_dict(), assign=True
    ),
    "new data": lambda layer, *_: setattr(layer.experts.down, "data", layer.experts.down.data * 2),
    "reset": lambda layer, *_: layer.reset_parameters(),
    "cast": lambda layer, *_: layer.half().float(),
    "evaluate": _evaluate_other_weights,
}


@pytest.mark.portable_too
@given(
    hidden=st.sampled_from([32, 136]),
    inner=st.sampled_from([20, 192]),
    activation=st.sampled_from(["swiglu", "relu2"]),
)
def test_copies_change_no_bit(hidden, inner, activation, device):
    layer = ty.MoE(hidden, inner, 3, 2, activation=activation, format="fp8", device=device)
    x, found = torch.randn(70, hidden, device=device).bfloat16().requires_grad_(), []
    for made_now in (0, 2, 0):
        with counting() as made:
            out = layer(x)[0]
            found.append([out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], x)])
        assert made.call_count == made_now
        if len(found) == 1:
            torch.optim.SGD(layer.parameters()).step()
    assert_same(found[1:], [found[0]] * 2)


@given(changes=st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=5))
def test_no_change_leaves_old_copies_in_use(changes, device):
    layer, optimizer = trained_once(device)
    one_pass(layer, device)
    for change in changes:
        CHANGES[change](layer, optimizer, device)
        assert_same(one_pass(layer, device), one_pass(copy.deepcopy(layer), device))
    optimizer.step()


def test_loop_with_no_optimiser_keeps_nothing(device):
    layer = make_layer(format="fp8", device=device)
    for _ in range(3):
        assert_same(one_pass(layer, device), one_pass(pickle.loads(pickle.dumps(layer)), device))
        layer.experts.down.data.mul_(2)


def test_backward_after_a_step_has_the_weights_of_its_forward(device):
    layer, _ = trained_once(device)
    expected, x = one_pass(copy.deepcopy(layer), device), batch(0, 0, device, torch.bfloat16)
    out = layer(x)[0]
    torch.optim.SGD(layer.experts.parameters(), lr=1).step()
    layer(x)
    assert_same(whole(torch.autograd.grad(out, x, x)[0]), expected[1])


@pytest.mark.parametrize(("where", "stepping"), [(..., False), ((4, 7), True), ((4, ..., 7), True)], ids=str)
def test_change_that_pytorch_does_not_count_raises_before_it_is_trained_on(where, stepping, device):
    layer, optimizer = trained_once(device)
    one_pass(layer, device)
    layer.experts.down.data[where] *= 2
    one_pass(layer, device)
    before, x = copy.deepcopy(layer), batch(0, 0, device, torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"through `\.data`.*old FP8 copies"):
        optimizer.step() if stepping else [layer(x) for _ in range(256)]
    assert_same(one_pass(layer, device), one_pass(before, device))
    optimizer.step()


def test_weights_that_are_nan_do_not_count_as_changed(device):
    layer, optimizer = trained_once(device)
    torch.nn.init.constant_(layer.experts.down, torch.nan)
    assert all(one_pass(layer, device)[0].isnan().all() for _ in range(2))
    optimizer.step()


@pytest.mark.gpu
def test_captured_step_leaves_no_old_copies(device, monkeypatch):
    monkeypatch.setattr(CopyKeeper, "steps_are_captured", False)
    layer, optimizer = trained_once(device)
    grads = [parameter.grad for parameter in layer.parameters()]
    graph, _ = captured(optimizer.step)
    for _ in range(2):
        assert_same(one_pass(layer, device), one_pass(copy.deepcopy(layer), device))
        graph.replay()
    assert all(grad.any() for grad in grads)


def _sharded(world, device):
    mesh = device_mesh(device, (2,))
    # With no group, FSDP shards the experts' weights.
    for group, experts, copied in ((world, 3, 2), (None, 6, 0)):
        layer, other = (make_layer(group, experts, format="fp8", device=device) for _ in range(2))
        fresh = copy.deepcopy(other)
        layer, _ = trained_once(device, fully_shard(layer, mesh=mesh))
        one_pass(layer, device)
        layer.load_state_dict(fully_shard(other, mesh=mesh).state_dict())
        with counting() as made:
            found = [one_pass(layer, device)[:2] for _ in range(2)]
        assert made.call_count == copied
        assert_same(found, [one_pass(fresh, device)[:2]] * 2)


def test_sharded_experts_are_copied_again_after_a_load_unless_fsdp_gathers_them(device):
    on_processes(2, _sharded, device)


@pytest.mark.portable_too
@pytest.mark.parametrize("format", [None, "fp8"])
def test_gradients_are_added_to_their_sums_without_rounding(format, device):
    gate_up, down = (w.requires_grad_() for w in make_weights(None, device, 4, 136, 72))
    inputs, totals = (
        random_batch(90, 4, 2, 136, device),
        [torch.ones_like(gate_up, dtype=torch.float32), None],
    )
    sums = GradientSums(totals.__getitem__)

    def gradients(kept):
        return torch.autograd.grad(
            ty.moe(*inputs, gate_up, down, format=format, _kept=kept), [gate_up, down], inputs.x
        )

    rounded = gradients(Kept())
    for _ in range(2):
        assert_same(gradients(Kept(sums=sums.handle))[1], rounded[1])
    once = (totals[0] - 1) / 2
    torch.testing.assert_close(once, rounded[0].float(), rtol=2**-8, atol=1e-5)
    assert (once - once.bfloat16()).norm() > 1e-4 * once.norm()
