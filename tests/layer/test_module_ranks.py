"""`ty.MoE` with sharded experts, under PyTorch's tools for training."""

import copy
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
from support.modules import TOKENS, TOP_K, Model, batch, make_layer, plain_step, whole, whole_state
from support.ranks import FEW_QUEUES, device_mesh, on_processes


def autocast(device):
    """A GPU has no experts in float32."""
    return torch.autocast(device, torch.float16, enabled=device == "cuda")


def assert_close(found, expected, device):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= (1e-4 if device == "cpu" else 0.05) * value.norm(), name


def under_fsdp(model, mesh, **options):
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def check_steps(model, call, device):
    """Each step has the gradients and the counts of one process with all the ranks' batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=True)
    for step in range(2):
        with autocast(device):
            loss = call(batch(step, dist.get_rank(), device))
        loss.backward()
        grads, counts = plain_step(whole_state(model), step, dist.get_world_size())
        assert_close({name: whole(p.grad) for name, p in model.named_parameters()}, grads, device)
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        assert ty.clip_grad_norm_(model.parameters(), 0.1).item() == pytest.approx(norm.item(), rel=1e-2)
        optimizer.step()
        optimizer.zero_grad()
        for name, load in ty.update_router_biases(model, dist.group.WORLD).items():
            assert load.sum() == dist.get_world_size() * TOKENS * TOP_K
            assert (load.cpu() - counts[name]).abs().max() <= (0 if device == "cpu" else 2)
    ty.check()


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
    on_processes(4, _wrapped, device, environment=FEW_QUEUES)


def _compiled(world, device, backend):
    mesh = device_mesh(device, (world.size(),))
    pair, _ = dist.new_subgroups(2)
    # The second model finds the first one's graph, and its replicas must still be set up.
    for _ in range(2):
        model = Model(pair, reentrant=False, device=device)
        for block in model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
        check_steps(under_fsdp(model, mesh), model, device)


@pytest.mark.parametrize(("ranks", "backend"), [(4, "aot_eager"), (2, "inductor")])
def test_compiled_checkpointed_blocks_need_no_graph_break_and_count_once(ranks, backend, device):
    on_processes(ranks, _compiled, device, backend, environment=FEW_QUEUES)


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
    resumed = on_processes(4, _train_from_checkpoint, device, tmp_path, range(2, 4), environment=FEW_QUEUES)[0]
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
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), alone.state_dict(), check_device=False)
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
