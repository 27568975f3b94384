"""The trainers' other kinds of experts, what is refused, and what happens when a hook has moved."""

import importlib
import sys

import pytest
import torch
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from support import megatron_runs
from support.plain import random_batch
from support.trainers import Run, on_ranks, worst_gradient_error
from tokenyard.trainers import megatron
from tokenyard.trainers.torchtitan import experts


def routed_experts(linear=GroupedLinear, **fields):
    return RoutedExperts.Config(
        w13=linear.Config(group_size=4, in_features=32, out_features=16, num_linears=2),
        w2=linear.Config(group_size=4, in_features=16, out_features=32),
        token_dispatcher=LocalTokenDispatcher.Config(num_experts=4, top_k=2),
        **fields,
    )


@pytest.mark.parametrize(
    ("linear", "function"),
    [
        (GptOssGroupedLinear, activation.ClampedSwiGLU.Config(swiglu_limit=1.0)),
        (GroupedLinear, activation.SiTUGLU.Config(beta=2.0)),
    ],
    ids=["gpt_oss", "unfused"],
)
def test_torchtitan_biases_and_activations_give_the_stock_results(linear, function, device):
    config = routed_experts(linear, activation_fn=function)
    stock, native = (one.build().to(device, torch.bfloat16) for one in (config, experts(config)))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    native.load_state_dict(stock.state_dict())
    x, ids, weights = random_batch(512, 4, 2, 32, device)
    found = []
    for module in (stock, native):
        inputs = x.clone().requires_grad_(), weights.clone().requires_grad_()
        out = module(*inputs, ids, ids.flatten().bincount(minlength=4))
        found.append([out, *torch.autograd.grad(out, [*inputs, *module.parameters()], x)])
    assert (found[1][0] - found[0][0]).norm() < 0.01 * found[0][0].norm()
    for expected, own in zip(*found, strict=True):
        # Rounding takes a few values to the other side of the limit, where they have no gradient.
        assert (own - expected).norm() < 0.12 * expected.norm()


def test_torchtitan_refuses_what_it_cannot_train():
    with pytest.raises(ValueError, match="output_postprocess"):
        experts(routed_experts(output_postprocess=RMSNorm.Config(normalized_shape=32)))
    with pytest.raises(ValueError, match="can be trained only with"):
        experts(routed_experts(), format="mxfp8")


def test_moved_hooks_are_named_with_the_tested_version(monkeypatch):
    monkeypatch.setattr(RoutedExperts, "forward", lambda self, tokens: None)
    monkeypatch.delitem(sys.modules, "tokenyard.trainers.torchtitan")
    with pytest.raises(RuntimeError, match=r"forward has no parameter 'x_TD'.*tested with torchtitan 0\.4"):
        importlib.import_module("tokenyard.trainers.torchtitan")
    monkeypatch.delattr("megatron.core.transformer.moe.token_dispatcher.MoETokenDispatcher.token_combine")
    with pytest.raises(RuntimeError, match=r"token_combine is missing.*tested with Megatron-Core 0\.21"):
        megatron.enable()


def test_megatron_names_every_setting_that_it_cannot_train_before_the_first_step(device):
    run = Run(
        1,
        {},
        more=(
            "--moe-shared-expert-overlap",
            "--moe-expert-capacity-factor",
            "1",
            "--moe-pad-expert-input-to-capacity",
        ),
    )
    with pytest.raises(Exception, match="capacity must be off; moe_shared_expert_overlap must be off"):
        on_ranks(megatron_runs.train, run, device)


@pytest.mark.parametrize(
    "run",
    [
        Run(
            1,
            more=(
                "--moe-expert-capacity-factor",
                "0.8",
                "--recompute-granularity",
                "selective",
                "--recompute-modules",
                "moe",
            ),
        ),
        Run(1, expert_ranks=1),
    ],
    ids=["dropping and recomputing", "no expert parallelism"],
)
def test_megatron_recipes_give_the_stock_gradients(run, device):
    stock, native = (on_ranks(megatron_runs.train, run._replace(native=one), device) for one in (None, {}))
    assert worst_gradient_error(native, stock)[0] < 0.03


def test_megatron_gets_gradients_in_its_own_buffers_without_rounding(device):
    run = Run(2, {}, more=("--overlap-grad-reduce",))
    rounded, fused = (
        on_ranks(megatron_runs.train, run._replace(fuses_gradients=one), device) for one in (0, 1)
    )
    assert 0 < worst_gradient_error(fused, rounded)[0] < 2**-8
    torch.testing.assert_close(fused[0].losses, rounded[0].losses, rtol=0.002, atol=0)


def test_megatron_hybrid_dispatcher_runs_on_the_stand_in(device):
    flex = ("--moe-token-dispatcher-type", "flex", "--moe-flex-dispatcher-backend", "hybridep")
    stock, hybrid = (on_ranks(megatron_runs.train, Run(2, more=more), device) for more in ((), flex))
    assert 0 < worst_gradient_error(hybrid, stock)[0] < 0.03
