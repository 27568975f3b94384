"""The runs that take minutes: `make test-trainers-long`."""

import pytest

from support import megatron_runs, torchtitan_runs
from support.modules import check_compiled_steps
from support.ranks import on_processes
from support.trainers import Run, on_ranks, worst_gradient_error

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("runs", [torchtitan_runs, megatron_runs], ids=lambda runs: runs.NAME)
def test_hundred_steps_follow_the_stock_loss_also_when_resumed_and_in_fp8(runs, device, tmp_path, capsys):
    first = [on_ranks(runs.train, Run(1, native), device) for native in ({}, None)]
    error, name = worst_gradient_error(*first)
    run = Run(100, expert_layers=2)
    stock = on_ranks(runs.train, run, device)
    native = on_ranks(runs.train, run._replace(native={}, save=(tmp_path, 50)), device)
    stock, native = stock[0].losses, native[0].losses
    other_seed, resumed, fp8 = (
        on_ranks(runs.train, run._replace(**changes), device)[0].losses
        for changes in ({"seed": 2}, {"native": {}, "load": tmp_path}, {"native": {"format": "fp8"}})
    )

    def gap(losses):
        return (losses - stock[-len(losses) :]).abs().mean()

    ends = [losses[-20:].mean() for losses in (stock, other_seed, native, resumed, fp8)]
    report = (
        f"{runs.NAME}: the worst first gradient is off by {error:.2%} ({name}). The mean gap to the stock loss is "
        f"{gap(native):.4f}, and another seed's {gap(other_seed):.4f}. Resumed, it is {gap(resumed):.4f}, "
        f"and another seed's {gap(other_seed[50:]):.4f}. The loss goes from {stock[0]:.3f} to "
        + "{:.4f} stock, {:.4f} with another seed, {:.4f} native, {:.4f} resumed, {:.4f} in FP8.".format(
            *ends
        )
    )
    with capsys.disabled():
        print(f"\n{report}")
    assert (len(native), len(resumed)) == (100, 50)
    assert ends[0] < 0.6 * stock[0]
    assert error < 0.03, name
    assert gap(native) < gap(other_seed)
    assert gap(resumed) < gap(other_seed[50:])
    assert resumed.equal(native[50:])
    assert 0 < abs(ends[4] / ends[2] - 1) < 0.01


@pytest.mark.parametrize(
    "run",
    [Run(1, more=("tensor parallel",)), Run(1, more=("recompute",)), Run(1, expert_ranks=1)],
    ids=["tensor parallel", "recompute", "no expert parallelism"],
)
def test_torchtitan_recipes_give_the_stock_gradients(run, device):
    stock, native = (on_ranks(torchtitan_runs.train, run._replace(native=one), device) for one in (None, {}))
    assert worst_gradient_error(native, stock)[0] < 0.03


def test_module_compiles_with_inductor(device):
    on_processes(2, check_compiled_steps, device, ("inductor", "inductor"), seconds=600)
