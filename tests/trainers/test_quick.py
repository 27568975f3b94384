"""A few steps of each trainer on four ranks, with its own experts and with tokenyard's."""

import pytest
import torch

from support import megatron_runs, torchtitan_runs
from support.trainers import Run, on_ranks, worst_gradient_error

TRAINERS = {"torchtitan": torchtitan_runs.train, "megatron": megatron_runs.train}
# So that the optimiser's state does not depend on how the parameters are laid out.
PORTABLE = {"torchtitan": (), "megatron": ("--dist-ckpt-optim-fully-reshardable",)}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_first_gradients_are_the_stock_ones_and_checkpoints_are_interchangeable(trainer, device, tmp_path):
    train, run = TRAINERS[trainer], Run(4, expert_ranks=2, more=PORTABLE[trainer])
    stock = on_ranks(train, run._replace(save=(tmp_path / "stock", 2)), device)
    native = on_ranks(train, run._replace(native={}, save=(tmp_path / "native", 2)), device)
    error, name = worst_gradient_error(native, stock)
    print(f"{trainer}: the worst gradient is that of {name}, off by {error:.2%}")
    assert error < 0.03, name
    torch.testing.assert_close(native[0].losses, stock[0].losses, rtol=0.005, atol=0)

    for options, folder, saver in (({}, "stock", stock), (None, "native", native)):
        resumed = on_ranks(train, run._replace(native=options, load=tmp_path / folder), device)
        torch.testing.assert_close(resumed[0].losses, saver[0].losses[2:], rtol=0.002, atol=0)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_fp8_weights_are_quantised_once_in_each_step_after_the_first(trainer, device):
    """Each step has two micro-batches."""
    more = {"torchtitan": ("accumulate",), "megatron": ()}[trainer]
    found = on_ranks(TRAINERS[trainer], Run(3, {"format": "fp8"}, more=more), device)
    assert {(one.native_calls, one.copied_weights) for one in found} == {(3 * 2, 2 * 2)}
