"""`ty.MoE` with sharded experts, under PyTorch's tools for training."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import tokenyard as ty
from support.modules import (
    Model,
    assert_close,
    autocast,
    batch,
    check_compiled_steps,
    check_steps,
    make_layer,
    under_fsdp,
    whole,
    whole_state,
)
from support.ranks import device_mesh, on_processes


def _wrapped(world, device):
    mesh = device_mesh(device, (4,))
    pair, _ = dist.new_subgroups(2)
    # The experts divide unevenly among four ranks, and three of them leave a rank with none.
    cases = [(world, None, 6), (world, False, 3), (pair, True, 6), (None, False, 6)]
    for group, reentrant, experts in cases:
        model = under_fsdp(Model(group, reentrant, experts=experts, device=device), mesh)
        check_steps(model, model, device)
        model = Model(group, reentrant and False, experts=experts, device=device)
        wrapper = DistributedDataParallel(model)
        model.to(device)
        check_steps(model, wrapper, device)


def test_steps_under_fsdp_ddp_and_checkpointing_are_those_of_one_process(device):
    on_processes(4, _wrapped, device)


def test_compiled_checkpointed_blocks_need_no_graph_break_and_count_once(device):
    """Inductor takes much longer, so it is among the trainers' long runs."""
    on_processes(4, check_compiled_steps, device, ("aot_eager", "eager"))


def _train_from_checkpoint(world, device, folder, steps):
    """Every rank has the same batch, so that the run does not depend on their number."""
    with torch.device("meta"):
        model = Model(world)
    under_fsdp(model, device_mesh(device, (world.size(),))).to_empty(device=device)
    for block in model.blocks:
        block.moe.reset_parameters()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if steps.start:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / str(steps.start))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in steps:
        with autocast(device):
            loss = model(batch(step, 0, device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ty.update_router_biases(model, world)
        if step == 1:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=folder / "2")
    return whole_state(model)


def test_training_resumes_on_another_number_of_ranks(device, tmp_path):
    unbroken = on_processes(2, _train_from_checkpoint, device, tmp_path, range(4))[0]
    resumed = on_processes(4, _train_from_checkpoint, device, tmp_path, range(2, 4))[0]
    assert unbroken["blocks.0.moe.router.bias"].any()
    assert_close(resumed, unbroken, device)


def _state(world, device):
    torch.manual_seed(0)
    alone = make_layer(device=device)
    torch.manual_seed(0)
    layer = make_layer(world, device=device)
    assert isinstance(layer.experts.down, ty.ExpertShard)
    torch.testing.assert_close(whole_state(layer), whole_state(alone), rtol=0, atol=0)

    if world.rank() == 0:
        torch.save(layer.state_dict(), file := io.BytesIO())
        torch.testing.assert_close(
            torch.load(io.BytesIO(file.getvalue())), alone.state_dict(), check_device=False
        )
    dist.barrier()

    x, assigned = batch(0, world.rank(), device, torch.bfloat16), make_layer(world, device="meta")
    assigned.load_state_dict(alone.state_dict(), assign=True)
    copied, cast = copy.deepcopy(layer), copy.deepcopy(layer).half().float()
    with torch.no_grad():
        layer.experts.down.zero_()
    for other in (assigned, copied, cast):
        torch.testing.assert_close(other(x), alone(x), rtol=0.02, atol=0.02)
    assert not whole(layer.experts.down).any()
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(layer)

    with pytest.raises(ValueError, match=r"rank 1 made MoE.*format='fp8'"):
        make_layer(world, format="fp8" if world.rank() else None)
    with pytest.raises(ValueError, match="can be trained only"):
        make_layer(world, format="nvfp4" if world.rank() else None)
    with pytest.raises(ValueError, match="all the ranks that train it"):
        ty.update_router_biases(layer, None)


def test_state_is_that_of_one_process_and_ranks_that_disagree_all_raise(device):
    on_processes(2, _state, device)


def _remade(world, device):
    layers = [make_layer(world, device=device) for _ in range(2)]
    assert layers[0].experts._shared is layers[1].experts._shared
    if world.rank() == 0:
        layers.clear()
        gc.collect()
    assert make_layer(world, device=device)(batch(0, 0, device, torch.bfloat16))[0].isfinite().all()


def test_layers_share_an_exchange_and_ranks_may_drop_old_ones_at_different_times(device):
    on_processes(2, _remade, device)


def _accumulated(world, device):
    """In bfloat16, adding 1 to 256 would change nothing."""
    mesh, x = device_mesh(device, (2,)), batch(0, world.rank(), device, torch.bfloat16)
    narrow = make_layer(world, device=device, dtype=torch.bfloat16)
    for parameter in narrow.parameters():
        parameter.grad_dtype = torch.float32
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for layer in (narrow, fully_shard(make_layer(world, device=device), mesh=mesh, mp_policy=policy)):
        layer(x)[0].sum().backward()
        once = [whole(parameter.grad) for parameter in layer.experts.parameters()]
        (512 * layer(x)[0].sum()).backward()
        for parameter, grad in zip(layer.experts.parameters(), once, strict=True):
            assert parameter.grad.dtype == torch.float32
            assert grad.any()
            assert torch.equal(whole(parameter.grad), 513 * grad)


def test_weight_gradients_accumulate_in_float32(device):
    on_processes(2, _accumulated, device)
