"""What the runs of both trainers share: their text, their results, and how those are compared."""

import os
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from support.ranks import on_processes

RANKS = 4
TEXT = " ".join(" ".join(topics.values()).split()).encode()


class Run(NamedTuple):
    steps: int
    native: dict | None = None  # tokenyard's options, or None for the trainer as it comes.
    seed: int = 1
    expert_ranks: int = RANKS
    # Of the model's two. The first one's rounding would send a few tokens to other experts in the second.
    expert_layers: int = 1
    save: tuple | None = None  # A folder, and the step after which to save there.
    load: object = None  # Such a folder.
    more: tuple = ()  # The trainer's own settings.
    fuses_gradients: bool = False  # Megatron's gradient_accumulation_fusion, for the routed experts alone.


class Outcome(NamedTuple):
    losses: torch.Tensor  # Of the steps that this run made.
    grads: dict  # This rank's, in the first of them.
    native_calls: int
    copied_weights: int  # How often FP8 copies were made of one.


def _on_rank(world, train, run, device):
    from tokenyard import _C
    from tokenyard.trainers import layer

    os.environ.update(RANK=str(world.rank()), WORLD_SIZE=str(world.size()), LOCAL_RANK="0")
    if device == "cuda":
        # NCCL takes ranks that share a GPU if they name other hosts.
        os.environ.update(NCCL_HOSTID=f"host-{world.rank()}", NCCL_SOCKET_IFNAME="lo")
        store = dist.PrefixStore("nccl", world.get_group_store())
        rank, size = world.rank(), world.size()
        dist.destroy_process_group()
        torch.cuda.set_device(0)
        dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size)
    calls, moe = [], layer.moe
    layer.moe = lambda *args, **kwargs: calls.append(None) or moe(*args, **kwargs)
    with mock.patch.object(_C, "quantize_for_training", wraps=_C.quantize_for_training) as copying:
        losses, grads = train(run, device)
    dist.barrier()
    # Megatron changes how tensors are unpickled.
    return losses, {name: grad.numpy() for name, grad in grads.items()}, len(calls), copying.call_count


def on_ranks(train, run, device):
    """Each rank's outcome of `train(run, device)`, which gives the losses and the gradients."""
    found = on_processes(RANKS, _on_rank, train, run, device, seconds=1200)
    outcomes = [
        Outcome(torch.tensor(losses), {name: torch.tensor(grad) for name, grad in grads.items()}, *counts)
        for losses, grads, *counts in found
    ]
    assert all(bool(outcome.native_calls) == (run.native is not None) for outcome in outcomes)
    return outcomes


def worst_gradient_error(found, expected):
    """The largest relative error of any parameter's gradient on any rank, and that parameter."""
    errors = []
    for own, stock in zip(found, expected, strict=True):
        assert own.grads.keys() == stock.grads.keys()
        assert any("experts" in name for name in own.grads)
        for name, grad in stock.grads.items():
            error = (own.grads[name] - grad).norm() / grad.norm().clamp(min=1e-30)
            errors.append((error.nan_to_num(torch.inf).item(), name))
    return max(errors)
